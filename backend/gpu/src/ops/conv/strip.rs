//! Strips: the rows and frames of an image that `conv_pack` packs at once, and how they lie in scratch.

use std::ops::Range;

use gyre_ops::convolution::Patches;

use super::*;
use crate::ops::args::WindowAxis;

/// A strip takes fewer frames sooner than fewer rows than this, since the rows at its edges are packed twice.
const MIN_ROWS: usize = 32;
/// From this width on, lines are padded to whole sectors of results, which wastes under 3%.
const ALIGNED_WIDTH: usize = 256;
const SECTOR_VALUES: usize = 8;

/// Whether the taps along `axis` read shifted runs of the same pixels. If not, each has a copy of those that it reads.
pub(super) fn is_shifted(Patches { window, places, .. }: &Patches, axis: usize) -> bool {
    window.stride[axis] == 1 && window.dilation[axis] as usize <= places[axis]
}

pub(super) struct Strip {
    /// The window's places that it serves, along each axis.
    pub places: [Range<usize>; 3],
    /// Its packed width, height and depth, and its copies along each of those.
    pub sizes: [usize; 6],
}

impl Strip {
    pub fn new(patches: &Patches, rows: Range<usize>, frames: Range<usize>) -> Self {
        let (places, mut sizes) = ([0..patches.places[0], rows, frames], [1; 6]);
        for axis in 0..3 {
            let (taps, dilation) =
                (patches.window.size[axis] as usize, patches.window.dilation[axis] as usize);
            sizes[axis] = places[axis].len();
            if is_shifted(patches, axis) {
                sizes[axis] += (taps - 1) * dilation;
            } else {
                sizes[3 + axis] = taps;
            }
        }
        if is_shifted(patches, 0) && sizes[0] >= ALIGNED_WIDTH {
            sizes[0] = sizes[0].next_multiple_of(SECTOR_VALUES);
        }
        Self { places, sizes }
    }

    /// The first of about equally large strips, each of at most `max_pixels`. None if no whole row fits.
    pub fn first(patches: &Patches, max_pixels: usize) -> Option<Self> {
        let [_, height, depth] = patches.places;
        let fits = |rows, frames| Self::new(patches, 0..rows, 0..frames).pixels() <= max_pixels;
        let frames = even_part(depth, |frames| fits(height.min(MIN_ROWS), frames)).unwrap_or(1);
        even_part(height, |rows| fits(rows, frames)).map(|rows| Self::new(patches, 0..rows, 0..frames))
    }

    /// The pixels between neighbours along axis `axis` of [`Self::sizes`].
    pub fn pitch(&self, axis: usize) -> usize {
        self.sizes[..axis].iter().fold(1, |pixels, &size| pixels.saturating_mul(size))
    }

    pub fn pixels(&self) -> usize {
        self.pitch(self.sizes.len())
    }

    /// The pixels between what neighbouring taps along `axis` read.
    pub fn tap_pitch(&self, patches: &Patches, axis: usize) -> usize {
        match patches.window.size[axis] {
            1 => 0,
            _ if is_shifted(patches, axis) => patches.window.dilation[axis] as usize * self.pitch(axis),
            _ => self.pitch(3 + axis),
        }
    }

    /// The window along `axis`, with its places counted from the strip's first. The kernel takes the padding as signed.
    pub fn window(&self, patches: &Patches, axis: usize) -> WindowAxis {
        let whole = WindowAxis::new(patches, axis);
        WindowAxis {
            padding: whole.padding.wrapping_sub(count(self.places[axis].start) * whole.stride),
            ..whole
        }
    }

    /// The tiles of `pixels` pixels that cover its places.
    pub fn tiles(&self, pixels: usize) -> usize {
        let [width, height, depth] = self.places.each_ref().map(Range::len);
        ((height - 1) * self.sizes[0] + width).div_ceil(pixels) * depth
    }
}

/// The size of the fewest about equal parts of `whole` of which each `fits`, as any smaller one then does.
fn even_part(whole: usize, fits: impl Fn(usize) -> bool) -> Option<usize> {
    let bits = (0..=whole.ilog2()).rev().map(|bit| 1 << bit);
    let largest =
        bits.fold(0, |size, bit| if size + bit <= whole && fits(size + bit) { size + bit } else { size });
    (largest > 0).then(|| whole.div_ceil(whole.div_ceil(largest)))
}
