//! Cases for the ops that select the keys of sparse attention.

use gyre_ops::TopKMask;

use super::*;
use crate::problem::Layout;

pub fn add(list: &mut List) {
    for (size, dtype, layout, shape) in [
        (Small, F16, Dense, [128, 19, 150, 7, 2]),
        (Small, F16, Gaps(8), [72, 4, 65, 40, 1]),
        (Small, F16, Gaps(1), [30, 3, 33, 2, 3]),
        (Small, F32, Dense, [128, 4, 100, 19, 2]),
        (Small, BF16, Permuted, [64, 9, 41, 3, 1]),
        (Small, Q8_0, Dense, [128, 32, 70, 1, 2]),
        (Small, Q4_0, Gaps(1), [96, 8, 37, 2, 1]),
        (Small, Q4_1, Dense, [128, 5, 37, 2, 1]),
        (Small, Q5_0, Dense, [64, 5, 37, 2, 1]),
        (Small, Q5_1, Dense, [128, 5, 37, 2, 1]),
        (Small, IQ4_NL, Dense, [32, 5, 37, 2, 1]),
        (Medium, F16, Dense, [128, 64, 32768, 1, 1]),
        (Medium, Q8_0, Dense, [128, 64, 4096, 256, 1]),
        (Medium, F32, Dense, [128, 4, 1088, 1024, 1]),
        // Several passes over the tokens.
        (Medium, F16, Dense, [8, 64, 40, 3500, 2]),
    ] {
        let name = format!("lightning_indexer {dtype} {shape:?}");
        list.problem(size, name, move |rng| indexer(rng, dtype, layout, shape));
    }
    for dtype in [F16, F32] {
        list.check(Small, format!("lightning_indexer {dtype}: hidden keys"), move |device, rng| {
            hides_keys(device, valid(indexer(rng, dtype, Dense, [64, 9, 200, 12, 1])))
        });
    }
    list.problem(Small, "lightning_indexer: queries beyond the range of F16", |rng| {
        let scale = |queries: &mut [f32]| queries.iter_mut().for_each(|value| *value *= 1e9);
        Ok(indexer(rng, F16, Dense, [64, 8, 40, 2, 1])?.edited(0, scale))
    });
    masks(list);
}

/// The shape has the head size, the heads, the keys, the tokens and the sequences. No key is hidden.
fn indexer(rng: &mut Rng, dtype: DType, layout: Layout, shape: [usize; 5]) -> Result<Problem, Refusal> {
    let [width, heads, keys, tokens, sequences] = shape;
    let inputs = [
        layout.of(F32, [width, heads, tokens, sequences]),
        layout.of(dtype, [width, 1, keys, sequences]),
        layout.of(F32, [heads, tokens, 1, sequences]),
        layout.of(F16, [keys, tokens, 1, if sequences == 3 { 1 } else { sequences }]),
    ];
    Problem::new(Op::LightningIndexer, inputs.map(|desc| filled(rng, desc)).to_vec(), None)
}

/// Hiding keys, even ones that hold NaN, must give negative infinity for them and change no other score.
fn hides_keys(device: &dyn Device, problem: Problem) -> Result<String, Failure> {
    const SEEN_KEYS: usize = 170;
    let (plain, keys) = (Loaded::verified(device, &problem)?, problem.signature.inputs()[1]);
    // Tokens that see a tile of keys take turns with those that do not.
    let is_hidden = |at: usize| at % keys.shape()[2] >= at / keys.shape()[2] * 71 % SEEN_KEYS;
    let hide = |mask: &mut [f16]| {
        (0..mask.len()).filter(|&at| is_hidden(at)).for_each(|at| mask[at] = f16::NEG_INFINITY)
    };
    let problem = problem
        .edited(3, hide)
        .edited(1, |bytes: &mut [u8]| bytes[keys.row_offset(SEEN_KEYS)..].fill(POISON));
    let masked = Loaded::new(device, &problem)?;
    masked.run(device)?;
    let [plain, found]: [Vec<f32>; 2] =
        [plain.result()?, masked.result()?].map(|it| bytemuck::pod_collect_to_vec(&it));
    let expected = (0..plain.len()).map(|at| if is_hidden(at) { f32::NEG_INFINITY } else { plain[at] });
    require(expected.eq(found), "a score is not as the mask says").map(|()| route(&masked))
}

fn masks(list: &mut List) {
    let (plain, all) = (TopKMask::default(), TopKMask { scores: true, blocks: true, extra: true });
    for (size, op, mask, picks) in [
        (Small, plain, Gaps(1).of(F16, [1001, 3, 1, 2]), [64, 3, 2, 2]),
        (Small, all, Dense.of(F32, [257, 1, 1, 1]), [16, 5, 1, 2]),
        (Small, TopKMask { scores: true, ..plain }, Dense.of(F16, [5, 2, 1, 1]), [4, 4, 1, 1]),
        // A row of several parts.
        (Small, TopKMask { scores: false, ..all }, Dense.of(F16, [20_001, 1, 1, 1]), [300, 1, 1, 1]),
        (Medium, plain, Dense.of(F16, [16384, 512, 1, 1]), [2048, 512, 1, 1]),
        (Medium, all, Dense.of(F16, [131_072, 1, 1, 1]), [512, 4, 1, 1]),
    ] {
        list.problem(size, format!("top_k_mask {picks:?} of {mask}"), move |rng| {
            let (keys, [_, a, b, c]) = (mask.width(), picks);
            let candidates = if op.blocks { keys / 4 } else { keys };
            // Each list has a few numbers that name nothing.
            let numbers = |rng: &mut Rng, shape, below: usize| {
                let desc = Gaps(1).of(I32, shape);
                let values =
                    random::values(desc.values(), || rng.usize(..below + below / 8 + 2) as f32 - 1.0);
                holding(desc, &values)
            };
            let mut inputs = vec![filled(rng, mask), numbers(rng, picks, candidates)];
            if op.scores {
                let desc = Gaps(2).of(F32, [candidates, a, b, c]);
                let score = || [f32::NEG_INFINITY, f32::NAN, -1.0, 0.0, 2.0][rng.usize(..5)];
                inputs.push(holding(desc, &random::values(desc.values(), score)));
            }
            inputs.extend(op.blocks.then(|| numbers(rng, [4, candidates, 1, 1], keys)));
            inputs.extend(op.extra.then(|| numbers(rng, [3, a, b, c], keys)));
            Problem::new(Op::TopKMask(op), inputs, None)
        });
    }
}
