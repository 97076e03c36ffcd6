//! Cases for attention.

use std::collections::BTreeSet;
use std::f32::consts::LN_2;
use std::num::NonZeroUsize;

use gyre_ops::DType::{IQ4_NL, Q4_1, Q5_0, Q5_1};
use gyre_ops::attention::CACHE_TYPES;
use half::bf16;

use super::*;
use crate::AttentionLayer as Layer;

pub fn add(list: &mut List) {
    // One query is decode, and eleven for each of four heads are prefill.
    for queries in [1, 11] {
        add_shapes(list, queries);
        add_options(list, queries);
        add_hidden_keys(list, queries);
    }
    add_float_masks(list);
    add_small_weights(list);
    add_pages(list);
    add_row_lists(list);
    add_prefill(list);
    add_decode(list);
    add_long_caches(list);
    add_models(list);
    add_wide_heads(list);
    add_cache_types(list);
    add_views_of_keys(list);
}

fn name(layer: &Layer, what: &str) -> String {
    let Layer { widths, heads, queries, keys, types: [key_type, value_type], .. } = layer;
    format!("attention {widths:?}, heads {heads:?}, {queries} by {keys} of {key_type}/{value_type}: {what}")
}

fn plain(list: &mut List, size: Size, what: &str, layer: Layer) {
    list.problem(size, name(&layer, what), move |rng| layer.problem(rng));
}

fn round_to_f16(values: &mut [f32]) {
    values.iter_mut().for_each(|value| *value = f16::from_f32(*value).to_f32());
}

fn masked(width: usize, heads: [usize; 2], queries: usize, keys: usize) -> Layer {
    Layer::new(width, heads, queries, keys).with(|op| op.mask = true)
}

/// Causal, with a key count for each sequence and no mask.
fn paged(layer: Layer, page_size: usize, window: usize) -> Layer {
    layer.with(|op| {
        (op.causal, op.key_counts) = (true, true);
        (op.page_size, op.window) = (NonZeroUsize::new(page_size), NonZeroUsize::new(window));
    })
}

fn add_shapes(list: &mut List, queries: usize) {
    for widths in [[64; 2], [80; 2], [96; 2], [128; 2], [256; 2], [65, 67], [192, 128], [576, 512], [1, 1]] {
        let keys = if widths[0] > 128 { 20 } else { 77 };
        plain(list, Small, "head size", Layer { widths, ..masked(widths[0], [4, 1], queries, keys) });
    }
    let mixed = [[Q8_0, Q4_0], [F32, F16], [F16, BF16]];
    plain(list, Small, "aligned", Layer { types: [F8_E4M3; 2], ..masked(72, [4, 1], queries, 70) });
    for types in CACHE_TYPES.iter().map(|&dtype| [dtype; 2]).chain(mixed) {
        let layer = Layer { types, ..masked(96, [4, 1], queries, 21) };
        list.problem(Small, name(&layer, "padded and misaligned"), move |rng| {
            let problem =
                layer.problem(rng)?.viewed(Layer::QUERIES, Gaps(1))?.viewed(Layer::KEYS, Gaps(1))?;
            problem
                .misaligned(Layer::VALUES, if types[1].block_bytes().is_multiple_of(4) { 4 } else { 2 })?
                .misaligned(Layer::MASK + 1, 4)
        });
        if types[0].is_block() && queries == 1 {
            list.problem(Small, name(&layer, "only the cache is padded"), move |rng| {
                layer.problem(rng)?.viewed(Layer::KEYS, Gaps(1))?.viewed(Layer::VALUES, Gaps(3))
            });
        }
    }
    let layer = Layer { sequences: 4, masks: [3, 2], ..masked(16, [6, 2], queries, 40) };
    list.problem(Small, name(&layer, "permuted, with shared masks"), move |rng| {
        (0..=Layer::MASK).try_fold(layer.problem(rng)?, |problem, input| problem.viewed(input, Permuted))
    });
    plain(list, Small, "no keys", masked(16, [4, 1], queries, 0));
}

