//! The INT8 ops of stable-diffusion.cpp's operator extensions.
//!
//! The host has changed these under the same names, so all that a node states is checked: the size of its
//! attributes, each flag, its sources and its shape.

use super::matmul::group;
use super::*;

/// The words of a linear's attributes: the result's three outer sizes in 64 bits each, the group and the flags.
const SHAPE: usize = HEADER_WORDS;
const GROUP: usize = SHAPE + 6;
const FLAGS: usize = GROUP + 1;

const PACKED: i32 = 1;
const INPUT_SCALE: i32 = 2;
const WEIGHT_SCALE: i32 = 4;
const BIAS: i32 = 8;

/// The operation of a node of `op`.
pub fn translate(mut node: Node<'_>, op: ExtensionOp) -> Result<Operation<'_>, Refusal> {
    let unreadable =
        Refusal::Layout { operand: "the host's record of the op", required: "laid out as gyre knows it" };
    let (name, attribute_bytes) = op.definition().ok_or(unreadable)?;
    let (read, words): (fn(&mut Node) -> _, _) = match name {
        "sd.quantize_i8_convrot.v1" => (quantize, 1),
        "sd.linear_i8.v1" => (linear, FLAGS + 1 - HEADER_WORDS),
        _ => return Err(unsupported(name)),
    };
    if attribute_bytes != words * size_of::<i32>() {
        let found = format!("{attribute_bytes} bytes");
        return Err(Refusal::Parameter { name: "its attributes", allowed: "those that gyre knows", found });
    }
    (0..HEADER_WORDS).for_each(|index| _ = node.integer(index));
    let (ours, variant) = read(&mut node)?;
    let operation = node.finish(ours)?;
    // The host allows that of a result which has memory before its graph is placed, as a segment's has.
    let overlaps = operation.inputs.iter().any(|input| input.overlaps(operation.output));
    Refusal::check_layout(!overlaps, "the result", "apart from the inputs")?;
    verify::check(&operation, (op, variant))?;
    Ok(operation)
}

/// Gives the op, and its group and flags.
fn quantize(node: &mut Node) -> Result<(Op, [i32; 2]), Refusal> {
    node.input(0, "the activations")?;
    let size = node.integer(HEADER_WORDS);
    Ok((Op::QuantizeConvRot { group: group(size)? }, [size, 0]))
}

fn linear(node: &mut Node) -> Result<(Op, [i32; 2]), Refusal> {
    let (size, flags) = (node.integer(GROUP), node.integer(FLAGS));
    let has = |flag| flags & flag != 0;
    let is_quantized = has(PACKED) || has(INPUT_SCALE);
    // Packed activations state their group, and plain rows have none.
    let is_consistent = if size == 0 { !has(PACKED) } else { !has(INPUT_SCALE) };
    if has(!(PACKED | INPUT_SCALE | WEIGHT_SCALE | BIAS)) || !is_consistent {
        let found = format!("{flags:#x} with the group {size}");
        return Err(Refusal::Parameter { name: "its flags", allowed: "those of an eight-bit layer", found });
    }
    let rotation = (size != 0).then(|| group(size)).transpose()?;

    let stated: [i32; 6] = std::array::from_fn(|word| node.integer(SHAPE + word));
    let [rows, planes, volumes] = bytemuck::cast::<_, [i64; 3]>(stated).map(|size| size as usize);
    let found = node.result().shape();
    let expected = [found[0], rows, planes, volumes];
    if found != expected {
        return Err(Refusal::Shape { operand: "the result", expected, found });
    }

    node.input(0, "the weights")?;
    let found = node.input(1, "the activations")?.dtype()?;
    if found != if is_quantized { DType::I8 } else { DType::F32 } {
        return Err(Refusal::Type { operand: "the activations", found });
    }
    let vectors = [(INPUT_SCALE, "the row scales"), (WEIGHT_SCALE, "the weight scales"), (BIAS, "the bias")];
    for (index, (_, role)) in (2..).zip(vectors.into_iter().filter(|&(flag, _)| has(flag))) {
        node.input(index, role)?;
    }

    let scales = Scales { rows: has(INPUT_SCALE), weights: has(WEIGHT_SCALE) };
    Ok((scales.op(rotation.filter(|_| !is_quantized)), [size, flags]))
}
