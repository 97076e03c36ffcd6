//! Convolution as an implicit GEMM, whose panels are packed straight from the image with a pixel in each lane.
//!
//! The matmul's roles are swapped: a row is one output channel of one image, its "activations" are that channel's
//! filter, and its columns are the pixels. The bias follows the filter, as the weight of one more input that is 1
//! everywhere. A transposed convolution has a row for each phase, and interleaves them afterwards.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use gyre_graph::Error;
use gyre_ops::convolution::{ImplicitGemm, Patches, coordinates};
use gyre_ops::{DType, Refusal, Signature};
use half::f16;

use crate::buffer::Operands;
use crate::formats::convert::decode_row;
use crate::ops::kernel::{Call, Kernel, Workspace, memory_cost};
use crate::ops::matmul::driver::{Layout, Matmul, Tile, run};
use crate::ops::matmul::float::{K_TILE_WORDS, packed_row_bytes};
use crate::ops::matmul::gemm::{
    MAX_VECTORS, MicroTile, PanelSource, Panels, SUBTILE_WORDS, dot_panel, vectors, write_back,
};
use crate::simd::{MAX_LANES, Simd, prefetch_l1, vectorized, with_simd};

/// How many filter taps have their [`Gather`] computed together.
const TAPS: usize = 9;

/// How many channels ahead the image is prefetched. They lie too far apart for the hardware prefetcher.
const CHANNELS_AHEAD: usize = 4;

/// The offset of a lane that reads padding.
const OUTSIDE: usize = usize::MAX;

/// The most that is kept of phases before they are interleaved, unless that is less than a panel of pixels.
const PHASE_BYTES: usize = 16 << 20;
const PANEL_PIXELS: usize = MAX_VECTORS * MAX_LANES;

pub(in crate::ops) fn plan(signature: &Signature) -> Result<Kernel, Refusal> {
    let gemm = ImplicitGemm::of(signature)?;
    let cost = memory_cost(signature.output().values()).saturating_mul(signature.inputs()[0].span());
    Ok(Kernel::new(cost, move |call: Call| match gemm.phases {
        [1, 1] => multiply(&gemm, 0, 0..gemm.patches.per_image(), call),
        _ => multiply_phases(&gemm, call),
    }))
}

/// Fills the output with a row of `pixels` for each filter of each image from `first_image` on.
fn multiply(gemm: &ImplicitGemm, first_image: usize, pixels: Range<usize>, call: Call) -> Result<(), Error> {
    let (data, are_filters_rows) =
        (call.operands.inputs, call.signature.inputs()[0].is_contiguous() && !gemm.is_transposed);
    let (weights, images) = (data[0], cast_slice(&data[1][first_image * gemm.patches.strides[4]..]));
    let biases = data.get(2).map(|bytes| cast_slice(bytes));
    with_simd!(call.level, |simd| run(
        &Convolution { simd: simd.floats(), gemm, pixels, weights, are_filters_rows, images, biases },
        call
    ))
}

fn multiply_phases(
    gemm: &ImplicitGemm,
    Call { level, signature, cost, operands, threads, workspace }: Call,
) -> Result<(), Error> {
    let ImplicitGemm { patches, phases: [across, down], result: [width, height, _], .. } = *gemm;
    let (places, pixel_bytes) = (patches.per_image(), gemm.filters() * size_of::<f32>());
    let pass = (PHASE_BYTES / pixel_bytes).max(1).next_multiple_of(PANEL_PIXELS).min(places);
    workspace.buffer.reserve(pass * pixel_bytes)?;
    let (inputs, mut gemm_workspace) = (operands.inputs, Workspace::default());
    let results =
        cast_slice_mut::<_, f32>(operands.output).chunks_exact_mut(gemm.out_channels * width * height);
    for (image, planes) in results.enumerate() {
        for pixels in (0..places).step_by(pass).map(|first| first..places.min(first + pass)) {
            let output = &mut workspace.buffer.bytes()[..pixels.len() * pixel_bytes];
            let operands = Operands { inputs, output, extra_outputs: Default::default() };
            let call = Call { level, signature, cost, operands, threads, workspace: &mut gemm_workspace };
            multiply(gemm, image, pixels.clone(), call)?;

            let (phases, line) = (cast_slice::<_, f32>(output), patches.places[0]);
            let cost = memory_cost(phases.len());
            threads.for_each_row(cost, 0, (&mut *planes, width * height), |channel, plane, _| {
                let phases = phases[channel * across * down * pixels.len()..].chunks_exact(pixels.len());
                for (phase, values) in phases.take(across * down).enumerate() {
                    for row in pixels.start / line..pixels.end.div_ceil(line) {
                        let (start, end) = (pixels.start.max(row * line), pixels.end.min((row + 1) * line));
                        let (x, y) =
                            ((start - row * line) * across + phase % across, row * down + phase / across);
                        if x < width && y < height {
                            let results = plane[y * width..][x..width].iter_mut().step_by(across);
                            let values = &values[start - pixels.start..end - pixels.start];
                            results.zip(values).for_each(|(result, value)| *result = *value);
                        }
                    }
                }
            })?;
        }
    }
    Ok(())
}

