//! Convolution as an implicit product: on the matrix cores where the card and the weights allow, and else in F32.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::convolution::Patches;
use gyre_ops::elementwise::Element;
use gyre_ops::{Convolution, DType, Refusal, Signature, Space};

use super::{Addresses, Launcher, Scratch, after, blocks, check_width, count, passes};
use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::runtime::stream::Geometry;

const THREADS: u32 = 256;
/// Channels in a packed row, and its bytes.
const SLAB: usize = 32;
const ROW_BYTES: usize = 64;
/// The most that the packed weights may take, and likewise a packed band of the input.
const PACKED_BYTES: usize = 64 << 20;
/// Bounds a band that a small input pads into a large result.
const MAX_BAND_TILES: usize = 1 << 20;
/// The outputs and the pixels of a tile of `conv_mma`, which keeps four stages of them.
const MMA_TILE: [usize; 2] = [128, 256];
const MMA_SHARED_BYTES: usize = 4 * (MMA_TILE[0] + MMA_TILE[1]) * ROW_BYTES;
/// With fewer pixels than this for each multiprocessor, a card unfolds an image faster than it runs one tile.
const BUSY_PIXELS: usize = 32;
/// Both sides of a tile of `conv_f32`, and the most tiles in a launch.
const PLAIN_SIDE: usize = 64;
const PASS_TILES: usize = 1 << 22;

const PACK: Kernel = Kernel::new("conv_pack", Vec::new());
const MMA: Kernel = Kernel::new("conv_mma", Vec::new());
const TILES: Kernel = Kernel::new("conv_f32", Vec::new());

fn has_matrix_cores(target: &Target) -> bool {
    target.caps().mma.is_some() && target.caps().cp_async
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    if has_matrix_cores(target) { vec![TILES, PACK, MMA] } else { vec![TILES] }
}

pub(super) fn plan(
    props: &DeviceProps,
    signature: &Signature,
    op: Convolution,
) -> Result<Box<dyn Launcher>, Refusal> {
    let patches = Patches::new(op.window, Space::Plane, &signature.inputs()[1])?;
    let (weights, outputs) = (signature.inputs()[0].dtype(), signature.output().shape()[2]);
    check_width("the number of outputs", outputs)?;
    let banded = Banded::plan(props, patches, outputs)
        .filter(|_| weights == DType::F16 && has_matrix_cores(&props.target));
    Ok(match banded {
        Some(banded) => Box::new(banded),
        None => Box::new(Plain {
            pixels: (patches.per_image() * patches.images) as u64,
            slides: [0, 1].map(|axis| Slide::new(&patches, axis)),
            channels: count(patches.channels),
            outputs: count(outputs),
            weight_type: Element::of(weights) as u32,
            ..Plain::zeroed()
        }),
    })
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Slide {
    taps: u32,
    stride: u32,
    padding: i32,
    dilation: u32,
    size: u32,
    places: u32,
}

impl Slide {
    pub fn new(Patches { window, input, places, .. }: &Patches, axis: usize) -> Self {
        Self {
            taps: window.size[axis],
            stride: window.stride[axis],
            padding: window.padding[axis].cast_signed(),
            dilation: window.dilation[axis],
            size: count(input[axis]),
            places: count(places[axis]),
        }
    }

    /// How much of the padded input one place reads.
    fn reach(self) -> usize {
        ((self.taps - 1) * self.dilation + 1) as usize
    }

    /// The first coordinate that `places` read, and the slide over just what they read.
    fn cut(self, places: &Range<usize>) -> (usize, Self) {
        let start = |place: usize| (place * self.stride as usize) as i64 - i64::from(self.padding);
        let [first, end] = [start(places.start), start(places.end - 1) + self.reach() as i64]
            .map(|at| at.clamp(0, self.size.into()));
        let (padding, size) = ((first - start(places.start)) as i32, (end - first) as u32);
        (first as usize, Self { padding, size, places: count(places.len()), ..self })
    }
}

/// Is the argument of `conv_f32`, but for the addresses.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Plain {
    weights: u64,
    x: u64,
    bias: u64,
    results: u64,
    first: u64,
    pixels: u64,
    slides: [Slide; 2],
    channels: u32,
    outputs: u32,
    weight_type: u32,
    unused: u32,
}

impl Launcher for Plain {
    fn kernels(&self) -> Vec<Kernel> {
        vec![TILES]
    }

