//! What becomes of each tensor of a checkpoint.

mod codec;
mod destination;
mod select;
pub mod write;

use std::collections::BTreeMap;
use std::{cmp, fmt};

use gyre_ops::Group;
use gyre_ops::convrot::MAX_DEPTH;

use self::select::{Patterns, Sensitive};
use crate::descriptor::{Descriptor, TENSOR_PART};
use crate::layer::scaled::Scaled;
use crate::layer::{Integer, Layer, Storage};
use crate::stable_diffusion::{Role, Roles};
use crate::{Checkpoint, Error, Rotation, Tensor};

/// A smaller group spreads outliers too little to be worth a layer's precision, unless it is asked for.
const SMALLEST_GROUP: usize = 16;

/// The options of a conversion.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Patterns for layers to have in INT8, though they are sensitive.
    pub include: Vec<String>,
    /// Patterns for floating-point layers to leave alone. They win over `include`.
    pub exclude: Vec<String>,
    /// The largest rotation group to use; the default is 256.
    pub largest_group: Option<Group>,
    /// See [`Checkpoint::layers`].
    pub assumed: Option<Rotation>,
}

/// One tensor of the input, with its companions if it is a quantized weight.
#[derive(Debug)]
pub struct Entry<'a> {
    /// The tensor.
    pub tensor: &'a Tensor,
    pub(crate) action: Action<'a>,
}

#[derive(Debug)]
pub enum Action<'a> {
    /// Not a layer's matrix.
    Copy,
    /// A matrix that is copied, and why.
    Keep(&'static str),
    Quantize(Scaled<'a>, Group),
    /// Scaled floats that are not quantized become plain ones, and why.
    Dequantize(Scaled<'a>, &'static str),
    /// Integers get their portable form.
    Rewrite(Integer<'a>, Descriptor),
    /// Integers become F32 where either generation of stable-diffusion.cpp cannot read INT8.
    Expand(Integer<'a>),
}

impl Entry<'_> {
    /// The layer's name, if this is a layer's matrix.
    pub fn layer(&self) -> Option<&str> {
        self.tensor.name.strip_suffix(".weight").filter(|_| !matches!(self.action, Action::Copy))
    }
}

impl fmt::Display for Entry<'_> {
    /// What becomes of it.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dtype = self.tensor.dtype;
        match &self.action {
            Action::Copy => write!(formatter, "{dtype} kept"),
            Action::Keep(reason) => write!(formatter, "{dtype} kept: {reason}"),
            Action::Quantize(from, group) => {
                write!(formatter, "{from} -> INT8 {}", Rotation::Group(group.size()))
            }
            Action::Dequantize(from, reason) => {
                write!(formatter, "{from} -> {}: {reason}", from.plain_type())
            }
            Action::Rewrite(from, _) => write!(formatter, "{from} -> INT8 {}, exactly", from.rotation),
            Action::Expand(from) => write!(formatter, "{from} -> F32, as stable-diffusion.cpp needs"),
        }
    }
}

/// A conversion that is known to be possible, as far as headers and descriptors can tell.
#[derive(Debug)]
pub struct Plan<'a> {
    pub(crate) checkpoint: &'a Checkpoint,
    entries: Vec<Entry<'a>>,
}

impl<'a> Plan<'a> {
    /// Reads no weights.
    pub fn new(checkpoint: &'a Checkpoint, options: &Options) -> Result<Self, Error> {
        let layers = checkpoint.layers(options.assumed).collect::<Result<Vec<_>, _>>()?;
        let is_asymmetric =
            |layer: &&Layer<'_>| matches!(&layer.storage, Storage::Integer(it) if it.is_asymmetric());
        if let Some(layer) = layers.iter().find(is_asymmetric) {
            let problem = "its weight_correction makes it asymmetric, so it has no exact INT8 form";
            return Err(Error::layer(layer.name, format!("{problem}; convert the original instead")));
        }
        let replaced = checkpoint.replaced(&layers);
        let mut layers: BTreeMap<_, _> = layers.into_iter().map(|it| (it.weight.name.as_str(), it)).collect();

        let selector = Selector::new(checkpoint, options)?;
        let mut entries: Vec<_> = (checkpoint
            .tensors()
            .filter(|tensor| !replaced.contains(tensor.name.as_str())))
        .map(|tensor| Entry { tensor, action: selector.action(tensor, layers.remove(tensor.name.as_str())) })
        .collect();
        entries.sort_by_cached_key(|entry| natural_order(&entry.tensor.name));
        if entries.iter().all(|entry| matches!(entry.action, Action::Copy | Action::Keep(_))) {
            let kept =
                entries.iter().find_map(|entry| Some(format!("for one, {} is {entry}", entry.layer()?)));
            let why = kept.unwrap_or_else(|| "no tensor is a matrix whose name ends in `.weight`".into());
            return Err(Error::Options(format!("there is no layer to convert ({why})")));
        }
        Ok(Self { checkpoint, entries })
    }

