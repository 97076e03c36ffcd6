//! Grouped W4A8, dense and by expert.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::w4a8::Inputs;
use gyre_ops::{DType, Refusal, Signature, W4a8};

use super::int8::tiling::MATVEC_TEAMS;
use super::{Addresses, Launcher, MAX_PASS_ROWS, Scratch, TEAM, after, blocks, check_width, count};
use super::{is_fully_aligned, pass_rows, passes};
use crate::kernel::Kernel;
use crate::stream::{Geometry, Stream};

/// Inputs that share a scale and a sum of codes, in scratch.
const RUN: usize = 32;
const RUN_TERM_BYTES: usize = 8;
const QUANTIZE_THREADS: u32 = 256;
const TILE_THREADS: u32 = 256;
const TILE_COLUMNS: usize = 128;
const SORT_THREADS: u32 = 1024;
/// The sort counts each expert's rows in shared memory.
const MAX_EXPERTS: usize = 4096;
/// Up to this many rows for each expert, reading the weights again for each row beats mostly empty tiles.
const MATVEC_ROWS_PER_EXPERT: usize = 6;

/// A product kernel with its parameters, which its source explains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each field is a macro of the kernel")]
pub enum Engine {
    Matvec { rows: u32, columns: u32, runs: u32 },
    Tiled { rows: u32, fold_runs: u32 },
}

const ONE_ROW: Engine = Engine::Matvec { rows: 1, columns: 4, runs: 2 };
const FEW_ROWS: Engine = Engine::Matvec { rows: 4, columns: 4, runs: 1 };
const SHORT_TILE: u32 = 32;
const TALL_TILE: u32 = 64;

impl Engine {
    fn choose(layer: W4a8, rows: usize, experts: usize) -> Self {
        let tiled = |rows| Self::Tiled { rows, fold_runs: if layer.group == RUN { 1 } else { 2 } };
        match rows.div_ceil(experts) {
            ..=MATVEC_ROWS_PER_EXPERT if layer.experts => ONE_ROW,
            1 => ONE_ROW,
            ..=16 if !layer.experts => FEW_ROWS,
            ..=48 => tiled(SHORT_TILE),
            _ => tiled(TALL_TILE),
        }
    }

    fn kernel(self) -> Kernel {
        match self {
            Self::Matvec { rows, columns, runs } => Kernel {
                file: "w4a8_matvec",
                defines: vec![("ROWS", rows), ("COLUMNS", columns), ("RUNS", runs)],
            },
            Self::Tiled { rows, fold_runs } => {
                Kernel { file: "w4a8_dp4a", defines: vec![("TILE_ROWS", rows), ("FOLD_RUNS", fold_runs)] }
            }
        }
    }
}

fn quantize_kernel() -> Kernel {
    Kernel { file: "quantize_groups", defines: Vec::new() }
}

fn sort_kernel() -> Kernel {
    Kernel { file: "expert_tiles", defines: vec![("MAX_EXPERTS", count(MAX_EXPERTS))] }
}

