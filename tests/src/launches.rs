//! What a plan for an AMD card without a BLAS would launch.

use gyre_gpu::jit::Kernel;
use gyre_gpu::ops::dispatch::{Dispatch, Element, Gemm, Geometry, TensorMap, TmaLayout};
use gyre_gpu::ops::{Addresses, Launcher, Neighbours};
use gyre_graph::Error;
use gyre_ops::Signature;

struct Launches(Vec<(Kernel, Geometry)>);

impl Dispatch for Launches {
    fn launch_bytes(
        &mut self,
        kernel: &Kernel,
        geometry: Geometry,
        _: Option<[u32; 3]>,
        _: &[u8],
    ) -> Result<(), Error> {
        self.0.push((kernel.clone(), geometry));
        Ok(())
    }

    fn encode_map(&mut self, _: &TmaLayout<'_>) -> Result<TensorMap, Error> {
        unreachable!("AMD has no TMA")
    }

    fn resident_clusters(&mut self, _: &Kernel, _: Geometry, _: u32) -> Result<u32, Error> {
        unreachable!("AMD has no clusters")
    }

    fn may_have_blas(&self, _: Element) -> bool {
        false
    }

    fn try_blas(&mut self, _: Gemm) -> Result<bool, Error> {
        Ok(false)
    }
}

/// The launches of `launcher`, which was planned for `signature`, in order.
pub fn of(launcher: &dyn Launcher, signature: &Signature) -> Vec<(Kernel, Geometry)> {
    let (inputs, mut launches) = (&vec![0; signature.inputs().len()], Launches(Vec::new()));
    let at = Addresses { inputs, outputs: &[0], scratch: 0, zeroed: 0, neighbours: Neighbours::default() };
    launcher.launch(&mut launches, &at).expect("no launch fails here");
    launches.0
}
