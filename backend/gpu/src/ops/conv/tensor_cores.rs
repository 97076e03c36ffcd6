//! The tensor-core kernels. Each strip of each image is packed and then convolved, and the filters are packed with the
//! first.

use std::array;

use gyre_ops::Window;
use gyre_ops::convolution::Patches;
use gyre_ops::fused_convolution::Inputs;

use super::strip::{Strip, is_shifted};
use super::tile::{Tile, VECTOR_BYTES};
use super::*;
use crate::arch::Caps;
use crate::ops::args::{ConvOperand, ConvPackParams, ConvPart, ConvResults, ConvTileParams};

const PACK_THREADS: u32 = 256;
/// The channels that a thread packs, and their bytes.
const BLOCK: usize = 16;
const BLOCK_BYTES: usize = 2 * VECTOR_BYTES;
/// The most scratch for the packed filters and strip together, and for the filters alone.
const MAX_PACKED_BYTES: usize = 128 << 20;
const MAX_FILTER_BYTES: usize = 64 << 20;
/// With fewer pixels per SM than this, im2col and a matmul take less time, since they need not pack the filters.
const MIN_SM_PIXELS: usize = 32;

const PACK: Kernel = Kernel::new("conv_pack", Vec::new());

pub(super) const CANDIDATE: ConvCandidate = ConvCandidate {
    requires: |caps| caps.mma.is_some(),
    kernels: |target| {
        Tile::all(target.caps()).map(|tile| tile.kernel(&target.caps())).chain([PACK]).collect()
    },
    plan: |props, problem| Ok(TensorCores::plan(props, problem).map(|plan| Box::new(plan) as _)),
};

struct TensorCores {
    gemm: ImplicitGemm,
    op: FusedConvolution,
    /// Each part of the images, as its strides and its first frame or channel.
    parts: Vec<([usize; 5], usize)>,
    /// The offset of the first weight that is used.
    first_weight: usize,
    caps: Caps,
    tile: Tile,
    kernel: Kernel,
    /// The blocks of channels, with the zeros that fill the last K tile.
    blocks: usize,
    /// No strip is larger.
    first_strip: Strip,
    /// The offsets in scratch of the packed filters and strip.
    filters_offset: u64,
    strip_offset: u64,
    scratch: Scratch,
    is_small: bool,
}

/// Drops the first taps in depth if they read only padding, as two of three do when a causal convolution has one frame.
/// Returns the offset of the first weight that is left.
fn drop_unused_taps(ImplicitGemm { patches, weight_strides, .. }: &mut ImplicitGemm) -> usize {
    let Window { size, stride, padding, dilation } = &mut patches.window;
    let last_place = count(patches.places[2] - 1) * stride[2];
    let unused = (padding[2].saturating_sub(last_place) / dilation[2]).min(size[2] - 1);
    size[2] -= unused;
    padding[2] -= unused * dilation[2];
    unused as usize * weight_strides[2]
}

/// None if a part would start within a block of channels.
fn parts(op: &FusedConvolution, inputs: &[TensorDesc]) -> Option<Vec<([usize; 5], usize)>> {
    let mut end = 0_usize;
    let part = |desc: &TensorDesc| {
        let start = end;
        end += desc.shape()[2];
        let strides = Patches::new(Window::new([1; 3]), op.space, desc).ok()?.strides;
        (op.space != Space::Plane || start.is_multiple_of(BLOCK)).then_some((strides, start))
    };
    op.inputs(inputs).ok()?.parts.iter().map(part).collect()
}

impl TensorCores {
    /// None unless the weights are F16, and both they and the input of one output row fit the scratch.
    fn plan(props: &DeviceProps, Problem { gemm, op, signature }: &Problem) -> Option<Self> {
        let (mut gemm, caps, sm_count) = (*gemm, props.target.caps(), props.sm_count as usize);
        let first_weight = drop_unused_taps(&mut gemm);
        let (patches, filters) = (&gemm.patches, gemm.filters());
        let has_adjacent_taps =
            [patches.window.size[0], patches.window.dilation[0]] == [3, 1] && is_shifted(patches, 0);
        let taps = if has_adjacent_taps { 3 } else { 1 };
        let tiles = || Tile::all(caps).filter(|tile| tile.taps == taps);
        let blocks = patches.channels.div_ceil(BLOCK).next_multiple_of(tiles().next()?.blocks());
        let bytes_for =
            |tile: Tile| filters.next_multiple_of(tile.filters) * patches.taps() * blocks * BLOCK_BYTES;
        let strip_bytes = MAX_PACKED_BYTES - tiles().map(bytes_for).max()?.min(MAX_FILTER_BYTES);
        let first_strip = Strip::first(patches, strip_bytes / (blocks * BLOCK_BYTES))?;
        let waves = |tile: &Tile| {
            (first_strip.tiles(tile.pixels) * filters.div_ceil(tile.filters)).div_ceil(sm_count)
        };
        let tile = tiles().min_by_key(|tile| waves(tile) * tile.cost(&caps))?;
        let filter_bytes = bytes_for(tile);
        if gemm.weight_type != DType::F16 || filter_bytes > MAX_FILTER_BYTES {
            return None;
        }

        let mut scratch = Scratch::default();
        // For the `Excess` of `subnormals.cuh`.
        scratch.reserve(if caps.has_exact_f16_mma() { 0 } else { VECTOR_BYTES });
        let filters_offset = scratch.reserve(filter_bytes);
        // The last tile reads past the strip.
        let strip_offset = scratch
            .reserve(first_strip.pixels() * blocks * BLOCK_BYTES + Tile::MAX_READ_PIXELS * VECTOR_BYTES);
        // One of the parts of a fused convolution is itself a convolution.
        let is_fused = matches!(signature.op(), Op::FusedConvolution(_));
        Some(Self {
            gemm,
            op: *op,
            parts: parts(op, signature.inputs())?,
            first_weight,
            caps,
            tile,
            kernel: tile.kernel(&caps),
            blocks,
            first_strip,
            filters_offset,
            strip_offset,
            scratch,
            is_small: !is_fused && patches.per_image() < MIN_SM_PIXELS * sm_count,
        })
    }

