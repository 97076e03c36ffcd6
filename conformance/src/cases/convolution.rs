//! Cases for convolutions of every kind, col2im and pooling.

use gyre_ops::{FusedConvolution, Pooling};

use super::*;

pub const SAME_SIZE: Window =
    Window { size: [3, 3, 1], stride: [1; 3], padding: [1, 1, 0], dilation: [1; 3] };
pub const UNEVEN: Window =
    Window { size: [2, 3, 1], stride: [2, 3, 1], padding: [3, 5, 0], dilation: [3, 2, 1] };

pub fn add(list: &mut List) {
    convolutions(list);
    views(list);
    subnormals(list);
    volumes(list);
    padding_in_a_view(list);
    fused(list);
    transposed(list);
    depthwise(list);
    pools(list);
    for (size, dtype, [taps, channels, places], stride, padding) in [
        (Small, F32, [16, 19, 70], 8, 0),
        (Small, F16, [5, 4, 11], 2, 3),
        // The patches leave gaps.
        (Small, BF16, [2, 3, 90], 3, 1),
        (Medium, F32, [16, 512, 2048], 8, 4),
    ] {
        let x = Dense.of(dtype, [taps * channels, places, 1, 1]);
        list.filled(size, "", Op::FoldLine { channels, stride, padding }, vec![x]);
    }
}

/// A case whose `inputs` hold values that F16 does, as a device may round them.
fn rounded(list: &mut List, size: Size, op: Op, inputs: Vec<TensorDesc>) {
    list.problem(size, format!("{} {} of {}", op.name(), inputs[0], inputs[1]), move |rng| {
        let draw = |&desc: &TensorDesc| {
            let values = random::activations(rng, desc.values()).into_iter();
            holding(desc, &values.map(|value| f16::from_f32(value).to_f32()).collect::<Vec<_>>())
        };
        Problem::new(op, inputs.iter().map(draw).collect(), None)
    });
}

/// A tensor whose third axis is the innermost in memory.
fn channels_last(dtype: DType, shape @ [width, height, channels, images]: [usize; 4]) -> TensorDesc {
    let strides = Dense.of(dtype, [channels, width, height, images]).strides();
    TensorDesc::strided(dtype, shape, [1, 2, 0, 3].map(|axis| strides[axis]), 0)
        .expect("it is as large as the dense one")
}

fn convolutions(list: &mut List) {
    let halving = Window { stride: [2, 2, 1], ..Window::new([3, 3, 1]) };
    for (size, window, dtype, shape, outputs, bias) in [
        (Small, SAME_SIZE, F16, [19, 15, 35, 1], 5, true),
        (Small, SAME_SIZE, F32, [17, 3, 3, 2], 66, true),
        (Small, UNEVEN, F16, [40, 4, 3, 2], 7, false),
        // The window overhangs the padded height.
        (Small, Window { padding: [3, 1, 0], ..UNEVEN }, F16, [40, 1, 3, 2], 4, false),
        (Small, Window::new([1; 3]), F16, [24, 2, 40, 1], 131, true),
        // The widest tiles, on a card with few SMs.
        (Small, SAME_SIZE, F16, [30, 13, 3, 1], 90, true),
        (Small, SAME_SIZE, F16, [30, 13, 3, 1], 125, false),
        (Small, Window::new([1; 3]), F16, [30, 13, 3, 1], 125, false),
        (Small, Window { dilation: [2, 3, 1], ..SAME_SIZE }, F16, [260, 7, 3, 1], 3, false),
        (Medium, SAME_SIZE, F16, [64, 64, 512, 1], 512, true),
        (Medium, SAME_SIZE, F16, [300, 210, 100, 1], 250, true),
        (Medium, Window::new([1; 3]), F16, [300, 210, 230, 1], 250, true),
        (Medium, halving, F16, [257, 129, 128, 2], 128, true),
        // Several image strips.
        (Medium, SAME_SIZE, F16, [2047, 2100, 3, 1], 3, false),
        (Large, SAME_SIZE, F16, [1024, 1024, 256, 1], 128, true),
    ] {
        let name = format!("convolution {dtype} {:?} of {shape:?} to {outputs}", &window.size[..2]);
        list.problem(size, name, move |rng| {
            // Values that F16 holds, as a device may round them.
            let mut rounded = |count| random::activations(rng, count).into_iter().map(f16::from_f32);
            let mut floats =
                |shape: &[usize]| input(F32, shape, |count| rounded(count).map(f32::from).collect());
            let kernel = [window.size[0] as usize, window.size[1] as usize, shape[2], outputs];
            let weights: Vec<f32> = bytemuck::pod_collect_to_vec(&floats(&kernel)?.1);
            let mut inputs = vec![holding(Dense.of(dtype, kernel), &weights), floats(&shape)?];
            inputs.extend(bias.then(|| floats(&[outputs])).transpose()?);
            Problem::new(Op::Convolution(Convolution { window, bias }), inputs, None)
        });
    }
}

