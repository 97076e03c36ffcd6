//! The exact INT8 matmul with a scale per row of either operand, dense or by expert.
//!
//! A K subtile is one vector of bytes. A packed row is the [`Int8Dot::exact_parts`] of its subtiles and then a
//! [`RowTrailer`]. A *word* is one 32-bit lane of that. For each word, in the same order, a panel holds the matching
//! weights of a few vectors of columns, so that the microkernel multiplies them by one broadcast word. Four-bit weights
//! are expanded as they are loaded.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use gyre_ops::Group;
use gyre_ops::convrot::{MatMulInputs, Packed, Scales, dequantize};
use gyre_ops::four_bit::WeightFormat;
use gyre_ops::matmul::{expert_input, index_below};

use super::driver::{GEMV_ROWS, Layout, Matmul, Tile, cost, run};
use super::gemm::{Dot, MR, MicroTile, PanelSource, Panels, dot_panel, vectors};
use super::*;
use crate::formats::four_bit::FourBitWeights;
use crate::formats::prefetch::GemvPrefetcher;
use crate::simd::CACHE_LINE;

/// The words in a K tile. Its panels take 256 KB, to stay in L2. Between K tiles the integer accumulators are kept in
/// the output.
const K_TILE_WORDS: usize = 1024;

pub(in crate::ops) fn plan(epilogue: Int8Epilogue, signature: &Signature) -> Kernel {
    let run = move |call: Call| {
        let (signature, data) = (call.signature, call.operands.inputs);
        with_simd!(call.level, |simd| run(&Int8Matmul::new(simd, epilogue, signature, data)?, call))
    };
    Kernel::new(cost(signature), run).named("int8")
}

struct DotExact;

impl<S: Int8Dot> Dot<S> for DotExact {
    #[inline(always)]
    fn dot(simd: S, acc: S::Vector, weights: S::Vector, words: S::Vector) -> S::Vector {
        simd.dot_exact(acc, weights, words)
    }
}

/// Rows of activations.
#[derive(Clone, Copy)]
enum Activations<'a> {
    /// Still to be rotated and quantized.
    Float { values: &'a [f32], group: Option<Group> },
    /// Quants, and an F32 scale for each row.
    Packed { quants: &'a [i8], scales: &'a [[u8; 4]] },
}

/// What picks the weights and the activations of each row of results.
#[derive(Clone, Copy)]
struct Experts<'a> {
    count: usize,
    activations: &'a TensorDesc,
    ids: &'a TensorDesc,
    id_bytes: &'a [u8],
}

/// Activations times matrices with `n` rows of `k` weights. A matrix is identified by its first row.
struct Int8Matmul<'a, S> {
    simd: S,
    k: usize,
    n: usize,
    experts: Option<Experts<'a>>,
    activations: Activations<'a>,
    weights: &'a [u8],
    row_bytes: usize,
    four_bit: Option<FourBitWeights<'a>>,
    /// One for each row of weights.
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
struct RowTrailer {
    scale: f32,
    /// Cancels what [`Int8Dot::WEIGHT_BIAS`] adds to each of the row's dot products.
    correction: i32,
}

