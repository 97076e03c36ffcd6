//! The planners, without a card: what they choose, and how much scratch they ask for.

use std::collections::BTreeSet;

use gyre::{
    Attention, DType, Function, Group, Int8Preference, Op, Reduction, Rope, RopeMode, Signature, TensorDesc,
    W4a8, convrot,
};
use gyre::{Convolution, GroupNorm, Resize, Sampling, Space, Timesteps, Unfold, Window};
use gyre_conformance::Size;
use gyre_gpu::arch::DeviceProps;
use gyre_gpu::arch::Target;
use gyre_gpu::arch::route;
use gyre_gpu::arch::tuned::GgufKernel;
use gyre_gpu::ops::{catalog, plan};
use gyre_ops::linear::Epilogue;
use gyre_ops::{Linear, MoeTopK, RopeCache, Unary};

/// A card of each target, with its SMs or CUs.
pub const CARDS: [(&str, u32); 15] = [
    ("sm_61", 28),
    ("sm_75", 68),
    ("sm_80", 108),
    ("sm_86", 82),
    ("sm_89", 128),
    ("sm_90a", 132),
    ("sm_120", 170),
    ("sm_121", 48),
    ("gfx906", 60),
    ("gfx90a", 104),
    ("gfx942", 304),
    ("gfx1030", 40),
    ("gfx1100", 48),
    ("gfx1151", 20),
    ("gfx1201", 32),
];
const PREFERENCES: [Int8Preference; 4] =
    [Int8Preference::Auto, Int8Preference::Tensor, Int8Preference::Blas, Int8Preference::Dp4a];

pub fn profile(target: &Target, sm_count: u32, preference: Int8Preference) -> DeviceProps {
    let choice = route::choose(target, target.caps().blas.first().copied().as_slice(), preference);
    DeviceProps {
        target: target.clone(),
        sm_count,
        bytes_per_microsecond: 0,
        l2_bytes: sm_count * (384 << 10),
        tuned: Default::default(),
        int8_route: choice.route,
        own_route: choice.own_route,
    }
}

fn signature(op: Op, inputs: &[(DType, &[usize])], rows: usize) -> Signature {
    let inputs: Vec<_> =
        inputs.iter().map(|(dtype, shape)| TensorDesc::contiguous(*dtype, shape).unwrap()).collect();
    let output = op.output(&inputs, Some([inputs[0].width(), rows, 1, 1])).unwrap();
    Signature::new(op, inputs, output).unwrap()
}

fn linear(rows: usize, k: usize, n: usize) -> Signature {
    let inputs: [(DType, &[usize]); 3] = [(DType::I8, &[k, n]), (DType::F32, &[k, rows]), (DType::F32, &[n])];
    signature(Op::MatMulInt8 { group: Group::new(256).ok().filter(|_| k.is_multiple_of(256)) }, &inputs, rows)
}

fn w4a8(rows: usize, group: usize, experts: Option<usize>) -> Signature {
    let layer = W4a8 { group, zero_points: false, bias: false, experts: experts.is_some() };
    let count = experts.unwrap_or(1);
    let inputs: [(DType, &[usize]); 4] = [
        (DType::U8, &[1024, 768, count]),
        (DType::F32, &[2048, 1, rows]),
        (DType::F16, &[2048 / group, 768, count]),
        (DType::I32, &[8, rows]),
    ];
    signature(Op::W4a8(layer), &inputs[..3 + usize::from(layer.experts)], rows)
}

/// Cards with tensor cores leave these activations to DP4A.
fn misaligned_w4a8(rows: usize, group: usize) -> Signature {
    let aligned = w4a8(rows, group, None);
    let mut inputs = aligned.inputs().to_vec();
    inputs[1] = TensorDesc::strided(DType::F32, inputs[1].shape(), inputs[1].strides(), 4).unwrap();
    Signature::new(aligned.op(), inputs, *aligned.output()).unwrap()
}

fn matmul(dtype: DType, rows: usize, k: usize) -> Signature {
    signature(Op::MatMul, &[(dtype, &[k, 1024]), (DType::F32, &[k, rows])], rows)
}