pub(super) fn catalog() -> Vec<Kernel> {
    let tiled = [SHORT_TILE, TALL_TILE].map(|rows| [1, 2].map(|fold_runs| Engine::Tiled { rows, fold_runs }));
    let products = [ONE_ROW, FEW_ROWS].into_iter().chain(tiled.into_iter().flatten()).map(Engine::kernel);
    products.chain([quantize_kernel(), sort_kernel()]).collect()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct QuantizeParams {
    values: u64,
    codes: u64,
    terms: u64,
    count: u32,
    group: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SortParams {
    expert_ids: u64,
    tile_experts: u64,
    tile_rows: u64,
    rows: u32,
    experts: u32,
    tiles: u32,
    tile_size: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    weights: u64,
    scales: u64,
    zero_points: u64,
    bias: u64,
    expert_ids: u64,
    codes: u64,
    terms: u64,
    results: u64,
    tile_experts: u64,
    tile_rows: u64,
    rows: u32,
    rows_per_input: u32,
    columns: u32,
    runs: u32,
    group_shift: u32,
    has_half_scales: u32,
    experts: u32,
    unused: u32,
}

/// A planned layer.
pub struct Layer {
    layer: W4a8,
    engine: Engine,
    /// The product's kernel.
    pub kernel: Kernel,
    /// Rows of activations, in all and in a pass.
    input_rows: usize,
    pass_rows: usize,
    /// The sizes, with offsets in place of the addresses that lie in scratch.
    params: Params,
    scratch: Scratch,
}

impl Layer {
    pub(super) fn plan(signature: &Signature, layer: W4a8) -> Result<Self, Refusal> {
        Self::with_engine(signature, layer, |rows, experts| Engine::choose(layer, rows, experts))
    }

    /// `choose` gets the rows of results in a pass, and the number of experts.
    pub fn with_engine(
        signature: &Signature,
        layer: W4a8,
        choose: impl FnOnce(usize, usize) -> Engine,
    ) -> Result<Self, Refusal> {
        let Inputs { codes, activations, scales, .. } = layer.inputs(signature.inputs())?;
        let (depth, [_, columns, experts, _]) = (activations.width(), codes.shape());
        let rows_per_input = signature.output().rows() / activations.rows();
        check_width("the width of a row", depth)?;
        check_width("the number of outputs", columns)?;
        for (what, found) in
            [("the number of experts", experts), ("the number of experts in use", rows_per_input)]
        {
            if found > MAX_EXPERTS {
                return Err(Refusal::TooLarge { what, found, limit: MAX_EXPERTS });
            }
        }
        for (operand, desc) in [("the codes", &codes), ("the activations", &activations)] {
            if !is_fully_aligned(desc) {
                return Err(Refusal::Layout { operand, required: "aligned to 16 bytes" });
            }
        }

        let runs = depth / RUN;
        let pass_rows =
            pass_rows(activations.rows(), depth + runs * RUN_TERM_BYTES).min(MAX_PASS_ROWS / rows_per_input);
        let engine = choose(pass_rows * rows_per_input, experts);
        let mut scratch = Scratch::default();
        let mut params = Params {
            codes: scratch.reserve(pass_rows * depth),
            terms: scratch.reserve(pass_rows * runs * RUN_TERM_BYTES),
            rows: count(pass_rows * rows_per_input),
            rows_per_input: count(rows_per_input),
            columns: count(columns),
            runs: count(runs),
            group_shift: (layer.group / RUN).ilog2(),
            has_half_scales: (scales.dtype() == DType::F16).into(),
            experts: count(experts),
            ..Params::zeroed()
        };
        if let (Engine::Tiled { rows: tile_size, .. }, true) = (engine, layer.experts) {
            let tiles = expert_tiles(&params, tile_size) as usize;
            params.tile_experts = scratch.reserve(4 * tiles);
            params.tile_rows = scratch.reserve(4 * tiles * tile_size as usize);
        }
        Ok(Self {
            layer,
            engine,
            kernel: engine.kernel(),
            input_rows: activations.rows(),
            pass_rows,
            params,
            scratch,
        })
    }

    fn multiply(&self, stream: &mut Stream, params: &Params) -> Result<(), Error> {
        let geometry = match self.engine {
            Engine::Matvec { rows, columns, .. } => Geometry {
                grid: [params.columns.div_ceil(MATVEC_TEAMS * columns), params.rows.div_ceil(rows), 1],
                block: MATVEC_TEAMS * TEAM,
                shared_bytes: 0,
            },
            Engine::Tiled { rows: tile_size, .. } => {
                let Params { expert_ids, tile_experts, tile_rows, rows, experts, .. } = *params;
                let tiles = if self.layer.experts {
                    expert_tiles(params, tile_size)
                } else {
                    rows.div_ceil(tile_size)
                };
                if self.layer.experts {
                    let sort =
                        SortParams { expert_ids, tile_experts, tile_rows, rows, experts, tiles, tile_size };
                    stream.launch(&sort_kernel(), blocks(1, SORT_THREADS), &sort)?;
                }
                blocks(tiles as usize * (params.columns as usize).div_ceil(TILE_COLUMNS), TILE_THREADS)
            }
        };
        stream.launch(&self.kernel, geometry, params)
    }
}

/// The most tiles that any routing needs: each expert, and the rows with none, may end in a partial one.
fn expert_tiles(params: &Params, tile_size: u32) -> u32 {
    params.rows / tile_size + params.rows.min(params.experts + 1)
}

impl Launcher for Layer {
    fn kernels(&self) -> Vec<Kernel> {
        let sorts = self.layer.experts && matches!(self.engine, Engine::Tiled { .. });
        [quantize_kernel()].into_iter().chain(sorts.then(sort_kernel)).chain([self.kernel.clone()]).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut Stream, at: &Addresses<'_>) -> Result<(), Error> {
        let Inputs { codes, activations, scales, zero_points, bias, expert_ids } =
            self.layer.inputs(at.inputs)?;
        let planned = &self.params;
        let (depth, rows_per_input) = (planned.runs as usize * RUN, planned.rows_per_input as usize);
        passes(self.input_rows, self.pass_rows).try_for_each(|pass| {
            let first_row = pass.start * rows_per_input;
            let params = Params {
                weights: codes,
                scales,
                zero_points: zero_points.unwrap_or(0),
                bias: bias.unwrap_or(0),
                expert_ids: expert_ids.map_or(0, |ids| after(ids, 4 * first_row)),
                codes: at.scratch + planned.codes,
                terms: at.scratch + planned.terms,
                results: after(at.output, 4 * first_row * planned.columns as usize),
                tile_experts: at.scratch + planned.tile_experts,
                tile_rows: at.scratch + planned.tile_rows,
                rows: count(pass.len() * rows_per_input),
                ..*planned
            };
            let words = pass.len() * depth / 4;
            let quantize = QuantizeParams {
                values: after(activations, 4 * pass.start * depth),
                codes: params.codes,
                terms: params.terms,
                count: count(words),
                group: count(self.layer.group / 4),
            };
            let geometry = blocks(words.div_ceil(QUANTIZE_THREADS as usize), QUANTIZE_THREADS);
            stream.launch(&quantize_kernel(), geometry, &quantize)?;
            self.multiply(stream, &params)
        })
    }
}
