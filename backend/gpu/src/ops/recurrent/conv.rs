//! The causal convolution of a recurrent layer.

use gyre_ops::SsmConv;

use super::states::StatePlan;
use super::*;
use crate::ops::args::SsmConvParams;

const THREADS: u32 = 128;
/// Tokens for each thread.
const TILE: usize = 8;
const MAX_CTAS: usize = 1 << 23;

pub(super) const KERNEL: Kernel = Kernel::new("ssm_conv", Vec::new());

struct Conv {
    op: SsmConv,
    states: Option<StatePlan>,
    params: SsmConvParams,
    geometry: Geometry,
    scratch: Scratch,
}

pub(super) fn plan(signature: &Signature, op: SsmConv) -> PlanResult {
    let (named, mut scratch) = (op.inputs(signature.inputs())?, Scratch::default());
    let ([channels, tokens, sequences, _], taps) = (signature.output().shape(), named.weights.width());
    let (history, channel_blocks) =
        (if op.has_history { taps - 1 } else { 0 }, channels.div_ceil(THREADS as usize));
    let ctas = channel_blocks * tokens.div_ceil(TILE);
    check_limits([
        ("the number of taps", taps, if op.cache.is_some() { TILE + 1 } else { MAX_WIDTH }),
        ("the number of tiles", ctas, MAX_CTAS),
        ("the number of sequences", sequences, MAX_GRID_AXIS),
    ])?;
    let states =
        op.states(signature.inputs())?.map(|states| StatePlan::new(states, &mut scratch)).transpose()?;
    let [token_stride, channel_stride, sequence_stride, _] = named.x.strides().map(floats);
    let params = SsmConvParams {
        token_stride,
        channel_stride,
        sequence_stride,
        channels: count(channels),
        tokens: count(tokens),
        taps: count(taps),
        history: count(history),
        channel_blocks: count(channel_blocks),
        silu: op.silu.into(),
        ..Zeroable::zeroed()
    };
    let geometry = Geometry { grid: [count(ctas), count(sequences), 1], ..blocks(1, THREADS) };
    Ok(Box::new(Conv { op, states, params, geometry, scratch }))
}

impl Launcher for Conv {
    fn kernels(&self) -> Vec<Kernel> {
        self.states.and_then(|states| states.kernel()).into_iter().chain([KERNEL]).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let named = self.op.inputs(at.inputs)?;
        let states =
            self.states.zip(named.states).map(|(plan, table)| plan.launch(stream, at, table, named.rows));
        let params = SsmConvParams {
            x: named.x,
            weights: named.weights,
            bias: named.bias.unwrap_or(0),
            results: at.outputs[0],
            states: states.transpose()?.unwrap_or_else(StateRows::zeroed),
            ..self.params
        };
        stream.launch(&KERNEL, self.geometry, &params)
    }
}
