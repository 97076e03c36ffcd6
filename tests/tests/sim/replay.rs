//! Repeated steps are replayed as a graph, and give the same bits.

use std::sync::Arc;

use gyre::{DType, Graph, Op, Program, TensorDesc};
use gyre_gpu::{GpuOptions, Int8Preference};
use gyre_graph::{Device, Queue, Step};
use gyre_tests::sim::Simulator;

use crate::discovery::preferring;
use crate::linear::Linear;

/// A layer, and a list that runs it several times.
struct Repeated(Linear, Arc<[Step]>);

impl Repeated {
    fn new(device: &dyn Device, rows: usize, times: usize) -> Self {
        let layer = Linear::new(device, rows);
        let steps = vec![layer.step.clone(); times].into();
        Self(layer, steps)
    }

    fn replay(&self, queue: &mut dyn Queue, times: usize) {
        for _ in 0..times {
            self.0.run_by(queue, |queue| queue.replay(&self.1)).unwrap();
        }
    }
}

/// How many graphs were begun, launched and destroyed.
fn counts(simulator: &Simulator) -> [usize; 3] {
    ["GraphCreate", "GraphLaunch", "GraphExecDestroy"].map(|call| simulator.count_calls(call))
}

#[test]
fn the_second_run_builds_a_graph_and_later_ones_launch_no_kernel() {
    for card in ["sm_61", "gfx942"] {
        let simulator = Simulator::new(card);
        let gpu = simulator.device(preferring(Int8Preference::Dp4a));
        let (work, mut queue) = (Repeated::new(&*gpu, Linear::ROWS, 4), gpu.open_queue().unwrap());
        work.replay(&mut *queue, 1);
        assert_eq!(counts(&simulator), [0, 0, 0], "{card}");
        work.replay(&mut *queue, 1);
        let before = simulator.launches().len();
        work.replay(&mut *queue, 2);
        assert_eq!((counts(&simulator), simulator.launches().len()), ([1, 2, 0], before), "{card}");
    }
}

/// One row is left to our own kernel.
#[test]
fn blas_calls_are_launched_directly_between_the_graphs() {
    for (card, call) in [("sm_61", "LtMatmul"), ("gfx942", "LtMatmul"), ("gfx1030", "gemm_ex")] {
        let simulator = Simulator::new(card);
        let gpu = simulator.device(preferring(Int8Preference::Blas));
        let (ours, theirs) = (Linear::new(&*gpu, 1), Linear::new(&*gpu, Linear::ROWS));
        let pattern = [0, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0];
        let steps: Arc<[Step]> = pattern.map(|which| [&ours, &theirs][which].step.clone()).into();
        let mut queue = gpu.open_queue().unwrap();
        for round in 0..4 {
            let before = simulator.count_calls(call);
            [&ours, &theirs][round % 2].run_by(&mut *queue, |queue| queue.replay(&steps)).unwrap();
            assert!(round == 0 || simulator.count_calls(call) == before + 2, "{card}");
        }
        assert_eq!(counts(&simulator), [2, 4, 0], "{card}");
    }
}

#[test]
fn launches_stay_plain_on_request_and_when_no_graph_can_be_built() {
    for (simulator, attempts) in [
        (Simulator::new("sm_61"), 0),
        (Simulator::new("sm_61").failing_graphs(), 1),
        (Simulator::new("gfx942").failing_graphs(), 1),
    ] {
        let gpu = simulator.device(preferring(Int8Preference::Dp4a));
        if attempts == 0 {
            gpu.disable_graphs();
        }
        Repeated::new(&*gpu, Linear::ROWS, 4).replay(&mut *gpu.open_queue().unwrap(), 4);
        assert_eq!(counts(&simulator), [attempts, 0, 0], "{simulator:?}");
    }
}

