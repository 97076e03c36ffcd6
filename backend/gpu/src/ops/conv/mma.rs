//! The tensor-core kernel. It packs the weights once, and then packs and convolves each strip of rows of each image.

use gyre_ops::convolution::Patches;

use super::*;
use crate::ops::args::{ConvMmaParams, ConvPackParams, WindowAxis};

const THREADS: u32 = 256;
/// The channels in a packed row, and its bytes.
const CHANNEL_BLOCK: usize = 32;
const ROW_BYTES: usize = 64;
/// The most scratch that the packed weights may take, and likewise a packed strip of the input.
const PACKED_BYTES: usize = 64 << 20;
/// Bounds the grid when padding makes a large output of a small input.
const MAX_STRIP_TILES: usize = 1 << 20;
/// The output channels and the pixels of a CTA tile.
const TILE_CHANNELS: usize = 128;
const TILE_PIXELS: usize = 256;
const STAGES: usize = 4;
const SHARED_BYTES: usize = STAGES * (TILE_CHANNELS + TILE_PIXELS) * ROW_BYTES;
/// With fewer pixels per SM than this, im2col and a matmul take less time than one CTA tile.
const MIN_SM_PIXELS: usize = 32;

const PACK: Kernel = Kernel::new("conv_pack", Vec::new());
const MMA: Kernel = Kernel::new("conv_mma", Vec::new());

pub(super) const CANDIDATE: ConvCandidate = ConvCandidate {
    requires: |caps| caps.mma.is_some() && caps.cp_async,
    kernels: |_| vec![PACK, MMA],
    plan: |props, problem| Ok(ConvMma::plan(props, problem).map(|plan| Box::new(plan) as _)),
};

struct ConvMma {
    patches: Patches,
    out_channels: usize,
    /// Output rows per strip.
    strip_rows: usize,
    /// The offset of the packed strip in scratch, after the weights.
    strip_offset: u64,
    scratch: Scratch,
    is_small: bool,
}

impl ConvMma {
    /// None unless the weights are F16, and both they and the input of one output row fit the scratch.
    fn plan(props: &DeviceProps, problem: &Problem) -> Option<Self> {
        let Problem { patches, weight_type, out_channels } = *problem;
        let (pixel_bytes, vertical) =
            (patches.channels.div_ceil(CHANNEL_BLOCK) * ROW_BYTES, WindowAxis::new(&patches, 1));
        let (weight_bytes, row_bytes) =
            (out_channels * patches.taps() * pixel_bytes, patches.input[0] * pixel_bytes);
        let [width, height, _] = patches.places;
        let fitting = (PACKED_BYTES / row_bytes).checked_sub(vertical.receptive_field())?
            / vertical.stride as usize
            + 1;
        let launchable = MAX_STRIP_TILES / out_channels.div_ceil(TILE_CHANNELS) * TILE_PIXELS / width;
        let strip_rows = height.div_ceil(height.div_ceil(fitting.min(launchable).max(1)));
        let mut scratch = Scratch::default();
        scratch.reserve(weight_bytes);
        let strip_offset = scratch
            .reserve(((strip_rows - 1) * vertical.stride as usize + vertical.receptive_field()) * row_bytes);
        (weight_type == DType::F16 && weight_bytes <= PACKED_BYTES && launchable > 0).then_some(Self {
            patches,
            out_channels,
            strip_rows,
            strip_offset,
            scratch,
            is_small: patches.per_image() < MIN_SM_PIXELS * props.sm_count as usize,
        })
    }

    /// `source` has its addresses, its type and its channel stride filled in.
    fn pack(
        &self,
        stream: &mut dyn Dispatch,
        source: ConvPackParams,
        [pixels, items]: [usize; 2],
    ) -> Result<(), Error> {
        let (channels, channel_blocks) =
            (self.patches.channels, self.patches.channels.div_ceil(CHANNEL_BLOCK));
        let threads = items * channel_blocks * pixels * ROW_BYTES / 16;
        let params = ConvPackParams {
            item_stride: source.channel_stride * channels as u64,
            pixels: count(pixels),
            channel_blocks: count(channel_blocks),
            channels: count(channels),
            count: count(threads),
            ..source
        };
        // A strip may lie wholly in the padding.
        if threads == 0 {
            Ok(())
        } else {
            stream.launch(&PACK, blocks(threads.div_ceil(THREADS as usize), THREADS), &params)
        }
    }
}

impl Launcher for ConvMma {
    fn kernels(&self) -> Vec<Kernel> {
        vec![PACK, MMA]
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn is_slower_than_its_parts(&self) -> bool {
        self.is_small
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let Self { patches, out_channels, .. } = *self;
        let source = |x, element: Element, plane: usize, packed| ConvPackParams {
            x,
            packed,
            channel_stride: (plane * element.bytes()) as u64,
            dtype: element as u32,
            ..Zeroable::zeroed()
        };
        self.pack(
            stream,
            source(at.inputs[0], Element::F16, patches.taps(), at.scratch),
            [patches.taps(), out_channels],
        )?;

        let ([width, height, _], plane, strip) =
            (patches.input, patches.per_image(), at.scratch + self.strip_offset);
        for image in 0..patches.images {
            for rows in passes(patches.places[1], self.strip_rows) {
                let (top, vertical) = WindowAxis::new(&patches, 1).crop(&rows);
                let x =
                    after(at.inputs[1], (image * patches.channels * height + top) * width * size_of::<f32>());
                self.pack(
                    stream,
                    source(x, Element::F32, width * height, strip),
                    [width * vertical.in_size as usize, 1],
                )?;

                let first = image * out_channels * plane + rows.start * patches.places[0];
                let results = after(at.outputs[0], first * size_of::<f32>());
                let params = ConvMmaParams {
                    weights: at.scratch,
                    x: strip,
                    bias: at.inputs.get(2).copied().unwrap_or(0),
                    results,
                    plane_values: plane as u64,
                    horizontal: WindowAxis::new(&patches, 0),
                    vertical,
                    channel_blocks: count(patches.channels.div_ceil(CHANNEL_BLOCK)),
                    out_channels: count(out_channels),
                    has_aligned_pairs: (plane.is_multiple_of(2) && results.is_multiple_of(8)).into(),
                    ..Zeroable::zeroed()
                };
                let tiles = out_channels.div_ceil(TILE_CHANNELS)
                    * (rows.len() * patches.places[0]).div_ceil(TILE_PIXELS);
                let geometry = Geometry { shared_bytes: count(SHARED_BYTES), ..blocks(tiles, THREADS) };
                stream.launch(&MMA, geometry, &params)?;
            }
        }
        Ok(())
    }
}
