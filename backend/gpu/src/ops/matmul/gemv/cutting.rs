//! How `gemv_mma` cuts up a layer and lays out its shared memory. `ops/matmul/gemv/schedule.cuh` has the terms.

use bytemuck::{Pod, Zeroable};
use gyre_ops::TensorDesc;

use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::ops::count;

/// Inputs in a cell.
pub(super) const CELL: usize = 64;
/// Inputs in a slab of block weights. One of 16-bit weights is a cell.
pub(super) const SLAB: usize = 256;
/// The warps that multiply.
const WARPS: usize = 8;
const MULTIPLIERS: usize = 32 * WARPS;
const TILE_ROWS: usize = 16;
/// Copies start and end at multiples of this many bytes.
pub(super) const COPY_UNIT: usize = 16;
const MAX_TILE_SHIFT: usize = 2;
/// The ring's barriers and the warps' sums of squares.
const HEAD_BYTES: usize = 384;
/// Fewer stages leave the memory idle while one is multiplied, so cells that leave no room for them travel.
const WANTED_STAGES: usize = 3;
/// How long a chunk takes to arrive when the memory is just kept busy, as measured on an H100.
const LOADED_LATENCY_NS: usize = 1380;
/// The copy engine is slow with rows shorter than this, which it can take eight at a time instead.
const SHORT_ROW_BYTES: usize = 1024;

fn cell_bytes(has_halves: bool) -> usize {
    CELL * if has_halves { 2 } else { 1 } + 16
}

pub(super) fn threads(target: &Target, rows: usize) -> u32 {
    let loading_warps = if rows == 1 { 2 } else { 3 };
    count(MULTIPLIERS + if target.caps().wgmma { 32 * loading_warps } else { 0 })
}

/// The bytes from one row of weights to the next.
pub(super) fn row_stride(weights: &TensorDesc) -> usize {
    if weights.shape()[1] == 1 { weights.row_bytes() } else { weights.strides()[1] }
}

/// As in `ops/matmul/gemv/schedule.cuh`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Cuts {
    pub rows: u32,
    pub cells: u32,
    bands: u32,
    tile_shift: u32,
    pub chunk_cells: u32,
    pub chunks: u32,
    cells_travel: u32,
    round_bands: u32,
    cells_offset: u32,
    pub cell_pitch: u32,
    ring_offset: u32,
    stages: u32,
    stage_bytes: u32,
    has_whole_rows: u32,
    is_gated: u32,
    chunks_in_flight: u32,
}

/// What is cut up.
pub(super) struct Problem<'a> {
    /// For a gated layer, only the gate's.
    pub weights: &'a [TensorDesc],
    pub is_gated: bool,
    /// That share the weights.
    pub rows: usize,
    /// Products with blocks of their own: one for each expert in use.
    pub products: usize,
}

/// One matrix's part of a [`Cutting`].
pub(super) struct MatrixCuts {
    pub bands: usize,
    pub chunk_bytes: usize,
    pub pitch: usize,
}

pub(super) struct Cutting {
    pub cuts: Cuts,
    pub matrices: Vec<MatrixCuts>,
    /// For each product.
    pub blocks: usize,
    pub shared_bytes: usize,
}

/// An odd number of copy units, which puts the same bytes of eight rows in different banks.
fn spread(bytes: usize) -> usize {
    (bytes.div_ceil(COPY_UNIT) | 1) * COPY_UNIT
}

/// The most shared memory that a block may take.
fn shared_limit(target: &Target) -> usize {
    match target.compute_capability() {
        Some(90 | 100 | 103) => 227 << 10,
        Some(80 | 87) => 163 << 10,
        _ => 99 << 10,
    }
}

impl Problem<'_> {
    fn has_halves(&self) -> bool {
        !self.weights[0].dtype().is_block()
    }

    fn chunk_cells(&self, tile_shift: usize) -> usize {
        (WARPS >> tile_shift) * if self.has_halves() { 1 } else { SLAB / CELL }
    }

    fn band_columns(&self, tile_shift: usize) -> usize {
        (TILE_ROWS << tile_shift) / if self.is_gated { 2 } else { 1 }
    }

    /// The most bands whose results the threads can finish at once, and whose sums fit their share of memory.
    fn round_bands(&self, tile_shift: usize) -> usize {
        // Cells of 16-bit values take twice the room.
        let share = if self.has_halves() { 16 << 10 } else { 32 << 10 };
        let results = if self.rows > 8 { 2 * MULTIPLIERS } else { MULTIPLIERS };
        (results / (self.band_columns(tile_shift) * self.rows)).min(share / self.band_sums_bytes())
    }

    fn band_sums_bytes(&self) -> usize {
        WARPS * TILE_ROWS * self.rows * size_of::<f32>()
    }

    fn cut(&self, weights: &TensorDesc, tile_shift: usize, has_whole_rows: bool) -> MatrixCuts {
        let dtype = weights.dtype();
        let chunk_bytes = self.chunk_cells(tile_shift) * CELL / dtype.block_values() * dtype.block_bytes();
        let bytes = chunk_bytes.min(weights.row_bytes());
        let pitch = match row_stride(weights) % COPY_UNIT {
            _ if has_whole_rows => bytes,
            0 if chunk_bytes.is_multiple_of(COPY_UNIT) => spread(bytes),
            misalignment => spread(bytes + COPY_UNIT) + misalignment,
        };
        MatrixCuts { bands: weights.shape()[1].div_ceil(self.band_columns(tile_shift)), chunk_bytes, pitch }
    }
}

