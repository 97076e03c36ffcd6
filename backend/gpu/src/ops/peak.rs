//! The kernel that measures how fast a card multiplies operands that are in registers.

use std::fmt;

use super::args::MultiplyRegistersParams;
use super::*;

const THREADS: u32 = 256;
/// A multiple of the one or two that an SM holds, so that no SM is idle at the end.
const BLOCKS_PER_SM: usize = 4;
/// A launch then takes milliseconds, which hides its start and its end.
const STEPS: usize = 2048;

/// An instruction whose peak rate can be measured. Its value is the kernel's `MMA_OPERAND_BYTES`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peak {
    /// DP4A on NVIDIA, `sdot4` or `sudot4` on AMD, and scalar code on a card with none.
    Dot4 = 0,
    /// The INT8 MMA atom.
    Int8Mma = 1,
    /// The F16 MMA atom, with F32 sums.
    F16Mma = 2,
}

impl Peak {
    /// Those that `target` has.
    pub fn available(target: &Target) -> Vec<Self> {
        let mmas = [Self::F16Mma, Self::Int8Mma].into_iter().filter(|_| target.caps().mma.is_some());
        [Self::Dot4].into_iter().chain(mmas).collect()
    }

    /// The kernel that loops over it.
    pub fn kernel(self) -> Kernel {
        Kernel::new("multiply_registers", vec![("MMA_OPERAND_BYTES", self as u32)])
    }

    /// The operations of one launch, of which a multiply-add is two.
    pub fn operations(self, props: &DeviceProps) -> f64 {
        // M, N and K of a thread's tile for `dot4`, and otherwise of a warp's or wavefront's.
        let warps = (THREADS / props.target.caps().wave_size) as usize;
        let (tiles, [m, n, k]) = match self {
            Self::Dot4 => (THREADS as usize, [8, 8, 8]),
            Self::Int8Mma => (warps, [64, 32, 64]),
            Self::F16Mma => (warps, [64, 32, 32]),
        };
        2.0 * (block_count(props) * tiles) as f64 * (STEPS * m * n * k) as f64
    }

    /// Runs the loop on every SM. The word at `checksum` may be overwritten.
    pub fn launch(self, stream: &mut dyn Dispatch, props: &DeviceProps, checksum: u64) -> Result<(), Error> {
        let params = MultiplyRegistersParams { checksum, steps: STEPS as u64 };
        stream.launch(&self.kernel(), blocks(block_count(props), THREADS), &params)
    }
}

impl fmt::Display for Peak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Dot4 => "dp4a",
            Self::Int8Mma => "INT8 mma",
            Self::F16Mma => "F16 mma, F32 sums",
        })
    }
}

fn block_count(props: &DeviceProps) -> usize {
    BLOCKS_PER_SM * props.sm_count as usize
}

pub(crate) fn catalog(target: &Target) -> Vec<Kernel> {
    Peak::available(target).into_iter().map(Peak::kernel).collect()
}
