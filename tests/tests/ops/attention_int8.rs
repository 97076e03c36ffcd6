//! The error of INT8 attention on real inputs: those of Whisper's encoder.

use std::fs;

use gyre::{Attention, DType, Int8Preference, Op, TensorDesc};
use gyre_conformance::{Loaded, Problem};
use gyre_tests::sim::Simulator;
use gyre_tests::tools;
use half::f16;

use crate::subjects::{self, Subject};

const LAYERS: usize = 4;
const SHAPE: [usize; 3] = [64, 1500, 6];
/// INT8 mode promises this, as the norm of the output's error over that of the output.
const MOST_ERROR: f64 = 0.02;

/// The attention of every `step`-th query of a layer, with heads that are padded with zeros to `width`.
fn problem(op: Op, layer: &[u8], step: usize, width: usize) -> Problem {
    let ([head, tokens, heads], numbers) = (SHAPE, bytemuck::pod_collect_to_vec::<u8, f16>(layer));
    let operand = |part: usize, step: usize| -> Vec<f16> {
        let rows = numbers.chunks(head).skip(part * heads * tokens).take(heads * tokens).step_by(step);
        rows.flat_map(|row| [row, &vec![f16::ZERO; width - head]].concat()).collect()
    };
    let desc = |dtype, rows| TensorDesc::contiguous(dtype, &[width, rows, heads]).unwrap();
    let queries: Vec<f32> = operand(0, step).into_iter().map(f32::from).collect();
    let mut inputs = vec![(desc(DType::F32, tokens / step), bytemuck::cast_slice(&queries).to_vec())];
    inputs.extend(
        [1, 2].map(|part| (desc(DType::F16, tokens), bytemuck::cast_slice(&operand(part, 1)).to_vec())),
    );
    Problem::new(op, inputs, None).unwrap()
}

fn check(Subject { name, device }: &Subject, layers: impl Iterator<Item = usize>, step: usize, width: usize) {
    let Some(folder) = tools::find("whisper-attention") else { return };
    for layer in layers {
        let (inputs, scale) =
            (fs::read(folder.join(format!("{layer}.bin"))).unwrap(), (SHAPE[0] as f32).sqrt().recip());
        let sides =
            [(&subjects::cpu(), Op::Attention(Attention::new(scale))), (device, Op::AttentionInt8 { scale })];
        let [expected, found] = sides.map(|(device, op)| {
            let problem = problem(op, &inputs, step, width);
            let loaded = Loaded::new(&**device, &problem).unwrap();
            loaded.run(&**device).unwrap();
            bytemuck::pod_collect_to_vec::<u8, f32>(&loaded.output(0).unwrap())
        });
        let errors: f64 =
            found.iter().zip(&expected).map(|(found, expected)| f64::from(found - expected).powi(2)).sum();
        let error = (errors / expected.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>()).sqrt();
        println!("{name}, heads of {width}, layer {layer}: {:.2}%", 100.0 * error);
        assert!(error < MOST_ERROR, "layer {layer} on {name} is off by {error}");
    }
}

#[test]
fn int8_attention_is_accurate_on_whispers_last_layer() {
    let card = subjects::simulated(&Simulator::new("sm_86"), Int8Preference::Tensor);
    check(&card, LAYERS - 1..LAYERS, 12, 64);
}

/// Hopper has a kernel of its own for the wider heads.
#[test]
fn int8_attention_is_accurate_on_whisper_on_real_cards() {
    for card in subjects::real_routes().iter().filter(|card| card.name.ends_with("mma")) {
        [64, 128].into_iter().for_each(|width| check(card, 0..LAYERS, 1, width));
    }
}
