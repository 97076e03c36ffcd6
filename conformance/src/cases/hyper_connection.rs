//! Cases for the ops of hyper-connections.

use super::*;

pub fn add(list: &mut List) {
    for (size, [width, count, tokens], rows, numbers) in [
        (Small, [520, 4, 3], Dense, Gaps(20)),
        (Small, [31, 5, 7], Permuted, Transposed),
        (Small, [64, 1, 2], Gaps(1), Dense),
        (Medium, [4096, 4, 512], Dense, Dense),
    ] {
        let (streams, x) = (rows.of(F32, [width, count, tokens, 1]), rows.of(F32, [width, tokens, 1, 1]));
        let (weights, mixing) =
            (numbers.of(F32, [count, tokens, 1, 1]), numbers.of(F32, [count, count, tokens, 1]));
        list.filled(size, "", Op::HcPre { scale: 1.0, gated: false }, vec![streams, weights]);
        list.filled(size, "gated ", Op::HcPre { scale: 0.25, gated: true }, vec![streams, streams]);
        list.filled(size, "", Op::HcPost, vec![x, streams, weights]);
        list.filled(size, "", Op::HcPost, vec![x, streams, weights, mixing]);
    }
    for (size, tokens, epsilon, iterations) in
        [(Small, 1, 1e-6, 20), (Small, 11, 0.1, 1), (Medium, 4097, 1e-6, 20)]
    {
        let inputs = [[24, tokens, 1, 1], [3, 1, 1, 1], [24, 1, 1, 1]].map(|shape| Gaps(1).of(F32, shape));
        list.filled(size, "", Op::HcComb { epsilon, iterations }, inputs.to_vec());
    }
}
