//! The lightning indexer: on tensor cores where the card and the keys allow, and otherwise in F32.

use std::ops::Range;

use crate::ops::args::{
    LightningF32Params, LightningMmaParams, LightningPackParams, LightningProblem, LightningTensor,
};
use crate::ops::candidate::Candidate;
use crate::ops::formats::RowFormat;
use crate::ops::*;

const THREADS: u32 = 128;
/// A warp keeps whole keys in registers.
const MAX_HEAD_SIZE: usize = 128;
/// The heads in a `PackedHeads`, and its bytes.
const PACKED_HEADS: usize = 8;
const PACKED_BYTES: usize = PACKED_HEADS * (2 * MAX_HEAD_SIZE + size_of::<f32>());
/// Tokens are split into groups until there are this many warps for each SM, which evens out a causal mask.
const SM_WARPS: usize = 32;
/// A group has at least this many heads in all, to repay loading its keys.
const MIN_GROUP_HEADS: usize = 64;

const F32: Kernel = Kernel::new("lightning_f32", Vec::new());
const PACK: Kernel = Kernel::new("lightning_pack", Vec::new());
const MMA: Kernel = Kernel::new("lightning_mma", Vec::new());

const CANDIDATES: [Candidate<Signature, Lightning>; 2] = [
    Candidate {
        requires: |caps| caps.has_mma_sync(),
        kernels: |_| vec![PACK, MMA],
        plan: |props, signature| {
            // F32 and BF16 keys may not fit F16.
            let keys = &signature.inputs()[1];
            let has_vectors =
                keys.dtype() == DType::F16 && has_aligned_rows(keys, 16) && keys.width().is_multiple_of(8);
            let fits = token_bytes(signature) <= ACTIVATION_BYTES;
            (fits && (has_vectors || keys.dtype().is_block()))
                .then(|| Lightning::new(props, signature, true))
                .transpose()
        },
    },
    Candidate {
        requires: |_| true,
        kernels: |_| vec![F32],
        plan: |props, signature| Lightning::new(props, signature, false).map(Some),
    },
];

pub(crate) fn catalog(target: &Target) -> Vec<Kernel> {
    candidate::kernels(&CANDIDATES, target)
}

pub(crate) fn plan(props: &DeviceProps, signature: &Signature) -> PlanResult {
    let ([width, heads, tokens, sequences], keys) =
        (signature.inputs()[0].shape(), signature.output().width());
    check_limits([
        ("the head size", width, MAX_HEAD_SIZE),
        ("the number of keys", keys * sequences, 1 << 28),
    ])?;
    check_width("the number of heads, tokens or sequences", heads.max(tokens * sequences))?;
    Ok(Box::new(
        candidate::select(&CANDIDATES, props, signature)?.expect("the F32 kernel takes every problem"),
    ))
}

/// The packed queries of one token of every sequence.
fn token_bytes(signature: &Signature) -> usize {
    let [_, heads, _, sequences] = signature.inputs()[0].shape();
    heads.div_ceil(PACKED_HEADS) * sequences * PACKED_BYTES
}

struct Lightning {
    /// Complete but for its addresses and its groups.
    problem: LightningProblem,
    is_mma: bool,
    pass_tokens: usize,
    /// Zero unless the queries are packed.
    token_bytes: usize,
}

impl Lightning {
    fn new(props: &DeviceProps, signature: &Signature, is_mma: bool) -> Result<Self, Refusal> {
        let (inputs, key_count) = (signature.inputs(), signature.output().width());
        let [width, heads, tokens, sequences] = inputs[0].shape();
        let tensor = |operand, desc: &TensorDesc, axis: usize| {
            let strides = [1, axis, 3].map(|axis| desc.strides()[axis] as u64);
            RowFormat::of(operand, desc).map(|values| LightningTensor { data: 0, strides, values })
        };
        let token_bytes = if is_mma { token_bytes(signature) } else { 0 };
        let pass_tokens = pass_rows(tokens, token_bytes);
        let key_tiles = key_count.div_ceil(if is_mma { 2 * WARP } else { WARP } as usize);
        let groups = (SM_WARPS * props.sm_count as usize).div_ceil(key_tiles * sequences);
        let problem = LightningProblem {
            queries: tensor("the queries", &inputs[0], 2)?,
            keys: tensor("the keys", &inputs[1], 2)?,
            weights: tensor("the head weights", &inputs[2], 1)?,
            mask: tensor("the mask", &inputs[3], 1)?,
            result_stride: (key_count * tokens) as u64,
            width: count(width),
            heads: count(heads),
            key_count: count(key_count),
            tokens: count(tokens),
            sequences: count(sequences),
            mask_sequences: count(inputs[3].shape()[3]),
            key_tiles: count(key_tiles),
            group_tokens: count(pass_tokens.div_ceil(groups).max(MIN_GROUP_HEADS / heads)),
            ..Zeroable::zeroed()
        };
        Ok(Self { problem, is_mma, pass_tokens, token_bytes })
    }

    fn pass(&self, at: &Addresses<'_>, tokens: Range<usize>) -> LightningProblem {
        let whole = self.problem;
        let moved = |tensor: LightningTensor, data: u64| LightningTensor {
            data: data + tokens.start as u64 * tensor.strides[1],
            ..tensor
        };
        LightningProblem {
            queries: moved(whole.queries, at.inputs[0]),
            keys: LightningTensor { data: at.inputs[1], ..whole.keys },
            weights: moved(whole.weights, at.inputs[2]),
            mask: moved(whole.mask, at.inputs[3]),
            results: after(at.outputs[0], tokens.start * whole.key_count as usize * size_of::<f32>()),
            tokens: count(tokens.len()),
            groups: count(tokens.len()).div_ceil(whole.group_tokens),
            ..whole
        }
    }
}

impl Launcher for Lightning {
    fn kernels(&self) -> Vec<Kernel> {
        if self.is_mma { vec![PACK, MMA] } else { vec![F32] }
    }

    fn scratch_bytes(&self) -> usize {
        // The kernel fetches one beyond the last.
        if self.is_mma { self.pass_tokens * self.token_bytes + PACKED_BYTES } else { 0 }
    }

    fn precision(&self) -> DType {
        if self.is_mma { DType::F16 } else { DType::F32 }
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let warps = |warps: usize| blocks(warps.div_ceil((THREADS / WARP) as usize), THREADS);
        passes(self.problem.tokens as usize, self.pass_tokens).try_for_each(|tokens| {
            let (packs, problem, packed) =
                (tokens.len() * self.token_bytes / PACKED_BYTES, self.pass(at, tokens), at.scratch);
            let tasks = warps((problem.key_tiles * problem.groups * problem.sequences) as usize);
            if self.is_mma {
                stream.launch(&PACK, warps(packs), &LightningPackParams { problem, packed })?;
                stream.launch(&MMA, tasks, &LightningMmaParams { problem, packed })
            } else {
                stream.launch(&F32, tasks, &LightningF32Params { problem })
            }
        })
    }
}
