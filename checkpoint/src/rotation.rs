//! The ConvRot rotation of a layer, as a descriptor or `--assume` states it.

use std::fmt;
use std::str::FromStr;

/// Whether and how a layer's inputs are rotated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rotation {
    /// They are not.
    None,
    /// In groups of this many, a power of four.
    Group(usize),
}

impl Rotation {
    /// The rotation of a descriptor's `group`. A group of one leaves every input as it is.
    pub(crate) fn by(group: usize) -> Self {
        if group == 1 { Self::None } else { Self::Group(group) }
    }

    pub(crate) fn checked(self, inputs: usize) -> Result<Self, String> {
        match self {
            Self::Group(group) if group < 4 || !group.is_power_of_two() || group.ilog2() % 2 == 1 => Err(
                format!("its rotation group of {group} is no power of four, which ComfyUI and sd.cpp need"),
            ),
            Self::Group(group) if !inputs.is_multiple_of(group) => {
                Err(format!("its rotation group of {group} does not divide its {inputs} inputs"))
            }
            _ => Ok(self),
        }
    }
}

impl fmt::Display for Rotation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => formatter.write_str("unrotated"),
            Self::Group(group) => write!(formatter, "ConvRot {group}"),
        }
    }
}

impl FromStr for Rotation {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let group = text.parse().ok().and_then(|group| Self::Group(group).checked(group).ok());
        let none = text.eq_ignore_ascii_case("unrotated").then_some(Self::None);
        group.or(none).ok_or("it must be `unrotated`, or a rotation group such as 256, 64 or 16")
    }
}