fn wide_matmul(dtype: DType, rows: usize) -> Signature {
    signature(Op::MatMul, &[(dtype, &[4096, 14336]), (DType::F32, &[4096, rows])], rows)
}

/// TMA cannot describe these rows of weights.
fn odd_matmul(rows: usize) -> Signature {
    signature(Op::MatMul, &[(DType::Q6_K, &[768, 51865]), (DType::F32, &[768, rows])], rows)
}

/// The queries and the values of a Q4_K_M or Q5_K_M file.
fn mixed_layer(rows: usize, queries: DType) -> Signature {
    let layer = Linear { epilogue: Epilogue::Stacked(2), ..Linear::PLAIN };
    let inputs: [(DType, &[usize]); 3] =
        [(queries, &[4096, 8192]), (DType::Q6_K, &[4096, 1024]), (DType::F32, &[4096, rows])];
    signature(Op::Linear(layer), &inputs, rows)
}

fn gated_halves(rows: usize) -> Signature {
    let weights: (DType, &[usize]) = (DType::F16, &[4096, 1024]);
    let layer = Linear { epilogue: Epilogue::Gated(Unary::Silu), ..Linear::PLAIN };
    signature(Op::Linear(layer), &[weights, weights, (DType::F32, &[4096, rows])], rows)
}

fn matmul_id(dtype: DType, tokens: usize) -> Signature {
    let inputs: [(DType, &[usize]); 3] =
        [(dtype, &[768, 2048, 128]), (DType::F32, &[768, 8, tokens]), (DType::I32, &[8, tokens])];
    signature(Op::MatMulId, &inputs, tokens)
}

/// Keys of 576 have MLA's values, which are a view of them.
fn attention(queries: usize, width: usize, dtype: DType, softcap: f32) -> Signature {
    let desc = |dtype, shape: &[usize]| TensorDesc::contiguous(dtype, shape).unwrap();
    let op = Op::Attention(Attention { mask: true, softcap, ..Attention::new(0.1) });
    let keys = desc(dtype, &[width, 65536, 2]);
    let values = TensorDesc::strided(dtype, [width.min(512), 65536, 2, 1], keys.strides(), 0).unwrap();
    let inputs =
        vec![desc(DType::F32, &[width, queries, 8]), keys, values, desc(DType::F16, &[65536, queries])];
    let output = op.output(&inputs, None).unwrap();
    Signature::new(op, inputs, output).unwrap()
}

/// What a VAE does at 1024 x 1024.
fn image_ops() -> [Signature; 6] {
    let (window, x) = (Window::new([3, 3, 1]), (DType::F32, &[1024, 1024, 256][..]));
    let convolution = Op::Convolution(Convolution { window, bias: false });
    [
        signature(convolution, &[(DType::F16, &[3, 3, 256, 128]), x], 1),
        signature(convolution, &[(DType::F32, &[3, 3, 256, 128]), x], 1),
        signature(Op::Unfold(Unfold { window, space: Space::Plane, to: DType::F16 }), &[x], 1),
        signature(Op::Resize(Resize { shape: [2048, 2048, 256, 1], sampling: Sampling::Nearest }), &[x], 1),
        signature(Op::GroupNorm(GroupNorm { groups: 32, epsilon: 1e-6 }), &[x], 1),
        signature(Op::Timesteps(Timesteps { width: 256, max_period: 10_000 }), &[(DType::F32, &[1])], 1),
    ]
}

/// The convolutions of VAEs and upscalers, by their taps across, their outputs and the size of the image.
fn convolutions() -> Vec<Signature> {
    let frames = [(3, 3), (3, 64), (3, 96), (1, 64), (1, 128), (1, 512)].map(|layer| (layer, [832, 480]));
    let tiles = [56, 96, 160].map(|side| ((3, 64), [side; 2]));
    Vec::from_iter(frames.into_iter().chain(tiles).map(|((taps, outputs), [width, height])| {
        let op = Op::Convolution(Convolution { window: Window::new([taps, taps, 1]), bias: false });
        let weights = [taps as usize, taps as usize, 96, outputs];
        signature(op, &[(DType::F16, &weights), (DType::F32, &[width, height, 96])], 1)
    }))
}

