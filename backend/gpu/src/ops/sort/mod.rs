//! Sorting.

pub(super) mod argsort;
