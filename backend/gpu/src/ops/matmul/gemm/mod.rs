//! Products of many rows on the matrix cores of NVIDIA cards, which unpack GGUF blocks to F16 as they go.
//!
//! A pass has up to three launches. With experts, `moe_sort` sorts the rows. `gemm_prologue` norms and narrows
//! the activations. One product then covers all the layer's matrices, and joins their results.

mod hopper;
mod staging;
mod tiling;

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::linear::{Epilogue, Inputs};
use gyre_ops::{DType, Linear, Refusal, Signature, TensorDesc};

use self::hopper::Bundling;
use self::staging::{STEP, Staged, StagedRows, Staging};
use self::tiling::{Dealing, Tiling};
use super::gate::Glu;
use super::layout::{Layout, Pass};
use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::{ANY_BLOCK, BlockFormat, has_aligned_rows};
use crate::ops::{Addresses, Launcher, Scratch, after, blocks, check_width, count};

/// Up to these many rows of results, kernels that stream the weights past a few rows are faster.
const FEW_ROWS: usize = 16;
const FEW_EXPERT_ROWS: usize = 64;

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    if target.caps().mma.is_none() {
        Vec::new()
    } else {
        [staging::catalog(), tiling::catalog(target)].concat()
    }
}

/// As in `ops/matmul/gemm/stream_k.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GemmMatrix {
    weights: u64,
    bias: u64,
    results: u64,
    row_stride: u64,
    columns: u32,
    first_tile: u32,
    format: u32,
    step_bytes: u32,
}

/// As in `ops/matmul/gemm/stream_k.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BlockGemm {
    matrices: [GemmMatrix; Linear::MAX_MATRICES],
    staged: StagedRows,
    row_tiles: u64,
    row_tile_count: u64,
    residual: u64,
    residual_stride: u64,
    partial_sums: u64,
    flags: u64,
    chain_sums: u64,
    gate: Glu,
    is_gated: u32,
    rows: u32,
    runs: u32,
    steps: u32,
    experts: u32,
    column_tiles: u32,
    dealt_tiles: u32,
    dealt_steps: u32,
}

fn step_bytes(dtype: DType) -> usize {
    STEP / dtype.block_values() * dtype.block_bytes()
}

/// Whether the rows of all experts are evenly spaced, and few enough to number in 32 bits.
fn is_one_matrix(weights: &TensorDesc) -> bool {
    let ([_, columns, experts, _], [_, row_stride, expert_stride, _]) = (weights.shape(), weights.strides());
    (experts == 1 || expert_stride == columns * row_stride)
        && (1..=i32::MAX as usize / 2).contains(&weights.rows())
}

pub(super) struct Layer {
    layer: Linear,
    layout: Layout,
    staging: Staging,
    tiling: Tiling,
    kernel: Kernel,
    /// For each matrix, if the product is Hopper's.
    bundlings: Option<Vec<Bundling>>,
    /// The sizes, with offsets in place of the addresses in scratch and in the output.
    gemm: BlockGemm,
    scratch: Scratch,
}