fn fused_ops() -> [Signature; 6] {
    let rope_cache = RopeCache { rope: Rope::new(RopeMode::Halves, 64, 1e4), divisors: false, norm: None };
    let (heads, values): ((_, &[usize]), (_, &[usize])) = ((DType::F32, &[128, 8]), (DType::F32, &[1024]));
    let (numbers, cache): ((_, &[usize]), (_, &[usize])) = ((DType::I32, &[1]), (DType::F16, &[1024, 512]));
    let top_k = |experts, used| {
        let [logits, weights] =
            [experts, used].map(|width| TensorDesc::contiguous(DType::F32, &[width]).unwrap());
        Signature::new(
            Op::MoeTopK(MoeTopK { sigmoid: false, normalize: None, bias: false }),
            vec![logits],
            weights,
        )
        .unwrap()
    };
    let masked = Op::Attention(Attention { mask: true, ..Attention::new(0.1) });
    let keys: (_, &[usize]) = (DType::F16, &[128, 512]);
    [
        signature(masked, &[(DType::F32, &[128, 512]), keys, keys, (DType::F32, &[512, 512])], 512),
        signature(Op::MatMul, &[(DType::F32, &[128, 128]), (DType::F32, &[128, 32])], 32),
        signature(Op::LastRows, &[(DType::I64, &[512])], 1),
        signature(
            Op::RopeCache(rope_cache),
            &[heads, heads, values, numbers, numbers, numbers, cache, cache],
            1,
        ),
        top_k(512, 10),
        top_k(128, 8),
    ]
}

/// The layers of real models, and a few awkward ones.
fn signatures() -> Vec<Signature> {
    let layers =
        [(768, 768), (3840, 11520), (10240, 3840), (4096, 14336), (14336, 4096), (33024, 4096), (1281, 1280)];
    let mut all = [&image_ops()[..], &convolutions(), &fused_ops()].concat();
    // An image too small to fill a card of few SMs with the widest tiles.
    let op = Op::Convolution(Convolution { window: Window::new([3, 3, 1]), bias: false });
    all.push(signature(op, &[(DType::F16, &[3, 3, 96, 64]), (DType::F32, &[64, 32, 96])], 1));
    for rows in [1, 2, 4, 8, 16, 32, 77, 512, 4128, 8104] {
        for dtype in [DType::F16, DType::F32, DType::Q8_0] {
            for softcap in [0.0, 30.0] {
                all.extend([64, 128, 256, 512, 576].map(|width| attention(rows, width, dtype, softcap)));
            }
        }
        for width in [64, 128, 256, 512] {
            let cache: (DType, &[usize]) = (DType::F16, &[width, 256]);
            all.push(signature(
                Op::Attention(Attention::new(0.1)),
                &[(DType::F32, &[width, rows]), cache, cache],
                rows,
            ));
            let listed =
                Attention { mask: true, page_size: Some(std::num::NonZeroUsize::MIN), ..Attention::new(0.1) };
            let (mask, list) = ((DType::F16, &[256, rows][..]), (DType::I32, &[256][..]));
            all.push(signature(
                Op::Attention(listed),
                &[(DType::F32, &[width, rows]), cache, cache, mask, list],
                rows,
            ));
        }
        all.extend(layers.map(|(k, n)| linear(rows, k, n)));
        all.extend(W4a8::GROUPS.map(|group| misaligned_w4a8(rows, group)));
        all.extend(
            W4a8::GROUPS
                .into_iter()
                .flat_map(|group| [None, Some(128)].map(|experts| w4a8(rows, group, experts))),
        );
        for &dtype in DType::FLOAT_WEIGHTS.iter().chain(DType::BLOCKS) {
            let table = signature(Op::GetRows, &[(dtype, &[4096, 32000]), (DType::I32, &[rows])], rows);
            let batched =
                signature(Op::MatMul, &[(dtype, &[256, 64, 2]), (DType::F32, &[256, rows, 2, 2])], rows);
            all.extend([
                matmul(dtype, rows, 4096),
                wide_matmul(dtype, rows),
                matmul_id(dtype, rows),
                batched,
                table,
            ]);
        }
        all.push(odd_matmul(rows));
        for (experts, tokens) in [(40, rows), (128, rows), (128, 3 * rows)] {
            all.push(signature(
                Op::MatMul,
                &[(DType::F32, &[2048, experts]), (DType::F32, &[2048, tokens])],
                tokens,
            ));
        }
        let row: (DType, &[usize]) = (DType::F32, &[1281, rows]);
        all.extend([
            signature(Op::Map(Function::Scale { factor: 2.0, offset: 0.0 }), &[row], rows),
            signature(Op::Map(Function::SWIGLU), &[row; 2], rows),
            signature(Op::Copy { to: DType::Q8_0 }, &[(DType::F32, &[128, rows])], rows),
            signature(Op::Reduce(Reduction::Sum), &[row], rows),
            signature(Op::ArgSort { descending: true, count: 8 }, &[row], rows),
            signature(Op::Rope(Rope::new(RopeMode::Halves, 64, 1e4)), &[row, (DType::I32, &[1])], rows),
        ]);
    }
    all
}

