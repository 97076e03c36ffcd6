//! What a launcher asks of a stream. Tests implement it to record launches without a card.

use bytemuck::Pod;

use super::*;
pub use crate::blas::{Element, Gemm};
pub use crate::runtime::stream::{Geometry, TensorMap, TmaLayout};

/// A stream, as launchers see it.
pub trait Dispatch {
    /// Starts `kernel` with `args` as its one argument.
    fn launch_bytes(
        &mut self,
        kernel: &Kernel,
        geometry: Geometry,
        cluster: Option<[u32; 3]>,
        args: &[u8],
    ) -> Result<(), Error>;

    /// Encodes a TMA descriptor.
    fn encode_map(&mut self, layout: &TmaLayout<'_>) -> Result<TensorMap, Error>;

    /// How many clusters of `kernel` the card can hold at once.
    fn resident_clusters(&mut self, kernel: &Kernel, geometry: Geometry, size: u32) -> Result<u32, Error>;

    /// False once it is known that the BLAS will run no GEMM of `input`.
    fn may_have_blas(&self, input: Element) -> bool;

    /// Returns whether the BLAS started `gemm`.
    fn try_blas(&mut self, gemm: Gemm) -> Result<bool, Error>;
}

impl dyn Dispatch + '_ {
    /// Starts `kernel` with `args` as its one argument.
    pub fn launch<A: Pod>(&mut self, kernel: &Kernel, geometry: Geometry, args: &A) -> Result<(), Error> {
        self.launch_in_clusters(kernel, geometry, None, args)
    }

    pub(super) fn launch_in_clusters<A: Pod>(
        &mut self,
        kernel: &Kernel,
        geometry: Geometry,
        cluster: Option<[u32; 3]>,
        args: &A,
    ) -> Result<(), Error> {
        self.launch_bytes(kernel, geometry, cluster, bytemuck::bytes_of(args))
    }
}
