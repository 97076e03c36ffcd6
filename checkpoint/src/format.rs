//! The forms in which a layer can be written.

use std::fmt;
use std::str::FromStr;

/// The one format that every reader knows.
pub const INT8_FORMAT: &str = "int8_tensorwise";
pub const W4A4_FORMAT: &str = "convrot_w4a4";
pub const W4A8_FORMAT: &str = "asym_w4a8_int8";
/// The inputs that share a scale in W4A8, unless its descriptor says otherwise. The newer stable-diffusion.cpp reads no other.
pub const SCALE_GROUP: usize = 16;

/// How a layer's rotated weights are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// ComfyUI's `int8_tensorwise`: a byte for each weight, and a scale for each row.
    #[default]
    Int8,
    /// `asym_w4a8_int8`: four bits that index a codebook, and a scale for each 16 weights and for each row.
    W4A8,
    /// `convrot_w4a4`: a four-bit integer for each weight, and a scale for each row.
    W4A4,
}

impl Format {
    /// Its name in a descriptor.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Int8 => INT8_FORMAT,
            Self::W4A8 => W4A8_FORMAT,
            Self::W4A4 => W4A4_FORMAT,
        }
    }

    /// The bytes of a row of weights.
    pub(crate) fn row_bytes(self, inputs: usize) -> usize {
        if self == Self::Int8 { inputs } else { inputs / 2 }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Int8 => "INT8",
            Self::W4A8 => "W4A8",
            Self::W4A4 => "W4A4",
        })
    }
}

impl FromStr for Format {
    type Err = &'static str;

    /// Takes its short name or its descriptor's, in any case.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_named = |format: &Self| {
            [&format.to_string(), format.name()].iter().any(|name| name.eq_ignore_ascii_case(text))
        };
        [Self::Int8, Self::W4A8, Self::W4A4].into_iter().find(is_named).ok_or("it must be int8, w4a8 or w4a4")
    }
}
