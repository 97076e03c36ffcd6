//! From a node's signature to the launches that compute it.

use gyre_graph::Error;
use gyre_ops::{Refusal, Signature};

use crate::kernel::Kernel;
use crate::profile::Profile;
use crate::stream::Stream;
use crate::target::Target;

/// One way to compute one signature.
pub trait Launcher: Send + Sync {
    /// The kernels that it runs, for logs and reports.
    fn route(&self) -> String;
    /// Every kernel that it may launch.
    fn kernels(&self) -> Vec<Kernel>;
    /// The scratch memory that it needs.
    fn scratch_bytes(&self) -> usize;
    /// Starts the work.
    fn launch(&self, stream: &mut Stream, at: &Addresses<'_>) -> Result<(), Error>;
}

/// Where a launch's tensors are.
pub struct Addresses<'a> {
    /// In the signature's order.
    pub inputs: &'a [u64],
    /// The result.
    pub output: u64,
    /// At least [`Launcher::scratch_bytes`] bytes.
    pub scratch: u64,
}

/// The gate. There are no planners yet.
pub fn plan(_profile: &Profile, signature: &Signature) -> Result<Box<dyn Launcher>, Refusal> {
    Err(Refusal::Op { name: signature.to_string() })
}

/// Every kernel that is shipped for `target`.
pub fn catalog(_target: &Target) -> Vec<Kernel> {
    Vec::new()
}