fn views(list: &mut List) {
    let op = Op::Convolution(Convolution { window: SAME_SIZE, bias: false });
    rounded(list, Small, op, vec![channels_last(F16, [3, 3, 34, 5]), channels_last(F32, [19, 5, 34, 2])]);
    rounded(list, Small, op, vec![Transposed.of(F32, [3, 3, 4, 7]), Gaps(3).of(F32, [21, 4, 4, 2])]);
}

/// Some matrix cores take subnormal operands for zeros. A device may scale them up, which must keep them all
/// beside values under 64, and make no larger one overflow.
fn subnormals(list: &mut List) {
    for (operand, name) in ["weights", "images"].into_iter().enumerate() {
        for (scale, first) in [(3e-5, 63.0), (1.0, 64.0), (1.0, -65504.0)] {
            list.problem(
                Small,
                format!("convolution of {name} near {scale:e}, beside {first}"),
                move |rng| {
                    let inputs = [Dense.of(F16, [3, 3, 5, 3]), Dense.of(F32, [9, 4, 5, 2])];
                    let draw = |(number, desc): (usize, TensorDesc)| {
                        let mut values = random::activations(rng, desc.values());
                        if number == operand {
                            values.iter_mut().for_each(|value| *value *= scale);
                            values[0] = first;
                        }
                        values.iter_mut().for_each(|value| *value = f16::from_f32(*value).to_f32());
                        holding(desc, &values)
                    };
                    let op = Op::Convolution(Convolution { window: SAME_SIZE, bias: false });
                    Problem::new(op, inputs.into_iter().enumerate().map(draw).collect(), None)
                },
            );
        }
    }
}

fn volumes(list: &mut List) {
    let causal = Window { padding: [1, 1, 0], ..Window::new([3; 3]) };
    let uneven = Window { size: [2, 3, 2], stride: [2, 1, 3], padding: [3, 1, 4], dilation: [2, 1, 2] };
    for (size, window, dtype, [width, height, depth], [channels, outputs, images], bias) in [
        (Small, causal, F16, [11, 9, 5], [34, 5, 1], true),
        (Small, causal, F32, [9, 4, 4], [11, 65, 2], true),
        (Small, uneven, F16, [13, 4, 3], [3, 7, 2], false),
        (Small, uneven, F32, [13, 4, 3], [3, 7, 2], false),
        (Medium, causal, F16, [104, 60, 6], [96, 96, 1], true),
        // Strips of some of the frames, and of some rows of all.
        (Medium, uneven, F16, [301, 40, 400], [1, 3, 1], false),
        (Medium, causal, F16, [832, 900, 6], [3, 4, 1], false),
        // Offsets in the images and in the result pass 2^31 bytes.
        (Large, causal, F16, [832, 480, 17], [96, 96, 1], true),
    ] {
        let [across, down, deep] = window.size.map(|taps| taps as usize);
        let mut inputs = vec![
            Dense.of(dtype, [across, down, deep, channels * outputs]),
            Dense.of(F32, [width, height, depth, channels * images]),
        ];
        inputs.extend(bias.then(|| Dense.of(F32, [outputs, 1, 1, 1])));
        rounded(list, size, Op::Convolution3d { window, channels: channels as u32, bias }, inputs);
    }
}