    fn pack(
        &self,
        stream: &mut dyn Dispatch,
        (inputs, scratch): (&Inputs<'_, u64>, u64),
        strip: &Strip,
        image: usize,
    ) -> Result<(), Error> {
        let (gemm @ ImplicitGemm { patches, .. }, joins_frames) = (&self.gemm, self.op.space != Space::Plane);
        let is_first = image == 0 && strip.places == self.first_strip.places;
        let filter_threads = usize::from(is_first) * gemm.filters() * patches.taps() * self.blocks;
        let threads = filter_threads + strip.pixels() * self.blocks;
        let part = |number: usize| match self.parts.get(number) {
            Some(&([strides @ .., image_stride], start)) => {
                let skipped = start * strides[if joins_frames { 2 } else { 3 }];
                ConvPart {
                    data: after(inputs.parts[number], image * image_stride).wrapping_sub(skipped as u64),
                    strides: strides.map(|stride| stride as u64),
                    start: count(start),
                    ..Zeroable::zeroed()
                }
            }
            None => ConvPart { start: u32::MAX, ..Zeroable::zeroed() },
        };
        let params = ConvPackParams {
            filters: ConvOperand::filters(gemm, after(inputs.weights, self.first_weight)),
            parts: array::from_fn::<_, { FusedConvolution::MAX_PARTS }, _>(part),
            packed_filters: scratch + self.filters_offset,
            packed_strip: scratch + self.strip_offset,
            axes: [0, 1, 2].map(|axis| strip.window(patches, axis)),
            sizes: strip.sizes.map(count),
            filter_threads: count(filter_threads),
            threads: count(threads),
            filter_count: count(gemm.filters()),
            tile_filters: count(self.tile.filters),
            channels: count(patches.channels),
            blocks: count(self.blocks),
            tile_blocks: count(self.tile.blocks()),
            joins_frames: joins_frames.into(),
        };
        stream.launch(&PACK, blocks(threads.div_ceil(PACK_THREADS as usize), PACK_THREADS), &params)
    }

    fn convolve(
        &self,
        stream: &mut dyn Dispatch,
        (inputs, at): (&Inputs<'_, u64>, &Addresses<'_>),
        strip: &Strip,
        image: usize,
    ) -> Result<(), Error> {
        let (gemm @ ImplicitGemm { patches, .. }, tile) = (&self.gemm, &self.tile);
        let results =
            ConvResults::new(gemm, at.outputs[0], [strip.places[1].start, strip.places[2].start, image]);
        let params = ConvTileParams {
            weights: at.scratch + self.filters_offset,
            x: at.scratch + self.strip_offset,
            bias: inputs.bias.unwrap_or(0),
            residual: inputs.residual.map_or(0, |residual| residual + (results.data - at.outputs[0])),
            results,
            frame_values: (gemm.result[0] * gemm.result[1]) as u64,
            sizes: strip.places.each_ref().map(|places| count(places.len())),
            line_pitch: count(strip.pitch(1)),
            frame_pitch: count(strip.pitch(2)),
            group_pitch: count(strip.pixels()),
            tap_pitches: [0, 1, 2].map(|axis| count(strip.tap_pitch(patches, axis))),
            taps: patches.window.size,
            k_tiles: count(self.blocks / tile.blocks() * patches.taps() / tile.taps),
            filters: count(gemm.filters()),
            slope: self.op.slope,
            factor: self.op.factor,
        };
        let tiles = gemm.filters().div_ceil(tile.filters) * strip.tiles(tile.pixels);
        stream.launch(&self.kernel, tile.geometry(&self.caps, tiles), &params)
    }
}

impl Launcher for TensorCores {
    fn kernels(&self) -> Vec<Kernel> {
        vec![PACK, self.kernel.clone()]
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn is_slower_than_its_parts(&self) -> bool {
        self.is_small
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let (patches, inputs) = (&self.gemm.patches, self.op.inputs(at.inputs)?);
        let along = |axis: usize| passes(patches.places[axis], self.first_strip.places[axis].len());
        if !self.caps.has_exact_f16_mma() {
            // With nothing to pack, it clears the `Excess`.
            let packed_filters = at.scratch + self.filters_offset;
            stream.launch(
                &PACK,
                blocks(1, WARP),
                &ConvPackParams { packed_filters, ..Zeroable::zeroed() },
            )?;
        }
        for image in 0..patches.images {
            for frames in along(2) {
                for strip in along(1).map(|rows| Strip::new(patches, rows, frames.clone())) {
                    self.pack(stream, (&inputs, at.scratch), &strip, image)?;
                    self.convolve(stream, (&inputs, at), &strip, image)?;
                }
            }
        }
        Ok(())
    }
}