impl Layer {
    /// Returns None for a layer that is better left to other kernels, or that these cannot join.
    pub fn plan(props: &DeviceProps, signature: &Signature, layer: Linear) -> Result<Option<Self>, Refusal> {
        let Inputs { weights, activations, norm_weights, residual, .. } = layer.inputs(signature.inputs())?;
        let is_gated = matches!(layer.epilogue, Epilogue::Gated(_));
        let suits = props.target.caps().mma.is_some()
            && activations.dtype() == DType::F32
            && activations.width() > 0
            && norm_weights.into_iter().chain([activations]).all(|desc| has_aligned_rows(desc, 16))
            && (!is_gated || weights[0].dtype() == weights[1].dtype())
            && weights.iter().all(|weights| weights.dtype().is_block() && is_one_matrix(weights));
        let Some(gate) = Glu::of(layer.epilogue).filter(|_| suits) else { return Ok(None) };
        let product = layer.product(signature.inputs(), 0)?;
        let rows = product.output().rows();
        if rows <= if layer.experts { FEW_EXPERT_ROWS } else { FEW_ROWS } {
            return Ok(None);
        }
        let layout = Layout::of(
            product.inputs(),
            staging::row_bytes(activations) * rows.div_ceil(activations.rows()),
        )?;
        if layout.groups > 1 || weights.iter().any(|other| other.shape()[2] != weights[0].shape()[2]) {
            return Ok(None);
        }

        let joined = &weights[..if is_gated { 1 } else { weights.len() }];
        let bundlings = weights.iter().map(Bundling::of).collect::<Option<Vec<_>>>().filter(|_| {
            props.target.caps().wgmma && (!is_gated || weights[0].strides()[1] == weights[1].strides()[1])
        });
        let tiling = Tiling::choose(props, &layout, joined, is_gated, bundlings.is_some());
        let steps = count(activations.width().div_ceil(STEP));
        let mut scratch = Scratch::default();
        let mut gemm = BlockGemm {
            residual_stride: residual.map_or(0, |residual| residual.strides()[1] as u64 / 4),
            partial_sums: scratch.reserve(if layer.experts { 0 } else { tiling.partial_bytes() }),
            flags: scratch.reserve(4 * tiling.flags()),
            chain_sums: scratch.reserve(if steps > tiling.chain_steps() {
                tiling.partial_bytes()
            } else {
                0
            }),
            gate,
            is_gated: is_gated.into(),
            runs: count(activations.width() / 32),
            steps,
            experts: layout.product.planes,
            column_tiles: count(tiling.column_tiles(joined)),
            ..BlockGemm::zeroed()
        };
        let mut result_values = 0;
        for (index, matrix) in gemm.matrices.iter_mut().enumerate() {
            matrix.first_tile = count(tiling.column_tiles(&joined[..index.min(joined.len())]));
            let Some(weights) = weights.get(index) else { continue };
            let columns = weights.shape()[1];
            check_width("the number of outputs", columns)?;
            *matrix = GemmMatrix {
                results: 4 * result_values as u64,
                row_stride: weights.strides()[1] as u64,
                columns: count(columns),
                format: BlockFormat::of("the weights", weights)?.number,
                step_bytes: count(step_bytes(weights.dtype())),
                ..*matrix
            };
            result_values += rows * columns;
        }
        let is_mixed = weights.iter().any(|other| other.dtype() != weights[0].dtype());
        Ok(Some(Self {
            layer,
            staging: Staging::new(&layout, activations, layer.norm, tiling.rows, &mut scratch)?,
            layout,
            kernel: tiling.kernel(if is_mixed { ANY_BLOCK } else { gemm.matrices[0].format }),
            tiling,
            bundlings,
            gemm,
            scratch,
        }))
    }

    fn launch_pass(
        &self,
        stream: &mut dyn Dispatch,
        at: &Addresses<'_>,
        pass: &Pass,
        first_row: usize,
    ) -> Result<(), Error> {
        let inputs = self.layer.inputs(at.inputs)?;
        let rows = pass.product.rows;
        let Dealing { blocks: grid, tiles: dealt_tiles, steps: dealt_steps } = if self.layer.experts {
            self.tiling.whole_tiles()
        } else {
            self.tiling.deal(rows.div_ceil(self.tiling.rows) * self.gemm.column_tiles, self.gemm.steps)
        };
        let flags = at.scratch + self.gemm.flags;
        let flag_count = if dealt_tiles > 0 { self.tiling.flags() } else { 0 };
        let Staged { staged, row_tiles, row_tile_count } =
            self.staging.launch(stream, pass, &inputs, at.scratch, (flags, flag_count))?;
        let residual_offset = 4 * first_row * self.gemm.residual_stride as usize;
        let mut gemm = BlockGemm {
            staged,
            row_tiles,
            row_tile_count,
            residual: inputs.residual.map_or(0, |&residual| after(residual, residual_offset)),
            partial_sums: at.scratch + self.gemm.partial_sums,
            flags,
            chain_sums: at.scratch + self.gemm.chain_sums,
            rows,
            dealt_tiles,
            dealt_steps,
            ..self.gemm
        };
        for (index, (matrix, &weights)) in gemm.matrices.iter_mut().zip(inputs.weights).enumerate() {
            matrix.weights = weights;
            matrix.bias = inputs.biases.get(index).copied().unwrap_or(0);
            matrix.results += after(at.outputs[0], 4 * first_row * matrix.columns as usize);
        }
        let geometry = blocks(grid as usize, self.tiling.threads());
        match &self.bundlings {
            Some(bundlings) => hopper::launch(stream, &self.kernel, geometry, self.tiling, bundlings, gemm),
            None => stream.launch(&self.kernel, geometry, &gemm),
        }
    }
}

impl Launcher for Layer {
    fn kernels(&self) -> Vec<Kernel> {
        self.staging.kernels().chain([self.kernel.clone()]).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let ids = self.layer.inputs(at.inputs)?.expert_ids.copied();
        let mut first_row = 0;
        for pass in self.layout.passes(0, ids, 0) {
            self.launch_pass(stream, at, &pass, first_row)?;
            first_row += pass.product.rows as usize;
        }
        Ok(())
    }
}
