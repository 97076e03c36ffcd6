//! One INT8 ConvRot linear layer, as the work that the runtime's tests give a card.

use std::sync::Arc;

use gyre_graph::{Buffer, Device, Error, Operand, Queue, Step};
use gyre_ops::{DType, Group, Op, Signature, TensorDesc, reference};

/// A layer with seeded operands, each in a buffer of its exact size.
pub struct Linear {
    pub step: Step,
    output: Arc<dyn Buffer>,
    expected: Vec<u8>,
}

impl Linear {
    /// Enough rows to take a GEMM route on every card.
    pub const ROWS: usize = 100;
    const K: usize = 64;
    const N: usize = 40;

    pub fn new(device: &dyn Device, rows: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(rows as u64);
        let weights: Vec<u8> = (0..Self::K * Self::N).map(|_| random.u8(..)).collect();
        let mut floats = |count| (0..count).flat_map(|_| (random.f32() - 0.5).to_ne_bytes()).collect();
        let inputs = [weights, floats(Self::K * rows), floats(Self::N)];

        let desc = |dtype, shape: &[usize]| TensorDesc::contiguous(dtype, shape).unwrap();
        let descs = vec![
            desc(DType::I8, &[Self::K, Self::N]),
            desc(DType::F32, &[Self::K, rows]),
            desc(DType::F32, &[Self::N]),
        ];
        let op = Op::MatMulInt8 { group: Group::new(64).ok() };
        let signature = Signature::new(op, descs, desc(DType::F32, &[Self::N, rows])).unwrap();
        let mut expected = vec![0; signature.output().span()];
        reference::run(&signature, &inputs.each_ref().map(Vec::as_slice), &mut expected);

        let upload = |bytes: &Vec<u8>| {
            let buffer = device.allocate(bytes.len()).unwrap();
            buffer.write(0, bytes).unwrap();
            Operand { buffer, offset: 0 }
        };
        let output = device.allocate(expected.len()).unwrap();
        let result = Operand { buffer: output.clone(), offset: 0 };
        let step = Step::new(device.plan(&signature).unwrap(), inputs.iter().map(upload).collect(), result);
        Self { step: step.unwrap(), output, expected }
    }

    /// Runs the layer, and fails unless it gives the reference's bits.
    pub fn run(&self, queue: &mut dyn Queue) -> Result<(), Error> {
        self.run_by(queue, |queue| queue.run(std::slice::from_ref(&self.step)))
    }

    /// As [`Self::run`], where `start` starts the layer's step.
    pub fn run_by(
        &self,
        queue: &mut dyn Queue,
        start: impl FnOnce(&mut dyn Queue) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.output.fill(0, self.expected.len(), 0xff)?;
        start(queue)?;
        queue.synchronize()?;
        let mut found = vec![0; self.expected.len()];
        self.output.read(0, &mut found)?;
        if found == self.expected {
            return Ok(());
        }
        let plan = self.step.plan();
        Err(Error::Device { device: plan.route(), message: format!("wrong bits from {}", plan.signature()) })
    }

    /// Runs a layer of [`Self::ROWS`] rows on a new queue.
    pub fn run_once(device: &dyn Device) -> Result<(), Error> {
        Self::new(device, Self::ROWS).run(&mut *device.open_queue()?)
    }
}
