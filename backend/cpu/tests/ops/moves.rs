//! Copies whose contiguous slices are only a few values long.

use fastrand::Rng;
use gyre_ops::{DType, Op};

use crate::harness::{Node, Tensor, activations};

#[test]
fn short_rows_are_copied_exactly() {
    let rng = &mut Rng::with_seed(1);
    let mut draw = |width| Tensor::new(DType::F32, &[width, 301, 3, 2], &activations(rng, width * 301 * 6));
    let (window, token) = (draw(3), draw(2));
    Node::new(Op::Copy { to: DType::F32 }, vec![window.scattered()]).assert_exact();
    Node::new(Op::Concat { axis: 0 }, vec![window, token.scattered()]).assert_exact();
    Node::new(Op::Repeat { shape: [6, 301, 6, 2] }, vec![token]).assert_exact();
}
