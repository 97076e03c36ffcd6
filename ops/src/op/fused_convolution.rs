//! A convolution fused with the concatenation and the padding before it, and with its epilogue.

use super::convolution::{Direct, ImplicitGemm, MAX_EXTENT};
use super::*;

/// Concatenates images along their third axis, pads them with zeros, convolves them and adds the bias. Then it applies
/// a leaky ReLU, multiplies by a factor and adds a residual.
///
/// The inputs are the weights, the parts of the images, and then the bias and the residual if it has them.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct FusedConvolution {
    /// Its size is the weights'.
    pub window: Window,
    /// A plane, whose parts hold channels, or a volume, whose parts hold frames.
    pub space: Space,
    /// How many tensors make up the images.
    pub parts: u8,
    /// The zeros before and after each axis of the space, besides the window's.
    pub zeros: [[u32; 2]; 3],
    /// Whether there is an F32 bias for each output.
    pub bias: bool,
    /// Multiplies the values below zero.
    pub slope: f32,
    /// Multiplies every value.
    pub factor: f32,
    /// Whether there is a contiguous F32 residual as large as the result.
    pub residual: bool,
}

/// The inputs of a [`FusedConvolution`], or anything that has an item for each.
pub struct Inputs<'a, T> {
    /// F32 or F16.
    pub weights: T,
    /// F32, in order.
    pub parts: &'a [T],
    /// If it has one.
    pub bias: Option<T>,
    /// Likewise.
    pub residual: Option<T>,
}

impl FusedConvolution {
    /// Enough for a dense block of ESRGAN.
    pub const MAX_PARTS: usize = 5;

    /// The convolution that `op` is, unless it is a transposed one or none.
    pub fn of(op: Op) -> Option<Self> {
        match op {
            Op::Convolution(Convolution { window, bias }) => Some(Self::plain(window, Space::Plane, bias)),
            Op::Convolution3d { window, channels, bias } => {
                Some(Self::plain(window, Space::Volume { channels }, bias))
            }
            Op::FusedConvolution(op) => Some(op),
            _ => None,
        }
    }

    /// With nothing fused.
    pub fn plain(window: Window, space: Space, bias: bool) -> Self {
        Self { window, space, parts: 1, zeros: [[0; 2]; 3], bias, slope: 1.0, factor: 1.0, residual: false }
    }

    /// The simplest op that does the same.
    pub fn op(self) -> Op {
        let Self { window, space, bias, .. } = self;
        match space {
            _ if self != Self::plain(window, space, bias) => Op::FusedConvolution(self),
            Space::Volume { channels } => Op::Convolution3d { window, channels, bias },
            _ => Op::Convolution(Convolution { window, bias }),
        }
    }

    /// Names the inputs.
    pub fn inputs<'a, T: Copy>(&self, all: &'a [T]) -> Result<Inputs<'a, T>, Refusal> {
        let count = usize::from(self.parts);
        Refusal::check_parameter((1..=Self::MAX_PARTS).contains(&count), "the parts", "one to five", count)?;
        let too_few = Refusal::InputCount { expected: "more", found: all.len() };
        let (first, rest) = all.split_at_checked(1 + count).ok_or(too_few)?;
        let ([], [bias, residual]) = with_optional(rest, [self.bias, self.residual])?;
        Ok(Inputs { weights: first[0], parts: &first[1..], bias, residual })
    }

    /// The images that the window slides over, as if they were stored.
    fn padded(&self, parts: &[TensorDesc]) -> Result<TensorDesc, Refusal> {
        let join = |all: TensorDesc, part: &TensorDesc| Op::Concat { axis: 2 }.output(&[all, *part], None);
        let joined = parts[1..].iter().try_fold(parts[0], join)?;
        let are_filled = parts.iter().all(|part| !part.is_empty());
        Refusal::check_layout(are_filled, "a part", "an image of at least one value")?;
        let fits = self.space != Space::Line && (self.space != Space::Plane || self.zeros[2] == [0; 2]);
        Refusal::check_layout(fits, "the images", "planes or volumes, padded along their own axes")?;
        let mut shape = joined.shape();
        for (size, [before, after]) in shape.iter_mut().zip(self.zeros) {
            *size = size.saturating_add(before as usize + after as usize);
            Refusal::check_limit("an extent of the padded images", *size, MAX_EXTENT)?;
        }
        TensorDesc::contiguous(joined.dtype(), &shape)
    }

    /// Its window's padding counts all the zeros before the images. The strides of its patches describe no part.
    pub(super) fn gemm(&self, inputs: &[TensorDesc]) -> Result<ImplicitGemm, Refusal> {
        let Inputs { weights, parts, .. } = self.inputs(inputs)?;
        let mut gemm = ImplicitGemm::direct(self.window, self.space, &[weights, self.padded(parts)?])?;
        for (axis, [before, after]) in self.zeros.into_iter().enumerate() {
            gemm.patches.window.padding[axis] += before;
            gemm.patches.input[axis] -= (before + after) as usize;
        }
        Ok(gemm)
    }

    fn direct(&self) -> Direct {
        Direct { window: self.window, space: self.space, bias: self.bias }
    }
}

impl Definition for FusedConvolution {
    fn properties(&self) -> Properties {
        Properties { name: "fused_convolution", ..self.direct().properties() }
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let Inputs { weights, parts, bias, residual } = self.inputs(inputs)?;
        let unfused: Vec<_> = [weights, self.padded(parts)?].into_iter().chain(bias).collect();
        let result = self.direct().output(&unfused, None)?;
        if let Some(residual) = residual {
            residual.operand("the residual").f32_vector(result.values())?;
        }
        Ok(result)
    }

    fn cost(&self, signature: &Signature) -> Cost {
        self.direct().cost(signature)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let Inputs { weights, parts, bias, residual } = self.inputs(inputs).expect("the signature is valid");
        let descs: Vec<_> = parts.iter().map(|part| *part.desc).collect();
        let desc = self.padded(&descs).expect("the signature is valid");
        let ([left, top, mut front], strides) =
            (self.zeros.map(|[before, _]| before as usize), desc.strides());
        let mut bytes = vec![0; desc.span()];
        for part in parts {
            for row in 0..part.desc.rows() {
                let ([y, z, item], values) = (part.desc.coordinates(row), part.gather(row));
                let start: usize =
                    [left, top + y, front + z, item].iter().zip(strides).map(|(at, by)| at * by).sum();
                bytes[start..][..values.len()].copy_from_slice(&values);
            }
            front += part.desc.shape()[2];
        }
        let work =
            16 * weights.desc.values() / output.shape()[if self.space == Space::Plane { 2 } else { 3 }];
        Reference::rows(output, work, move |row| {
            let mut values =
                self.direct().row(weights, Tensor { desc: &desc, bytes: &bytes }, bias, output, row);
            for (value, at) in values.iter_mut().zip(row * output.width()..) {
                *value = *value * if *value > 0.0 { 1.0 } else { self.slope } * self.factor;
                *value += residual.map_or(0.0, |residual| residual.at::<f32>(at));
            }
            values
        })
    }
}
