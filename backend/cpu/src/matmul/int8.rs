//! The exact INT8 matmul with a scale per row of either operand.
//!
//! A *chunk* is one vector of consecutive inputs. A staged row is its chunks' exact parts and then a
//! [`RowFacts`]. A *word* is one lane of that. A panel holds, for each word in the same order, the matching
//! weights of a few vectors of columns, so that the kernel multiplies them by one broadcast word.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use gyre_ops::convrot::{MatMulInputs, Packed, dequantize};
use gyre_ops::{DType, Group, Refusal, Signature};

use super::{Layout, PREFETCH_BYTES, Product, STREAMS, TILE_COLUMNS, TILE_ROWS, Tile};
use crate::convrot;
use crate::scratch::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, array};

/// The words that one pass over a tile covers. Their panels take 256 KB, to stay in the second-level cache.
/// Between passes the integer sums rest in the output.
const PASS_WORDS: usize = 1024;

/// Words between prefetches. Every tier's chunk is a multiple of this.
const STEP_WORDS: usize = 8;

/// The most vectors across a panel.
const MAX_VECTORS: usize = 4;

type Sums<S> = [[<S as Simd>::Vector; MAX_VECTORS]; TILE_ROWS];

/// Rows of activations.
#[derive(Clone, Copy)]
enum Activations<'a> {
    /// Still to be rotated and quantized.
    Float { values: &'a [f32], group: Option<Group> },
    /// Codes, and an F32 scale for each row.
    Packed { codes: &'a [i8], scales: &'a [[u8; 4]] },
}

/// Activations times rows of `inputs` weights.
pub(crate) struct Int8Product<'a, S> {
    simd: S,
    inputs: usize,
    activations: Activations<'a>,
    weights: &'a [u8],
    /// One for each output.
    weight_scales: &'a [f32],
    bias: Option<&'a [f32]>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowFacts {
    scale: f32,
    /// Cancels what [`Simd::WEIGHT_BIAS`] adds to each of the row's sums.
    offset: i32,
}

