//! Large uploads through the pinned ring. The simulator reads pinned memory only when something waits for the copy, so
//! a slot that is filled again too early gives wrong bytes.

use std::sync::Arc;

use gyre_gpu::{Gpu, GpuOptions};
use gyre_graph::{Buffer, Device, Error, Operand, Queue};
use gyre_tests::sim::Simulator;

const MIB: usize = 1 << 20;
/// More than the ring holds, and no multiple of a page.
const LARGE: usize = 19 * MIB + 77;

fn pattern(bytes: usize, seed: u64) -> Vec<u8> {
    // A prime period, so that no two chunks are alike.
    let mut period = vec![0; 10_007];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut data = period.repeat(bytes.div_ceil(period.len()));
    data.truncate(bytes);
    data
}

fn at(buffer: &Arc<dyn Buffer>, offset: usize) -> Operand {
    Operand { buffer: buffer.clone(), offset }
}

/// Overwrites the source as soon as the copy is enqueued, as the drivers allow for pageable memory.
fn upload(queue: &mut dyn Queue, data: &[u8], to: &Operand) -> Result<(), Error> {
    let mut source = data.to_vec();
    // SAFETY: the queue has read pageable memory when `copy` returns.
    let from = unsafe { gyre_gpu::borrow_host_memory(source.as_mut_ptr(), source.len()) };
    let outcome = queue.copy(&at(&from, 0), to, data.len());
    source.fill(0);
    std::hint::black_box(source);
    outcome
}

fn contents(buffer: &dyn Buffer) -> Vec<u8> {
    let mut data = vec![0; buffer.size()];
    buffer.read(0, &mut data).unwrap();
    data
}

fn pinnings(simulator: &Simulator) -> usize {
    simulator.count_calls("MemHostAlloc") + simulator.count_calls("HostMalloc")
}

#[test]
fn uploads_keep_their_place_in_a_queue() {
    for card in ["sm_86", "gfx1030"] {
        let simulator = Simulator::new(card).with_foreign_capture();
        let gpu = simulator.device(GpuOptions::default());
        let (mut queue, [live, saved]) =
            (gpu.open_queue().unwrap(), [LARGE; 2].map(|it| gpu.allocate(it).unwrap()));
        let first = pattern(LARGE, 1);
        upload(&mut *queue, &first, &at(&live, 0)).unwrap();
        queue.copy(&at(&live, 0), &at(&saved, 0), LARGE).unwrap();
        let mut expected = first.clone();
        // Runs of experts that overlap, with one that is too short for the ring.
        for (offset, bytes) in [(3, 5 * MIB), (MIB, 100), (MIB + 50, MIB / 3), (LARGE - 2 * MIB, 2 * MIB)] {
            let run = pattern(bytes, offset as u64);
            upload(&mut *queue, &run, &at(&live, offset)).unwrap();
            expected[offset..][..bytes].copy_from_slice(&run);
        }
        assert_eq!(simulator.count_calls("StreamSynchronize"), 0, "{card} waits for more than a slot");
        queue.synchronize().unwrap();
        assert!(contents(&*saved) == first && contents(&*live) == expected, "{card}");
    }
}

#[test]
fn threads_queues_and_writes_share_one_ring_that_is_smaller_than_an_upload() {
    let simulator = Simulator::new("sm_86");
    let gpu = simulator.device(GpuOptions::default());
    let work = |gpu: &Gpu, seed| {
        let (data, buffer, mut queue) =
            (pattern(LARGE, seed), gpu.allocate(LARGE).unwrap(), gpu.open_queue().unwrap());
        let outcome =
            if seed == 0 { buffer.write(0, &data) } else { upload(&mut *queue, &data, &at(&buffer, 0)) };
        outcome.and_then(|()| queue.synchronize()).unwrap();
        assert!(contents(&*buffer) == data, "upload {seed}");
    };
    std::thread::scope(|scope| {
        for seed in 0..3 {
            let gpu = &*gpu;
            scope.spawn(move || work(gpu, seed));
        }
    });
    assert!(matches!(simulator.pinned_sizes()[..], [bytes] if bytes <= 16 * MIB));
    drop(gpu);
    assert_eq!(simulator.live_objects(), 0);
}

#[test]
fn pinned_memory_and_an_integrated_gpu_need_no_ring() {
    let simulator = Simulator::new("sm_86");
    let gpu = simulator.device(GpuOptions::default());
    let (pinned, buffer) = (gpu.allocate_pinned(4 * MIB).unwrap(), gpu.allocate(3 * MIB).unwrap());
    let (data, mut queue) = (pattern(3 * MIB, 1), gpu.open_queue().unwrap());
    pinned.write(MIB, &data).unwrap();
    let start = std::ptr::with_exposed_provenance_mut(pinned.address() + MIB);
    // SAFETY: the range is within `pinned`, which is left alone until the queue is done.
    let from = unsafe { gyre_gpu::borrow_host_memory(start, data.len()) };
    queue.copy(&at(&from, 0), &at(&buffer, 0), data.len()).and_then(|()| queue.synchronize()).unwrap();
    assert!(contents(&*buffer) == data);
    assert_eq!((simulator.pinned_sizes(), simulator.count_calls("HtoD")), (vec![4 * MIB], 1));

    let integrated = Simulator::new("sm_121").integrated("sm_121");
    integrated.device(GpuOptions::default()).allocate(data.len()).unwrap().write(0, &data).unwrap();
    assert_eq!(pinnings(&integrated), 0);
}

#[test]
fn a_failure_to_pin_leaves_uploads_to_the_driver_and_is_not_repeated() {
    // The simulator pins no more than the card holds.
    let simulator = Simulator::new("sm_86").memory(4 * MIB);
    let gpu = simulator.device(GpuOptions::default());
    let (buffer, mut queue) = (gpu.allocate(3 * MIB).unwrap(), gpu.open_queue().unwrap());
    for data in [1, 2].map(|seed| pattern(3 * MIB, seed)) {
        upload(&mut *queue, &data, &at(&buffer, 0)).and_then(|()| queue.synchronize()).unwrap();
        assert!(contents(&*buffer) == data);
    }
    assert_eq!((pinnings(&simulator), simulator.pinned_sizes()), (1, vec![]));
}

#[test]
fn after_any_driver_call_fails_an_upload_has_arrived_or_says_so() {
    // Each takes a slot, and the ring goes round.
    const RUN: usize = MIB / 4;
    let data = pattern(10 * RUN, 1);
    let simulator = Simulator::new("sm_86").lean();
    for calls in 0.. {
        let gpu = simulator.device(GpuOptions::default());
        let (buffer, mut queue) = (gpu.allocate(data.len()).unwrap(), gpu.open_queue().unwrap());
        let finished = simulator.with_failure(calls, || {
            for (index, run) in data.chunks(RUN).enumerate() {
                let mut send = || upload(&mut *queue, run, &at(&buffer, index * RUN));
                send().or_else(|_| send()).unwrap();
            }
        });
        queue.synchronize().unwrap();
        assert!(contents(&*buffer) == data, "call {calls}, {:?}", simulator.injected().pop());
        drop((buffer, queue, gpu));
        assert_eq!(simulator.live_objects(), 0, "call {calls}, {:?}", simulator.injected().pop());
        if finished.is_none() {
            break;
        }
    }
    for part in ["HostAlloc", "EventCreate", "EventSynchronize", "HtoD", "EventRecord"] {
        assert!(simulator.injected().iter().any(|call| call.contains(part)), "no {part} failed");
    }
}