struct Convolution<'a, S> {
    simd: S,
    gemm: &'a ImplicitGemm,
    pixels: Range<usize>,
    weights: &'a [u8],
    /// Whether each filter's weights follow each other in order.
    are_filters_rows: bool,
    images: &'a [f32],
    biases: Option<&'a [f32]>,
}

/// Where one filter tap of a vector of pixels reads in each channel.
#[derive(Clone, Copy)]
struct Gather {
    offsets: [usize; MAX_LANES],
    /// All ones in the lanes that are not outside.
    mask: [i32; MAX_LANES],
    /// The offset of lane 0, perhaps wrapped below zero, if the lanes inside the image are contiguous in memory.
    start: Option<usize>,
}

impl<S: Simd> Matmul for Convolution<'_, S> {
    fn layout(&self) -> Layout {
        let k = self.gemm.patches.k() + usize::from(self.biases.is_some());
        Layout {
            k,
            n: self.pixels.len(),
            packed_row_bytes: packed_row_bytes(k),
            pack_scratch_bytes: 0,
            max_gemv_rows: 0,
            panels: Panels::of_words::<S>(k, SUBTILE_WORDS, K_TILE_WORDS),
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        Some(row / self.gemm.filters())
    }

    fn pack_activations(&self, row: usize, packed: &mut [u8], _scratch: &mut [u8]) {
        let ImplicitGemm { patches, weight_type, weight_strides, .. } = self.gemm;
        let (filter, row_bytes) = (row % self.gemm.filters(), patches.k() * weight_type.block_bytes());
        let (values, padding) = cast_slice_mut(packed).split_at_mut(patches.k());
        if self.are_filters_rows {
            decode_row(*weight_type, &self.weights[filter * row_bytes..][..row_bytes], values);
        } else {
            for (tap, offset) in self.gemm.weight_offsets(filter).enumerate() {
                for (channel, value) in values[tap..].iter_mut().step_by(patches.taps()).enumerate() {
                    *value = match offset.map(|offset| &self.weights[offset + channel * weight_strides[3]..])
                    {
                        None => 0.0,
                        Some(bytes) if *weight_type == DType::F32 => pod_read_unaligned(&bytes[..4]),
                        Some(bytes) => pod_read_unaligned::<f16>(&bytes[..2]).to_f32(),
                    };
                }
            }
        }
        padding.fill(0.0);
        if let Some(biases) = self.biases {
            padding[0] = biases[filter];
        }
    }

    fn gemv(&self, _tile: &mut Tile) {
        unreachable!("`max_gemv_rows` is zero");
    }

    fn weight_bytes(&self, _image: usize, _pixel: usize) -> &[u8] {
        &[]
    }

    fn pack_weights(&self, PanelSource { matrix: image, column, k_tile, .. }: PanelSource, panel: &mut [u8]) {
        let (simd, patches, pixel) = (self.simd, &self.gemm.patches, self.pixels.start + column);
        let (taps, k, [.., plane, image_stride]) =
            (patches.taps(), patches.k(), patches.strides.map(|stride| stride / 4));
        let (vectors, k_range) =
            (vectors::<S>(), k_tile.start * SUBTILE_WORDS..k.min(k_tile.end * SUBTILE_WORDS));
        let (panel, rest) = cast_slice_mut::<u8, S::Vector>(panel).split_at_mut(k_range.len() * vectors);
        let rest = cast_slice_mut::<_, f32>(rest).chunks_mut(vectors * S::LANES);
        rest.enumerate().for_each(|(at, lanes)| lanes.fill(f32::from(at == 0)));
        for first_tap in (0..taps).step_by(TAPS) {
            let mut gathers = [[Gather::PADDING; MAX_VECTORS]; TAPS];
            let gathers = &mut gathers[..TAPS.min(taps - first_tap)];
            for vector in 0..vectors {
                self.compute_gathers(pixel + vector * S::LANES, first_tap, vector, gathers);
            }
            vectorized!(simd, {
                for channel in k_range.start / taps..k_range.end.div_ceil(taps) {
                    let origin = image * image_stride + channel * plane;
                    for (index, gathers) in (channel * taps + first_tap..).zip(&*gathers) {
                        if k_range.contains(&index) {
                            let packed = &mut panel[(index - k_range.start) * vectors..][..vectors];
                            for (packed, gather) in packed.iter_mut().zip(gathers) {
                                *packed = self.load(origin, plane, gather);
                            }
                        }
                    }
                }
            });
        }
    }

    fn microkernel(&self, tile: &mut Tile, micro: &MicroTile) {
        let acc = dot_panel::<S, f32>(self.simd, tile, micro, micro.k_tile.start * SUBTILE_WORDS);
        write_back(self.simd, tile, micro, None, &acc, vectors::<S>());
    }
}