fn add_options(list: &mut List, queries: usize) {
    let layer = Layer::new(32, [6, 2], queries, 257);
    plain(list, Small, "unmasked", layer);
    let sharp = Layer { types: [F32, F16], ..layer.with(|op| op.scale = 4.0) };
    plain(list, Small, "large scores", sharp);
    add_large_queries(list, Small, layer);
    plain(list, Small, "causal ALiBi with no mask", layer.with(|op| (op.causal, op.max_bias) = (true, 8.0)));
    plain(list, Small, "a window alone", layer.with(|op| op.window = NonZeroUsize::new(70)));
    let everything = layer.with(|op| (op.mask, op.sinks, op.max_bias, op.softcap) = (true, true, 8.0, 2.0));
    plain(list, Small, "mask, sinks, ALiBi and a soft cap", everything);
}

/// Large scores magnify the rounding of queries to 16 bits, so these have few digits, and the scale makes a score
/// an exact power of two.
fn add_large_queries(list: &mut List, size: Size, layer: Layer) {
    for (what, gain, scale) in [
        ("large exact scores", 1.0, 4.0),
        ("queries far above F16's range", 2.0_f32.powi(40), -(2.0_f32.powi(-42))),
        ("queries far below F16's range", 2.0_f32.powi(-40), 2.0_f32.powi(38)),
        ("scores in the trillions", 2.0_f32.powi(40), 1.0),
    ] {
        let layer = layer.with(|op| op.scale = scale * LN_2);
        list.problem(size, name(&layer, what), move |rng| {
            let amplify = |x: &mut [f32]| x.iter_mut().for_each(|x| *x *= gain);
            Ok(layer.problem(rng)?.edited(Layer::QUERIES, round_to_f16).edited(Layer::QUERIES, amplify))
        });
    }
}

/// Keys and values that no query sees hold NaN: every fifth, and those of several whole tiles.
fn add_poisoned_keys(list: &mut List, size: Size, layer: Layer) {
    let Layer { keys, widths: [width, _], .. } = layer;
    list.problem(size, name(&layer, "masked keys and whole tiles hold NaN"), move |rng| {
        let is_hidden = |key: usize| key.is_multiple_of(5) || (50..400).contains(&key);
        let poison = |cache: &mut [f16]| {
            let rows = cache.chunks_exact_mut(width).enumerate();
            rows.filter(|(row, _)| is_hidden(row % keys)).for_each(|(_, row)| row.fill(f16::NAN));
        };
        let problem = layer.problem(rng)?.edited(Layer::KEYS, poison).edited(Layer::VALUES, poison);
        Ok(problem.edited(Layer::MASK, |mask: &mut [f16]| {
            (0..mask.len()).filter(|at| is_hidden(at % keys)).for_each(|at| mask[at] = f16::NEG_INFINITY);
        }))
    });
}

fn add_hidden_keys(list: &mut List, queries: usize) {
    const KEYS: usize = 600;
    for (size, width, sinks) in
        [(Small, 16, false), (Small, 16, true), (Medium, 64, false), (Medium, 64, true)]
    {
        let layer = masked(width, [4, 1], queries, KEYS).with(|op| op.sinks = sinks);
        let name = name(&layer, &format!("a fully masked row, sinks {sinks}"));
        list.check(size, name, move |device, rng| {
            let hide = |mask: &mut [f16]| mask[..KEYS].fill(f16::NEG_INFINITY);
            let loaded = Loaded::verified(device, &valid(layer.problem(rng)).edited(Layer::MASK, hide))?;
            require(loaded.row(0)? == vec![0.0; width], "the masked row is not zero")?;
            Ok(route(&loaded))
        });
    }
    add_poisoned_keys(list, Small, masked(16, [4, 1], queries, KEYS));
}

/// Every 16th key takes nearly all the weight, and its values are zeros. The others' weights are subnormal in F16, which some
/// cards take for zero.
fn add_small_weights(list: &mut List) {
    const WIDTH: usize = 16;
    let layer = masked(WIDTH, [4, 1], 1, 64);
    list.problem(Small, name(&layer, "small weights make the whole result"), move |rng| {
        let fill = |entries: &mut [f16], run: usize, light: f32| {
            for (key, entries) in entries.chunks_exact_mut(run).enumerate() {
                entries.fill(f16::from_f32(if key.is_multiple_of(16) { 0.0 } else { light }));
            }
        };
        Ok(layer
            .problem(rng)?
            .edited(Layer::QUERIES, |x: &mut [f32]| x.fill(0.0))
            .edited(Layer::VALUES, |values| fill(values, WIDTH, 1000.0))
            .edited(Layer::MASK, |mask| fill(mask, 1, -10.0)))
    });
}

