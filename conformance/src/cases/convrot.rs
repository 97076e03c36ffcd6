//! Cases for rotate-and-quantize and the INT8 linear layer.

use gyre_ops::convrot;

use super::*;

pub fn add(list: &mut List) {
    add_quantize(list);
    add_shapes(list);
    add_other_scales(list);
    add_four_bits(list);
    // One row count for the GEMV kernels, and one for the GEMM kernels.
    for rows in [4, 21] {
        for (what, check) in [
            ("zero, tiny and huge", magnitudes as fn(&dyn Device, &mut Rng, usize) -> _),
            ("past F16, infinite and NaN", overflow),
            ("saturating bytes", saturation),
            ("new weights in place", overwritten),
        ] {
            list.check(Small, format!("matmul_int8 {rows} rows: {what}"), move |device, rng| {
                check(device, rng, rows)
            });
        }
    }
    list.problem(Small, "matmul_int8: the widest row, all at its largest", |rng| {
        let problem = Linear::new([2, convrot::MAX_DEPTH, 3], 0).problem(rng)?;
        Ok(problem
            .edited(Linear::WEIGHTS, |w| w.fill(-128_i8))
            .edited(Linear::ACTIVATIONS, |x| x.fill(1.0_f32)))
    });
    for (size, shape @ [m, k, n]) in [(Small, [9, 8192, 24]), (Medium, [48, 14336, 1024])] {
        list.deterministic(size, &format!("matmul_int8 {}", label(shape)), m * (k + 64 * n), move |rng| {
            Linear::new(shape, 256).problem(rng)
        });
    }
    list.check(Medium, "matmul_int8: every row count to 260, 2048 by 2048", |device, rng| {
        let mut routes = Vec::new();
        for rows in 1..=260 {
            let problem =
                Linear { packed: rows % 2 == 0, ..Linear::new([rows, 2048, 2048], 256) }.problem(rng);
            routes.push(route(&Loaded::verified(device, &valid(problem))?));
        }
        routes.sort();
        routes.dedup();
        Ok(format!("{} routes", routes.len()))
    });
}

fn add_quantize(list: &mut List) {
    let small = [
        (5, 37, 1),
        (3, 1540, 1),
        (1, 4, 4),
        (9, 12, 4),
        (3, 48, 16),
        (7, 320, 64),
        (5, 768, 256),
        (2, 2688, 64),
        (0, 64, 64),
    ];
    // Past what registers and shared memory hold.
    let wide = [10240, 16384, 16640, 33024, 70400].map(|k| (2, k, 256));
    let sized = small.into_iter().chain(wide).map(|case| (Small, case));
    for (size, (rows, k, group)) in sized.chain([(Medium, (65536, 64, 64)), (Medium, ((1 << 20) + 3, 4, 4))])
    {
        list.problem(size, format!("quantize_convrot {rows}x{k} G{group}"), move |rng| {
            Problem::quantize(rng, rows, k, group)
        });
    }
    for (operand, offset) in [(0, 4), (1, 4), (1, 1)] {
        list.problem(
            Small,
            format!("quantize_convrot: operand {operand} misaligned by {offset}"),
            move |rng| Problem::quantize(rng, 3, 4352, 256)?.misaligned(operand, offset),
        );
    }
    list.check(Small, "quantize_convrot: ones rotate to ones", |device, rng| {
        let loaded = Loaded::verified(
            device,
            &valid(Problem::quantize(rng, 1, 256, 256)).edited(0, |x| x.fill(1.0_f32)),
        )?;
        let packed = loaded.result()?;
        require(
            packed[..256] == [127; 256] && packed[1024..1028] == (1.0_f32 / 127.0).to_ne_bytes(),
            "the row changed",
        )?;
        Ok(route(&loaded))
    });
}

