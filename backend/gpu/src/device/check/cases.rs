//! The cases of the first-use check. A compiler's fault is one configuration's, so each case selects the very
//! configuration that is checked. Sizes end within a tile, and cover several.

use std::cmp::Reverse;
use std::num::NonZeroUsize;

use gyre_ops::DType::{self, BF16, F16, F32, I8, I32, U8};
use gyre_ops::attention::CACHE_TYPES;
use gyre_ops::linear::Epilogue;
use gyre_ops::{
    Attention, Convolution, Group, Linear, Op, Recurrence, TensorDesc, Unary, UpdateRule, W4a8, Window,
};

use super::data::Fill::{self, Any, Below, Between, Causal, Mask, Rising, Signs};
use super::*;
use crate::arch::tuned::GgufKernel;
use crate::ops::matmul::int8::gemm::Gemm;
use crate::ops::matmul::int8::rates;

/// Problems that test the same thing. The first that selects the kernel becomes a case, if any does.
type Choices = Vec<Problem>;

/// The source files that are checked. A case also runs the kernels that prepare their operands or merge their results.
#[allow(clippy::type_complexity, reason = "it is a table")]
const FAMILIES: [(&str, fn(&Kernel) -> Vec<Choices>); 7] = [
    ("int8_mma", convrot),
    ("gemm_mma", |kernel| gguf(kernel.formats)),
    ("gemm_int8", |kernel| if kernel.formats.is_empty() { w4a8() } else { gguf(kernel.formats) }),
    ("gemv_fused_dp4a", |kernel| gguf(if kernel.formats.is_empty() { &[F16, BF16] } else { kernel.formats })),
    ("attention_mma", |_| attention()),
    ("conv_mma", |_| convolution()),
    ("chunk_scan_mma", |_| recurrence()),
];

/// Rows of activations that nearly fill each size of tile, and then some for experts and for a GEMV.
const ROWS: [usize; 10] = [13, 29, 61, 125, 250, 93, 7, 3, 2, 1];
/// The outputs of two tiles of a GGUF GEMM, from one matrix or from each of two. A matrix then ends at a multiple of 16 bytes.
const N: usize = 136;
const HALF_N: usize = 72;
const K_TILE: usize = 256;
/// Eleven K tiles. Splitting so many pays, and as no share divides them, some block has parts of two tiles.
const SPLIT_K: usize = 11 * K_TILE;
const SPLITTING_SMS: &[u32] = &[4, 3, 2, 1];
const EXPERTS: u8 = 3;
const USED_EXPERTS: usize = 2;

/// Whether `kernel` must pass the first-use check before an AMD card runs it.
pub fn is_checked(kernel: &Kernel) -> bool {
    FAMILIES.iter().any(|(file, _)| *file == kernel.file)
}

/// One run of a kernel in its check.
pub struct Case {
    /// What it computes.
    pub signature: Signature,
    /// Its plan. No block waits for another, so that need not be for the card's real number of SMs.
    pub launcher: Box<dyn Launcher>,
    /// For each input.
    pub(super) fills: Vec<Fill>,
    /// An input, and the input whose memory it shares.
    pub(super) view: Option<(usize, usize)>,
}

impl Case {
    /// What its results are compared with. None for a fused layer, which the vector kernels refuse.
    pub fn vector_plan(&self, target: &Target) -> Option<Box<dyn Launcher>> {
        ops::plan(&DeviceProps::untuned(target.with_vector_kernels(), 1), &self.signature).ok()
    }
}

/// The cases with which `kernel` is checked.
pub fn cases(target: &Target, kernel: &Kernel) -> Vec<Case> {
    let families = FAMILIES.iter().filter(|(file, _)| *file == kernel.file);
    let first = |choices: Choices| choices.into_iter().find_map(|it| it.selecting(target, kernel));
    families.flat_map(|(_, problems)| problems(kernel)).filter_map(first).collect()
}

type Input = (TensorDesc, Fill);

fn input(dtype: DType, shape: &[usize], fill: Fill) -> Input {
    (TensorDesc::contiguous(dtype, shape).expect("a case's tensors are valid"), fill)
}

