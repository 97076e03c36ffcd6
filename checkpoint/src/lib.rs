//! Reads safetensors and GGUF checkpoints, and writes them as the INT8 or four-bit ConvRot that ComfyUI and stable-diffusion.cpp load.
//!
//! [`Checkpoint`] holds the headers, and [`Checkpoint::layers`] says how each quantized layer is stored. A
//! [`Plan`] decides what becomes of each tensor, and writes the new file a few rows at a time.
//!
//! Shapes are outermost first, as in safetensors files, except in [`gguf`].
#![forbid(unsafe_code)]

mod checkpoint;
mod convert;
mod descriptor;
mod file;
mod format;
pub mod gguf;
mod json;
mod layer;
mod names;
mod os;
mod rotation;
mod shards;
pub mod stable_diffusion;
mod values;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

pub use checkpoint::Checkpoint;
pub use convert::write::Progress;
pub use convert::{Entry, Options, Plan};
pub use file::Tensor;
pub use format::Format;
pub use layer::Layer;
pub use rotation::Rotation;

/// Why a checkpoint cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// The system refused.
    #[error("{}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
    /// A file is not what it must be.
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    /// A layer is incomplete, ambiguous or of a kind that cannot be converted.
    #[error("{layer}.weight: {problem}")]
    Layer { layer: String, problem: String },
    /// The options ask for something that cannot be done.
    #[error("{0}")]
    Options(String),
}

impl Error {
    fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Io { path: path.to_owned(), error }
    }

    fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }

    fn layer(layer: &str, problem: impl Display) -> Self {
        Self::Layer { layer: layer.to_owned(), problem: problem.to_string() }
    }
}
