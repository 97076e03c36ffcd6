//! Cases for the ops that only the fusion passes make, except the linear layer.

use gyre_ops::pointwise::{Indexer, Output, Term};

use super::*;
use crate::problem::data::floats;

pub fn add(list: &mut List) {
    add_int8_epilogues(list);
    add_rope_caches(list);
    add_moe_top_k(list);
    add_pointwise(list);
}

fn add_int8_epilogues(list: &mut List) {
    // Each part alone and all together. Only the CPU fuses an epilogue into a GEMV, or with an odd N.
    for (size, shape @ [m, _, n], parts) in [
        (Small, [3, 256, 37], "factor shift gate residual"),
        (Small, [21, 128, 24], "gate"),
        (Small, [21, 128, 24], "factor"),
        (Small, [21, 128, 24], "shift"),
        (Small, [17, 4096, 20], "gate residual"),
        (Small, [65, 320, 136], "factor shift gate residual"),
        (Small, [2, 128, 24], "nibbles factor shift gate residual"),
        (Small, [37, 128, 24], "codebook gate residual"),
        (Medium, [1035, 2688, 2008], "factor shift gate residual"),
        (Medium, [4128, 3840, 3840], "residual"),
    ] {
        let (op, format) = match parts.split(' ').next() {
            Some("nibbles") => ("matmul_int4", WeightFormat::Int4),
            Some("codebook") => ("matmul_int4", WeightFormat::Codebook),
            _ => ("matmul_int8", WeightFormat::Int8),
        };
        let layer = Linear::new(shape, 64).with_format(format);
        list.problem(size, format!("{op}_epilogue {}, {parts}", label(shape)), move |rng| {
            let [factor, shift, gate, residual] =
                ["factor", "shift", "gate", "residual"].map(|part| parts.contains(part));
            let op = Int8Epilogue {
                group: Group::new(64).ok(),
                scales: layer.scales,
                factor: factor.then_some(-0.3),
                shift,
                gate,
                residual,
            };
            let Problem { signature, inputs, .. } = layer.problem(rng)?;
            let mut inputs: Vec<_> = signature.inputs().iter().copied().zip(inputs).collect();
            for (_, rows) in [(shift, 1), (gate, 1), (residual, m)].into_iter().filter(|it| it.0) {
                inputs.push(floats(rng, &[n, rows])?);
            }
            Problem::new(Op::Int8Epilogue(op), inputs, None)
        });
    }
}

fn add_rope_caches(list: &mut List) {
    let op = |mode, pairs, divisors, norm| RopeCache { rope: Rope::new(mode, pairs, 5e5), divisors, norm };
    for (size, op, [width, heads, key_heads, tokens], cache_type, index_type) in [
        (Small, op(RopeMode::Adjacent, 32, true, None), [64, 7, 3, 1], F16, I64),
        (Small, op(RopeMode::Halves, 12, false, Some(1e-2)), [80, 3, 1, 6], F32, I32),
        (Small, op(RopeMode::Interleaved([8, 5, 4, 3]), 24, true, Some(1e-6)), [48, 2, 2, 5], BF16, I64),
        (Medium, op(RopeMode::Halves, 64, false, Some(1e-6)), [128, 32, 8, 512], F16, I64),
    ] {
        let make = move |rng: &mut Rng| {
            let (value_width, height) = (width * key_heads + 5, 2 * tokens + 3);
            let count = tokens * if op.rope.mode.sections().is_some() { 4 } else { 1 };
            // The three are views of one stacked result in a real graph, so their rows have gaps.
            let shapes =
                [[width, heads, tokens, 1], [width, key_heads, tokens, 1], [value_width, tokens, 1, 1]];
            let mut inputs = shapes.map(|shape| filled(rng, Gaps(3).of(F32, shape))).to_vec();
            inputs.push(holding(
                Dense.of(I32, [count, 1, 1, 1]),
                &random::values(count, || rng.u32(..1 << 20) as f32),
            ));
            let divisors = random::values(op.rope.pairs as usize, || 1.0 + 7.0 * rng.f32());
            inputs.extend(op.divisors.then(|| holding(Dense.of(F32, [divisors.len(), 1, 1, 1]), &divisors)));
            for _ in (0..2).filter(|_| op.norm.is_some()) {
                inputs.push(floats(rng, &[width])?);
            }
            inputs.extend(
                [(); 2].map(|()| row_indices(rng, Dense.of(index_type, [tokens, 1, 1, 1]), height, false)),
            );
            inputs.extend(
                [width * key_heads, value_width]
                    .map(|width| poisoned(Gaps(2).of(cache_type, [width, height, 1, 1]))),
            );
            Problem::new(Op::RopeCache(op), inputs, None)
        };
        let name = format!(
            "rope_cache {:?}, {tokens} tokens, heads {heads}/{key_heads}x{width}, to {cache_type}",
            op.rope.mode
        );
        list.problem(size, &name, make);
        list.stateful(size, &name, make);
    }
}

