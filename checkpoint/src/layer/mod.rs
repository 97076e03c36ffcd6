//! How a checkpoint stores each quantized layer.

mod companions;
pub mod scaled;
mod unsupported;

use std::fmt;

use gyre_ops::convrot::MAX_DEPTH;
use safetensors::Dtype;

use self::companions::INPUT_SCALES;
use self::scaled::{EARLIER_SCALE, Format, Scaled};
use crate::descriptor::{self, Descriptor};
use crate::format::{INT8_FORMAT, SCALE_GROUP, W4A4_FORMAT, W4A8_FORMAT};
use crate::values::Floats;
use crate::{Checkpoint, Error, Rotation, Tensor};

const DEFAULT_GROUP: usize = 256;

/// A layer whose weight is not plain floating point.
#[derive(Debug)]
pub struct Layer<'a> {
    /// The weight's name, less `.weight`.
    pub name: &'a str,
    pub(crate) weight: &'a Tensor,
    /// The one in force; empty if there is none.
    pub(crate) descriptor: Descriptor,
    pub(crate) storage: Storage<'a>,
}

#[derive(Debug)]
pub enum Storage<'a> {
    Integer(Integer<'a>),
    Scaled(Scaled<'a>),
}

/// Weights that are INT8 quants times a scale for each row, however the quants are packed.
#[derive(Debug)]
pub struct Integer<'a> {
    /// Outputs and inputs.
    pub shape: [usize; 2],
    pub rotation: Rotation,
    /// One value a row, or one for all.
    pub scales: Floats<'a>,
    pub packing: Packing<'a>,
}

impl Integer<'_> {
    /// Whether a correction is added to its weights, so that they have no exact INT8 form.
    pub fn is_asymmetric(&self) -> bool {
        matches!(self.packing, Packing::Grouped(Grouped { has_correction: true, .. }))
    }
}

#[derive(Debug)]
pub enum Packing<'a> {
    Bytes,
    /// Two's complement, the even column low.
    Nibbles,
    Grouped(Grouped<'a>),
}

/// Quants of a few bits that index levels, which a scale for each group of inputs maps to INT8.
#[derive(Debug)]
pub struct Grouped<'a> {
    pub bits: usize,
    pub group: usize,
    pub group_scales: Floats<'a>,
    pub codebook: Option<Floats<'a>>,
    pub has_correction: bool,
}

impl Grouped<'_> {
    /// Whether it is the one W4A8 that every reader knows, once its tensors have their usual types.
    pub fn is_portable(&self) -> bool {
        (self.bits, self.group, self.group_scales.dtype) == (4, SCALE_GROUP, Dtype::F8_E4M3)
            && self.codebook.is_some()
            && !self.has_correction
    }
}

impl Layer<'_> {
    /// Whether converting keeps its values exactly. Floating-point quants are rounded again.
    pub fn converts_exactly(&self) -> bool {
        matches!(&self.storage, Storage::Integer(integer) if !integer.is_asymmetric())
    }

    /// Whether its weights are integers of fewer than eight bits.
    pub fn is_packed(&self) -> bool {
        matches!(&self.storage, Storage::Integer(integer) if !matches!(integer.packing, Packing::Bytes))
    }
}

impl fmt::Display for Layer<'_> {
    /// Its format, such as `INT8 ConvRot 256`.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.storage {
            Storage::Scaled(scaled) => scaled.fmt(formatter),
            Storage::Integer(integer) => integer.fmt(formatter),
        }
    }
}

impl fmt::Display for Integer<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rotation = self.rotation;
        match self.packing {
            Packing::Bytes => write!(formatter, "INT8 {rotation}"),
            Packing::Nibbles => write!(formatter, "W4A4 {rotation}"),
            Packing::Grouped(Grouped { bits, has_correction, .. }) => {
                write!(formatter, "W{bits}A8 {rotation}{}", if has_correction { ", asymmetric" } else { "" })
            }
        }
    }
}

