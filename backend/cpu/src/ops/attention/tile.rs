//! One task's loop over the keys, a tile at a time, with an online softmax.

use std::ops::{BitOr, BitXor};

use bytemuck::cast;
use gyre_ops::attention::Sizes;

use super::kv_cache::{KvHead, f16_to_f32};
use super::*;
use crate::simd::math::{exp, exp_with};

/// Keys in a tile. At a head size of 128, its keys or its values fill most of L1.
pub(super) const KEYS: usize = 64;
const MASKED: f32 = f32::NEG_INFINITY;

/// The softmax weight of a score that is `difference` from the maximum. Tiny ones are zero, as multiplying subnormals
/// is slow.
#[inline(always)]
pub(super) fn weight(difference: f32, is_fused: bool) -> f32 {
    let weight = exp_with(difference, |a, b, c| if is_fused { a.mul_add(b, c) } else { a * b + c });
    if difference < -64.0 { 0.0 } else { weight }
}

/// An entry of the mask, as an integer.
trait Bits: Copy + Default + Eq + BitOr<Output = Self> + BitXor<Output = Self> {}
impl Bits for u16 {}
impl Bits for u32 {}

/// The range of a mask row outside which every key is masked, and whether the mask is all zeros within it.
#[inline(always)]
fn visible<T: Bits>(masked: T, mask: &[T]) -> (Range<usize>, bool) {
    #[inline(always)]
    fn all_are<T: Bits>(bits: T, mask: &[T]) -> bool {
        let mut differences = T::default();
        for &found in mask {
            differences = differences | found ^ bits;
        }
        differences == T::default()
    }
    let (mut start, mut end) = (0, mask.len());
    for step in [KEYS, 8, 1] {
        while end - start >= step && all_are(masked, &mask[end - step..end]) {
            end -= step;
        }
        while end - start >= step && all_are(masked, &mask[start..start + step]) {
            start += step;
        }
    }
    (start..end, all_are(T::default(), &mask[start..end]))
}

/// One head of one query.
#[derive(Clone, Copy, Default)]
struct Row<'a> {
    position: isize,
    /// The first position that it may attend to, and the one after the last.
    key_range: (usize, usize),
    /// Empty if it adds nothing within `key_range`.
    mask: &'a [u8],
    slope: f32,
    /// Which row's biases it has for the present keys.
    biases: usize,
    /// The running maximum. Never minus infinity, so that differences from it are not NaN.
    max: f32,
    /// The sum of the weights, by lane.
    denominators: [f32; MAX_LANES],
}

pub(super) struct Tile<'a, S> {
    simd: S,
    job: &'a Job<'a>,
    task: Task,
    rows: [Row<'a>; ROWS],
    /// The cache row of each key, if some query sees it.
    cache_rows: [Option<usize>; KEYS],
    /// For each row: its scaled query, its bias and its scores or weights for these keys, and its result.
    queries: &'a mut [f32],
    biases: &'a mut [f32],
    scores: &'a mut [f32],
    acc: &'a mut [f32],
    /// A few keys, on their way into `decoded`.
    keys: &'a mut [f32],
    /// The keys as columns, and later the values as rows.
    decoded: &'a mut [f32],
}

/// Rows in scratch are whole vectors.
fn padded(width: usize) -> usize {
    width.next_multiple_of(MAX_LANES)
}

fn part_lengths(sizes: &Sizes) -> [usize; 6] {
    let (key, value) = (padded(sizes.key_width), padded(sizes.value_width));
    [ROWS * key, ROWS * KEYS, ROWS * KEYS, ROWS * value, MAX_LANES * key, KEYS * key.max(value)]
}

fn row_at<'a>(desc: &TensorDesc, data: &'a [u8], [row, plane, volume]: [usize; 3]) -> &'a [u8] {
    let [_, rows, planes, volumes] = desc.strides();
    &data[row * rows + plane * planes + volume * volumes..][..desc.row_bytes()]
}

impl<'a, S: Simd> Tile<'a, S> {
    pub fn scratch_bytes(sizes: &Sizes) -> usize {
        part_lengths(sizes).iter().sum::<usize>() * size_of::<f32>()
    }

