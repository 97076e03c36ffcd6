//! Cases for padding and resampling.

use super::*;

pub fn add(list: &mut List) {
    let mut case = |size, resize: Resize, x: TensorDesc| {
        let op = Op::Resize(resize);
        let result = op.output(&[x], None).expect("a case obeys its op's rules");
        list.strided(size, format!("{:?} of {x}", resize.sampling), (op, result), move |rng| {
            vec![filled(rng, x)]
        });
    };
    for (size, x, shape, sampling) in [
        (Small, Dense.of(F32, [5, 4, 3, 2]), [6, 5, 3, 2], Sampling::Padded([0; 4])),
        (Small, Transposed.of(F32, [5, 4, 3, 2]), [9, 3, 5, 3], Sampling::Padded([3, -1, 2, 1])),
        (Small, Gaps(1).of(F32, [5, 4, 2, 1]), [17, 6, 2, 2], Sampling::Wrapped([7, 1, 0, 0])),
        (Small, Dense.of(F32, [5, 4, 3, 1]), [10, 8, 3, 1], Sampling::Nearest),
        (Small, Permuted.of(F32, [7, 11, 2, 2]), [23, 5, 5, 3], Sampling::Nearest),
        (Small, Gaps(2).of(F32, [5, 3, 2, 1]), [19, 6, 2, 2], Sampling::Reflected([9, 1, 0, 0])),
        (Medium, Dense.of(F32, [128, 128, 64, 1]), [256, 256, 64, 1], Sampling::Nearest),
    ] {
        case(size, Resize { shape, sampling }, x);
    }
    for (size, x, shape) in [
        (Small, Dense.of(F32, [5, 4, 3, 1]), [13, 8, 5, 2]),
        (Small, Transposed.of(F32, [23, 17, 2, 1]), [6, 5, 2, 1]),
        (Small, Dense.of(F32, [1, 4, 2, 1]), [3, 1, 2, 1]),
        (Medium, Dense.of(F32, [48, 48, 768, 1]), [156, 30, 768, 1]),
    ] {
        for align_corners in [false, true] {
            let [linear, antialiased] =
                [false, true].map(|antialias| Sampling::Bilinear { align_corners, antialias });
            for sampling in [linear, antialiased, Sampling::Bicubic { align_corners }] {
                case(size, Resize { shape, sampling }, x);
            }
        }
    }
}