impl Checkpoint {
    /// Each quantized layer, or what is wrong with it. `assumed` is the rotation of INT8 layers that have no
    /// descriptor, which are otherwise refused.
    pub fn layers(&self, assumed: Option<Rotation>) -> impl Iterator<Item = Result<Layer<'_>, Error>> {
        self.tensors().filter_map(move |tensor| {
            if let Some(refusal) = unsupported::refusal(self, tensor) {
                return Some(Err(refusal));
            }
            let (name, part) = tensor.name.rsplit_once('.')?;
            let layer = match part {
                "weight" => Reader { checkpoint: self, name, weight: tensor }.layer(assumed),
                descriptor::TENSOR_PART if self.part(name, "weight").is_none() => {
                    Err(format!("it is missing, though there is {}", tensor.name))
                }
                _ => Ok(None),
            };
            layer.map_err(|problem| Error::layer(name, problem)).transpose()
        })
    }
}

/// Finds how one layer is stored.
pub struct Reader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub name: &'a str,
    pub weight: &'a Tensor,
}

impl<'a> Reader<'a> {
    fn layer(&self, assumed: Option<Rotation>) -> Result<Option<Layer<'a>>, String> {
        let dtype = self.weight.dtype;
        if self.weight.blocks.is_some() {
            return self
                .check_nothing_is_ignored(&Storage::Scaled(Scaled::plain(self.weight)))
                .map(|()| None);
        }
        let in_header = self.checkpoint.header_descriptors.find(self.name, !self.weight.is_float())?;
        let described = match in_header {
            Some(descriptor) => Some(descriptor),
            None => self.optional(descriptor::TENSOR_PART).map(Descriptor::read).transpose()?,
        };
        let descriptor = described.clone().unwrap_or_default();
        let has_scale = || {
            self.checkpoint.quantization_parameters(self.name, self.weight).next().is_some()
                || INPUT_SCALES.iter().any(|part| self.optional(part).is_some())
        };
        // In ComfyUI's earlier files, every linear layer has its scale applied, whatever its type.
        let is_scaled = match dtype {
            Dtype::F8_E4M3 | Dtype::F8_E5M2 | Dtype::F8_E4M3FNUZ | Dtype::F8_E5M2FNUZ => has_scale(),
            _ => self.weight.is_float() && self.optional(EARLIER_SCALE).is_some(),
        };
        let is_integer = matches!(dtype, Dtype::U8 | Dtype::I16 | Dtype::U16 | Dtype::I32 | Dtype::U32);
        let scaled = |format| match descriptor.flag("convrot")? {
            true => Err(format!("it is said to be rotated, but is {dtype}")),
            false => self.scaled(format, &descriptor).map(Storage::Scaled),
        };
        let group = || descriptor.size("convrot_groupsize", DEFAULT_GROUP).map(Rotation::by);
        let int8 = || self.int8(if descriptor.flag("convrot")? { group()? } else { Rotation::None });
        let storage = match descriptor.format()? {
            Some(INT8_FORMAT | "int8_rowwise") => int8()?,
            Some(W4A4_FORMAT) => self.nibbles(group()?)?,
            Some(W4A8_FORMAT | "w6a8_int8" | "w5a8_int8" | "w3a8_int8") => {
                self.grouped(descriptor.size("group_size", SCALE_GROUP)?, group()?)?
            }
            Some(name) => {
                scaled(Format::named(name).ok_or_else(|| format!("its format `{name}` is unknown"))?)?
            }
            None if dtype == Dtype::I8 && described.is_some() => int8()?,
            None if dtype == Dtype::I8 => self.undescribed(assumed)?,
            None if is_integer || dtype.bitsize() < 8 => {
                return Err(format!("it is {dtype}, and no descriptor names its format"));
            }
            None if is_scaled || descriptor.flag("convrot")? => scaled(Format::Fp8(dtype))?,
            None => return Ok(None),
        };
        self.check_nothing_is_ignored(&storage)?;
        Ok(Some(Layer { name: self.name, weight: self.weight, descriptor, storage }))
    }

    fn undescribed(&self, assumed: Option<Rotation>) -> Result<Storage<'a>, String> {
        let [rows, _] = self.matrix(&[Dtype::I8])?;
        // Only unrotated files have one scale for many rows.
        if self.scales("weight_scale", rows)?.tensor.count() < rows {
            return self.int8(Rotation::None);
        }
        self.int8(assumed.ok_or(
            "no descriptor says whether this INT8 layer is rotated; say so with `--assume 256` (its group) or \
             `--assume unrotated`",
        )?)
    }

    fn int8(&self, rotation: Rotation) -> Result<Storage<'a>, String> {
        self.integer(self.matrix(&[Dtype::I8])?, rotation, "weight_scale", Packing::Bytes)
    }

    fn nibbles(&self, rotation: Rotation) -> Result<Storage<'a>, String> {
        let [rows, bytes] = self.matrix(&[Dtype::I8, Dtype::U8])?;
        self.integer([rows, 2 * bytes], rotation, "weight_scale", Packing::Nibbles)
    }

    fn grouped(&self, group: usize, rotation: Rotation) -> Result<Storage<'a>, String> {
        let [rows, bytes] = self.matrix(&[Dtype::I8, Dtype::U8])?;
        let group_scales = self.required("weight_s_rel")?;
        let is_typed = group_scales.is_float() || matches!(group_scales.dtype, Dtype::F8_E4M3 | Dtype::U8);
        let (group_scales, inputs) =
            match (Floats::or_bytes(group_scales, Dtype::F8_E4M3), &group_scales.shape[..]) {
                (Some(floats), &[height, groups]) if is_typed && height == rows => {
                    (floats, groups.saturating_mul(group))
                }
                _ => return Err(mismatch(group_scales, format!("F8_E4M3 or F32 with {rows} rows"))),
            };
        let fits = |bits: &usize| inputs.is_multiple_of(16) && inputs / 8 * bits == bytes;
        let bits = (3..=6).find(fits).ok_or_else(|| {
            format!(
                "its rows of {bytes} bytes do not hold {inputs} quants (in groups of {group}) of 3 to 6 bits"
            )
        })?;
        let codebook = self.optional("weight_codebook");
        match codebook {
            Some(table) if !table.is_float() || table.count() != 1 << bits => {
                return Err(mismatch(table, format!("{} floating-point values", 1 << bits)));
            }
            None if bits == 3 => _ = self.required("weight_codebook")?,
            _ => {}
        }
        let codebook = codebook.and_then(Floats::of);
        let has_correction = self.optional("weight_correction").is_some();
        let packing = Packing::Grouped(Grouped { bits, group, group_scales, codebook, has_correction });
        self.integer([rows, inputs], rotation, "weight_s_channel", packing)
    }

    fn integer(
        &self,
        shape @ [rows, inputs]: [usize; 2],
        rotation: Rotation,
        scales: &str,
        packing: Packing<'a>,
    ) -> Result<Storage<'a>, String> {
        if inputs > MAX_DEPTH {
            return Err(format!("it has {inputs} inputs, and an INT8 matmul is safe up to {MAX_DEPTH}"));
        }
        let scales = self.scales(scales, rows)?;
        Ok(Storage::Integer(Integer { shape, rotation: rotation.checked(inputs)?, scales, packing }))
    }

    pub fn matrix(&self, types: &[Dtype]) -> Result<[usize; 2], String> {
        let Tensor { dtype, shape, .. } = self.weight;
        match shape[..] {
            [rows @ (1..), columns @ (1..)] if types.contains(dtype) => Ok([rows, columns]),
            _ => Err(format!("it is {dtype} {shape:?}, and its format needs a matrix of {}", types[0])),
        }
    }

    fn scales(&self, part: &str, rows: usize) -> Result<Floats<'a>, String> {
        let scales = self.required(part)?;
        let fits = scales.count() == 1 || scales.shape == [rows] || scales.shape == [rows, 1];
        Floats::of(scales).filter(|_| fits && scales.is_float()).ok_or_else(|| {
            mismatch(scales, format!("F32, F16 or BF16, with one value or one for each of {rows} rows"))
        })
    }

    pub fn optional(&self, part: &str) -> Option<&'a Tensor> {
        self.checkpoint.part(self.name, part)
    }

    pub fn required(&self, part: &str) -> Result<&'a Tensor, String> {
        self.optional(part).ok_or_else(|| {
            let parts: Vec<_> = self.checkpoint.parts(self.name).take(8).collect();
            format!("the tensor {}.{part} is missing; the layer has {}", self.name, parts.join(", "))
        })
    }
}

pub fn mismatch(tensor: &Tensor, needed: String) -> String {
    format!("{} is {} {:?}, and must be {needed}", tensor.name, tensor.dtype, tensor.shape)
}
