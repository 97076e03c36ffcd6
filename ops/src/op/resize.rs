//! Padding, rolling and resampling.

use super::*;

/// F32 holds every coordinate up to this.
const MAX_SIZE: usize = 1 << 24;
/// Sums of a few sizes and offsets up to this fit an `i32`.
const MAX_EXTENT: usize = 1 << 29;

/// Where a resized tensor's values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Sampling {
    /// The input starts at these coordinates, which may be negative, and zeros surround it.
    Padded([i32; 4]),
    /// The same, but the input repeats in every direction.
    Wrapped([i32; 4]),
    /// The input is stretched over the result. A coordinate is divided by the ratio of the sizes, in F32.
    Nearest,
    /// As [`Self::Padded`], but the input is mirrored about its first and its last values.
    Reflected([i32; 4]),
    /// Linear interpolation along the first two axes, and [`Self::Nearest`] along the others.
    Bilinear {
        /// Whether the centres of the corner values coincide, and not their outer edges.
        align_corners: bool,
        /// Whether the filter widens where the image shrinks.
        antialias: bool,
    },
    /// The same by cubic convolution, with PyTorch's coefficient of -0.75.
    Bicubic {
        /// Whether the centres of the corner values coincide, and not their outer edges.
        align_corners: bool,
    },
}

impl Sampling {
    /// Where the input starts in the result, unless it is stretched.
    #[doc(hidden)]
    pub fn start(self) -> Option<[i32; 4]> {
        let (Self::Padded(start) | Self::Wrapped(start) | Self::Reflected(start)) = self else { return None };
        Some(start)
    }

    /// Whether a value is blended from several.
    #[doc(hidden)]
    pub fn interpolates(self) -> bool {
        matches!(self, Self::Bilinear { .. } | Self::Bicubic { .. })
    }

    fn aligns_corners(self) -> bool {
        matches!(self, Self::Bilinear { align_corners: true, .. } | Self::Bicubic { align_corners: true })
    }

    /// The coordinate of a value's centre, less its index.
    #[doc(hidden)]
    pub fn centre(self) -> f32 {
        if self.aligns_corners() { 0.0 } else { 0.5 }
    }
}

