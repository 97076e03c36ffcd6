//! The tensor-core kernel. It packs the weights once, and then packs and convolves each strip of each image.
//!
//! A strip is some whole frames of a volume, or else some rows of one frame.

use std::ops::Range;

use super::*;
use crate::ops::args::{ConvMmaParams, ConvOperand, ConvPackParams, ConvResults, WindowAxis};

const THREADS: u32 = 256;
/// The channels in a packed row, and its bytes.
const CHANNEL_BLOCK: usize = 32;
const ROW_BYTES: usize = 64;
/// The most scratch that the packed weights may take, and likewise a packed strip of the input.
const PACKED_BYTES: usize = 64 << 20;
/// Bounds the grid when padding makes a large output of a small input.
const MAX_STRIP_TILES: usize = 1 << 20;
/// The filters and the pixels of a CTA tile.
const TILE_CHANNELS: usize = 128;
const TILE_PIXELS: usize = 256;
const STAGES: usize = 4;
const SHARED_BYTES: usize = STAGES * (TILE_CHANNELS + TILE_PIXELS) * ROW_BYTES;
/// With fewer pixels per SM than this, im2col and a matmul take less time than one CTA tile.
const MIN_SM_PIXELS: usize = 32;

const PACK: Kernel = Kernel::new("conv_pack", Vec::new());

fn kernel(is_volume: bool, has_phases: bool) -> Kernel {
    Kernel::new("conv_mma", vec![("IS_VOLUME", is_volume.into()), ("HAS_PHASES", has_phases.into())])
}

pub(super) const CANDIDATE: ConvCandidate = ConvCandidate {
    requires: |caps| caps.mma.is_some() && caps.cp_async,
    kernels: |_| vec![PACK, kernel(false, true), kernel(true, false), kernel(false, false)],
    plan: |props, gemm| Ok(ConvMma::plan(props, gemm).map(|plan| Box::new(plan) as _)),
};

struct ConvMma {
    gemm: ImplicitGemm,
    kernel: Kernel,
    /// Output rows and frames per strip.
    strip: [usize; 2],
    /// The offset of the packed strip in scratch, after the weights.
    strip_offset: u64,
    scratch: Scratch,
    is_small: bool,
}

impl ConvMma {
    /// None unless the weights are F16, and both they and the input of one output row fit the scratch.
    fn plan(props: &DeviceProps, gemm: &ImplicitGemm) -> Option<Self> {
        let (patches, filters) = (&gemm.patches, gemm.filters());
        let ([width, height, frames], [vertical, depth]) =
            (patches.places, [1, 2].map(|axis| WindowAxis::new(patches, axis)));
        let pixel_bytes = patches.channels.div_ceil(CHANNEL_BLOCK) * ROW_BYTES;
        let (weight_bytes, row_bytes) =
            (filters * patches.taps() * pixel_bytes, patches.input[0] * pixel_bytes);
        if gemm.weight_type != DType::F16 || weight_bytes > PACKED_BYTES {
            return None;
        }
        // Strips come out about equally large.
        let split = |axis: WindowAxis, fitting_inputs: usize, launchable: usize| {
            let fitting = fitting_inputs.checked_sub(axis.receptive_field(1))? / axis.stride as usize + 1;
            let size = axis.out_size as usize;
            (launchable > 0).then(|| size.div_ceil(size.div_ceil(fitting.min(launchable))))
        };
        let launchable = MAX_STRIP_TILES / filters.div_ceil(TILE_CHANNELS) * TILE_PIXELS / width;
        let rows = split(vertical, PACKED_BYTES / row_bytes / depth.receptive_field(1), launchable)?;
        let frame_bytes = vertical.receptive_field(rows) * row_bytes;
        let strip_frames =
            if rows == height { split(depth, PACKED_BYTES / frame_bytes, launchable / rows)? } else { 1 };

        let mut scratch = Scratch::default();
        scratch.reserve(weight_bytes);
        let strip_offset = scratch.reserve(depth.receptive_field(strip_frames) * frame_bytes);
        let is_volume = frames > 1 || depth.taps > 1 || depth.padding > 0;
        Some(Self {
            gemm: *gemm,
            kernel: kernel(is_volume, gemm.phases != [1; 2]),
            strip: [rows, strip_frames],
            strip_offset,
            scratch,
            is_small: patches.per_image() < MIN_SM_PIXELS * props.sm_count as usize,
        })
    }

