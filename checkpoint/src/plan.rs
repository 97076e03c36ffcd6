//! What becomes of each tensor of a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use gyre_ops::Group;
use gyre_ops::convrot::MAX_DEPTH;

use crate::descriptor::TENSOR_PART;
use crate::layer::{COMPANIONS, Layer, Rotation, Storage};
use crate::select::{Patterns, Sensitive};
use crate::stable_diffusion::{Role, Roles};
use crate::{Checkpoint, Error, Tensor};

/// A smaller group spreads outliers too little to be worth a layer's precision, unless it is asked for.
const SMALLEST_GROUP: usize = 16;

/// A user's wishes.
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
    Quantize(Group),
    /// Integers get their portable form. Floats are copied, and get their descriptor as a tensor.
    Rewrite(Layer<'a>),
    /// Integers become F32 where either generation of stable-diffusion.cpp cannot read INT8.
    Expand(Layer<'a>),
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
            Action::Quantize(group) => write!(formatter, "{dtype} -> INT8 {}", Rotation::Group(group.size())),
            Action::Rewrite(layer @ Layer { storage: Storage::Integer(integer), .. }) => {
                write!(formatter, "{layer} -> INT8 {}, exactly", integer.rotation)
            }
            Action::Rewrite(layer) => write!(formatter, "{layer} kept: it has no exact INT8 form"),
            Action::Expand(layer) => write!(formatter, "{layer} -> F32, as stable-diffusion.cpp needs"),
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
        let mut layers = BTreeMap::new();
        let mut replaced = BTreeSet::new();
        for layer in checkpoint.layers(options.assumed) {
            let layer = layer?;
            let parts: &[&str] = match &layer.storage {
                Storage::Integer(integer) if integer.is_asymmetric() => {
                    let problem = "its weight_correction makes it asymmetric, so it has no exact INT8 form";
                    return Err(Error::layer(layer.name, format!("{problem}; convert the original instead")));
                }
                Storage::Integer(_) => &COMPANIONS,
                Storage::Float(_) => &[TENSOR_PART],
            };
            replaced.extend(parts.iter().map(|part| format!("{}.{part}", layer.name)));
            layers.insert(layer.weight.name.as_str(), layer);
        }

        let chooser = Chooser::new(checkpoint, options)?;
        let mut entries: Vec<_> = (checkpoint.tensors().filter(|tensor| !replaced.contains(&tensor.name)))
            .map(|tensor| Entry {
                tensor,
                action: chooser.action(tensor, layers.remove(tensor.name.as_str())),
            })
            .collect();
        entries.sort_by_cached_key(|entry| natural_order(&entry.tensor.name));
        let is_work = |entry: &Entry<'_>| match &entry.action {
            Action::Rewrite(layer) => matches!(layer.storage, Storage::Integer(_)),
            action => matches!(action, Action::Quantize(_) | Action::Expand(_)),
        };
        if !entries.iter().any(is_work) {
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

struct Chooser<'a> {
    checkpoint: &'a Checkpoint,
    include: Patterns,
    exclude: Patterns,
    sensitive: Sensitive,
    roles: Roles,
    /// Best first.
    groups: Vec<Group>,
}

impl<'a> Chooser<'a> {
    fn new(checkpoint: &'a Checkpoint, options: &Options) -> Result<Self, Error> {
        let names = checkpoint.tensors().map(|tensor| tensor.name.as_str());
        let weights: Vec<_> = names.filter(|name| name.ends_with(".weight")).collect();
        let largest = options.largest_group.map_or(usize::MAX, Group::size);
        let allowed = SMALLEST_GROUP.min(largest)..=largest;
        Ok(Self {
            checkpoint,
            include: Patterns::new(&options.include, &weights)?,
            exclude: Patterns::new(&options.exclude, &weights)?,
            sensitive: Sensitive::new(),
            roles: Roles::of(checkpoint),
            groups: Group::ALL.into_iter().rev().filter(|group| allowed.contains(&group.size())).collect(),
        })
    }

    fn action(&self, tensor: &Tensor, layer: Option<Layer<'a>>) -> Action<'a> {
        let is_excluded = self.exclude.match_name(&tensor.name);
        let is_included = !is_excluded && self.include.match_name(&tensor.name);
        let needs_floats = |name| self.roles.of_layer(name) != Role::Linear;
        if let Some(layer) = layer {
            let must_be_float = matches!(layer.storage, Storage::Integer(_)) && needs_floats(layer.name);
            return if must_be_float && !is_included {
                Action::Expand(layer)
            } else {
                Action::Rewrite(layer)
            };
        }
        let (Some(name), &[outputs @ (1..), inputs @ (1..)]) =
            (tensor.name.strip_suffix(".weight"), &tensor.shape[..])
        else {
            return Action::Copy;
        };
        let sensitive = self.sensitive.kind(name, [outputs, inputs]);
        let sensitive = sensitive.or(needs_floats(name).then_some("stable-diffusion.cpp needs floats here"));
        let obstacles = [
            is_excluded.then_some("excluded"),
            (!tensor.is_float()).then_some("only F32, F16 and BF16 are quantized"),
            sensitive.filter(|_| !is_included),
            (inputs > MAX_DEPTH).then_some("its rows are too long for an INT8 product"),
            (COMPANIONS.iter().any(|part| self.checkpoint.part(name, part).is_some()))
                .then_some("it has scales or a descriptor of its own"),
        ];
        let group = self.groups.iter().find(|group| inputs.is_multiple_of(group.size()));
        match (obstacles.into_iter().flatten().next(), group) {
            (Some(reason), _) => Action::Keep(reason),
            (None, None) => Action::Keep("no rotation group divides its inputs"),
            (None, Some(&group)) => Action::Quantize(group),
        }
    }
}
