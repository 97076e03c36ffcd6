//! The ops of hyper-connections.

use gyre_ops::hyper_connection::{COMB_SCALE, FIRST_COMB_LOGIT};

use super::args::{HcCombParams, HcPostParams, HcPreParams, StreamGrid, StreamTensor};
use super::single::launch_threads;
use super::*;

const THREADS: u32 = 128;

const PRE: Kernel = Kernel::new("hc_pre", Vec::new());
const COMB: Kernel = Kernel::new("hc_comb", Vec::new());
const POST: Kernel = Kernel::new("hc_post", Vec::new());

pub(super) fn catalog() -> Vec<Kernel> {
    vec![PRE, COMB, POST]
}

impl StreamGrid {
    /// `rows` are the operands that are as wide as the `streams`.
    fn new(streams: &TensorDesc, rows: &[&TensorDesc]) -> Result<Self, Refusal> {
        let [width, stream_count, tokens, _] = streams.shape();
        check_width("the width or the number of streams", width.max(stream_count))?;
        let has_vectors =
            width.is_multiple_of(4) && rows.iter().chain([&streams]).all(|it| has_aligned_rows(it, 16));
        let thread_columns = if has_vectors { 4 } else { 1 };
        Ok(Self {
            by_row_threads: Divisor::new(width / thread_columns),
            count: (width / thread_columns * tokens) as u64,
            row_threads: count(width / thread_columns),
            thread_columns: count(thread_columns),
            streams: count(stream_count),
            ..Self::zeroed()
        })
    }
}

/// Which of a tensor's axes are the columns, the streams and the tokens. The last, of size 1, stands for one it lacks.
const STREAMS: [usize; 3] = [0, 1, 2];
const WEIGHTS: [usize; 3] = [3, 0, 1];
const LAYER_OUTPUT: [usize; 3] = [0, 3, 1];

fn tensor(desc: &TensorDesc, axes: [usize; 3], data: u64) -> StreamTensor {
    StreamTensor { data, strides: axes.map(|axis| desc.strides()[axis] as u64) }
}

pub(super) fn plan_pre(signature: &Signature, scale: f32, gated: bool) -> PlanResult {
    let (streams, weights, output) = (signature.inputs()[0], signature.inputs()[1], signature.output());
    let grid = StreamGrid::new(&streams, &[output, &weights][..1 + usize::from(gated)])?;
    launch_threads(PRE, grid.count as usize, THREADS, move |at, first| HcPreParams {
        grid: StreamGrid { first, ..grid },
        streams: tensor(&streams, STREAMS, at.inputs[0]),
        weights: tensor(&weights, if gated { STREAMS } else { WEIGHTS }, at.inputs[1]),
        results: at.outputs[0],
        scale,
        is_gated: gated.into(),
    })
}

pub(super) fn plan_post(signature: &Signature) -> PlanResult {
    let inputs = signature.inputs().to_vec();
    let grid = StreamGrid::new(&inputs[1], &[&inputs[0], signature.output()])?;
    launch_threads(POST, grid.count as usize, THREADS, move |at, first| HcPostParams {
        grid: StreamGrid { first, ..grid },
        x: tensor(&inputs[0], LAYER_OUTPUT, at.inputs[0]),
        streams: tensor(&inputs[1], STREAMS, at.inputs[1]),
        weights: tensor(&inputs[2], WEIGHTS, at.inputs[2]),
        mixing: inputs.get(3).map_or(Zeroable::zeroed(), |mixing| tensor(mixing, STREAMS, at.inputs[3])),
        results: at.outputs[0],
    })
}

pub(super) fn plan_comb(signature: &Signature, epsilon: f32, iterations: u16) -> PlanResult {
    let (values, token_stride) = (signature.output().values(), signature.inputs()[0].strides()[1] as u64);
    launch_threads(COMB, values, THREADS, move |at, first| HcCombParams {
        logits: after(at.inputs[0], FIRST_COMB_LOGIT * size_of::<f32>()),
        scale: after(at.inputs[1], COMB_SCALE * size_of::<f32>()),
        biases: after(at.inputs[2], FIRST_COMB_LOGIT * size_of::<f32>()),
        results: at.outputs[0],
        token_stride,
        first,
        count: values as u64,
        epsilon,
        iterations: iterations.into(),
    })
}