/// Masks as graphs without flash attention have them. Some rows hold what F16 cannot, or what leaves little of a score.
fn add_float_masks(list: &mut List) {
    let shared = Layer { sequences: 2, masks: [2, 2], ..masked(16, [4, 2], 11, 40) };
    for (size, layer) in [
        (Small, masked(16, [4, 1], 40, 136)),
        (Small, masked(16, [4, 1], 40, 136).with(|op| op.causal = true)),
        (Small, shared.with(|op| op.sinks = true)),
        (Small, Layer { types: [F32; 2], ..shared.with(|op| op.max_bias = 8.0) }),
        (Medium, masked(128, [32, 8], 512, 1024)),
        (Medium, masked(256, [8, 4], 300, 777)),
        (Medium, masked(128, [32, 8], 6, 512)),
        (Medium, masked(64, [8, 8], 6, 20000)),
    ] {
        let what = format!("an F32 mask, causal {}, sinks {}", layer.op.causal, layer.op.sinks);
        list.problem(size, name(&layer, &what), move |rng| {
            let Problem { signature, mut inputs, .. } = layer.problem(rng)?;
            let f16_mask: Vec<f16> = bytemuck::pod_collect_to_vec(&inputs[Layer::MASK]);
            let mut entries: Vec<f32> = f16_mask.iter().map(|entry| entry.to_f32().max(-1e9)).collect();
            for (row, entries) in entries.chunks_exact_mut(layer.keys).enumerate() {
                match row % 97 {
                    1 => entries.fill(-1e12),
                    2 => entries.fill(f32::MIN),
                    3 => entries.fill(f32::NEG_INFINITY),
                    4 => entries.iter_mut().for_each(|entry| *entry += 100.3),
                    5 => entries.iter_mut().for_each(|entry| *entry = (*entry * 4.0).round() * 1e9),
                    _ => {}
                }
            }
            let mut descs = signature.inputs().to_vec();
            descs[Layer::MASK] = TensorDesc::contiguous(F32, &descs[Layer::MASK].shape())?;
            inputs[Layer::MASK] = bytemuck::cast_slice(&entries).to_vec();
            Problem::new(signature.op(), descs.into_iter().zip(inputs).collect(), None)
        });
    }
}

fn hosted(list: &mut List, size: Size, what: &str, layer: Layer, padding: usize) {
    list.problem(size, name(&layer, what), move |rng| layer.host_problem(rng, padding));
}

/// A few tokens over a short cache, with the head sizes that have a kernel for that.
fn add_decode(list: &mut List) {
    for (width, heads, queries, keys) in
        [(128, [4, 4], 1, 5), (128, [21, 3], 3, 333), (64, [8, 1], 2, 1500), (128, [2, 1], 1, 2048)]
    {
        let layer = Layer { sequences: 2, masks: [heads[0], 2], ..masked(width, heads, queries, keys) };
        plain(list, Medium, "decode with sinks", layer.with(|op| op.sinks = true));
    }
    for (widths, heads, queries, keys) in
        [([256; 2], [6, 2], 3, 777), ([512; 2], [8, 1], 1, 20), ([576, 512], [20, 1], 1, 500)]
    {
        let layer = Layer { widths, ..masked(widths[0], heads, queries, keys) };
        plain(list, Medium, "decode with sinks", layer.with(|op| op.sinks = true));
    }
    add_poisoned_keys(list, Medium, masked(128, [8, 2], 2, 512));
    add_large_queries(list, Medium, Layer::new(64, [8, 2], 1, 100));
}

