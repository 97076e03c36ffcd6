//! The exact INT8 matmul with a scale per row of either operand.
//!
//! A *chunk*, or step, is one vector of consecutive inputs. A staged row is its chunks' exact parts and then a
//! [`RowFacts`]. A *word* is one lane of that. A panel holds, for each word in the same order, the matching
//! weights of a few vectors of columns, so that the kernel multiplies them by one broadcast word.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use gyre_ops::convrot::{MatMulInputs, Packed, Scales, dequantize};
use gyre_ops::{DType, Group, Int8Epilogue, Refusal, Signature};

use super::prefetch::{Ahead, Coming};
use super::tiled::{Dot, Panels, Patch, dot_panel, vectors};
use super::{BAND_ROWS, FEW_ROWS, Layout, Product, STREAMS, Tile, cost, run};
use crate::ops::convrot;
use crate::ops::kernel::{Call, Kernel};
use crate::simd::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, array, with_simd};

/// The words that one pass over a tile covers. Their panels take 256 KB, to stay in the second-level cache.
/// Between passes the integer sums rest in the output.
const PASS_WORDS: usize = 1024;

pub(in crate::ops) fn plan(epilogue: Int8Epilogue, signature: &Signature) -> Kernel {
    let run = move |call: Call| {
        let (signature, inputs) = (call.signature, call.operands.inputs);
        with_simd!(call.level, |simd| run(&Int8Product::new(simd, epilogue, signature, inputs)?, call))
    };
    Kernel::new(cost(signature), run).named("int8")
}

struct Exact;

impl Dot for Exact {
    #[inline(always)]
    fn dot<S: Simd>(simd: S, sums: S::Vector, weights: S::Vector, words: S::Vector) -> S::Vector {
        simd.dot_exact(sums, weights, words)
    }
}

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
    weight_scales: Cow<'a, [f32]>,
    bias: Option<&'a [f32]>,
    /// The parts of the [`Int8Epilogue`].
    factor: Option<f32>,
    shift: Option<&'a [f32]>,
    gate: Option<&'a [f32]>,
    residual: Option<&'a [f32]>,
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
            few_rows: FEW_ROWS,
            panels: Panels {
                columns: Self::VECTORS * S::LANES,
                steps: self.inputs.div_ceil(S::BYTES),
                pass_steps: PASS_WORDS / Self::CHUNK_WORDS,
                step_bytes: Self::CHUNK_WORDS * Self::VECTORS * S::BYTES,
                band_rows: BAND_ROWS,
                packing_prefetches: false,
            },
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
                let scale = convrot::quantize_row(simd.floats(), &values[span], group, codes, scratch);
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
        self.simd.enter(
            #[inline(always)]
            || {
                for columns in tile.column_sets() {
                    let weights = array(|stream| self.weight_row(columns[stream]));
                    for row in 0..tile.height() {
                        let (words, facts) = self.staged(tile, row);
                        let sums = dot_rows(
                            self.simd,
                            weights,
                            cast_slice(words),
                            Ahead::new(weights[0], row, tile.height()),
                        );
                        let results = array(|stream| {
                            let (sum, column) = (sums[stream].wrapping_add(facts.offset), columns[stream]);
                            dequantize(
                                sum,
                                facts.scale,
                                self.weight_scales[column],
                                self.bias.map(|bias| bias[column]),
                            )
                        });
                        tile.put(row, columns, results);
                    }
                }
            },
        );
        self.conclude(tile, 0..tile.height(), tile.columns());
    }

    fn weights(&self, _matrix: usize, column: usize) -> &[u8] {
        self.weight_row(column)
    }

    fn pack(&self, _matrix: usize, column: usize, pass: Range<usize>, panel: &mut [u8], _: Coming) {
        self.simd.enter(
            #[inline(always)]
            || self.pack_from(column, pass.start * S::BYTES, cast_slice_mut(panel)),
        );
    }

    fn multiply_patch(&self, tile: &mut Tile, patch: &Patch) {
        let sums = dot_panel::<S, Exact>(self.simd, tile, patch, patch.pass.start * Self::CHUNK_WORDS);
        self.simd.enter(
            #[inline(always)]
            || {
                for (row, sums) in (patch.row..tile.height()).zip(&sums) {
                    self.finish(tile, row, patch.column, &patch.pass, &sums[..Self::VECTORS]);
                }
            },
        );
        if patch.pass.end * S::BYTES >= self.inputs {
            let end = tile.columns().end.min(patch.column + Self::VECTORS * S::LANES);
            self.conclude(tile, patch.row..tile.height().min(patch.row + BAND_ROWS), patch.column..end);
        }
    }
}

