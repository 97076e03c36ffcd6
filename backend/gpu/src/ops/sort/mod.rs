//! Sorting.

pub(super) mod argsort;
pub(super) mod long_rows;