/// The padding is zeros, whatever lies around the images in memory.
fn padding_in_a_view(list: &mut List) {
    const FRAMES: [f32; 5] = [0.0, 0.0, 1.0, 2.0, 3.0];
    const INNER_SUMS: [f32; 3] = [9.0, 27.0, 54.0];
    for dtype in [F16, F32] {
        let name = format!("convolution_3d {dtype} of ones over a view inside a tensor of 1000s");
        list.check(Small, name, move |device, _| {
            let whole = Dense.of(F32, [6, 6, 7, 1]);
            let mut values = vec![1000.0_f32; whole.values()];
            for (frame, value) in FRAMES.into_iter().enumerate() {
                (1..5).for_each(|y| values[((frame + 1) * 6 + y) * 6 + 1..][..4].fill(value));
            }
            let offset = whole.strides()[..3].iter().sum();
            let view = TensorDesc::strided(F32, [4, 4, 5, 1], whole.strides(), offset).expect("it is inside");
            let bytes: &[u8] = bytemuck::cast_slice(&values);
            let window = Window { padding: [1, 1, 0], ..Window::new([3; 3]) };
            let inputs = vec![
                holding(Dense.of(dtype, [3, 3, 3, 1]), &[1.0; 27]),
                (view, bytes[offset..][..view.span()].to_vec()),
            ];
            let problem =
                valid(Problem::new(Op::Convolution3d { window, channels: 1, bias: false }, inputs, None));

            let mut loaded = Loaded::new(device, &problem)?;
            let buffer = device.allocate(bytes.len())?;
            buffer.write(0, bytes)?;
            let inputs = vec![loaded.step.inputs()[0].clone(), gyre_graph::Operand { buffer, offset }];
            let plan = device.plan(&problem.signature).map_err(Failure::Refused)?;
            loaded.step = Step::new(plan, inputs, loaded.step.output().clone())?;
            loaded.run(device)?;
            let taps_inside = [2.0, 3.0, 3.0, 2.0];
            for row in 0..12 {
                let expected =
                    taps_inside.map(|across| INNER_SUMS[row / 4] / 9.0 * taps_inside[row % 4] * across);
                let found = loaded.row(row)?;
                require(found == expected, &format!("row {row} is {found:?}, and not {expected:?}"))?;
            }
            Ok(route(&loaded))
        });
    }
}

fn fused(list: &mut List) {
    let plane = FusedConvolution::plain(SAME_SIZE, Space::Plane, true);
    let dense = FusedConvolution { slope: 0.2, factor: -0.5, residual: true, ..plane };
    let halving = Window { stride: [2, 2, 1], ..Window::new([3, 3, 1]) };
    let causal = |channels, earlier| FusedConvolution {
        window: Window { padding: [1, 1, 0], ..Window::new([3; 3]) },
        space: Space::Volume { channels },
        zeros: [[0, 0], [0, 0], [earlier, 0]],
        residual: true,
        ..plane
    };
    for (size, op, [width, height, last], parts, outputs) in [
        (Small, dense, [13, 5, 2], &[32, 16, 16, 16, 3][..], 9),
        (
            Small,
            FusedConvolution { window: halving, zeros: [[0, 1], [2, 1], [0, 0]], ..plane },
            [24, 6, 1],
            &[5],
            4,
        ),
        (Small, causal(18, 1), [11, 4, 36], &[1, 3], 5),
        // Two of the three taps in depth read only zeros.
        (Small, causal(5, 2), [11, 4, 5], &[1], 3),
        (Medium, dense, [128, 128, 1], &[64, 32, 32, 32, 32], 64),
        (Medium, causal(96, 0), [208, 120, 96], &[2, 4], 96),
        // Several strips.
        (Medium, causal(3, 1), [832, 900, 3], &[1, 4], 2),
    ] {
        let (op, [across, down, deep]) =
            (FusedConvolution { parts: parts.len() as u8, ..op }, op.window.size.map(|taps| taps as usize));
        let weights = match op.space {
            Space::Volume { channels } => [across, down, deep, channels as usize * outputs],
            _ => [across, down, parts.iter().sum(), outputs],
        };
        let layouts = [Dense, Gaps(1)].into_iter().cycle();
        let mut inputs = vec![Dense.of(F16, weights)];
        inputs.extend(
            parts.iter().zip(layouts).map(|(&size, layout)| layout.of(F32, [width, height, size, last])),
        );
        inputs.push(Dense.of(F32, [outputs, 1, 1, 1]));
        let result = FusedConvolution { residual: false, ..op }.op().output(&inputs, None);
        inputs.extend(op.residual.then(|| result.expect("a case obeys its op's rules")));
        rounded(list, size, op.op(), inputs);
    }
}

