//! Cases for grouped W4A8.

use super::*;

pub fn add(list: &mut List) {
    let small = [[1, 4480, 21], [3, 384, 40], [7, 128, 33], [19, 384, 130], [130, 256, 70]]
        .map(|shape| (Small, shape));
    let medium = [[1, 4096, 14336], [16, 14336, 1024], [515, 4096, 1030]].map(|shape| (Medium, shape));
    for (size, shape) in small.into_iter().chain(medium).chain([(Large, [24000, 4096, 2048])]) {
        for group in W4a8::GROUPS {
            let usual = W4a8Layer::new(shape, group);
            let layer = if group == 64 { symmetric(usual) } else { usual };
            list.problem(size, format!("w4a8 {} G{group}", label(shape)), move |rng| layer.problem(rng));
        }
    }
    for rows in [1, 4, 20] {
        list.problem(Small, format!("w4a8 {rows} rows of three sub-blocks"), move |rng| {
            symmetric(W4a8Layer::new([rows, 96, 35], 32)).problem(rng)
        });
        list.check(Small, format!("w4a8 {rows} rows: the sign of a scale counts"), move |device, rng| {
            signs(device, rng, rows)
        });
    }
    list.problem(Small, "w4a8: codes misaligned by 1", |rng| {
        W4a8Layer::new([2, 64, 20], 32).problem(rng)?.misaligned(0, 1)
    });
    add_experts(list);
}

fn symmetric(layer: W4a8Layer) -> W4a8Layer {
    W4a8Layer { zero_points: false, bias: true, scale_type: DType::F32, ..layer }
}

fn experts(shape: [usize; 3], group: usize, count: usize, used: usize, share_input: bool) -> W4a8Layer {
    W4a8Layer {
        bias: true,
        experts: Some(Experts { count, used, share_input }),
        ..W4a8Layer::new(shape, group)
    }
}

fn with_ids(problem: Problem, edit: impl FnOnce(&mut [i32])) -> Problem {
    let last = problem.inputs.len() - 1;
    problem.edited(last, edit)
}

fn add_experts(list: &mut List) {
    for (size, shape, group, count, used) in [
        (Small, [2, 256, 20], 128, 8, 3),
        (Small, [30, 128, 131], 32, 5, 2),
        (Small, [100, 64, 24], 64, 3, 2),
        (Medium, [1, 2048, 768], 128, 128, 8),
        (Medium, [512, 768, 2048], 32, 128, 8),
        (Large, [140_000, 768, 64], 64, 128, 8),
    ] {
        for (share_input, inputs) in [(true, "one input"), (false, "own inputs")] {
            list.problem(
                size,
                format!("w4a8 {} G{group}, {used} of {count} experts, {inputs}", label(shape)),
                move |rng| {
                    let problem = experts(shape, group, count, used, share_input).problem(rng)?;
                    Ok(with_ids(problem, |ids| ids[1..3].copy_from_slice(&[-1, count as i32])))
                },
            );
        }
    }
    // Few enough rows for the GEMV kernel, and enough for the grouped GEMM.
    for tokens in [1, 100] {
        list.problem(
            Small,
            format!("w4a8 {tokens} tokens: one row for the last of 128 experts, none for the rest"),
            move |rng| {
                Ok(with_ids(experts([tokens, 64, 19], 32, 128, 8, true).problem(rng)?, |ids| {
                    ids.fill(-1);
                    ids[7] = 127;
                }))
            },
        );
    }
    for (size, shape @ [m, k, _], count) in [(Small, [20, 64, 20], 4), (Medium, [96, 512, 256], 32)] {
        let name = format!("w4a8 {}, {count} experts", label(shape));
        list.deterministic(size, &name, 4 * m * k + (1 << 15), move |rng| {
            experts(shape, 32, count, 4, true).problem(rng)
        });
    }
}

/// Two outputs have the same quants, and scales of +0.01 and -0.01.
fn signs(device: &dyn Device, rng: &mut Rng, rows: usize) -> Result<String, Failure> {
    let layer = W4a8Layer { bias: false, ..symmetric(W4a8Layer::new([rows, 64, 2], 32)) };
    let problem = valid(layer.problem(rng))
        .edited(0, |quants| quants.fill(0xbb_u8))
        .edited(1, |x| x.fill(127.0_f32))
        .edited(2, |scales| scales.copy_from_slice(&[0.01_f32, 0.01, -0.01, -0.01]));
    let loaded = Loaded::verified(device, &problem)?;
    let y = loaded.row(rows - 1)?;
    require(
        (y[0] - 64.0 * 127.0 * 3.0 * 0.01).abs() < 1e-3 && y[1] == -y[0],
        "the outputs are not opposite",
    )?;
    Ok(route(&loaded))
}
