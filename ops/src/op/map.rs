//! Elementwise functions of one or two values, and the ops that apply them.

mod positional;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::*;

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

// GPU kernels know a function by its position here.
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
    /// `(x + 3) / 6`, clamped between 0 and 1.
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
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// `e^x - 1`.
    Expm1,
}

/// A function of one value `x`, or of two values `x` and `y`. Those from [`Self::Arange`] on also depend on a value's
/// position, and have contiguous results.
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
    /// `f(x) * y`: SwiGLU, GEGLU, ReGLU and similar.
    Gated(Unary),
    /// `g * sigmoid(sharpness * g) * (u + offset)`, where `g` is `min(x, limit)` and `u` is `y` clamped to
    /// `-limit..=limit`. The experts of gpt-oss use it.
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
    /// `x` above zero, else `slope * x`.
    LeakyRelu {
        /// Multiplies negative values.
        slope: f32,
    },
    /// xIELU: `beta * x`, plus `alpha_p * x^2` above zero and else `alpha_n * (e^min(x, epsilon) - 1 - x)`.
    Xielu {
        /// Scales the negative side.
        alpha_n: f32,
        /// Scales the positive side.
        alpha_p: f32,
        /// The slope of the linear part.
        beta: f32,
        /// Bounds the exponent.
        epsilon: f32,
    },
    /// The F32 row of `index * step + start`, rounded twice. It takes no input.
    Arange {
        /// The first value.
        start: f32,
        /// The difference between neighbours.
        step: f32,
        /// How many values there are.
        count: usize,
    },
    /// One triangle of each square matrix in `x`, and zeros elsewhere.
    Triangle {
        /// Whether it is the one whose columns lie beyond their rows.
        upper: bool,
        /// Whether it includes the diagonal.
        diagonal: bool,
    },
    /// The matrices `[N, N, a, b]` whose diagonals are `x`, which is `[N, 1, a, b]`.
    Diagonal,
    /// A contiguous `x` with `y` in place of a view that has `y`'s shape. Both have one type, which may be I32.
    Set {
        /// Bytes from the start of `x` to the view.
        offset: usize,
        /// Bytes between the view's rows, planes and volumes.
        strides: [usize; 3],
    },
    /// [`Self::Set`] for floats, but `y` is added to the view.
    Acc {
        /// Bytes from the start of `x` to the view.
        offset: usize,
        /// Bytes between the view's rows, planes and volumes.
        strides: [usize; 3],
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
            Self::Arange { .. } => 0,
            Self::Unary(_) | Self::Scale { .. } | Self::Clamp { .. } | Self::Fill(_) => 1,
            Self::LeakyRelu { .. } | Self::Xielu { .. } | Self::Triangle { .. } | Self::Diagonal => 1,
            _ => 2,
        }
    }

    /// The reference of a pointwise function. What is not exact in F32 is computed in F64.
    pub(super) fn apply(self, x: f32, y: f32) -> f32 {
        match self {
            Self::Unary(function) => unary(function, x.into()) as f32,
            Self::Scale { factor, offset } => x * factor + offset,
            Self::Clamp { low, high } => x.min(high).max(low),
            Self::Fill(value) => value,
            Self::Add => x + y,
            Self::Sub => x - y,
            Self::Mul => x * y,
            Self::Div => x / y,
            Self::Gated(function) => (unary(function, x.into()) * f64::from(y)) as f32,
            Self::ClampedSwiGlu { sharpness, limit, offset } => {
                let (gate, up) = (f64::from(x.min(limit)), f64::from(y.min(limit).max(-limit)));
                (gate * sigmoid(f64::from(sharpness) * gate) * (up + f64::from(offset))) as f32
            }
            Self::Situ { gate_cap, cap } => {
                let softcap =
                    |value: f32, cap: f32| f64::from(cap) * (f64::from(value) / f64::from(cap)).tanh();
                (softcap(x, gate_cap) * sigmoid(x.into()) * softcap(y, cap)) as f32
            }
            Self::LeakyRelu { slope } => x * if x > 0.0 { 1.0 } else { slope },
            Self::Xielu { alpha_n, alpha_p, beta, epsilon } => {
                let [x, alpha_n, alpha_p, beta, epsilon] =
                    [x, alpha_n, alpha_p, beta, epsilon].map(f64::from);
                (beta * x + if x > 0.0 { alpha_p * x * x } else { alpha_n * (x.min(epsilon).exp_m1() - x) })
                    as f32
            }
            _ => unreachable!("{} is not pointwise", self.name()),
        }
    }

    /// Applies it along a row, over which `y` is broadcast.
    pub(super) fn apply_to_rows(self, x: &[f32], y: &[f32]) -> Vec<f32> {
        x.iter().zip(y.iter().cycle()).map(|(&x, &y)| self.apply(x, y)).collect()
    }

    pub(super) fn tolerance(self) -> Option<f32> {
        self.is_activation().then_some(FEW_ROUNDINGS)
    }

    /// Whether it may take more than plain arithmetic, so that devices differ in its last bits.
    #[doc(hidden)]
    pub fn is_activation(self) -> bool {
        use Function::{ClampedSwiGlu, Gated, Situ, Unary, Xielu};
        matches!(self, Unary(_) | Gated(_) | ClampedSwiGlu { .. } | Situ { .. } | Xielu { .. })
    }

    fn name(self) -> &'static str {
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
            Self::LeakyRelu { .. } => "leaky_relu",
            Self::Xielu { .. } => "xielu",
            Self::Arange { .. } => "arange",
            Self::Triangle { .. } => "tri",
            Self::Diagonal => "diag",
            Self::Set { .. } => "set",
            Self::Acc { .. } => "acc",
        }
    }
}

