//! Hopper's kernel for prompts and pictures.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::{DType, TensorDesc};

use super::mask_map::PATCH_KEYS;
use super::mma::prefers_short_tiles;
use super::{Aids, Engine, Layer, MAX_SPLITS, Needs, Survey, Work};
use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::{blocks, count};
use crate::runtime::stream::{Geometry, TensorMap, TmaLayout};

const HEADS: [usize; 2] = [64, 128];
const STAGES: usize = 3;
const THREADS: u32 = 384;
const TILE_ROWS: usize = 128;
/// Splitting fewer keys than the first number, or into fewer than the second, saves less than the merge costs.
const SPLITTABLE_KEYS: usize = 1024;
const SPLIT_KEYS: usize = 256;
/// The most cache heads whose keys are in use at once, so that the L2 cache still serves their tiles.
const MAX_BAND: usize = 8;

fn kernel(head: usize) -> Kernel {
    Kernel::new("attention_wgmma", vec![("HEAD", count(head)), ("STAGES", count(STAGES))])
}

pub fn catalog(target: &Target) -> Vec<Kernel> {
    HEADS.into_iter().filter(|_| target.caps().wgmma).map(kernel).collect()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    keys: TensorMap,
    values: TensorMap,
    layer: Layer,
    survey: [u64; 2],
    targets: u64,
    schedule: Schedule,
    /// Up to the alignment of the maps.
    padding: [u32; 14],
}

/// The kernel's source explains the fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Schedule {
    tiles: u32,
    split_tiles: u32,
    splits: u32,
    band: u32,
}

pub struct Warpgroups {
    head: usize,
    caches: [TensorDesc; 2],
    has_mask: bool,
    schedule: Schedule,
    blocks: usize,
}

fn takes(work: &Work) -> bool {
    let Work { op, inputs, .. } = work;
    // The copy engine cannot repeat a row.
    let is_mappable = |cache: &TensorDesc| {
        cache.shape().into_iter().zip(cache.strides()).all(|(size, stride)| size == 1 || stride > 0)
    };
    inputs.keys.dtype() == DType::F16
        && is_mappable(&inputs.keys)
        && is_mappable(&inputs.values)
        && work.is_plain()
        && (!op.mask || !op.causal && Survey::is_possible(work, TILE_ROWS))
}

impl Warpgroups {
    pub fn plan(props: &DeviceProps, work: &Work) -> Option<Self> {
        let head = HEADS.into_iter().find(|&head| head >= work.width())?;
        let (tiles, sm_count) = (work.tiles(TILE_ROWS), props.sm_count as usize);
        if !props.target.caps().wgmma || prefers_short_tiles(props, work) || !takes(work) {
            return None;
        }

        // Tiles of equal length go round a grid that stays. Others are handed out by the card, the longest first.
        let is_even = !work.op.mask && !work.op.causal;
        // The tiles of a last, short round are split to fill it.
        let last_round = if is_even || tiles < sm_count { tiles % sm_count } else { 0 };
        let room = sm_count.checked_div(last_round).filter(|_| work.keys() >= SPLITTABLE_KEYS).unwrap_or(1);
        let splits = room.min(work.keys() / SPLIT_KEYS).clamp(1, MAX_SPLITS);
        let split_tiles = if splits > 1 { last_round } else { 0 };
        let pieces = tiles + split_tiles * (splits - 1);
        let cache_heads = work.sizes.cache_heads * work.sizes.sequences;
        let band = (1..=MAX_BAND).rfind(|&band| !is_even && cache_heads.is_multiple_of(band)).unwrap_or(1);
        Some(Self {
            head,
            caches: [work.inputs.keys, work.inputs.values],
            has_mask: work.op.mask,
            schedule: Schedule {
                tiles: u32::try_from(tiles).ok()?,
                split_tiles: count(split_tiles),
                splits: count(splits),
                band: count(band),
            },
            blocks: if is_even { pieces.min(sm_count) } else { pieces },
        })
    }
}

fn map_cache(stream: &mut dyn Dispatch, address: u64, cache: &TensorDesc) -> Result<TensorMap, Error> {
    let [_, rows, planes, volumes] = cache.shape();
    let extents = [cache.row_bytes(), rows, planes, volumes];
    // An axis of one entry may have any stride, but the driver still checks it.
    let strides =
        [1, 2, 3].map(|axis| if extents[axis] > 1 { cache.strides()[axis] } else { cache.row_bytes() });
    let (extents, strides) = (extents.map(|size| size as u64), strides.map(|stride| stride as u64));
    stream.encode_map(&TmaLayout {
        address,
        extents: &extents,
        strides: &strides,
        box_extents: &[128, count(PATCH_KEYS), 1, 1],
        is_swizzled: true,
    })
}

impl Engine for Warpgroups {
    fn kernel(&self) -> Kernel {
        kernel(self.head)
    }

    fn needs(&self) -> Needs {
        let Schedule { split_tiles, splits, .. } = self.schedule;
        let split_rows = Some(split_tiles as usize * TILE_ROWS);
        Needs { tile_rows: TILE_ROWS, has_survey: self.has_mask, splits: splits as usize, split_rows }
    }

    fn launch(&self, stream: &mut dyn Dispatch, layer: Layer, aids: Aids) -> Result<(), Error> {
        let params = Params {
            keys: map_cache(stream, layer.keys.data, &self.caches[0])?,
            values: map_cache(stream, layer.values.data, &self.caches[1])?,
            layer,
            survey: aids.survey,
            targets: aids.targets,
            schedule: self.schedule,
            padding: [0; 14],
        };
        // A stage has keys and values, each with two barriers.
        let shared_bytes = count(STAGES * 2 * (PATCH_KEYS * self.head * 2 + 16));
        stream.launch(&self.kernel(), Geometry { shared_bytes, ..blocks(self.blocks, THREADS) }, &params)
    }
}