fn add_shapes(list: &mut List) {
    let small = [
        ([1, 2304, 37], 256),
        ([2, 48, 5], 16),
        ([3, 1088, 130], 64),
        ([4, 8, 17], 0),
        ([5, 12, 3], 4),
        ([8, 512, 1], 256),
        ([9, 100, 6], 0),
        ([10, 101, 6], 1),
        ([17, 4096, 20], 256),
        ([33, 4099, 9], 0),
        ([24, 80, 258], 16),
        ([65, 320, 131], 64),
        ([70, 36, 141], 4),
        ([250, 144, 510], 16),
        ([0, 64, 8], 64),
    ];
    let medium = [
        ([24, 1280, 51866], 256),
        ([24, 1280, 17], 256),
        ([65536, 64, 8], 64),
        ([(1 << 20) + 300, 16, 3], 16),
        ([1, 4096, 14336], 256),
        ([16, 14336, 4096], 256),
        ([77, 768, 768], 256),
        ([512, 4096, 14336], 256),
        ([512, 14336, 4096], 256),
        ([1035, 2688, 2001], 64),
        ([3100, 33024, 260], 256),
        ([300, 1028, 515], 4),
    ];
    // Offsets pass 2^31 in the result and then in the input; the last has activations that take four passes.
    let large = [([32769, 16, 65536], 16), ([149_797, 14336, 8], 256), ([75600, 5120, 13824], 256)];

    for (size, shapes) in [(Small, small.to_vec()), (Medium, medium.to_vec()), (Large, large.to_vec())] {
        for (shape, group) in shapes {
            let layer = Linear::new(shape, group);
            list.problem(size, format!("matmul_int8 {} G{group}", label(shape)), move |rng| {
                layer.problem(rng)
            });
            list.problem(size, format!("matmul_int8 {} packed, no bias", label(shape)), move |rng| {
                Linear { packed: true, bias: false, ..layer }.problem(rng)
            });
        }
    }
    for (operand, offset, packed) in
        [(0, 1, false), (0, 4, true), (1, 4, false), (1, 4, true), (1, 1, true), (4, 4, false)]
    {
        let form = if packed { "packed" } else { "F32" };
        list.problem(
            Small,
            format!("matmul_int8 {form}: operand {operand} misaligned by {offset}"),
            move |rng| {
                Linear { packed, ..Linear::new([19, 256, 40], 64) }.problem(rng)?.misaligned(operand, offset)
            },
        );
    }
}

fn add_other_scales(list: &mut List) {
    let shapes =
        [(Small, [3, 256, 37]), (Small, [21, 99, 10]), (Small, [70, 2048, 48]), (Medium, [1035, 2688, 2001])];
    for (size, shape) in shapes {
        for (form, packed, bias, scales) in [
            ("row scales", false, true, Scales { rows: true, ..Scales::USUAL }),
            ("only row scales", false, false, Scales { rows: true, weights: false, ..Scales::USUAL }),
            ("F32, no weight scales", false, true, Scales { weights: false, ..Scales::USUAL }),
            ("packed, no weight scales", true, false, Scales { weights: false, ..Scales::USUAL }),
        ] {
            list.problem(size, format!("matmul_int8 {} {form}", label(shape)), move |rng| {
                Linear { shape, group: 0, packed, bias, scales }.problem(rng)
            });
        }
    }
}

fn add_four_bits(list: &mut List) {
    // The GEMVs, with rows that end within a vector, and then the kernels that follow an expansion.
    let small = [([1, 2320, 37], 16), ([3, 48, 5], 16), ([9, 512, 70], 256), ([33, 4112, 9], 4)];
    let medium = [([1, 3072, 18432], 256), ([20, 3840, 3840], 256), ([1035, 2688, 2001], 64)];
    for (size, (shape, group)) in small.map(|it| (Small, it)).into_iter().chain(medium.map(|it| (Medium, it)))
    {
        for (format, name) in [(WeightFormat::Int4, "nibbles"), (WeightFormat::Codebook, "codebook")] {
            let packed = (shape[0] % 3 == 0) == (format == WeightFormat::Int4);
            let layer = Linear { packed, bias: !packed, ..Linear::new(shape, group) }.with_format(format);
            let form = if packed { "packed, no bias" } else { "F32" };
            list.problem(size, format!("matmul_int4 {} {name}, {form}", label(shape)), move |rng| {
                layer.problem(rng)
            });
        }
    }
    for rows in [2, 7] {
        list.problem(
            Small,
            format!("matmul_int4 {rows} rows: every relative scale, with ties"),
            move |rng| {
                let problem =
                    Linear::new([rows, 256, 16], 64).with_format(WeightFormat::Codebook).problem(rng)?;
                Ok(problem
                    .edited(3, |entries| {
                        entries[..6].copy_from_slice(&[0.5, -1.5, 0.25, 300.0, f32::INFINITY, f32::NAN])
                    })
                    .edited(4, |scales: &mut [u8]| {
                        scales.iter_mut().zip(0..=u8::MAX).for_each(|(scale, bits)| *scale = bits)
                    }))
            },
        );
    }
}