impl<S: Simd> Product for Int8Product<'_, S> {
    fn layout(&self) -> Layout {
        let staged_bytes = (self.words() * 4).next_multiple_of(CACHE_LINE) + CACHE_LINE;
        Layout {
            inputs: self.inputs,
            outputs: self.weight_scales.len(),
            staged_bytes,
            stage_scratch_bytes: convrot::scratch_bytes(self.inputs) + self.inputs,
            panel_scratch_bytes: self.words().min(PASS_WORDS) * 4 * TILE_COLUMNS,
            panel_columns: Self::PANEL_COLUMNS,
        }
    }

    fn matrix(&self, _row: usize) -> Option<usize> {
        Some(0)
    }

    fn stage(&self, row: usize, staged: &mut [u8], scratch: &mut [u8]) {
        let (simd, span) = (self.simd, row * self.inputs..(row + 1) * self.inputs);
        let (codes, scale) = match self.activations {
            Activations::Packed { codes, scales } => (&codes[span], f32::from_ne_bytes(scales[row])),
            Activations::Float { values, group } => {
                let (scratch, codes) = scratch.split_at_mut(convrot::scratch_bytes(self.inputs));
                let codes = cast_slice_mut(&mut codes[..self.inputs]);
                let scale = convrot::quantize_row(simd, &values[span], group, codes, scratch);
                (&*codes, scale)
            }
        };
        let (words, facts) = staged.split_at_mut(self.words() * 4);
        simd.enter(
            #[inline(always)]
            || {
                let staged = cast_slice_mut::<u8, S::Vector>(words).chunks_exact_mut(S::EXACT_PARTS);
                for (staged, chunk) in staged.zip(codes.chunks(S::BYTES)) {
                    staged.copy_from_slice(&simd.exact_parts(simd.load(chunk))[..S::EXACT_PARTS]);
                }
                let sum = codes.iter().fold(0i32, |sum, &code| sum.wrapping_add(code.into()));
                let row = RowFacts { scale, offset: sum.wrapping_mul(-S::WEIGHT_BIAS) };
                facts[..size_of::<RowFacts>()].copy_from_slice(bytes_of(&row));
            },
        );
    }

    fn multiply_streaming(&self, tile: &mut Tile) {
        for columns in tile.column_streams() {
            let weights = columns.map(|column| self.weight_row(column));
            for row in 0..tile.height() {
                let (words, facts) = self.staged(tile, row);
                let sums = self.simd.enter(
                    #[inline(always)]
                    || dot_rows(self.simd, weights, cast_slice(words)),
                );
                for (column, sum) in columns.into_iter().zip(sums) {
                    let (sum, bias) = (sum.wrapping_add(facts.offset), self.bias.map(|bias| bias[column]));
                    tile.output(row, column)[0] =
                        dequantize(sum, facts.scale, self.weight_scales[column], bias);
                }
            }
        }
    }

    fn multiply_tiled(&self, tile: &mut Tile, scratch: &mut [u8]) {
        let words = self.words();
        let pass_words = words.div_ceil(words.div_ceil(PASS_WORDS)).next_multiple_of(Self::CHUNK_WORDS);
        let panels: &mut [S::Vector] = cast_slice_mut(scratch);
        for first_word in (0..words).step_by(pass_words) {
            let pass = first_word..words.min(first_word + pass_words);
            let columns = tile.columns().step_by(Self::PANEL_COLUMNS);
            let panel_size = pass.len() * Self::VECTORS;
            for (column, panel) in columns.clone().zip(panels.chunks_exact_mut(panel_size)) {
                self.simd.enter(
                    #[inline(always)]
                    || self.pack(column, pass.start / S::EXACT_PARTS * 4, panel),
                );
            }
            for row in (0..tile.height()).step_by(TILE_ROWS) {
                for (column, panel) in columns.clone().zip(panels.chunks_exact(panel_size)) {
                    match tile.height() - row {
                        ..=2 => self.multiply_panel::<2>(tile, row, column, &pass, panel),
                        3..=4 => self.multiply_panel::<4>(tile, row, column, &pass, panel),
                        _ => self.multiply_panel::<TILE_ROWS>(tile, row, column, &pass, panel),
                    }
                }
            }
        }
    }
}

impl<'a, S: Simd> Int8Product<'a, S> {
    /// With six rows, the sums take three quarters of the registers.
    const VECTORS: usize = S::REGISTERS / 8;
    const PANEL_COLUMNS: usize = Self::VECTORS * S::LANES;
    const CHUNK_WORDS: usize = S::EXACT_PARTS * S::LANES;

    pub(crate) fn new(
        simd: S,
        group: Option<Group>,
        signature: &Signature,
        data: &[&'a [u8]],
    ) -> Result<Self, Refusal> {
        let MatMulInputs { weights, activations, weight_scales, bias } = MatMulInputs::new(data)?;
        let desc = MatMulInputs::new(signature.inputs())?.activations;
        let activations = if desc.dtype() == DType::I8 {
            let packed = Packed { depth: desc.width(), rows: signature.output().rows() };
            let (codes, scales) = activations.split_at(packed.scales_offset());
            Activations::Packed { codes: cast_slice(codes), scales: scales.as_chunks().0 }
        } else {
            Activations::Float { values: cast_slice(activations), group }
        };
        let (weight_scales, bias) = (cast_slice(weight_scales), bias.map(cast_slice));
        Ok(Int8Product { simd, inputs: desc.width(), activations, weights, weight_scales, bias })
    }

    #[inline(always)]
    fn words(&self) -> usize {
        self.inputs.div_ceil(S::BYTES) * Self::CHUNK_WORDS
    }

    /// Columns past the end repeat the last.
    #[inline(always)]
    fn weight_row(&self, column: usize) -> &[u8] {
        &self.weights[column.min(self.weight_scales.len() - 1) * self.inputs..][..self.inputs]
    }

    #[inline(always)]
    fn staged<'t>(&self, tile: &Tile<'t>, row: usize) -> (&'t [i32], RowFacts) {
        let (words, facts) = tile.staged(row).split_at(self.words() * 4);
        (cast_slice(words), pod_read_unaligned(&facts[..size_of::<RowFacts>()]))
    }