pub(super) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// By the series whose terms all have one sign. Past 6 the function is 1 in F64.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-6.0, 6.0);
    let terms = (1..150).scan(x, |term, n| {
        *term *= 2.0 * x * x / f64::from(2 * n + 1);
        Some(*term)
    });
    FRAC_2_SQRT_PI * (-x * x).exp() * (x + terms.sum::<f64>())
}

fn unary(function: Unary, x: f64) -> f64 {
    let above_zero_or = |above, otherwise| if x > 0.0 { above } else { otherwise };
    match function {
        Unary::Identity => x,
        Unary::Abs => x.abs(),
        Unary::Sign => above_zero_or(1.0, if x < 0.0 { -1.0 } else { 0.0 }),
        Unary::Negate => -x,
        Unary::Step => above_zero_or(1.0, 0.0),
        Unary::Relu => above_zero_or(x, 0.0),
        Unary::Elu => above_zero_or(x, x.exp_m1()),
        Unary::Tanh => x.tanh(),
        Unary::Sigmoid => sigmoid(x),
        Unary::Silu => x * sigmoid(x),
        Unary::Gelu => 0.5 * x * (1.0 + (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x)).tanh()),
        Unary::GeluQuick => x * sigmoid(1.702 * x),
        Unary::GeluErf => 0.5 * x * (1.0 + erf(x * FRAC_1_SQRT_2)),
        Unary::HardSigmoid => ((x + 3.0) / 6.0).clamp(0.0, 1.0),
        Unary::HardSwish => x * unary(Unary::HardSigmoid, x),
        Unary::Exp => x.exp(),
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Log => x.ln(),
        Unary::Square => x * x,
        Unary::Sqrt => x.sqrt(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round(),
        Unary::Trunc => x.trunc(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Expm1 => x.exp_m1(),
    }
}

/// The functions of [`Op::Map`], except the [`Unary`] ones.
const FUNCTIONS: &[Constructor<Function>] = &[
    ("scale", |p| Ok(Function::Scale { factor: p.required("factor")?, offset: p.or("offset", 0.0)? })),
    ("clamp", |p| Ok(Function::Clamp { low: p.required("low")?, high: p.required("high")? })),
    ("fill", |p| Ok(Function::Fill(p.required("value")?))),
    ("add", |_| Ok(Function::Add)),
    ("sub", |_| Ok(Function::Sub)),
    ("mul", |_| Ok(Function::Mul)),
    ("div", |_| Ok(Function::Div)),
    ("clamped_swiglu", |p| {
        let (sharpness, limit) = (p.required("sharpness")?, p.required("limit")?);
        Ok(Function::ClampedSwiGlu { sharpness, limit, offset: p.or("offset", 0.0)? })
    }),
    ("situ", |p| Ok(Function::Situ { gate_cap: p.required("gate_cap")?, cap: p.required("cap")? })),
    ("leaky_relu", |p| Ok(Function::LeakyRelu { slope: p.required("slope")? })),
    ("xielu", |p| {
        let (alpha_n, alpha_p) = (p.required("alpha_n")?, p.required("alpha_p")?);
        Ok(Function::Xielu { alpha_n, alpha_p, beta: p.required("beta")?, epsilon: p.required("epsilon")? })
    }),
    ("arange", |p| {
        Ok(Function::Arange {
            start: p.or("start", 0.0)?,
            step: p.or("step", 1.0)?,
            count: p.required("count")?,
        })
    }),
    ("tri", |p| Ok(Function::Triangle { upper: p.flag("upper")?, diagonal: p.flag("diagonal")? })),
    ("diag", |_| Ok(Function::Diagonal)),
    ("set", |p| Ok(Function::Set { offset: p.or("offset", 0)?, strides: p.list("strides", 0)? })),
    ("acc", |p| Ok(Function::Acc { offset: p.or("offset", 0)?, strides: p.list("strides", 0)? })),
];

/// `gelu_quick` for [`Unary::GeluQuick`].
fn unary_name(function: Unary) -> String {
    let marked = |letter: char| letter.is_uppercase().then_some('_').into_iter().chain(letter.to_lowercase());
    format!("{function:?}").chars().flat_map(marked).skip(1).collect()
}

pub(super) fn names() -> impl Iterator<Item = String> {
    FUNCTIONS.iter().map(|&(name, _)| name.into()).chain(Unary::ALL.map(unary_name))
}

// | `scale` | x | **`factor`**, `offset` |
// | `clamp` | x | **`low`**, **`high`** |
// | `fill` | x | **`value`** |
// | `identity`, `abs`, `sign`, `negate`, `step`, `relu`, `elu`, `tanh`, `sigmoid`, `silu`, `gelu`, `gelu_quick`, `gelu_erf`, `hard_sigmoid`, `hard_swish`, `exp`, `softplus`, `log`, `square`, `sqrt`, `floor`, `ceil`, `round`, `trunc`, `sin`, `cos`, `expm1` | x | |
// | `gated_` and one of those, such as `gated_silu`: `f(x) * y` | x, y | `halves` takes x and y from the two halves of each row of one input, and `swapped` exchanges them |
// | `add`, `sub`, `mul`, `div` | x, y | `halves`, `swapped` |
// | `clamped_swiglu` | x, y | `halves`, `swapped`, **`sharpness`**, **`limit`**, `offset` |
// | `situ`: `cap(x) * sigmoid(x) * cap(y)`, where a cap of `c` is `c * tanh(x / c)` | x, y | `halves`, `swapped`, **`gate_cap`** for x, **`cap`** for y |
// | `leaky_relu` | x | **`slope`** |
// | `xielu` | x | **`alpha_n`**, **`alpha_p`**, **`beta`**, **`epsilon`** |
// | `arange` | | **`count`**, `start`, `step` = 1 |
// | `tri` | x | `upper`, and `diagonal` to keep that too |
// | `diag` | x | |
// | `set`, `acc`: x with y written or added to a view of it | x, y | The view's `offset` and the list `strides` of its three outer axes, in bytes |
/// The op that applies the function of this name, if there is such a function.
pub(super) fn named(name: &str, params: &mut Params) -> Parsed<Option<Op>> {
    let unary = |name| Unary::ALL.into_iter().find(|&function| unary_name(function) == name);
    let function = match (FUNCTIONS.iter().find(|(known, _)| *known == name), name.strip_prefix("gated_")) {
        (Some((_, read)), _) => Some(read(params)?),
        (None, Some(gate)) => unary(gate).map(Function::Gated),
        (None, None) => unary(name).map(Function::Unary),
    };
    Ok(match function {
        Some(function) if function.arity() == 2 && function.is_pointwise() && params.flag("halves")? => {
            Some(Op::MapHalves { function, swapped: params.flag("swapped")? })
        }
        _ => function.map(Op::Map),
    })
}

pub(super) struct Map(pub Function);

impl Definition for Map {
    fn properties(&self) -> Properties {
        if !self.0.is_pointwise() {
            return positional::properties(self.0);
        }
        Properties::new(self.0.name()).layout(Layout::Strided).in_place(0..2).tolerance(self.0.tolerance())
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        if !self.0.is_pointwise() {
            return positional::output(self.0, inputs);
        }
        let ([x], [_]) = with_optional(inputs, [self.0.arity() == 2])?;
        for input in inputs {
            input.operand("an input").typed(DType::FLOATS)?.tiling(x.shape())?;
        }
        x.compacted()
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        if !self.0.is_pointwise() {
            return positional::reference(self.0, inputs, output);
        }
        let (x, y) = (inputs[0], inputs[inputs.len() - 1]);
        Reference::rows(output, Reference::MEMORY_BOUND, move |row| {
            self.0.apply_to_rows(&x.row(row), &y.row(y.desc.broadcast_row(output.coordinates(row))))
        })
    }
}

pub(super) struct MapHalves {
    pub function: Function,
    pub swapped: bool,
}

impl Definition for MapHalves {
    fn properties(&self) -> Properties {
        Properties::new(self.function.name()).layout(Layout::Strided).tolerance(FEW_ROUNDINGS)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [x] = exactly(inputs)?;
        Refusal::check_parameter(
            self.function.arity() == 2 && self.function.is_pointwise(),
            "the function",
            "one of two values",
            self.function.name(),
        )?;
        x.operand("the input").typed(DType::FLOATS)?;
        let [width, rows, planes, volumes] = x.shape();
        TensorDesc::contiguous(x.dtype(), &[width / 2, rows, planes, volumes])
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        Reference::rows(output, Reference::MEMORY_BOUND, move |row| {
            let x = inputs[0].row(row);
            let (first, second) = x[..2 * output.width()].split_at(output.width());
            let (x, y) = if self.swapped { (second, first) } else { (first, second) };
            self.function.apply_to_rows(x, y)
        })
    }
}