fn with_rows(rng: &mut Rng, rows: usize, edit: impl FnOnce(&mut [[f32; 256]])) -> Problem {
    valid(Linear::new([rows, 256, 24], 256).problem(rng)).edited(Linear::ACTIVATIONS, edit)
}

fn magnitudes(device: &dyn Device, rng: &mut Rng, rows: usize) -> Result<String, Failure> {
    let problem = with_rows(rng, rows, |x| {
        x[..3].copy_from_slice(&[[0.0; 256], [1e-38; 256], [1e6; 256]]);
        // Its scale is subnormal, but has a finite reciprocal.
        x[3] = x[3].map(|value| value * 3e-37);
    });
    let loaded = Loaded::verified(device, &problem)?;
    require(loaded.row(0)? == problem.values::<f32>(Linear::BIAS), "the zero row does not give the bias")?;
    for row in 0..rows {
        require(loaded.row(row)?.iter().all(|value| value.is_finite()), "a result is not finite")?;
    }
    Ok(route(&loaded))
}

fn overflow(device: &dyn Device, rng: &mut Rng, rows: usize) -> Result<String, Failure> {
    let problem = with_rows(rng, rows, |x| {
        // A row of the rotation, with every magnitude at 60000, which rotates to a single 960000.
        x[0] = std::array::from_fn(|index| if index == 77 { 960_000.0 } else { 0.0 });
        convrot::rotate(&mut x[0], Group::ALL[3]);
        x[1][5] = f32::INFINITY;
        x[2][200] = f32::NAN;
    });
    let loaded = Loaded::new(device, &problem)?;
    loaded.run(device)?;
    loaded.verify_except(&problem, &[1, 2])?;
    require(loaded.row(0)?.iter().all(|value| value.is_finite()), "the large row overflowed")?;
    Ok(route(&loaded))
}

fn saturation(device: &dyn Device, rng: &mut Rng, rows: usize) -> Result<String, Failure> {
    const K: usize = 1024;
    let alternate = |index: usize, even: i8, odd: i8| if index.is_multiple_of(2) { even } else { odd };
    let problem = valid(Linear { bias: false, ..Linear::new([rows, K, 18], 0) }.problem(rng))
        .edited(Linear::WEIGHTS, |w: &mut [i8]| {
            (0..w.len()).for_each(|at| w[at] = alternate(at / K, 127, -128))
        })
        .edited(Linear::ACTIVATIONS, |x: &mut [f32]| {
            (0..x.len()).for_each(|at| x[at] = alternate(at / K, 127, -127).into())
        })
        .edited(2, |scales| scales.fill(1.0_f32));
    let loaded = Loaded::verified(device, &problem)?;
    for row in 0..rows {
        let exact = |column| {
            K as i64 * i64::from(alternate(row, 127, -127)) * i64::from(alternate(column, 127, -128))
        };
        require(
            loaded.row(row)?.iter().enumerate().all(|(column, &y)| y as i64 == exact(column)),
            "a sum saturated",
        )?;
    }
    Ok(route(&loaded))
}

fn overwritten(device: &dyn Device, rng: &mut Rng, rows: usize) -> Result<String, Failure> {
    let problem = with_rows(rng, rows, |_| ());
    let loaded = Loaded::new(device, &problem)?;
    let mut queue = device.open_queue()?;
    for problem in [problem.clone(), problem.edited(Linear::WEIGHTS, <[i8]>::reverse)] {
        let weights = &loaded.step.inputs()[Linear::WEIGHTS];
        weights.buffer.write(weights.offset, &problem.inputs[Linear::WEIGHTS])?;
        queue.run(std::slice::from_ref(&loaded.step))?;
        queue.synchronize()?;
        loaded.verify(&problem)?;
    }
    Ok(route(&loaded))
}