#[test]
fn the_shipped_kernels_are_exactly_those_that_some_shape_selects() {
    let signatures = signatures();
    let small_cases = gyre_conformance::cases().into_iter().filter(|case| case.size == Size::Small);
    let of_cases: Vec<_> = small_cases.filter_map(|case| Some(case.problem(1)?.signature)).collect();
    for (name, sm_count) in CARDS {
        let target: Target = name.parse().unwrap();
        // No op selects the kernels with which `gyre bench` measures the roofline.
        let mut selected = BTreeSet::from(["read_memory".to_owned()]);
        selected.extend(gyre_gpu::ops::Peak::available(&target).iter().map(|peak| peak.kernel().name()));
        let cards = [target.clone(), target.without_tensor_cores()];
        let others = cards.iter().filter(|it| it.lacks_tensor_cores()).map(|it| (it, Int8Preference::Auto));
        for (card, preference) in PREFERENCES.map(|it| (&target, it)).into_iter().chain(others) {
            let profile = profile(card, sm_count, preference);
            let kernels =
                signatures.iter().flat_map(|signature| plan(&profile, signature).unwrap().kernels());
            selected.extend(kernels.map(|kernel| kernel.name()));
        }
        for preference in [Int8Preference::Auto, Int8Preference::Dp4a] {
            let vector = profile(&target.with_vector_kernels(), sm_count, preference);
            let all = signatures.iter().filter(|_| vector.target != target);
            selected.extend(all.flat_map(|it| plan(&vector, it).unwrap().kernels()).map(|it| it.name()));
        }
        let mut tuned = profile(&target, sm_count, Int8Preference::Auto);
        tuned.tuned.set_gguf_kernel(DType::Q4_K, 16..=16, Some(GgufKernel::GemvMma));
        selected.extend(
            plan(&tuned, &matmul(DType::Q4_K, 16, 4096)).unwrap().kernels().iter().map(|it| it.name()),
        );
        // A card with no BLAS or no tensor cores refuses these.
        let layers = [16, 32, 64, 384, 4096]
            .into_iter()
            .flat_map(|rows| [DType::Q4_K, DType::Q5_K].map(|queries| mixed_layer(rows, queries)))
            .chain([1, 4, 512].map(gated_halves));
        let profiles = cards.map(|card| profile(&card, sm_count, Int8Preference::Auto));
        let fused =
            layers.flat_map(|layer| profiles.each_ref().map(|profile| plan(profile, &layer))).flatten();
        selected.extend(fused.flat_map(|launcher| launcher.kernels()).map(|kernel| kernel.name()));
        let shipped: BTreeSet<_> = catalog(&target).iter().map(|kernel| kernel.name()).collect();
        // A kernel that a conformance case selects needs no shape here. A rare shape's may be left to the JIT.
        let props = profile(&target, sm_count, Int8Preference::Auto);
        let runnable = of_cases.iter().filter(|signature| !signature.output().is_empty());
        let kernels = runnable.flat_map(|signature| plan(&props, signature)).flat_map(|it| it.kernels());
        selected.extend(kernels.map(|kernel| kernel.name()).filter(|kernel| shipped.contains(kernel)));
        let differing: Vec<_> = selected.symmetric_difference(&shipped).collect();
        assert!(differing.is_empty(), "for {name}, only selected or only shipped: {differing:?}");
    }
}