    /// In the order in which they are written.
    pub fn entries(&self) -> &[Entry<'a>] {
        &self.entries
    }
}

/// Puts block 2 before block 10.
fn natural_order(name: &str) -> Vec<Result<u64, &str>> {
    name.split('.').map(|part| part.parse().map_err(|_| part)).collect()
}

struct Selector<'a> {
    checkpoint: &'a Checkpoint,
    include: Patterns,
    exclude: Patterns,
    sensitive: Sensitive,
    roles: Roles,
    largest_group: Group,
}

impl<'a> Selector<'a> {
    fn new(checkpoint: &'a Checkpoint, options: &Options) -> Result<Self, Error> {
        let names = checkpoint.tensors().map(|tensor| tensor.name.as_str());
        let weights: Vec<_> = names.filter(|name| name.ends_with(".weight")).collect();
        Ok(Self {
            checkpoint,
            include: Patterns::new(&options.include, &weights)?,
            exclude: Patterns::new(&options.exclude, &weights)?,
            sensitive: Sensitive::new(),
            roles: Roles::of(checkpoint),
            largest_group: options.largest_group.unwrap_or(Group::ALL[3]),
        })
    }

    fn action(&self, tensor: &'a Tensor, layer: Option<Layer<'a>>) -> Action<'a> {
        let Some(name) = tensor.name.strip_suffix(".weight") else { return Action::Copy };
        match layer {
            Some(Layer { storage: Storage::Integer(integer), descriptor, .. }) => {
                if self.needs_floats(name) && !self.is_included(tensor) {
                    Action::Expand(integer)
                } else {
                    Action::Rewrite(integer, descriptor)
                }
            }
            Some(Layer { storage: Storage::Scaled(scaled), .. }) => match self.group(name, &scaled) {
                Ok(group) => Action::Quantize(scaled, group),
                Err(reason) => Action::Dequantize(scaled, reason),
            },
            None if tensor.shape.len() != 2 || tensor.count() == 0 => Action::Copy,
            None if !tensor.is_float() && !tensor.is_fp8() => {
                Action::Keep("only F32, F16, BF16 and FP8 are quantized")
            }
            None if self.checkpoint.quantization_parameters(name, tensor).next().is_some()
                || self.checkpoint.part(name, TENSOR_PART).is_some() =>
            {
                Action::Keep("it has scales or a descriptor of its own")
            }
            None => {
                let plain = Scaled::plain(tensor);
                self.group(name, &plain).map_or_else(Action::Keep, |group| Action::Quantize(plain, group))
            }
        }
    }

    /// The rotation for a layer of floats, or why it is not quantized.
    fn group(&self, name: &str, layer: &Scaled<'_>) -> Result<Group, &'static str> {
        let [outputs, inputs] = layer.shape[..] else { return Err("it is no matrix") };
        let sensitive = self.sensitive.kind(name, [outputs, inputs]);
        let sensitive =
            sensitive.or(self.needs_floats(name).then_some("stable-diffusion.cpp needs floats here"));
        let obstacles = [
            self.exclude.match_name(&layer.weight.name).then_some("excluded"),
            sensitive.filter(|_| !self.is_included(layer.weight)),
            (inputs > MAX_DEPTH).then_some("its rows are too long for an INT8 matmul"),
        ];
        let smallest = self.largest_group.size().clamp(Group::ALL[0].size(), SMALLEST_GROUP);
        let group = Group::largest_dividing(inputs)
            .map(|group| cmp::min_by_key(group, self.largest_group, |it| it.size()))
            .filter(|group| group.size() >= smallest);
        obstacles
            .into_iter()
            .flatten()
            .next()
            .map_or(group.ok_or("no rotation group divides its inputs"), Err)
    }

    fn is_included(&self, weight: &Tensor) -> bool {
        self.include.match_name(&weight.name) && !self.exclude.match_name(&weight.name)
    }

    fn needs_floats(&self, layer: &str) -> bool {
        self.roles.of_layer(layer) != Role::Linear
    }
}
