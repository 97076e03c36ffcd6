//! What each generation of stable-diffusion.cpp makes of a checkpoint, going by its source.
//!
//! This covers types, descriptors and scales. Whether it knows the model's architecture is another matter.

mod reading;
mod roles;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use safetensors::Dtype;

use crate::descriptor::TENSOR_PART;
use crate::format::{INT8_FORMAT, SCALE_GROUP, W4A4_FORMAT, W4A8_FORMAT};
use crate::layer::scaled::{EARLIER_SCALE, Scaled};
use crate::layer::{Grouped, Integer, Layer, Packing, Storage};
use crate::names::Renaming;
use crate::{Checkpoint, Rotation, Tensor};
use reading::{DEFAULT_GROUP, Reading};
use roles::has_marker;
pub(crate) use roles::{Role, Roles, ends_with_parts};

/// The types that its reader takes, or in the case of U8 skips.
const TYPES: [Dtype; 10] = {
    use Dtype::*;
    [F64, F32, F16, BF16, F8_E4M3, F8_E5M2, I64, I32, I8, U8]
};
const MAX_RANK: usize = 5;
const LARGEST_GROUP: usize = 256;

/// The one architecture in which the older host applies the scales of FP8 rows.
const APPLIES_FP8_SCALES: &str = "embed_image_indicator.weight";

/// The host's generations, which read some checkpoints differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    /// Its INT8 ops are part of its ggml, as at commit 97d2990.
    Older,
    /// Its INT8 ops are operator extensions, as at commits 22cadb5 and 05adb5b.
    Newer,
}

impl Generation {
    /// The older first.
    pub const BOTH: [Self; 2] = [Self::Older, Self::Newer];
}

impl fmt::Display for Generation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Older => "older",
            Self::Newer => "newer",
        })
    }
}

/// What comes of a tensor, mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// It is read rightly, but goes to the CPU on the host's own CUDA backend, or for a little work on gyre.
    Slow,
    /// Some commits of the generation read it rightly, and others refuse it.
    Varies,
    /// It is read wrongly, and nothing says so.
    Wrong,
    /// The host refuses the file, or aborts.
    Fails,
}

/// A tensor that the host does not read correctly at full speed.
#[derive(Clone, Debug)]
pub struct Finding<'a> {
    /// The tensor's name.
    pub tensor: &'a str,
    /// What comes of it.
    pub outcome: Outcome,
    /// Why.
    pub reason: String,
    /// Whether converting the file fixes it.
    pub is_fixable: bool,
}

/// Every finding of `generation` on `checkpoint`, whose sound layers are `layers`.
pub fn review<'a>(
    checkpoint: &'a Checkpoint,
    layers: &[Layer<'a>],
    generation: Generation,
) -> Vec<Finding<'a>> {
    let finding = |tensor: &'a Tensor, (outcome, reason, is_fixable): Verdict| Finding {
        tensor: &tensor.name,
        outcome,
        reason,
        is_fixable,
    };
    let applies_fp8_scales = generation == Generation::Newer || has_marker(checkpoint, APPLIES_FP8_SCALES);
    let (roles, replaced) = (Roles::of(checkpoint), checkpoint.replaced(layers));
    let host = Host { checkpoint, generation, roles, replaced, applies_fp8_scales };
    let on_layers = layers.iter().filter_map(|layer| Some(finding(layer.weight, host.review_layer(layer)?)));
    let on_tensors = checkpoint.tensors().filter_map(|it| Some(finding(it, host.review_tensor(it)?)));
    // It has no table of Wan's names, and joins no fused layer from its parts.
    let renaming = Renaming::of(checkpoint).filter(Renaming::is_from_diffusers);
    let on_names =
        renaming.map(|it| finding(it.mark, fails(format!("it cannot load {}", it.description()), true)));
    on_names.into_iter().chain(on_tensors).chain(on_layers).collect()
}

/// An outcome, its reason, and whether converting fixes it.
type Verdict = (Outcome, String, bool);

fn fails(reason: impl Into<String>, is_fixable: bool) -> Verdict {
    (Outcome::Fails, reason.into(), is_fixable)
}

/// One generation, as it loads one checkpoint.
struct Host<'a> {
    checkpoint: &'a Checkpoint,
    generation: Generation,
    roles: Roles,
    /// The tensors that converting drops.
    replaced: BTreeSet<&'a str>,
    applies_fp8_scales: bool,
}

