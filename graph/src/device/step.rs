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

    /// The place `bytes` further on. An overflow gives an offset that every transfer and step rejects.
    pub fn after(&self, bytes: usize) -> Self {
        Self { buffer: Arc::clone(&self.buffer), offset: self.offset.saturating_add(bytes) }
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
/// Kernels may rely on this: each operand's span lies within its buffer and is aligned as described, and an output
/// overlaps no other operand, except an input that it may alias and that has the same address and layout. An input
/// that the op updates is always the output that updates it.
#[derive(Clone)]
pub struct Step {
    plan: Arc<dyn Plan>,
    inputs: Vec<Operand>,
    outputs: Vec<Operand>,
}

impl Step {
    /// [`Self::with_outputs`] for an op with one output.
    pub fn new(plan: Arc<dyn Plan>, inputs: Vec<Operand>, output: Operand) -> Result<Self, Error> {
        Self::with_outputs(plan, inputs, vec![output])
    }

    /// Checks the operands against the plan's signature.
    pub fn with_outputs(
        plan: Arc<dyn Plan>,
        inputs: Vec<Operand>,
        outputs: Vec<Operand>,
    ) -> Result<Self, Error> {
        let (signature, misuse) = (plan.signature(), |message| Err(Error::Misuse(message)));
        if inputs.len() != signature.inputs().len() {
            return misuse(format!("{signature} was given {} inputs", inputs.len()));
        }
        if outputs.len() != signature.outputs().len() {
            return misuse(format!("{signature} was given {} outputs", outputs.len()));
        }
        for (number, (output, result)) in outputs.iter().zip(signature.outputs()).enumerate() {
            let (written, updated) = (output.checked_addresses(result)?, signature.updated_input(number));
            for (index, (input, desc)) in inputs.iter().zip(signature.inputs()).enumerate() {
                let read = input.checked_addresses(desc)?;
                let is_output = read == written && desc.has_layout_of(result);
                if overlap(&read, &written) && !(is_output && signature.op().may_alias(index, number)) {
                    return misuse(format!("the result of {signature} overlaps an input"));
                }
                if !is_output && updated == Some(index) {
                    return misuse(format!("the result of {signature} must be its input {index}"));
                }
            }
            let mut earlier = outputs[..number].iter().zip(signature.outputs());
            if earlier.any(|(other, desc)| overlap(&other.addresses(desc.span()), &written)) {
                return misuse(format!("two results of {signature} overlap"));
            }
        }
        Ok(Self { plan, inputs, outputs })
    }

    pub(crate) fn shared_plan(&self) -> Arc<dyn Plan> {
        Arc::clone(&self.plan)
    }

    /// The addresses of each output.
    #[doc(hidden)]
    pub fn written(&self) -> impl Iterator<Item = Range<usize>> {
        self.outputs.iter().zip(self.plan.signature().outputs()).map(|(at, desc)| at.addresses(desc.span()))
    }

    /// How it runs.
    pub fn plan(&self) -> &dyn Plan {
        &*self.plan
    }

    /// What it reads, in the signature's order.
    pub fn inputs(&self) -> &[Operand] {
        &self.inputs
    }

    /// The first output, which for most ops is the only one.
    pub fn output(&self) -> &Operand {
        &self.outputs[0]
    }

    /// What it writes, in the signature's order.
    pub fn outputs(&self) -> &[Operand] {
        &self.outputs
    }
}
