//! Block and 16-bit weights that stream through shared memory to the matrix cores.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::linear::{Epilogue, Inputs};
use gyre_ops::{DType, Linear, TensorDesc};

use super::address;
use super::cutting::{self, CELL, COPY_UNIT, Cuts, Cutting, Problem, SLAB, row_stride};
use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::{BlockFormat, float_number};
use crate::ops::matmul::gate::Glu;
use crate::ops::matmul::layout::MoeTopK;
use crate::ops::{Addresses, Launcher, MAX_WIDTH, Neighbours, count};
use crate::runtime::stream::Geometry;

/// Inputs for each block of `gemv_prologue`, and its threads.
const CELL_BLOCK: (usize, u32) = (4096, 512);
/// How much of the next layer's weights is prefetched from. Half of it is, which a third of Hopper's L2 cache holds.
const PREFETCHED_SPAN: u64 = 32 << 20;
/// A quarter above Hopper's clock, so that prefetches leave room for the loads of the kernel that is running.
const PREFETCH_MEGAHERTZ: usize = 2300;
/// The pace of prefetches if the rate of the memory is not known: an H100's.
const UNKNOWN_CLOCKS_PER_KIB: usize = 93;
const HALVES: &[DType] = &[DType::F16, DType::BF16];
/// Each format adds most of a second to the compile of the kernel for several rows.
const COMMON_BLOCKS: &[DType] = &[DType::Q8_0, DType::Q4_0, DType::Q4_K, DType::Q5_K, DType::Q6_K];

/// One configuration of the product.
#[derive(Clone, Copy)]
struct Variant {
    /// The most that it takes.
    rows: usize,
    types: &'static [DType],
}

/// The first that suits is used.
const VARIANTS: [Variant; 5] = [
    Variant { rows: 1, types: HALVES },
    Variant { rows: 16, types: HALVES },
    Variant { rows: 1, types: DType::BLOCKS },
    Variant { rows: 8, types: COMMON_BLOCKS },
    Variant { rows: 16, types: COMMON_BLOCKS },
];

impl Variant {
    fn has_halves(self) -> bool {
        self.types == HALVES
    }

    fn takes(self, rows: usize, weights: &TensorDesc) -> bool {
        let unit = if self.has_halves() || self.rows == 1 { CELL } else { SLAB };
        rows <= self.rows && self.types.contains(&weights.dtype()) && weights.width().is_multiple_of(unit)
    }

    fn kernel(self) -> Kernel {
        let formats =
            self.types.iter().filter_map(|&dtype| format_number(dtype)).map(|number| 1 << number).sum();
        let defines = vec![
            ("HALF_WEIGHTS", self.has_halves().into()),
            ("ROWS", count(self.rows)),
            ("FORMATS", formats),
        ];
        Kernel::new("gemv_mma", defines)
    }

    /// The kernel that makes the cells, unless the product does.
    fn cell_kernel(self) -> Option<Kernel> {
        let defines = vec![("HALF_WEIGHTS", self.has_halves().into())];
        (self.rows > 1).then_some(Kernel::new("gemv_prologue", defines))
    }

    fn kernels(self) -> Vec<Kernel> {
        self.cell_kernel().into_iter().chain([self.kernel()]).collect()
    }
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    VARIANTS.into_iter().filter(|_| target.caps().cp_async).flat_map(Variant::kernels).collect()
}

fn format_number(dtype: DType) -> Option<u32> {
    BlockFormat::number_of(dtype).or_else(|| float_number("the weights", dtype).ok())
}

/// Whether whole copy units cover each matrix without passing its ends, and its rows suit the kernel's loads.
fn can_stream(weights: &TensorDesc) -> bool {
    let ([depth, columns, experts, _], dtype) = (weights.shape(), weights.dtype());
    let row_alignment = match dtype {
        _ if !dtype.is_block() => COPY_UNIT,
        // Short blocks are read in pairs, as whole words.
        _ if dtype.block_values() == 32 && dtype.block_bytes().is_multiple_of(2) => 4,
        _ => 2,
    };
    depth.max(columns).max(experts) <= MAX_WIDTH
        && (!dtype.is_block() || BlockFormat::of("the weights", weights).is_ok())
        && row_stride(weights).is_multiple_of(row_alignment)
        && weights.alignment() >= COPY_UNIT
        && weights.span().is_multiple_of(COPY_UNIT)
        && (experts == 1 || weights.strides()[2].is_multiple_of(COPY_UNIT))
}

