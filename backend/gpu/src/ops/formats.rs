//! The types that kernels read, by the numbers that `formats/blocks.cuh` and `formats/floats.cuh` use.

use bytemuck::Zeroable;
use gyre_ops::{DType, Refusal, TensorDesc};

pub(super) use super::args::{FlatRows, RowFormat};
use super::count;

/// What planners know about a format of quantized weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BlockFormat {
    pub number: u32,
    /// What the kernels' loads need of each row's address.
    alignment: usize,
    /// How many runs of weights a lane has the registers to load at once.
    pub runs_in_flight: u32,
}

const fn format(number: u32, alignment: usize, runs_in_flight: u32) -> BlockFormat {
    BlockFormat { number, alignment, runs_in_flight }
}

pub(super) const W4A8: BlockFormat = format(0, 16, 8);
/// Makes the block format an argument of the kernel.
pub(super) const ANY_BLOCK: u32 = 255;

pub(super) const BLOCK_FORMATS: [(DType, BlockFormat); 13] = [
    (DType::Q8_0, format(1, 2, 4)),
    (DType::Q4_0, format(2, 2, 8)),
    (DType::Q4_1, format(3, 4, 8)),
    (DType::Q5_0, format(4, 2, 4)),
    (DType::Q5_1, format(5, 4, 4)),
    (DType::Q2_K, format(6, 4, 4)),
    (DType::Q3_K, format(7, 2, 2)),
    (DType::Q4_K, format(8, 16, 4)),
    (DType::Q5_K, format(9, 16, 2)),
    (DType::Q6_K, format(10, 2, 2)),
    (DType::IQ4_NL, format(11, 2, 4)),
    (DType::IQ4_XS, format(12, 4, 4)),
    (DType::MXFP4, format(13, 1, 4)),
];

/// Whether each row starts at a multiple of `alignment` bytes.
pub(super) fn has_aligned_rows(desc: &TensorDesc, alignment: usize) -> bool {
    let mut axes = desc.shape().into_iter().zip(desc.strides()).skip(1);
    desc.alignment() >= alignment && axes.all(|(size, stride)| size == 1 || stride.is_multiple_of(alignment))
}

impl BlockFormat {
    pub fn number_of(dtype: DType) -> Option<u32> {
        BLOCK_FORMATS.into_iter().find(|(known, _)| *known == dtype).map(|(_, format)| format.number)
    }

    pub fn of(operand: &'static str, desc: &TensorDesc) -> Result<Self, Refusal> {
        let found = desc.dtype();
        let known = BLOCK_FORMATS.into_iter().find(|(dtype, _)| *dtype == found);
        known.ok_or(Refusal::Type { operand, found })?.1.checked(operand, desc)
    }

    pub fn checked(self, operand: &'static str, desc: &TensorDesc) -> Result<Self, Refusal> {
        let required = if self.alignment == 16 { "aligned to 16 bytes" } else { "aligned to 4 bytes" };
        if has_aligned_rows(desc, self.alignment) {
            Ok(self)
        } else {
            Err(Refusal::Layout { operand, required })
        }
    }
}

pub(super) fn float_number(operand: &'static str, found: DType) -> Result<u32, Refusal> {
    match found {
        // Kernels move the bits of an F32 unchanged.
        DType::F32 | DType::I32 => Ok(14),
        DType::F16 => Ok(15),
        DType::BF16 => Ok(16),
        _ => Err(Refusal::Type { operand, found }),
    }
}

impl RowFormat {
    pub fn of(operand: &'static str, desc: &TensorDesc) -> Result<Self, Refusal> {
        let dtype = desc.dtype();
        Ok(if dtype.is_block() {
            Self { format: BlockFormat::of(operand, desc)?.number, has_vec4: 0 }
        } else {
            let has_vec4 = has_aligned_rows(desc, 4 * dtype.block_bytes()).into();
            Self { format: float_number(operand, dtype)?, has_vec4 }
        })
    }
}

/// The strides of a tensor's rows, planes and volumes.
pub(super) fn outer_strides(desc: &TensorDesc) -> [u64; 3] {
    let [_, outer @ ..] = desc.strides();
    outer.map(|stride| stride as u64)
}

/// Kernels number the rows of a tensor in 32 bits.
pub(super) fn check_rows(desc: &TensorDesc) -> Result<(), Refusal> {
    let (found, limit) = (desc.rows(), i32::MAX as usize);
    if found <= limit { Ok(()) } else { Err(Refusal::TooLarge { what: "the number of rows", found, limit }) }
}

impl FlatRows {
    pub fn of(operand: &'static str, desc: &TensorDesc) -> Result<Self, Refusal> {
        check_rows(desc)?;
        let [_, rows, planes, _] = desc.shape();
        Ok(Self {
            values: RowFormat::of(operand, desc)?,
            strides: outer_strides(desc),
            rows: count(rows),
            planes: count(planes),
            ..Self::zeroed()
        })
    }

    /// The rows from `first` on, of the tensor at `data`.
    pub fn at(self, data: u64, first: usize) -> Self {
        Self { data, first: count(first), ..self }
    }
}
