//! Attention on a card, replayed as hosts replay it.

use std::num::NonZeroUsize;

use super::*;

/// Layers in one replay, unless they are so long that the gap between replays does not matter.
const REPLAY_LAYERS: usize = 64;
const LONG_LAYER_BYTES: usize = 1 << 30;
const LONG_LAYER_OPERATIONS: f64 = 1e12;

struct Row {
    name: String,
    layer: AttentionLayer,
    /// How many keys at the end of its mask are padding.
    padding: usize,
    /// Whether to time it as INT8 mode runs it, too.
    has_int8: bool,
}

impl Row {
    /// With llama.cpp's mask, whose keys are padded to a multiple of 256.
    fn hosted(name: String, layer: AttentionLayer, queries: usize, cached: usize) -> Self {
        let keys = (cached + queries).next_multiple_of(256);
        let layer = AttentionLayer { queries, keys, ..layer }.with(|op| op.mask = true);
        Self { name, layer, padding: keys - cached - queries, has_int8: false }
    }

    /// MLA's values are the first columns of its keys.
    fn is_latent(&self) -> bool {
        self.layer.widths[0] > self.layer.widths[1]
    }

    fn problem(&self, rng: &mut Rng) -> Result<Problem> {
        let layer = self.layer;
        let problem = if layer.op.mask || layer.op.page_size.is_none() {
            layer.host_problem(rng, self.padding)?
        } else {
            layer.problem(rng)?
        };
        Ok(if self.is_latent() {
            problem.with_view(AttentionLayer::VALUES, AttentionLayer::KEYS, 0)?
        } else {
            problem
        })
    }

    /// Of the cache, but for its padding.
    fn bytes(&self) -> usize {
        let AttentionLayer { types, widths, heads: [_, cache_heads], keys, sequences, .. } = self.layer;
        let row_bytes = |side: usize| widths[side] / types[side].block_values() * types[side].block_bytes();
        let key_bytes = row_bytes(0) + if self.is_latent() { 0 } else { row_bytes(1) };
        sequences * cache_heads * (keys - self.padding) * key_bytes
    }

    fn operations(&self) -> f64 {
        let AttentionLayer { op, widths, heads: [heads, _], queries, keys, sequences, .. } = self.layer;
        let pairs = queries * (keys - self.padding) - if op.mask { queries * (queries - 1) / 2 } else { 0 };
        (2 * sequences * heads * pairs * (widths[0] + widths[1])) as f64
    }
}

