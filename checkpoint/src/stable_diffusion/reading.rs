//! A descriptor as the host reads it: top-level keys only, with no conversion between JSON's types.

use safetensors::Dtype;
use serde_json::Value;

use super::Generation;
use crate::descriptor::Descriptor;
use crate::format::{W4A4_FORMAT, W4A8_FORMAT};
use crate::{Rotation, Tensor};

/// The rotation group that the newer host assumes: for four bits always, and for INT8 in its later commits.
pub const DEFAULT_GROUP: usize = 256;

pub struct Reading {
    pub format: String,
    pub convrot: bool,
    pub group: Option<usize>,
}

impl Reading {
    /// Nothing, if the host refuses the file over this tensor.
    pub fn of(tensor: &Tensor, generation: Generation) -> Option<Self> {
        let keys = Descriptor::read(tensor).ok().filter(|_| tensor.dtype == Dtype::U8)?.0;
        let size = |key| keys.get(key).map_or(Some(None), |value| Some(Some(value.as_f64()? as usize)));
        let mut reading = Self {
            format: keys.get("format").map_or(Some(""), Value::as_str)?.into(),
            convrot: keys.get("convrot").map_or(Some(false), Value::as_bool)?,
            group: size("convrot_groupsize")?,
        };
        if generation == Generation::Newer {
            // It parses this key in every descriptor.
            size("group_size")?;
            if [W4A4_FORMAT, W4A8_FORMAT].contains(&reading.format.as_str()) {
                reading.convrot = true;
                reading.group.get_or_insert(DEFAULT_GROUP);
            }
        }
        Some(reading)
    }

    pub fn lacks_group(&self) -> bool {
        self.convrot && self.group.is_none()
    }

    /// The rotation that the host applies, if it loads the layer.
    pub fn rotation(&self) -> Rotation {
        if self.convrot { Rotation::by(self.group.unwrap_or(DEFAULT_GROUP)) } else { Rotation::None }
    }
}
