//! Applies one token to a tile whose key channels are innermost, so that each value channel is a contiguous column.

use super::tile::Tile;
use super::token::Token;
use super::*;

/// The most value channels in a tile whose keys are innermost.
pub(super) const MAX_COLUMNS: usize = 64;

/// Columns that share each load of a key, and whose sums are reduced together.
pub(super) const GROUP: usize = 4;

/// How many decays a token has: one, one for each key channel, or one for each value of the state.
const PER_HEAD: u8 = 0;
const PER_CHANNEL: u8 = 1;
const PER_VALUE: u8 = 2;

/// Runs `$body` for each vector in `0..$width`, which starts at `$at` and has so many `$lanes`. The last, partial one has
/// its own copy of the body, which leaves the loop without tests.
macro_rules! for_each_vector {
    ($simd:ty, $width:expr, |$at:ident, $lanes:ident| $body:block) => {
        for vector in 0..$width / <$simd>::LANES {
            let ($at, $lanes) = (vector * <$simd>::LANES, <$simd>::LANES);
            $body
        }
        if !$width.is_multiple_of(<$simd>::LANES) {
            let ($at, $lanes) = ($width - $width % <$simd>::LANES, $width % <$simd>::LANES);
            $body
        }
    };
}

/// `tile` has a column for each of `outputs`, which start at the value channel `first`. With `is_cold`, the next tile is
/// prefetched.
#[inline(always)]
pub(super) fn apply<S: Simd>(
    simd: S,
    token: &Token,
    (tile, is_cold): (Tile, bool),
    first: usize,
    outputs: &mut [f32],
) {
    let (width, count) = (token.key.len(), outputs.len());
    let (mut of_key, mut probed) = ([0.0; MAX_COLUMNS], [0.0; MAX_COLUMNS]);
    // All of a tile's sums come first, so that no update waits for a reduction.
    if !token.probe.is_empty() {
        let (groups, rest) = probed[..count].as_chunks_mut::<GROUP>();
        probe(simd, token, &tile, 0, groups);
        probe(simd, token, &tile, count - rest.len(), rest.as_chunks_mut::<1>().0);
    }
    for ((of_key, probed), value) in of_key.iter_mut().zip(&probed).zip(&token.value[first..][..count]) {
        *of_key = token.value_factor * value + if token.direction.is_empty() { *probed } else { 0.0 };
    }
    let pass = Pass { token, is_cold, first, of_key: &of_key[..count], of_direction: &probed[..count] };
    match (token.decays.len(), token.direction.len()) {
        (0, _) => pass.update_all::<S, PER_HEAD, false>(simd, tile, outputs),
        (decays, _) if decays > width => pass.update_all::<S, PER_VALUE, false>(simd, tile, outputs),
        (_, 0) => pass.update_all::<S, PER_CHANNEL, false>(simd, tile, outputs),
        _ => pass.update_all::<S, PER_CHANNEL, true>(simd, tile, outputs),
    }
}

/// The sum of each vector's lanes, times `factor`.
#[inline(always)]
fn reduce<S: Simd, const N: usize>(simd: S, vectors: [S::Vector; N], factor: f32) -> [f32; N] {
    let [a, b, c, d] = simd.transpose(array(|at| vectors[at % N]));
    let sums = [simd.add_f32(simd.add_f32(a, b), simd.add_f32(c, d))];
    let segments: &[[f32; GROUP]] = cast_slice(&sums);
    array(|at| segments[1..].iter().fold(segments[0][at], |sum, segment| sum + segment[at]) * factor)
}

/// Fills `groups` with the probe's results for the columns from `start` on.
#[inline(always)]
fn probe<S: Simd, const N: usize>(
    simd: S,
    token: &Token,
    tile: &Tile,
    start: usize,
    groups: &mut [[f32; N]],
) {
    let (probes, width, factor) = (token.probe, token.probe.len(), token.probe_factor);
    assert!((start + groups.len() * N) * width <= tile.length());
    for (group, results) in groups.iter_mut().enumerate() {
        let mut sums = [simd.zero(); N];
        for_each_vector!(S, width, |at, lanes| {
            // SAFETY: the vector lies within the width, and the assertion keeps the columns in the tile.
            unsafe {
                let probe = simd.load(probes.get_unchecked(at..at + lanes));
                for (index, sum) in sums.iter_mut().enumerate() {
                    let state = simd.load(tile.old((start + group * N + index) * width + at, lanes));
                    *sum = simd.mul_add_f32(state, probe, *sum);
                }
            }
        });
        *results = reduce(simd, sums, factor);
    }
}

