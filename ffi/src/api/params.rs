//! An op's named parameters. Each op's definition reads its own.

pub(super) use gyre_ops::Params;
