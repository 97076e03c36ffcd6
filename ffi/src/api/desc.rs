//! A tensor's type and layout, as C states them.

use super::*;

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

pub(super) fn checked(desc: Option<&Desc>) -> Outcome<TensorDesc> {
    let &Desc { r#type, rank, mut shape, strides } = given(desc, "desc")?;
    let dtype = DType::ALL.iter().copied().find(|dtype| dtype.id() == r#type);
    let dtype = dtype.ok_or_else(|| invalid(format!("{type} is not a gyre_type")))?;
    let unused = shape.get_mut(rank as usize..);
    unused.ok_or_else(|| invalid(format!("the rank is {rank}, and the limit is 4")))?.fill(1);
    Ok(match strides {
        [0, 0, 0, 0] => TensorDesc::contiguous(dtype, &shape)?,
        _ => TensorDesc::strided(dtype, shape, strides, 0)?,
    })
}

impl From<TensorDesc> for Desc {
    fn from(desc: TensorDesc) -> Self {
        Self {
            r#type: desc.dtype().id(),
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