/// The weight of a value at `distance` in cubic convolution.
fn cubic(distance: f32) -> f32 {
    const A: f32 = -0.75;
    if distance <= 1.0 {
        ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0
    } else {
        A * (distance - 1.0) * (distance - 2.0) * (distance - 2.0)
    }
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
            Sampling::Reflected(start) => {
                let period = (2 * size - 2).max(1);
                let at = shifted(start).rem_euclid(period as i64) as usize;
                Some(at.min(period - at))
            }
            _ => Some(((index as f32 / self.ratio(axis, size)) as usize).min(size - 1)),
        }
    }

    /// The factor by which an input of `size` values is stretched along `axis`.
    #[inline]
    #[doc(hidden)]
    pub fn ratio(&self, axis: usize, size: usize) -> f32 {
        let ends = usize::from(self.sampling.aligns_corners() && axis < 2 && size.min(self.shape[axis]) > 1);
        (self.shape[axis] - ends) as f32 / (size - ends) as f32
    }

    /// The input's coordinates along one of the first two axes that `index` is interpolated from, with their weights.
    /// Coordinates are computed in F32, as ggml's are.
    #[doc(hidden)]
    pub fn taps(&self, axis: usize, size: usize, index: usize) -> impl Iterator<Item = (usize, f32)> + use<> {
        let (ratio, centre) = (self.ratio(axis, size), self.sampling.centre());
        let position = (index as f32 + centre) / ratio - centre;
        let is_cubic = matches!(self.sampling, Sampling::Bicubic { .. });
        let antialias = matches!(self.sampling, Sampling::Bilinear { antialias: true, .. });
        let radius = if antialias { ratio.recip().max(1.0) } else { 1.0 + f32::from(is_cubic) };
        let weight = move |at: i64| {
            let distance = (at as f32 - position).abs();
            if is_cubic { cubic(distance) } else { (1.0 - distance / radius).max(0.0) }
        };
        let below = position.floor() as i64;
        // The widened filter is cut off at the edges and normalized. The others repeat the edge values.
        let range = if antialias {
            let [start, end] = [-radius, radius].map(|reach| (position + reach + 2.0 * centre) as i64);
            start.max(0)..end.min(size as i64)
        } else {
            below + 1 - radius as i64..below + 1 + radius as i64
        };
        let total =
            if antialias { range.clone().map(weight).sum::<f32>().max(f32::MIN_POSITIVE) } else { 1.0 };
        range.map(move |at| (at.clamp(0, size as i64 - 1) as usize, weight(at) / total))
    }

    /// The offset in `x` of the image that gives row `row` of an interpolated result.
    #[doc(hidden)]
    pub fn source_image(&self, x: &TensorDesc, row: usize) -> usize {
        self.source_row(x, row - row % self.shape[1]).expect("a stretched input has no padding")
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

// | `pad`, `pad_wrapped`, `pad_reflected` | x | the lists `shape` = 1, and `start`, the offset of x in the result |
// | `upscale` | x | the list `shape` = 1 |
// | `upscale_bilinear`, `upscale_bicubic` | x | the list `shape` = 1, `align_corners`, and for the first `antialias` |
pub(super) const CONSTRUCTORS: &[Constructor] = &[
    ("pad", |p| resize(Sampling::Padded(p.list("start", 0)?), p)),
    ("pad_wrapped", |p| resize(Sampling::Wrapped(p.list("start", 0)?), p)),
    ("pad_reflected", |p| resize(Sampling::Reflected(p.list("start", 0)?), p)),
    ("upscale", |p| resize(Sampling::Nearest, p)),
    ("upscale_bilinear", |p| {
        resize(
            Sampling::Bilinear { align_corners: p.flag("align_corners")?, antialias: p.flag("antialias")? },
            p,
        )
    }),
    ("upscale_bicubic", |p| resize(Sampling::Bicubic { align_corners: p.flag("align_corners")? }, p)),
];

fn resize(sampling: Sampling, params: &mut Params) -> Parsed<Op> {
    Ok(Op::Resize(Resize { shape: params.list("shape", 1)?, sampling }))
}

impl Definition for Resize {
    fn properties(&self) -> Properties {
        let name = if self.sampling.start().is_some() { "pad" } else { "upscale" };
        Properties::new(name).tolerance(self.sampling.interpolates().then_some(F32_ACCUMULATION))
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [x] = exactly(inputs)?;
        x.operand("the input").typed(&[DType::F32])?;
        Refusal::check_layout(!x.is_empty(), "the input", "an image of at least one value")?;
        let (start, limit) = self.sampling.start().map_or(([0; 4], MAX_SIZE), |start| (start, MAX_EXTENT));
        let extents = [self.shape, x.shape(), start.map(|at| at.unsigned_abs() as usize)];
        for extent in extents.into_iter().flatten() {
            Refusal::check_limit("an extent of a resized tensor", extent, limit)?;
        }
        TensorDesc::contiguous(DType::F32, &self.shape)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let x = inputs[0];
        let ([width, height, ..], [step, row_step, ..]) = (x.desc.shape(), x.desc.strides());
        let at =
            move |offset: usize| bytemuck::pod_read_unaligned::<f32>(&x.bytes[offset..][..size_of::<f32>()]);
        Reference::rows(output, Reference::MEMORY_BOUND, move |row| {
            let copied =
                |column| Some(at(self.source_row(x.desc, row)? + self.source(0, width, column)? * step));
            let blended = |column| {
                let (image, mut sum) = (self.source_image(x.desc, row), 0.0);
                for (y, y_weight) in self.taps(1, height, row % self.shape[1]) {
                    for (x, x_weight) in self.taps(0, width, column) {
                        sum += f64::from(y_weight)
                            * f64::from(x_weight)
                            * f64::from(at(image + y * row_step + x * step));
                    }
                }
                sum as f32
            };
            let value = |column| {
                if self.sampling.interpolates() { blended(column) } else { copied(column).unwrap_or(0.0) }
            };
            (0..self.shape[0]).map(value).collect()
        })
    }
}