impl Cutting {
    /// Returns None if shared memory is too small.
    pub fn new(props: &DeviceProps, problem: &Problem<'_>) -> Option<Self> {
        // Warps that short rows would leave idle take other tiles.
        let cells = problem.weights[0].width() / CELL;
        let suits = |&shift: &usize| problem.chunk_cells(shift) >= cells && problem.round_bands(shift) > 0;
        let staying = (false, (1..=MAX_TILE_SHIFT).rfind(suits).unwrap_or(0));
        // Cells that travel are read again for each band, so there are half as many bands. One row's never do.
        let choices = [staying, (true, 1)].into_iter().take(if problem.rows == 1 { 1 } else { 2 });
        [WANTED_STAGES, 2].into_iter().find_map(|least_stages| {
            choices.clone().find_map(|(cells_travel, shift)| {
                Self::with(props, problem, cells_travel, shift, least_stages)
            })
        })
    }

    fn with(
        props: &DeviceProps,
        problem: &Problem<'_>,
        cells_travel: bool,
        tile_shift: usize,
        least_stages: usize,
    ) -> Option<Self> {
        let &Problem { weights, is_gated, rows, products } = problem;
        let (cells, chunk_cells) = (weights[0].width() / CELL, problem.chunk_cells(tile_shift));
        let (chunks, band_rows) = (cells.div_ceil(chunk_cells), TILE_ROWS << tile_shift);
        let is_short = |it: &TensorDesc| row_stride(it) == it.row_bytes() && it.row_bytes() < SHORT_ROW_BYTES;
        // Older cards copy row by row, so two rows that meet within a copy unit would both write it.
        let has_whole_rows = props.target.caps().wgmma && chunks == 1 && weights.iter().all(is_short);
        let matrices: Vec<_> = weights.iter().map(|it| problem.cut(it, tile_shift, has_whole_rows)).collect();
        let bands: usize = matrices.iter().map(|matrix| matrix.bands).sum();
        let blocks = (props.sm_count as usize / products).clamp(1, bands);
        let block_bands = bands.div_ceil(blocks);
        let round_bands = problem.round_bands(tile_shift).min(block_bands);

        let row_cells_bytes = chunk_cells * cell_bytes(problem.has_halves());
        let cell_pitch = if rows == 1 { row_cells_bytes } else { spread(row_cells_bytes) };
        let sums_end = HEAD_BYTES + round_bands * problem.band_sums_bytes();
        let weights_bytes = band_rows * matrices.iter().map(|matrix| matrix.pitch).max()?;
        let [ring_offset, stage_bytes] = if cells_travel {
            [sums_end, weights_bytes + rows * cell_pitch]
        } else {
            [sums_end + chunks * rows * cell_pitch, weights_bytes]
        }
        .map(|bytes| bytes.next_multiple_of(128));
        // Warps read a whole chunk of even the shortest row, and whole words around it.
        let overreach =
            matrices.iter().map(|it| (it.chunk_bytes + COPY_UNIT).saturating_sub(it.pitch)).max()?
                + COPY_UNIT;
        let limit = shared_limit(&props.target);
        let fitting = Some(limit.saturating_sub(ring_offset + overreach) / stage_bytes)
            .filter(|&it| it >= least_stages)?;
        let stages =
            fitting.min(if props.target.caps().wgmma { (block_bands * chunks).min(WARPS) } else { 4 });
        let bytes_in_flight =
            props.bytes_per_microsecond as usize * LOADED_LATENCY_NS / 1000 / (blocks * products);

        let cuts = Cuts {
            rows: count(rows),
            cells: count(cells),
            bands: count(bands),
            tile_shift: count(tile_shift),
            chunk_cells: count(chunk_cells),
            chunks: count(chunks),
            cells_travel: cells_travel.into(),
            round_bands: count(round_bands),
            cells_offset: count(if cells_travel { weights_bytes } else { sums_end }),
            cell_pitch: count(cell_pitch),
            ring_offset: count(ring_offset),
            stages: count(stages),
            stage_bytes: count(stage_bytes),
            has_whole_rows: has_whole_rows.into(),
            is_gated: is_gated.into(),
            chunks_in_flight: count(
                bytes_in_flight.div_ceil(band_rows * matrices[0].pitch).max(2).min(stages),
            ),
        };
        // A card puts blocks that start early wherever they fit, two on one multiprocessor and none on the next.
        let shared_bytes = (ring_offset + stages * stage_bytes + overreach).max(limit / 2 + 1024);
        Some(Self { cuts, matrices, blocks, shared_bytes })
    }
}