    pub fn new(simd: S, job: &'a Job<'a>, task: Task, scratch: &'a mut [u8]) -> Self {
        let Job { op, sizes, descs, data, .. } = job;
        let mut scratch: &mut [f32] = cast_slice_mut(scratch);
        let [queries, biases, scores, acc, keys, decoded] = part_lengths(sizes)
            .map(|length| scratch.split_off_mut(..length).expect("the scratch holds all parts"));
        let acc = &mut acc[..task.rows * padded(sizes.value_width)];
        acc.fill(0.0);
        let count = data.key_counts.map_or(sizes.positions, |counts| {
            (cast_slice::<_, i32>(counts)[task.sequence].max(0) as usize).min(sizes.positions)
        });

        let mut rows = [Row::default(); ROWS];
        for (index, row) in rows[..task.rows].iter_mut().enumerate() {
            let (query, head) = task.query_and_head(sizes, index);
            let x: &[f32] = cast_slice(row_at(&descs.queries, data.queries, [query, head, task.sequence]));
            let scaled = &mut queries[index * padded(sizes.key_width)..];
            scaled.iter_mut().zip(x).for_each(|(scaled, x)| *scaled = x * op.scale);

            row.position = (count + query) as isize - sizes.queries as isize;
            let key_range = op.reach(row.position, count);
            row.key_range = (key_range.start, key_range.end);
            if let Some((desc, mask)) = descs.mask.zip(data.mask).filter(|_| count > 0) {
                let [_, _, planes, volumes] = desc.shape();
                row.mask = row_at(&desc, mask, [query, head % planes, task.sequence % volumes]);
            }
            row.slope = if op.mask || op.max_bias > 0.0 { op.slope(head, sizes.heads) } else { 0.0 };
            let sink = data.sinks.filter(|_| task.split == 0).map_or(MASKED, |sinks| cast_slice(sinks)[head]);
            row.max = sink.max(f32::MIN);
            row.denominators[0] = weight(sink - row.max, false);
        }
        let (biases, scores) = (&mut biases[..task.rows * KEYS], &mut scores[..task.rows * KEYS]);
        Self { simd, job, task, rows, cache_rows: [None; KEYS], queries, biases, scores, acc, keys, decoded }
    }

    /// The weighted sum of a row's values, with its maximum score and its softmax denominator.
    pub fn result(&self, row: usize) -> (&[f32], [f32; 2]) {
        let (width, Row { max, denominators, .. }) = (self.job.sizes.value_width, self.rows[row]);
        (&self.acc[row * padded(width)..][..width], [max, denominators.iter().sum()])
    }

    pub fn attend(&mut self) {
        let (simd, Job { sizes, descs, data, .. }) = (self.simd, self.job);
        let key_cache = KvHead::new(&descs.keys, data.keys, self.task.cache(sizes));
        let value_cache = KvHead::new(&descs.values, data.values, self.task.cache(sizes));
        vectorized!(simd, self.trim_key_ranges());
        for first in self.tiles().map(|tile| tile * KEYS) {
            let used = vectorized!(simd, self.compute_biases(first));
            if used == 0 {
                continue;
            }
            self.decode_keys(&key_cache);
            self.scores.fill(0.0);
            let columns = &self.decoded[..sizes.key_width * KEYS];
            matmul::add(simd, self.queries, padded(sizes.key_width), columns, self.scores, KEYS);
            vectorized!(simd, self.online_softmax());
            let width = padded(sizes.value_width);
            let values = &mut self.decoded[..used * width];
            value_cache.decode(simd, &self.cache_rows, values, width);
            matmul::add(simd, self.scores, KEYS, values, self.acc, width);
        }
    }

    #[inline(always)]
    fn has_f32_mask(&self) -> bool {
        self.job.descs.mask.is_some_and(|mask| mask.dtype() == DType::F32)
    }

    /// Most masks only say where a row's keys start and end. Finding that once saves reading the mask for every tile.
    #[inline(always)]
    fn trim_key_ranges(&mut self) {
        let (mut last_mask, mut seen, has_f32_mask) = (None, (0..0, false), self.has_f32_mask());
        for row in self.rows[..self.task.rows].iter_mut().filter(|row| !row.mask.is_empty()) {
            if last_mask.replace(row.mask.as_ptr()) != Some(row.mask.as_ptr()) {
                seen = match has_f32_mask {
                    true => visible(MASKED.to_bits(), cast_slice(row.mask)),
                    false => visible(f16::NEG_INFINITY.to_bits(), cast_slice(row.mask)),
                };
            }
            row.key_range = (row.key_range.0.max(seen.0.start), row.key_range.1.min(seen.0.end));
            if seen.1 {
                (row.mask, row.slope) = (&[], 0.0);
            }
        }
    }

    /// This split's share of the tiles that some row attends to.
    fn tiles(&self) -> Range<usize> {
        let key_ranges =
            self.rows[..self.task.rows].iter().map(|row| row.key_range).filter(|(start, end)| start < end);
        let (first, end) = key_ranges.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
        let (first, end) = (first / KEYS, end.div_ceil(KEYS));
        let boundary = |split| first + end.saturating_sub(first) * split / self.job.splits;
        boundary(self.task.split)..boundary(self.task.split + 1)
    }

