//! Runs one node on the device and on the reference.

use std::cell::RefCell;

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use fastrand::Rng;
use gyre_cpu::{Cpu, CpuOptions, Isa};
use gyre_graph::{Device, Operand, Queue, Step};
use gyre_ops::{DType, Op, Signature, TensorDesc, reference};
use proptest::test_runner::{Config, RngSeed};

/// Fills the guards and the output beforehand. Four of them are a NaN.
const POISON: u8 = 0xff;
const GUARD_BYTES: usize = 256;

thread_local! {
    /// One queue serves all of a test's cases, so each meets the scratch that other shapes and tiers left.
    static QUEUE: RefCell<Box<dyn Queue>> = RefCell::new(cpu(Isa::Portable).open_queue().unwrap());
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0x6779_7265), failure_persistence: None, ..Config::default() }
}

/// Values in -1..1, with a few twenty times as large.
pub fn activations(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| (rng.f32() * 2.0 - 1.0) * if rng.u8(..) < 3 { 20.0 } else { 1.0 }).collect()
}

pub fn random_bytes(rng: &mut Rng, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    rng.fill(&mut bytes);
    bytes
}

pub fn floats(bytes: &[u8]) -> Vec<f32> {
    pod_collect_to_vec(bytes)
}

#[derive(Clone)]
pub struct Tensor {
    pub desc: TensorDesc,
    pub bytes: Vec<u8>,
}

impl Tensor {
    /// A contiguous tensor that is no better aligned than its type needs.
    pub fn new<T: Pod>(dtype: DType, shape: &[usize], values: &[T]) -> Tensor {
        let desc = TensorDesc::contiguous(dtype, shape).unwrap();
        assert_eq!(desc.span(), size_of_val(values));
        let desc = TensorDesc::strided(dtype, desc.shape(), desc.strides(), dtype.alignment()).unwrap();
        Tensor { desc, bytes: cast_slice(values).to_vec() }
    }

    /// The same values with a gap after each row, and the outer axes stored in reverse order.
    pub fn scattered(&self) -> Tensor {
        let (dtype, shape, row_bytes) = (self.desc.dtype(), self.desc.shape(), self.desc.row_bytes());
        let step = row_bytes + 3 * dtype.alignment();
        let strides = [dtype.block_bytes(), step * shape[3] * shape[2], step * shape[3], step];
        let desc = TensorDesc::strided(dtype, shape, strides, dtype.alignment()).unwrap();
        let mut bytes = vec![POISON; desc.span()];
        for (row, values) in self.bytes.chunks(row_bytes).enumerate() {
            bytes[desc.row_offset(row)..][..row_bytes].copy_from_slice(values);
        }
        Tensor { desc, bytes }
    }

    /// Copies it to the end of a buffer, after a guard.
    pub fn upload(&self, cpu: &Cpu) -> Operand {
        let offset = GUARD_BYTES + self.desc.alignment();
        let buffer = cpu.allocate(offset + self.bytes.len()).unwrap();
        buffer.fill(0, offset, POISON).unwrap();
        buffer.write(offset, &self.bytes).unwrap();
        Operand { buffer, offset }
    }
}

pub struct Node {
    pub signature: Signature,
    pub inputs: Vec<Tensor>,
}

impl Node {
    pub fn new(op: Op, inputs: Vec<Tensor>) -> Node {
        Node::with_packed_input(op, inputs, None)
    }

    pub fn with_packed_input(op: Op, inputs: Vec<Tensor>, unpacked: Option<[usize; 4]>) -> Node {
        let descs: Vec<TensorDesc> = inputs.iter().map(|input| input.desc).collect();
        let output = op.output(&descs, unpacked).unwrap();
        let output =
            TensorDesc::strided(output.dtype(), output.shape(), output.strides(), output.dtype().alignment());
        Node { signature: Signature::new(op, descs, output.unwrap()).unwrap(), inputs }
    }

    pub fn reference(&self) -> Vec<u8> {
        let inputs: Vec<&[u8]> = self.inputs.iter().map(|input| &input.bytes[..]).collect();
        let mut output = vec![POISON; self.signature.output().span()];
        reference::run(&self.signature, &inputs, &mut output);
        output
    }

    /// The step, whose output lies between two guards.
    pub fn step(&self, cpu: &Cpu) -> Step {
        let desc = *self.signature.output();
        let output = Tensor { desc, bytes: vec![POISON; desc.span() + GUARD_BYTES] }.upload(cpu);
        let inputs = self.inputs.iter().map(|input| input.upload(cpu)).collect();
        Step::new(cpu.plan(&self.signature).unwrap(), inputs, output).unwrap()
    }

    /// Each ISA level's output, which is checked to be the same at every thread count.
    pub fn on_every_level(&self) -> impl Iterator<Item = (Isa, Vec<u8>)> {
        Isa::available().into_iter().map(|isa| {
            let cpu = cpu(isa);
            let [first, others @ ..] = [1, 2, 5].map(|threads| {
                let step = self.step(&cpu);
                QUEUE.with_borrow_mut(|queue| {
                    queue.set_threads(threads);
                    queue.run(std::slice::from_ref(&step)).unwrap();
                });
                guarded_output(&step)
            });
            assert!(others.iter().all(|other| *other == first), "{isa}: threads change {}", self.signature);
            (isa, first)
        })
    }

    pub fn assert_exact(&self) {
        let expected = self.reference();
        for (isa, actual) in self.on_every_level() {
            let wrong = actual.iter().zip(&expected).position(|(actual, expected)| actual != expected);
            assert_eq!(wrong, None, "{isa}: the first wrong byte of {}", self.signature);
        }
    }

    /// Holds output `i` within `bounds[i]` of the reference.
    pub fn assert_within(&self, bounds: &[f32]) {
        let expected = floats(&self.reference());
        assert_eq!(bounds.len(), expected.len());
        for (isa, actual) in self.on_every_level() {
            for (at, ((actual, expected), bound)) in
                floats(&actual).into_iter().zip(&expected).zip(bounds).enumerate()
            {
                let close = (actual - expected).abs() <= *bound;
                assert!(close, "{isa}: {}[{at}] is {actual}, not {expected} +- {bound}", self.signature);
            }
        }
    }
}

pub fn cpu(isa: Isa) -> Cpu {
    let cpu = Cpu::new(&CpuOptions { isa_cap: Some(isa), threads: Some(2) });
    assert_eq!(cpu.isa(), isa);
    cpu
}

/// The output of a step from [`Node::step`], whose guards must be whole.
pub fn guarded_output(step: &Step) -> Vec<u8> {
    let Operand { buffer, offset } = step.output();
    let mut bytes = vec![0; buffer.size()];
    buffer.read(0, &mut bytes).unwrap();
    let output = bytes.drain(*offset..buffer.size() - GUARD_BYTES).collect();
    assert!(bytes.iter().all(|&byte| byte == POISON), "{} wrote outside its output", step.plan().signature());
    output
}
