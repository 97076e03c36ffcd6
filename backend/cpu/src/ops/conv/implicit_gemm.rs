//! Convolution as an implicit GEMM, whose panels are packed straight from the image with a pixel in each lane.
//!
//! The matmul's roles are swapped: a row is one output channel of one image, its "activations" are that channel's
//! filter, and its columns are the pixels. The bias follows the filter, as the weight of one more input that is 1
//! everywhere.

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_ops::convolution::Patches;
use gyre_ops::{Convolution, DType, Refusal, Signature, Space};

use crate::formats::convert::decode_row;

use crate::ops::kernel::{Call, Kernel, memory_cost};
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

pub(in crate::ops) fn plan(op: Convolution, signature: &Signature) -> Result<Kernel, Refusal> {
    let (inputs, output) = (signature.inputs(), signature.output());
    let patches = Patches::new(op.window, Space::Plane, &inputs[1])?;
    let (dtype, out_channels) = (inputs[0].dtype(), output.shape()[2]);
    Ok(Kernel::new(memory_cost(output.values()).saturating_mul(inputs[0].span()), move |call: Call| {
        let data = call.operands.inputs;
        let (weights, images) = ((dtype, data[0]), cast_slice(data[1]));
        let biases = data.get(2).map(|bytes| cast_slice(bytes));
        with_simd!(call.level, |simd| run(
            &ImplicitGemm { simd: simd.floats(), patches, out_channels, weights, images, biases },
            call
        ))
    }))
}

struct ImplicitGemm<'a, S> {
    simd: S,
    patches: Patches,
    out_channels: usize,
    weights: (DType, &'a [u8]),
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

impl<S: Simd> Matmul for ImplicitGemm<'_, S> {
    fn layout(&self) -> Layout {
        let k = self.patches.k() + usize::from(self.biases.is_some());
        Layout {
            k,
            n: self.patches.per_image(),
            packed_row_bytes: packed_row_bytes(k),
            pack_scratch_bytes: 0,
            max_gemv_rows: 0,
            panels: Panels::of_words::<S>(k, SUBTILE_WORDS, K_TILE_WORDS),
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        Some(row / self.out_channels)
    }

    fn pack_activations(&self, row: usize, packed: &mut [u8], _scratch: &mut [u8]) {
        let ((dtype, weights), output, k) = (self.weights, row % self.out_channels, self.patches.k());
        let (values, padding) = cast_slice_mut(packed).split_at_mut(k);
        let row_bytes = k * dtype.block_bytes();
        decode_row(dtype, &weights[output * row_bytes..][..row_bytes], values);
        padding.fill(0.0);
        if let Some(biases) = self.biases {
            padding[0] = biases[output];
        }
    }

    fn gemv(&self, _tile: &mut Tile) {
        unreachable!("`max_gemv_rows` is zero");
    }

    fn weight_bytes(&self, _image: usize, _pixel: usize) -> &[u8] {
        &[]
    }

    fn pack_weights(
        &self,
        PanelSource { matrix: image, column: pixel, k_tile, .. }: PanelSource,
        panel: &mut [u8],
    ) {
        let (simd, Patches { input: [width, height, _], channels, .. }) = (self.simd, self.patches);
        let (taps, k, plane) = (self.patches.taps(), self.patches.k(), width * height);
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
                    let origin = (image * channels + channel) * plane;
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

impl<S: Simd> ImplicitGemm<'_, S> {
    /// Fills in `vector` of each tap's gathers, for the pixels from `first` on.
    fn compute_gathers(
        &self,
        first: usize,
        first_tap: usize,
        vector: usize,
        gathers: &mut [[Gather; MAX_VECTORS]],
    ) {
        let Patches { window, input, places, .. } = self.patches;
        let [size, stride, padding, dilation] = [window.size, window.stride, window.padding, window.dilation]
            .map(|[x, y, _]| [x as usize, y as usize]);
        for (tap, gathers) in (first_tap..).zip(gathers) {
            let (tap, gather) = ([tap % size[0], tap / size[0]], &mut gathers[vector]);
            let (mut pixel, mut first_offset, mut is_contiguous) =
                ([first % places[0], first / places[0]], None, true);
            for lane in 0..S::LANES {
                let at = |axis: usize| {
                    (pixel[axis] * stride[axis] + tap[axis] * dilation[axis]).wrapping_sub(padding[axis])
                };
                if at(0) < input[0] && at(1) < input[1] {
                    let offset = at(1) * input[0] + at(0);
                    (gather.offsets[lane], gather.mask[lane]) = (offset, -1);
                    let start = offset.wrapping_sub(lane);
                    is_contiguous &= *first_offset.get_or_insert(start) == start;
                }
                pixel = if pixel[0] + 1 < places[0] { [pixel[0] + 1, pixel[1]] } else { [0, pixel[1] + 1] };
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
                let channel: &[i32] = cast_slice(&self.images[origin..][..plane]);
                simd.gather(|lane| channel.get(gather.offsets[lane]).copied().unwrap_or(0))
            }
        }
    }
}
