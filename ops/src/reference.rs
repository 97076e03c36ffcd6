//! Every op as plain scalar code: slow, easy to check, and the oracle for all devices.
//!
//! ConvRot is exact. Other sums are taken in F64, so that a device is judged by its own error alone.

mod arithmetic;
mod attention;
mod image;
mod linear;
mod moves;
mod pointwise;

use bytemuck::{Pod, pod_read_unaligned};

#[doc(hidden)]
pub use self::pointwise::run_pointwise;
use crate::convrot::{self, MatMulInputs, Packed, Scales};
use crate::formats::nibble;
use crate::{DType, Group, Op, Signature, TensorDesc, W4a8, matmul, w4a8};

/// Computes `signature` from `inputs` into `output`.
///
/// # Panics
///
/// If an input is missing, or a slice is shorter than its tensor's span.
pub fn run(signature: &Signature, inputs: &[&[u8]], output: &mut [u8]) {
    let result = signature.output();
    if result.is_empty() {
        return;
    }
    if let Op::QuantizeConvRot { group } = signature.op() {
        return pack(tensors(signature, inputs)[0], group, output);
    }
    if signature.op() == Op::GetRows && result.dtype() == DType::I32 {
        let inputs = tensors(signature, inputs);
        for (row, bytes) in output[..result.span()].chunks_exact_mut(result.row_bytes()).enumerate() {
            match matmul::table_row(inputs[0].desc, inputs[1].desc, inputs[1].bytes, row) {
                Some(row) => bytes.copy_from_slice(inputs[0].row_bytes(row)),
                None => bytes.fill(0),
            }
        }
        return;
    }
    if signature.op().is_move() || matches!(signature.op(), Op::ArgSort { .. } | Op::LastRows) {
        return moves::run(signature, &tensors(signature, inputs), output);
    }
    for index in 0..result.rows() {
        moves::scatter(result, index, &moves::encode(result.dtype(), &row(signature, inputs, index)), output);
    }
}

/// The values in row `row` of a tensor with any strides.
///
/// # Panics
///
/// If `bytes` is shorter than the tensor's span, or there is no such row.
pub fn values(desc: &TensorDesc, bytes: &[u8], row: usize) -> Vec<f32> {
    moves::row_values(Tensor { desc, bytes }, row)
}

/// Computes one row of a floating-point result as F32, which lets a large one be checked by samples.
///
/// # Panics
///
/// As [`run`] does, if there is no such row, and for an op that packs, moves or sorts values.
pub fn row(signature: &Signature, inputs: &[&[u8]], row: usize) -> Vec<f32> {
    let inputs = tensors(signature, inputs);
    match signature.op() {
        Op::QuantizeConvRot { .. } => panic!("packed activations have no F32 rows"),
        Op::MatMulInt8 { group } | Op::MatMulInt8With { group, .. } => {
            int8_row(&inputs, signature, row, group).collect()
        }
        Op::MatMul => matrix_times_row(
            inputs[0],
            matmul::batch_matrix(inputs[0].desc, inputs[1].desc, row),
            &inputs[1].row(row),
        ),
        Op::MatMulId => expert_row(inputs[0], inputs[1], inputs[2], row),
        Op::Linear(layer) => linear::row(layer, &inputs, row),
        Op::GetRows => matmul::table_row(inputs[0].desc, inputs[1].desc, inputs[1].bytes, row)
            .map_or_else(|| vec![0.0; inputs[0].desc.width()], |row| inputs[0].row(row)),
        Op::Attention(op) => attention::row(op, signature, &inputs, row),
        Op::W4a8(layer) => w4a8_row(layer, &inputs, row).collect(),
        Op::Convolution(op) => image::convolved(op, &inputs, signature.output(), row),
        Op::Unfold(op) => image::patch(op.window, op.space, inputs[0], row),
        Op::Resize(op) => image::resized(&op, inputs[0], row),
        Op::GroupNorm(op) => image::normalized(op, inputs[0], row),
        Op::Timesteps(op) => {
            (0..op.width as usize).map(|column| op.value(inputs[0].at(row), column)).collect()
        }
        op => arithmetic::row(op, &inputs, row),
    }
}

/// Row `row` of one matrix's product in an [`Op::Linear`], with its bias. Stacked products are one long row of
/// the result, which this lets be checked by samples.
///
/// # Panics
///
/// As [`row`] does, and for another op.
#[doc(hidden)]
pub fn matmul_row(signature: &Signature, inputs: &[&[u8]], matrix: usize, row: usize) -> Vec<f32> {
    let Op::Linear(layer) = signature.op() else { panic!("{signature} is not a fused linear layer") };
    linear::matmul_row(layer, &tensors(signature, inputs), matrix, row)
}

fn tensors<'a>(signature: &'a Signature, inputs: &[&'a [u8]]) -> Vec<Tensor<'a>> {
    assert_eq!(inputs.len(), signature.inputs().len(), "the inputs must match the signature");
    signature.inputs().iter().zip(inputs).map(|(desc, bytes)| Tensor { desc, bytes }).collect()
}

#[derive(Clone, Copy)]
struct Tensor<'a> {
    desc: &'a TensorDesc,
    bytes: &'a [u8],
}

