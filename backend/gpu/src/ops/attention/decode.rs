//! Hopper's kernel for a decoding step over a short cache.

use gyre_graph::Error;
use gyre_ops::DType;

use super::{Aids, Engine, Layer, MAX_CLUSTER, Needs, Work};
use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::has_aligned_rows;
use crate::ops::{WARP, count};
use crate::runtime::stream::Geometry;

const HEADS: [usize; 2] = [64, 128];
const TILE_ROWS: usize = 8;
const WARP_KEYS: usize = 16;
/// A block's warps are a multiple of the first number, and at most the second.
const WARP_BATCH: usize = 4;
const MAX_WARPS: usize = 16;
/// With more than this many on each multiprocessor, the kernel that stages its keys in shared memory is quicker.
const BUSIEST_WARPS: usize = 8;

fn kernel(head: usize) -> Kernel {
    Kernel::new("attention_decode", vec![("HEAD", count(head))])
}

pub fn catalog(target: &Target) -> Vec<Kernel> {
    HEADS.into_iter().filter(|_| target.caps().wgmma).map(kernel).collect()
}

pub struct Step {
    head: usize,
    tiles: usize,
    cluster: usize,
    warps: usize,
}

impl Step {
    pub fn plan(props: &DeviceProps, work: &Work) -> Option<Self> {
        let Work { op, inputs, sizes, .. } = work;
        let head = HEADS.into_iter().find(|&head| [sizes.key_width, sizes.value_width] == [head; 2])?;
        let (tiles, all_warps) = (work.tiles(TILE_ROWS), sizes.positions.div_ceil(WARP_KEYS));
        let sm_count = props.sm_count as usize;
        let warps = all_warps.div_ceil((sm_count / tiles).clamp(1, MAX_CLUSTER)).next_multiple_of(WARP_BATCH);
        let takes = props.target.caps().wgmma
            && inputs.keys.dtype() == DType::F16
            && has_aligned_rows(&inputs.queries, 16)
            && work.is_plain()
            && !op.causal
            && warps <= MAX_WARPS
            && tiles * all_warps <= sm_count * BUSIEST_WARPS;
        // A store to a cluster's shared memory needs two blocks, even if one has no keys.
        takes.then(|| Self { head, tiles, cluster: all_warps.div_ceil(warps).max(2), warps })
    }
}

impl Engine for Step {
    fn kernel(&self) -> Kernel {
        kernel(self.head)
    }

    fn needs(&self) -> Needs {
        Needs { tile_rows: TILE_ROWS, splits: 1, ..Needs::default() }
    }

    fn launch(&self, stream: &mut dyn Dispatch, layer: Layer, _: Aids) -> Result<(), Error> {
        // Two barriers, each row's sink and destination, and the parts from the blocks and from the warps.
        let parts = TILE_ROWS + MAX_CLUSTER + self.warps * TILE_ROWS;
        let geometry = Geometry {
            grid: [self.tiles, self.cluster, 1].map(count),
            block: count(self.warps) * WARP,
            shared_bytes: count(16 + 20 * TILE_ROWS + parts * (4 * self.head + 16)),
        };
        stream.launch_in_clusters(&self.kernel(), geometry, Some([1, count(self.cluster), 1]), &layer)
    }
}
