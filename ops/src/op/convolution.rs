//! Convolutions that mix channels: in two or three dimensions, and transposed.

pub(super) use super::window::MAX_EXTENT;
pub use super::window::{Patches, Space, Window, coordinates};
use super::*;

/// F32 or F16 weights `[width, height, channels, outputs]` slide over F32 images `[width, height, channels,
/// images]`, giving F32 `[width, height, outputs, images]`. Devices may round the images to the weights' type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Convolution {
    /// Its size is the weights', and one tap deep.
    pub window: Window,
    /// Whether a third input holds an F32 bias for each output.
    pub bias: bool,
}

// | `convolution` | weights, images, [bias] | the lists `size` = 1 (the weights' width and height), `stride` = 1, `padding`, `dilation` = 1; `bias` |
// | `convolution_3d` | weights, volumes, [bias] | those of `convolution`; **`channels`** |
// | `transposed_convolution_1d`, `transposed_convolution_2d` | weights, images | the list `stride` = 1 |
pub(super) const CONSTRUCTORS: &[Constructor] = &[
    ("convolution", |p| Ok(Op::Convolution(Convolution { window: Window::read(p)?, bias: p.flag("bias")? }))),
    ("convolution_3d", |p| {
        Ok(Op::Convolution3d {
            window: Window::read(p)?,
            channels: p.required("channels")?,
            bias: p.flag("bias")?,
        })
    }),
    ("transposed_convolution_1d", |p| {
        Ok(Op::TransposedConvolution { space: Space::Line, stride: [p.or("stride", 1)?, 1] })
    }),
    ("transposed_convolution_2d", |p| {
        Ok(Op::TransposedConvolution { space: Space::Plane, stride: p.list("stride", 1)? })
    }),
];

/// Any of these convolutions as the product of *filters* and patches.
///
/// A transposed one is a sub-pixel convolution. It has a filter for each output channel and each *phase*, which is a
/// result's coordinates modulo the stride. That filter holds every stride-th tap, in reverse.
#[derive(Clone, Copy, Debug)]
pub struct ImplicitGemm {
    /// The window of a filter, over the images.
    pub patches: Patches,
    /// F32 or F16.
    pub weight_type: DType,
    /// The weights' strides for the three axes, the input channels and the output channels.
    pub weight_strides: [usize; 5],
    /// The weights' taps along the width and the height.
    pub stored_taps: [usize; 2],
    /// Channels in an image of the result.
    pub out_channels: usize,
    /// Whether filters hold their taps in reverse.
    pub is_transposed: bool,
    /// The phases along the width and the height. They count fastest among the filters.
    pub phases: [usize; 2],
    /// The result's width, height and depth. The last places of some phases may lie beyond them.
    pub result: [usize; 3],
}

impl ImplicitGemm {
    /// Refuses the signature of any other op.
    pub fn of(signature: &Signature) -> Result<Self, Refusal> {
        let inputs = signature.inputs();
        match signature.op() {
            Op::Convolution(Convolution { window, .. }) => Self::direct(window, Space::Plane, inputs),
            Op::Convolution3d { window, channels, .. } => {
                Self::direct(window, Space::Volume { channels }, inputs)
            }
            Op::FusedConvolution(op) => op.gemm(inputs),
            Op::TransposedConvolution { space, stride } => Self::transposed(stride, space, inputs),
            op => Err(Refusal::Op { name: op.name().into() }),
        }
    }

    /// The first two `inputs` are the weights and the images.
    pub(super) fn direct(window: Window, space: Space, inputs: &[TensorDesc]) -> Result<Self, Refusal> {
        let (weights, patches) = (inputs[0], Patches::new(window, space, &inputs[1])?);
        let ([width, height, depth], channels) = (window.size.map(|size| size as usize), patches.channels);
        let ([.., last], [a, b, c, d]) = (weights.shape(), weights.strides());
        let (shape, weight_strides, out_channels) = match space {
            Space::Volume { .. } => {
                let shape = [width, height, depth, last.next_multiple_of(channels)];
                (shape, [a, b, c, d, d.saturating_mul(channels)], last / channels)
            }
            _ => ([width, height, channels, last], [a, b, 0, c, d], last),
        };
        weights.operand("the weights").shaped(shape)?;
        Ok(Self {
            patches,
            weight_type: weights.dtype(),
            weight_strides,
            stored_taps: [width, height],
            out_channels,
            is_transposed: false,
            phases: [1; 2],
            result: patches.places,
        })
    }

