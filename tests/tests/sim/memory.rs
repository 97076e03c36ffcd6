//! Shortages of memory, and cards side by side.

use gyre_gpu::GpuOptions;
use gyre_graph::{Device, Error};
use gyre_tests::sim::Simulator;

use crate::linear::Linear;

const MEMORY: usize = 8 << 20;

#[test]
fn a_shortage_is_a_status_and_the_next_run_works() {
    // With so little memory, AMD's BLAS cannot start either.
    for card in ["sm_61", "gfx1030"] {
        let simulator = Simulator::new(card).memory(MEMORY);
        let gpu = simulator.device(GpuOptions::default());
        let too_much = Error::OutOfMemory { device: "GYRE0".into(), bytes: MEMORY + 1 };
        assert_eq!(gpu.allocate(MEMORY + 1).err(), Some(too_much));

        let (linear, mut queue) = (Linear::new(&*gpu, Linear::ROWS), gpu.open_queue().unwrap());
        let the_rest = gpu.allocate(gpu.memory().unwrap().free).unwrap();
        assert!(matches!(linear.run(&mut *queue), Err(Error::OutOfMemory { .. })), "{card}");
        assert!(simulator.launches().is_empty(), "{card}");
        drop(the_rest);
        assert_eq!(linear.run(&mut *queue), Ok(()), "{card}");

        drop((linear, queue));
        assert_eq!(gpu.memory().unwrap().free, MEMORY, "{card} leaks");
    }
}

#[test]
fn two_cards_work_from_any_thread_and_refuse_each_other_s_steps() {
    for card in ["sm_61", "gfx1030"] {
        let simulator = Simulator::new(card).cards(2);
        let gpus = simulator.devices(GpuOptions::default());
        let layers: Vec<_> = gpus.iter().map(|gpu| Linear::new(&**gpu, Linear::ROWS)).collect();
        std::thread::scope(|scope| {
            for (gpu, layer) in gpus.iter().zip(&layers) {
                let mut queue = gpu.open_queue().unwrap();
                scope.spawn(move || layer.run(&mut *queue).unwrap());
            }
        });
        let crossed = layers[0].run(&mut *gpus[1].open_queue().unwrap());
        assert_eq!(crossed, Err(Error::WrongDevice { device: "GYRE1".into() }), "{card}");
    }
}
