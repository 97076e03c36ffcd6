//! Cases for the elementwise ops.

use super::*;

const CLAMPED: Function = Function::ClampedSwiGlu { sharpness: 1.702, limit: 2.0, offset: 1.0 };

pub fn add(list: &mut List) {
    functions(list);
    layouts(list);
    broadcasts(list);
    positions(list);
    for x in [Dense.of(F32, [68, 3, 1, 1]), Gaps(1).of(BF16, [37, 3, 1, 1])] {
        // From below E4M3's least value to beyond its largest.
        let (op, result) = (Op::Copy { to: F8_E4M3 }, Dense.of(F8_E4M3, x.shape()));
        list.strided(Small, x, (op, result), move |rng| {
            vec![holding(x, &random::values(x.values(), || (rng.f32() - 0.5) * 2_f32.powi(rng.i32(-10..12))))]
        });
    }
    for (size, [width, used, tokens], experts) in
        [(Small, [36, 4, 3], 8), (Small, [1, 4, 2], 3), (Medium, [2880, 4, 128], 32)]
    {
        let x = Dense.of(F32, [width, used, tokens, 1]);
        list.strided(size, "with bad ids", (Op::AddRows, x), move |rng| {
            let ids = random::values(used * tokens, || rng.i32(-1..=experts) as f32);
            let table = filled(rng, Dense.of(F32, [width, experts as usize, 1, 1]));
            vec![filled(rng, x), table, holding(Gaps(5).of(I32, [used, tokens, 1, 1]), &ids)]
        });
    }
}

fn functions(list: &mut List) {
    let others = [
        Function::Clamp { low: -0.5, high: 2.0 },
        Function::Fill(-7.5),
        Function::Add,
        Function::Sub,
        Function::Mul,
        Function::Div,
        Function::Gated(Unary::Gelu),
        Function::Gated(Unary::Relu),
        CLAMPED,
        Function::Situ { gate_cap: 4.0, cap: 1.5 },
        Function::LeakyRelu { slope: 0.1 },
        Function::Xielu { alpha_n: 0.8, alpha_p: 1.3, beta: 0.5, epsilon: -1e-6 },
    ];
    // Rows of very different sizes, since each is verified relative to its largest value.
    const ROW_SCALES: [f32; 4] = [1e-4, 0.2, 1.0, 3.0];
    for function in Unary::ALL.map(Function::Unary).into_iter().chain(others) {
        let desc = Dense.of(F32, [68, ROW_SCALES.len(), 1, 1]);
        let needs_positive = matches!(function, Function::Unary(Unary::Log | Unary::Sqrt));
        list.strided(Small, format!("{function:?}"), (Op::Map(function), desc), move |rng| {
            let mut x = random::activations(rng, desc.values());
            for (at, x) in x.iter_mut().enumerate() {
                *x = ROW_SCALES[at / desc.width()] * if needs_positive { x.abs() + 0.01 } else { *x };
            }
            [holding(desc, &x), filled(rng, desc)][..function.arity()].to_vec()
        });
    }
    for unary in [Unary::Sin, Unary::Cos] {
        let desc = Dense.of(F32, [1100, 2, 1, 1]);
        list.strided(
            Small,
            format!("{unary:?} of many turns"),
            (Op::Map(Function::Unary(unary)), desc),
            move |rng| {
                vec![holding(
                    desc,
                    &random::values(desc.values(), || (rng.f32() - 0.5) * 10_f32.powi(rng.i32(1..9))),
                )]
            },
        );
    }
}

