//! Ops that work value by value: their functions and shape rules.

use crate::{DType, Refusal, TensorDesc};

/// Declares [`Unary`] and its list from one table.
macro_rules! unary_functions {
    ($(#[$doc:meta] $name:ident,)*) => {
        /// A function of one value that has no parameters.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum Unary {
            $(#[$doc] $name,)*
        }

        impl Unary {
            /// Every function, in the order of its number.
            pub const ALL: [Self; [$(Unary::$name,)*].len()] = [$(Self::$name,)*];
        }
    };
}

// GPU kernels know a function by its place here.
unary_functions! {
    /// `x`, bit for bit.
    Identity,
    /// `|x|`.
    Abs,
    /// -1, 0 or 1.
    Sign,
    /// `-x`.
    Negate,
    /// 1 above zero, else 0.
    Step,
    /// `x` above zero, else 0.
    Relu,
    /// `x` above zero, else `e^x - 1`.
    Elu,
    /// The hyperbolic tangent.
    Tanh,
    /// `1 / (1 + e^-x)`.
    Sigmoid,
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU in its tanh form.
    Gelu,
    /// `x * sigmoid(1.702 x)`.
    GeluQuick,
    /// GELU in its exact form.
    GeluErf,
    /// `(x + 3) / 6`, held between 0 and 1.
    HardSigmoid,
    /// `x` times its hard sigmoid.
    HardSwish,
    /// `e^x`.
    Exp,
    /// `ln(1 + e^x)`.
    Softplus,
    /// The natural logarithm.
    Log,
    /// `x * x`.
    Square,
    /// The square root.
    Sqrt,
    /// Rounds down.
    Floor,
    /// Rounds up.
    Ceil,
    /// Rounds to the nearest integer, and ties away from zero.
    Round,
    /// Rounds toward zero.
    Trunc,
}

/// A function of one value `x`, or of two values `x` and `y`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Function {
    /// `f(x)`.
    Unary(Unary),
    /// `x * factor + offset`, rounded twice.
    Scale {
        /// Multiplies each value.
        factor: f32,
        /// Is added to each product.
        offset: f32,
    },
    /// `max(min(x, high), low)`.
    Clamp {
        /// The least result.
        low: f32,
        /// The greatest result.
        high: f32,
    },
    /// This value, whatever `x` is.
    Fill(f32),
    /// `x + y`.
    Add,
    /// `x - y`.
    Sub,
    /// `x * y`.
    Mul,
    /// `x / y`.
    Div,
    /// `f(x) * y`: SwiGLU, GEGLU, ReGLU and their kin.
    Gated(Unary),
    /// `g * sigmoid(sharpness * g) * (u + offset)`, where `g` is `x` held below `limit`, and `u` is `y` held
    /// within it on both sides. gpt-oss gates its experts so.
    ClampedSwiGlu {
        /// Scales the sigmoid's argument.
        sharpness: f32,
        /// Bounds both inputs.
        limit: f32,
        /// Is added to the gated input.
        offset: f32,
    },
    /// SiTU: `softcap(x, gate_cap) * sigmoid(x) * softcap(y, cap)`, where `softcap(v, c)` is `c * tanh(v / c)`.
    Situ {
        /// Bounds the gate.
        gate_cap: f32,
        /// Bounds the gated input.
        cap: f32,
    },
}

impl Function {
    /// `silu(x) * y`.
    pub const SWIGLU: Self = Self::Gated(Unary::Silu);
    /// `x`.
    pub const IDENTITY: Self = Self::Unary(Unary::Identity);

    /// How many values it takes.
    pub fn arity(self) -> usize {
        match self {
            Self::Unary(_) | Self::Scale { .. } | Self::Clamp { .. } | Self::Fill(_) => 1,
            _ => 2,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Unary(_) => "unary",
            Self::Scale { .. } => "scale",
            Self::Clamp { .. } => "clamp",
            Self::Fill(_) => "fill",
            Self::Add => "add",
            Self::Sub => "sub",
            Self::Mul => "mul",
            Self::Div => "div",
            Self::SWIGLU => "swiglu",
            Self::Gated(_) => "glu",
            Self::ClampedSwiGlu { .. } => "clamped_swiglu",
            Self::Situ { .. } => "situ",
        }
    }
}

pub(crate) fn output(function: Function, inputs: &[TensorDesc]) -> Result<TensorDesc, Refusal> {
    if inputs.len() != function.arity() {
        return Err(Refusal::InputCount { expected: ["1", "2"][function.arity() - 1], found: inputs.len() });
    }
    for input in inputs {
        input.operand("an input").typed(DType::FLOATS)?.tiling(inputs[0].shape())?;
    }
    inputs[0].compacted()
}

pub(crate) fn halves_output(function: Function, [x]: &[TensorDesc; 1]) -> Result<TensorDesc, Refusal> {
    if function.arity() != 2 {
        let found = function.name().into();
        return Err(Refusal::Parameter { name: "the function", allowed: "one of two values", found });
    }
    x.operand("the input").typed(DType::FLOATS)?;
    let [width, rows, planes, volumes] = x.shape();
    TensorDesc::contiguous(x.dtype(), &[width / 2, rows, planes, volumes])
}

pub(crate) fn add_rows_output([x, table, ids]: &[TensorDesc; 3]) -> Result<TensorDesc, Refusal> {
    let [width, rows, planes, _] = x.shape();
    x.operand("the input").typed(DType::FLOATS)?;
    table.operand("the table").typed(DType::FLOATS)?.shaped([width, table.shape()[1], 1, 1])?;
    ids.operand("the row numbers").typed(&[DType::I32])?.shaped([rows, planes, 1, 1])?;
    x.compacted()
}
