//! A tensor's type and layout, as C states them.

use gyre::{DType, TensorDesc};

use super::arguments::{given, produce};
use super::status::{Outcome, Status, invalid};

/// How a tensor stores its values. GYRE_TYPE_Q8_0 to GYRE_TYPE_MXFP4 are GGUF's blocks. The numbers are not ggml's.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "the names are ggml's")]
pub enum Type {
    F32 = 1,
    F16 = 2,
    BF16 = 3,
    I8 = 4,
    U8 = 5,
    I32 = 6,
    I64 = 7,
    Q8_0 = 8,
    Q4_0 = 9,
    Q4_1 = 10,
    Q5_0 = 11,
    Q5_1 = 12,
    Q2_K = 13,
    Q3_K = 14,
    Q4_K = 15,
    Q5_K = 16,
    Q6_K = 17,
    IQ4_NL = 18,
    IQ4_XS = 19,
    MXFP4 = 20,
    F8_E4M3 = 21,
    F8_E5M2 = 22,
}

const TYPES: &[(Type, DType)] = &[
    (Type::F32, DType::F32),
    (Type::F16, DType::F16),
    (Type::BF16, DType::BF16),
    (Type::I8, DType::I8),
    (Type::U8, DType::U8),
    (Type::I32, DType::I32),
    (Type::I64, DType::I64),
    (Type::Q8_0, DType::Q8_0),
    (Type::Q4_0, DType::Q4_0),
    (Type::Q4_1, DType::Q4_1),
    (Type::Q5_0, DType::Q5_0),
    (Type::Q5_1, DType::Q5_1),
    (Type::Q2_K, DType::Q2_K),
    (Type::Q3_K, DType::Q3_K),
    (Type::Q4_K, DType::Q4_K),
    (Type::Q5_K, DType::Q5_K),
    (Type::Q6_K, DType::Q6_K),
    (Type::IQ4_NL, DType::IQ4_NL),
    (Type::IQ4_XS, DType::IQ4_XS),
    (Type::MXFP4, DType::MXFP4),
    (Type::F8_E4M3, DType::F8_E4M3),
    (Type::F8_E5M2, DType::F8_E5M2),
];

/// A tensor's type and layout. Axes are innermost first, as in ggml: C's `float x[3][64]` has the shape {64, 3}.
#[repr(C)]
pub struct Desc {
    /// A `gyre_type`.
    pub r#type: u32,
    /// How many axes there are, up to 4. The others have the size 1.
    pub rank: u32,
    /// Values along each axis.
    pub shape: [usize; 4],
    /// Bytes between neighbours, or between blocks on the first axis. All zeros mean a tensor without gaps.
    pub strides: [usize; 4],
}

pub(super) fn dtype(number: u32) -> Option<DType> {
    TYPES.iter().find(|&&(code, _)| code as u32 == number).map(|&(_, dtype)| dtype)
}

pub(super) fn checked(desc: Option<&Desc>) -> Outcome<TensorDesc> {
    let &Desc { r#type, rank, mut shape, strides } = given(desc, "desc")?;
    let dtype = dtype(r#type).ok_or_else(|| invalid(format!("{type} is not a gyre_type")))?;
    let unused = shape.get_mut(rank as usize..);
    unused.ok_or_else(|| invalid(format!("the rank is {rank}, and the limit is 4")))?.fill(1);
    Ok(match strides {
        [0, 0, 0, 0] => TensorDesc::contiguous(dtype, &shape)?,
        _ => TensorDesc::strided(dtype, shape, strides, 0)?,
    })
}

impl From<TensorDesc> for Desc {
    fn from(desc: TensorDesc) -> Self {
        let code = TYPES.iter().find(|&&(_, dtype)| dtype == desc.dtype());
        Self {
            r#type: code.map_or(0, |&(code, _)| code as u32),
            rank: desc.shape().iter().rposition(|&size| size != 1).map_or(1, |axis| axis as u32 + 1),
            shape: desc.shape(),
            strides: desc.strides(),
        }
    }
}

/// The tensor's span: the bytes from its first to its last, gaps included.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_desc_bytes(desc: Option<&Desc>, out: *mut usize) -> Status {
    // SAFETY: the header's rule for pointers.
    unsafe { produce(out, || Ok(checked(desc)?.span())) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_has_a_number_under_its_own_name() {
        for &expected in DType::ALL {
            let desc = Desc::from(TensorDesc::contiguous(expected, &[256]).unwrap());
            assert_eq!(dtype(desc.r#type), Some(expected));
        }
        TYPES.iter().for_each(|(code, dtype)| assert_eq!(format!("{code:?}"), format!("{dtype:?}")));
    }
}
