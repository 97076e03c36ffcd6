//! A plan bound to memory: the unit that a queue runs.

use std::ops::Range;
use std::sync::Arc;

use gyre_ops::TensorDesc;

use super::{Buffer, Plan};
use crate::Error;

/// Where a tensor's first byte is.
#[derive(Clone)]
pub struct Operand {
    /// The memory that holds it.
    pub buffer: Arc<dyn Buffer>,
    /// Bytes from the buffer's start.
    pub offset: usize,
}

impl Operand {
    /// The address in the device's address space.
    pub fn address(&self) -> usize {
        self.buffer.address().wrapping_add(self.offset)
    }

    fn checked_addresses(&self, desc: &TensorDesc) -> Result<Range<usize>, Error> {
        check_range(self.offset, desc.span(), self.buffer.size())?;
        if !desc.is_empty() && !self.address().is_multiple_of(desc.alignment()) {
            return Err(Error::Misuse(format!("{desc} is not aligned to {} bytes", desc.alignment())));
        }
        Ok(self.addresses(desc.span()))
    }

    pub(crate) fn addresses(&self, bytes: usize) -> Range<usize> {
        self.address()..self.address() + bytes
    }

    pub(crate) fn after(&self, bytes: usize) -> Self {
        Self { buffer: Arc::clone(&self.buffer), offset: self.offset + bytes }
    }
}

pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// Checks that `bytes` bytes from `offset` lie within `size`.
pub fn check_range(offset: usize, bytes: usize, size: usize) -> Result<(), Error> {
    match offset.checked_add(bytes) {
        Some(end) if end <= size => Ok(()),
        _ => Err(Error::OutOfBounds { offset, bytes, size }),
    }
}

/// A plan with its operands.
///
/// Kernels may rely on this: each operand's span lies within its buffer and is aligned as described, and the
/// output overlaps no input, unless the op may overwrite that input and the two have one address and
/// layout. An input that the op updates is always the output. A fused op's further results overlap nothing.
#[derive(Clone)]
pub struct Step {
    plan: Arc<dyn Plan>,
    inputs: Vec<Operand>,
    output: Operand,
}

impl Step {
    /// Checks the operands against the plan's signature.
    pub fn new(plan: Arc<dyn Plan>, inputs: Vec<Operand>, output: Operand) -> Result<Self, Error> {
        let signature = plan.signature();
        if inputs.len() != signature.inputs().len() {
            return Err(Error::Misuse(format!("{signature} was given {} inputs", inputs.len())));
        }
        let written = output.checked_addresses(signature.output())?;
        for (index, (input, desc)) in inputs.iter().zip(signature.inputs()).enumerate() {
            let read = input.checked_addresses(desc)?;
            let overlaps = overlap(&read, &written);
            let is_output = read == written && desc.has_layout_of(signature.output());
            if overlaps && !(is_output && signature.op().may_overwrite(index)) {
                return Err(Error::Misuse(format!("the result of {signature} overlaps an input")));
            }
            if !is_output && signature.op().updated_input() == Some(index) {
                return Err(Error::Misuse(format!("the result of {signature} must be its input {index}")));
            }
        }
        let ranges = inputs.iter().zip(signature.inputs()).map(|(at, desc)| at.addresses(desc.span()));
        for (index, result) in ranges.clone().enumerate().skip(inputs.len() - signature.extra_results()) {
            if ranges.clone().take(index).any(|other| overlap(&other, &result)) {
                return Err(Error::Misuse(format!("a further result of {signature} overlaps an input")));
            }
        }
        Ok(Self { plan, inputs, output })
    }

    pub(crate) fn shared_plan(&self) -> Arc<dyn Plan> {
        Arc::clone(&self.plan)
    }

    /// The addresses of all that it writes.
    #[doc(hidden)]
    pub fn written(&self) -> impl Iterator<Item = Range<usize>> {
        let signature = self.plan.signature();
        let further = &self.inputs[self.inputs.len() - signature.extra_results()..];
        let results = [&self.output].into_iter().chain(further).zip(signature.results());
        results.map(|(at, desc)| at.addresses(desc.span()))
    }

    /// How it runs.
    pub fn plan(&self) -> &dyn Plan {
        &*self.plan
    }

    /// What it reads, in the signature's order.
    pub fn inputs(&self) -> &[Operand] {
        &self.inputs
    }

    /// What it writes.
    pub fn output(&self) -> &Operand {
        &self.output
    }
}
