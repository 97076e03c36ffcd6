//! The host's side of `ops/conv/window.cuh`.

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
}
