//! Why a node cannot run.

use crate::formats::DType;

/// Why a shape rule or a device's planner rejects a node. `operand` names the tensor at fault by its role.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the message of each variant explains its fields")]
pub enum Refusal {
    #[error("the op {name} is not supported")]
    Op { name: String },
    #[error("the op takes {expected} inputs, not {found}")]
    InputCount { expected: &'static str, found: usize },
    #[error("{operand} cannot have the type {found}")]
    Type { operand: &'static str, found: DType },
    #[error("{operand} must have the shape {expected:?}, not {found:?}")]
    Shape { operand: &'static str, expected: [usize; 4], found: [usize; 4] },
    #[error("{operand} must be {required}")]
    Layout { operand: &'static str, required: &'static str },
    #[error("the width {width} is no multiple of the group size {group}")]
    Width { width: usize, group: usize },
    #[error("{name} must be {allowed}, not {found}")]
    Parameter { name: &'static str, allowed: &'static str, found: String },
    #[error("{what} is {found}, and the limit is {limit}")]
    TooLarge { what: &'static str, found: usize, limit: usize },
    #[error("the size of a tensor with the shape {shape:?} overflows")]
    Overflow { shape: [usize; 4] },
}

impl Refusal {
    /// Refuses the value `found` of a parameter.
    #[doc(hidden)]
    pub fn parameter(name: &'static str, allowed: &'static str, found: impl ToString) -> Self {
        Self::Parameter { name, allowed, found: found.to_string() }
    }

    /// Refuses the value `found` of a parameter, unless it `is_valid`.
    #[doc(hidden)]
    pub fn check_parameter(
        is_valid: bool,
        name: &'static str,
        allowed: &'static str,
        found: impl ToString,
    ) -> Result<(), Self> {
        if is_valid { Ok(()) } else { Err(Self::parameter(name, allowed, found)) }
    }

    /// Refuses `operand`, unless it `is_valid` and so is as `required`.
    #[doc(hidden)]
    pub fn check_layout(is_valid: bool, operand: &'static str, required: &'static str) -> Result<(), Self> {
        if is_valid { Ok(()) } else { Err(Self::Layout { operand, required }) }
    }

    /// Refuses a `width` that is no multiple of `group`.
    pub(crate) fn check_width(width: usize, group: usize) -> Result<(), Self> {
        if width.is_multiple_of(group) { Ok(()) } else { Err(Self::Width { width, group }) }
    }

    /// Refuses a count of `what` that exceeds its limit.
    #[doc(hidden)]
    pub fn check_limit(what: &'static str, found: usize, limit: usize) -> Result<(), Self> {
        if found <= limit { Ok(()) } else { Err(Self::TooLarge { what, found, limit }) }
    }
}
