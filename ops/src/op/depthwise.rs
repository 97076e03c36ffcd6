//! Windows that slide over each channel apart: depthwise convolution and pooling.

use super::window::Patches;
use super::*;

/// What pooling makes of the values under a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Pooling {
    /// The largest, and at least `f32::MIN`, as in ggml. Padding and NaNs are ignored.
    Max,
    /// The mean, in which padding counts as zeros.
    Mean,
    /// The mean of those that are not padding, or zero if all are.
    MeanInside,
}

// | `depthwise_convolution` | weights, images | the lists of `convolution` |
// | `pool_max`, `pool_mean`, `pool_mean_inside` | images | the lists of `convolution` but `dilation` |
pub(super) const CONSTRUCTORS: &[Constructor] = &[
    ("depthwise_convolution", |p| Ok(Op::DepthwiseConvolution { window: Window::read(p)? })),
    ("pool_max", |p| Ok(Op::Pool { window: Window::read(p)?, pooling: Pooling::Max })),
    ("pool_mean", |p| Ok(Op::Pool { window: Window::read(p)?, pooling: Pooling::Mean })),
    ("pool_mean_inside", |p| Ok(Op::Pool { window: Window::read(p)?, pooling: Pooling::MeanInside })),
];

fn output(window: Window, images: &TensorDesc) -> Result<TensorDesc, Refusal> {
    let Patches { places, channels, images, .. } = Patches::new(window, Space::Plane, images)?;
    TensorDesc::contiguous(DType::F32, &[places[0], places[1], channels, images])
}

/// `reduce` gets the channel, and the value under each tap.
fn reference<'a>(
    window: Window,
    images: Tensor<'a>,
    output: TensorDesc,
    reduce: impl Fn(usize, Vec<Option<f32>>) -> f32 + 'a,
) -> Reference<'a> {
    let patches = Patches::new(window, Space::Plane, images.desc).expect("the signature is valid");
    Reference::rows(output, 16 * patches.taps(), move |row| {
        let ([y, channel, image], [width, height, ..]) = (output.coordinates(row), output.shape());
        let row = ((image * height + y) * width..).take(width);
        row.map(|patch| reduce(channel, patches.channel_values(images, patch, channel))).collect()
    })
}

pub(super) struct Depthwise(pub Window);

impl Definition for Depthwise {
    fn properties(&self) -> Properties {
        Properties::new("depthwise_convolution").layout(Layout::Strided).tolerance(F32_ACCUMULATION)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [weights, images] = exactly(inputs)?;
        convolution::check_types(&weights, &images)?;
        let [width, height, _] = self.0.size.map(|size| size as usize);
        weights.operand("the weights").shaped([width, height, 1, images.shape()[2]])?;
        output(self.0, &images)
    }

    fn cost(&self, signature: &Signature) -> Cost {
        Cost::matmul(
            signature,
            signature.output().values(),
            self.0.size[0] as usize * self.0.size[1] as usize,
        )
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let height = self.0.size[1] as usize;
        reference(self.0, inputs[1], output, move |channel, values| {
            let weights: Vec<f32> =
                (0..height).flat_map(|row| inputs[0].row(channel * height + row)).collect();
            matmul::dot(&weights, &values.iter().map(|value| value.unwrap_or(0.0)).collect::<Vec<_>>()) as f32
        })
    }
}

pub(super) struct Pool {
    pub window: Window,
    pub pooling: Pooling,
}

impl Definition for Pool {
    fn properties(&self) -> Properties {
        match self.pooling {
            // Only the sign of a zero may differ.
            Pooling::Max => Properties::new("pool_max").tolerance(0.0),
            Pooling::Mean => Properties::new("pool_mean").tolerance(F32_ACCUMULATION),
            Pooling::MeanInside => Properties::new("pool_mean_inside").tolerance(F32_ACCUMULATION),
        }
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let ([images], dilation) = (exactly(inputs)?, self.window.dilation);
        Refusal::check_parameter(dilation == [1; 3], "the dilation", "1", format_args!("{dilation:?}"))?;
        images.operand("the images").typed(&[DType::F32])?.contiguous_rows()?;
        output(self.window, &images)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        reference(self.window, inputs[0], output, |_, values| {
            let inside = values.iter().flatten().copied();
            let mean =
                |count: usize| (inside.clone().map(f64::from).sum::<f64>() / count.max(1) as f64) as f32;
            match self.pooling {
                Pooling::Max => inside.clone().fold(f32::MIN, f32::max),
                Pooling::Mean => mean(values.len()),
                Pooling::MeanInside => mean(inside.clone().count()),
            }
        })
    }
}
