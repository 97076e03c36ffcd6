//! Norms, and the other reductions over rows.

pub(super) mod group_norm;
pub(super) mod reduce_rows;
mod row_parts;