    /// Fills `biases` and `cache_rows` for the keys from position `first`. Returns how many there are up to the last
    /// that some row sees.
    #[inline(always)]
    fn compute_biases(&mut self, first: usize) -> usize {
        let mut present = [0_u32; KEYS];
        for (key, cache_row) in self.cache_rows.iter_mut().enumerate() {
            *cache_row = self.job.cache_row(self.task.sequence, first + key);
            present[key] = cache_row.is_some().into();
        }
        let mut seen = [0_u32; KEYS];
        let (mut last_kind, mut last_biases, has_f32_mask) = (None, 0, self.has_f32_mask());
        for (index, (row, biases)) in
            self.rows.iter_mut().zip(self.biases.as_chunks_mut::<KEYS>().0).enumerate()
        {
            let [start, end] =
                array(|edge| [row.key_range.0, row.key_range.1][edge].saturating_sub(first).min(KEYS) as u32);
            // Neighbours mostly have the same biases: heads of one query, and queries that see all these keys.
            let distance = (row.mask.is_empty() && row.slope != 0.0).then_some(row.position);
            let kind = Some((row.mask.first().map(std::ptr::from_ref), row.slope, distance, start, end));
            if kind == last_kind {
                row.biases = last_biases;
                continue;
            }
            (row.biases, last_kind, last_biases) = (index, kind, index);
            if !row.mask.is_empty() && has_f32_mask {
                biases
                    .iter_mut()
                    .zip(&cast_slice(row.mask)[first..])
                    .for_each(|(bias, &entry)| *bias = entry);
            } else if !row.mask.is_empty() {
                let mask = &row.mask[2 * first..row.mask.len().min(2 * (first + KEYS))];
                f16_to_f32(self.simd, cast_slice(mask), biases);
            } else {
                let ahead = (row.position - first as isize) as i32;
                *biases = array(|key| -((ahead - key as i32).abs() as f32));
            }
            for key in 0..KEYS {
                let is_in_range = (key as u32 >= start) & ((key as u32) < end) & (present[key] != 0);
                biases[key] = if is_in_range { biases[key] * row.slope } else { MASKED };
                seen[key] |= u32::from(biases[key] != MASKED);
            }
        }
        for (cache_row, seen) in self.cache_rows.iter_mut().zip(seen) {
            *cache_row = cache_row.filter(|_| seen != 0);
        }
        self.cache_rows.iter().rposition(Option::is_some).map_or(0, |last| last + 1)
    }

    fn decode_keys(&mut self, cache: &KvHead) {
        let (simd, width) = (self.simd, padded(self.job.sizes.key_width));
        let keys = &mut self.keys[..S::LANES * width];
        let columns: &mut [S::Vector] = cast_slice_mut(&mut self.decoded[..width * KEYS]);
        for vector in 0..KEYS / S::LANES {
            cache.decode(simd, &self.cache_rows[vector * S::LANES..], keys, width);
            vectorized!(simd, transpose(simd, keys, width, columns, vector));
        }
    }

    /// Turns the scores into weights, and rescales the accumulators to the new maximum.
    #[inline(always)]
    fn online_softmax(&mut self) {
        let softcap = self.job.op.softcap;
        if softcap != 0.0 {
            let factor = 2.0 / softcap;
            for score in self.scores.iter_mut() {
                *score = softcap * (1.0 - 2.0 / (exp(*score * factor) + 1.0));
            }
        }
        let acc = self.acc.chunks_exact_mut(padded(self.job.sizes.value_width));
        for ((row, acc), scores) in self.rows.iter_mut().zip(acc).zip(self.scores.as_chunks_mut::<KEYS>().0) {
            let biases = &self.biases.as_chunks::<KEYS>().0[row.biases];
            let mut max = ordered(cast(row.max));
            for (score, &bias) in scores.iter_mut().zip(biases) {
                *score = if bias == MASKED { MASKED } else { *score + bias };
                max = max.max(ordered(cast(*score)));
            }
            let max: f32 = cast(ordered(max));
            if max != row.max {
                let rescale = weight(row.max - max, S::HAS_FMA);
                acc.iter_mut().for_each(|sum| *sum *= rescale);
                row.denominators.iter_mut().for_each(|denominator| *denominator *= rescale);
                row.max = max;
            }
            for score in scores.iter_mut() {
                *score = weight(*score - max, S::HAS_FMA);
            }
            for weights in scores.as_chunks::<MAX_LANES>().0 {
                row.denominators = array(|lane| row.denominators[lane] + weights[lane]);
            }
        }
    }
}

/// Maps a float's bits to an integer that orders as the float does, and back. An integer maximum vectorizes.
#[inline(always)]
fn ordered(bits: i32) -> i32 {
    bits ^ ((bits >> 31) & i32::MAX)
}

/// Writes one vector's worth of `keys`, each `width` values, as vector `vector` of each row of `columns`.
#[inline(always)]
fn transpose<S: Simd>(simd: S, keys: &[f32], width: usize, columns: &mut [S::Vector], vector: usize) {
    let (segments, row_segments) = (cast_slice::<_, [u8; 16]>(keys), width / 4);
    let keys: [&[[u8; 16]]; MAX_LANES] =
        array(|key| &segments[key % S::LANES * row_segments..][..row_segments]);
    let vectors = KEYS / S::LANES;
    for (index, columns) in (0..row_segments).zip(columns.chunks_exact_mut(4 * vectors)) {
        let mut rows = [simd.zero(); 4];
        for (key, row) in rows.iter_mut().enumerate() {
            *row = simd.gather_segments(|segment| keys[4 * segment + key][index]);
        }
        for (value, column) in simd.transpose(rows).into_iter().enumerate() {
            columns[value * vectors + vector] = column;
        }
    }
}