impl<S: Int8Dot> Matmul for Int8Matmul<'_, S> {
    fn layout(&self) -> Layout {
        let packed_row_bytes = (self.words() * 4).next_multiple_of(CACHE_LINE) + CACHE_LINE;
        Layout {
            k: self.k,
            n: self.n,
            packed_row_bytes,
            pack_scratch_bytes: convrot::scratch_bytes(self.k) + self.k,
            max_gemv_rows: GEMV_ROWS,
            panels: Panels::of_words::<S>(self.words(), Self::SUBTILE_WORDS, K_TILE_WORDS),
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        self.experts.map_or(Some(0), |it| Some(index_below(it.count, it.ids, it.id_bytes, row)? * self.n))
    }

    fn pack_activations(&self, row: usize, packed: &mut [u8], scratch: &mut [u8]) {
        let row = self.experts.map_or(row, |it| expert_input(it.activations, it.ids, row));
        let (simd, span) = (self.simd, row * self.k..(row + 1) * self.k);
        let (quants, scale) = match self.activations {
            Activations::Packed { quants, scales } => (&quants[span], f32::from_ne_bytes(scales[row])),
            Activations::Float { values, group } => {
                let (scratch, quants) = scratch.split_at_mut(convrot::scratch_bytes(self.k));
                let quants = cast_slice_mut(&mut quants[..self.k]);
                let scale = convrot::quantize_row(simd.floats(), &values[span], group, quants, scratch);
                (&*quants, scale)
            }
        };
        let (words, trailer) = packed.split_at_mut(self.words() * 4);
        vectorized!(simd, {
            let packed = cast_slice_mut::<u8, S::Vector>(words).chunks_exact_mut(S::EXACT_PARTS);
            for (packed, subtile) in packed.zip(quants.chunks(S::BYTES)) {
                packed.copy_from_slice(&simd.exact_parts(simd.load(subtile))[..S::EXACT_PARTS]);
            }
            let sum = quants.iter().fold(0i32, |sum, &quant| sum.wrapping_add(quant.into()));
            let row = RowTrailer { scale, correction: sum.wrapping_mul(-S::WEIGHT_BIAS) };
            trailer[..size_of::<RowTrailer>()].copy_from_slice(bytes_of(&row));
        });
    }

    fn gemv(&self, tile: &mut Tile) {
        let matrix = tile.matrix();
        vectorized!(self.simd, {
            for columns in tile.column_groups() {
                let weights = array(|at| self.weight_row(matrix, columns[at]));
                for row in 0..tile.height() {
                    let (words, trailer) = self.activations(tile, row);
                    let prefetcher = GemvPrefetcher::new(weights[0], row, tile.height());
                    let acc = match &self.four_bit {
                        Some(four_bit) => {
                            let starts = array(|at| columns[at] * self.k);
                            dot_four_bit_rows(self.simd, four_bit, starts, cast_slice(words), prefetcher)
                        }
                        None => dot_rows(self.simd, weights, cast_slice(words), prefetcher),
                    };
                    let results = array(|at| {
                        let (sum, column) = (acc[at].wrapping_add(trailer.correction), columns[at]);
                        dequantize(
                            sum,
                            trailer.scale,
                            self.weight_scales[matrix + column],
                            self.bias.map(|bias| bias[column]),
                        )
                    });
                    tile.store(row, columns, results);
                }
            }
        });
        self.apply_epilogue(tile, 0..tile.height(), tile.columns());
    }

    fn weight_bytes(&self, matrix: usize, column: usize) -> &[u8] {
        self.weight_row(matrix, column)
    }

    fn pack_weights(&self, PanelSource { matrix, column, k_tile, .. }: PanelSource, panel: &mut [u8]) {
        vectorized!(
            self.simd,
            self.pack_from(matrix, column, k_tile.start * S::BYTES, cast_slice_mut(panel))
        );
    }

    fn microkernel(&self, tile: &mut Tile, micro: &MicroTile) {
        let acc = dot_panel::<S, DotExact>(self.simd, tile, micro, micro.k_tile.start * Self::SUBTILE_WORDS);
        vectorized!(self.simd, {
            for (row, acc) in (micro.row..tile.height()).zip(&acc) {
                self.write_back(tile, row, micro.column, &micro.k_tile, &acc[..Self::VECTORS]);
            }
        });
        if micro.k_tile.end * S::BYTES >= self.k {
            let end = tile.columns().end.min(micro.column + Self::VECTORS * S::LANES);
            self.apply_epilogue(tile, micro.row..tile.height().min(micro.row + MR), micro.column..end);
        }
    }
}

impl<'a, S: Int8Dot> Int8Matmul<'a, S> {
    const VECTORS: usize = vectors::<S>();
    const SUBTILE_WORDS: usize = S::EXACT_PARTS * S::LANES;