#[test]
fn a_forced_route_is_the_one_that_is_planned() {
    let hopper: Target = "sm_90a".parse().unwrap();
    let route = |target: &Target, preference| {
        plan(&profile(target, 132, preference), &linear(8104, 3840, 3840)).unwrap().route()
    };
    for (preference, kernel) in
        PREFERENCES.into_iter().zip(["+ int8_wgmma", "+ int8_wgmma", "+ blas", "+ int8_dp4a"])
    {
        assert!(
            route(&hopper, preference).contains(kernel),
            "{preference:?} gives {}",
            route(&hopper, preference)
        );
    }
    assert!(route(&hopper.capped(Some(80)), Int8Preference::Tensor).contains("+ int8_mma"));
}

/// The BLAS leaves its accumulators where the results go.
#[test]
fn the_blas_gets_no_int8_layer_whose_results_may_be_its_residual() {
    let profile = profile(&"gfx1100".parse().unwrap(), 48, Int8Preference::Blas);
    let route = |epilogue, residual: &[(DType, &[usize])]| {
        let layer = Linear { epilogue, convrot: Group::new(4).ok(), ..Linear::PLAIN };
        let inputs = [&[(DType::I8, &[36, 64][..]), (DType::F32, &[36])], residual, &[(DType::F32, &[64])]];
        plan(&profile, &signature(Op::Linear(layer), &inputs.concat(), 1)).unwrap().route()
    };
    assert!(route(Epilogue::Single, &[]).contains("blas"));
    assert!(!route(Epilogue::Residual, &[(DType::F32, &[64])]).contains("blas"));
}

#[test]
fn scratch_is_bounded_and_skinny_shapes_are_split() {
    let hopper: Target = "sm_90a".parse().unwrap();
    for preference in PREFERENCES {
        let profile = profile(&hopper, 132, preference);
        let tall = [
            linear(75600, 5120, 13824),
            linear(149_797, 14336, 8),
            linear(5000, convrot::MAX_DEPTH, 128),
            w4a8(1 << 20, 32, Some(128)),
            matmul(DType::Q4_K, 1 << 20, 14336),
            matmul(DType::F16, 1 << 20, 14336),
            signature(Op::MatMul, &[(DType::F8_E4M3, &[6144, 55296]), (DType::F32, &[6144, 1 << 14])], 0),
            matmul_id(DType::MXFP4, 1 << 20),
            signature(
                Op::Convolution(Convolution { window: Window::new([3, 3, 1]), bias: false }),
                &[(DType::F16, &[3, 3, 1280, 1280]), (DType::F32, &[2048, 2048, 1280])],
                1,
            ),
        ];
        for signature in signatures().iter().chain(&tall) {
            let launcher = plan(&profile, signature).unwrap();
            let (bytes, widened) = (launcher.scratch_bytes(), launcher.route().contains("blas_widen"));
            assert!(
                bytes <= (129 + 128 * usize::from(widened)) << 20,
                "{signature} needs {bytes} bytes with {preference:?}"
            );
        }
        let skinny = plan(&profile, &linear(48, 14336, 1024)).unwrap().route();
        assert!(skinny.ends_with("splits"), "{skinny}");
    }
}