impl Host<'_> {
    fn is_newer(&self) -> bool {
        self.generation == Generation::Newer
    }

    fn review_tensor(&self, tensor: &Tensor) -> Option<Verdict> {
        if tensor.last_part() == TENSOR_PART {
            Reading::of(tensor, self.generation)
                .is_none()
                .then(|| fails("it cannot parse the descriptor", true))
        } else if !TYPES.contains(&tensor.dtype) {
            Some(fails(
                format!("it does not know the type {}", tensor.dtype),
                self.replaced.contains(&*tensor.name),
            ))
        } else {
            (tensor.shape.len() > MAX_RANK && tensor.dtype != Dtype::U8)
                .then(|| fails(format!("it takes {MAX_RANK} dimensions at most"), false))
        }
    }

    fn review_layer(&self, layer: &Layer<'_>) -> Option<Verdict> {
        match &layer.storage {
            Storage::Scaled(scaled) if layer.weight.dtype == Dtype::U8 => {
                Some(fails(format!("it does not know {scaled} in U8"), true))
            }
            Storage::Scaled(scaled) => self.review_fp8(layer, scaled),
            Storage::Integer(integer) => {
                let (outcome, reason, is_fixable) = self.review_integer(layer, integer)?;
                Some((outcome, reason, is_fixable && !integer.is_asymmetric()))
            }
        }
    }

    fn review_fp8(&self, layer: &Layer<'_>, scaled: &Scaled<'_>) -> Option<Verdict> {
        let scales = scaled.factors.first()?.values.tensor;
        let is_linear = !matches!(self.roles.of_layer(layer.name), Role::Table | Role::Bare);
        let is_named =
            scales.last_part() == "weight_scale" || scales.last_part() == EARLIER_SCALE && self.is_newer();
        let is_applied = self.applies_fp8_scales && is_linear && is_named && scales.dtype != Dtype::U8;
        if !is_applied || scaled.factors.len() > 1 {
            return Some((Outcome::Wrong, "it ignores the scale of an FP8 weight".into(), true));
        }
        let is_per_row = Some(&scales.shape[..]) == layer.weight.shape.get(..1);
        match self.generation {
            Generation::Older => (!is_per_row).then(|| fails("it needs FP8 scales of the shape [N]", true)),
            Generation::Newer => (!is_per_row && scales.count() != 1)
                .then(|| fails("it needs one FP8 scale, or the shape [N]", true)),
        }
    }

    fn review_integer(&self, layer: &Layer<'_>, integer: &Integer<'_>) -> Option<Verdict> {
        let Integer { shape: [outputs, inputs], rotation, .. } = *integer;
        let (role, is_packed) = (self.roles.of_layer(layer.name), !matches!(integer.packing, Packing::Bytes));
        let takes_integers = match role {
            Role::Linear => true,
            Role::LinearInF32 => self.is_newer() && is_packed,
            Role::Measured => self.is_newer(),
            Role::Table => self.is_newer() && !is_packed,
            Role::Bare => false,
        };
        if !takes_integers {
            return Some(fails("it reads this layer only as floating point", true));
        }
        if matches!(rotation, Rotation::Group(group) if group > LARGEST_GROUP) {
            // Converting turns all but plain linear layers into F32.
            return Some(fails(
                format!("it runs no rotation group above {LARGEST_GROUP}"),
                role != Role::Linear,
            ));
        }
        let format = match self.format_of(layer, integer) {
            Ok(format) => format,
            Err(reason) => return Some(fails(reason, true)),
        };
        let beside = (self.checkpoint.part(layer.name, TENSOR_PART))
            .filter(|it| Arc::ptr_eq(&it.source, &layer.weight.source));
        let Some(descriptor) = beside else {
            return Some(fails("it needs a descriptor tensor in the weight's own file", true));
        };
        // A descriptor that it cannot parse has a finding of its own.
        let reading = Reading::of(descriptor, self.generation)?;
        let believed = reading.rotation();
        let needs_group = "it needs convrot_groupsize at the top of the descriptor";
        if reading.format != format {
            Some(fails(format!("it needs the format to be named {format}"), true))
        } else if reading.lacks_group() && !self.is_newer() {
            Some(fails(needs_group, true))
        } else if integer.scales.tensor.count() != outputs && role != Role::Table {
            Some(fails("it needs a scale for each row", true))
        } else if believed != rotation {
            let loads = believed.checked(inputs).is_ok() && reading.group <= Some(LARGEST_GROUP);
            let reason =
                format!("it takes {rotation} for {believed}, as it reads neither `params` nor the header");
            Some((if loads { Outcome::Wrong } else { Outcome::Fails }, reason, true))
        } else if reading.lacks_group() {
            let reason = format!("{needs_group}, though its later commits assume {DEFAULT_GROUP}");
            Some((Outcome::Varies, reason, true))
        } else if integer.is_asymmetric() {
            Some((Outcome::Wrong, "it ignores weight_correction".into(), false))
        } else if role == Role::Table {
            Some((Outcome::Slow, "gyre leaves the lookups in an INT8 table to the host's CPU".into(), true))
        } else {
            self.review_for_cuda(&reading, integer.shape)
        }
    }

    /// The format that the descriptor must name, or why none would do.
    fn format_of(&self, layer: &Layer<'_>, integer: &Integer<'_>) -> Result<&'static str, &'static str> {
        let is_typed = layer.weight.dtype == Dtype::I8 && integer.scales.dtype == Dtype::F32;
        match &integer.packing {
            Packing::Bytes => Ok(INT8_FORMAT),
            _ if !self.is_newer() => Err("it cannot load four-bit or other packed weights"),
            _ if !is_typed => Err("it needs packed weights in I8, and their rows' scales in F32"),
            Packing::Nibbles => Ok(W4A4_FORMAT),
            Packing::Grouped(Grouped {
                bits: 4,
                group: SCALE_GROUP,
                group_scales,
                codebook: Some(levels),
                ..
            }) if group_scales.tensor.dtype == Dtype::F8_E4M3
                && levels.dtype == Dtype::F32
                && levels.tensor.shape == [16] =>
            {
                Ok(W4A8_FORMAT)
            }
            Packing::Grouped(_) => {
                Err("it reads only 4-bit quants, with an F32 codebook and an F8_E4M3 scale for each 16")
            }
        }
    }

    fn review_for_cuda(&self, reading: &Reading, shape: [usize; 2]) -> Option<Verdict> {
        let has_group =
            |groups: &[usize]| !reading.convrot || groups.iter().any(|&it| reading.group == Some(it));
        let (is_taken, limits) = match self.generation {
            Generation::Older => (
                has_group(&[256]) && shape.iter().all(|size| size.is_multiple_of(4)),
                "a group of 256 and sizes that 4 divides",
            ),
            Generation::Newer => (has_group(&[64, 256]), "groups of 64 and 256"),
        };
        let reason = || format!("its CUDA backend takes only {limits}; gyre takes the rest too");
        (!is_taken).then(|| (Outcome::Slow, reason(), false))
    }
}