#[test]
fn hip_builds_no_graph_in_an_old_release_or_with_little_memory() {
    for simulator in [Simulator::new("gfx1030").hip_release(6, 3), Simulator::new("gfx1030").memory(8 << 20)]
    {
        let gpu = simulator.device(preferring(Int8Preference::Dp4a));
        Repeated::new(&*gpu, 1, 4).replay(&mut *gpu.open_queue().unwrap(), 3);
        assert_eq!(counts(&simulator), [0; 3], "{simulator:?}");
    }
}

#[test]
fn a_graph_is_rebuilt_when_its_scratch_has_moved() {
    let simulator = Simulator::new("sm_61");
    let gpu = simulator.device(GpuOptions::default());
    let (work, mut queue) = (Repeated::new(&*gpu, Linear::ROWS, 4), gpu.open_queue().unwrap());
    work.replay(&mut *queue, 3);
    Linear::new(&*gpu, 3 * Linear::ROWS).run(&mut *queue).unwrap();
    work.replay(&mut *queue, 2);
    assert_eq!(counts(&simulator), [2, 2, 1]);
}

#[test]
fn graphs_hold_no_buffer_and_are_bounded() {
    let simulator = Simulator::new("sm_61");
    let gpu = simulator.device(GpuOptions::default());
    let (kept, mut queue) = (Repeated::new(&*gpu, Linear::ROWS, 4), gpu.open_queue().unwrap());
    kept.replay(&mut *queue, 2);
    let free = gpu.memory().unwrap().free;
    for _ in 0..3 {
        Repeated::new(&*gpu, Linear::ROWS, 4).replay(&mut *queue, 2);
    }
    assert_eq!((counts(&simulator), gpu.memory().unwrap().free), ([4, 0, 2], free));
    // Steps with no result fill the bound, and cost nothing to simulate.
    Repeated::new(&*gpu, 0, 16 << 10).replay(&mut *queue, 1);
    assert_eq!(counts(&simulator), [4, 0, 4]);
}

#[test]
fn nothing_invalidates_the_stream_capture_of_another_library() {
    for (card, route) in
        [("sm_61", Int8Preference::Dp4a), ("sm_61", Int8Preference::Blas), ("gfx942", Int8Preference::Dp4a)]
    {
        let simulator = Simulator::new(card).with_foreign_capture();
        let gpu = simulator.device(preferring(route));
        Repeated::new(&*gpu, Linear::ROWS, 4).replay(&mut *gpu.open_queue().unwrap(), 3);
        drop((gpu.allocate_pinned(64).unwrap(), gpu));
        assert_eq!(
            (simulator.take_faults(), simulator.count_calls("BeginCapture")),
            (Vec::new(), 0),
            "{card}"
        );
    }
}

/// Small uploads are asynchronous, and here they overflow the staging buffer between two runs.
#[test]
fn a_replayed_program_sees_what_was_written_last() {
    const VALUES: usize = 12 << 10;
    let simulator = Simulator::new("sm_61");
    let mut graph = Graph::new();
    let inputs = [(); 8].map(|()| graph.input(TensorDesc::contiguous(DType::F32, &[VALUES]).unwrap()));
    // Results that the caller may read stay steps of their own.
    let joined = inputs.into_iter().reduce(|start, next| {
        let longer = graph.apply(Op::Concat { axis: 0 }, &[start, next]).unwrap();
        graph.mark_output(longer).unwrap();
        longer
    });
    let mut program = Program::compile(&graph, &[simulator.device(GpuOptions::default())]).unwrap();
    for round in 0..4 {
        let expected: Vec<f32> = (0..8 * VALUES).map(|index| (index + round) as f32).collect();
        for (&input, values) in inputs.iter().zip(expected.chunks(VALUES)) {
            program.write(input, values).unwrap();
        }
        program.run().unwrap();
        assert!(program.read::<f32>(joined.unwrap()).unwrap() == expected, "round {round}");
    }
    assert_eq!(counts(&simulator), [1, 2, 0]);
}
