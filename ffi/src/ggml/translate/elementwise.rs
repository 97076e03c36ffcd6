//! Elementwise ops and GLUs.

use super::*;

pub const OPS: Ops = &[
    ("ADD", map),
    ("ADD_ID", add_id),
    ("CLAMP", map),
    ("DIV", map),
    ("FILL", map),
    ("GLU", glu),
    ("LOG", map),
    ("MUL", map),
    ("SCALE", map),
    ("SQR", map),
    ("SQRT", map),
    ("SUB", map),
    ("UNARY", map),
];

fn map(node: &mut Node) -> Result<Op, Refusal> {
    let function = match node.result().op() {
        "ADD" => Function::Add,
        "CLAMP" => Function::Clamp { low: node.float(0), high: node.float(1) },
        "DIV" => Function::Div,
        "FILL" => Function::Fill(node.float(0)),
        "MUL" => Function::Mul,
        "SCALE" => Function::Scale { factor: node.float(0), offset: node.float(1) },
        "SUB" => Function::Sub,
        "UNARY" => Function::Unary(unary(node.variant())?),
        other => Function::Unary(unary(other)?),
    };
    for index in 0..function.arity() {
        node.input(index, "an input")?;
    }
    Ok(Op::Map(function))
}

fn unary(name: &str) -> Result<Unary, Refusal> {
    Ok(match name {
        "ABS" => Unary::Abs,
        "CEIL" => Unary::Ceil,
        "ELU" => Unary::Elu,
        "EXP" => Unary::Exp,
        "FLOOR" => Unary::Floor,
        "GELU" => Unary::Gelu,
        "GELU_ERF" => Unary::GeluErf,
        "GELU_QUICK" => Unary::GeluQuick,
        "HARDSIGMOID" => Unary::HardSigmoid,
        "HARDSWISH" => Unary::HardSwish,
        "LOG" => Unary::Log,
        "NEG" => Unary::Negate,
        "RELU" => Unary::Relu,
        "ROUND" => Unary::Round,
        "SGN" => Unary::Sign,
        "SIGMOID" => Unary::Sigmoid,
        "SILU" => Unary::Silu,
        "SOFTPLUS" => Unary::Softplus,
        "SQR" => Unary::Square,
        "SQRT" => Unary::Sqrt,
        "STEP" => Unary::Step,
        "TANH" => Unary::Tanh,
        "TRUNC" => Unary::Trunc,
        other => return Err(unsupported(other)),
    })
}

fn glu(node: &mut Node) -> Result<Op, Refusal> {
    let function = match node.variant() {
        "GEGLU" => Function::Gated(Unary::Gelu),
        "GEGLU_ERF" => Function::Gated(Unary::GeluErf),
        "GEGLU_QUICK" => Function::Gated(Unary::GeluQuick),
        "REGLU" => Function::Gated(Unary::Relu),
        // stable-diffusion.cpp's ggml fixes the caps. A fork that passes them as parameters is refused.
        "SITU" => Function::Situ { gate_cap: 4.0, cap: 25.0 },
        "SWIGLU" => Function::SWIGLU,
        "SWIGLU_CLAMP" => Function::ClampedSwiGlu { sharpness: 1.0, limit: node.float(3), offset: 0.0 },
        "SWIGLU_OAI" => {
            Function::ClampedSwiGlu { sharpness: node.float(2), limit: node.float(3), offset: 1.0 }
        }
        other => return Err(unsupported(other)),
    };
    node.input(0, "the gate")?;
    Ok(match node.optional_input(1) {
        Some(_) => Op::Map(function),
        None => Op::MapHalves { function, swapped: node.flag(1, "the order of the halves")? },
    })
}

fn add_id(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the input", "the table", "the row indices"])?;
    Ok(Op::AddRows)
}