/// Enough rows for the kernels that take tall tiles: small ones on a simulated card, medium ones on a real one.
fn add_prefill(list: &mut List) {
    let causal = |op: &mut Attention| op.causal = true;
    let tall = Layer { sequences: 2, masks: [1, 2], ..masked(24, [6, 1], 23, 424) };
    hosted(list, Small, "hidden, zero and mixed blocks of a mask", tall, 140);
    add_poisoned_keys(list, Small, tall);
    let everything = |op: &mut Attention| (op.sinks, op.max_bias, op.softcap) = (true, 8.0, 2.0);
    plain(list, Small, "a tall tile with every option", masked(72, [12, 4], 43, 45).with(everything));
    let prefill = Layer { types: [BF16; 2], ..Layer::new(128, [8, 4], 65, 70) };
    plain(list, Small, "causal prefill", prefill.with(causal));
    plain(
        list,
        Small,
        "causal prefill",
        Layer { types: [F16; 2], widths: [136, 16], ..prefill }.with(causal),
    );

    for width in [40, 64, 80, 128] {
        let image = Layer { sequences: 2, ..Layer::new(width, [5, 5], 2001, 2101) };
        hosted(list, Medium, "an image whose last wave of tiles uses split-KV", image, 0);
        let prefill = Layer { sequences: 2, masks: [1, 2], ..masked(width, [21, 3], 333, 1000) };
        plain(list, Medium, "prefill with sinks", prefill.with(|op| op.sinks = true));
        plain(list, Medium, "causal prefill", Layer::new(width, [12, 2], 777, 700).with(causal));
    }
    hosted(list, Large, "Z-Image", Layer::new(128, [30, 30], 4224, 4224), 0);
    hosted(list, Medium, "cross-attention", Layer::new(64, [10, 10], 4096, 77), 0);
    for (queries, keys) in
        [(1, 256), (4, 512), (16, 256), (64, 256), (512, 512), (1, 33024), (16, 8448), (64, 8448)]
    {
        hosted(
            list,
            Medium,
            "llama.cpp's mask",
            masked(128, [32, 8], queries, keys),
            (keys - queries).min(200),
        );
    }
    let deep = masked(128, [16, 2], 40, 8192).with(|op| op.sinks = true);
    plain(list, Medium, "split-KV with sinks", deep);
    add_poisoned_keys(list, Medium, masked(128, [32, 8], 512, 1024));
    hosted(list, Medium, "whole tiles of queries that see no key", masked(64, [32, 8], 512, 512), 100);
    add_large_queries(list, Medium, Layer::new(128, [8, 8], 1024, 300));
}

fn add_pages(list: &mut List) {
    for page_size in [1, 3, 16, 100] {
        let layer = Layer { sequences: 3, ..Layer::new(32, [4, 2], 1, 700) };
        let what = format!("pages of {page_size}, a window across splits, one query a sequence");
        plain(list, Small, &what, paged(layer, page_size, 300));
    }
    let prefill = Layer { sequences: 2, ..Layer::new(32, [3, 1], 70, 100) };
    plain(list, Small, "pages of 7, and more queries than keys", paged(prefill, 7, 0));
    plain(list, Small, "pages of 7 and a window", paged(prefill, 7, 9));
    let listed = Layer { sequences: 2, masks: [1, 2], ..masked(32, [4, 2], 3, 77) };
    plain(list, Small, "a list of rows", listed.with(|op| op.page_size = NonZeroUsize::new(1)));
    for queries in [1, 11] {
        let layer = paged(Layer { sequences: 3, ..Layer::new(32, [4, 1], queries, 80) }, 8, 0);
        list.problem(Small, name(&layer, "pages and key counts out of range"), move |rng| {
            let table =
                |pages: &mut [i32]| pages[..5].copy_from_slice(&[-1, 30, i32::MAX, i32::MIN, 1 << 29]);
            let counts = |counts: &mut [i32]| counts.copy_from_slice(&[i32::MAX, i32::MIN, 81]);
            Ok(layer.problem(rng)?.edited(3, table).edited(4, counts))
        });
    }
}

