//! Launchers for the many ops that need only one kernel.
//!
//! The planner fills in the kernel's argument but for the addresses, and gives a closure that adds those.

use bytemuck::Pod;

use super::limits::passes;
use super::*;

/// The most threads in one launch, which keeps its grid within both vendors' limits.
pub(super) const MAX_GRID_THREADS: usize = 1 << 30;

/// What an op's `plan` returns.
pub(super) type PlanResult = Result<Box<dyn Launcher>, Refusal>;

struct SingleKernel<F> {
    kernel: Kernel,
    scratch_bytes: usize,
    launch: F,
}

impl<F> Launcher for SingleKernel<F>
where
    F: Fn(&mut dyn Dispatch, &Kernel, &Addresses<'_>) -> Result<(), Error> + Send + Sync,
{
    fn kernels(&self) -> Vec<Kernel> {
        vec![self.kernel.clone()]
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        (self.launch)(stream, &self.kernel, at)
    }
}

/// A plan in which `launch` starts `kernel` any number of times.
pub(super) fn launch_with(
    kernel: Kernel,
    scratch_bytes: usize,
    launch: impl Fn(&mut dyn Dispatch, &Kernel, &Addresses<'_>) -> Result<(), Error> + Send + Sync + 'static,
) -> PlanResult {
    Ok(Box::new(SingleKernel { kernel, scratch_bytes, launch }))
}

/// A plan of one launch, with no scratch.
pub(super) fn launch_once<P: Pod>(
    kernel: Kernel,
    geometry: Geometry,
    params: impl Fn(&Addresses<'_>) -> P + Send + Sync + 'static,
) -> PlanResult {
    launch_with(kernel, 0, move |stream, kernel, at| stream.launch(kernel, geometry, &params(at)))
}

/// A plan that runs `threads` independent threads in CTAs of `block`, in as many launches as that takes. `params`
/// gets the index of a launch's first thread.
pub(super) fn launch_threads<P: Pod>(
    kernel: Kernel,
    threads: usize,
    block: u32,
    params: impl Fn(&Addresses<'_>, u64) -> P + Send + Sync + 'static,
) -> PlanResult {
    launch_with(kernel, 0, move |stream, kernel, at| {
        passes(threads, MAX_GRID_THREADS).try_for_each(|pass| {
            let geometry = blocks(pass.len().div_ceil(block as usize), block);
            stream.launch(kernel, geometry, &params(at, pass.start as u64))
        })
    })
}
