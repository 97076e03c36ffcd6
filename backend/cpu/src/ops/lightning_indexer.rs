//! The lightning indexer. A task transposes a tile of keys, so that each has a lane, and scores it for its tokens.

use super::kernel::row_range;
use super::*;
use crate::formats::convert::decode_inlined;
use crate::simd::Segment;

const TILE_KEYS: usize = 64;

/// Heads that share each load of the keys.
const HEADS: usize = 4;

/// The values in a [`Segment`].
const QUAD: usize = 4;

pub(super) fn plan(signature: &Signature) -> Kernel {
    let [width, heads, ..] = signature.inputs()[0].shape();
    // A multiply-add costs about an eighth of fetching a byte.
    let cost = signature.output().values().saturating_mul(width * heads) / 8;
    Kernel::new(cost.saturating_add(signature.inputs()[1].span()), |call: Call| {
        with_simd!(call.level, |simd| run(simd.floats(), call))
    })
}

fn run<S: Simd>(simd: S, Call { signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
    let (descs, [key_count, tokens, _, sequences]) = (signature.inputs(), signature.output().shape());
    let shared = SharedOperands::new(operands.inputs, operands.output);
    let (tiles, width) = (key_count.div_ceil(TILE_KEYS), descs[0].width());
    let group = tokens.div_ceil(threads.task_count(cost).div_ceil(tiles * sequences));
    // An item is a tile of keys for a group of tokens of one sequence.
    let groups = tokens.div_ceil(group);
    let tasks = threads.ranges(cost, tiles * groups * sequences, 1);
    let tile_values = TILE_KEYS * width.next_multiple_of(QUAD);
    threads.for_each(cost, 2 * tile_values * size_of::<f32>(), tasks, |items, scratch| {
        let (columns, rows) = cast_slice_mut::<_, f32>(scratch)[..2 * tile_values].split_at_mut(tile_values);
        for item in items {
            let (first_key, first_token) = (item % tiles * TILE_KEYS, item / tiles % groups * group);
            let (keys, sequence) = (first_key..key_count.min(first_key + TILE_KEYS), item / (tiles * groups));
            let mut has_keys = false;
            for token in first_token..tokens.min(first_token + group) {
                let (row, mask_row) =
                    (sequence * tokens + token, sequence % descs[3].shape()[3] * tokens + token);
                let mask =
                    &cast_slice::<_, f16>(&shared.input(3)[row_range(&descs[3], mask_row)])[keys.clone()];
                let [start, end] =
                    [keys.start, keys.end].map(|key| (row * key_count + key) * size_of::<f32>());
                // SAFETY: no other item has these keys for this token.
                let results: &mut [f32] = cast_slice_mut(unsafe { shared.write(start..end) });
                convert::decode_row(DType::F16, cast_slice(mask), results);
                if results.iter().all(|&mask| mask == f32::NEG_INFINITY) {
                    continue;
                }
                if !std::mem::replace(&mut has_keys, true) {
                    let first = sequence * key_count + keys.start;
                    transpose_keys(
                        simd,
                        &descs[1],
                        shared.input(1),
                        first..first + keys.len(),
                        rows,
                        columns,
                    );
                }
                let weights = cast_slice(&shared.input(2)[row_range(&descs[2], row)]);
                let queries = &shared.input(0)[descs[0].row_offset(row * weights.len())..];
                let token =
                    Token { queries: cast_slice(queries), stride: descs[0].strides()[1] / 4, width, weights };
                token.add_scores(simd, cast_slice(columns), results);
            }
        }
    })
}

/// Decodes the `keys` into `rows`, and from there into `columns`, which has [`TILE_KEYS`] lanes for each value.
fn transpose_keys<S: Simd>(
    simd: S,
    desc: &TensorDesc,
    data: &[u8],
    keys: Range<usize>,
    rows: &mut [f32],
    columns: &mut [f32],
) {
    let (element, quads, vectors) =
        (Element::of(desc.dtype()), desc.width().div_ceil(QUAD), TILE_KEYS / S::LANES);
    let (data, stride, bytes) = (&data[desc.row_offset(keys.start)..], desc.strides()[2], desc.row_bytes());
    let columns = cast_slice_mut::<_, S::Vector>(columns);
    vectorized!(simd, {
        // Old values past the last key would do, but they may be slow subnormals.
        rows[keys.len() * quads * QUAD..].fill(0.0);
        for (key, row) in rows.chunks_exact_mut(quads * QUAD).take(keys.len()).enumerate() {
            decode_inlined(element, &data[key * stride..][..bytes], &mut row[..desc.width()]);
        }
        for (vector, rows) in cast_slice::<_, Segment>(rows).chunks_exact(S::LANES * quads).enumerate() {
            for quad in 0..quads {
                let mut block = [simd.zero(); QUAD];
                for (key, block) in block.iter_mut().enumerate() {
                    *block = simd.gather_segments(|segment| rows[(QUAD * segment + key) * quads + quad]);
                }
                for (at, column) in simd.transpose(block).into_iter().enumerate() {
                    columns[(QUAD * quad + at) * vectors + vector] = column;
                }
            }
        }
    });
}

struct Token<'a> {
    /// `width` values for each head, `stride` apart.
    queries: &'a [f32],
    stride: usize,
    width: usize,
    weights: &'a [f32],
}

impl Token<'_> {
    /// `results` hold the mask.
    fn add_scores<S: Simd>(&self, simd: S, columns: &[S::Vector], results: &mut [f32]) {
        vectorized!(simd, {
            let mut scores = [0.0; TILE_KEYS];
            if S::REGISTERS >= 32 {
                self.score::<S, 4>(simd, columns, &mut scores);
            } else {
                self.score::<S, 2>(simd, columns, &mut scores);
            }
            for (result, score) in results.iter_mut().zip(scores) {
                *result = if *result == f32::NEG_INFINITY { *result } else { *result + score };
            }
        });
    }

    #[inline(always)]
    fn score<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        columns: &[S::Vector],
        scores: &mut [f32; TILE_KEYS],
    ) {
        let (heads, width) = (self.weights.len(), self.width);
        for first in (0..TILE_KEYS / S::LANES).step_by(VECTORS) {
            let mut sums = [simd.zero(); VECTORS];
            for head in (0..heads).step_by(HEADS) {
                let queries: [&[f32]; HEADS] = array(
                    #[inline(always)]
                    |at| &self.queries[(head + at).min(heads - 1) * self.stride..][..width],
                );
                let mut dots = [[simd.zero(); VECTORS]; HEADS];
                for (at, keys) in (0..width).zip(columns.chunks_exact(TILE_KEYS / S::LANES)) {
                    let keys = &keys[first..][..VECTORS];
                    for (dots, query) in dots.iter_mut().zip(queries) {
                        let value = simd.splat_f32(query[at]);
                        for vector in 0..VECTORS {
                            dots[vector] = simd.mul_add_f32(value, keys[vector], dots[vector]);
                        }
                    }
                }
                for (at, dots) in dots.into_iter().enumerate() {
                    let weight = simd.splat_f32(self.weights.get(head + at).copied().unwrap_or(0.0));
                    for vector in 0..VECTORS {
                        // A negative float is a negative integer too.
                        sums[vector] =
                            simd.mul_add_f32(weight, simd.max_i32(dots[vector], simd.zero()), sums[vector]);
                    }
                }
            }
            scores[first * S::LANES..][..VECTORS * S::LANES].copy_from_slice(cast_slice(&sums));
        }
    }
}
