//! Cases for padding and resampling.

use super::*;

pub fn add(list: &mut List) {
    let mut case = |size, op: Op, x: TensorDesc| {
        let result = op.output(&[x], None).expect("a case obeys its op's rules");
        list.strided(size, format!("of {x}"), (op, result), move |rng| vec![filled(rng, x)]);
    };
    for (size, x, shape, sampling) in [
        (Small, Dense.of(F32, [5, 4, 3, 2]), [6, 5, 3, 2], Sampling::Padded([0; 4])),
        (Small, Transposed.of(F32, [5, 4, 3, 2]), [9, 3, 5, 3], Sampling::Padded([3, -1, 2, 1])),
        (Small, Gaps(1).of(F32, [5, 4, 2, 1]), [17, 6, 2, 2], Sampling::Wrapped([7, 1, 0, 0])),
        (Small, Dense.of(F32, [5, 4, 3, 1]), [10, 8, 3, 1], Sampling::Nearest),
        (Small, Permuted.of(F32, [7, 11, 2, 2]), [23, 5, 5, 3], Sampling::Nearest),
        (Medium, Dense.of(F32, [128, 128, 64, 1]), [256, 256, 64, 1], Sampling::Nearest),
    ] {
        case(size, Op::Resize(Resize { shape, sampling }), x);
    }
}