struct Problem {
    op: Op,
    inputs: Vec<Input>,
    view: Option<(usize, usize)>,
    /// With one SM the tallest tiles win, and with more SMs than tiles, K or the keys are split among blocks.
    sm_count: u32,
}

impl Problem {
    fn new(op: Op, inputs: impl IntoIterator<Item = Input>, sm_count: u32) -> Self {
        Self { op, inputs: inputs.into_iter().collect(), view: None, sm_count }
    }

    /// None unless its plan has `kernel`, by the tables or after some result of `gyre tune`.
    fn selecting(self, target: &Target, kernel: &Kernel) -> Option<Case> {
        let (descs, fills) = self.inputs.into_iter().unzip();
        let signature = Signature::with_outputs(self.op, descs, &[]).expect("a case obeys its op's rules");
        let mut props = DeviceProps::untuned(target.clone(), self.sm_count);
        for (tiling, _) in rates::measurable(&props) {
            let is_wanted = Gemm::new(tiling, 1, 1).kernel == *kernel;
            props
                .tuned
                .int8_rates
                .push((tiling, NonZeroUsize::MIN.saturating_add(31 * usize::from(is_wanted))));
        }
        let launcher = [None].into_iter().chain(GgufKernel::ALL.map(Some)).find_map(|choice| {
            props.tuned.set_gguf_kernel(signature.inputs()[0].dtype(), 1..=usize::MAX, choice);
            ops::plan(&props, &signature).ok().filter(|launcher| launcher.kernels().contains(kernel))
        })?;
        Some(Case { signature, fills, view: self.view, launcher })
    }
}

/// `layer` of `m` rows or tokens, with a matrix of `n` outputs for each of `types`.
fn linear(layer: Linear, types: &[DType], [m, k, n]: [usize; 3], sm_count: u32) -> Problem {
    let planes = if layer.experts { EXPERTS.into() } else { 1 };
    let mut inputs: Vec<_> = types.iter().map(|&dtype| input(dtype, &[k, n, planes], Any)).collect();
    let for_each_matrix = |is_there: bool, fill| {
        std::iter::repeat_n(input(F32, &[n, planes], fill), if is_there { types.len() } else { 0 })
    };
    inputs.push(input(F32, &if layer.experts { [k, 1, m] } else { [k, m, 1] }, Any));
    inputs.extend(layer.norm.map(|_| input(F32, &[k], Signs)));
    inputs.extend(for_each_matrix(layer.bias, Between(-8.0, 8.0)));
    inputs.extend((layer.epilogue == Epilogue::Residual).then(|| input(F32, &[n, m], Between(-8.0, 8.0))));
    inputs.extend(layer.experts.then(|| input(I32, &[USED_EXPERTS, m], Below(EXPERTS))));
    inputs.extend(for_each_matrix(layer.convrot.is_some(), Between(0.005, 0.015)));
    Problem::new(if layer == Linear::PLAIN { Op::MatMul } else { Op::Linear(layer) }, inputs, sm_count)
}

/// Split-K, a residual, two matrices, and gated experts.
fn convrot(kernel: &Kernel) -> Vec<Choices> {
    let define = |name| kernel.defines.iter().find(|it| it.0 == name).map_or(0, |it| it.1 as usize);
    let (m, n, k) =
        (define("TILE_M") + 5, define("TILE_N") + 22, if define("ALIGNED") == 1 { 320 } else { 260 });
    let layer = Linear { convrot: Group::new(4).ok(), ..Linear::PLAIN };
    let gated = Linear { epilogue: Epilogue::Gated(Unary::Silu), experts: true, ..layer };
    vec![
        vec![linear(Linear { bias: true, ..layer }, &[I8], [m, k, n], 8)],
        vec![linear(Linear { epilogue: Epilogue::Residual, ..layer }, &[I8], [m, k, n], 1)],
        vec![linear(Linear { epilogue: Epilogue::Stacked(2), ..layer }, &[I8; 2], [m, k, n / 2], 1)],
        vec![linear(gated, &[I8; 2], [m / 2, k, n / 4 * 2], 1)],
    ]
}

