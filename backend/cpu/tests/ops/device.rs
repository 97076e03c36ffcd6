//! Buffers, queues and the choice of ISA level.

use std::sync::Arc;

use fastrand::Rng;
use gyre_cpu::{Cpu, CpuOptions, Isa, borrow_memory};
use gyre_graph::{BUFFER_ALIGNMENT, Device, Error, Operand, Plan, Step};
use gyre_ops::{DType, Function, Op, Signature};

use crate::convrot::{linear, random_rows};
use crate::harness::{Node, Tensor, floats, guarded_output, random_bytes};

fn best_cpu() -> Cpu {
    Cpu::new(&CpuOptions::default())
}

fn increment(count: usize) -> Node {
    Node::new(
        Op::Map(Function::Scale { factor: 1.0, offset: 1.0 }),
        vec![Tensor::new(DType::F32, &[count], &vec![0.0_f32; count])],
    )
}

#[test]
fn isa_levels_are_named_and_capped() {
    for isa in Isa::ALL {
        assert_eq!(isa.to_string().parse(), Ok(isa));
        let capped = Cpu::new(&CpuOptions { isa_cap: Some(isa), threads: None });
        assert_eq!(Some(capped.isa()), Isa::available().into_iter().filter(|&found| found <= isa).max());
    }
    assert_eq!(Some(best_cpu().isa()), Isa::available().pop());
    assert!("sse9".parse::<Isa>().unwrap_err().contains("portable, avx2, avx-vnni, avx512-vnni"));
}

#[test]
fn buffers_are_aligned_and_check_their_ranges() {
    let cpu = best_cpu();
    for size in [0, 1, 1000] {
        let buffer = cpu.allocate(size).unwrap();
        assert!(buffer.address().is_multiple_of(BUFFER_ALIGNMENT));
        assert_eq!(buffer.fill(0, size, 7), Ok(()));
        assert_eq!(buffer.write(size, &[1]), Err(Error::OutOfBounds { offset: size, bytes: 1, size }));
        assert!(buffer.read(usize::MAX, &mut [0; 2]).is_err());
    }
    for size in [1 << 60, usize::MAX] {
        assert!(matches!(cpu.allocate(size), Err(Error::OutOfMemory { bytes, .. }) if bytes == size));
    }
    let memory = cpu.memory().unwrap();
    assert!(0 < memory.free && memory.free <= memory.total);
}

#[test]
fn borrowed_weights_may_be_read_only_and_may_change_between_runs() {
    let (cpu, rng) = (best_cpu(), &mut Rng::with_seed(1));
    let x = random_rows(rng, 9, 100);
    let mut node = linear(rng, x, 9, 33, None);
    let mut queue = cpu.open_queue().unwrap();
    let mut memory = vec![0; 1 + 3300];
    for _ in 0..2 {
        node.inputs[0].bytes = random_bytes(rng, 3300);
        memory[1..].copy_from_slice(&node.inputs[0].bytes);
        // SAFETY: the memory outlives the run, which only reads it.
        let buffer = unsafe { borrow_memory(memory.as_ptr().cast_mut(), memory.len()) };
        let owned = node.step(&cpu);
        let inputs = [&[Operand { buffer, offset: 1 }], &owned.inputs()[1..]].concat();
        let steps = [Step::new(cpu.plan(&node.signature).unwrap(), inputs, owned.output().clone()).unwrap()];
        queue.run(&steps).unwrap();
        assert!(guarded_output(&steps[0]) == node.reference());
    }
}

#[test]
fn a_plan_of_another_device_is_an_error() {
    struct Foreign(Signature);
    impl Plan for Foreign {
        fn signature(&self) -> &Signature {
            &self.0
        }
        fn route(&self) -> String {
            "foreign".into()
        }
    }
    let (cpu, node) = (best_cpu(), increment(4));
    let ours = node.step(&cpu);
    let theirs =
        Step::new(Arc::new(Foreign(node.signature)), ours.inputs().to_vec(), ours.output().clone()).unwrap();
    let mut queue = cpu.open_queue().unwrap();
    assert!(matches!(queue.run(&[theirs]), Err(Error::WrongDevice { .. })));
    assert_eq!(queue.run(&[ours]), Ok(()));
}

#[test]
fn queues_that_share_buffers_neither_race_nor_deadlock() {
    let (cpu, node) = (best_cpu(), increment(5000));
    let counters = [node.inputs[0].upload(&cpu), node.inputs[0].upload(&cpu)];
    let plan = cpu.plan(&node.signature).unwrap();
    std::thread::scope(|scope| {
        for order in [[0, 1], [1, 0]] {
            let steps = order
                .map(|at| Step::new(plan.clone(), vec![counters[at].clone()], counters[at].clone()).unwrap());
            let mut queue = cpu.open_queue().unwrap();
            scope.spawn(move || (0..500).for_each(|_| queue.run(&steps).unwrap()));
        }
    });
    for Operand { buffer, offset } in counters {
        let mut bytes = vec![0; 4 * 5000];
        buffer.read(offset, &mut bytes).unwrap();
        assert!(floats(&bytes).iter().all(|&count| count == 1000.0));
    }
}
