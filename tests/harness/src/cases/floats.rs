//! Cases for the elementwise ops.

use gyre_ops::Op;

use super::List;
use super::Size::{Medium, Small};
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
}
