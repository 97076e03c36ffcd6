//! Libraries have shipped with kernels that are missing, or that assume another layout. So each input type must first
//! pass a GEMM with distinct M, N and K and values over the whole I8 range, which every type represents and accumulates
//! exactly.

use gyre_graph::{Buffer, Error};
use half::{bf16, f16};

use super::*;
use crate::runtime::memory::Allocation;

fn encode(element: Element, values: impl Iterator<Item = i32>) -> Vec<u8> {
    let bytes = |value: i32| match element {
        Element::I8 => (value as i8).to_ne_bytes().to_vec(),
        Element::I32 => value.to_ne_bytes().to_vec(),
        Element::F16 => f16::from_f32(value as f32).to_ne_bytes().to_vec(),
        Element::Bf16 => bf16::from_f32(value as f32).to_ne_bytes().to_vec(),
        Element::F32 => (value as f32).to_ne_bytes().to_vec(),
    };
    values.flat_map(bytes).collect()
}

/// The inner error is the library's fault, and the outer one the card's.
pub(super) fn run(
    context: &Arc<Context>,
    session: &mut Session,
    stream: SendHandle,
    input: Element,
) -> Result<Result<(), String>, Error> {
    let shape = Shape::dense(input, input.accumulator(), 32, 128, 64);
    let [weight_bytes, activation_bytes, output_bytes] = shape.operand_bytes();
    let scramble = |index: usize| i32::from(((index * index).wrapping_mul(0x9e37_79b1) >> 16) as i8);
    let values: Vec<i32> = (0..(shape.n + shape.m) * shape.k).map(scramble).collect();
    let (weights, activations) = values.split_at(shape.n * shape.k);

    let input_bytes = weight_bytes + activation_bytes;
    let buffer = Allocation::new(context, input_bytes + output_bytes)?;
    buffer.write(0, &encode(input, values.iter().copied()))?;
    buffer.fill(input_bytes, output_bytes, 0x55)?;
    let operands = [0, weight_bytes, input_bytes].map(|offset| buffer.address + offset as Address);
    if let Err(reason) = session.gemm(stream, Gemm { shape, operands }) {
        return Ok(Err(reason));
    }
    // SAFETY: the stream is live, and its context is current.
    let status = unsafe { (context.driver.api.stream_synchronize)(stream.0) };
    context.check(status, "testing the BLAS")?;
    let mut output = vec![0; output_bytes];
    buffer.read(input_bytes, &mut output)?;

    let dot = |a: &[i32], b: &[i32]| a.iter().zip(b).map(|(a, b)| a * b).sum();
    let exact =
        activations.chunks(shape.k).flat_map(|row| weights.chunks(shape.k).map(move |it| dot(row, it)));
    Ok(if encode(shape.output, exact) == output { Ok(()) } else { Err("its results are wrong".into()) })
}