fn transposed(list: &mut List) {
    for (size, space, stride, weights, x) in [
        (Small, Space::Line, [8, 1], Dense.of(F32, [16, 9, 20, 1]), Dense.of(F32, [21, 20, 1, 1])),
        (Small, Space::Line, [2, 1], Dense.of(F16, [5, 3, 35, 1]), Gaps(1).of(F32, [270, 35, 2, 1])),
        // The weights leave gaps.
        (Small, Space::Plane, [3, 2], Dense.of(F32, [2, 3, 5, 4]), Dense.of(F32, [11, 7, 4, 2])),
        (Small, Space::Plane, [2, 3], Gaps(1).of(F16, [3, 2, 23, 6]), Dense.of(F32, [10, 9, 6, 1])),
        (Small, Space::Plane, [1, 1], Dense.of(F16, [3, 3, 5, 9]), Dense.of(F32, [17, 6, 9, 2])),
        (Medium, Space::Line, [4, 1], Dense.of(F32, [8, 192, 384, 1]), Dense.of(F32, [1024, 384, 1, 1])),
        (Medium, Space::Plane, [2, 2], Dense.of(F16, [4, 4, 128, 256]), Dense.of(F32, [96, 96, 256, 1])),
        // Several image strips.
        (Medium, Space::Plane, [2, 2], Dense.of(F16, [3, 3, 2, 3]), Dense.of(F32, [1500, 1450, 3, 1])),
    ] {
        rounded(list, size, Op::TransposedConvolution { space, stride }, vec![weights, x]);
    }
}

fn depthwise(list: &mut List) {
    let halving = Window { stride: [2, 2, 1], ..SAME_SIZE };
    for (size, window, dtype, shape, is_channels_last) in [
        (Small, SAME_SIZE, F32, [37, 6, 3, 2], false),
        (Small, halving, F16, [41, 9, 5, 1], false),
        (Small, Window { stride: [3, 3, 1], ..UNEVEN }, F32, [20, 4, 2, 2], false),
        (Small, UNEVEN, F16, [14, 5, 21, 2], true),
        (Medium, halving, F32, [256, 256, 96, 1], false),
        (Medium, SAME_SIZE, F16, [112, 112, 64, 1], true),
    ] {
        let layout = |dtype, shape| {
            if is_channels_last { channels_last(dtype, shape) } else { Dense.of(dtype, shape) }
        };
        let (op, [across, down, _]) =
            (Op::DepthwiseConvolution { window }, window.size.map(|taps| taps as usize));
        let inputs = [layout(dtype, [across, down, 1, shape[2]]), layout(F32, shape)];
        let result = layout(F32, op.output(&inputs, None).expect("a case obeys its op's rules").shape());
        list.strided(size, format!("{} of {}", inputs[0], inputs[1]), (op, result), move |rng| {
            inputs.map(|desc| filled(rng, desc)).to_vec()
        });
    }
}

fn pools(list: &mut List) {
    let blocks = |size| Window { stride: size, ..Window::new(size) };
    for (size, window, x) in [
        (Small, SAME_SIZE, Dense.of(F32, [21, 5, 3, 2])),
        (Small, blocks([2, 2, 1]), Permuted.of(F32, [37, 6, 2, 2])),
        // Some windows lie wholly in the padding.
        (Small, Window { padding: [9, 2, 0], ..blocks([9, 2, 1]) }, Gaps(1).of(F32, [130, 3, 2, 1])),
        (
            Small,
            Window { stride: [64, 2, 1], padding: [64, 1, 0], ..Window::new([128, 3, 1]) },
            Dense.of(F32, [259, 5, 2, 1]),
        ),
        (Medium, blocks([128, 1, 1]), Dense.of(F32, [8192, 4, 128, 1])),
    ] {
        for pooling in [Pooling::Max, Pooling::Mean, Pooling::MeanInside] {
            list.filled(size, "", Op::Pool { window, pooling }, vec![x]);
        }
    }
}
