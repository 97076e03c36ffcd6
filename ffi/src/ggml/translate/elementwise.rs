//! Elementwise ops and GLUs.

use super::*;

pub const OPS: Ops = &[
    ("ADD", map),
    ("ADD_ID", add_id),
    ("ARANGE", map),
    ("CLAMP", map),
    ("COS", map),
    ("DIAG", map),
    ("DIV", map),
    ("FILL", map),
    ("GLU", glu),
    ("LEAKY_RELU", map),
    ("LOG", map),
    ("MUL", map),
    ("SCALE", map),
    ("SIN", map),
    ("SQR", map),
    ("SQRT", map),
    ("SUB", map),
    ("TRI", map),
    ("UNARY", map),
];

fn map(node: &mut Node) -> Result<Op, Refusal> {
    let function = match node.result().op() {
        "ADD" => Function::Add,
        "ARANGE" => {
            // The end of the range has already given the result its size.
            let [start, _, step] = [0, 1, 2].map(|index| node.float(index));
            Function::Arange { start, step, count: node.result().desc()?.width() }
        }
        "CLAMP" => Function::Clamp { low: node.float(0), high: node.float(1) },
        "DIAG" => Function::Diagonal,
        "DIV" => Function::Div,
        "FILL" => Function::Fill(node.float(0)),
        "LEAKY_RELU" => Function::LeakyRelu { slope: node.float(0) },
        "MUL" => Function::Mul,
        "SCALE" => Function::Scale { factor: node.float(0), offset: node.float(1) },
        "SUB" => Function::Sub,
        "TRI" => {
            // `ggml_tri_type` lists the upper triangle with and without its diagonal, and then the lower one.
            node.allow(0, "the triangle", &[1, 2, 3])?;
            Function::Triangle { upper: node.integer(0) < 2, diagonal: node.integer(0) % 2 == 0 }
        }
        "UNARY" if node.variant() == "XIELU" => {
            let [alpha_n, alpha_p, beta, epsilon] = [1, 2, 3, 4].map(|index| node.float(index));
            Function::Xielu { alpha_n, alpha_p, beta, epsilon }
        }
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
        "COS" => Unary::Cos,
        "ELU" => Unary::Elu,
        "EXP" => Unary::Exp,
        "EXPM1" => Unary::Expm1,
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
        "SIN" => Unary::Sin,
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