    /// Fills `panel` with the weights from `column` and `first_input` on.
    #[inline(always)]
    fn pack(&self, column: usize, first_input: usize, panel: &mut [S::Vector]) {
        for vector in 0..Self::VECTORS {
            let rows: [&[u8]; MAX_LANES] = array(|lane| self.weight_row(column + vector * S::LANES + lane));
            let chunks = panel.chunks_exact_mut(Self::CHUNK_WORDS * Self::VECTORS);
            for (input, packed) in (first_input..).step_by(S::BYTES).zip(chunks) {
                for row in &rows[..S::LANES] {
                    self.simd.prefetch(row.as_ptr().wrapping_add(S::LANES * self.inputs + input));
                }
                if input + S::BYTES <= self.inputs {
                    self.pack_chunk(|lane| &rows[lane][input..][..S::BYTES], vector, packed);
                } else {
                    let mut padded = [self.simd.zero(); MAX_LANES];
                    for (padded, row) in padded.iter_mut().zip(rows) {
                        *padded = self.simd.load(&row[input..]);
                    }
                    self.pack_chunk(|lane| bytes_of(&padded[lane]), vector, packed);
                }
            }
        }
    }

    /// Transposes one chunk from each of a vector's columns.
    #[inline(always)]
    fn pack_chunk<'w>(&self, chunk: impl Fn(usize) -> &'w [u8], vector: usize, packed: &mut [S::Vector]) {
        let simd = self.simd;
        // Four columns are read whole before the next: with rows 4 KB apart, all share one cache set.
        let mut gathered = [[simd.zero(); 4]; MAX_LANES / 4];
        for lane in 0..4 {
            for (segment, gathered) in gathered[..S::SEGMENTS].iter_mut().enumerate() {
                gathered[lane] = simd.gather_segments(|at| chunk(4 * at + lane).as_chunks().0[segment]);
            }
        }
        for (segment, gathered) in gathered[..S::SEGMENTS].iter().enumerate() {
            for (lane, bytes) in simd.transpose(*gathered).into_iter().enumerate() {
                let parts = simd.exact_parts(simd.bias_weights(bytes));
                for part in 0..S::EXACT_PARTS {
                    packed[(part * S::LANES + 4 * segment + lane) * Self::VECTORS + vector] = parts[part];
                }
            }
        }
    }

    /// Adds one pass to `ROWS` rows of one panel.
    fn multiply_panel<const ROWS: usize>(
        &self,
        tile: &mut Tile,
        row: usize,
        column: usize,
        pass: &Range<usize>,
        panel: &[S::Vector],
    ) {
        let simd = self.simd;
        let rows = array(|at| &self.staged(tile, row + at).0[pass.clone()]);
        let mut sums = [[simd.zero(); MAX_VECTORS]; TILE_ROWS];
        simd.enter(
            #[inline(always)]
            || Self::dot_panel::<ROWS>(simd, rows, TILE_ROWS * tile.staged_bytes, panel, &mut sums),
        );
        simd.enter(
            #[inline(always)]
            || {
                for (row, sums) in (row..tile.height().min(row + ROWS)).zip(&sums) {
                    self.finish(tile, row, column, pass, &sums[..Self::VECTORS]);
                }
            },
        );
    }

    /// The rows that come next lie `ahead` bytes on.
    #[inline(always)]
    fn dot_panel<const ROWS: usize>(
        simd: S,
        rows: [&[i32]; ROWS],
        ahead: usize,
        panel: &[S::Vector],
        results: &mut Sums<S>,
    ) {
        let words = panel.len() / Self::VECTORS;
        let rows: [_; ROWS] = array(|row| rows[row][..words].as_chunks::<STEP_WORDS>().0);
        let mut sums = [[simd.zero(); MAX_VECTORS]; ROWS];
        let steps = panel.as_chunks::<STEP_WORDS>().0.chunks_exact(Self::VECTORS);
        for (step, weights) in (0..rows[0].len()).zip(steps) {
            for row in &rows {
                simd.prefetch(row[step].as_ptr().cast::<u8>().wrapping_add(ahead));
            }
            for (word, weights) in (0..STEP_WORDS).zip(weights.as_flattened().chunks_exact(Self::VECTORS)) {
                for (sums, row) in sums.iter_mut().zip(&rows) {
                    let codes = simd.splat(row[step][word]);
                    for vector in 0..Self::VECTORS {
                        sums[vector] = simd.dot_exact(sums[vector], weights[vector], codes);
                    }
                }
            }
        }
        for row in 0..ROWS {
            results[row][..Self::VECTORS].copy_from_slice(&sums[row][..Self::VECTORS]);
        }
    }

    /// Adds a pass's sums to the earlier ones, and after the last pass scales them.
    #[inline(always)]
    fn finish(&self, tile: &mut Tile, row: usize, column: usize, pass: &Range<usize>, sums: &[S::Vector]) {
        let simd = self.simd;
        let facts = self.staged(tile, row).1;
        let outputs = tile.output(row, column).chunks_mut(S::LANES);
        for ((output, &sums), column) in outputs.zip(sums).zip((column..).step_by(S::LANES)) {
            let earlier = if pass.start == 0 { simd.splat(facts.offset) } else { simd.load(output) };
            let mut result = simd.add_i32(sums, earlier);
            if pass.end == self.words() {
                result = simd.mul_f32(simd.i32_to_f32(result), simd.splat_f32(facts.scale));
                result = simd.mul_f32(result, simd.load(&self.weight_scales[column..]));
                if let Some(bias) = self.bias {
                    result = simd.add_f32(result, simd.load(&bias[column..]));
                }
            }
            simd.store(result, output);
        }
    }
}

