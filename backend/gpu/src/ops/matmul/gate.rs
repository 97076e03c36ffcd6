//! The gate functions of `tile/glu.cuh`.

use bytemuck::{Pod, Zeroable};
use gyre_ops::Unary;
use gyre_ops::linear::Epilogue;

/// The function `x * sigmoid(x * (linear + cubic * x * x))`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Glu {
    linear: f32,
    cubic: f32,
}

impl Glu {
    /// None if the epilogue has a gate of another form.
    pub fn of(epilogue: Epilogue) -> Option<Self> {
        /// `2 sqrt(2 / pi)`, since `(1 + tanh(z)) / 2` is `sigmoid(2 z)`.
        const GELU_SLOPE: f32 = 1.595_769_2;
        let Epilogue::Gated(function) = epilogue else { return Some(Self::zeroed()) };
        let (linear, cubic) = match function {
            Unary::Silu => (1.0, 0.0),
            Unary::Gelu => (GELU_SLOPE, GELU_SLOPE * 0.044715),
            Unary::GeluQuick => (1.702, 0.0),
            _ => return None,
        };
        Some(Self { linear, cubic })
    }
}
