//! Convolutions with the ops that stable-diffusion.cpp puts around them.

use gyre::{DType, Function, Int8Preference, Op, Resize, Sampling, Space, Unfold, Value, Window};
use gyre_tests::sim::Simulator;

use super::Sample;
use crate::subjects::{self, Subject};

/// Three units in the last place of F16.
const ROUNDED: f32 = 3e-3;

fn cpu() -> Subject {
    subjects::cpu_tiers().pop().unwrap()
}

fn card() -> Subject {
    subjects::simulated(&Simulator::new("sm_86"), Int8Preference::Auto)
}

impl Sample {
    /// As `ggml_conv_2d` and `ggml_conv_3d` write it, and then a bias.
    fn convolve(&mut self, x: Value, window: Window, space: Space, outputs: usize) -> Value {
        let rows = self.apply(Op::Unfold(Unfold { window, space, to: DType::F16 }), &[x]);
        let ([k, width, height, last], pixels) = (self.desc(rows).shape(), self.desc(rows).rows());
        let (by_output, shape, bias) = match space {
            Space::Volume { channels } => {
                let images = self.desc(x).shape()[3] / channels as usize;
                let depth = last / images;
                (
                    [width * height, depth, images, outputs],
                    [width, height, depth, outputs * images],
                    [1, 1, 1, outputs],
                )
            }
            _ => ([width, height, last, outputs], [width, height, outputs, last], [1, 1, outputs, 1]),
        };
        let (rows, weights) = (self.reshape(rows, &[k, pixels]), self.noise(DType::F16, &[k, outputs], 0.1));
        let y = self.apply(Op::MatMul, &[rows, weights]);
        let y = self.reshape(y, &by_output);
        let y = self.permute(y, [0, 1, 3, 2]);
        let y = self.copy(y);
        let (y, bias) = (self.reshape(y, &shape), self.floats(&bias));
        self.graph.apply_over(Op::Map(Function::Add), &[y, bias], y).unwrap()
    }

    fn convolve_planes(&mut self, x: Value, outputs: usize) -> Value {
        self.convolve(x, Window { padding: [1, 1, 0], ..Window::new([3, 3, 1]) }, Space::Plane, outputs)
    }
}

/// Wan's causal convolution of two frames after some `cached` ones, whose padding is what `sampling` makes.
fn causal(cached: usize, images: usize, sampling: fn([i32; 4]) -> Sampling) -> Sample {
    let mut s = Sample::new(3, ROUNDED);
    let mut x = s.floats(&[11, 7, 2, 3 * images]);
    if cached > 0 {
        let cache = s.floats(&[11, 7, cached, 3 * images]);
        x = s.apply(Op::Concat { axis: 2 }, &[cache, x]);
    }
    let pad = Resize { shape: [13, 9, 4, 3 * images], sampling: sampling([1, 1, 2 - cached as i32, 0]) };
    let x = s.apply(Op::Resize(pad), &[x]);
    let y = s.convolve(x, Window::new([3; 3]), Space::Volume { channels: 3 }, 5);
    s.output(y);
    s
}

#[test]
fn a_causal_convolution_takes_in_its_cached_frames_and_its_padding() {
    let (cpu, card) = (cpu(), card());
    for (cached, images, on_cpu) in [
        (0, 1, &["pad", "convolution_3d"][..]),
        (1, 2, &["concat", "pad", "convolution_3d"]),
        (2, 1, &["concat", "convolution_3d"]),
    ] {
        let sample = causal(cached, images, Sampling::Padded);
        assert_eq!(sample.check(&card, "cached frames").0, ["fused_convolution"]);
        assert_eq!(sample.check(&cpu, "cached frames").0, on_cpu);
    }
}

#[test]
fn circular_padding_stays_outside_a_convolution() {
    let (ops, _) = causal(2, 1, Sampling::Wrapped).check(&card(), "circular padding");
    assert_eq!((ops.len(), ops[2]), (3, "convolution_3d"));
}

/// A residual dense block of ESRGAN, with three convolutions in place of five.
fn dense_block(growth: usize) -> Sample {
    let mut s = Sample::new(4, ROUNDED);
    let x = s.floats(&[15, 9, 16]);
    let mut all = x;
    for _ in 0..2 {
        let y = s.convolve_planes(all, growth);
        let y = s.graph.apply_over(Op::Map(Function::LeakyRelu { slope: 0.2 }), &[y], y).unwrap();
        all = s.apply(Op::Concat { axis: 2 }, &[all, y]);
    }
    let y = s.convolve_planes(all, 16);
    let y = s.map(Function::Scale { factor: 0.2, offset: 0.0 }, &[y]);
    let y = s.map(Function::Add, &[y, x]);
    s.output(y);
    s
}

#[test]
fn a_dense_block_becomes_its_convolutions() {
    assert_eq!(dense_block(16).check(&card(), "a dense block").0, ["fused_convolution"; 3]);
}

#[test]
fn a_concatenation_stays_if_it_joins_within_a_block_of_channels() {
    assert!(dense_block(5).check(&card(), "a narrow dense block").0.contains(&"concat"));
}

#[test]
fn a_bias_after_an_activation_is_not_added_before_it() {
    let mut s = Sample::new(5, ROUNDED);
    let (x, weights) = (s.floats(&[15, 9, 3]), s.noise(DType::F16, &[1, 1, 3, 4], 1.0));
    let y = s.apply(
        Op::Convolution(gyre::Convolution { window: Window::new([1; 3]), bias: false }),
        &[weights, x],
    );
    let (y, bias) = (s.map(Function::LeakyRelu { slope: 0.2 }, &[y]), s.floats(&[1, 1, 4]));
    let y = s.map(Function::Add, &[y, bias]);
    s.output(y);
    assert_eq!(s.check(&card(), "a late bias").0, ["fused_convolution", "add"]);
}
