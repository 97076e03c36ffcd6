//! What becomes of each tensor of a checkpoint.

mod codec;
mod destination;
mod four_bit;
mod layout;
mod patterns;
mod selector;
mod sensitive;
pub mod write;

use std::collections::BTreeMap;
use std::fmt;

use gyre_ops::Group;

use self::layout::Layout;
use self::selector::Selector;
use crate::Format;
use crate::descriptor::Descriptor;
use crate::layer::scaled::Scaled;
use crate::layer::{Integer, Layer, Storage};
use crate::names::{Renaming, Target};
use crate::{Checkpoint, Error, Rotation, Tensor};

/// The options of a conversion.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What most layers become. With four bits, the more sensitive ones are INT8.
    pub format: Format,
    /// Patterns for layers to have in `format`, though they are sensitive.
    pub include: Vec<String>,
    /// Patterns for layers to have in INT8, whatever `format` is. They win over `include`.
    pub int8: Vec<String>,
    /// Patterns for floating-point layers to leave alone. They win over the other patterns.
    pub exclude: Vec<String>,
    /// The largest rotation group to use; the default is 256.
    pub largest_group: Option<Group>,
    /// See [`Checkpoint::layers`].
    pub assumed: Option<Rotation>,
    /// Whether to keep the names of diffusers and llama.cpp, under which hosts may not load the model.
    pub keep_names: bool,
}

/// One tensor of the input, with its companions if it is a quantized weight.
#[derive(Debug)]
pub struct Entry<'a> {
    /// The tensor.
    pub tensor: &'a Tensor,
    pub(crate) action: Action<'a>,
    target: Target,
}

#[derive(Debug)]
pub enum Action<'a> {
    /// Not a layer's matrix.
    Copy,
    /// A matrix that is copied, and why.
    Keep(&'static str),
    /// GGUF's blocks become BF16; and for a layer's matrix, why.
    Decode(Option<&'static str>),
    Quantize(Source<'a>, Encoding),
    /// Scaled floats that are not quantized become plain ones, and why.
    Dequantize(Scaled<'a>, &'static str),
    /// Integers get the portable form of INT8, or of their own four bits.
    Rewrite(Integer<'a>, Descriptor, Format),
    /// Integers become F32 where either generation of stable-diffusion.cpp cannot read INT8.
    Expand(Integer<'a>),
}

/// A matrix that is to be quantized.
#[derive(Debug)]
pub enum Source<'a> {
    Floats(Scaled<'a>),
    Integers(Integer<'a>),
}

impl Source<'_> {
    /// Outputs and inputs.
    fn shape(&self) -> [usize; 2] {
        match self {
            Self::Floats(floats) => floats.matrix(),
            Self::Integers(integers) => integers.shape,
        }
    }
}

/// What a matrix is quantized to.
#[derive(Debug)]
pub struct Encoding {
    format: Format,
    group: Group,
    /// Why it is INT8, where four bits were asked for.
    why_int8: Option<&'static str>,
}

impl fmt::Display for Encoding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.format, Rotation::Group(self.group.size()))?;
        self.why_int8.map_or(Ok(()), |reason| write!(formatter, ": {reason}"))
    }
}

impl Entry<'_> {
    /// The layer's name in the input, if this is a layer's matrix.
    pub fn layer(&self) -> Option<&str> {
        let is_matrix = !matches!(self.action, Action::Copy | Action::Decode(None));
        self.tensor.name.strip_suffix(".weight").filter(|_| is_matrix)
    }

    /// The layer's format in the output, unless that is floating point.
    pub fn format(&self) -> Option<Format> {
        match self.action {
            Action::Quantize(_, Encoding { format, .. }) | Action::Rewrite(_, _, format) => Some(format),
            _ => None,
        }
    }
}

impl fmt::Display for Entry<'_> {
    /// What becomes of it.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dtype = self.tensor.type_name();
        match &self.action {
            Action::Copy => write!(formatter, "{dtype} kept"),
            Action::Keep(reason) => write!(formatter, "{dtype} kept: {reason}"),
            Action::Decode(None) => write!(formatter, "{dtype} -> BF16"),
            Action::Decode(Some(reason)) => write!(formatter, "{dtype} -> BF16: {reason}"),
            Action::Quantize(Source::Floats(from), to) => write!(formatter, "{from} -> {to}"),
            Action::Quantize(Source::Integers(from), to) => write!(formatter, "{from} -> {to}"),
            Action::Dequantize(from, reason) => {
                write!(formatter, "{from} -> {}: {reason}", from.plain_type())
            }
            Action::Rewrite(from, _, format) => {
                write!(formatter, "{from} -> {format} {}, exactly", from.rotation)
            }
            Action::Expand(from) => write!(formatter, "{from} -> F32, as stable-diffusion.cpp needs"),
        }
    }
}

/// A conversion that is known to be possible, as far as headers and descriptors can tell.
#[derive(Debug)]
pub struct Plan<'a> {
    pub(crate) checkpoint: &'a Checkpoint,
    entries: Vec<Entry<'a>>,
    renaming: Option<Renaming<'a>>,
    layout: Layout,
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
        let renaming = Renaming::of(checkpoint).filter(|_| !options.keep_names);
        let entry = |tensor: &'a Tensor| {
            let name = tensor.name.as_str();
            let target =
                renaming.as_ref().and_then(|it| it.target(name)).unwrap_or_else(|| Target::unchanged(name));
            Entry { tensor, action: selector.action(tensor, layers.remove(name)), target }
        };
        let kept = checkpoint.tensors().filter(|tensor| !replaced.contains(tensor.name.as_str()));
        let mut entries: Vec<_> = kept.map(entry).collect();
        entries.sort_by_cached_key(|entry| natural_order(&entry.tensor.name));
        if entries.iter().all(|it| matches!(it.action, Action::Copy | Action::Keep(_) | Action::Decode(_))) {
            return Err(Error::Options(format!("there is no layer to convert ({})", why_nothing(&entries))));
        }
        let layout = Layout::new(checkpoint, &entries)?;
        Ok(Self { checkpoint, entries, renaming, layout })
    }

    /// Which names of the input give way to the model's original ones, such as `diffusers' names for Wan`.
    pub fn renamed(&self) -> Option<String> {
        self.renaming.as_ref().map(Renaming::description)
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

/// Why `entries` leave every layer as it is.
fn why_nothing(entries: &[Entry<'_>]) -> String {
    let values_of = |is_meant: fn(usize) -> bool| {
        let tensors = entries.iter().map(|entry| entry.tensor).filter(|tensor| is_meant(tensor.shape.len()));
        tensors.filter(|tensor| tensor.last_part() == "weight").map(Tensor::count).sum::<usize>()
    };
    if values_of(|axes| axes >= 4) > values_of(|axes| axes < 4) {
        return "it is made of convolutions, as VAEs and ESRGAN are, and hosts run those only in floating point; \
            use the file as it is"
            .into();
    }
    let kept = entries.iter().find_map(|entry| Some(format!("for one, {} is {entry}", entry.layer()?)));
    kept.unwrap_or_else(|| "no tensor is a matrix whose name ends in `.weight`".into())
}