/// The cases let a planner refuse a fused layer, so nothing else notices if these stop being fused.
#[test]
fn the_layers_of_common_models_stream_their_weights_for_a_few_rows() {
    use DType::{F16, F32, Q4_0, Q4_K, Q6_K, Q8_0};
    use gyre_ops::linear::{Epilogue, Linear};

    let gated = Epilogue::Gated(gyre::Unary::Silu);
    for target in ["sm_90a", "sm_80", "sm_86", "sm_120", "sm_61", "gfx906", "gfx1030", "gfx1201"] {
        let profile = profile(&target.parse().unwrap(), 108, Int8Preference::Auto);
        let (gemv, most_rows) =
            if profile.target.caps().has_mma_sync() { ("gemv_mma", 8) } else { ("gemv_fused_dp4a", 4) };
        let route = |epilogue, experts, inputs: &[(DType, &[usize])]| {
            let layer = Linear {
                norm: (epilogue != Epilogue::Residual).then_some(1e-5),
                epilogue,
                experts,
                ..Linear::PLAIN
            };
            let signature = signature(Op::Linear(layer), inputs, 0);
            plan(&profile, &signature).unwrap_or_else(|why| panic!("{signature} on {target}: {why}")).route()
        };
        for (dtype, finer) in [(Q4_K, Q6_K), (Q4_0, Q4_0), (Q8_0, Q8_0), (F16, F16)] {
            for rows in [1, most_rows] {
                let (x, norm, up) =
                    ((F32, &[4096, rows][..]), (F32, &[4096][..]), (dtype, &[4096, 14336][..]));
                let heads =
                    [(dtype, &[4096, 4096][..]), (dtype, &[4096, 1024]), (finer, &[4096, 1024]), x, norm];
                let down = [(finer, &[14336, 4096][..]), (F32, &[14336, rows]), x];
                for (epilogue, inputs) in [
                    (Epilogue::Stacked(3), &heads[..]),
                    (gated, &[up, up, x, norm]),
                    (Epilogue::Residual, &down),
                ] {
                    let route = route(epilogue, false, inputs);
                    assert!(route.contains(gemv) && (rows > 1 || !route.contains('+')), "{route}");
                }
            }
        }
        let (up, x) = ((Q4_K, &[2048, 768, 128][..]), (F32, &[2048][..]));
        assert!(route(gated, true, &[up, up, x, x, (DType::I32, &[8])]).starts_with(gemv));
        assert_eq!(route(Epilogue::Single, false, &[(F32, &[2048, 128]), x, x]), "gemv_small");
    }
}

#[test]
fn a_card_gets_the_gemm_that_its_rates_favour() {
    for (card, q4_k, q6_k) in [
        ("sm_61", "gemm_int8", "gemm_int8"),
        ("sm_75", "gemm_int8", "gemm_int8"),
        ("sm_80", "gemm_int8", "gemm_mma"),
        ("sm_86", "gemm_int8", "gemm_int8"),
        ("sm_90a", "gemm_wgmma", "gemm_wgmma"),
        ("sm_120", "gemm_int8", "gemm_int8"),
        ("gfx1010", "gemm_dp4a", "gemm_dp4a"),
        ("gfx1030", "gemm_int8", "gemm_int8"),
        ("gfx1100", "gemm_mma", "gemm_mma"),
        ("gfx1201", "gemm_mma", "gemm_mma"),
        ("gfx90a", "gemm_int8", "gemm_int8"),
        ("gfx942", "gemm_mma", "gemm_mma"),
    ] {
        let profile = profile(&card.parse().unwrap(), 48, Int8Preference::Auto);
        let file = |dtype| plan(&profile, &wide_matmul(dtype, 512)).unwrap().kernels().pop().unwrap().file;
        assert_eq!([DType::Q4_K, DType::Q6_K].map(file), [q4_k, q6_k], "on {card}");
    }
}

#[test]
fn narrow_weights_get_tensor_cores_or_else_the_blas() {
    for (card, fp8, grouped) in [
        ("sm_75", "gemm_mma", "gemm_int8"),
        ("sm_80", "blas_widen", "gemm_int8"),
        ("sm_89", "gemm_mma", "gemm_int8"),
        ("sm_90a", "gemm_wgmma", "gemm_int8"),
        ("gfx1030", "blas_widen", "gemm_dp4a"),
        ("gfx1100", "blas_widen", "gemm_int8"),
    ] {
        let profile = profile(&card.parse().unwrap(), 48, Int8Preference::Auto);
        let file = |signature| plan(&profile, &signature).unwrap().kernels().pop().unwrap().file;
        let files = [wide_matmul(DType::F8_E4M3, 512), wide_matmul(DType::F8_E5M2, 512), w4a8(512, 64, None)];
        assert_eq!(files.map(file), [fp8, fp8, grouped], "on {card}");
        assert_eq!(file(wide_matmul(DType::F8_E4M3, 4128)) == "blas_widen", card != "sm_75", "on {card}");
    }
}