    fn transposed(stride: [u32; 2], space: Space, inputs: &[TensorDesc]) -> Result<Self, Refusal> {
        let (weights, phases) = (inputs[0], stride.map(|stride| stride as usize));
        let ([a, b, c, _], [sa, sb, sc, sd]) = (weights.shape(), weights.strides());
        let (stored_taps, weight_strides, out_channels) = match space {
            Space::Line if phases[1] == 1 => ([a, 1], [sa, 0, 0, sc, sb], b),
            Space::Plane => ([a, b], [sa, sb, 0, sd, sc], c),
            _ => {
                return Err(Refusal::parameter(
                    "the space",
                    "a plane, or a line with one stride",
                    format!("{space:?}"),
                ));
            }
        };
        Refusal::check_parameter(!phases.contains(&0), "a stride", "at least one", 0)?;
        let mut window = Window::new([1; 3]);
        for axis in 0..2 {
            Refusal::check_limit("an extent of a window", stored_taps[axis].max(phases[axis]), MAX_EXTENT)?;
            window.size[axis] = stored_taps[axis].div_ceil(phases[axis]) as u32;
            window.padding[axis] = window.size[axis].saturating_sub(1);
        }
        let patches = Patches::new(window, space, &inputs[1])?;
        let channels = patches.channels;
        weights.operand("the weights").shaped(if space == Space::Line {
            [a, b, channels, 1]
        } else {
            [a, b, c, channels]
        })?;
        let [width, height] = [0, 1].map(|axis| (patches.input[axis] - 1) * phases[axis] + stored_taps[axis]);
        Refusal::check_limit("an extent of the result", width.max(height), MAX_EXTENT)?;
        Refusal::check_limit(
            "the number of filters",
            out_channels.saturating_mul(phases[0] * phases[1]),
            MAX_EXTENT,
        )?;
        Ok(Self {
            patches,
            weight_type: weights.dtype(),
            weight_strides,
            stored_taps,
            out_channels,
            is_transposed: true,
            phases,
            result: [width, height, 1],
        })
    }

    /// How many filters there are.
    pub fn filters(&self) -> usize {
        self.out_channels * self.phases[0] * self.phases[1]
    }

    /// For each tap of filter `filter`, the offset of its weight for the first channel, unless that weight is zero.
    pub fn weight_offsets(&self, filter: usize) -> impl Iterator<Item = Option<usize>> {
        let [phases @ .., output] = coordinates(filter, [self.phases[0], self.phases[1], self.out_channels]);
        let size = self.patches.window.size.map(|size| size as usize);
        (0..self.patches.taps()).map(move |tap| {
            let mut tap = coordinates(tap, size);
            for axis in (0..2).filter(|_| self.is_transposed) {
                tap[axis] = phases[axis] + (size[axis] - 1 - tap[axis]) * self.phases[axis];
            }
            let exists = tap[0] < self.stored_taps[0] && tap[1] < self.stored_taps[1];
            let terms = tap.into_iter().zip(self.weight_strides).map(|(tap, stride)| tap * stride);
            exists.then(|| output * self.weight_strides[4] + terms.sum::<usize>())
        })
    }

    fn output(&self, space: Space) -> Result<TensorDesc, Refusal> {
        let ([width, height, depth], outputs, images) = (self.result, self.out_channels, self.patches.images);
        let shape = match space {
            Space::Line => [width, outputs, images, 1],
            Space::Plane => [width, height, outputs, images],
            Space::Volume { .. } => [width, height, depth, outputs.saturating_mul(images)],
        };
        TensorDesc::contiguous(DType::F32, &shape)
    }
}

/// Tensor cores truncate each partial sum instead of rounding it.
const TOLERANCE: f32 = 3e-5;

pub(super) fn check_types(weights: &TensorDesc, images: &TensorDesc) -> Result<(), Refusal> {
    weights.operand("the weights").typed(&[DType::F32, DType::F16])?;
    images.operand("the images").typed(&[DType::F32]).map(drop)
}

