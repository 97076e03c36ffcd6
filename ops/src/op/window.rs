//! The sliding window of convolutions, pooling and im2col.

use std::ops::Range;

use super::*;

/// No size, step or padding is larger, so that a coordinate fits an `i32`.
pub(super) const MAX_EXTENT: usize = 1 << 28;

/// How a kernel slides over the width, the height and the depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Window {
    /// The kernel's taps.
    pub size: [u32; 3],
    /// The step between outputs.
    pub stride: [u32; 3],
    /// The zeros on each side of the input.
    pub padding: [u32; 3],
    /// The step between taps.
    pub dilation: [u32; 3],
}

impl Window {
    /// Adjacent taps at every position where they fit.
    pub fn new(size: [u32; 3]) -> Self {
        Self { size, stride: [1; 3], padding: [0; 3], dilation: [1; 3] }
    }

    pub(super) fn read(params: &mut Params) -> Parsed<Self> {
        Ok(Self {
            size: params.list("size", 1)?,
            stride: params.list("stride", 1)?,
            padding: params.list("padding", 0)?,
            dilation: params.list("dilation", 1)?,
        })
    }
}

/// Which axes of a tensor a window slides over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Space {
    /// `[width, channels, images]`.
    Line,
    /// `[width, height, channels, images]`.
    Plane,
    /// `[width, height, depth, channels * images]`.
    Volume {
        /// How many of the last axis belong to one image.
        channels: u32,
    },
}

/// A window laid over one input. Each array has the width, the height and the depth.
#[derive(Clone, Copy, Debug)]
pub struct Patches {
    /// How it slides.
    pub window: Window,
    /// The input's size.
    pub input: [usize; 3],
    /// The output's size: the positions that the window takes.
    pub places: [usize; 3],
    /// Channels in an image.
    pub channels: usize,
    /// How many images there are.
    pub images: usize,
    /// The input's strides for the three axes, the channels and the images.
    pub strides: [usize; 5],
}

impl Patches {
    /// Checks that the window fits the input.
    pub fn new(window: Window, space: Space, x: &TensorDesc) -> Result<Self, Refusal> {
        let ([a, b, c, d], [sa, sb, sc, sd]) = (x.shape(), x.strides());
        let (axes, input, channels, images, strides) = match space {
            Space::Line => {
                x.operand("the input").shaped([a, b, c, 1])?;
                (1, [a, 1, 1], b, c, [sa, 0, 0, sb, sc])
            }
            Space::Plane => (2, [a, b, 1], c, d, [sa, sb, 0, sc, sd]),
            Space::Volume { channels } => {
                let channels = channels as usize;
                x.operand("the input").shaped([a, b, c, d.next_multiple_of(channels.max(1))])?;
                (3, [a, b, c], channels, d / channels.max(1), [sa, sb, sc, sd, sd.saturating_mul(channels)])
            }
        };
        let mut places = [1; 3];
        for axis in 0..3 {
            let settings @ [size, stride, padding, dilation] =
                [window.size, window.stride, window.padding, window.dilation].map(|all| all[axis] as usize);
            let found = settings.into_iter().fold(input[axis], usize::max);
            Refusal::check_limit("an extent of a window or its input", found, MAX_EXTENT)?;
            let is_valid = size * stride != 0 && dilation != 0 && (axis < axes || settings == [1, 1, 0, 1]);
            // As in ggml, a window that overhangs the padded input by less than a stride still has one place.
            let (padded, span) = (input[axis] + 2 * padding, size.saturating_sub(1) * dilation + 1);
            let slack = (is_valid && span < padded + stride).then(|| padded.saturating_sub(span));
            let misfit = || {
                Refusal::parameter(
                    "the window",
                    "one that moves, and fits the padded input",
                    format!("{window:?}"),
                )
            };
            places[axis] = slack.ok_or_else(misfit)? / stride + 1;
        }
        Refusal::check_layout(!x.is_empty() && channels > 0, "the input", "an image of at least one value")?;
        let found = window.size.iter().fold(channels, |values, &size| values.saturating_mul(size as usize));
        Refusal::check_limit("the size of a patch", found, MAX_EXTENT)?;
        Ok(Self { window, input, places, channels, images, strides })
    }

    /// Values of one channel in a patch.
    pub fn taps(&self) -> usize {
        self.window.size.iter().map(|&size| size as usize).product()
    }

