//! Convolution with any window, whose pixels fill no whole vector and whose channels take several K tiles.

use fastrand::Rng;
use gyre_ops::{Convolution, DType, Op, Window};
use proptest::prelude::*;

use crate::harness::{Node, Tensor, seeded};

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn any_window_agrees_with_the_reference(
        size in prop::array::uniform2(1..5_u32),
        stride in prop_oneof![Just([1, 1]), prop::array::uniform2(1..4_u32)],
        padding in prop::array::uniform2(0..3_u32),
        dilation in prop::array::uniform2(1..3_u32),
        (width, height, images) in (7..40_usize, 7..12_usize, 1..3_usize),
        (channels, outputs) in prop_oneof![(1..8_usize, 1..30_usize), (60..90_usize, 1..8_usize)],
        bias: bool,
        seed: u64,
    ) {
        let mut rng = Rng::with_seed(seed);
        // Every sum of small whole numbers is exact.
        let mut draw = |shape: &[usize]| {
            let values: Vec<f32> = (0..shape.iter().product()).map(|_: usize| rng.i8(-9..9).into()).collect();
            Tensor::new(DType::F32, shape, &values)
        };
        let mut inputs = vec![
            draw(&[size[0] as usize, size[1] as usize, channels, outputs]),
            draw(&[width, height, channels, images]),
        ];
        inputs.extend(bias.then(|| draw(&[outputs])));
        let [size, stride, dilation] = [size, stride, dilation].map(|[across, down]| [across, down, 1]);
        let window = Window { size, stride, padding: [padding[0], padding[1], 0], dilation };
        let node = Node::new(Op::Convolution(Convolution { window, bias }), inputs);
        node.assert_within(&vec![0.0; node.signature.output().values()]);
    }
}
