//! The INT8 and four-bit ops of stable-diffusion.cpp's operator extensions.
//!
//! The host has changed these under the same names, so all that a node states is checked: the size of its
//! attributes, each flag, its sources and its shape.

use super::matmul::group;
use super::*;
use crate::ggml::abi::extensions::FOUR_BIT_LINEAR;

/// The words of a linear's attributes: the result's three outer sizes in 64 bits each, the group and the flags.
const SHAPE: usize = HEADER_WORDS;
const GROUP: usize = SHAPE + 6;
const FLAGS: usize = GROUP + 1;
/// In the four-bit op.
const KIND: usize = SHAPE + 6;

const PACKED: i32 = 1;
const INPUT_SCALE: i32 = 2;
const WEIGHT_SCALE: i32 = 4;
const BIAS: i32 = 8;
const FOUR_BITS: i32 = 16;

const OPERANDS: [&str; 2] = ["the weights", "the activations"];
const WEIGHT_SCALES: &str = "the weight scales";
const CODEBOOK: &str = "the codebook";
const RELATIVE_SCALES: &str = "the relative scales";
const THE_BIAS: &str = "the bias";

/// The operation of a node of `op`.
pub fn translate(mut node: Node<'_>, op: ExtensionOp) -> Result<Operation<'_>, Refusal> {
    let unreadable =
        Refusal::Layout { operand: "the host's record of the op", required: "laid out as gyre knows it" };
    let (name, attribute_bytes) = op.definition().ok_or(unreadable)?;
    let (read, words): (fn(&mut Node) -> _, _) = match name {
        "sd.quantize_i8_convrot.v1" => (quantize, 1),
        "sd.linear_i8.v1" => (linear, FLAGS + 1 - HEADER_WORDS),
        FOUR_BIT_LINEAR => (four_bit_linear, KIND + 2 - HEADER_WORDS),
        _ => return Err(unsupported(name)),
    };
    if attribute_bytes != words * size_of::<i32>() {
        let found = format!("{attribute_bytes} bytes");
        return Err(Refusal::Parameter { name: "its attributes", allowed: "those that gyre knows", found });
    }
    (0..HEADER_WORDS).for_each(|index| _ = node.integer(index));
    let Reading { op: ours, sources, variant } = read(&mut node)?;
    sources.iter().try_for_each(|&(index, role)| node.input(index, role).map(drop))?;
    let operation = node.finish(ours)?;
    // The host allows that of a result which has memory before its graph is placed, as a segment's has.
    let overlaps = operation.inputs.iter().any(|input| input.overlaps(operation.output));
    Refusal::check_layout(!overlaps, "the result", "apart from the inputs")?;
    verify::check(&operation, &sources.iter().map(|source| source.0).collect::<Vec<_>>(), (op, variant))?;
    Ok(operation)
}

/// What a node's attributes say.
struct Reading {
    op: Op,
    /// The index among the node's sources of each of the op's inputs, and its role.
    sources: Vec<(usize, &'static str)>,
    /// What tells it from the extension's other variants.
    variant: [i32; 2],
}

fn quantize(node: &mut Node) -> Result<Reading, Refusal> {
    let size = node.integer(HEADER_WORDS);
    let op = Op::QuantizeConvRot { group: group(size)? };
    Ok(Reading { op, sources: vec![(0, "the activations")], variant: [size, 0] })
}

fn linear(node: &mut Node) -> Result<Reading, Refusal> {
    let (size, flags) = (node.integer(GROUP), node.integer(FLAGS));
    let has = |flag| flags & flag != 0;
    let is_quantized = has(PACKED) || has(INPUT_SCALE);
    // Packed activations state their group, and plain rows have none.
    let is_consistent = if size == 0 { !has(PACKED) } else { !has(INPUT_SCALE) };
    if has(!(PACKED | INPUT_SCALE | WEIGHT_SCALE | BIAS | FOUR_BITS)) || !is_consistent {
        let found = format!("{flags:#x} with the group {size}");
        return Err(Refusal::Parameter { name: "its flags", allowed: "those that gyre knows", found });
    }
    let rotation = (size != 0).then(|| group(size)).transpose()?;
    check_layer(node, is_quantized)?;

    let optional = [
        (INPUT_SCALE, "the row scales"),
        (WEIGHT_SCALE, WEIGHT_SCALES),
        (BIAS, THE_BIAS),
        (FOUR_BITS, CODEBOOK),
        (FOUR_BITS, RELATIVE_SCALES),
    ];
    let roles = optional.into_iter().filter_map(|(flag, role)| has(flag).then_some(role));
    let mut sources: Vec<_> = OPERANDS.into_iter().chain(roles).enumerate().collect();
    sources.sort_by_key(|&(_, role)| role == THE_BIAS);
    let format = if has(FOUR_BITS) { WeightFormat::Codebook } else { WeightFormat::Int8 };
    let scales = Scales { rows: has(INPUT_SCALE), weights: has(WEIGHT_SCALE), format };
    Ok(Reading { op: scales.op(rotation.filter(|_| !is_quantized)), sources, variant: [size, flags] })
}

/// The attributes of this op end in a kind and whether it has a bias. Later revisions have only the first kind, and end in
/// whether it has a bias and padding. The number of sources tells what the op is in both.
fn four_bit_linear(node: &mut Node) -> Result<Reading, Refusal> {
    let words = [node.integer(KIND), node.integer(KIND + 1)];
    let count = node.result().sources().count();
    let (format, roles): (_, &[_]) = match (count, words) {
        (3, [0, _] | [1, 0]) | (4, [1, _]) => (WeightFormat::Int4, &[WEIGHT_SCALES, THE_BIAS]),
        (5, [2, 0]) | (6, [2, 1]) => {
            (WeightFormat::Codebook, &[CODEBOOK, WEIGHT_SCALES, RELATIVE_SCALES, THE_BIAS])
        }
        _ => {
            let found = format!("{} with {count} sources", words[0]);
            return Err(Refusal::Parameter { name: "its kind", allowed: "one that gyre knows", found });
        }
    };
    check_layer(node, true)?;
    let mut sources: Vec<_> = OPERANDS.iter().chain(roles).copied().take(count).enumerate().collect();
    if format == WeightFormat::Codebook {
        sources.swap(2, 3);
    }
    Ok(Reading {
        op: Scales { format, ..Scales::USUAL }.op(None),
        sources,
        variant: [words[0], count as i32],
    })
}

/// Checks the shape that a layer states, and the type of its activations.
fn check_layer(node: &mut Node, is_quantized: bool) -> Result<(), Refusal> {
    let stated: [i32; 6] = std::array::from_fn(|word| node.integer(SHAPE + word));
    let [rows, planes, volumes] = bytemuck::cast::<_, [i64; 3]>(stated).map(|size| size as usize);
    let found = node.result().shape();
    let expected = [found[0], rows, planes, volumes];
    if found != expected {
        return Err(Refusal::Shape { operand: "the result", expected, found });
    }
    let expected = if is_quantized { DType::I8 } else { DType::F32 };
    match node.result().source(1).map(Tensor::dtype).transpose()? {
        Some(found) if found != expected => Err(Refusal::Type { operand: "the activations", found }),
        _ => Ok(()),
    }
}
