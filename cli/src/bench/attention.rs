//! Attention on a card, replayed as hosts replay it.

use std::num::NonZeroUsize;

use super::*;

/// Layers in one replay, unless they are so long that the gap between replays does not matter.
const REPLAY_LAYERS: usize = 64;
const LONG_LAYER_BYTES: usize = 1 << 30;

/// Each row's name, its layer, and how many keys at the end of its mask are padding.
fn rows() -> Vec<(String, AttentionLayer, usize)> {
    let mut rows = vec![("Z-Image".to_owned(), AttentionLayer::new(128, [30, 30], 4224, 4224), 0)];
    // llama.cpp pads its keys to a multiple of 256.
    for (queries, cached) in
        [(512, 0), (512, 32768), (64, 0), (16, 0), (4, 0), (1, 127), (1, 511), (1, 32768_usize)]
    {
        let keys = (cached + queries).next_multiple_of(256);
        let layer = AttentionLayer::new(128, [32, 8], queries, keys).with(|op| op.mask = true);
        rows.push((format!("{queries} at depth {cached}"), layer, keys - cached - queries));
    }
    for (sequences, keys) in [(128, 16384), (1, 1 << 20)] {
        let layer =
            AttentionLayer::new(128, [32, 8], 1, keys).with(|op| op.page_size = NonZeroUsize::new(16));
        rows.push((
            format!("{sequences} x {keys} paged"),
            AttentionLayer { types: [DType::BF16; 2], sequences, ..layer },
            0,
        ));
    }
    rows
}

pub fn run(bench: &mut Bench, filter: &str) -> Result<()> {
    let chosen: Vec<_> = rows().into_iter().filter(|(name, ..)| name.contains(filter)).collect();
    ensure!(!chosen.is_empty(), "no attention layer has `{filter}` in its name");
    let title = "Attention with heads of 128: Z-Image's 30, and Llama 3's 32 over 8";
    let mut table = Table::new(title, &["us", "TFLOPS", "GB/s", "peak GB/s", "share"]);
    let bandwidth = bench.bandwidth()?;
    for (name, layer, padding) in chosen {
        let AttentionLayer { widths: [width, _], heads: [heads, cache_heads], queries, sequences, .. } =
            layer;
        let keys = layer.keys - padding;
        let bytes = 2 * sequences * cache_heads * keys * width * size_of::<u16>();
        if bench.gpu.memory()?.free / 3 < bytes {
            log::warn!("the card has too little memory for the attention of {name}");
            continue;
        }
        let problem = match layer.op.page_size {
            Some(_) => layer.problem(&mut bench.rng)?,
            None => layer.host_problem(&mut bench.rng, padding)?,
        };
        let (copies, layers) = if bytes < LONG_LAYER_BYTES {
            (load_copies(&*bench.gpu, &problem)?, REPLAY_LAYERS)
        } else {
            (vec![Loaded::new(&*bench.gpu, &problem)?], 1)
        };
        let seconds =
            median_times(&mut [replayer(&*bench.gpu, &copies, layers)?], bench.rounds)?[0].as_secs_f64();
        copies[0].verify(&problem)?;

        let pairs = queries * keys - if layer.op.mask { queries * (queries - 1) / 2 } else { 0 };
        let operations = (4 * sequences * heads * pairs * width) as f64;
        let mut cells = streaming_cells(seconds, bytes, bandwidth);
        cells.insert(1, format!("{:.0}", operations / seconds / 1e12));
        table.row(&name, &cells);
    }
    Ok(())
}
