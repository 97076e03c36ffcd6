//! Cases for the fused linear layer.

use gyre_ops::Unary::{Gelu, Silu};
use gyre_ops::linear::Epilogue::{Gated, Residual, Single, Stacked};

use super::matmul::weight_types;
use super::*;

pub fn add(list: &mut List) {
    add_epilogues(list);
    add_edges(list);
    add_few_rows(list);
    add_written_weights(list);
    add_experts(list);
    add_models(list);
}

pub(super) fn name(layer: &FusedLayer) -> String {
    let matrices: Vec<_> = layer.matrices.iter().map(|(dtype, n)| format!("{dtype} {n}")).collect();
    let mut name = format!("linear {}x{} by {}", layer.m, layer.k, matrices.join(" and "));
    let epilogue = match layer.epilogue {
        Single | Stacked(_) => None,
        Residual => Some("residual".into()),
        Gated(function) => Some(format!("gated by {function:?}").to_lowercase()),
    };
    let experts = layer.experts.map(|Experts { count, used, .. }| format!("{used} of {count} experts"));
    let word = |is_used: bool, word: &str| is_used.then(|| word.to_owned());
    let parts = [
        word(layer.norm, "norm"),
        word(layer.bias, "bias"),
        epilogue,
        word(layer.is_clamped, "clamped"),
        experts,
    ];
    for part in parts.into_iter().flatten() {
        name = format!("{name}, {part}");
    }
    name
}

pub(super) fn add_layer(list: &mut List, size: Size, layer: FusedLayer) {
    list.problem(size, name(&layer), move |rng| layer.problem(rng));
}

fn add_epilogues(list: &mut List) {
    for dtype in weight_types() {
        // Rows that end within a pipeline stage, and whose starts are not aligned alike.
        let k = |values: usize| values.next_multiple_of(dtype.block_values().max(64));
        for (what, layer) in [
            ("decode, residual", FusedLayer::new(1, k(2100), &[(dtype, 24)], Residual)),
            ("decode, gated", FusedLayer::new(1, k(192), &[(dtype, 24); 2], Gated(Silu))),
            ("a small batch", FusedLayer::new(2 + dtype.id() as usize % 7, k(320), &[(dtype, 24)], Residual)),
            ("prefill, gated", FusedLayer::new(19, ragged(dtype, 96), &[(dtype, 21); 2], Gated(Silu))),
        ] {
            list.problem(Small, format!("linear by {dtype} in {what}"), move |rng| layer.problem(rng));
        }
    }
    add_layer(list, Small, FusedLayer::new(3, 256, &[(Q4_K, 21); 2], Gated(Silu)));
    for rows in [1, 5, 13, 35] {
        let mut add = |matrices: &[(DType, usize)], epilogue: Epilogue, norm, bias| {
            let layer = FusedLayer::new(rows, 512, matrices, epilogue);
            add_layer(list, Small, FusedLayer { norm, bias, ..layer });
        };
        add(&[(Q4_K, 33), (Q5_K, 7), (Q6_K, 20)], Stacked(3), true, true);
        add(&[(F16, 17), (Q8_0, 9)], Stacked(2), false, false);
        add(&[(Q4_0, 19), (Q8_0, 19)], Gated(Gelu), true, true);
        add(&[(Q4_0, 19); 2], Gated(Gelu), true, true);
        add(&[(BF16, 19); 2], Gated(Silu), true, true);
        add(&[(Q6_K, 36)], Residual, false, true);
        add(&[(F16, 37)], Residual, true, false);
        add(&[(F32, 12)], Single, true, false);
        let layer = FusedLayer::new(rows, 512, &[(Q5_K, 19); 2], Gated(Silu));
        add_layer(list, Small, FusedLayer { is_clamped: true, ..layer });
    }
}

fn enlarge(factors: &mut [f32]) {
    factors.iter_mut().for_each(|factor| *factor *= 2.0_f32.powi(24));
}