    /// Values in a patch: the K of the equivalent matmul.
    pub fn k(&self) -> usize {
        self.taps() * self.channels
    }

    /// Patches in an image.
    pub fn per_image(&self) -> usize {
        self.places.iter().product()
    }

    /// The input's coordinate along `axis` under `tap` at `place`, unless that is padding.
    #[inline]
    pub fn coordinate(&self, axis: usize, place: usize, tap: usize) -> Option<usize> {
        let Window { stride, padding, dilation, .. } = &self.window;
        let padded = place * stride[axis] as usize + tap * dilation[axis] as usize;
        padded.checked_sub(padding[axis] as usize).filter(|&at| at < self.input[axis])
    }

    /// The places along `axis` where `tap` is over the input.
    pub fn places_inside(&self, axis: usize, tap: usize) -> Range<usize> {
        let Window { stride, padding, dilation, .. } = &self.window;
        let [start, end] = [0, self.input[axis]].map(|edge| {
            let distance = (edge + padding[axis] as usize).saturating_sub(tap * dilation[axis] as usize);
            distance.div_ceil(stride[axis] as usize).min(self.places[axis])
        });
        start..end
    }

    /// For each tap of patch `patch`, the offset of its value in the first channel, unless that is padding.
    pub fn tap_offsets(&self, patch: usize) -> impl Iterator<Item = Option<usize>> + use<> {
        let (patches, size) = (*self, self.window.size.map(|size| size as usize));
        let (place, image) = (coordinates(patch, self.places), patch / self.per_image());
        (0..self.taps()).map(move |tap| {
            let tap = coordinates(tap, size);
            (0..3).try_fold(image * patches.strides[4], |offset, axis| {
                Some(offset + patches.coordinate(axis, place[axis], tap[axis])? * patches.strides[axis])
            })
        })
    }

    /// The values of one channel in patch `patch` of F32 `x`, with None for padding.
    pub(super) fn channel_values(&self, x: Tensor<'_>, patch: usize, channel: usize) -> Vec<Option<f32>> {
        let value = |offset: usize| x.at((offset + channel * self.strides[3]) / size_of::<f32>());
        self.tap_offsets(patch).map(|offset| offset.map(value)).collect()
    }

    /// The values of patch `patch` of `x`, channel by channel.
    pub(super) fn values(&self, x: Tensor<'_>, patch: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.k()];
        for (tap, offset) in self.tap_offsets(patch).enumerate() {
            let Some(offset) = offset else { continue };
            for channel in 0..self.channels {
                let value = &mut values[channel * self.taps() + tap..][..1];
                x.desc.dtype().decode(&x.bytes[offset + channel * self.strides[3]..], value);
            }
        }
        values
    }
}

/// Where item `number` lies in a box of these sizes, which repeats.
#[inline]
pub fn coordinates(number: usize, [a, b, c]: [usize; 3]) -> [usize; 3] {
    [number % a, number / a % b, number / (a * b) % c]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patches(window: Window, space: Space) -> Result<Patches, Refusal> {
        Patches::new(window, space, &TensorDesc::contiguous(DType::F32, &[5, 4, 2, 3]).unwrap())
    }

    #[test]
    fn a_corner_patch_starts_in_the_padding() {
        let window = Window { stride: [2, 2, 1], padding: [1, 1, 0], ..Window::new([2, 2, 1]) };
        let patches = patches(window, Space::Plane).unwrap();
        assert_eq!((patches.places, patches.k()), ([3, 3, 1], 8));
        assert_eq!(patches.tap_offsets(9).collect::<Vec<_>>(), [None, None, None, Some(160)]);
    }

    #[test]
    fn windows_that_do_not_fit_are_refused() {
        let plain = Window::new([3, 3, 1]);
        for window in [Window::new([6, 1, 1]), Window::new([1, 1, 2]), Window { stride: [0, 1, 1], ..plain }]
        {
            assert!(matches!(patches(window, Space::Plane), Err(Refusal::Parameter { .. })));
        }
        let far = Window { padding: [u32::MAX, 0, 0], ..plain };
        assert!(matches!(patches(far, Space::Plane), Err(Refusal::TooLarge { .. })));
        assert!([0, 2].iter().all(|&channels| patches(plain, Space::Volume { channels }).is_err()));
    }
}
