//! Cases for the elementwise ops, and for GGUF weights.

use gyre_ops::{DType, Op};

use super::Size::{Medium, Small};
use super::{List, label};
use crate::Problem;

pub fn add(list: &mut List) {
    for op in [Op::Scale { factor: 0.3, offset: -1.5 }, Op::SwiGlu] {
        for (size, shape, gap) in [
            (Small, [1028, 3, 1, 1], 0),
            (Small, [37, 5, 1, 1], 0),
            (Small, [16, 3, 2, 4], 8),
            (Small, [12, 4, 3, 2], 3),
            (Small, [0, 4, 1, 1], 0),
            (Medium, [64, 65536, 1, 1], 4),
            (Medium, [1, 1, 524_281, 1], 1),
        ] {
            list.problem(size, format!("{} {shape:?}, gap {gap}", op.name()), move |rng| {
                Problem::elementwise(rng, op, shape, gap)
            });
        }
    }
    for dtype in [DType::Q8_0, DType::Q4_0] {
        for (size, shape) in [(Small, [1, 576, 50]), (Small, [19, 96, 131]), (Medium, [64, 2048, 1536])] {
            list.problem(size, format!("matmul {dtype} {}", label(shape)), move |rng| {
                Problem::matmul(rng, dtype, shape, 2)
            });
        }
    }
}
