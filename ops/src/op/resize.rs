//! Padding and nearest-neighbour upscaling.

use super::*;

/// F32 holds every coordinate up to this.
const MAX_SIZE: usize = 1 << 24;

/// Where a resized tensor's values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Sampling {
    /// The input starts at these coordinates, which may be negative, and zeros surround it.
    Padded([i32; 4]),
    /// The same, but the input repeats in every direction.
    Wrapped([i32; 4]),
    /// The input is stretched over the result. A coordinate is divided by the ratio of the sizes, in F32.
    Nearest,
}

/// Gives an F32 tensor with any strides another shape, axis by axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Resize {
    /// The result's.
    pub shape: [usize; 4],
    /// What fills it.
    pub sampling: Sampling,
}

impl Resize {
    /// Which of the input's `size` values along `axis` is at `index` in the result. None stands for zero.
    #[inline]
    #[doc(hidden)]
    pub fn source(&self, axis: usize, size: usize, index: usize) -> Option<usize> {
        let shifted = |start: [i32; 4]| index as i64 - i64::from(start[axis]);
        match self.sampling {
            Sampling::Padded(start) => usize::try_from(shifted(start)).ok().filter(|&at| at < size),
            Sampling::Wrapped(start) => Some(shifted(start).rem_euclid(size as i64) as usize),
            Sampling::Nearest => {
                Some(((index as f32 / (self.shape[axis] as f32 / size as f32)) as usize).min(size - 1))
            }
        }
    }

    /// The offset in `x` of the row that gives row `row` of the result.
    #[doc(hidden)]
    pub fn source_row(&self, x: &TensorDesc, mut row: usize) -> Option<usize> {
        (1..4).try_fold(0, |offset, axis| {
            let at = self.source(axis, x.shape()[axis], row % self.shape[axis])?;
            row /= self.shape[axis];
            Some(offset + at * x.strides()[axis])
        })
    }
}

// | `pad`, `pad_wrapped` | x | the lists `shape` = 1, and `start`, the offset of x in the result |
// | `upscale` | x | the list `shape` = 1 |
pub(super) const CONSTRUCTORS: &[Constructor] = &[
    ("pad", |p| resize(Sampling::Padded(p.list("start", 0)?), p)),
    ("pad_wrapped", |p| resize(Sampling::Wrapped(p.list("start", 0)?), p)),
    ("upscale", |p| resize(Sampling::Nearest, p)),
];

fn resize(sampling: Sampling, params: &mut Params) -> Parsed<Op> {
    Ok(Op::Resize(Resize { shape: params.list("shape", 1)?, sampling }))
}

impl Definition for Resize {
    fn properties(&self) -> Properties {
        let name = if self.sampling == Sampling::Nearest { "upscale" } else { "pad" };
        Properties::new(name)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [x] = exactly(inputs)?;
        x.operand("the input").typed(&[DType::F32])?;
        Refusal::check_layout(!x.is_empty(), "the input", "an image of at least one value")?;
        let (start, limit) = match self.sampling {
            Sampling::Padded(start) | Sampling::Wrapped(start) => (start, convolution::MAX_EXTENT),
            Sampling::Nearest => ([0; 4], MAX_SIZE),
        };
        let extents = [self.shape, x.shape(), start.map(|at| at.unsigned_abs() as usize)];
        for extent in extents.into_iter().flatten() {
            Refusal::check_limit("an extent of a resized tensor", extent, limit)?;
        }
        TensorDesc::contiguous(DType::F32, &self.shape)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let x = inputs[0];
        Reference::rows(output, Reference::MEMORY_BOUND, move |row| {
            let start = self.source_row(x.desc, row);
            let value = |column| {
                let offset = start? + self.source(0, x.desc.width(), column)? * x.desc.strides()[0];
                Some(bytemuck::pod_read_unaligned(&x.bytes[offset..][..size_of::<f32>()]))
            };
            (0..self.shape[0]).map(|column| value(column).unwrap_or(0.0)).collect()
        })
    }
}