/// As a server's unified cache gives them: runs of consecutive rows, rows that alternate with another sequence's, and
/// padding. Some entries name no row although the mask shows them, and rows that no list names hold NaN. The queries
/// are exact, as in [`add_large_queries`].
fn add_row_lists(list: &mut List) {
    for (size, dtype, width, heads, queries, keys, sequences) in [
        (Small, F16, 24, [6, 1], 23, 424, 2),
        (Small, F16, 64, [4, 2], 1, 400, 1),
        (Medium, F16, 128, [32, 8], 1, 512, 2),
        (Medium, F16, 64, [64, 8], 2, 400, 1),
        (Medium, F16, 128, [32, 8], 1, 8192, 4),
        (Medium, F16, 128, [32, 8], 512, 2048, 1),
        (Medium, F16, 128, [8, 2], 100, 4096, 1),
        (Medium, F16, 64, [16, 4], 333, 1000, 3),
        (Medium, F16, 80, [16, 4], 333, 1000, 2),
        (Medium, F16, 256, [8, 2], 128, 1024, 2),
        (Medium, F16, 256, [8, 2], 1, 512, 2),
        (Medium, F16, 512, [8, 1], 2, 256, 2),
        (Medium, F16, 512, [16, 2], 60, 1024, 2),
        (Medium, Q8_0, 128, [16, 4], 100, 1024, 2),
        (Medium, Q8_0, 256, [8, 2], 1, 512, 5),
    ] {
        let layer = Layer {
            types: [dtype; 2],
            sequences,
            masks: [1, sequences],
            ..masked(width, heads, queries, keys)
        }
        .with(|op| (op.page_size, op.scale) = (NonZeroUsize::new(1), LN_2 / 8.0));
        list.problem(size, name(&layer, &format!("row lists, sequences {sequences}")), move |rng| {
            let rows = keys * sequences;
            let row = |at: usize| match at % keys {
                key if key + 40 >= keys => -1,
                key if key % 768 == 5 => i32::MAX,
                key if key % 768 == 256 => -1,
                key if (300..700).contains(&(key % 1024)) => (((at + 3) ^ 5) % rows) as i32,
                _ => (at + 3) as i32,
            };
            let lists: Vec<i32> = (0..rows).map(row).collect();
            let listed: BTreeSet<_> = lists.iter().map(|&row| row as usize).collect();
            let mut problem =
                layer.host_problem(rng, 30)?.edited(Layer::MASK + 1, |table| table.copy_from_slice(&lists));
            for input in [Layer::KEYS, Layer::VALUES] {
                let desc = problem.signature.inputs()[input];
                for unlisted in (0..desc.rows()).filter(|row| !listed.contains(&(row % rows))) {
                    problem.inputs[input][desc.row_offset(unlisted)..][..desc.row_bytes()].fill(POISON);
                }
            }
            Ok(problem.edited(Layer::QUERIES, |x: &mut [f32]| {
                x.iter_mut().for_each(|x| *x = f16::from_f32(*x).to_f32())
            }))
        });
    }
}

/// A sum of this many values of 100 overflows F16, and so does the count of the keys.
fn add_long_caches(list: &mut List) {
    for (size, width, queries, keys) in [
        (Small, 8, 1, 77),
        (Small, 8, 1, 257),
        (Small, 8, 1, 36864),
        (Small, 8, 1, 65537),
        (Medium, 128, 1, 65537),
        (Medium, 128, 40, 36864),
        (Medium, 128, 40, 65537),
    ] {
        let layer = Layer::new(width, [1, 1], queries, keys);
        list.check(size, name(&layer, "zero queries and values of 100"), move |device, rng| {
            let problem = valid(layer.problem(rng))
                .edited(Layer::QUERIES, |x: &mut [f32]| x.fill(0.0))
                .edited(Layer::VALUES, |values: &mut [f16]| values.fill(f16::from_f32(100.0)));
            let loaded = Loaded::verified(device, &problem)?;
            let results: Vec<f32> = bytemuck::pod_collect_to_vec(&loaded.result()?);
            require(results.iter().all(|result| (result - 100.0).abs() < 1e-4), "a result is not 100")?;
            Ok(route(&loaded))
        });
    }
    // Among so many keys some scores are large, so the queries are exact, as in `add_large_queries`.
    let layer = masked(16, [2, 1], 1, 8200).with(|op| op.scale = 0.5 * LN_2);
    list.problem(Small, name(&layer, "as many splits as a card has room for"), move |rng| {
        Ok(layer.problem(rng)?.edited(Layer::QUERIES, round_to_f16))
    });
    for (size, layer, scratch) in
        [(Small, masked(16, [4, 1], 1, 600), 1 << 14), (Medium, masked(128, [32, 8], 1, 4096), 1 << 21)]
    {
        list.deterministic(size, &name(&layer, "split-KV"), scratch, move |rng| layer.problem(rng));
    }
}