fn add_moe_top_k(list: &mut List) {
    for (size, experts, used, tokens, sigmoid, normalize) in [
        (Small, 128, 8, 1, false, Some([6e-5, f32::INFINITY])),
        (Small, 137, 6, 5, true, Some([0.0, 4.0])),
        (Small, 4, 4, 3, false, None),
        (Small, 512, 32, 2, true, None),
        (Medium, 256, 8, 4096, false, Some([f32::NEG_INFINITY, f32::INFINITY])),
    ] {
        let has_bias = sigmoid && normalize.is_some();
        let function = if has_bias {
            "sigmoid and a bias"
        } else if sigmoid {
            "sigmoid"
        } else {
            "softmax"
        };
        list.problem(
            size,
            format!("routing {tokens} tokens, top {used} of {experts} by {function}"),
            move |rng| {
                // Pairs of logits are equal, and the pairs are far enough apart that no rounding changes their order.
                let mut logits: Vec<f32> = (0..experts * tokens)
                    .map(|at| 16.0 * (at % experts / 2) as f32 / experts as f32 - 4.0)
                    .collect();
                logits.chunks_exact_mut(experts).for_each(|row| rng.shuffle(row));
                // The ids take the place of the first columns of a full sort.
                let outputs =
                    [Dense.of(F32, [used, tokens, 1, 1]), Gaps(experts - used).of(I32, [used, tokens, 1, 1])];
                let mut inputs = vec![holding(Dense.of(F32, [experts, tokens, 1, 1]), &logits)];
                // Every third expert comes before all the others.
                let bias: Vec<f32> = (0..experts).map(|expert| f32::from(expert % 3 == 0)).collect();
                inputs.extend(has_bias.then(|| holding(Dense.of(F32, [experts, 1, 1, 1]), &bias)));
                Problem::with_outputs(
                    Op::MoeTopK(MoeTopK { sigmoid, normalize, bias: has_bias }),
                    inputs,
                    &outputs,
                )
            },
        );
    }
}

/// Indexes a matrix, or broadcasts a row, over a grid of two axes.
fn indexer(desc: &TensorDesc) -> Indexer {
    let mut indexer = Indexer::default();
    indexer.strides[..desc.rows().min(2)].copy_from_slice(&desc.strides()[..desc.rows().min(2)]);
    indexer
}

/// Terms 0 to 2 load an F32 matrix, an F32 row and an F16 matrix with gaps, and `terms` follow them. Each output is
/// a term and its tensor, and is packed if that is I8.
fn pointwise(
    rng: &mut Rng,
    shape: [usize; 4],
    terms: &[Term],
    outputs: &[(usize, TensorDesc)],
) -> Result<Problem, Refusal> {
    let descs = [Dense.of(F32, shape), Dense.of(F32, [shape[0], 1, 1, 1]), Gaps(4).of(F16, shape)];
    let loads = descs.iter().enumerate().map(|(input, desc)| Term::Load { input, indexer: indexer(desc) });
    let output = |&(term, desc): &(usize, TensorDesc)| match desc.dtype() {
        I8 => Output::Pack { term, group: Group::ALL[2] },
        _ => Output::Store { term, indexer: indexer(&desc) },
    };
    let expression = Pointwise {
        axes: shape[..2].to_vec(),
        row_axes: 1,
        terms: loads.chain(terms.iter().copied()).collect(),
        outputs: outputs.iter().map(output).collect(),
    };
    let signature =
        Signature::of_expression(expression, descs.into(), outputs.iter().map(|it| it.1).collect())?;
    Ok(Problem { signature, inputs: descs.map(|desc| filled(rng, desc).1).into(), view: None })
}

fn add_pointwise(list: &mut List) {
    let map = |function, x, y| Term::Map { function, x, y };
    let residual = [map(Function::Mul, 0, 1), map(Function::Add, 3, 2)];
    let rms_norm = [Term::InverseRms { x: 4, epsilon: 1e-6 }, map(Function::Mul, 4, 5)];
    let layer_norm = [
        Term::Mean { x: 4 },
        map(Function::Sub, 4, 5),
        Term::InverseRms { x: 6, epsilon: 1e-6 },
        map(Function::Mul, 6, 7),
        map(Function::Gated(Unary::Gelu), 8, 1),
    ];
    for (size, width, rows) in [(Small, 192, 5), (Medium, 3840, 1035)] {
        let shape = [width, rows, 1, 1];
        let (dense, packed) =
            (Dense.of(F32, shape), Packed { depth: width, rows }.desc().expect("it is small"));
        for (what, terms, outputs) in [
            (
                "a gated residual, and its rounded transpose",
                &[Term::Round { to: BF16, x: 4 }][..],
                vec![(4, dense), (5, Transposed.of(F32, shape))],
            ),
            (
                "an RMS norm, and the residual before it",
                &rms_norm,
                vec![(6, dense), (4, dense), (3, Gaps(8).of(F16, shape))],
            ),
            ("a layer norm and GEGLU", &layer_norm, vec![(9, Dense.of(BF16, shape))]),
            ("packed activations, and the residual before them", &[], vec![(4, packed), (4, dense)]),
        ] {
            let terms = [&residual, terms].concat();
            list.problem(size, format!("formula {rows}x{width}: {what}"), move |rng| {
                pointwise(rng, shape, &terms, &outputs)
            });
        }
    }
}
