//! The choice of each token's experts.

use crate::{DType, Refusal, TensorDesc};

/// Turns contiguous F32 logits `[E, T]` into shares, and picks the largest U of each token as a descending
/// [`crate::Op::ArgSort`] orders them. Their I32 ids are written to the second input, `[U, T]`, and their shares
/// are the output.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct MoeTopK {
    /// Whether a share is its logit's sigmoid. Otherwise the shares are the softmax.
    pub sigmoid: bool,
    /// With this, the picked shares are divided by their sum, which is first held between these two.
    pub normalize: Option<[f32; 2]>,
}

pub(crate) fn output([logits, ids]: &[TensorDesc; 2]) -> Result<TensorDesc, Refusal> {
    let (experts, used, tokens) = (logits.width(), ids.width(), logits.rows());
    logits.operand("the logits").typed(&[DType::F32])?.contiguous()?;
    ids.operand("the expert ids")
        .typed(&[DType::I32])?
        .contiguous_rows()?
        .distinct()?
        .shaped([used, tokens, 1, 1])?;
    Refusal::check_limit("the number of experts used", used, experts)?;
    TensorDesc::contiguous(DType::F32, &[used, tokens])
}