/// Two tiles that are split along K, a residual with as many rows as the kernel takes, gated experts, and each of the
/// kernel's formats in a layer with a norm and biases.
fn gguf(formats: &[DType]) -> Vec<Choices> {
    let choices = |layer: Linear, types: &[DType], [k, n]: [usize; 2], sm_counts: &[u32]| -> Choices {
        // K ends within its last tile, if the formats' blocks allow.
        let k = k - K_TILE + types.iter().map(|it| it.block_values()).fold(64, usize::max);
        let with_rows = |m| sm_counts.iter().map(move |&count| linear(layer, types, [m, k, n], count));
        ROWS.into_iter().flat_map(with_rows).collect()
    };
    // A format may have a kernel of its own, and select a shared one only in a mix.
    let for_any_format = |layer: Linear, sizes, sm_counts| -> Choices {
        formats
            .iter()
            .flat_map(|&it| choices(layer, &[it; 2][..layer.matrices()], sizes, sm_counts))
            .collect()
    };
    let mix = |index: usize| [formats[index], formats[(index + 1) % formats.len()]];
    let stacked = Linear { norm: Some(1e-5), bias: true, epilogue: Epilogue::Stacked(2), ..Linear::PLAIN };
    let residual = Linear { epilogue: Epilogue::Residual, ..Linear::PLAIN };
    let gated = Linear { epilogue: Epilogue::Gated(Unary::Silu), experts: true, ..Linear::PLAIN };
    let mut split = for_any_format(Linear::PLAIN, [SPLIT_K, N], SPLITTING_SMS);
    split.extend(choices(stacked, &mix(0), [SPLIT_K, HALF_N], SPLITTING_SMS));
    let mut tallest = for_any_format(residual, [2 * K_TILE, N], &[1]);
    tallest.sort_by_key(|problem| Reverse(problem.inputs[1].0.rows()));
    let mixes =
        (0..formats.len()).step_by(2).map(|index| choices(stacked, &mix(index), [2 * K_TILE, 40], &[1]));
    [split, tallest, for_any_format(gated, [K_TILE, HALF_N], &[1])].into_iter().chain(mixes).collect()
}

/// Dense with tiles that are split along K, and with experts.
fn w4a8() -> Vec<Choices> {
    let problem = |group, experts: bool, m, sm_count| {
        let (k, planes) = if experts { (K_TILE, EXPERTS.into()) } else { (SPLIT_K - K_TILE / 2, 1) };
        let inputs = gyre_ops::w4a8::Inputs {
            codes: input(U8, &[k / 2, N, planes], Any),
            activations: input(F32, &[k, 1, m], Any),
            scales: input(F16, &[k / group, N, planes], Between(0.05, 0.15)),
            zero_points: Some(input(U8, &[k / group, N, planes], Below(16))),
            bias: Some(input(F32, &[N, planes], Between(-8.0, 8.0))),
            expert_ids: experts.then(|| input(I32, &[USED_EXPERTS, m], Below(EXPERTS))),
        };
        Problem::new(
            Op::W4a8(W4a8 { group, zero_points: true, bias: true, experts }),
            inputs.into_vec(),
            sm_count,
        )
    };
    let choices = |experts| {
        let shapes = W4a8::GROUPS.into_iter().flat_map(|group| ROWS.map(|m| (group, m)));
        shapes
            .flat_map(|(group, m)| SPLITTING_SMS.iter().map(move |&it| problem(group, experts, m, it)))
            .collect()
    };
    vec![choices(false), choices(true)]
}

