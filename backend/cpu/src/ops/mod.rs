//! The ops.

pub(crate) mod attention;
pub(crate) mod convrot;
pub(crate) mod elementwise;
pub(crate) mod get_rows;
pub(crate) mod image;
pub(crate) mod matmul;
pub(crate) mod plan;
pub(crate) mod pointwise;
pub(crate) mod rope;
pub(crate) mod rows;
pub(crate) mod sweep;
pub(crate) mod unfold;
