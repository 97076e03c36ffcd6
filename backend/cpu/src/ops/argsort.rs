//! Argsort and top-k. One thread takes a whole row.
//!
//! A key holds a value's [`sort_key`] above its column, which breaks ties.

use std::mem;

use gyre_ops::sort_key;

use super::kernel::row_range;
use super::*;

/// Values that selection compares together, a bit for each.
const GROUP: usize = u32::BITS as usize;
/// From this many keys on, a radix sort repays its histograms.
const MIN_RADIX_KEYS: usize = 2048;
const DIGIT_BITS: usize = 11;

/// How many candidates selection gathers before it drops the worst, if the row is long enough for that to pay.
fn candidates(width: usize, count: usize) -> Option<usize> {
    Some(2 * count + 2 * GROUP).filter(|&candidates| candidates <= width)
}

pub(super) fn plan(descending: bool, signature: &Signature) -> Kernel {
    let cost = memory_cost(signature.inputs()[0].values())
        .saturating_add(memory_cost(signature.output().values()).saturating_mul(32));
    Kernel::new(cost, move |call| run(descending, call))
}

fn run(descending: bool, Call { level, signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
    let (desc, input, count) = (&signature.inputs()[0], operands.inputs[0], signature.output().width());
    let candidates = candidates(desc.width(), count);
    let length = candidates.unwrap_or(desc.width());
    let output = (cast_slice_mut::<_, u32>(operands.output), count);
    threads.for_each_row(cost, 2 * length * size_of::<u64>(), output, |row, columns, scratch| {
        let values: &[f32] = cast_slice(&input[row_range(desc, row)]);
        let (mut keys, spare) = cast_slice_mut::<_, u64>(scratch)[..2 * length].split_at_mut(length);
        if candidates.is_some() {
            vectorized!(level, select(values, descending, count, keys));
            keys = &mut keys[..count];
        } else {
            vectorized!(level, make_keys(values, descending, keys));
        }
        // The radix sort leaves equal values as it finds them, and selection has shuffled those.
        if candidates.is_none() && length >= MIN_RADIX_KEYS {
            keys = radix_sort(keys, spare);
        } else {
            keys.sort_unstable();
        }
        columns.iter_mut().zip(keys).for_each(|(column, key)| *column = *key as u32);
    })
}

#[inline(always)]
fn make_keys(values: &[f32], descending: bool, keys: &mut [u64]) {
    for (column, (key, &value)) in keys.iter_mut().zip(values).enumerate() {
        *key = u64::from(sort_key(value, descending)) << 32 | column as u64;
    }
}

/// Leaves the `count` lowest keys at the start of `keys`, in any order.
#[inline(always)]
fn select(values: &[f32], descending: bool, count: usize, keys: &mut [u64]) {
    let (first, rest) = values.split_at(keys.len());
    make_keys(first, descending, keys);
    // A later value must be strictly better than this to displace one, because its column is higher.
    let (mut bound, mut length) = (0, keys.len());
    for (start, group) in (first.len() as u64..).step_by(GROUP).zip(rest.chunks(GROUP)) {
        if length + GROUP > keys.len() {
            (bound, length) = ((*keys[..length].select_nth_unstable(count - 1).1 >> 32) as u32, count);
        }
        let mut better = 0_u32;
        for (at, &value) in group.iter().enumerate() {
            better |= u32::from(sort_key(value, descending) < bound) << at;
        }
        while better != 0 {
            let at = better.trailing_zeros();
            keys[length] =
                u64::from(sort_key(group[at as usize], descending)) << 32 | (start + u64::from(at));
            (length, better) = (length + 1, better & (better - 1));
        }
    }
    keys[..length].select_nth_unstable(count - 1);
}

/// A stable sort by the high words. The result is one of the two slices.
fn radix_sort<'a>(mut keys: &'a mut [u64], mut spare: &'a mut [u64]) -> &'a mut [u64] {
    let digit = |key: u64, place: usize| (key >> (32 + place * DIGIT_BITS)) as usize % (1 << DIGIT_BITS);
    let mut histograms = [[0_u32; 1 << DIGIT_BITS]; 32_usize.div_ceil(DIGIT_BITS)];
    for &key in &*keys {
        histograms.iter_mut().enumerate().for_each(|(place, counts)| counts[digit(key, place)] += 1);
    }
    for (place, positions) in histograms.iter_mut().enumerate() {
        positions.iter_mut().fold(0, |before, position| before + mem::replace(position, before));
        for &key in &*keys {
            let position = &mut positions[digit(key, place)];
            spare[*position as usize] = key;
            *position += 1;
        }
        mem::swap(&mut keys, &mut spare);
    }
    keys
}