fn add_edges(list: &mut List) {
    // More activations than shared memory holds at once, and more results than a CTA has threads.
    add_layer(list, Small, FusedLayer { bias: true, ..FusedLayer::new(12, 4352, &[(Q6_K, 24)], Residual) });
    for (index, &dtype) in DType::BLOCKS.iter().enumerate() {
        for most in [8, 16, 32] {
            let (rows, k) = (most - index % (most / 2), ragged(dtype, 20_000).next_multiple_of(64));
            let layer = FusedLayer::new(rows, k, &[(dtype, 200)], Residual);
            let name = format!("linear by {dtype} with up to {most} long rows");
            list.problem(Medium, name, move |rng| layer.problem(rng));
        }
    }
    add_layer(list, Small, FusedLayer::new(16, 2112, &[(F16, 18)], Single).with_norm());
    add_layer(list, Small, FusedLayer::new(9, 256, &[(Q8_0, 3000), (Q4_0, 40)], Stacked(2)));
    // Just large enough for a card to offer the matmuls to its BLAS.
    for (dtype, matrices, epilogue) in [(F16, 3, Stacked(3)), (BF16, 2, Gated(Gelu)), (F16, 1, Residual)] {
        let layer = FusedLayer::new(33, 264, &vec![(dtype, 124); matrices], epilogue);
        add_layer(list, Small, FusedLayer { bias: dtype == F16, ..layer });
    }
    for (matrices, epilogue) in
        [([(F8_E4M3, 124); 2], Gated(Silu)), ([(F8_E5M2, 124), (F8_E5M2, 128)], Stacked(2))]
    {
        add_layer(list, Small, FusedLayer { bias: true, ..FusedLayer::new(33, 272, &matrices, epilogue) });
    }
    let layer = FusedLayer::new(33, 264, &[(F16, 124), (F16, 128)], Stacked(2));
    list.problem(Small, format!("{}, beyond the range of f16", name(&layer)), move |rng| {
        Ok(layer.problem(rng)?.edited(3, enlarge))
    });
    for rows in [1, 6, 33] {
        let layer = FusedLayer::new(rows, 256, &[(Q4_K, 40)], Residual);
        list.add(Small, format!("{}, in place", name(&layer)), move |rng| layer.problem(rng), in_place_too);
        let layer =
            FusedLayer { norm: true, bias: true, ..FusedLayer::new(rows, 256, &[(Q8_0, 9)], Residual) };
        list.problem(Small, format!("{}, padded and misaligned", name(&layer)), move |rng| {
            let padded = layer.problem(rng)?.viewed(0, Gaps(1))?.viewed(1, Gaps(3))?.viewed(4, Gaps(2))?;
            (1..6).try_fold(padded.misaligned(0, 2)?, |problem, operand| problem.misaligned(operand, 4))
        });
        let layer = FusedLayer::new(rows, 256, &[(Q4_K, 16), (Q6_K, 16)], Stacked(2));
        list.problem(Small, format!("{}, beyond the range of f16", name(&layer)), move |rng| {
            Ok(layer.problem(rng)?.edited(3, enlarge))
        });
    }
    for rows in [1, 16, 64] {
        let layer = FusedLayer::new(rows, 4096, &[(Q4_K, 1024); 2], Gated(Silu));
        list.deterministic(Medium, &name(&layer), 1 << 21, move |rng| layer.problem(rng));
    }
}

/// Up to four rows, which a GPU without tensor cores takes in one launch.
fn add_few_rows(list: &mut List) {
    let full = |layer| FusedLayer { norm: true, bias: true, ..layer };
    add_layer(list, Small, full(FusedLayer::new(3, 512, &[(Q4_K, 33), (Q5_K, 7), (Q6_K, 20)], Stacked(3))));
    // More activations than shared memory holds at once.
    add_layer(list, Small, full(FusedLayer::new(4, 14336, &[(Q4_K, 5); 2], Gated(Silu))));
    add_layer(list, Small, full(FusedLayer::new(4, 4160, &[(BF16, 9)], Residual)));
    // On a small card, more results than a CTA has threads.
    add_layer(list, Small, full(FusedLayer::new(1, 64, &[(Q8_0, 4501)], Residual)));
    let layer = FusedLayer::new(2, 256, &[(Q4_0, 601)], Residual);
    list.problem(Small, format!("{}, padded", name(&layer)), move |rng| {
        layer.problem(rng)?.viewed(0, Gaps(1))?.viewed(1, Gaps(4))?.viewed(2, Gaps(3))
    });
}

