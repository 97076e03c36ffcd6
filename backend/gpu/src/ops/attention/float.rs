//! The F32 kernel, which takes every problem on every card.

use super::*;
use crate::ops::args::AttentionF32Params;

const TILE_KEYS: usize = 64;
/// Output columns in a slice.
const SLICE: usize = 64;
/// Lanes that share their rows.
const LANES: u32 = 16;

/// The kernel's macros, which its source explains.
#[derive(Clone, Copy)]
struct Tiling {
    threads: u32,
    blocks: u32,
    lane_rows: u32,
    value_slices: u32,
    float_mask: bool,
}

const SHORT: Tiling = Tiling { threads: 128, blocks: 4, lane_rows: 1, value_slices: 4, float_mask: false };
const TALL: Tiling = Tiling { threads: 256, blocks: 2, lane_rows: 4, value_slices: 2, float_mask: false };
const TALL_AND_WIDE: Tiling = Tiling { blocks: 1, value_slices: 4, ..TALL };
const FLOAT_MASK: Tiling = Tiling { float_mask: true, ..TALL };

impl Tiling {
    fn choose(problem: &Problem) -> Self {
        if problem.has_float_mask() {
            FLOAT_MASK
        } else if problem.rows() <= 2 * SHORT.rows() {
            SHORT
        } else if problem.sizes.value_width <= TALL.columns() {
            TALL
        } else {
            TALL_AND_WIDE
        }
    }

    fn rows(self) -> usize {
        (self.threads / LANES * self.lane_rows) as usize
    }

    fn columns(self) -> usize {
        self.value_slices as usize * SLICE
    }

    fn kernel(self) -> Kernel {
        let defines = vec![
            ("THREADS", self.threads),
            ("BLOCKS", self.blocks),
            ("LANE_ROWS", self.lane_rows),
            ("VALUE_SLICES", self.value_slices),
            ("FLOAT_MASK", self.float_mask.into()),
        ];
        Kernel::new("attention_f32", defines)
    }
}

pub(super) const CANDIDATE: AttentionCandidate = AttentionCandidate {
    requires: |_| true,
    kernels: |_| [SHORT, TALL, TALL_AND_WIDE, FLOAT_MASK].map(Tiling::kernel).into(),
    plan: |props, problem| Ok(Some(plan(props, problem))),
};

pub(super) fn plan(props: &DeviceProps, problem: &Problem) -> MainPlan {
    let tiling = Tiling::choose(problem);
    let (tiles, parts) = (problem.tiles(tiling.rows()), problem.sizes.value_width.div_ceil(tiling.columns()));
    // The KV splits fill at most one wave, which also bounds their scratch.
    let room = (props.sm_count * tiling.blocks) as usize / (tiles * parts);
    // The merge takes scores in log2 units, and an F32 mask can make those overflow.
    let most = if tiling.float_mask { 1 } else { MAX_SPLITS };
    let splits = room.min(problem.keys().div_ceil(TILE_KEYS)).clamp(1, most);
    MainPlan {
        kernel: tiling.kernel(),
        precision: DType::F32,
        problem: *problem,
        tile_rows: tiling.rows(),
        mask_map: None,
        splits,
        split_rows: None,
        launch: Box::new(move |stream, kernel, common, Workspace { marks, mark_strides, .. }| {
            let geometry =
                Geometry { grid: [tiles, splits, parts].map(count), block: tiling.threads, shared_bytes: 0 };
            stream.launch(kernel, geometry, &AttentionF32Params { common, marks, mark_strides })
        }),
    }
}
