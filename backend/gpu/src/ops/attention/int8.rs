//! INT8 attention. Each pass takes as many KV heads as the scratch holds, and has three launches: the means of the keys
//! and values, the quantization, and the attention itself.

use super::*;
use crate::ops::args::AttentionInt8Params;

const HEADS: [usize; 2] = [64, 128];
/// The keys of a tile, which are also the queries of a packed block.
const TILE: usize = 128;
const PROLOGUE_THREADS: u32 = 512;
/// A grid's y numbers the heads of a pass.
const MAX_PASS_HEADS: usize = 65535;
/// The keys are not split, so a grid that fills less of its waves than this leaves the F16 kernels ahead.
const MIN_OCCUPANCY: f64 = 0.75;

/// The main kernel.
struct Tiling {
    kernel: Kernel,
    rows: usize,
    threads: u32,
    shared_bytes: usize,
    /// With fewer queries or keys, quantizing them costs more than it saves.
    min_tokens: usize,
}

impl Tiling {
    fn new(target: &Target, head: usize) -> Self {
        let (caps, part) = (target.caps(), TILE * head);
        let kernel = |name, stages| Kernel::new(name, vec![("HEAD", count(head)), ("STAGES", count(stages))]);
        if caps.wgmma && head == 128 {
            let (rows, stages) = (192, 4);
            let shared_bytes = stages * 2 * (part + size_of::<u64>()) + rows * head;
            let kernel = kernel("attention_int8_wgmma", stages);
            return Self { kernel, rows, threads: 384, shared_bytes, min_tokens: 3072 };
        }
        let stages = if caps.cp_async { 4 } else { 2 };
        // With narrow heads, only a GeForce is bound by its F16 MMAs. Other cards are bound by the exponentials.
        let clocks = &caps.tuning.clocks;
        let min_tokens = if head > 64 || clocks.f16_mma > 2 * clocks.int8_mma { 1024 } else { usize::MAX };
        let kernel = kernel("attention_int8_mma", stages);
        Self { kernel, rows: TILE, threads: 256, shared_bytes: stages * part, min_tokens }
    }
}

fn prologue(head: usize) -> [Kernel; 2] {
    ["attention_int8_means", "attention_int8_pack"].map(|name| Kernel::new(name, vec![("HEAD", count(head))]))
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    let heads = HEADS.into_iter().filter(|_| target.caps().has_mma_sync());
    heads.flat_map(|head| prologue(head).into_iter().chain([Tiling::new(target, head).kernel])).collect()
}

struct Int8Attention {
    head: usize,
    tiling: Tiling,
    /// With offsets in place of the addresses in scratch, and without the others.
    params: AttentionInt8Params,
    row_tiles: usize,
    /// Over all sequences.
    kv_heads: usize,
    pass_heads: usize,
    scratch: Scratch,
    beats_f16: bool,
}

pub(in crate::ops) fn plan(props: &DeviceProps, signature: &Signature, scale: f32) -> PlanResult {
    if !props.target.caps().has_mma_sync() {
        return Err(Refusal::Op { name: signature.op().name().into() });
    }
    let problem = Problem::new(signature, Attention::new(scale))?;
    let Sizes { key_width, value_width, queries, positions, cache_heads, sequences, .. } = problem.sizes;
    let is_loadable = problem.is_f16()
        && problem.for_tensor_cores().is_some()
        && has_aligned_rows(&problem.inputs.queries, 16);
    Refusal::check_layout(
        is_loadable,
        "the keys and values",
        "F16 and not empty, in rows aligned to 16 bytes",
    )?;
    let width = key_width.max(value_width);
    let too_wide = Refusal::TooLarge { what: "the head size", found: width, limit: HEADS[1] };
    let head = HEADS.into_iter().find(|&head| width <= head).ok_or(too_wide)?;
    let tiling = Tiling::new(&props.target, head);

    let (row_tiles, kv_tiles) = (problem.rows().div_ceil(tiling.rows), positions.div_ceil(TILE));
    let query_blocks = (row_tiles * tiling.rows).div_ceil(TILE);
    let pair = size_of::<[f32; 2]>();
    let parts = [
        query_blocks * TILE * head,
        query_blocks * TILE * size_of::<f32>(),
        kv_tiles * 2 * TILE * head,
        kv_tiles * pair,
        head * pair,
    ];
    let head_bytes: usize = parts.iter().sum();
    check_limits([("the number of bytes of a quantized head", head_bytes, ACTIVATION_BYTES)])?;
    let kv_heads = cache_heads * sequences;
    let pass_heads =
        kv_heads.div_ceil(kv_heads.div_ceil((ACTIVATION_BYTES / head_bytes).min(MAX_PASS_HEADS)));
    let mut scratch = Scratch::default();
    let [packed_queries, query_scales, tiles, tile_scales, means] =
        parts.map(|bytes| scratch.reserve(pass_heads * bytes));
    let params = AttentionInt8Params {
        common: AttentionParams::new(&problem, problem.rows())?,
        queries: packed_queries,
        query_scales,
        tiles,
        tile_scales,
        means,
        query_blocks: count(query_blocks),
        kv_tiles: count(kv_tiles),
        ..Zeroable::zeroed()
    };

    let ctas = row_tiles * pass_heads;
    let occupancy = ctas as f64 / ctas.next_multiple_of(props.sm_count as usize) as f64;
    let beats_f16 = queries.min(positions) >= tiling.min_tokens && occupancy >= MIN_OCCUPANCY;
    Ok(Box::new(Int8Attention { head, tiling, params, row_tiles, kv_heads, pass_heads, scratch, beats_f16 }))
}

impl Launcher for Int8Attention {
    fn kernels(&self) -> Vec<Kernel> {
        prologue(self.head).into_iter().chain([self.tiling.kernel.clone()]).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn is_slower_than_its_parts(&self) -> bool {
        !self.beats_f16
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let mut params = self.params;
        params.common = params.common.at(Attention::new(1.0).inputs(at.inputs)?, at.outputs[0]);
        let AttentionInt8Params { queries, query_scales, tiles, tile_scales, means, .. } = &mut params;
        for offset in [queries, query_scales, tiles, tile_scales, means] {
            *offset += at.scratch;
        }
        let ([means, pack], Tiling { kernel, threads, shared_bytes, .. }) =
            (prologue(self.head), &self.tiling);
        passes(self.kv_heads, self.pass_heads).try_for_each(|heads| {
            let params = AttentionInt8Params { first_head: count(heads.start), ..params };
            let grid = |x, block| Geometry { grid: [x, count(heads.len()), 1], block, shared_bytes: 0 };
            stream.launch(&means, grid(2, PROLOGUE_THREADS), &params)?;
            stream.launch(
                &pack,
                grid(2 * params.kv_tiles + params.query_blocks, PROLOGUE_THREADS),
                &params,
            )?;
            let geometry =
                Geometry { shared_bytes: count(*shared_bytes), ..grid(count(self.row_tiles), *threads) };
            stream.launch(kernel, geometry, &params)
        })
    }
}
