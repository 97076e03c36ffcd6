//! col2im along one axis: the overlap-add that turns a matmul's result into a transposed convolution.

use super::window::MAX_EXTENT;
use super::*;

// | `fold_line` (col2im) | patches | **`channels`**, `stride` = 1, `padding` |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("fold_line", |p| {
    Ok(Op::FoldLine {
        channels: p.required("channels")?,
        stride: p.or("stride", 1)?,
        padding: p.or("padding", 0)?,
    })
})];

pub(super) struct FoldLine {
    pub channels: usize,
    pub stride: usize,
    pub padding: usize,
}

impl Definition for FoldLine {
    fn properties(&self) -> Properties {
        Properties::new("fold_line").tolerance(F32_ACCUMULATION)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let ([x], &Self { channels, stride, padding }) = (exactly(inputs)?, self);
        Refusal::check_parameter(
            channels > 0 && stride > 0,
            "the channels and the stride",
            "at least one",
            0,
        )?;
        let [width, places, ..] = x.shape();
        x.operand("the patches").typed(DType::FLOATS)?.contiguous()?.wide()?.shaped([
            width,
            places.max(1),
            1,
            1,
        ])?;
        Refusal::check_width(width, channels)?;
        let length = (places - 1).saturating_mul(stride).saturating_add(width / channels);
        Refusal::check_limit(
            "an extent of a window or its result",
            length.max(stride).max(width),
            MAX_EXTENT,
        )?;
        Refusal::check_limit("the padding", padding, length / 2)?;
        TensorDesc::contiguous(x.dtype(), &[length - 2 * padding, channels])
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let (x, taps) = (inputs[0], inputs[0].desc.width() / self.channels);
        Reference::rows(output, Reference::MEMORY_BOUND, move |channel| {
            let (mut sums, mut values) = (vec![0.0; output.width() + 2 * self.padding], vec![0.0; taps]);
            for place in 0..x.desc.rows() {
                let patch = &x.row_bytes(place)[channel * taps * output.dtype().block_bytes()..];
                output.dtype().decode(patch, &mut values);
                sums[place * self.stride..]
                    .iter_mut()
                    .zip(&values)
                    .for_each(|(sum, &value)| *sum += f64::from(value));
            }
            sums[self.padding..][..output.width()].iter().map(|&sum| sum as f32).collect()
        })
    }
}