    fn is_slower_than_its_parts(&self) -> bool {
        true
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let bias = at.inputs.get(2).copied().unwrap_or(0);
        let params = Self { weights: at.inputs[0], x: at.inputs[1], bias, results: at.outputs[0], ..*self };
        let tiles =
            (self.pixels as usize).div_ceil(PLAIN_SIDE) * (self.outputs as usize).div_ceil(PLAIN_SIDE);
        passes(tiles, PASS_TILES).try_for_each(|tiles| {
            stream.launch(&TILES, blocks(tiles.len(), THREADS), &Self { first: tiles.start as u64, ..params })
        })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PackParams {
    x: u64,
    packed: u64,
    channel_stride: u64,
    item_stride: u64,
    pixels: u32,
    slabs: u32,
    channels: u32,
    element: u32,
    count: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MmaParams {
    weights: u64,
    x: u64,
    bias: u64,
    results: u64,
    plane_values: u64,
    slides: [Slide; 2],
    slabs: u32,
    outputs: u32,
    has_pairs: u32,
    unused: u32,
}

/// Packs the weights, and then packs and multiplies each band of rows of each image.
struct Banded {
    patches: Patches,
    outputs: usize,
    /// Rows of the result in a band.
    band_rows: usize,
    /// Where a band lies in the scratch, after the weights.
    band_offset: u64,
    scratch: Scratch,
    is_small: bool,
}

impl Banded {
    /// None if the weights, or the input of one row of results, would not fit the scratch.
    fn plan(props: &DeviceProps, patches: Patches, outputs: usize) -> Option<Self> {
        let (pixel_bytes, down) = (patches.channels.div_ceil(SLAB) * ROW_BYTES, Slide::new(&patches, 1));
        let (weight_bytes, row_bytes) =
            (outputs * patches.taps() * pixel_bytes, patches.input[0] * pixel_bytes);
        let [width, height, _] = patches.places;
        let fitting = (PACKED_BYTES / row_bytes).checked_sub(down.reach())? / down.stride as usize + 1;
        let launchable = MAX_BAND_TILES / outputs.div_ceil(MMA_TILE[0]) * MMA_TILE[1] / width;
        let band_rows = height.div_ceil(height.div_ceil(fitting.min(launchable).max(1)));
        let mut scratch = Scratch::default();
        scratch.reserve(weight_bytes);
        let band_offset =
            scratch.reserve(((band_rows - 1) * down.stride as usize + down.reach()) * row_bytes);
        (weight_bytes <= PACKED_BYTES && launchable > 0).then_some(Self {
            patches,
            outputs,
            band_rows,
            band_offset,
            scratch,
            is_small: patches.per_image() < BUSY_PIXELS * props.sm_count as usize,
        })
    }

    /// `source` has its addresses, its element and its channel stride.
    fn pack(
        &self,
        stream: &mut dyn Dispatch,
        source: PackParams,
        [pixels, items]: [usize; 2],
    ) -> Result<(), Error> {
        let (channels, slabs) = (self.patches.channels, self.patches.channels.div_ceil(SLAB));
        let threads = items * slabs * pixels * ROW_BYTES / 16;
        let params = PackParams {
            item_stride: source.channel_stride * channels as u64,
            pixels: count(pixels),
            slabs: count(slabs),
            channels: count(channels),
            count: count(threads),
            ..source
        };
        // A band may lie wholly in the padding.
        if threads == 0 {
            Ok(())
        } else {
            stream.launch(&PACK, blocks(threads.div_ceil(THREADS as usize), THREADS), &params)
        }
    }
}

impl Launcher for Banded {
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
        let Self { patches, outputs, .. } = *self;
        let source = |x, element: Element, plane: usize, packed| PackParams {
            x,
            packed,
            channel_stride: (plane * element.bytes()) as u64,
            element: element as u32,
            ..PackParams::zeroed()
        };
        self.pack(
            stream,
            source(at.inputs[0], Element::F16, patches.taps(), at.scratch),
            [patches.taps(), outputs],
        )?;

        let ([width, height, _], plane, band) =
            (patches.input, patches.per_image(), at.scratch + self.band_offset);
        for image in 0..patches.images {
            for rows in passes(patches.places[1], self.band_rows) {
                let (top, down) = Slide::new(&patches, 1).cut(&rows);
                let x =
                    after(at.inputs[1], (image * patches.channels * height + top) * width * size_of::<f32>());
                self.pack(
                    stream,
                    source(x, Element::F32, width * height, band),
                    [width * down.size as usize, 1],
                )?;

                let first = image * outputs * plane + rows.start * patches.places[0];
                let results = after(at.outputs[0], first * size_of::<f32>());
                let params = MmaParams {
                    weights: at.scratch,
                    x: band,
                    bias: at.inputs.get(2).copied().unwrap_or(0),
                    results,
                    plane_values: plane as u64,
                    slides: [Slide::new(&patches, 0), down],
                    slabs: count(patches.channels.div_ceil(SLAB)),
                    outputs: count(outputs),
                    has_pairs: (plane.is_multiple_of(2) && results.is_multiple_of(8)).into(),
                    unused: 0,
                };
                let tiles =
                    outputs.div_ceil(MMA_TILE[0]) * (rows.len() * patches.places[0]).div_ceil(MMA_TILE[1]);
                let geometry = Geometry { shared_bytes: count(MMA_SHARED_BYTES), ..blocks(tiles, THREADS) };
                stream.launch(&MMA, geometry, &params)?;
            }
        }
        Ok(())
    }
}
