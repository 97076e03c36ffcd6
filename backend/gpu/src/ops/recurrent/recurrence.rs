//! A recurrence: its prompt in chunks where that is possible, and the remaining tokens one by one.

use super::chunked::Chunked;
use super::states::StatePlan;
use super::*;
use crate::ops::args::TokenRows;

const THREADS: u32 = 128;
/// Key channels for each lane of the serial kernel.
const LANE_CHANNELS: usize = 8;

const VARIANTS: [Variant; 7] = [
    (GATED_DELTA, false),
    (GATED_DELTA, true),
    (MAMBA, false),
    (MAMBA, true),
    (2, true),
    (3, true),
    (4, true),
];

fn serial(variant: Variant) -> Kernel {
    kernel("recurrence_serial", variant)
}

pub(super) fn catalog() -> Vec<Kernel> {
    VARIANTS.map(serial).into()
}

struct Plan {
    op: Recurrence,
    states: StatePlan,
    chunked: Option<Chunked>,
    serial: Option<(Kernel, Geometry)>,
    params: RecurrenceParams,
    scratch: Scratch,
}

pub(super) fn plan(props: &DeviceProps, signature: &Signature, op: Recurrence) -> PlanResult {
    let (named, sizes) = (op.inputs(signature.inputs())?, op.sizes(signature.inputs())?);
    let Sizes { key_width, value_width, heads, tokens, has_channel_decay, .. } = sizes;
    check_limits([
        ("the width of the keys", key_width, LANE_CHANNELS * WARP as usize),
        ("the width of a token's values", value_width * heads, MAX_WIDTH / LANE_CHANNELS),
        ("the number of tokens", tokens, MAX_WIDTH),
    ])?;
    let rule = match op.rule {
        UpdateRule::GatedDelta => GATED_DELTA,
        UpdateRule::Mamba => MAMBA,
        UpdateRule::GatedLinear { .. } => 2,
        UpdateRule::Rwkv6 => 3,
        UpdateRule::Rwkv7 => 4,
        _ => return Err(Refusal::Op { name: signature.op().name().into() }),
    };
    let variant = (rule, has_channel_decay);
    // These have rows of key channels.
    let decays = [named.head_weights, Some(named.gate).filter(|_| rule != MAMBA)].into_iter().flatten();
    let vectors = decays.filter(|_| has_channel_decay).chain(named.low_rank.into_iter().flatten());
    let has_aligned_rows = |desc: TensorDesc| {
        let is_aligned = |axis: usize| desc.shape()[axis] == 1 || desc.strides()[axis].is_multiple_of(16);
        is_fully_aligned(&desc) && (desc.is_contiguous() || (1..4).all(is_aligned))
    };
    let is_aligned = key_width.is_multiple_of(4)
        && vectors
            .chain([named.queries, named.keys, named.states, signature.outputs()[1]])
            .all(has_aligned_rows);

    let mut scratch = Scratch::default();
    let states = StatePlan::new(sizes.states, &mut scratch)?;
    let chunked = (is_aligned && value_width.is_multiple_of(4) && has_aligned_rows(named.values))
        .then(|| Chunked::plan(props, variant, &sizes, &mut scratch))
        .flatten();
    let lanes = key_width.div_ceil(LANE_CHANNELS).next_power_of_two();
    let threads = lanes * heads * value_width.div_ceil(if variant == (MAMBA, true) { 1 } else { 4 });
    let grid = [count(threads.div_ceil(THREADS as usize)), count(sizes.states.sequences), 1];
    let has_serial_tokens = chunked.as_ref().is_none_or(|chunked| chunked.tokens < tokens);
    let serial = has_serial_tokens.then(|| (serial(variant), Geometry { grid, ..blocks(1, THREADS) }));

    let strided = |rows: gyre_ops::recurrent::TokenRows| {
        let [head_stride, token_stride, sequence_stride] = rows.strides.map(floats);
        TokenRows { data: 0, head_stride, token_stride, sequence_stride }
    };
    let rows = |desc: TensorDesc| strided(sizes.rows(&desc));
    let [a, b] = named.low_rank.map_or([TokenRows::zeroed(); 2], |pair| pair.map(rows));
    let params = RecurrenceParams {
        queries: rows(named.queries),
        keys: rows(named.keys),
        values: rows(named.values),
        gate: strided(op.gate_rows(&sizes, &named.gate)),
        beta: named.beta.map_or(TokenRows::zeroed(), rows),
        a,
        b,
        results: rows(*signature.output()),
        key_width: count(key_width),
        value_width: count(value_width),
        key_heads: count(sizes.key_heads),
        heads: count(heads),
        head_group: count(sizes.head_group),
        sequence_group: count(sizes.sequence_group),
        end_token: count(tokens),
        lane_bits: lanes.ilog2(),
        is_aligned: is_aligned.into(),
        has_norm: op.norm.is_some().into(),
        epsilon: op.norm.map_or(0.0, |norm| norm.epsilon),
        norm_scale: op.norm.map_or(1.0, |norm| norm.scale),
        output_scale: op.output_scale(key_width),
        ..Zeroable::zeroed()
    };
    Ok(Box::new(Plan { op, states, chunked, serial, params, scratch }))
}

impl Launcher for Plan {
    fn kernels(&self) -> Vec<Kernel> {
        let chunked = self.chunked.iter().flat_map(|chunked| chunked.kernels.clone());
        self.states
            .kernel()
            .into_iter()
            .chain(chunked)
            .chain(self.serial.clone().map(|(kernel, _)| kernel))
            .collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let (named, mut params) = (self.op.inputs(at.inputs)?, self.params);
        [params.queries.data, params.keys.data, params.values.data] =
            [named.queries, named.keys, named.values];
        [params.gate.data, params.beta.data, params.results.data] =
            [named.gate, named.beta.unwrap_or(0), at.outputs[0]];
        [params.a.data, params.b.data] = named.low_rank.unwrap_or_default();
        [params.head_weights, params.gate_bias] =
            [named.head_weights, named.gate_bias].map(Option::unwrap_or_default);
        params.states = self.states.launch(stream, at, named.states, named.rows)?;

        if let Some(chunked) = &self.chunked {
            // The oldest snapshot carries the state from each launch to the next.
            let StateRows { target, width, slot_rows, sequences, slots, .. } = params.states;
            let oldest = target + u64::from(slots - 1) * slot_rows * width * size_of::<f32>() as u64;
            for pass in passes(chunked.tokens, chunked.pass_tokens) {
                let (states, end_token) = (StateRows { target: oldest, ..params.states }, count(pass.end));
                chunked.launch(stream, at.scratch, RecurrenceParams { states, end_token, ..params })?;
                params.first_token = end_token;
                params.states = StateRows {
                    table: oldest,
                    rows: 0,
                    saved: 0,
                    height: sequences.into(),
                    slots: slots - 1,
                    ..params.states
                };
            }
        }
        self.serial.as_ref().map_or(Ok(()), |(kernel, geometry)| stream.launch(kernel, *geometry, &params))
    }
}