fn rows() -> Vec<Row> {
    let image = |name: &str, width, heads, tokens| Row {
        name: name.to_owned(),
        layer: AttentionLayer::new(width, [heads; 2], tokens, tokens),
        padding: 0,
        has_int8: width <= 128,
    };
    let mut rows = vec![
        image("Z-Image", 128, 30, 4224),
        image("Wan", 128, 12, 32760),
        image("SDXL", 64, 10, 4096),
        image("VAE", 512, 1, 16384),
    ];
    let heads = |width, heads| AttentionLayer::new(width, heads, 1, 1);
    let latent = |count| AttentionLayer { widths: [576, 512], ..heads(576, [count, 1]) };
    let llama = heads(128, [32, 8]);
    for (queries, cached) in
        [(512, 0), (512, 32768), (64, 0), (16, 0), (4, 0), (1, 127), (1, 511), (1, 32768)]
    {
        rows.push(Row::hosted(format!("{queries} at depth {cached}"), llama, queries, cached));
    }
    for (sequences, keys) in [(128, 16384), (1, 1 << 20)] {
        let layer = AttentionLayer { types: [DType::BF16; 2], keys, sequences, ..llama }
            .with(|op| op.page_size = NonZeroUsize::new(16));
        rows.push(Row { name: format!("{sequences} x {keys} paged"), layer, padding: 0, has_int8: false });
    }

    const DEEP: &[(usize, usize)] = &[(512, 16384), (1, 16384)];
    const ALL: &[(usize, usize)] =
        &[(512, 0), (512, 16384), (64, 0), (16, 0), (1, 127), (4, 16384), (1, 16384)];
    for (model, layer, steps) in [
        ("Q8_0", AttentionLayer { types: [DType::Q8_0; 2], ..llama }, ALL),
        ("Q4_0", AttentionLayer { types: [DType::Q4_0; 2], ..llama }, DEEP),
        ("gpt-oss", heads(64, [64, 8]).with(|op| op.sinks = true), DEEP),
        ("Qwen3.5", heads(256, [24, 4]), ALL),
        ("Gemma 4", heads(512, [16, 2]), ALL),
        ("GLM", latent(20), ALL),
        ("GLM", latent(20), &[(1, 131071)]),
        ("GLM Q8_0", AttentionLayer { types: [DType::Q8_0; 2], ..latent(20) }, DEEP),
        ("DeepSeek", latent(128), &[(1, 16384), (1, 131071)]),
    ] {
        let row = |&(queries, cached)| {
            Row::hosted(format!("{model} {queries} at {cached}"), layer, queries, cached)
        };
        rows.extend(steps.iter().map(row));
    }
    // A server's sequences, with a token each. A unified cache has row lists.
    for (model, layer) in [("Llama", llama), ("Qwen3.5", heads(256, [24, 4])), ("GLM", latent(20))] {
        for (sequences, cache, page_size) in [(8, "unified", 1), (64, "unified", 1), (64, "separate", 0)] {
            let layer = AttentionLayer { sequences, masks: [1, sequences], ..layer }
                .with(|op| op.page_size = NonZeroUsize::new(page_size));
            rows.push(Row::hosted(format!("{model} {sequences} {cache}"), layer, 1, 511));
        }
    }
    rows
}

pub fn run(bench: &mut Bench, filter: &str) -> Result<()> {
    let chosen: Vec<_> = rows().into_iter().filter(|row| row.name.contains(filter)).collect();
    ensure!(!chosen.is_empty(), "no attention layer has `{filter}` in its name");
    let title = "Attention, by queries and cached keys. Rows that name no model have Llama 3's heads";
    let mut table = Table::new(title, &["us", "TFLOPS", "GB/s", "peak GB/s", "share"]);
    let bandwidth = bench.bandwidth()?;
    for row in chosen {
        progress::show(format!("timing attention, {}", row.name));
        let bytes = row.bytes();
        if bench.gpu.memory()?.free / 3 < bytes {
            log::warn!("the card has too little memory for the attention of {}", row.name);
            continue;
        }
        let mut problems = vec![row.problem(&mut bench.rng)?];
        if row.has_int8 {
            let int8 = row.layer.int8_problem(&mut bench.rng, false)?;
            problems.extend(bench.gpu.plan(&int8.signature).is_ok().then_some(int8));
        }
        let is_long = bytes >= LONG_LAYER_BYTES || row.operations() >= LONG_LAYER_OPERATIONS;
        let load = |problem| match is_long {
            true => Ok(vec![Loaded::new(&*bench.gpu, problem)?]),
            false => load_copies(&*bench.gpu, problem),
        };
        let loaded = problems.iter().map(load).collect::<Result<Vec<_>, _>>()?;
        let layers = if is_long { 1 } else { REPLAY_LAYERS };
        let timers = loaded.iter().map(|copies| replayer(&*bench.gpu, copies, layers));
        let times = median_times(&mut timers.collect::<Result<Vec<_>, _>>()?, bench.rounds)?;
        for (index, suffix) in ["", ", INT8"].into_iter().enumerate().take(problems.len()) {
            loaded[index][0].verify(&problems[index])?;
            let seconds = times[index].as_secs_f64();
            let mut cells = streaming_cells(seconds, bytes, bandwidth);
            cells.insert(1, format!("{:.0}", row.operations() / seconds / 1e12));
            table.row(&format!("{}{suffix}", row.name), &cells);
        }
    }
    Ok(())
}
