//! Applies one token to a tile whose value channels are innermost, so that each key channel is a contiguous row. No sum
//! then runs across the lanes of a vector.

use super::tile::Tile;
use super::token::Token;
use super::*;

/// Vectors of a row that are updated together, which hides the latency of their sums.
pub(super) const VECTORS: usize = 4;

/// A row of `tile` has a value for each of `outputs`, which start at the value channel `first`. The token has at most a
/// decay for each key channel.
#[inline(always)]
pub(super) fn apply<S: Simd>(simd: S, token: &Token, tile: Tile, first: usize, outputs: &mut [f32]) {
    let values = &token.value[first..][..outputs.len()];
    match (token.bonus.is_some(), token.direction.is_empty()) {
        (true, _) => update_all::<S, true, false>(simd, token, tile, values, outputs),
        (false, true) => update_all::<S, false, false>(simd, token, tile, values, outputs),
        (false, false) => update_all::<S, false, true>(simd, token, tile, values, outputs),
    }
}

/// Each form is a function of its own, which keeps its loop's addresses in registers.
#[inline(never)]
fn update_all<S: Simd, const HAS_BONUS: bool, const HAS_DIRECTION: bool>(
    simd: S,
    token: &Token,
    tile: Tile,
    values: &[f32],
    outputs: &mut [f32],
) {
    vectorized!(simd, {
        let (mut tile, width) = (tile, values.len());
        let grouped = width - width % (VECTORS * S::LANES);
        for start in (0..grouped).step_by(VECTORS * S::LANES) {
            update::<S, VECTORS, HAS_BONUS, HAS_DIRECTION>(
                simd,
                token,
                &mut tile,
                (start, S::LANES),
                values,
                outputs,
            );
        }
        let whole = width - width % S::LANES;
        for start in (grouped..whole).step_by(S::LANES) {
            update::<S, 1, HAS_BONUS, HAS_DIRECTION>(
                simd,
                token,
                &mut tile,
                (start, S::LANES),
                values,
                outputs,
            );
        }
        if whole < width {
            update::<S, 1, HAS_BONUS, HAS_DIRECTION>(
                simd,
                token,
                &mut tile,
                (whole, width - whole),
                values,
                outputs,
            );
        }
    });
}

/// Updates `N` vectors of so many `lanes` in each row, from `start` on.
#[inline(always)]
fn update<S: Simd, const N: usize, const HAS_BONUS: bool, const HAS_DIRECTION: bool>(
    simd: S,
    token: &Token,
    tile: &mut Tile,
    (start, lanes): (usize, usize),
    values: &[f32],
    outputs: &mut [f32],
) {
    let (token, width, height) = (*token, values.len(), token.key.len());
    assert!(start + N * lanes <= width && tile.length() == height * width && token.probe.len() <= height);
    let (mut of_key, mut probed, mut sums) = ([simd.zero(); N], [simd.zero(); N], [simd.zero(); N]);
    for (row, &probe) in token.probe.iter().enumerate() {
        for (index, sum) in probed.iter_mut().enumerate() {
            // SAFETY: the assertion keeps the vector within its row, and the row in the tile.
            let state = simd.load(unsafe { tile.old(row * width + start + index * lanes, lanes) });
            *sum = simd.mul_add_f32(state, simd.splat_f32(probe), *sum);
        }
    }
    for index in 0..N {
        let value = simd.load(&values[start + index * lanes..][..lanes]);
        probed[index] = simd.mul_f32(probed[index], simd.splat_f32(token.probe_factor));
        let along_key = if HAS_DIRECTION { simd.zero() } else { probed[index] };
        of_key[index] = simd.mul_add_f32(value, simd.splat_f32(token.value_factor), along_key);
        if let Some(bonus) = token.bonus {
            sums[index] = simd.mul_f32(value, simd.splat_f32(bonus));
        }
    }
    let (queries, directions) =
        (&token.query[..height], if HAS_DIRECTION { &token.direction[..height] } else { token.key });
    for (row, ((&key, &query), &direction)) in token.key.iter().zip(queries).zip(directions).enumerate() {
        let (key, query, direction) = (simd.splat_f32(key), simd.splat_f32(query), simd.splat_f32(direction));
        let decay = simd.splat_f32(token.decays.get(row).copied().unwrap_or(token.head_decay));
        for index in 0..N {
            let at = row * width + start + index * lanes;
            // SAFETY: likewise.
            let old = simd.load(unsafe { tile.old(at, lanes) });
            let mut new = simd.mul_add_f32(key, of_key[index], simd.mul_f32(old, decay));
            if HAS_DIRECTION {
                new = simd.mul_add_f32(direction, probed[index], new);
            }
            // SAFETY: likewise.
            simd.store(new, unsafe { tile.new_mut(at, lanes) });
            sums[index] = simd.mul_add_f32(if HAS_BONUS { old } else { new }, query, sums[index]);
        }
    }
    for (index, sum) in sums.into_iter().enumerate() {
        let output = simd.mul_f32(sum, simd.splat_f32(token.output_factor));
        simd.store(output, &mut outputs[start + index * lanes..][..lanes]);
    }
}