fn positions(list: &mut List) {
    for count in [3, 2100] {
        let op = Op::Map(Function::Arange { start: -2.5, step: 0.3, count });
        list.strided(Small, "from -2.5", (op, Dense.of(F32, [count, 1, 1, 1])), |_| Vec::new());
    }
    for (dtype, width, layout) in
        [(F32, 38, Dense), (F16, 8, Gaps(4)), (BF16, 5, Transposed), (F32, 1, Dense)]
    {
        let triangles =
            [0, 1, 2, 3].map(|kind| Function::Triangle { upper: kind < 2, diagonal: kind % 2 == 0 });
        for function in triangles.into_iter().chain([Function::Diagonal]) {
            let x = layout.of(dtype, [width, if function == Function::Diagonal { 1 } else { width }, 2, 2]);
            let result = Dense.of(dtype, [width, width, 2, 2]);
            list.strided(Small, format!("{function:?}"), (Op::Map(function), result), move |rng| {
                vec![filled(rng, x)]
            });
        }
    }
    for (dtype, shape, layout, offset) in [
        (F32, [8, 3, 2, 1], Dense, 16),
        (F32, [5, 4, 1, 2], Transposed, 28),
        (I32, [12, 1, 3, 1], Gaps(1), 48),
    ] {
        let (x, y) = (Dense.of(dtype, [12, 5, 3, 2]), layout.of(dtype, shape));
        let [_, strides @ ..] = x.strides();
        let acc = (dtype != I32).then_some(Function::Acc { offset, strides });
        for function in [Function::Set { offset, strides }].into_iter().chain(acc) {
            list.strided(Small, format!("of {y}"), (Op::Map(function), x), move |rng| {
                vec![filled(rng, x), filled(rng, y)]
            });
        }
    }
}

fn layouts(list: &mut List) {
    for (size, dtype, shape, from, to) in [
        (Small, F32, [1028, 3, 1, 1], Dense, Dense),
        (Small, F32, [37, 5, 1, 1], Dense, Dense),
        (Small, F32, [16, 3, 2, 4], Gaps(8), Dense),
        (Small, F32, [12, 4, 3, 2], Gaps(3), Gaps(3)),
        (Small, F32, [8, 4, 3, 2], Transposed, Permuted),
        (Small, F16, [24, 4, 3, 2], Permuted, Permuted),
        (Small, BF16, [7, 4, 3, 2], Dense, Transposed),
        (Small, F32, [0, 4, 1, 1], Dense, Dense),
        (Medium, F32, [64, 65536, 1, 1], Gaps(4), Dense),
        (Medium, F32, [1, 1, 524_281, 1], Gaps(1), Dense),
    ] {
        let (label, result) = (format!("{from:?}, {to:?}"), to.of(dtype, shape));
        for function in [Function::Scale { factor: 0.3, offset: -1.5 }, Function::SWIGLU] {
            list.strided(size, &label, (Op::Map(function), result), move |rng| {
                (0..function.arity()).map(|_| filled(rng, from.of(dtype, shape))).collect()
            });
        }
        let (swapped, whole) = (shape[1] == 4, [2 * shape[0] + shape[0] % 2, shape[1], shape[2], shape[3]]);
        let op = Op::MapHalves { function: CLAMPED, swapped };
        list.strided(size, format!("split, {label}"), (op, result), move |rng| {
            vec![filled(rng, from.of(dtype, whole))]
        });
    }
}

fn broadcasts(list: &mut List) {
    for (size, shape, repeated, dtype, layout) in [
        (Small, [40, 3, 2, 2], [40, 1, 1, 1], F32, Dense),
        (Small, [40, 3, 2, 2], [1, 3, 2, 1], F32, Gaps(2)),
        (Small, [40, 3, 2, 2], [1, 1, 1, 1], F16, Dense),
        (Small, [8, 6, 4, 4], [4, 3, 2, 2], F16, Gaps(4)),
        (Small, [9, 6, 4, 4], [3, 2, 2, 2], F32, Transposed),
        (Medium, [4096, 512, 1, 1], [4096, 1, 1, 1], F32, Dense),
        (Medium, [2048, 8, 128, 1], [1, 8, 128, 1], F32, Dense),
    ] {
        let (x, y) = (Dense.of(F32, shape), layout.of(dtype, repeated));
        list.strided(size, format!("by {y}"), (Op::Map(Function::Mul), x), move |rng| {
            vec![filled(rng, x), filled(rng, y)]
        });
    }
}