fn cost(signature: &Signature) -> Cost {
    let gemm = ImplicitGemm::of(signature).expect("the signature is valid");
    Cost::matmul(signature, signature.output().values(), gemm.patches.k())
}

/// A convolution over a plane or a volume.
pub(super) struct Direct {
    pub window: Window,
    pub space: Space,
    pub bias: bool,
}

impl Direct {
    /// A row of the reference's `output`.
    pub fn row(
        &self,
        weights: Tensor,
        x: Tensor,
        bias: Option<Tensor>,
        output: TensorDesc,
        row: usize,
    ) -> Vec<f32> {
        let patches = Patches::new(self.window, self.space, x.desc).expect("the signature is valid");
        let (width, lines) = (output.width(), patches.places[1] * patches.places[2]);
        let outputs = output.rows() / (lines * patches.images);
        let [line, channel, image] = coordinates(row, [lines, outputs, patches.images]);
        let rows = weights.desc.rows() / outputs;
        let filter: Vec<f32> = (0..rows).flat_map(|row| weights.row(channel * rows + row)).collect();
        let bias = bias.map_or(0.0, |bias| f64::from(bias.at::<f32>(channel)));
        let patch = |column| patches.values(x, (image * lines + line) * width + column);
        (0..width).map(|column| (bias + matmul::dot(&patch(column), &filter)) as f32).collect()
    }
}

impl Definition for Direct {
    fn properties(&self) -> Properties {
        Properties::new(if self.space == Space::Plane { "convolution" } else { "convolution_3d" })
            .tolerance(TOLERANCE)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let ([weights, images], [bias]) = with_optional(inputs, [self.bias])?;
        check_types(&weights, &images)?;
        let gemm = ImplicitGemm::direct(self.window, self.space, inputs)?;
        if let Some(bias) = bias {
            bias.operand("the bias").f32_vector(gemm.out_channels)?;
        }
        gemm.output(self.space)
    }

    fn cost(&self, signature: &Signature) -> Cost {
        cost(signature)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let patches = Patches::new(self.window, self.space, inputs[1].desc).expect("the signature is valid");
        // Each patch is gathered anew for each output value.
        Reference::rows(output, 16 * patches.k(), move |row| {
            self.row(inputs[0], inputs[1], inputs.get(2).copied(), output, row)
        })
    }
}

pub(super) struct Transposed {
    pub space: Space,
    pub stride: [u32; 2],
}

impl Definition for Transposed {
    fn properties(&self) -> Properties {
        let is_line = self.space == Space::Line;
        Properties::new(if is_line { "transposed_convolution_1d" } else { "transposed_convolution_2d" })
            .tolerance(TOLERANCE)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [weights, images] = exactly(inputs)?;
        check_types(&weights, &images)?;
        ImplicitGemm::transposed(self.stride, self.space, inputs)?.output(self.space)
    }

    fn cost(&self, signature: &Signature) -> Cost {
        cost(signature)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let (weights, x) = (inputs[0], inputs[1]);
        let gemm = ImplicitGemm::transposed(self.stride, self.space, &[*weights.desc, *x.desc]);
        let ImplicitGemm { patches, stored_taps: [_, taps], out_channels, result, .. } =
            gemm.expect("the signature is valid");
        let ([across, down], height) = (self.stride.map(|stride| stride as usize), patches.input[1]);
        // Each input value adds a multiple of the weights to the result.
        Reference::rows(output, 4 * patches.k(), move |row| {
            let [y, out_channel, image] = coordinates(row, [result[1], out_channels, patches.images]);
            let mut sums = vec![0.0; output.width()];
            for source in (0..height).filter(|source| (source * down..source * down + taps).contains(&y)) {
                for channel in 0..patches.channels {
                    let weights =
                        weights.row((channel * out_channels + out_channel) * taps + y - source * down);
                    let values = x.row((image * patches.channels + channel) * height + source);
                    for (at, value) in values.into_iter().enumerate() {
                        for (sum, &weight) in sums[at * across..].iter_mut().zip(&weights) {
                            *sum += f64::from(weight) * f64::from(value);
                        }
                    }
                }
            }
            sums.into_iter().map(|sum| sum as f32).collect()
        })
    }
}
