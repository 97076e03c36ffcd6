//! Cases for copies, casts, repeats, concatenations and row updates. All are verified bit for bit.

use super::*;

pub fn add(list: &mut List) {
    copies(list);
    fp8_casts(list);
    row_updates(list);
    for (dtype, part, shape) in [
        (F32, [8, 1, 3, 1], [16, 4, 3, 2]),
        (F16, [1, 2, 1, 2], [5, 4, 3, 2]),
        (I64, [3, 2, 2, 2], [6, 4, 4, 4]),
    ] {
        let source = Gaps(1).of(dtype, part);
        list.strided(Small, source, (Op::Repeat { shape }, Dense.of(dtype, shape)), move |rng| {
            vec![filled(rng, source)]
        });
    }
    for (dtype, axis, added) in
        [(F32, 0, 3), (Q8_0, 0, 64), (F16, 1, 5), (I32, 2, 1), (F32, 3, 2), (F32, 1, 0)]
    {
        let [first, mut second, mut whole] = [[32, 3, 2, 2]; 3];
        second[axis] = added;
        whole[axis] += added;
        list.strided(
            Small,
            format!("on axis {axis}"),
            (Op::Concat { axis }, Dense.of(dtype, whole)),
            move |rng| vec![filled(rng, Permuted.of(dtype, first)), filled(rng, Dense.of(dtype, second))],
        );
    }
}

fn copies(list: &mut List) {
    let mut copy = |size, source: TensorDesc, result: TensorDesc| {
        let label = format!("{source} by {:?} and {:?}", source.strides(), result.strides());
        list.strided(size, label, (Op::Copy { to: result.dtype() }, result), move |rng| {
            vec![filled(rng, source)]
        });
    };
    for dtype in [F32, F16, BF16, F8_E4M3, I32, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL] {
        copy(Small, Permuted.of(F32, [64, 3, 2, 1]), Gaps(1).of(dtype, [32, 3, 2, 2]));
        copy(Small, Gaps(4).of(dtype, [96, 2, 2, 1]), Dense.of(F32, [96, 2, 2, 1]));
        copy(Small, Permuted.of(dtype, [32, 3, 5, 1]), Dense.of(dtype, [96, 5, 1, 1]));
    }
    copy(Small, Transposed.of(F16, [5, 32, 2, 1]), Dense.of(Q4_0, [160, 2, 1, 1]));
    copy(Small, Gaps(1).of(BF16, [7, 6, 2, 1]), Transposed.of(F16, [3, 4, 7, 1]));
    copy(Small, Dense.of(Q8_0, [64, 3, 1, 1]), Transposed.of(F16, [6, 32, 1, 1]));
    copy(Medium, Gaps(1).of(F32, [1, 1, 524_281, 1]), Dense.of(F32, [1, 1, 524_281, 1]));
    copy(Medium, Permuted.of(F32, [128, 32, 512, 1]), Dense.of(F32, [4096, 512, 1, 1]));
    copy(Medium, Transposed.of(F32, [512, 1024, 1, 1]), Gaps(512).of(F16, [512, 1024, 1, 1]));
    copy(Medium, Dense.of(Q8_0, [1024, 2048, 1, 1]), Dense.of(F32, [1024, 2048, 1, 1]));

    // Blocks of zeros, of values that round as ties, with peaks of both signs, and with a scale too small to invert.
    let mut values = vec![0.0; 32];
    values.extend((0..32_u8).map(|at| if at == 9 { 127.0 } else { f32::from(at) - 15.5 }));
    values.extend((0..64_u8).map(|at| f32::from(at % 5) * 4.0 - 8.0));
    values.extend([1e-39; 32]);
    for dtype in [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL] {
        let (source, op) = (holding(Dense.of(F32, [160, 1, 1, 1]), &values), Op::Copy { to: dtype });
        list.strided(Small, "of awkward blocks", (op, Dense.of(dtype, [160, 1, 1, 1])), move |_| {
            vec![source.clone()]
        });
    }
}

