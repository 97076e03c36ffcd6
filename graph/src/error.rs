//! What can go wrong between building a graph and reading its results.

use gyre_ops::Refusal;

/// A failure. None of them leaves a device or a queue unusable, unless the driver itself is lost.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the message of each variant explains its fields")]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("no device runs {node}: {}", list(refusals))]
    NoDevice { node: String, refusals: Vec<(String, Refusal)> },
    #[error("{device} is out of memory: {bytes} bytes were asked for")]
    OutOfMemory { device: String, bytes: usize },
    #[error("{bytes} bytes at offset {offset} do not fit a buffer of {size} bytes")]
    OutOfBounds { offset: usize, bytes: usize, size: usize },
    #[error("{device} was given a plan or a buffer of another device")]
    WrongDevice { device: String },
    /// The caller broke a documented rule.
    #[error("{0}")]
    Misuse(String),
    /// A driver, a compiler or a library failed or is missing.
    #[error("{device}: {message}")]
    Device { device: String, message: String },
}

fn list(refusals: &[(String, Refusal)]) -> String {
    if refusals.is_empty() {
        return "there are no devices".into();
    }
    refusals.iter().map(|(device, why)| format!("on {device}, {why}")).collect::<Vec<_>>().join("; ")
}
