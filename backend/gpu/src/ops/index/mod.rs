//! Ops that read or write rows by their indices.

pub(super) mod get_rows;
pub(super) mod last_rows;