fn fp8_casts(list: &mut List) {
    // They include each E4M3, the ties between them, and numbers beyond both ends of their range.
    let values: Vec<f32> = (0..=u16::MAX).step_by(32).map(|bits| f16::from_bits(bits).to_f32()).collect();
    let source = holding(Dense.of(F32, [values.len(), 1, 1, 1]), &values);
    let result = Dense.of(F8_E4M3, source.0.shape());
    list.strided(
        Small,
        "of every F16 with five bits of fraction",
        (Op::Copy { to: F8_E4M3 }, result),
        move |_| vec![source.clone()],
    );
    for from in [F8_E4M3, F8_E5M2] {
        let is_nan = move |&byte: &u8| reference::values(&Dense.of(from, [1; 4]), &[byte], 0)[0].is_nan();
        let (nans, numbers): (Vec<u8>, Vec<u8>) = (0..=u8::MAX).partition(is_nan);
        for (size, source, to) in [
            (Small, Dense.of(from, [128, 3, 1, 1]), BF16),
            (Small, Gaps(1).of(from, [128, 3, 1, 1]), F32),
            (Small, Transposed.of(from, [37, 7, 1, 1]), F16),
            (Small, Permuted.of(from, [37, 3, 3, 1]), from),
            (Medium, Dense.of(from, [3840, 3840, 1, 1]), BF16),
        ] {
            let (numbers, result) = (numbers.clone(), Dense.of(to, source.shape()));
            list.strided(
                size,
                format!("of every number in {source}"),
                (Op::Copy { to }, result),
                move |_| vec![(source, numbers.iter().copied().cycle().take(source.span()).collect())],
            );
        }
        list.check(Small, format!("copy: each NaN of {from} stays one"), move |device, _| {
            let source = (Dense.of(from, [nans.len(), 1, 1, 1]), nans.clone());
            let loaded = Loaded::new(device, &valid(Problem::new(Op::Copy { to: F32 }, vec![source], None)))?;
            loaded.run(device)?;
            require(
                loaded.row(0)?.into_iter().all(|value| value.is_nan() && value.to_ne_bytes() != [POISON; 4]),
                "one did not",
            )?;
            Ok(route(&loaded))
        });
    }
}

fn row_updates(list: &mut List) {
    let caches = [F32, F16, BF16, F8_E4M3, Q8_0, Q4_0, Q5_1, IQ4_NL].into_iter().flat_map(|dtype| {
        [(Small, F32, dtype, I64, [96, 7, 2, 2], 9), (Medium, F32, dtype, I64, [1024, 512, 1, 1], 2048)]
    });
    let others = [
        (Small, F16, F16, I32, [33, 5, 4, 1], 8),
        (Small, F16, Q8_0, I32, [32, 5, 1, 1], 8),
        (Small, F32, F32, I32, [1, 12, 2, 1], 20),
        // The transposed V cache.
        (Small, F32, F16, I32, [1, 1100, 2, 1], 1200),
        (Small, F32, F16, I64, [1, 300, 1, 1], 700),
        (Medium, F32, F16, I64, [1, 1 << 17, 1, 1], 1 << 19),
    ];
    for (size, from, to, index_type, shape, height) in caches.chain(others) {
        let [width, rows, planes, volumes] = shape;
        let table = Gaps(if width == 96 { 4 } else { 0 }).of(to, [width, height, planes, volumes]);
        let indices = Dense.of(index_type, [rows, planes.min(2), 1, 1]);
        let inputs = move |rng: &mut Rng| {
            vec![filled(rng, Dense.of(from, shape)), row_indices(rng, indices, height, true), poisoned(table)]
        };
        list.strided(size, format!("of {from} by {index_type}"), (Op::SetRows, table), inputs);
        if size == Small && from == F32 && matches!(to, F16 | Q8_0) {
            list.stateful(size, &format!("set_rows to {table}"), move |rng| {
                Problem::new(Op::SetRows, inputs(rng), None)
            });
        }
    }
    // The two ops into which the fusion passes split an update.
    for (size, index_type, rows) in [(Small, I32, 9), (Small, I64, 1100), (Medium, I64, 1 << 17)] {
        let (indices, table) = (Dense.of(index_type, [rows, 2, 1, 1]), Dense.of(F16, [5, 2 * rows, 2, 1]));
        list.strided(size, "with duplicates", (Op::LastRows, indices), move |rng| {
            vec![row_indices(rng, indices, 2 * rows, true)]
        });
        list.strided(size, "by distinct indices", (Op::SetDistinctRows, table), move |rng| {
            vec![
                filled(rng, Dense.of(F32, [5, rows, 2, 1])),
                row_indices(rng, indices, 2 * rows, false),
                poisoned(table),
            ]
        });
    }
}
