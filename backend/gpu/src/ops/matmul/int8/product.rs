//! Launching one INT8 product with our own kernels.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::Int8Epilogue;

use super::tiling::{Engine, Tiling, WGMMA_DEPTH};
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::{after, blocks, count};
use crate::runtime::stream::{Geometry, TensorMap, TmaLayout};

/// A split covers a multiple of this many inputs, which every kernel's step divides.
pub(super) const SPLIT_GRANULE: usize = 128;
const FINISH_THREADS: u32 = 256;
const FINISH_ROWS: usize = 8;

/// The sizes of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Rows of activations.
    pub rows: usize,
    /// Inputs.
    pub depth: usize,
    /// Outputs.
    pub columns: usize,
}

/// The addresses in `Int8Gemm` of `ops/matmul/int8/problem.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Operands {
    pub weights: u64,
    pub quants: u64,
    pub row_scales: u64,
    pub weight_scales: u64,
    pub bias: u64,
    pub results: u64,
    pub sums: u64,
    pub epilogue: Finish,
}

/// An epilogue as the kernels take it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Finish {
    shift: u64,
    gate: u64,
    residual: u64,
    factor: f32,
    zero: f32,
    is_present: u32,
    unused: u32,
}

impl Finish {
    pub(super) fn new(epilogue: &Int8Epilogue, inputs: &[u64]) -> Self {
        let named = epilogue.inputs(inputs);
        let [shift, gate, residual] =
            [named.shift, named.gate, named.residual].map(|it| it.copied().unwrap_or(0));
        let (factor, zero) = epilogue.factor.map_or((1.0, -0.0), |factor| (factor, 0.0));
        let is_present = (*epilogue != Int8Epilogue::none(epilogue.group)).into();
        Self { shift, gate, residual, factor, zero, is_present, unused: 0 }
    }
}

impl Operands {
    pub(super) fn skipping_rows(mut self, rows: usize, shape: Shape) -> Self {
        if self.epilogue.residual != 0 {
            self.epilogue.residual = after(self.epilogue.residual, 4 * rows * shape.columns);
        }
        Self {
            quants: after(self.quants, rows * shape.depth),
            row_scales: after(self.row_scales, 4 * rows),
            results: after(self.results, 4 * rows * shape.columns),
            ..self
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    operands: Operands,
    rows: u32,
    columns: u32,
    depth: u32,
    splits: u32,
    split_depth: u32,
    stores_pairs: u32,
}

impl Params {
    fn new(shape: Shape, operands: Operands, splits: usize) -> Self {
        Self {
            operands,
            rows: count(shape.rows),
            columns: count(shape.columns),
            depth: count(shape.depth),
            splits: count(splits),
            split_depth: count(split_depth(shape.depth, splits)),
            stores_pairs: (shape.columns.is_multiple_of(2) && operands.results.is_multiple_of(8)).into(),
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WgmmaParams {
    quants: TensorMap,
    weights: TensorMap,
    gemm: Params,
    tiles: u32,
    /// Up to the alignment of the maps.
    padding: [u32; 1],
}

pub(super) fn split_depth(depth: usize, splits: usize) -> usize {
    depth.div_ceil(splits).next_multiple_of(SPLIT_GRANULE)
}

pub(super) fn finish_kernel() -> Kernel {
    Kernel::new("int8_epilogue", Vec::new())
}

/// Turns `splits` sets of sums into results.
pub(super) fn finish(
    stream: &mut dyn Dispatch,
    shape: Shape,
    operands: Operands,
    splits: usize,
) -> Result<(), Error> {
    let tiles = shape.rows.div_ceil(FINISH_ROWS) * shape.columns.div_ceil(FINISH_THREADS as usize);
    stream.launch(&finish_kernel(), blocks(tiles, FINISH_THREADS), &Params::new(shape, operands, splits))
}

/// A tiling, and into how many parts it splits the inputs.
///
/// Splits keep the card busy on a skinny shape. Their sums are integers, so they change no bit of the result.
pub struct Product {
    tiling: Tiling,
    /// The kernel.
    pub kernel: Kernel,
    splits: usize,
}

impl Product {
    /// Takes fewer than `splits` where the last ones would get none of the `depth` inputs.
    pub fn new(tiling: Tiling, depth: usize, splits: usize) -> Self {
        Self { tiling, kernel: tiling.kernel(), splits: depth.div_ceil(split_depth(depth, splits)) }
    }

    pub(super) fn is_matvec(&self) -> bool {
        matches!(self.tiling.engine, Engine::Matvec { .. })
    }

    pub(super) fn kernels(&self) -> Vec<Kernel> {
        [self.kernel.clone()].into_iter().chain((self.splits > 1).then(finish_kernel)).collect()
    }

    /// What [`Operands::sums`] must hold.
    pub(super) fn partial_bytes(&self, rows: usize, columns: usize) -> usize {
        if self.splits > 1 { 4 * self.splits * rows * columns } else { 0 }
    }

    /// Starts the product.
    pub(super) fn launch(
        &self,
        stream: &mut dyn Dispatch,
        shape: Shape,
        operands: Operands,
    ) -> Result<(), Error> {
        let Self { tiling, kernel, splits } = self;
        let gemm = Params::new(shape, operands, *splits);
        let tiles = tiling.tiles(shape.rows, shape.columns) * splits;
        let geometry = Geometry { shared_bytes: tiling.shared_bytes(), ..blocks(tiles, tiling.threads()) };
        if let Engine::Wgmma { cluster, .. } = tiling.engine {
            let mut map = |address, rows: usize, box_rows| {
                stream.encode_map(&TmaLayout {
                    address,
                    extents: &[shape.depth as u64, rows as u64],
                    strides: &[shape.depth as u64],
                    box_extents: &[WGMMA_DEPTH, box_rows],
                    is_swizzled: true,
                })
            };
            let params = WgmmaParams {
                quants: map(operands.quants, shape.rows, tiling.rows)?,
                weights: map(operands.weights, shape.columns, tiling.columns / cluster)?,
                gemm,
                tiles: count(tiles),
                padding: [0],
            };
            let clusters = stream.resident_clusters(kernel, geometry, cluster)?.min(params.tiles);
            stream.launch(kernel, Geometry { grid: [clusters * cluster, 1, 1], ..geometry }, &params)?;
        } else {
            stream.launch(kernel, geometry, &gemm)?;
        }
        if *splits > 1 { finish(stream, shape, operands, *splits) } else { Ok(()) }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kernel.name())?;
        if self.splits > 1 { write!(f, " in {} splits", self.splits) } else { Ok(()) }
    }
}