    fn new(
        simd: S,
        epilogue: Int8Epilogue,
        signature: &'a Signature,
        data: &[&'a [u8]],
    ) -> Result<Self, Refusal> {
        let (descs, data) = (signature.inputs(), epilogue.inputs(data));
        let (matmul, experts) = match (signature.op(), data.matmul) {
            (Op::MatMulIdInt8 { .. }, &[weights, activations, id_bytes, scales]) => (
                Scales::USUAL.inputs(&[weights, activations, scales])?,
                Some(Experts {
                    count: descs[0].shape()[2],
                    activations: &descs[1],
                    ids: &descs[2],
                    id_bytes,
                }),
            ),
            (_, inputs) => (epilogue.scales.inputs(inputs)?, None),
        };
        let MatMulInputs { weights, activations, row_scales, weight_scales, codebook, bias } = matmul;
        let four_bit =
            (epilogue.scales.format != WeightFormat::Int8).then(|| FourBitWeights::new(weights, codebook));
        let (desc, n) = (descs[1], signature.output().width());
        let activations = if desc.dtype() == DType::I8 {
            let packed = Packed { depth: desc.width(), rows: signature.output().rows() };
            let (quants, scales) = row_scales
                .map_or_else(|| activations.split_at(packed.scales_offset()), |scales| (activations, scales));
            Activations::Packed { quants: cast_slice(quants), scales: scales.as_chunks().0 }
        } else {
            Activations::Float { values: cast_slice(activations), group: epilogue.group }
        };
        let ones = || Cow::Owned(vec![1.0; n]);
        let weight_scales = weight_scales.map_or_else(ones, |scales| Cow::Borrowed(cast_slice(scales)));
        let bias = bias.map(cast_slice);
        let [shift, gate, residual] =
            [data.shift, data.gate, data.residual].map(|part| part.map(|bytes| cast_slice(bytes)));
        let (k, factor) = (desc.width(), epilogue.factor);
        Ok(Int8Matmul {
            simd,
            k,
            n,
            experts,
            activations,
            weights,
            row_bytes: descs[0].width(),
            four_bit,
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
        self.k.div_ceil(S::BYTES) * Self::SUBTILE_WORDS
    }

    /// Columns past the end repeat the last.
    #[inline(always)]
    fn weight_row(&self, matrix: usize, column: usize) -> &[u8] {
        &self.weights[(matrix + column.min(self.n - 1)) * self.row_bytes..][..self.row_bytes]
    }

    #[inline(always)]
    fn activations<'t>(&self, tile: &Tile<'t>, row: usize) -> (&'t [i32], RowTrailer) {
        let (words, trailer) = tile.activations(row).split_at(self.words() * 4);
        (cast_slice(words), pod_read_unaligned(&trailer[..size_of::<RowTrailer>()]))
    }

    /// Fills `panel` with the weights from `column` and `first_k` on.
    #[inline(always)]
    fn pack_from(&self, matrix: usize, column: usize, first_k: usize, panel: &mut [S::Vector]) {
        for vector in 0..Self::VECTORS {
            let rows: [&[u8]; MAX_LANES] =
                array(|lane| self.weight_row(matrix, column + vector * S::LANES + lane));
            let chunks = panel.chunks_exact_mut(Self::SUBTILE_WORDS * Self::VECTORS);
            for (start, packed) in (first_k..).step_by(S::BYTES).zip(chunks) {
                if start + S::BYTES <= self.k && self.four_bit.is_none() {
                    self.pack_subtile(|lane| &rows[lane][start..][..S::BYTES], vector, packed);
                } else {
                    let mut padded = [self.simd.zero(); MAX_LANES];
                    for (lane, padded) in padded[..S::LANES].iter_mut().enumerate() {
                        let own = (column + vector * S::LANES + lane).min(self.n - 1);
                        *padded = match &self.four_bit {
                            Some(four_bit) => four_bit.load(self.simd, own * self.k + start),
                            None => self.simd.load(&rows[lane][start..]),
                        };
                    }
                    self.pack_subtile(|lane| bytes_of(&padded[lane]), vector, packed);
                }
            }
        }
    }

    /// Transposes one subtile from each of a vector's columns.
    #[inline(always)]
    fn pack_subtile<'w>(&self, subtile: impl Fn(usize) -> &'w [u8], vector: usize, packed: &mut [S::Vector]) {
        let simd = self.simd;
        // Four columns are read whole before the next: with rows 4 KB apart, all share one cache set.
        let mut gathered = [[simd.zero(); 4]; MAX_LANES / 4];
        for lane in 0..4 {
            for (segment, gathered) in gathered[..S::SEGMENTS].iter_mut().enumerate() {
                gathered[lane] = simd.gather_segments(|at| subtile(4 * at + lane).as_chunks().0[segment]);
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
    fn apply_epilogue(&self, tile: &mut Tile, rows: Range<usize>, columns: Range<usize>) {
        if self.factor.is_none() && self.shift.or(self.gate).or(self.residual).is_none() {
            return;
        }
        let from = |values: Option<&'a [f32]>, start| values.map_or(&[][..], |all| &all[start..]);
        vectorized!(self.simd, {
            for row in rows {
                let start = tile.row_index(row) * self.n + columns.start;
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
        });
    }

    /// Adds a K tile's accumulators to the earlier ones, and after the last K tile dequantizes them.
    #[inline(always)]
    fn write_back(
        &self,
        tile: &mut Tile,
        row: usize,
        column: usize,
        k_tile: &Range<usize>,
        acc: &[S::Vector],
    ) {
        let simd = self.simd;
        let (trailer, matrix) = (self.activations(tile, row).1, tile.matrix());
        let outputs = tile.output(row, column).chunks_mut(S::LANES);
        for ((output, &acc), column) in outputs.zip(acc).zip((column..).step_by(S::LANES)) {
            let previous = if k_tile.start == 0 { simd.splat(trailer.correction) } else { simd.load(output) };
            let mut result = simd.add_i32(acc, previous);
            if k_tile.end * S::BYTES >= self.k {
                result = simd.mul_f32(simd.i32_to_f32(result), simd.splat_f32(trailer.scale));
                result = simd.mul_f32(result, simd.load(&self.weight_scales[matrix + column..]));
                if let Some(bias) = self.bias {
                    result = simd.add_f32(result, simd.load(&bias[column..]));
                }
            }
            simd.store(result, output);
        }
    }
}

/// One packed row times a few rows of weights, read in place. The results still include the weight bias.
#[inline(always)]
fn dot_rows<S: Int8Dot>(
    simd: S,
    weights: [&[u8]; GEMV_COLUMNS],
    packed: &[S::Vector],
    mut prefetcher: GemvPrefetcher,
) -> [i32; GEMV_COLUMNS] {
    let k = weights[0].len();
    let weights: [_; GEMV_COLUMNS] = array(|at| &weights[at][..k]);
    let mut acc = [simd.zero(); GEMV_COLUMNS];
    let whole = k / S::BYTES;
    for (subtile, quants) in (0..whole).zip(packed.chunks_exact(S::EXACT_PARTS)) {
        prefetcher.advance(S::BYTES);
        for (acc, row) in acc.iter_mut().zip(&weights) {
            *acc = dot_subtile(simd, *acc, simd.load(&row[subtile * S::BYTES..][..S::BYTES]), quants);
        }
    }
    if whole * S::BYTES < k {
        for (acc, row) in acc.iter_mut().zip(&weights) {
            *acc = dot_subtile(
                simd,
                *acc,
                simd.load(&row[whole * S::BYTES..]),
                &packed[whole * S::EXACT_PARTS..],
            );
        }
    }
    sum_lanes(simd, acc)
}

/// The same for the rows of four-bit weights that start at `starts`. Past the end of K, the activations are zero.
#[inline(always)]
fn dot_four_bit_rows<S: Int8Dot>(
    simd: S,
    weights: &FourBitWeights,
    starts: [usize; GEMV_COLUMNS],
    packed: &[S::Vector],
    mut prefetcher: GemvPrefetcher,
) -> [i32; GEMV_COLUMNS] {
    let mut acc = [simd.zero(); GEMV_COLUMNS];
    for (subtile, quants) in packed.chunks_exact(S::EXACT_PARTS).enumerate() {
        prefetcher.advance(S::BYTES / 2);
        for (acc, start) in acc.iter_mut().zip(starts) {
            *acc = dot_subtile(simd, *acc, weights.load(simd, start + subtile * S::BYTES), quants);
        }
    }
    sum_lanes(simd, acc)
}

#[inline(always)]
fn sum_lanes<S: Simd>(simd: S, acc: [S::Vector; GEMV_COLUMNS]) -> [i32; GEMV_COLUMNS] {
    let acc = simd.sum_segments_i32(acc);
    let segments: &[[i32; GEMV_COLUMNS]] = cast_slice(bytes_of(&acc));
    array(|at| segments.iter().fold(0i32, |sum, segment| sum.wrapping_add(segment[at])))
}

#[inline(always)]
fn dot_subtile<S: Int8Dot>(
    simd: S,
    mut acc: S::Vector,
    weights: S::Vector,
    quants: &[S::Vector],
) -> S::Vector {
    let parts = simd.exact_parts(simd.bias_weights(weights));
    for part in 0..S::EXACT_PARTS {
        acc = simd.dot_exact(acc, parts[part], quants[part]);
    }
    acc
}
