//! Convolution as a product whose panels are unpacked straight from the image, with a pixel in each lane.
//!
//! A row of the product is one output's plane of one image, and what it stages is that output's weights. The bias
//! follows them, as the weight of one more input that is 1 everywhere.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_ops::convolution::Patches;
use gyre_ops::{Convolution, DType, Refusal, Signature, Space};

use crate::formats::convert::decode_row;
use crate::ops::kernel::{Call, Kernel, memory_cost};
use crate::ops::matmul::float::{PASS_WORDS, Single};
use crate::ops::matmul::prefetch::Coming;
use crate::ops::matmul::tiled::{MAX_VECTORS, Panels, Patch, STEP_WORDS, dot_panel, settle, vectors};
use crate::ops::matmul::{BAND_ROWS, Layout, Product, Tile, run};
use crate::simd::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, with_simd};

/// How many taps have their [`Reach`] worked out together.
const TAPS: usize = 9;

/// How many channels ahead an image is asked for. They lie far apart, which hardware does not foresee.
const CHANNELS_AHEAD: usize = 4;

/// Stands for the place of a lane that reads padding.
const OUTSIDE: usize = usize::MAX;

pub(in crate::ops) fn plan(op: Convolution, signature: &Signature) -> Result<Kernel, Refusal> {
    let (inputs, output) = (signature.inputs(), signature.output());
    let patches = Patches::new(op.window, Space::Plane, &inputs[1])?;
    let (dtype, outputs) = (inputs[0].dtype(), output.shape()[2]);
    Ok(Kernel::new(memory_cost(output.values()).saturating_mul(inputs[0].span()), move |call: Call| {
        let data = call.operands.inputs;
        let (weights, images) = ((dtype, data[0]), cast_slice(data[1]));
        let biases = data.get(2).map(|bytes| cast_slice(bytes));
        with_simd!(call.level, |simd| run(
            &ConvolutionProduct { simd: simd.floats(), patches, outputs, weights, images, biases },
            call
        ))
    }))
}

struct ConvolutionProduct<'a, S> {
    simd: S,
    patches: Patches,
    outputs: usize,
    weights: (DType, &'a [u8]),
    images: &'a [f32],
    biases: Option<&'a [f32]>,
}

/// What one tap of a vector's pixels reads of each channel.
#[derive(Clone, Copy)]
struct Reach {
    places: [usize; MAX_LANES],
    /// All ones in the lanes that are not outside.
    mask: [i32; MAX_LANES],
    /// The place of lane 0, perhaps wrapped below zero, if the lanes inside follow each other in memory.
    start: Option<usize>,
}

