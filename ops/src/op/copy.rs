//! Copies and casts.

use super::attention::CACHE_TYPES;
use super::*;

/// Any type may be copied to itself.
pub(super) fn check_conversion(from: DType, to: DType) -> Result<(), Refusal> {
    let converts = |dtype| CACHE_TYPES.contains(&dtype) || dtype == DType::I32;
    if from == to {
        Ok(())
    } else if !converts(from) && !DType::FP8.contains(&from) {
        Err(Refusal::Type { operand: "the source", found: from })
    } else if !converts(to) {
        Err(Refusal::Type { operand: "the result", found: to })
    } else {
        Ok(())
    }
}

/// Converts whole blocks through F32, unless the types are the same.
pub(super) fn convert(from: DType, to: DType, bytes: Vec<u8>) -> Vec<u8> {
    if from == to {
        return bytes;
    }
    let mut values = vec![0.0; bytes.len() / from.block_bytes() * from.block_values()];
    from.decode(&bytes, &mut values);
    crate::formats::encode_values(to, &values)
}

// | `copy` | x | **`to`**, a `gyre_type`. F8_E5M2 may only be the source, and F8_E4M3 saturates |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("copy", |p| Ok(Op::Copy { to: p.required("to")? }))];

pub(super) struct CopyTo(pub DType);

impl Definition for CopyTo {
    fn properties(&self) -> Properties {
        Properties::new("copy").layout(Layout::Strided).in_place(0..1)
    }

    fn output(&self, inputs: &[TensorDesc], stated: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [source] = exactly(inputs)?;
        check_conversion(source.dtype(), self.0)?;
        let holds_all =
            |shape: &[usize; 4]| shape.iter().copied().fold(1, usize::saturating_mul) == source.values();
        TensorDesc::contiguous(self.0, &stated.filter(holds_all).unwrap_or(source.shape()))
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let (source, row_bytes) = (inputs[0], output.row_bytes());
        let all = convert(
            source.desc.dtype(),
            self.0,
            (0..source.desc.rows()).flat_map(|row| source.gather(row)).collect(),
        );
        Reference::row_bytes(move |row| all[row * row_bytes..][..row_bytes].to_vec())
    }
}
