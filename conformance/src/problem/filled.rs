//! Data for any signature, good enough to time it.

use super::*;

impl Problem {
    /// `signature` with random inputs. Indices name rows, pages or experts that exist, and no key is hidden.
    pub fn filled(rng: &mut Rng, signature: Signature) -> Self {
        let inputs = (0..signature.inputs().len()).map(|index| data(rng, &signature, index)).collect();
        Self { signature, inputs, view: None }
    }
}

fn data(rng: &mut Rng, signature: &Signature, index: usize) -> Vec<u8> {
    let (inputs, desc) = (signature.inputs(), &signature.inputs()[index]);
    let (dtype, count) = (desc.dtype(), desc.span().div_ceil(desc.dtype().block_bytes()));
    let height = |table: &TensorDesc| table.shape()[1];
    let mut indices = |below: usize| -> Vec<u8> {
        let bytes = |index: usize| (index as u64).to_le_bytes().into_iter().take(dtype.block_bytes());
        random::values(count, || rng.usize(..below.max(1))).into_iter().flat_map(bytes).collect()
    };
    let mut bytes = match (dtype, signature.op()) {
        (DType::I32, Op::Attention(op)) if op.key_counts && index + 1 == inputs.len() => {
            cast_slice(&vec![i32::MAX; count]).to_vec()
        }
        (DType::I32, Op::Attention(op)) => indices(height(&inputs[1]) / op.page_size.map_or(1, usize::from)),
        (DType::I32, Op::GetRows) => indices(height(&inputs[0])),
        (DType::I32, Op::AddRows) => indices(height(&inputs[1])),
        (DType::I32, Op::MatMulId | Op::Linear(_) | Op::W4a8(_)) => indices(inputs[0].shape()[2]),
        // Rows to write, or positions. An op that writes rows has their table as its last input.
        (DType::I32 | DType::I64, _) => indices(inputs.last().map_or(1, height)),
        (DType::I8 | DType::U8, _) => cast_slice(&random::quants(rng, count)).to_vec(),
        // Without the exponent's second bit, no byte is infinite or NaN.
        (DType::F8_E4M3 | DType::F8_E5M2, _) => random::values(count, || rng.u8(..) & !0x20),
        _ => {
            weights(rng, dtype, &[count * dtype.block_values()], false)
                .expect("they are as large as the span")
                .1
        }
    };
    bytes.truncate(desc.span());
    bytes
}