    fn channel_blocks(&self) -> usize {
        self.gemm.patches.channels.div_ceil(CHANNEL_BLOCK)
    }

    /// Packs so many `items` of these `sizes` at the address `packed`.
    fn pack(
        &self,
        stream: &mut dyn Dispatch,
        source: ConvOperand,
        (items, sizes): (usize, [u32; 3]),
        packed: u64,
    ) -> Result<(), Error> {
        let threads = items * self.channel_blocks() * sizes.iter().product::<u32>() as usize * ROW_BYTES / 16;
        let params = ConvPackParams {
            source,
            packed,
            sizes,
            channel_blocks: count(self.channel_blocks()),
            channels: count(self.gemm.patches.channels),
            count: count(threads),
        };
        // A strip may lie wholly in the padding.
        if threads == 0 {
            Ok(())
        } else {
            stream.launch(&PACK, blocks(threads.div_ceil(THREADS as usize), THREADS), &params)
        }
    }

    fn convolve_strip(
        &self,
        stream: &mut dyn Dispatch,
        at: &Addresses<'_>,
        [rows, frames]: [Range<usize>; 2],
        image: usize,
    ) -> Result<(), Error> {
        let gemm @ ImplicitGemm { patches, .. } = &self.gemm;
        let [horizontal, vertical, depth] = [0, 1, 2].map(|axis| WindowAxis::new(patches, axis));
        let ((top, vertical), (front, depth)) = (vertical.crop(&rows), depth.crop(&frames));
        let corner = top * patches.strides[1] + front * patches.strides[2] + image * patches.strides[4];
        let (source, strip) =
            (ConvOperand::images(patches, after(at.inputs[1], corner)), at.scratch + self.strip_offset);
        self.pack(stream, source, (1, [horizontal, vertical, depth].map(|axis| axis.in_size)), strip)?;

        let results = ConvResults::new(gemm, at.outputs[0], [rows.start, frames.start, image]);
        let params = ConvMmaParams {
            weights: at.scratch,
            x: strip,
            bias: at.inputs.get(2).copied().unwrap_or(0),
            results,
            horizontal,
            vertical,
            depth,
            channel_blocks: count(self.channel_blocks()),
            filters: count(gemm.filters()),
            has_aligned_pairs: (results.plane_values.is_multiple_of(2) && results.data.is_multiple_of(8))
                .into(),
            ..Zeroable::zeroed()
        };
        let pixels = patches.places[0] * rows.len() * frames.len();
        let tiles = gemm.filters().div_ceil(TILE_CHANNELS) * pixels.div_ceil(TILE_PIXELS);
        stream.launch(
            &self.kernel,
            Geometry { shared_bytes: count(SHARED_BYTES), ..blocks(tiles, THREADS) },
            &params,
        )
    }
}

impl Launcher for ConvMma {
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
        let gemm @ ImplicitGemm { patches, .. } = &self.gemm;
        self.pack(
            stream,
            ConvOperand::filters(gemm, at.inputs[0]),
            (gemm.filters(), patches.window.size),
            at.scratch,
        )?;
        for image in 0..patches.images {
            for frames in passes(patches.places[2], self.strip[1]) {
                for rows in passes(patches.places[1], self.strip[0]) {
                    self.convolve_strip(stream, at, [rows, frames.clone()], image)?;
                }
            }
        }
        Ok(())
    }
}