/// One staged row times a few rows of weights where they lie. The sums still hold the weights' bias.
#[inline(always)]
fn dot_rows<S: Simd>(simd: S, weights: [&[u8]; STREAMS], staged: &[S::Vector]) -> [i32; STREAMS] {
    let inputs = weights[0].len();
    let weights: [_; STREAMS] = array(|stream| &weights[stream][..inputs]);
    let mut sums = [simd.zero(); STREAMS];
    let whole = inputs / S::BYTES;
    for (chunk, codes) in (0..whole).zip(staged.chunks_exact(S::EXACT_PARTS)) {
        for (sums, row) in sums.iter_mut().zip(&weights) {
            let bytes = &row[chunk * S::BYTES..][..S::BYTES];
            simd.prefetch(bytes.as_ptr().wrapping_add(PREFETCH_BYTES));
            *sums = dot_chunk(simd, *sums, bytes, codes);
        }
    }
    if whole * S::BYTES < inputs {
        for (sums, row) in sums.iter_mut().zip(&weights) {
            *sums = dot_chunk(simd, *sums, &row[whole * S::BYTES..], &staged[whole * S::EXACT_PARTS..]);
        }
    }
    let sums = simd.sum_segments_i32(sums);
    let segments: &[[i32; STREAMS]] = cast_slice(bytes_of(&sums));
    array(|stream| segments.iter().fold(0i32, |sum, segment| sum.wrapping_add(segment[stream])))
}

#[inline(always)]
fn dot_chunk<S: Simd>(simd: S, mut sums: S::Vector, weights: &[u8], codes: &[S::Vector]) -> S::Vector {
    let parts = simd.exact_parts(simd.bias_weights(simd.load(weights)));
    for part in 0..S::EXACT_PARTS {
        sums = simd.dot_exact(sums, parts[part], codes[part]);
    }
    sums
}