/// As MLA has it, once its values are made a view.
fn latent(heads: usize, queries: usize, keys: usize) -> Layer {
    Layer { widths: [576, 512], ..masked(576, [heads, 1], queries, keys) }
}

/// Hides every fifth key and several whole tiles, whose cells then hold `fill` if there is one.
fn with_hidden_cells(mut problem: Problem, fill: Option<u8>) -> Problem {
    let is_hidden = |key: usize| key.is_multiple_of(5) || (50..200).contains(&key);
    let keys = problem.signature.inputs()[Layer::MASK].width();
    for (input, fill) in [Layer::KEYS, Layer::VALUES].into_iter().filter_map(|input| Some((input, fill?))) {
        let desc = problem.signature.inputs()[input];
        for row in (0..desc.rows()).filter(|row| is_hidden(row % keys)) {
            problem.inputs[input][desc.row_offset(row)..][..desc.row_bytes()].fill(fill);
        }
    }
    problem.edited(Layer::MASK, |mask: &mut [f16]| {
        (0..mask.len()).filter(|at| is_hidden(at % keys)).for_each(|at| mask[at] = f16::NEG_INFINITY);
    })
}

/// Verifies `problem` with hidden cells, and that NaN in those changes no bit. With a `value_column`, the values are a
/// view of the keys from there on.
fn verified_with_hidden_cells(
    device: &dyn Device,
    problem: &Problem,
    value_column: Option<usize>,
) -> Result<Loaded, Failure> {
    let [clean, poisoned] = [None, Some(POISON)].map(|fill| {
        let problem = with_hidden_cells(problem.clone(), fill);
        match value_column {
            Some(first) => valid(problem.with_view(Layer::VALUES, Layer::KEYS, first)),
            None => problem,
        }
    });
    let (clean, poisoned) = (Loaded::verified(device, &clean)?, Loaded::new(device, &poisoned)?);
    poisoned.run(device)?;
    require(clean.result()? == poisoned.result()?, "NaN in masked cells changed the result")?;
    Ok(clean)
}

fn hidden_cells(list: &mut List, size: Size, layer: Layer, value_column: Option<usize>) {
    let view =
        value_column.map_or(String::new(), |first| format!("values from column {first} of the keys, and "));
    list.check(size, name(&layer, &format!("{view}NaN in masked cells")), move |device, rng| {
        let problem = valid(layer.host_problem(rng, 3));
        Ok(route(&verified_with_hidden_cells(device, &problem, value_column)?))
    });
}

/// Heads that several warps or warpgroups share: in decode, in speculation and in a prompt.
fn add_wide_heads(list: &mut List) {
    for (queries, keys) in [(1, 2304), (5, 256), (90, 1024)] {
        for types in [[F16; 2], [Q8_0; 2]] {
            let sinks = |layer: Layer| Layer { types, ..layer.with(|op| op.sinks = true) };
            hidden_cells(list, Medium, sinks(masked(256, [24, 4], queries, keys)), None);
            hidden_cells(list, Medium, sinks(masked(512, [16, 2], queries, keys)), None);
            hidden_cells(list, Medium, sinks(latent(20, queries, keys)), Some(0));
        }
    }
    hidden_cells(list, Medium, latent(128, 1, 9000), Some(0));
    hidden_cells(list, Medium, latent(20, 90, 1024), None);
    hidden_cells(list, Medium, Layer { widths: [320, 256], ..latent(32, 70, 1024) }, Some(64));
    hidden_cells(list, Medium, Layer { types: [BF16; 2], ..latent(20, 3, 600) }, Some(0));
    plain(list, Medium, "biases", Layer { widths: [520, 264], ..latent(20, 90, 1000) });
    plain(list, Medium, "causal prefill", Layer::new(192, [8, 4], 500, 555).with(|op| op.causal = true));
    hosted(list, Medium, "a VAE", Layer::new(512, [1, 1], 1100, 1100), 0);
    add_large_queries(list, Medium, Layer::new(512, [4, 1], 700, 400));
    hidden_cells(list, Large, latent(20, 512, 4096), Some(0));
}