impl<'a> Tensor<'a> {
    fn row_bytes(self, row: usize) -> &'a [u8] {
        &self.bytes[self.desc.row_offset(row)..][..self.desc.row_bytes()]
    }

    /// Value `index` of a contiguous tensor.
    fn at<T: Pod>(self, index: usize) -> T {
        pod_read_unaligned(&self.bytes[index * size_of::<T>()..][..size_of::<T>()])
    }

    fn row(self, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.desc.width()];
        self.desc.dtype().decode(self.row_bytes(row), &mut values);
        values
    }
}

fn quantized(mut values: Vec<f32>, group: Option<Group>) -> (Vec<i8>, f32) {
    if let Some(group) = group {
        convrot::rotate(&mut values, group);
    }
    let mut codes = vec![0; values.len()];
    let scale = convrot::quantize(&values, &mut codes);
    (codes, scale)
}

fn pack(x: Tensor<'_>, group: Group, output: &mut [u8]) {
    let packed = Packed { depth: x.desc.width(), rows: x.desc.rows() };
    let (all_codes, scales) = output.split_at_mut(packed.scales_offset());
    all_codes.fill(0);
    for row in 0..packed.rows {
        let (codes, scale) = quantized(x.row(row), Some(group));
        all_codes[row * packed.depth..][..packed.depth].copy_from_slice(bytemuck::cast_slice(&codes));
        scales[4 * row..][..4].copy_from_slice(&scale.to_ne_bytes());
    }
}

fn int8_row<'a>(
    inputs: &[Tensor<'a>],
    signature: &Signature,
    row: usize,
    group: Option<Group>,
) -> impl Iterator<Item = f32> + use<'a> {
    let MatMulInputs { weights, activations, row_scales, weight_scales, bias } =
        Scales::of(signature.op()).inputs(inputs).expect("the signature is valid");
    let (codes, row_scale) = if activations.desc.dtype() == DType::I8 {
        let packed = Packed { depth: weights.desc.width(), rows: signature.output().rows() };
        let scales = row_scales.map_or_else(|| &activations.bytes[packed.scales_offset()..], |it| it.bytes);
        let scale = pod_read_unaligned(&scales[4 * row..][..4]);
        (bytemuck::cast_slice(activations.row_bytes(row)).to_vec(), scale)
    } else {
        quantized(activations.row(row), group)
    };
    (0..weights.desc.rows()).map(move |column| {
        let pairs = weights.row_bytes(column).iter().zip(&codes);
        // The limit on the width rules out a wrap; asking for one lets checked builds use vectors.
        let sum = pairs.fold(0_i32, |sum, (&w, &q)| sum.wrapping_add(i32::from(w as i8) * i32::from(q)));
        let weight_scale = weight_scales.map_or(1.0, |scales| scales.at(column));
        convrot::dequantize(sum, row_scale, weight_scale, bias.map(|bias| bias.at(column)))
    })
}

fn matrix_times_row(weights: Tensor<'_>, matrix: usize, x: &[f32]) -> Vec<f32> {
    let columns = weights.desc.shape()[1];
    let dot = |w: Vec<f32>| w.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum::<f64>() as f32;
    (0..columns).map(|column| dot(weights.row(matrix * columns + column))).collect()
}

fn expert_row(weights: Tensor<'_>, activations: Tensor<'_>, ids: Tensor<'_>, row: usize) -> Vec<f32> {
    let [_, columns, experts, _] = weights.desc.shape();
    let x = activations.row(matmul::expert_input(activations.desc, ids.desc, row));
    matmul::index_below(experts, ids.desc, ids.bytes, row)
        .map_or_else(|| vec![0.0; columns], |expert| matrix_times_row(weights, expert, &x))
}

fn w4a8_row<'a>(layer: W4a8, inputs: &[Tensor<'a>], row: usize) -> impl Iterator<Item = f32> + use<'a> {
    let w4a8::Inputs { codes, activations, scales, zero_points, bias, expert_ids } =
        layer.inputs(inputs).expect("the signature is valid");
    let [_, columns, experts, _] = codes.desc.shape();
    let (expert, source_row) = match expert_ids {
        None => (Some(0), row),
        Some(ids) => (
            usize::try_from(ids.at::<i32>(row)).ok().filter(|&expert| expert < experts),
            if activations.desc.shape()[1] == 1 { row / ids.desc.width() } else { row },
        ),
    };
    let groups: Vec<(Vec<i8>, f32)> = activations
        .row(source_row)
        .chunks(layer.group)
        .map(|values| quantized(values.to_vec(), None))
        .collect();

    (0..columns).map(move |column| {
        let Some(expert) = expert else { return 0.0 };
        let weight_row = expert * columns + column;
        let (weights, weight_scales) = (codes.row_bytes(weight_row), scales.row(weight_row));
        let mut total = bias.map_or(0.0, |bias| f64::from(bias.at::<f32>(weight_row)));
        for (group, (values, scale)) in groups.iter().enumerate() {
            let stored =
                zero_points.map(|zeros| zeros.row_bytes(weight_row)[group].min(w4a8::MAX_ZERO_POINT));
            let zero = i32::from(stored.unwrap_or(w4a8::DEFAULT_ZERO_POINT));
            let weight = |index: usize| i32::from(nibble(weights, group * layer.group + index)) - zero;
            let sum: i32 = values.iter().enumerate().map(|(index, &q)| weight(index) * i32::from(q)).sum();
            total += f64::from(sum) * f64::from(*scale) * f64::from(weight_scales[group]);
        }
        total as f32
    })
}
