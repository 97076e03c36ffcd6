//! A problem in a device's memory.

use std::ops::Range;
use std::sync::Arc;

use gyre_graph::{Device, Error, Operand, Step};
use gyre_ops::TensorDesc;

use crate::problem::Problem;
use crate::problem::data::POISON;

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
    /// Plans it, uploads the inputs and poisons the output, even where that is a table to update.
    pub fn new(device: &dyn Device, problem: &Problem) -> Result<Self, Error> {
        let plan = device.plan(&problem.signature)?;
        let mut inputs = Vec::new();
        for (desc, bytes) in problem.signature.inputs().iter().zip(&problem.inputs) {
            let operand = place(device, desc, 0)?;
            operand.buffer.write(operand.offset, bytes)?;
            inputs.push(operand);
        }
        let output = place(device, problem.signature.output(), GUARD_BYTES)?;
        if let Some(updated) = problem.signature.op().updated_input() {
            inputs[updated] = output.clone();
        }
        let loaded = Self { step: Step::new(Arc::clone(&plan), inputs, output)? };
        loaded.poison()?;
        Ok(loaded)
    }

    /// Forgets the result.
    pub fn poison(&self) -> Result<(), Error> {
        let buffer = &self.step.output().buffer;
        buffer.fill(0, buffer.size(), POISON)
    }

    /// Runs once, on a queue of its own.
    pub fn run(&self, device: &dyn Device) -> Result<(), Error> {
        let mut queue = device.open_queue()?;
        queue.run(std::slice::from_ref(&self.step))?;
        queue.synchronize()
    }

    fn desc(&self) -> &TensorDesc {
        self.step.plan().signature().output()
    }

    pub(crate) fn read(&self, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let (output, mut bytes) = (self.step.output(), vec![0; range.len()]);
        output.buffer.read(output.offset + range.start, &mut bytes).map(|()| bytes)
    }

    /// The whole result.
    pub fn result(&self) -> Result<Vec<u8>, Error> {
        self.read(0..self.desc().span())
    }

    /// One row of an F32 result.
    pub fn row(&self, row: usize) -> Result<Vec<f32>, Error> {
        let start = self.desc().row_offset(row);
        Ok(bytemuck::pod_collect_to_vec(&self.read(start..start + self.desc().row_bytes())?))
    }

    pub(crate) fn guards_are_intact(&self) -> Result<bool, Error> {
        let output = self.step.output();
        let mut guards = [[0; GUARD_BYTES]; 2];
        output.buffer.read(output.offset - GUARD_BYTES, &mut guards[0])?;
        output.buffer.read(output.offset + self.desc().span(), &mut guards[1])?;
        Ok(guards == [[POISON; GUARD_BYTES]; 2])
    }
}