impl<S: Simd> Product for ConvolutionProduct<'_, S> {
    fn layout(&self) -> Layout {
        let inputs = self.patches.depth() + usize::from(self.biases.is_some());
        Layout {
            inputs,
            outputs: self.patches.per_image(),
            staged_bytes: ((inputs * size_of::<f32>()).div_ceil(CACHE_LINE) | 1) * CACHE_LINE,
            stage_scratch_bytes: 0,
            few_rows: 0,
            panels: Panels {
                columns: vectors::<S>() * S::LANES,
                steps: inputs.div_ceil(STEP_WORDS),
                pass_steps: PASS_WORDS / STEP_WORDS,
                step_bytes: STEP_WORDS * vectors::<S>() * S::BYTES,
                band_rows: BAND_ROWS,
                packing_prefetches: false,
            },
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        Some(row / self.outputs)
    }

    fn stage(&self, row: usize, staged: &mut [u8], _scratch: &mut [u8]) {
        let ((dtype, weights), output, depth) = (self.weights, row % self.outputs, self.patches.depth());
        let (values, padding) = cast_slice_mut(staged).split_at_mut(depth);
        let row_bytes = depth * dtype.block_bytes();
        decode_row(dtype, &weights[output * row_bytes..][..row_bytes], values);
        padding.fill(0.0);
        if let Some(biases) = self.biases {
            padding[0] = biases[output];
        }
    }

    fn multiply_streaming(&self, _tile: &mut Tile) {
        unreachable!("no number of rows counts as few");
    }

    fn weights(&self, _image: usize, _pixel: usize) -> &[u8] {
        &[]
    }

    fn pack(&self, image: usize, pixel: usize, pass: Range<usize>, panel: &mut [u8], _: Coming) {
        let (simd, Patches { input: [width, height, _], channels, .. }) = (self.simd, self.patches);
        let (taps, depth, plane) = (self.patches.taps(), self.patches.depth(), width * height);
        let (vectors, inputs) = (vectors::<S>(), pass.start * STEP_WORDS..depth.min(pass.end * STEP_WORDS));
        let (panel, rest) = cast_slice_mut::<u8, S::Vector>(panel).split_at_mut(inputs.len() * vectors);
        let rest = cast_slice_mut::<_, f32>(rest).chunks_mut(vectors * S::LANES);
        rest.enumerate().for_each(|(at, lanes)| lanes.fill(f32::from(at == 0)));
        for first_tap in (0..taps).step_by(TAPS) {
            let mut reaches = [[Reach::NOTHING; MAX_VECTORS]; TAPS];
            let reaches = &mut reaches[..TAPS.min(taps - first_tap)];
            for vector in 0..vectors {
                self.find_reaches(pixel + vector * S::LANES, first_tap, vector, reaches);
            }
            simd.enter(
                #[inline(always)]
                || {
                    for channel in inputs.start / taps..inputs.end.div_ceil(taps) {
                        let origin = (image * channels + channel) * plane;
                        for (input, reaches) in (channel * taps + first_tap..).zip(&*reaches) {
                            if inputs.contains(&input) {
                                let packed = &mut panel[(input - inputs.start) * vectors..][..vectors];
                                for (packed, reach) in packed.iter_mut().zip(reaches) {
                                    *packed = self.load(origin, plane, reach);
                                }
                            }
                        }
                    }
                },
            );
        }
    }

    fn multiply_patch(&self, tile: &mut Tile, patch: &Patch) {
        let sums = dot_panel::<S, Single>(self.simd, tile, patch, patch.pass.start * STEP_WORDS);
        settle(self.simd, tile, patch, None, &sums, vectors::<S>());
    }
}

impl Reach {
    const NOTHING: Reach = Reach { places: [OUTSIDE; MAX_LANES], mask: [0; MAX_LANES], start: Some(0) };
}

impl<S: Simd> ConvolutionProduct<'_, S> {
    /// Fills in `vector` of each tap's reaches, for the pixels from `first` on.
    fn find_reaches(
        &self,
        first: usize,
        first_tap: usize,
        vector: usize,
        reaches: &mut [[Reach; MAX_VECTORS]],
    ) {
        let Patches { window, input, places, .. } = self.patches;
        let [size, stride, padding, dilation] = [window.size, window.stride, window.padding, window.dilation]
            .map(|[across, down, _]| [across as usize, down as usize]);
        for (tap, reaches) in (first_tap..).zip(reaches) {
            let (tap, reach) = ([tap % size[0], tap / size[0]], &mut reaches[vector]);
            let (mut pixel, mut run_start, mut is_run) = ([first % places[0], first / places[0]], None, true);
            for lane in 0..S::LANES {
                let at = |axis: usize| {
                    (pixel[axis] * stride[axis] + tap[axis] * dilation[axis]).wrapping_sub(padding[axis])
                };
                if at(0) < input[0] && at(1) < input[1] {
                    let place = at(1) * input[0] + at(0);
                    (reach.places[lane], reach.mask[lane]) = (place, -1);
                    let start = place.wrapping_sub(lane);
                    is_run &= *run_start.get_or_insert(start) == start;
                }
                pixel = if pixel[0] + 1 < places[0] { [pixel[0] + 1, pixel[1]] } else { [0, pixel[1] + 1] };
            }
            reach.start = is_run.then(|| run_start.unwrap_or(0));
        }
    }

    /// The values that a reach finds in the channel at `origin`.
    #[inline(always)]
    fn load(&self, origin: usize, plane: usize, reach: &Reach) -> S::Vector {
        let simd = self.simd;
        let run =
            reach.start.and_then(|start| self.images.get(origin.wrapping_add(start)..)?.get(..S::LANES));
        match run {
            Some(run) => {
                simd.prefetch(run.as_ptr().wrapping_add(CHANNELS_AHEAD * plane).cast());
                simd.and(simd.load(run), simd.load(&reach.mask))
            }
            None => {
                let channel: &[i32] = cast_slice(&self.images[origin..][..plane]);
                simd.gather(|lane| channel.get(reach.places[lane]).copied().unwrap_or(0))
            }
        }
    }
}
