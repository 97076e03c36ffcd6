//! GPUs that share the processor's memory.

use gyre::{Device, Settings};
use gyre_gpu::GpuOptions;
use gyre_tests::sim::Simulator;

fn best_first(simulator: &Simulator, named: Option<&[&str]>) -> Vec<String> {
    let mut settings = Settings::default();
    settings.gpu.library_dir = Some(simulator.library_dir().to_owned());
    settings.devices = named.map(|names| names.iter().map(|&name| name.into()).collect());
    gyre::devices(&settings).iter().map(|device| device.info().name.clone()).collect()
}

#[test]
fn an_integrated_gpu_keeps_its_name_and_comes_between_the_cards_and_the_cpu() {
    let beside = Simulator::new("gfx1100").cards(3).integrated("gfx1036");
    assert_eq!(best_first(&beside, None), ["GYRE1", "GYRE2", "GYRE0", "GYRE_CPU"]);
    assert_eq!(best_first(&beside, Some(&["GYRE0", "GYRE1"])), ["GYRE0", "GYRE1"]);
    assert_eq!(best_first(&Simulator::new("sm_87").integrated("sm_87"), None), ["GYRE0", "GYRE_CPU"]);
}

#[test]
fn an_apu_is_known_by_the_drivers_word_or_by_its_target() {
    for (simulator, is_integrated) in [
        (Simulator::new("gfx942").integrated("gfx942"), true),
        (Simulator::new("gfx942"), false),
        (Simulator::new("gfx1036"), true),
        (Simulator::new("gfx1034"), false),
    ] {
        assert_eq!(simulator.device(GpuOptions::default()).is_integrated(), is_integrated, "{simulator:?}");
    }
}

#[test]
fn nvidias_integrated_gpus_have_what_the_machine_has_free() {
    const VAST: usize = 1 << 50;
    let free =
        |simulator: Simulator| simulator.memory(VAST).device(GpuOptions::default()).memory().unwrap().free;
    let machine = gyre_cpu::Cpu::new(&gyre::CpuOptions::default()).memory().unwrap();
    assert!((1..=machine.total).contains(&free(Simulator::new("sm_87").integrated("sm_87"))));
    assert_eq!(free(Simulator::new("sm_86")), VAST);
    assert_eq!(free(Simulator::new("gfx1036").integrated("gfx1036")), VAST);
}

#[test]
fn gb10_spins_while_it_waits_unless_the_host_has_chosen() {
    const SPIN: u32 = 1;
    const BLOCK: u32 = 4;
    const MAP_HOST: u32 = 8;
    for (card, hosts, expected) in [
        ("sm_121", 0, SPIN),
        ("sm_121", MAP_HOST, MAP_HOST | SPIN),
        ("sm_121", BLOCK, BLOCK),
        ("sm_120", 0, 0),
    ] {
        let simulator = Simulator::new(card);
        let gpu = simulator.device(GpuOptions::default());
        simulator.context_flags(Some(hosts));
        gpu.allocate(4).unwrap();
        assert_eq!(simulator.context_flags(None), expected, "{card} with {hosts}");
    }
}
