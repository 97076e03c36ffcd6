//! Cases for the fused linear layer with INT8 ConvRot weights, and for such experts.

use gyre_ops::Int8Glu;
use gyre_ops::Unary::{Gelu, Silu};
use gyre_ops::linear::Epilogue::{Gated, Residual, Single, Stacked};

use super::linear::{add_layer, name};
use super::*;

pub fn add(list: &mut List) {
    add_dense(list);
    add_packed_glu(list);
    add_experts(list);
}

fn add_packed_glu(list: &mut List) {
    for (size, shape, function, bias) in [
        (Small, [3, 192, 38], Gelu, true),
        (Small, [33, 4096, 20], Silu, false),
        (Small, [70, 192, 70], Silu, true),
        (Medium, [1035, 3840, 10240], Silu, false),
    ] {
        list.problem(size, format!("matmul_int8_glu {} {function:?}", label(shape)), move |rng| {
            let ([m, k, n], layer) = (shape, Linear { packed: true, bias, ..Linear::new(shape, 64) });
            let mut inputs = Vec::new();
            for is_up in [false, true] {
                // Results near 1 reach the curved part of the GLU.
                let shrink =
                    |scales: &mut [f32]| scales.iter_mut().for_each(|it| *it *= 8.0 / (k as f32).sqrt());
                let problem = layer.problem(rng)?.edited(Linear::SCALES, shrink);
                let mut own: Vec<Input> =
                    problem.signature.inputs().iter().copied().zip(problem.inputs).collect();
                if is_up {
                    own.remove(Linear::ACTIVATIONS);
                }
                inputs.extend(own);
            }
            Problem::new(Op::Int8Glu(Int8Glu { function }), inputs, Some([n, m, 1, 1]))
        });
    }
}

fn add_dense(list: &mut List) {
    // Both GEMVs, a GEMM that splits K, and one that has several tiles of rows.
    for (rows, k) in [(1, 2112), (3, 192), (21, 1088), (33, 4096), (70, 192)] {
        let mut add = |matrices: &[(DType, usize)], epilogue: Epilogue, norm, bias| {
            add_layer(list, Small, FusedLayer { norm, bias, ..FusedLayer::new(rows, k, matrices, epilogue) });
        };
        add(&[(I8, 33), (I8, 7), (I8, 20)], Stacked(3), true, true);
        add(&[(I8, 66), (I8, 40)], Stacked(2), false, false);
        add(&[(I8, 38); 2], Gated(Gelu), true, true);
        add(&[(I8, 70); 2], Gated(Silu), false, false);
        let layer = FusedLayer { bias: true, ..FusedLayer::new(rows, k, &[(I8, 36)], Residual) };
        list.add(Small, format!("{}, in place", name(&layer)), move |rng| layer.problem(rng), in_place_too);
    }
    // Each height of the GEMV's tiles, a row that registers do not hold, and more results than it has threads.
    for (k, n) in [(64, 100), (768, 50), (16640, 20)] {
        add_layer(list, Small, FusedLayer::new(1, k, &[(I8, n)], Single));
    }
    add_layer(list, Small, FusedLayer::new(1, 4352, &[(I8, 9)], Single).with_norm());
    add_layer(list, Medium, FusedLayer::new(1, 2048, &[(I8, 151_936)], Single).with_norm());
    // Rows that neither the GEMV nor TMA can read.
    for rows in [1, 9] {
        add_layer(list, Small, FusedLayer::new(rows, 36, &[(I8, 18); 2], Gated(Silu)));
    }
    for rows in [1, 2, 24, 64, 130, 512] {
        FusedLayer::llama(rows, I8, I8).into_iter().for_each(|layer| add_layer(list, Medium, layer));
    }
}

fn add_experts(list: &mut List) {
    let mut add = |size, tokens, [k, n]: [usize; 2], [count, used]: [usize; 2], is_gated, share_input| {
        let (matrices, epilogue) = if is_gated { (2, Gated(Silu)) } else { (1, Single) };
        let layer = FusedLayer {
            experts: Some(Experts { count, used, share_input }),
            ..FusedLayer::new(tokens, k, &vec![(I8, n); matrices], epilogue)
        };
        let name = if is_gated { name(&layer) } else { name(&layer).replacen("linear", "matmul_id_int8", 1) };
        list.problem(size, name, move |rng| {
            let ids = matrices + 1 + usize::from(layer.norm);
            let problem =
                layer.problem(rng)?.edited(ids, |ids| ids[..2].copy_from_slice(&[-1, count as i32]));
            problem.viewed(ids, Gaps(count - used))
        });
    };
    for (tokens, experts) in [(1, [5, 4]), (2, [32, 3]), (3, [5, 4]), (90, [4, 3])] {
        add(Small, tokens, [256, 38], experts, true, true);
        add(Small, tokens, [192, 135], experts, false, false);
        add(Small, tokens, [64, 24], experts, false, true);
    }
    // Qwen3-30B-A3B's, and few experts with many rows each.
    for tokens in [1, 4, 8, 512] {
        add(Medium, tokens, [2048, 768], [128, 8], true, true);
        add(Medium, tokens, [768, 2048], [128, 8], false, false);
    }
    add(Medium, 500, [1024, 2048], [8, 2], true, true);
    // More rows than one pass takes.
    add(Medium, 7000, [2048, 32], [16, 8], false, true);
}
