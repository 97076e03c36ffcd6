//! The mask of sparse attention.

use gyre_ops::TopKMask;
use gyre_ops::elementwise::Axis;

use crate::ops::args::TopKMaskParams;
use crate::ops::single::launch_threads;
use crate::ops::*;

/// Each part of a row goes through all its picks, so rows are split only to fill the card, and no finer than this.
const MIN_PART_KEYS: usize = 8192;

pub(crate) const KERNEL: Kernel = Kernel::new("top_k_mask", Vec::new());

pub(crate) fn plan(props: &DeviceProps, signature: &Signature, op: TopKMask) -> PlanResult {
    let (([mask, picks], [scores, blocks, extra]), output) =
        (op.inputs(signature.inputs()), signature.output());
    let (width, rows, candidates) = (output.width(), output.rows(), op.candidates(signature.inputs()));
    let (block_size, extra_count) = (blocks.map_or(1, |it| it.width()), extra.map_or(0, |it| it.width()));
    check_width("the number of keys or candidates", width.max(candidates))?;
    check_width(
        "the number of picked keys",
        picks.width().max(1).saturating_mul(block_size).max(extra_count),
    )?;
    formats::check_rows(output)?;

    let sms = props.sm_count as usize;
    let part_keys = width.div_ceil(sms.div_ceil(rows)).next_multiple_of(MIN_PART_KEYS);
    let (parts, threads) = (width.div_ceil(part_keys), if rows > 2 * sms { 256 } else { 1024 });
    let repeated = [1, 2, 3].map(|axis| {
        let size = mask.shape()[axis];
        [Axis { size, stride: mask.strides()[axis] }, Axis { size: output.shape()[axis] / size, stride: 0 }]
    });
    let rows_of = |desc: Option<TensorDesc>| desc.as_ref().map_or(Indexer::zeroed(), Indexer::rows);
    let params = TopKMaskParams {
        mask_rows: Indexer::new(repeated.as_flattened()),
        pick_rows: Indexer::rows(&picks),
        score_rows: rows_of(scores),
        extra_rows: rows_of(extra),
        block_stride: blocks.map_or(0, |blocks| blocks.strides()[1] as u64),
        width: count(width),
        parts: count(parts),
        part_keys: count(part_keys),
        pick_count: count(picks.width()),
        candidates: count(candidates),
        block_size: count(block_size),
        extra_count: count(extra_count),
        is_f32: (output.dtype() == DType::F32).into(),
        ..Zeroable::zeroed()
    };
    launch_threads(KERNEL, rows * parts * threads as usize, threads, move |at, first| {
        let ([mask, picks], optional) = op.inputs(at.inputs);
        let [scores, blocks, extra] = optional.map(|address| address.unwrap_or(0));
        TopKMaskParams { mask, picks, scores, blocks, extra, results: at.outputs[0], first, ..params }
    })
}
