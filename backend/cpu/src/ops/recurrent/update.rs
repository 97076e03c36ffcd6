//! Applies one token to a tile of a head's state, in place. There is a kernel for each layout of the state.

use super::token::Token;
use super::*;

/// The most value channels in a tile whose keys are innermost.
pub(super) const MAX_COLUMNS: usize = 64;

/// Columns that share each load of a key, and whose sums are reduced together.
pub(super) const GROUP: usize = 4;

/// Runs `$body` with `$lanes` as each vector's range in `0..$width`. The last, partial one has its own copy of the
/// body, which leaves the loop without tests.
macro_rules! for_each_vector {
    ($simd:ty, $width:expr, |$lanes:ident| $body:block) => {
        for vector in 0..$width / <$simd>::LANES {
            let $lanes = vector * <$simd>::LANES..(vector + 1) * <$simd>::LANES;
            $body
        }
        if !$width.is_multiple_of(<$simd>::LANES) {
            let $lanes = $width - $width % <$simd>::LANES..$width;
            $body
        }
    };
}

/// `tile` has a column of key channels for each of `values` and of `outputs`. With `is_cold`, the memory after it is
/// prefetched.
#[inline(always)]
pub(super) fn keys_innermost<S: Simd>(
    simd: S,
    token: &Token,
    (tile, is_cold): (&mut [f32], bool),
    values: &[f32],
    outputs: &mut [f32],
) {
    let (width, grouped) = (token.key.len(), values.len() / GROUP * GROUP);
    let (mut probed, tile_bytes) = ([0.0; MAX_COLUMNS], size_of_val(tile));
    // All of a tile's sums come first, so that no update waits for a reduction.
    if !token.probe.is_empty() {
        for first in (0..grouped).step_by(GROUP) {
            let sums = probe::<S, GROUP>(simd, token, &tile[first * width..]);
            probed[first..][..GROUP].copy_from_slice(&sums);
        }
        for column in grouped..values.len() {
            probed[column] = probe::<S, 1>(simd, token, &tile[column * width..])[0];
        }
    }
    for first in (0..grouped).step_by(GROUP) {
        let columns = &mut tile[first * width..][..GROUP * width];
        if is_cold {
            prefetch_beyond(columns, tile_bytes);
        }
        update_any::<S, GROUP>(
            simd,
            token,
            columns,
            [&values[first..], &probed[first..]],
            &mut outputs[first..],
        );
    }
    for at in grouped..values.len() {
        update_any::<S, 1>(
            simd,
            token,
            &mut tile[at * width..],
            [&values[at..], &probed[at..]],
            &mut outputs[at..],
        );
    }
}

/// The sum of each vector's lanes, times `factor`.
#[inline(always)]
fn reduce<S: Simd, const N: usize>(simd: S, vectors: [S::Vector; N], factor: f32) -> [f32; GROUP] {
    let [a, b, c, d] = simd.transpose(array(|at| vectors[at % N]));
    let sums = [simd.add_f32(simd.add_f32(a, b), simd.add_f32(c, d))];
    let segments: &[[f32; GROUP]] = cast_slice(&sums);
    array(|at| segments[1..].iter().fold(segments[0][at], |sum, segment| sum + segment[at]) * factor)
}

#[inline(always)]
fn probe<S: Simd, const N: usize>(simd: S, token: &Token, columns: &[f32]) -> [f32; GROUP] {
    let width = token.probe.len();
    let columns: [&[f32]; N] = array(|column| &columns[column * width..][..width]);
    let mut sums = [simd.zero(); N];
    for_each_vector!(S, width, |lanes| {
        let probe = simd.load(&token.probe[lanes.clone()]);
        for (sum, column) in sums.iter_mut().zip(columns) {
            *sum = simd.mul_add_f32(simd.load(&column[lanes.clone()]), probe, *sum);
        }
    });
    reduce(simd, sums, token.probe_factor)
}

#[inline(always)]
fn update_any<S: Simd, const N: usize>(
    simd: S,
    token: &Token,
    columns: &mut [f32],
    factors: [&[f32]; 2],
    outputs: &mut [f32],
) {
    let sums = match (token.channel_decay, token.direction) {
        ([], _) => update::<S, N, false, false>(simd, token, columns, factors),
        (_, []) => update::<S, N, true, false>(simd, token, columns, factors),
        _ => update::<S, N, true, true>(simd, token, columns, factors),
    };
    outputs[..N].copy_from_slice(&reduce(simd, sums, token.output_factor)[..N]);
}

