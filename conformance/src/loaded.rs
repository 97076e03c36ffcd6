//! A problem in a device's memory.

use std::ops::Range;

use gyre_graph::{Device, Error, Operand, Step};
use gyre_ops::{Signature, TensorDesc};

use crate::problem::data::POISON;
use crate::problem::{Problem, View};

/// Poisoned bytes on each side of an output.
const GUARD_BYTES: usize = 256;

/// A problem that is ready to run.
///
/// Each input ends where its buffer does, so that a memory checker sees a read past it. Each operand is aligned
/// as described and no better.
pub struct Loaded {
    /// Computes the problem.
    pub step: Step,
}

fn place(device: &dyn Device, desc: &TensorDesc, guard: usize) -> Result<Operand, Error> {
    let offset = guard + desc.alignment() % TensorDesc::FULL_ALIGNMENT;
    Ok(Operand { buffer: device.allocate(offset + desc.span() + guard)?, offset })
}

impl Loaded {
    /// Plans it, uploads the inputs and poisons the outputs. An input that the op updates lies in its output.
    pub fn new(device: &dyn Device, problem: &Problem) -> Result<Self, Error> {
        let (signature, plan) = (&problem.signature, device.plan(&problem.signature)?);
        let allocate = |descs: &[TensorDesc], guard| {
            descs.iter().map(|desc| place(device, desc, guard)).collect::<Result<Vec<_>, _>>()
        };
        let (mut inputs, outputs) =
            (allocate(signature.inputs(), 0)?, allocate(signature.outputs(), GUARD_BYTES)?);
        if let Some(View { input, of, offset }) = problem.view {
            inputs[input] = Operand { offset: inputs[of].offset + offset, ..inputs[of].clone() };
        }
        for (number, output) in outputs.iter().enumerate() {
            output.buffer.fill(0, output.buffer.size(), POISON)?;
            if let Some(updated) = signature.updated_input(number) {
                inputs[updated] = output.clone();
            }
        }
        inputs.iter().zip(&problem.inputs).try_for_each(|(at, bytes)| at.buffer.write(at.offset, bytes))?;
        Ok(Self { step: Step::with_outputs(plan, inputs, outputs)? })
    }

    /// Forgets the results, except for the state that the op carries from run to run.
    pub fn poison(&self) -> Result<(), Error> {
        let is_fresh = |(number, _): &(usize, _)| self.signature().updated_input(*number).is_none();
        let mut outputs = self.step.outputs().iter().enumerate().filter(is_fresh);
        outputs.try_for_each(|(_, output)| output.buffer.fill(0, output.buffer.size(), POISON))
    }

    /// Runs once, on a queue of its own.
    pub fn run(&self, device: &dyn Device) -> Result<(), Error> {
        let mut queue = device.open_queue()?;
        queue.run(std::slice::from_ref(&self.step))?;
        queue.synchronize()
    }

    fn signature(&self) -> &Signature {
        self.step.plan().signature()
    }

    pub(crate) fn read(&self, output: usize, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let (at, mut bytes) = (&self.step.outputs()[output], vec![0; range.len()]);
        at.buffer.read(at.offset + range.start, &mut bytes).map(|()| bytes)
    }

    /// The whole span of an output.
    pub fn output(&self, output: usize) -> Result<Vec<u8>, Error> {
        self.read(output, 0..self.signature().outputs()[output].span())
    }

    /// The whole span of the first output.
    pub fn result(&self) -> Result<Vec<u8>, Error> {
        self.output(0)
    }

    /// One row of the first output, which is F32.
    pub fn row(&self, row: usize) -> Result<Vec<f32>, Error> {
        let desc = self.signature().output();
        Ok(bytemuck::pod_collect_to_vec(
            &self.read(0, desc.row_offset(row)..desc.row_offset(row) + desc.row_bytes())?,
        ))
    }

    pub(crate) fn guards_are_intact(&self, output: usize) -> Result<bool, Error> {
        let (at, mut guards) = (&self.step.outputs()[output], [[0; GUARD_BYTES]; 2]);
        at.buffer.read(at.offset - GUARD_BYTES, &mut guards[0])?;
        at.buffer.read(at.offset + self.signature().outputs()[output].span(), &mut guards[1])?;
        Ok(guards == [[POISON; GUARD_BYTES]; 2])
    }
}
