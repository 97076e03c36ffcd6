//! Cases for im2col, group norm and the timestep embedding.

use super::convolution::{SAME_SIZE, UNEVEN};
use super::*;

pub fn add(list: &mut List) {
    group_norms(list);
    let mut case = |size, op: Op, x: TensorDesc| {
        let result = op.output(&[x], None).expect("a case obeys its op's rules");
        list.strided(size, format!("of {x}"), (op, result), move |rng| vec![filled(rng, x)]);
    };
    let deep = Window { size: [2, 3, 2], stride: [2, 1, 2], padding: [0, 1, 1], dilation: [1, 1, 2] };
    for (size, window, space, x, to) in [
        (Small, SAME_SIZE, Space::Plane, Dense.of(F32, [7, 5, 3, 2]), F16),
        (Small, UNEVEN, Space::Plane, Permuted.of(F16, [9, 8, 2, 1]), F32),
        (Small, Window::new([4, 1, 1]), Space::Line, Gaps(1).of(F32, [11, 3, 2, 1]), F32),
        (Small, deep, Space::Volume { channels: 2 }, Dense.of(F32, [6, 4, 5, 4]), F16),
        // Several tiles along both axes, of pairs of values and of single ones.
        (Small, SAME_SIZE, Space::Plane, Dense.of(F32, [9, 5, 16, 2]), F16),
        (Small, SAME_SIZE, Space::Plane, Dense.of(F16, [9, 5, 9, 2]), F32),
        (Medium, SAME_SIZE, Space::Plane, Dense.of(F32, [64, 64, 64, 1]), F16),
    ] {
        case(size, Op::Unfold(Unfold { window, space, to }), x);
    }
    for width in [1, 33, 256] {
        let op = Op::Timesteps(Timesteps { width, max_period: 10_000 });
        list.strided(Small, "up to 1000", (op, Dense.of(F32, [width as usize, 3, 1, 1])), |_| {
            vec![holding(Dense.of(F32, [3, 1, 1, 1]), &[0.0, 0.37, 1000.0])]
        });
    }
}

fn group_norms(list: &mut List) {
    for (size, shape, groups) in [
        (Small, [16, 3, 8, 2], 4),
        (Small, [33, 2, 7, 2], 5),
        // Groups of several parts, of which the last group lacks some.
        (Small, [3001, 1, 7, 2], 2),
        (Medium, [256, 256, 128, 1], 32),
        (Large, [1024, 1024, 128, 1], 32),
    ] {
        let (op, x) = (Op::GroupNorm(GroupNorm { groups, epsilon: 1e-6 }), Dense.of(F32, shape));
        list.strided(size, format!("in {groups}"), (op, x), move |rng| {
            // A mean that drifts, so that the parts of a group differ.
            let mut values = random::activations(rng, x.values());
            values
                .iter_mut()
                .enumerate()
                .for_each(|(at, value)| *value += 3.0 * at as f32 / x.values() as f32);
            vec![(x, bytemuck::cast_slice(&values).to_vec())]
        });
    }
}
