//! The host's side of `ops/conv/operands.cuh`.

use gyre_ops::convolution::Patches;

use super::*;
use crate::ops::args::{ConvOperand, ConvResults};

impl ConvOperand {
    /// `strides` are for the three axes, the channels and the items.
    fn new(data: u64, element: Element, strides: [usize; 5]) -> Self {
        let [pixel_strides @ .., channel_stride, item_stride] = strides.map(|stride| stride as u64);
        Self {
            data,
            pixel_strides,
            channel_stride,
            item_stride,
            phases: [1; 2],
            dtype: element as u32,
            ..Self::zeroed()
        }
    }

    pub(super) fn images(patches: &Patches, data: u64) -> Self {
        Self::new(data, Element::F32, patches.strides)
    }

    pub(super) fn filters(gemm: &ImplicitGemm, data: u64) -> Self {
        let mut filters = Self::new(data, Element::of(gemm.weight_type), gemm.weight_strides);
        for axis in (0..2).filter(|_| gemm.is_transposed) {
            let (phases, stride) = (gemm.phases[axis], filters.pixel_strides[axis]);
            let first_tap = (gemm.patches.window.size[axis] as usize - 1) * phases;
            filters.data += first_tap as u64 * stride;
            filters.pixel_strides[axis] = stride.wrapping_mul(phases as u64).wrapping_neg();
            filters.phase_strides[axis] = stride;
            filters.phases[axis] = count(phases);
            filters.whole_phases[axis] = count(gemm.stored_taps[axis] - first_tap);
        }
        filters
    }
}

impl ConvResults {
    /// The results at `data`, from one row and frame of the window's places on, in one image.
    pub(super) fn new(gemm: &ImplicitGemm, data: u64, [row, frame, image]: [usize; 3]) -> Self {
        let ([width, height, depth], top) = (gemm.result, row * gemm.phases[1]);
        let line = (image * gemm.out_channels * depth + frame) * height + top;
        Self {
            data: after(data, line * width * size_of::<f32>()),
            plane_values: (width * height * depth) as u64,
            phases: gemm.phases.map(count),
            width: count(width),
            height: count(height - top),
        }
    }
}
