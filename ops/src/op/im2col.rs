//! im2col: the patches of images as the rows of a matrix.

use super::convolution::Patches;
use super::*;

/// im2col: makes a row of each patch of an F32 or F16 input: channel by channel, taps innermost.
///
/// The result is `[taps * channels, ...]` with the positions along each axis of the space, and then the images.
/// The last two of a volume's share an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Unfold {
    /// Along the axes that the space lacks, it is that of [`Window::new`] with one tap.
    pub window: Window,
    /// The meaning of the input's axes.
    pub space: Space,
    /// F32 or F16.
    pub to: DType,
}

// | `unfold_line`, `unfold_plane`, `unfold_volume` (im2col in 1, 2 or 3 dimensions) | images | the lists of `convolution`; `to` = F32; for a volume, **`channels`** |
pub(super) const CONSTRUCTORS: &[Constructor] = &[
    ("unfold_line", |p| unfold(Space::Line, p)),
    ("unfold_plane", |p| unfold(Space::Plane, p)),
    ("unfold_volume", |p| unfold(Space::Volume { channels: p.required("channels")? }, p)),
];

fn unfold(space: Space, params: &mut Params) -> Parsed<Op> {
    Ok(Op::Unfold(Unfold { window: Window::read(params)?, space, to: params.or("to", DType::F32)? }))
}

impl Definition for Unfold {
    fn properties(&self) -> Properties {
        Properties::new("unfold")
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [x] = exactly(inputs)?;
        x.operand("the input").typed(&[DType::F32, DType::F16])?;
        let patches = Patches::new(self.window, self.space, &x)?;
        let ([width, height, depth], images) = (patches.places, patches.images);
        let [third, fourth] = match self.space {
            Space::Line => [images, 1],
            _ => [height, depth.saturating_mul(images)],
        };
        let result = TensorDesc::contiguous(self.to, &[patches.k(), width, third, fourth])?;
        result.operand("the result").typed(&[DType::F32, DType::F16])?;
        Ok(result)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let patches = Patches::new(self.window, self.space, inputs[0].desc).expect("the signature is valid");
        Reference::rows(output, Reference::MEMORY_BOUND, move |row| patches.values(inputs[0], row))
    }
}
