//! Attention of any shape, on views, with the same bits at every thread count.

use std::num::NonZeroUsize;

use fastrand::Rng;
use gyre_ops::{Attention, DType, Op};
use half::f16;
use proptest::prelude::*;

use crate::harness::{Node, Tensor, seeded};

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_shape_agrees_with_the_reference(
        (key_width, value_width) in (1_usize..100, 1_usize..100),
        (group, cache_heads, queries) in (1_usize..6, 1_usize..3, 1_usize..20),
        (keys, window, causal) in (1_usize..1200, 0_usize..900, any::<bool>()),
        seed in any::<u64>(),
    ) {
        let mut rng = Rng::with_seed(seed);
        let mut draw = |shape: &[usize]| -> Vec<f32> {
            (0..shape.iter().product()).map(|_: usize| 2.0 * rng.f32() - 1.0).collect()
        };
        let shape = [key_width, queries, group * cache_heads];
        let mut inputs = vec![Tensor::new(DType::F32, &shape, &draw(&shape)).scattered()];
        for shape in [key_width, value_width].map(|width| [width, keys, cache_heads]) {
            let halves: Vec<f16> = draw(&shape).into_iter().map(f16::from_f32).collect();
            inputs.push(Tensor::new(DType::F16, &shape, &halves).scattered());
        }
        let op = Attention { causal, window: NonZeroUsize::new(window), ..Attention::new(0.5) };
        let node = Node::new(Op::Attention(op), inputs);
        node.assert_within(&vec![2e-6; node.signature.output().values()]);
    }
}
