//! Conversions between types.

pub(crate) mod convert;
pub(crate) mod quantize;