impl<'a, S: Simd> Int8Product<'a, S> {
    const VECTORS: usize = vectors::<S>();
    const CHUNK_WORDS: usize = S::EXACT_PARTS * S::LANES;

    pub(crate) fn new(
        simd: S,
        epilogue: Int8Epilogue,
        signature: &Signature,
        data: &[&'a [u8]],
    ) -> Result<Self, Refusal> {
        let data = epilogue.inputs(data);
        let form = Scales::of(signature.op());
        let MatMulInputs { weights, activations, row_scales, weight_scales, bias } =
            form.inputs(data.product)?;
        let desc = form.inputs(epilogue.inputs(signature.inputs()).product)?.activations;
        let activations = if desc.dtype() == DType::I8 {
            let packed = Packed { depth: desc.width(), rows: signature.output().rows() };
            let (codes, scales) = row_scales
                .map_or_else(|| activations.split_at(packed.scales_offset()), |scales| (activations, scales));
            Activations::Packed { codes: cast_slice(codes), scales: scales.as_chunks().0 }
        } else {
            Activations::Float { values: cast_slice(activations), group: epilogue.group }
        };
        let ones = || Cow::Owned(vec![1.0; signature.output().width()]);
        let weight_scales = weight_scales.map_or_else(ones, |scales| Cow::Borrowed(cast_slice(scales)));
        let bias = bias.map(cast_slice);
        let [shift, gate, residual] =
            [data.shift, data.gate, data.residual].map(|part| part.map(|bytes| cast_slice(bytes)));
        let (inputs, factor) = (desc.width(), epilogue.factor);
        Ok(Int8Product {
            simd,
            inputs,
            activations,
            weights,
            weight_scales,
            bias,
            factor,
            shift,
            gate,
            residual,
        })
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
    fn pack_from(&self, column: usize, first_input: usize, panel: &mut [S::Vector]) {
        for vector in 0..Self::VECTORS {
            let rows: [&[u8]; MAX_LANES] = array(|lane| self.weight_row(column + vector * S::LANES + lane));
            let chunks = panel.chunks_exact_mut(Self::CHUNK_WORDS * Self::VECTORS);
            for (input, packed) in (first_input..).step_by(S::BYTES).zip(chunks) {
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

    /// Applies the epilogue to results that have just been written.
    fn conclude(&self, tile: &mut Tile, rows: Range<usize>, columns: Range<usize>) {
        if self.factor.is_none() && self.shift.or(self.gate).or(self.residual).is_none() {
            return;
        }
        let from = |values: Option<&'a [f32]>, start| values.map_or(&[][..], |all| &all[start..]);
        self.simd.enter(
            #[inline(always)]
            || {
                for row in rows {
                    let start = tile.rows[row].1 * self.weight_scales.len() + columns.start;
                    let results = &mut tile.output(row, columns.start)[..columns.len()];
                    if let Some(factor) = self.factor {
                        for result in &mut *results {
                            *result = *result * factor + 0.0;
                        }
                    }
                    for (result, shift) in results.iter_mut().zip(from(self.shift, columns.start)) {
                        *result += shift;
                    }
                    for (result, gate) in results.iter_mut().zip(from(self.gate, columns.start)) {
                        *result *= gate;
                    }
                    for (result, residual) in results.iter_mut().zip(from(self.residual, start)) {
                        *result += residual;
                    }
                }
            },
        );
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
            if pass.end * S::BYTES >= self.inputs {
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
fn dot_rows<S: Simd>(
    simd: S,
    weights: [&[u8]; STREAMS],
    staged: &[S::Vector],
    mut ahead: Ahead,
) -> [i32; STREAMS] {
    let inputs = weights[0].len();
    let weights: [_; STREAMS] = array(|stream| &weights[stream][..inputs]);
    let mut sums = [simd.zero(); STREAMS];
    let whole = inputs / S::BYTES;
    for (chunk, codes) in (0..whole).zip(staged.chunks_exact(S::EXACT_PARTS)) {
        ahead.advance(simd, S::BYTES);
        for (sums, row) in sums.iter_mut().zip(&weights) {
            *sums = dot_chunk(simd, *sums, &row[chunk * S::BYTES..][..S::BYTES], codes);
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