/// The update of one call of [`apply`].
struct Pass<'a> {
    token: &'a Token<'a>,
    is_cold: bool,
    first: usize,
    /// How many times each column gets the key, and the direction.
    of_key: &'a [f32],
    of_direction: &'a [f32],
}

impl Pass<'_> {
    /// Each form is a function of its own, which keeps its loop's addresses in registers.
    #[inline(never)]
    fn update_all<S: Simd, const DECAY: u8, const HAS_DIRECTION: bool>(
        &self,
        simd: S,
        tile: Tile,
        outputs: &mut [f32],
    ) {
        vectorized!(simd, {
            let (mut tile, count) = (tile, outputs.len());
            let (groups, rest) = outputs.as_chunks_mut::<GROUP>();
            self.update::<S, GROUP, DECAY, HAS_DIRECTION>(simd, &mut tile, 0, groups);
            self.update::<S, 1, DECAY, HAS_DIRECTION>(
                simd,
                &mut tile,
                count - rest.len(),
                rest.as_chunks_mut().0,
            );
        });
    }

    /// Updates the columns from `start` on, and fills `groups` with their outputs.
    #[inline(always)]
    fn update<S: Simd, const N: usize, const DECAY: u8, const HAS_DIRECTION: bool>(
        &self,
        simd: S,
        tile: &mut Tile,
        start: usize,
        groups: &mut [[f32; N]],
    ) {
        let (token, width, is_cold) = (*self.token, self.token.key.len(), self.is_cold);
        assert!((start + groups.len() * N) * width <= tile.length());
        let (keys, queries) = (token.key, &token.query[..width]);
        let directions = if HAS_DIRECTION { &token.direction[..width] } else { keys };
        let decays = match DECAY {
            PER_HEAD => &[],
            PER_CHANNEL => &token.decays[..width],
            _ => &token.decays[self.first * width..][..tile.length()],
        };
        let factors =
            self.of_key[start..].as_chunks::<N>().0.iter().zip(self.of_direction[start..].as_chunks::<N>().0);
        for (group, (outputs, factors)) in groups.iter_mut().zip(factors).enumerate() {
            let offset = (start + group * N) * width;
            if is_cold {
                tile.prefetch_next(offset..offset + N * width);
            }
            let (mut of_key, mut of_direction, mut sums) =
                ([simd.zero(); N], [simd.zero(); N], [simd.zero(); N]);
            for index in 0..N {
                (of_key[index], of_direction[index]) =
                    (simd.splat_f32(factors.0[index]), simd.splat_f32(factors.1[index]));
            }
            let mut decay = simd.splat_f32(token.head_decay);
            for_each_vector!(S, width, |at, lanes| {
                // SAFETY: the vector lies within the width, to which the token's slices were cut. The assertion keeps the
                // columns in the tile, which is as long as the decays of its values.
                unsafe {
                    let key = simd.load(keys.get_unchecked(at..at + lanes));
                    let query = simd.load(queries.get_unchecked(at..at + lanes));
                    let direction = simd.load(directions.get_unchecked(at..at + lanes));
                    if DECAY == PER_CHANNEL {
                        decay = simd.load(decays.get_unchecked(at..at + lanes));
                    }
                    // Every load comes before the stores, which as far as the processor knows might be to the same place.
                    let mut news = [simd.zero(); N];
                    for (index, new) in news.iter_mut().enumerate() {
                        let at = offset + index * width + at;
                        if DECAY == PER_VALUE {
                            decay = simd.load(decays.get_unchecked(at..at + lanes));
                        }
                        *new = simd.mul_add_f32(
                            key,
                            of_key[index],
                            simd.mul_f32(simd.load(tile.old(at, lanes)), decay),
                        );
                        if HAS_DIRECTION {
                            *new = simd.mul_add_f32(direction, of_direction[index], *new);
                        }
                    }
                    for (index, new) in news.into_iter().enumerate() {
                        simd.store(new, tile.new_mut(offset + index * width + at, lanes));
                        sums[index] = simd.mul_add_f32(new, query, sums[index]);
                    }
                }
            });
            *outputs = reduce(simd, sums, token.output_factor);
        }
    }
}