/// Returns the lanes of each new column's product with the query.
#[inline(always)]
fn update<S: Simd, const N: usize, const HAS_CHANNEL_DECAY: bool, const HAS_DIRECTION: bool>(
    simd: S,
    token: &Token,
    columns: &mut [f32],
    [values, probed]: [&[f32]; 2],
) -> [S::Vector; N] {
    let (width, values, probed) = (token.key.len(), &values[..N], &probed[..N]);
    let (mut of_key, mut of_direction, mut sums) = ([simd.zero(); N], [simd.zero(); N], [simd.zero(); N]);
    for at in 0..N {
        let along_key = if HAS_DIRECTION { 0.0 } else { probed[at] };
        of_key[at] = simd.splat_f32(token.value_factor * values[at] + along_key);
        of_direction[at] = simd.splat_f32(probed[at]);
    }
    let mut rest = columns;
    let columns: [&mut [f32]; N] = std::array::from_fn(
        #[inline(always)]
        |_| &mut rest.split_off_mut(..width).expect("the tile has N columns")[..width],
    );
    let (keys, queries) = (token.key, &token.query[..width]);
    let decays = if HAS_CHANNEL_DECAY { &token.channel_decay[..width] } else { keys };
    let directions = if HAS_DIRECTION { &token.direction[..width] } else { keys };
    let head_decay = simd.splat_f32(token.head_decay);
    for_each_vector!(S, width, |lanes| {
        let (key, query) = (simd.load(&keys[lanes.clone()]), simd.load(&queries[lanes.clone()]));
        let decay = if HAS_CHANNEL_DECAY { simd.load(&decays[lanes.clone()]) } else { head_decay };
        let direction = simd.load(&directions[lanes.clone()]);
        for at in 0..N {
            let state = &mut columns[at][lanes.clone()];
            let mut new = simd.mul_add_f32(key, of_key[at], simd.mul_f32(simd.load(state), decay));
            if HAS_DIRECTION {
                new = simd.mul_add_f32(direction, of_direction[at], new);
            }
            simd.store(new, state);
            sums[at] = simd.mul_add_f32(new, query, sums[at]);
        }
    });
    sums
}

/// `state` is the whole head's, with a row of value channels for each key channel. The rules with this layout have a
/// decay for each channel, and no probe.
#[inline(always)]
pub(super) fn values_innermost<S: Simd>(simd: S, token: &Token, state: &mut [f32], outputs: &mut [f32]) {
    let width = token.value.len();
    let grouped = width - width % (GROUP * S::LANES);
    for first in (0..grouped).step_by(GROUP * S::LANES) {
        update_rows::<S, GROUP>(simd, token, state, outputs, first, S::LANES);
    }
    for lanes in pieces(grouped..width, S::LANES) {
        update_rows::<S, 1>(simd, token, state, outputs, lanes.start, lanes.len());
    }
}

/// Updates `N` vectors of so many `lanes` in each row, from the value channel `first` on.
#[inline(always)]
fn update_rows<S: Simd, const N: usize>(
    simd: S,
    token: &Token,
    state: &mut [f32],
    outputs: &mut [f32],
    first: usize,
    lanes: usize,
) {
    let (mut values, mut sums) = ([simd.zero(); N], [simd.zero(); N]);
    for at in 0..N {
        values[at] = simd.load(&token.value[first + at * lanes..][..lanes]);
        if let Some(bonus) = token.bonus {
            sums[at] = simd.mul_f32(values[at], simd.splat_f32(bonus));
        }
    }
    let channels = token.key.iter().zip(token.query).zip(token.channel_decay);
    for (row, ((&key, &query), &decay)) in state.chunks_exact_mut(token.value.len()).zip(channels) {
        let (key, query, decay) = (simd.splat_f32(key), simd.splat_f32(query), simd.splat_f32(decay));
        let row = &mut row[first..][..N * lanes];
        for at in 0..N {
            let state = &mut row[at * lanes..][..lanes];
            let old = simd.load(state);
            let new = simd.mul_add_f32(key, values[at], simd.mul_f32(old, decay));
            simd.store(new, state);
            sums[at] = simd.mul_add_f32(if token.bonus.is_some() { old } else { new }, query, sums[at]);
        }
    }
    for (at, sum) in sums.into_iter().enumerate() {
        let output = simd.mul_f32(sum, simd.splat_f32(token.output_factor));
        simd.store(output, &mut outputs[first + at * lanes..][..lanes]);
    }
}