/// As in `ops/matmul/gemv/schedule.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Weights {
    data: [u64; 2],
    biases: [u64; 2],
    row_stride: u64,
    expert_stride: u64,
    columns: u32,
    first_band: u32,
    end_band: u32,
    format: u32,
    chunk_bytes: u32,
    row_bytes: u32,
    pitch: u32,
    first_result: u32,
}

/// As in `ops/matmul/gemv/schedule.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    matrices: [Weights; Linear::MAX_MATRICES],
    routing: MoeTopK,
    results: u64,
    activations: u64,
    activation_stride: u64,
    norm_weights: u64,
    residual: u64,
    residual_stride: u64,
    experts: u32,
    cuts: Cuts,
    is_hazard_free: u32,
    epsilon: f32,
    gate: Glu,
    next_bytes: u32,
    next_weights: u64,
    clocks_per_kib: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CellParams {
    activations: u64,
    row_stride: u64,
    norm_weights: u64,
    cells: u64,
    depth: u32,
    is_bfloat: u32,
    epsilon: f32,
    cell_pitch: u32,
    chunk_shift: u32,
    unused: u32,
}

pub(super) struct Layer {
    layer: Linear,
    variant: Variant,
    kernel: Kernel,
    geometry: Geometry,
    is_bfloat: bool,
    pdl_inputs: Vec<usize>,
    /// Without the addresses.
    params: Params,
}

impl Layer {
    pub fn plan(
        props: &DeviceProps,
        layer: Linear,
        inputs: &Inputs<'_, TensorDesc>,
        activation_stride: u64,
    ) -> Option<Self> {
        let &Inputs { weights, activations, residual, expert_ids, .. } = inputs;
        let (first, is_gated) = (&weights[0], matches!(layer.epilogue, Epilogue::Gated(_)));
        let (rows, products) = expert_ids.map_or((activations.rows(), 1), |ids| (1, ids.values()));
        let slots = expert_ids.map_or(1, TensorDesc::width);
        let variant =
            VARIANTS.into_iter().find(|variant| weights.iter().all(|it| variant.takes(rows, it)))?;
        // Glu and up share a tile, and 16-bit weights share cells of their type.
        let agrees = |other: &TensorDesc| {
            (!is_gated || other.has_layout_of(first))
                && (!variant.has_halves() || other.dtype() == first.dtype())
        };
        if !props.target.caps().cp_async || !weights.iter().all(|it| can_stream(it) && agrees(it)) {
            return None;
        }
        let cut_weights = if is_gated { &weights[..1] } else { weights };
        let cutting = Cutting::new(props, &Problem { weights: cut_weights, is_gated, rows, products })?;

        let (mut matrices, mut bands, mut results) = ([Weights::zeroed(); Linear::MAX_MATRICES], 0, 0);
        for (index, (weights, cuts)) in cut_weights.iter().zip(&cutting.matrices).enumerate() {
            let columns = weights.shape()[1];
            // The last one stands for those that the layer lacks.
            matrices[index..].fill(Weights {
                row_stride: row_stride(weights) as u64,
                expert_stride: weights.strides()[2] as u64,
                columns: count(columns),
                first_band: count(bands),
                end_band: count(bands + cuts.bands),
                format: format_number(weights.dtype())?,
                chunk_bytes: count(cuts.chunk_bytes),
                row_bytes: count(weights.row_bytes()),
                pitch: count(cuts.pitch),
                first_result: count(results),
                ..Weights::zeroed()
            });
            (bands, results) = (bands + cuts.bands, results + columns * rows);
        }
        let routing =
            |ids: &TensorDesc| MoeTopK::new(ids.width(), ids.strides()[1], activations.shape()[1]).ok();
        let clocks_per_kib = ((cutting.blocks * products) << 10) * PREFETCH_MEGAHERTZ;
        let clocks_per_kib = clocks_per_kib.checked_div(props.bytes_per_microsecond as usize);
        let params = Params {
            matrices,
            routing: expert_ids.map_or(Some(MoeTopK::zeroed()), routing)?,
            activation_stride,
            residual_stride: residual.map_or(0, |residual| residual.strides()[1] as u64),
            experts: count(first.shape()[2]),
            cuts: cutting.cuts,
            clocks_per_kib: count(clocks_per_kib.unwrap_or(UNKNOWN_CLOCKS_PER_KIB)),
            epsilon: layer.norm.unwrap_or(0.0),
            gate: Glu::of(layer.epilogue)?,
            ..Params::zeroed()
        };
        // A layer with experts has no input between the norm's weights and the ids.
        let ids_index = layer.experts.then(|| weights.len() + 1 + usize::from(layer.norm.is_some()));
        Some(Self {
            layer,
            variant,
            kernel: variant.kernel(),
            geometry: Geometry {
                grid: [cutting.blocks, slots, products / slots].map(count),
                block: cutting::threads(&props.target, rows),
                shared_bytes: count(cutting.shared_bytes),
            },
            is_bfloat: first.dtype() == DType::BF16,
            pdl_inputs: (0..weights.len()).chain(ids_index).collect(),
            params,
        })
    }