/// A cache, or any result, can be a matmul's first operand, which a GPU must then not prefetch under PDL.
fn add_written_weights(list: &mut List) {
    let int8 = [1, 16, 40].map(|rows| (I8, rows, 8192));
    for (dtype, rows, n) in
        [(Q4_K, 1, 8192), (Q4_K, 24, 8192), (F16, 4, 4096), (F32, 1, 2048)].into_iter().chain(int8)
    {
        let layer = FusedLayer::new(rows, 4096, &[(dtype, n)], Residual);
        list.check(
            Medium,
            format!("{}, whose weights the step before writes", name(&layer)),
            move |device, rng| {
                let problem = valid(layer.problem(rng));
                let (source, loaded) = (Loaded::new(device, &problem)?.step, Loaded::new(device, &problem)?);
                let (desc, weights) = (problem.signature.inputs()[0], loaded.step.inputs()[0].clone());
                weights.buffer.fill(weights.offset, desc.span(), POISON)?;
                let copy = Signature::new(Op::Copy { to: dtype }, vec![desc], desc)
                    .and_then(|copy| device.plan(&copy));
                let copy =
                    Step::new(copy.map_err(Failure::Refused)?, source.inputs()[..1].to_vec(), weights)?;
                let mut queue = device.open_queue()?;
                queue.run(&[source, copy, loaded.step.clone()])?;
                queue.synchronize()?;
                loaded.verify(&problem).map(|()| route(&loaded))
            },
        );
    }
}

fn add_experts(list: &mut List) {
    let mut add = |size, tokens, k, matrices: &[(DType, usize)], [count, used]: [usize; 2]| {
        // Only gpt-oss has its experts in MXFP4, and it has biases and clamps.
        let (gated, bias) = (matrices.len() == 2, matrices[0].0 == MXFP4);
        let layer = FusedLayer {
            bias,
            is_clamped: bias && gated,
            experts: Some(Experts { count, used, share_input: gated }),
            ..FusedLayer::new(tokens, k, matrices, if gated { Gated(Silu) } else { Single })
        };
        list.problem(size, name(&layer), move |rng| {
            let problem = layer.problem(rng)?;
            let ids = problem.inputs.len() - 1;
            problem
                .edited(ids, |ids| ids[1..3].copy_from_slice(&[-1, count as i32]))
                .viewed(ids, Gaps(count - used))
        });
    };
    for tokens in [1, 2, 20] {
        add(Small, tokens, 256, &[(Q4_K, 19); 2], [5, 4]);
        add(Small, tokens, 256, &[(Q6_K, 24)], [5, 4]);
        add(Small, tokens, 192, &[(F16, 9); 2], [5, 4]);
        add(Small, tokens, 320, &[(MXFP4, 24); 2], [5, 4]);
        add(Small, tokens, 320, &[(MXFP4, 40)], [5, 4]);
    }
    // gpt-oss-20b's, with fewer outputs.
    for tokens in [1, 16, 256] {
        add(Medium, tokens, 2880, &[(MXFP4, 320); 2], [32, 4]);
        add(Medium, tokens, 2880, &[(MXFP4, 320)], [32, 4]);
    }
    // Qwen3-30B-A3B's.
    for tokens in [1, 4, 16, 256] {
        add(Medium, tokens, 2048, &[(Q4_K, 768); 2], [128, 8]);
        add(Medium, tokens, 768, &[(Q6_K, 2048)], [128, 8]);
    }
}

/// The layers of Llama-3-8B in its usual mixes of types, and the router of Qwen3-30B-A3B.
fn add_models(list: &mut List) {
    let mixes: [(_, _, &[usize]); 6] = [
        (Q4_K, Q6_K, &[1, 4, 8, 16, 32, 64, 512]),
        (Q4_0, Q4_0, &[1, 7]),
        (Q8_0, Q8_0, &[1, 12, 130]),
        (F16, F16, &[1, 9, 130]),
        (Q5_K, Q6_K, &[1, 3]),
        (BF16, BF16, &[2]),
    ];
    for (dtype, finer, row_counts) in mixes {
        for &rows in row_counts {
            FusedLayer::llama(rows, dtype, finer)
                .into_iter()
                .for_each(|layer| add_layer(list, Medium, layer));
        }
    }
    // More results than a CTA's epilogue handles at once.
    add_layer(list, Medium, FusedLayer::new(1, 2048, &[(Q6_K, 151_936)], Single).with_norm());
    for rows in [1, 16, 512] {
        add_layer(list, Medium, FusedLayer::new(rows, 2048, &[(F32, 128)], Single).with_norm());
    }
}
