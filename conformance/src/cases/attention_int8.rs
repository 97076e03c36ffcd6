//! Cases for INT8 attention.

use super::*;
use crate::AttentionLayer as Layer;

pub fn add(list: &mut List) {
    let name = |layer: &Layer, what: &str| {
        let Layer { widths, heads, queries, keys, .. } = layer;
        format!("attention_int8 {widths:?}, heads {heads:?}, {queries} by {keys}: {what}")
    };
    for (size, what, layer) in [
        (Small, "a ragged tile", Layer::new(128, [1, 1], 70, 150)),
        (Small, "grouped heads", Layer { sequences: 2, ..Layer::new(64, [2, 1], 9, 128) }),
        (Small, "padded heads", Layer { widths: [72, 104], ..Layer::new(72, [1, 1], 5, 1) }),
        (Small, "a negative scale", Layer::new(40, [1, 1], 5, 37).with(|op| op.scale = -op.scale)),
        (Medium, "an image", Layer::new(128, [6, 6], 4128, 4128)),
        (Medium, "speech", Layer::new(64, [6, 6], 1500, 1500)),
        (Large, "a video, in two passes", Layer::new(128, [12, 12], 32760, 32760)),
    ] {
        list.problem(size, name(&layer, what), move |rng| {
            (0..Layer::MASK)
                .try_fold(layer.int8_problem(rng, false)?, |problem, input| problem.viewed(input, Permuted))
        });
    }

    for width in [64, 128] {
        let layer = Layer::new(width, [1, 1], 3, 260);
        // Without their means taken out, the keys and the values would each have a few levels left.
        list.problem(Small, name(&layer, "large means"), move |rng| {
            let shift = |values: &mut [f16]| {
                values.iter_mut().step_by(8).for_each(|value| *value += f16::from_f32(60.0));
            };
            Ok(layer.int8_problem(rng, false)?.edited(Layer::KEYS, shift).edited(Layer::VALUES, shift))
        });
        // Each tile's scores are far above those before it, so the accumulators are rescaled.
        list.problem(Small, name(&layer, "rising scores"), move |rng| {
            let (row, rise) = (vec![1.0; width], 16.0 / (width as f32).sqrt());
            let problem = layer.int8_problem(rng, false)?.edited(Layer::QUERIES, |queries: &mut [f32]| {
                queries.chunks_exact_mut(width).for_each(|query| query.copy_from_slice(&row));
            });
            let raise = |keys: &mut [f16]| {
                for (at, key) in keys.iter_mut().enumerate() {
                    *key = f16::from_f32(key.to_f32() + rise * (at / width / 128) as f32);
                }
            };
            Ok(problem.edited(Layer::KEYS, raise))
        });
        list.problem(Small, name(&layer, "queries of zeros"), move |rng| {
            Ok(layer.int8_problem(rng, false)?.edited(Layer::QUERIES, |x: &mut [f32]| x.fill(0.0)))
        });
    }
    let layer = Layer::new(128, [1, 1], 100, 300);
    list.add(Small, name(&layer, "outliers"), move |rng| layer.int8_problem(rng, true), is_close_as_a_whole);
    let layer = Layer::new(128, [1, 1], 3, 40);
    list.check(Small, name(&layer, "a NaN reaches the output"), move |device, rng| {
        let mut kernels = String::new();
        for input in [Layer::QUERIES, Layer::KEYS, Layer::VALUES] {
            let problem = valid(layer.int8_problem(rng, false));
            let loaded =
                Loaded::new(device, &problem.edited(input, |bytes: &mut [u8]| bytes[..4].fill(0xff)))?;
            loaded.run(device)?;
            if !bytemuck::pod_read_unaligned::<f32>(&loaded.output(0)?[..4]).is_nan() {
                return Err(Failure::Wrong(format!("a NaN in input {input} gave a number")));
            }
            kernels = route(&loaded);
        }
        Ok(kernels)
    });
}

/// Outliers do not raise the error of the output as a whole beyond twice that of normal data.
fn is_close_as_a_whole(device: &dyn Device, problem: &Problem) -> Result<String, Failure> {
    const MOST_ERROR: f32 = 0.033;
    let (loaded, inputs) = (Loaded::new(device, problem)?, problem.input_slices());
    loaded.run(device)?;
    let found: Vec<f32> = bytemuck::pod_collect_to_vec(&loaded.output(0)?);
    let expected = (0..problem.signature.output().rows())
        .flat_map(|row| reference::row(&problem.signature, &inputs, row));
    let add = |[errors, squares]: [f32; 2], (expected, found): (f32, f32)| {
        [errors + (found - expected).powi(2), squares + expected.powi(2)]
    };
    let [errors, squares] = expected.zip(found).fold([0.0; 2], add);
    match (errors / squares).sqrt() {
        ..=MOST_ERROR => Ok(route(&loaded)),
        error => Err(Failure::Wrong(format!("the output is off by {error} of its norm"))),
    }
}