    /// Starts making the cells of the activations in `params`, and returns the product's arguments for them.
    fn make_cells(
        &self,
        stream: &mut dyn Dispatch,
        kernel: &Kernel,
        params: Params,
        cells: u64,
    ) -> Result<Params, Error> {
        let Params { activations, activation_stride: row_stride, norm_weights, epsilon, cuts, .. } = params;
        let (depth, is_bfloat) = (cuts.cells * count(CELL), self.is_bfloat.into());
        let grid = [depth.div_ceil(count(CELL_BLOCK.0)), cuts.rows, 1];
        let args = CellParams {
            activations,
            row_stride,
            norm_weights,
            cells,
            depth,
            is_bfloat,
            epsilon,
            cell_pitch: cuts.cell_pitch,
            chunk_shift: cuts.chunk_cells.ilog2(),
            unused: 0,
        };
        stream.launch(kernel, Geometry { grid, block: CELL_BLOCK.1, shared_bytes: 0 }, &args)?;
        Ok(Params { activations: cells, norm_weights: 0, ..params })
    }
}

impl Launcher for Layer {
    fn kernels(&self) -> Vec<Kernel> {
        self.variant.kernels()
    }

    fn scratch_bytes(&self) -> usize {
        let Cuts { rows, chunks, cell_pitch, .. } = self.params.cuts;
        if rows == 1 { 0 } else { chunks as usize * (rows * cell_pitch) as usize }
    }

    fn pdl_inputs(&self) -> &[usize] {
        &self.pdl_inputs
    }

    fn streamed_input(&self) -> Option<usize> {
        (!self.layer.experts).then_some(0)
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let Inputs { weights, activations, norm_weights, biases, residual, expert_ids } =
            self.layer.inputs(at.inputs)?;
        let Neighbours { is_hazard_free, next_weights: [next_weights, next_bytes] } = at.neighbours;
        let mut params = Params {
            routing: self.params.routing.at(address(expert_ids)),
            results: at.outputs[0],
            activations: *activations,
            norm_weights: address(norm_weights),
            residual: address(residual),
            is_hazard_free: is_hazard_free.into(),
            next_weights,
            // More than eight rows take longer to multiply than to load.
            next_bytes: if self.params.cuts.rows <= 8 { next_bytes.min(PREFETCHED_SPAN) as u32 } else { 0 },
            ..self.params
        };
        for (index, (matrix, &data)) in params.matrices.iter_mut().zip(weights).enumerate() {
            (matrix.data, matrix.biases[0]) = ([data; 2], address(biases.get(index)));
        }
        if let Epilogue::Gated(_) = self.layer.epilogue {
            (params.matrices[0].data[1], params.matrices[0].biases[1]) = (weights[1], address(biases.get(1)));
        }
        if let Some(kernel) = self.variant.cell_kernel() {
            params = self.make_cells(stream, &kernel, params, at.scratch)?;
        }
        stream.launch(&self.kernel, self.geometry, &params)
    }
}
