//! Cases for outer products, triangular systems and the count of equal values.

use super::*;

pub fn add(list: &mut List) {
    for (size, a, b) in [
        (Small, Dense.of(F32, [70, 19, 2, 1]), Dense.of(F32, [67, 19, 4, 2])),
        (Small, Gaps(3).of(F32, [33, 530, 1, 2]), Transposed.of(F32, [5, 530, 1, 2])),
        (Small, Permuted.of(F32, [20, 1, 3, 1]), Gaps(1).of(F32, [1, 1, 3, 1])),
        (Medium, Dense.of(F32, [1024, 512, 2, 1]), Transposed.of(F32, [768, 512, 2, 1])),
    ] {
        list.filled(size, "", Op::OutProd, vec![a, b]);
    }
    for (size, shape @ [_, n, planes, volumes]) in
        [(Small, [70, 75, 2, 1]), (Small, [20, 32, 1, 2]), (Small, [9, 1, 1, 1]), (Medium, [128, 256, 4, 8])]
    {
        list.problem(size, format!("solve_triangular {shape:?}"), move |rng| {
            // The diagonal dominates, and what lies above it must not be read.
            let desc = Dense.of(F32, [n, n, planes, volumes]);
            let value = |at: usize| match (at % n).cmp(&(at / n % n)) {
                std::cmp::Ordering::Less => (rng.f32() - 0.5) / (n as f32).sqrt(),
                std::cmp::Ordering::Equal => 1.0 + rng.f32(),
                std::cmp::Ordering::Greater => f32::NAN,
            };
            let matrices = holding(desc, &(0..desc.values()).map(value).collect::<Vec<_>>());
            Problem::new(Op::SolveTriangular, vec![matrices, filled(rng, Dense.of(F32, shape))], None)
        });
    }
    for (size, shape) in [(Small, [1500, 3, 1, 1]), (Small, [0, 1, 1, 1]), (Medium, [1 << 20, 1, 1, 1])] {
        list.filled(size, "", Op::CountEqual, vec![Dense.of(I32, shape); 2]);
    }
}
