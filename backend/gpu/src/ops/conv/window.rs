//! The host's side of `ops/conv/window.cuh`.

use std::ops::Range;

use gyre_ops::convolution::Patches;

use super::*;
use crate::ops::args::WindowAxis;

impl WindowAxis {
    pub(super) fn new(Patches { window, input, places, .. }: &Patches, axis: usize) -> Self {
        Self {
            taps: window.size[axis],
            stride: window.stride[axis],
            padding: window.padding[axis],
            dilation: window.dilation[axis],
            in_size: count(input[axis]),
            out_size: count(places[axis]),
        }
    }

    /// The extent of the padded input that so many neighbouring `outputs` read.
    pub(super) fn receptive_field(self, outputs: usize) -> usize {
        (outputs - 1) * self.stride as usize + ((self.taps - 1) * self.dilation + 1) as usize
    }

    /// The first input coordinate that `outputs` read, and this axis cropped to what they read. The kernel takes the
    /// padding as signed, and that of a cropped axis may be negative.
    pub(super) fn crop(self, outputs: &Range<usize>) -> (usize, Self) {
        let start =
            |output: usize| (output * self.stride as usize) as i64 - i64::from(self.padding.cast_signed());
        let [first, end] = [start(outputs.start), start(outputs.end - 1) + self.receptive_field(1) as i64]
            .map(|at| at.clamp(0, self.in_size.into()));
        let (padding, in_size) = ((first - start(outputs.start)) as u32, (end - first) as u32);
        (first as usize, Self { padding, in_size, out_size: count(outputs.len()), ..self })
    }
}
