//! Choosing each tensor's action, from its name, its shape and the options.

use std::cmp;

use gyre_ops::Group;
use gyre_ops::convrot::MAX_DEPTH;

use super::patterns::Patterns;
use super::sensitive::{self, MODULATION, Sensitive, Stacks};
use super::{Action, Encoding, Format, Options, Source};
use crate::descriptor::{Descriptor, TENSOR_PART, W4A4_DEPTH};
use crate::layer::scaled::Scaled;
use crate::layer::{Integer, Layer, Packing, Storage};
use crate::stable_diffusion::{Role, Roles};
use crate::{Checkpoint, Error, Rotation, Tensor};

/// A smaller group spreads outliers too little to be worth a layer's precision, unless it is asked for.
const SMALLEST_GROUP: usize = 16;

pub struct Selector<'a> {
    checkpoint: &'a Checkpoint,
    format: Format,
    include: Patterns,
    exclude: Patterns,
    int8: Patterns,
    sensitive: Sensitive,
    stacks: Stacks<'a>,
    roles: Roles,
    largest_group: Group,
}

impl<'a> Selector<'a> {
    pub fn new(checkpoint: &'a Checkpoint, options: &Options) -> Result<Self, Error> {
        let names = checkpoint.tensors().map(|tensor| tensor.name.as_str());
        let weights: Vec<_> = names.filter(|name| name.ends_with(".weight")).collect();
        Ok(Self {
            checkpoint,
            format: options.format,
            include: Patterns::new(&options.include, &weights)?,
            exclude: Patterns::new(&options.exclude, &weights)?,
            int8: Patterns::new(&options.int8, &weights)?,
            sensitive: Sensitive::new(),
            stacks: Stacks::new(&weights),
            roles: Roles::of(checkpoint),
            largest_group: options.largest_group.unwrap_or(Group::ALL[3]),
        })
    }

    pub fn action(&self, tensor: &'a Tensor, layer: Option<Layer<'a>>) -> Action<'a> {
        let keep = |reason: Option<&'static str>| match tensor.blocks {
            Some(_) => Action::Decode(reason),
            None => reason.map_or(Action::Copy, Action::Keep),
        };
        let Some(name) = tensor.name.strip_suffix(".weight") else { return keep(None) };
        match layer {
            Some(Layer { storage: Storage::Integer(integer), descriptor, .. }) => {
                self.for_integers(name, tensor, integer, descriptor)
            }
            Some(Layer { storage: Storage::Scaled(scaled), .. }) => {
                match self.encoding(name, tensor, &scaled.shape) {
                    Ok(encoding) => Action::Quantize(Source::Floats(scaled), encoding),
                    Err(reason) => Action::Dequantize(scaled, reason),
                }
            }
            None if tensor.shape.len() != 2 || tensor.count() == 0 => keep(None),
            None if !tensor.is_float() && !tensor.is_fp8() => {
                keep(Some("only F32, F16, BF16 and FP8 are quantized"))
            }
            None if self.checkpoint.quantization_parameters(name, tensor).next().is_some()
                || self.checkpoint.part(name, TENSOR_PART).is_some() =>
            {
                keep(Some("it has scales or a descriptor of its own"))
            }
            None => match self.encoding(name, tensor, &tensor.shape) {
                Ok(encoding) => Action::Quantize(Source::Floats(Scaled::plain(tensor)), encoding),
                Err(reason) => keep(Some(reason)),
            },
        }
    }

    /// Integers are rounded again only to make four bits of them.
    fn for_integers(
        &self,
        name: &str,
        weight: &Tensor,
        from: Integer<'a>,
        descriptor: Descriptor,
    ) -> Action<'a> {
        if self.needs_floats(name) && !self.is_included(weight) {
            return Action::Expand(from);
        }
        let has_format = match &from.packing {
            Packing::Bytes => false,
            Packing::Nibbles => self.format == Format::W4A4,
            Packing::Grouped(grouped) => self.format == Format::W4A8 && grouped.is_portable(),
        };
        let has_group = matches!(from.rotation, Rotation::Group(group) if Group::new(group).is_ok());
        if has_format && has_group && self.why_not_packed(name, weight, from.shape).is_none() {
            return Action::Rewrite(from, descriptor, self.format);
        }
        match self.encoding(name, weight, &from.shape) {
            Ok(to) if to.format != Format::Int8 => Action::Quantize(Source::Integers(from), to),
            _ => Action::Rewrite(from, descriptor, Format::Int8),
        }
    }

    /// How a layer is quantized, or why it is not.
    fn encoding(&self, name: &str, weight: &Tensor, shape: &[usize]) -> Result<Encoding, &'static str> {
        let &[outputs, inputs] = shape else { return Err("it is no matrix") };
        let (is_four_bit, is_included) = (self.format != Format::Int8, self.is_included(weight));
        let kind = self.sensitive.kind(name, [outputs, inputs]);
        // In floating point these would be up to two thirds of a four-bit file.
        let modulation =
            kind.filter(|&it| it == MODULATION && is_four_bit && sensitive::block(name).is_some());
        let needs_floats = self.needs_floats(name).then_some("stable-diffusion.cpp needs floats here");
        let obstacles = [
            self.exclude.match_name(&weight.name).then_some("excluded"),
            kind.filter(|_| modulation.is_none()).or(needs_floats).filter(|_| !is_included),
            (inputs > MAX_DEPTH).then_some("its rows are too long for an INT8 matmul"),
        ];
        obstacles.into_iter().flatten().next().map_or(Ok(()), Err)?;

        let smallest = self.largest_group.size().clamp(Group::ALL[0].size(), SMALLEST_GROUP);
        let group = Group::largest_dividing(inputs)
            .map(|group| cmp::min_by_key(group, self.largest_group, |it| it.size()))
            .filter(|group| group.size() >= smallest)
            .ok_or("no rotation group divides its inputs")?;
        let delicate = modulation.or(self.stacks.is_at_an_end(name).then_some("a first or last block"));
        let why_int8 =
            self.why_not_packed(name, weight, [outputs, inputs]).or(delicate.filter(|_| !is_included));
        let why_int8 = why_int8.filter(|_| is_four_bit);
        Ok(Encoding { format: why_int8.map_or(self.format, |_| Format::Int8), group, why_int8 })
    }

    /// What forbids four bits, even in a layer that is included.
    fn why_not_packed(
        &self,
        name: &str,
        weight: &Tensor,
        shape @ [_, inputs]: [usize; 2],
    ) -> Option<&'static str> {
        let reasons = [
            self.int8.match_name(&weight.name).then_some("as asked"),
            (!inputs.is_multiple_of(W4A4_DEPTH)).then_some("four bits need a multiple of 64 inputs"),
            sensitive::gives_a_size(name, self.sensitive.kind(name, shape))
                .then_some("hosts read the model's shape from it"),
        ];
        reasons.into_iter().flatten().next()
    }

    fn is_included(&self, weight: &Tensor) -> bool {
        let name = &weight.name;
        (self.include.match_name(name) || self.int8.match_name(name)) && !self.exclude.match_name(name)
    }

    fn needs_floats(&self, layer: &str) -> bool {
        match self.roles.of_layer(layer) {
            Role::Linear => false,
            // The older host loads no four-bit file anyway.
            Role::Measured => self.format == Format::Int8,
            Role::LinearInF32 | Role::Table | Role::Bare => true,
        }
    }
}