/// Prefill, and decode with split keys, over every type of cache and with each kind of mask.
fn attention() -> Vec<Choices> {
    const KEYS: usize = 152;
    // The widths of the keys and the values, whether the values have the keys' strides, and whether also their memory.
    // The addresses choose between the two kernels for the widest heads, so each is checked together with the other.
    const HEADS: [([usize; 2], bool, bool); 7] = [
        ([64, 64], false, false),
        ([128, 128], false, false),
        ([256, 256], false, false),
        ([576, 512], false, false),
        ([512, 512], true, true),
        ([576, 512], true, false),
        ([576, 512], true, true),
    ];
    // Queries, keys, SMs and the mask. With so many keys, a few queries get a map of their mask too.
    let masked = [(69, KEYS, 1, Some(Mask)), (3, KEYS, 8, Some(Mask))];
    let other_paths = [
        (69, KEYS, 1, None),
        (69, KEYS, 1, Some(Causal)),
        (69, KEYS, 1, Some(Rising)),
        (3, KEYS, 1, None),
        (3, KEYS, 1, Some(Rising)),
        (3, 2056, 8, Some(Causal)),
    ];
    let mut all = Vec::new();
    for &dtype in CACHE_TYPES.iter().filter(|&&it| it != F32) {
        // One type for the kernels of F16 alone, and one for the others.
        let others = other_paths.iter().filter(|_| [F16, DType::Q8_0].contains(&dtype));
        for &(queries, key_count, sm_count, mask) in masked.iter().chain(others) {
            for ([key_width, value_width], has_one_layout, is_view) in HEADS {
                let keys = input(dtype, &[key_width, key_count], Any);
                let mut values = input(dtype, &[value_width, key_count], Any);
                if has_one_layout {
                    values.0 = TensorDesc::strided(dtype, values.0.shape(), keys.0.strides(), 0)
                        .expect("it is a view");
                }
                let op =
                    Attention { mask: mask.is_some(), ..Attention::new(3.0 / (key_width as f32).sqrt()) };
                let inputs = [input(F32, &[key_width, queries, 2], Any), keys, values].into_iter();
                let inputs = inputs.chain(mask.map(|fill| input(F16, &[key_count, queries], fill)));
                let problem = Problem::new(Op::Attention(op), inputs, sm_count);
                all.push(vec![Problem { view: is_view.then_some((2, 1)), ..problem }]);
            }
        }
    }
    all
}

fn convolution() -> Vec<Choices> {
    const CHANNELS: usize = 35;
    let problem = |taps: u32, height, filters| {
        let window = Window { padding: [taps / 2, taps / 2, 0], ..Window::new([taps, taps, 1]) };
        let inputs = [
            input(F16, &[taps as usize, taps as usize, CHANNELS, filters], Any),
            input(F32, &[23, height, CHANNELS], Any),
            input(F32, &[filters], Between(-8.0, 8.0)),
        ];
        Problem::new(Op::Convolution(Convolution { window, bias: true }), inputs, 1)
    };
    let shapes = [(3, 14), (3, 19), (1, 14)].into_iter();
    vec![shapes.flat_map(|(taps, height)| [29, 61, 93, 125].map(|it| problem(taps, height, it))).collect()]
}

/// Each rule that has a chunked form. Keys of about unit length keep the delta rule stable.
fn recurrence() -> Vec<Choices> {
    const TOKENS: usize = 37;
    let [key_width, value_width, heads] = [128, 80, 2];
    let rows = |width, heads, low, high| input(F32, &[width, heads, TOKENS], Between(low, high));
    let problem = |rule, gates: [Input; 2]| {
        let (keys, values) = (rows(key_width, 1, -0.09, 0.16), rows(value_width, heads, -1.0, 2.0));
        let state = input(F32, &[key_width * value_width * heads], Between(-0.2, 0.4));
        let state_rows = (rule == UpdateRule::Mamba).then(|| input(I32, &[1], Below(1)));
        let inputs = [keys, keys, values, gates[0], gates[1], state].into_iter().chain(state_rows);
        vec![Problem::new(Op::Recurrence(Recurrence::new(rule, 1)), inputs, 1)]
    };
    let delta =
        |width| problem(UpdateRule::GatedDelta, [rows(width, heads, -0.3, 0.0), rows(1, heads, 0.1, 1.0)]);
    let steps =
        [input(F32, &[heads, TOKENS], Between(-3.0, 2.0)), input(F32, &[1, heads], Between(-0.5, 0.0))];
    vec![delta(1), delta(key_width), problem(UpdateRule::Mamba, steps)]
}
