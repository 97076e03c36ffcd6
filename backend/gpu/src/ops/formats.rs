//! How kernels are told the format and the layout of a tensor's rows.

pub(super) use super::args::{FlatRows, RowFormat};
use super::*;

/// The block formats that share kernels, so that a fused layer may mix them. Any other has kernels of its own, and a
/// layer that mixes it with others runs unfused. Each format here lengthens those kernels and their compile.
pub(super) const SHARED: &[DType] = {
    use DType::*;
    &[Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4]
};

/// The sets of formats that a kernel is compiled for, the narrowest first. Those in `own` get a kernel of their own
/// beside the shared one, and FP8 has none unless it is there.
pub(super) fn sets(own: &[DType]) -> impl Iterator<Item = &'static [DType]> {
    let singles =
        DType::BLOCKS.chunks(1).filter(|single| own.contains(&single[0]) || !SHARED.contains(&single[0]));
    singles.chain(DType::FP8.chunks(1).filter(|single| own.contains(&single[0]))).chain([SHARED])
}

/// The first of `sets` that has the format of each of `weights`.
pub(super) fn set_for(
    mut sets: impl Iterator<Item = &'static [DType]>,
    weights: &[TensorDesc],
) -> Option<&'static [DType]> {
    let has_blocks = |it: &TensorDesc| {
        it.dtype().is_block() || (it.width().is_multiple_of(32) && has_aligned_rows(it, 16))
    };
    sets.find(|set| weights.iter().all(|it| set.contains(&it.dtype()) && has_blocks(it)))
}

/// Whether each row starts at a multiple of `alignment` bytes.
pub(super) fn has_aligned_rows(desc: &TensorDesc, alignment: usize) -> bool {
    let mut axes = desc.shape().into_iter().zip(desc.strides()).skip(1);
    desc.alignment() >= alignment && axes.all(|(size, stride)| size == 1 || stride.is_multiple_of(alignment))
}

/// Decoders load a block in 16-byte vectors if its size allows, and otherwise in words of up to four bytes. The rows of
/// any ggml tensor, or view of whole blocks, are aligned for that.
pub(super) fn check_alignment(operand: &'static str, desc: &TensorDesc) -> Result<(), Refusal> {
    let (alignment, required) = match desc.dtype().block_bytes() {
        bytes if bytes.is_multiple_of(16) => (16, "aligned to 16 bytes"),
        bytes if bytes.is_multiple_of(4) => (4, "aligned to 4 bytes"),
        _ => return Ok(()),
    };
    if has_aligned_rows(desc, alignment) { Ok(()) } else { Err(Refusal::Layout { operand, required }) }
}

impl RowFormat {
    pub fn of(operand: &'static str, desc: &TensorDesc) -> Result<Self, Refusal> {
        let found = desc.dtype();
        if !found.is_block() && !DType::FLOAT_WEIGHTS.contains(&found) && found != DType::I32 {
            return Err(Refusal::Type { operand, found });
        }
        check_alignment(operand, desc)?;
        let has_vec4 = !found.is_block() && has_aligned_rows(desc, 4 * found.block_bytes());
        // Kernels move the bits of an F32 unchanged.
        let format = if found == DType::I32 { DType::F32 } else { found }.id();
        Ok(Self { format, has_vec4: has_vec4.into() })
    }
}

/// The strides of a tensor's rows, planes and volumes.
pub(super) fn outer_strides(desc: &TensorDesc) -> [u64; 3] {
    let [_, outer @ ..] = desc.strides();
    outer.map(|stride| stride as u64)
}

/// Kernels number the rows of a tensor in 32 bits.
pub(super) fn check_rows(desc: &TensorDesc) -> Result<(), Refusal> {
    check_limits([("the number of rows", desc.rows(), i32::MAX as usize)])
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