impl Gather {
    const PADDING: Gather = Gather { offsets: [OUTSIDE; MAX_LANES], mask: [0; MAX_LANES], start: Some(0) };
}

impl<S: Simd> Convolution<'_, S> {
    /// Fills in `vector` of each tap's gathers, for the pixels from `first` on.
    fn compute_gathers(
        &self,
        first: usize,
        first_tap: usize,
        vector: usize,
        gathers: &mut [[Gather; MAX_VECTORS]],
    ) {
        let patches @ Patches { window, places, .. } = &self.gemm.patches;
        let (size, strides) =
            (window.size.map(|size| size as usize), patches.strides.map(|stride| stride / 4));
        for (tap, gathers) in (first_tap..).zip(gathers) {
            let (tap, gather) = (coordinates(tap, size), &mut gathers[vector]);
            let offset =
                |axis: usize, place| Some(patches.coordinate(axis, place, tap[axis])? * strides[axis]);
            let line_at = |y, z| Some(offset(1, y)? + offset(2, z)?);
            let [mut x, mut y, mut z] = coordinates(first, *places);
            let (mut line, mut first_offset, mut is_contiguous) = (line_at(y, z), None, true);
            for lane in 0..S::LANES {
                if let Some((line, column)) = line.zip(offset(0, x)) {
                    (gather.offsets[lane], gather.mask[lane]) = (line + column, -1);
                    let start = (line + column).wrapping_sub(lane);
                    is_contiguous &= *first_offset.get_or_insert(start) == start;
                }
                x += 1;
                if x == places[0] {
                    [x, y, z] = if y + 1 < places[1] { [0, y + 1, z] } else { [0, 0, z + 1] };
                    line = line_at(y, z);
                }
            }
            gather.start = is_contiguous.then(|| first_offset.unwrap_or(0));
        }
    }

    /// The values that `gather` reads in the channel at `origin`.
    #[inline(always)]
    fn load(&self, origin: usize, plane: usize, gather: &Gather) -> S::Vector {
        let simd = self.simd;
        let slice =
            gather.start.and_then(|start| self.images.get(origin.wrapping_add(start)..)?.get(..S::LANES));
        match slice {
            Some(slice) => {
                prefetch_l1(slice.as_ptr().wrapping_add(CHANNELS_AHEAD * plane).cast());
                simd.and(simd.load(slice), simd.load(&gather.mask))
            }
            None => {
                let channel: &[i32] = cast_slice(&self.images[origin..]);
                simd.gather(|lane| channel.get(gather.offsets[lane]).copied().unwrap_or(0))
            }
        }
    }
}
