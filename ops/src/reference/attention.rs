//! Attention, one query at a time.

use super::Tensor;
use crate::attention::{Attention, Inputs, Sizes};
use crate::{DType, Signature};

pub(super) fn row(op: Attention, signature: &Signature, inputs: &[Tensor<'_>], row: usize) -> Vec<f32> {
    let sizes = op.sizes(&op.inputs(signature.inputs()).expect("the signature is valid"));
    let Sizes { queries, heads, sequences, rows, cache_heads, caches, positions, .. } = sizes;
    let inputs = op.inputs(inputs).expect("the signature is valid");
    let Inputs { keys, values, mask, sinks, page_table, key_counts, .. } = inputs;
    let (head, query, sequence) = (row % heads, row / heads % queries, row / heads / queries);

    let x = inputs.queries.row((sequence * heads + head) * queries + query);
    let first_row = (sequence / (sequences / caches) * cache_heads + head / sizes.group()) * rows;
    let count =
        key_counts.map_or(positions, |counts| (counts.at::<i32>(sequence).max(0) as usize).min(positions));
    let position = (count + query) as isize - queries as isize;
    let has_f32_mask = mask.is_some_and(|mask| mask.desc.dtype() == DType::F32);
    let mask = mask.map(|mask| {
        let [_, mask_rows, planes, volumes] = mask.desc.shape();
        mask.row((sequence % volumes * planes + head % planes) * mask_rows + query)
    });
    let cache_row = |key: usize| match page_table.zip(op.page_size) {
        None => Some(key),
        Some((table, size)) => {
            let page = table.at::<i32>(sequence * table.desc.width() + key / size);
            usize::try_from(page).ok().map(|page| page * size.get() + key % size).filter(|&row| row < rows)
        }
    };

    let mut scores = Vec::new();
    for key in op.reach(position, count) {
        let bias = match &mask {
            Some(mask) => f64::from(mask[key]),
            None if op.max_bias > 0.0 => -(position.abs_diff(key as isize) as f64),
            None => 0.0,
        };
        let Some(at) = cache_row(key).filter(|_| bias != f64::NEG_INFINITY) else { continue };
        let product: f64 =
            keys.row(first_row + at).iter().zip(&x).map(|(&k, &x)| f64::from(k) * f64::from(x)).sum();
        let (scaled, cap) = (product * f64::from(op.scale), f64::from(op.softcap));
        let capped = if cap == 0.0 { scaled } else { cap * (scaled / cap).tanh() };
        let score = capped + bias * f64::from(op.slope(head, heads));
        // Beside an entry such as -1e9, F32 keeps nothing of a product. That is what a graph's own softmax sees.
        scores.push((first_row + at, if has_f32_mask { f64::from(score as f32) } else { score }));
    }

    let sink = sinks.map_or(f64::NEG_INFINITY, |sinks| sinks.at::<f32>(head).into());
    let largest = scores.iter().fold(sink, |largest, &(_, score)| largest.max(score));
    let total = scores.iter().map(|(_, score)| (score - largest).exp()).sum::<f64>() + (sink - largest).exp();
    let mut sums = vec![0.0; sizes.value_width];
    for (at, score) in scores {
        let weight = (score - largest).exp() / total;
        sums.iter_mut().zip(values.row(at)).for_each(|(sum, value)| *sum += weight * f64::from(value));
    }
    sums.into_iter().map(|sum| sum as f32).collect()
}