fn add_cache_types(list: &mut List) {
    let same = [F8_E4M3, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, BF16].map(|dtype| [dtype; 2]);
    for types in same.into_iter().chain([[Q8_0, F16], [F16, Q4_0], [BF16, Q5_1], [F16, BF16]]) {
        hidden_cells(list, Medium, Layer { types, ..masked(128, [8, 2], 160, 1024) }, None);
    }
    hidden_cells(list, Small, Layer { types: [F8_E4M3, BF16], ..masked(96, [4, 2], 1, 264) }, None);
    for queries in [2, 300] {
        let layer = Layer { types: [Q8_0, Q4_0], ..Layer::new(64, [12, 3], queries, 777) };
        plain(list, Medium, "causal", layer.with(|op| op.causal = true));
    }
    let layer = Layer { types: [BF16; 2], ..Layer::new(256, [4, 1], 3, 100) };
    list.problem(Medium, name(&layer, "values far above F16's range"), move |rng| {
        let raise = |values: &mut [bf16]| values.iter_mut().for_each(|value| *value *= bf16::from_f32(1e20));
        Ok(layer.problem(rng)?.edited(Layer::VALUES, raise))
    });
}

/// Block `b` of every Q8_0 key holds `b + 1` and the queries are zero, so each result names the block that it came from.
fn add_views_of_keys(list: &mut List) {
    for (size, queries, keys) in [(Small, 1, 72), (Medium, 90, 1024)] {
        for first in [0, 64] {
            let layer = Layer { types: [Q8_0; 2], ..latent(20, queries, keys) };
            let what = format!("numbered blocks, and values from column {first} of the keys");
            list.check(size, name(&layer, &what), move |device, rng| {
                let number = |bytes: &mut [u8]| {
                    for (block, bytes) in bytes.chunks_exact_mut(Q8_0.block_bytes()).enumerate() {
                        bytes.fill((block % 18 + 1) as u8);
                        bytes[..2].copy_from_slice(&f16::ONE.to_le_bytes());
                    }
                };
                let problem = valid(layer.host_problem(rng, 3))
                    .edited(Layer::QUERIES, |x: &mut [f32]| x.fill(0.0))
                    .edited(Layer::KEYS, number);
                let loaded = verified_with_hidden_cells(device, &problem, Some(first))?;
                let results: Vec<f32> = bytemuck::pod_collect_to_vec(&loaded.result()?);
                let is_right = |(at, result): (usize, &f32)| {
                    (result - ((first + at % 512) / 32 + 1) as f32).abs() < 1e-4
                };
                require(results.iter().enumerate().all(is_right), "a result is not its block's number")?;
                Ok(route(&loaded))
            });
        }
    }
}

fn add_models(list: &mut List) {
    for queries in [1, 4, 512] {
        let llama = masked(128, [32, 8], queries, 2304);
        for (what, layer) in [
            ("Llama 3", llama),
            ("Llama 3", Layer { types: [Q8_0, Q4_0], ..llama }),
            ("Gemma", masked(256, [8, 4], queries, 1024).with(|op| op.softcap = 50.0)),
            ("Phi-3", Layer { types: [BF16; 2], ..masked(96, [32, 32], queries, 768) }),
            ("gpt-oss", masked(64, [64, 8], queries, 768).with(|op| op.sinks = true)),
        ] {
            list.problem(Medium, name(&layer, what), move |rng| {
                (0..Layer::MASK)
                    .try_fold(layer.problem(rng)?, |problem: Problem, input| problem.viewed(input, Permuted))
            });
        }
    }
    let server = Layer { sequences: 16, ..Layer::new(128, [16, 2], 1, 5000) };
    plain(list, Medium, "16 sequences in pages of 16", paged(server, 16, 4096));
    plain(
        list,
        Medium,
        "more sequences than a grid is tall",
        Layer { sequences: 66000, ..Layer::new(8, [1, 1], 1, 3) },
    );
}
