//! The Rust examples of gyre 0.1: the crate's three doc tests, and the manual's three fragments with the
//! code around them that lets them run. They stand for users' programs, so a change to gyre must not edit them.

type Outcome = Result<(), Box<dyn std::error::Error>>;

#[test]
fn an_int8_convrot_layer() -> Outcome {
    use gyre::{DType, Graph, Group, Op, Program, Settings, TensorDesc};

    // An INT8 ConvRot layer from 64 inputs to 2 outputs. Shapes are innermost first.
    let mut graph = Graph::new();
    let weights = graph.input(TensorDesc::contiguous(DType::I8, &[64, 2])?);
    let x = graph.input(TensorDesc::contiguous(DType::F32, &[64, 1])?);
    let scales = graph.input(TensorDesc::contiguous(DType::F32, &[2])?);
    let y = graph.apply(Op::MatMulInt8 { group: Some(Group::new(64)?) }, &[weights, x, scales])?;
    graph.mark_output(y)?;

    let mut program = Program::compile(&graph, &gyre::devices(&Settings::from_env()?))?;
    program.write(weights, &[1_i8; 128])?;
    program.write(scales, &[1.0_f32, 0.5])?;
    program.write(x, &[127.0_f32; 64])?;
    program.run()?;
    assert_eq!(program.read::<f32>(y)?, [8128.0, 4064.0]);
    Ok(())
}

#[test]
fn tensors_in_your_own_memory() -> Outcome {
    use gyre::{DType, DeviceKind, Function, Graph, Op, Program, Settings, TensorDesc};

    let devices = gyre::devices(&Settings::default());
    let cpu = devices.iter().find(|device| device.info().kind == DeviceKind::Cpu).ok_or("no CPU")?;
    let mut data = [1.0_f32, 2.0, 3.0];
    {
        // SAFETY: `data` outlives this block, in which nothing else touches it.
        let buffer = unsafe { gyre::borrow_memory(data.as_mut_ptr().cast(), size_of_val(&data)) };
        let mut graph = Graph::new();
        let x = graph.input_in(TensorDesc::contiguous(DType::F32, &[3])?, cpu, &buffer, 0)?;
        graph.apply_over(Op::Map(Function::Add), &[x, x], x)?;
        let mut program = Program::compile(&graph, &devices)?;
        program.run()?;
        program.run()?;
    }
    assert_eq!(data, [4.0, 8.0, 12.0]);
    Ok(())
}

#[test]
fn asking_a_device() -> Outcome {
    use std::num::NonZeroUsize;

    use gyre::{Attention, DType, Graph, Op, Settings, TensorDesc};

    let mut graph = Graph::new();
    let queries = graph.input(TensorDesc::contiguous(DType::F32, &[64, 1, 8])?);
    let cache = graph.input(TensorDesc::contiguous(DType::F16, &[64, 256, 2])?);
    let pages = graph.input(TensorDesc::contiguous(DType::I32, &[4])?);
    let op =
        Op::Attention(Attention { causal: true, page_size: NonZeroUsize::new(16), ..Attention::new(0.125) });

    let mistake = graph.apply(op, &[queries, cache, cache]).unwrap_err();
    assert_eq!(mistake.to_string(), "the op takes 4 inputs, not 3");
    let y = graph.apply(op, &[queries, cache, cache, pages])?;
    assert_eq!(graph.desc(y)?.shape(), [64, 8, 1, 1]);

    for device in gyre::devices(&Settings::from_env()?) {
        match device.plan(&graph.nodes()[0].signature) {
            Ok(plan) => println!("{} runs it with {}", device.info().name, plan.route()),
            Err(why) => println!("{} does not: {why}", device.info().name),
        }
    }
    Ok(())
}

#[test]
fn causal_attention_over_pages() -> Outcome {
    use std::num::NonZeroUsize;

    use gyre::{Attention, DType, Graph, Op, Program, Settings, TensorDesc};

    let (mut graph, scale) = (Graph::new(), 0.125);
    let queries = graph.input(TensorDesc::contiguous(DType::F32, &[64])?);
    let [keys, values] = [TensorDesc::contiguous(DType::F32, &[64, 32])?; 2].map(|cache| graph.input(cache));
    let [page_table, key_counts] =
        [TensorDesc::contiguous(DType::I32, &[1])?; 2].map(|list| graph.input(list));

    // Causal attention over pages of 16 rows, with no mask.
    let op = Attention {
        causal: true,
        page_size: NonZeroUsize::new(16),
        key_counts: true,
        ..Attention::new(scale)
    };
    let y = graph.apply(Op::Attention(op), &[queries, keys, values, page_table, key_counts])?;

    graph.mark_output(y)?;
    let mut program = Program::compile(&graph, &gyre::devices(&Settings::default()))?;
    program.write(queries, &[0.0_f32; 64])?;
    program.write(keys, &[0.0_f32; 64 * 32])?;
    program.write(values, &(0..64 * 32).map(|index| (index / 64) as f32).collect::<Vec<_>>())?;
    program.write(page_table, &[1_i32])?;
    program.write(key_counts, &[2_i32])?;
    program.run()?;
    // Equal scores give the mean of rows 16 and 17, which begin page 1.
    assert_eq!(program.read::<f32>(y)?, [16.5; 64]);
    Ok(())
}

#[test]
fn updating_a_cache() -> Outcome {
    use gyre::{DType, Graph, Op, Program, Settings, TensorDesc};

    let mut graph = Graph::new();
    let keys = graph.input(TensorDesc::contiguous(DType::F32, &[1024, 1])?);
    let positions = graph.input(TensorDesc::contiguous(DType::I32, &[1])?);

    let cache = graph.input(TensorDesc::contiguous(DType::F16, &[1024, 4096])?);
    let updated = graph.apply(Op::SetRows, &[keys, positions, cache])?;

    graph.mark_output(updated)?;
    let mut program = Program::compile(&graph, &gyre::devices(&Settings::default()))?;
    program.write(cache, &vec![0_u16; 1024 * 4096])?;
    program.write(keys, &[1.0_f32; 1024])?;
    for position in [1_i32, 2] {
        program.write(positions, &[position])?;
        program.run()?;
    }
    // The bits of 0 and 1 in F16. The first run's row is still there.
    let expected = [0, 0x3c00, 0x3c00, 0].map(|bits| [bits; 1024]).concat();
    assert_eq!(program.read::<u16>(updated)?[..4 * 1024], expected);
    Ok(())
}

#[test]
fn importing_a_gptq_layer() -> Outcome {
    let qweight = &vec![0x99; 4096 * 14336 / 2];
    // Version 1 stores a zero point of 8 as 7.
    let qzeros = &vec![0x77; 32 * 14336 / 2];
    let scales = &[0x00, 0x3c].repeat(32 * 14336);
    let g_idx = &(0..4096_i32).flat_map(|input| (input / 128).to_le_bytes()).collect::<Vec<_>>();

    use gyre::DType;
    use gyre::w4a8::{Checkpoint, PackedTensors, Packing};

    let layer = Checkpoint {
        packing: Packing::GptqV1,
        inputs: 4096,
        outputs: 14336,
        group_size: 128,
        desc_act: false,
        scale_type: DType::F16,
    };
    let weights = layer.import(&[PackedTensors { qweight, qzeros, scales, g_idx: Some(g_idx) }])?;

    assert_eq!((weights.group, weights.codes.desc.shape()), (128, [2048, 14336, 1, 1]));
    assert!(weights.codes.bytes == *qweight && weights.scales.bytes == *scales);
    assert!(weights.zero_points.is_none());
    Ok(())
}
