//! What a device does around its graphs: work in the background, the plan cache and the abort callback.

use gyre_tests::sim::Simulator;

use crate::support::{Printed, harness, run};

fn drive(machine: &Simulator, command: &str, device: &str) -> Option<Printed> {
    let settings = [("GYRE_DEVICES", device), ("GYRE_LOG", "debug")];
    Some(run(harness()?.envs(machine.environment()).envs(settings).args([command, device])))
}

/// The simulator runs queued work only when something waits for it, so each missing wait would show.
#[test]
fn events_order_copies_and_graphs_across_queues() {
    for target in ["sm_86", "gfx1030"] {
        let machine = Simulator::new(target).memory(1 << 20);
        let Some(printed) = drive(&machine, "background", "GYRE0") else { return };
        let expected = [
            "GYRE0_Host, then CPU",
            "before the event: 0",
            "after the event: 42",
            "copied between queues: 8",
        ];
        assert_eq!(printed.lines(), expected);
        assert_eq!(machine.count_calls("DtoDAsync"), 1);
        assert_eq!(machine.count_calls("FreeHost") + machine.count_calls("HostFree"), 1);
    }
}

#[test]
fn a_repeated_graph_is_translated_again_only_when_it_changes() {
    for device in ["GYRE_CPU", "GYRE0"] {
        let Some(printed) = drive(&Simulator::new("sm_86"), "repeats", device) else { return };
        let expected = [
            "first: 2 2",
            "contents: 10 2",
            "parameter: 15 3",
            "stride: 15 15",
            "back: 15 3",
            "address: 300 0",
            "shape: 300 0",
        ];
        assert_eq!(printed.lines(), expected);
        // New contents, the freeing of another buffer, and the return to an earlier form, need no translation.
        assert_eq!(printed.log().iter().filter(|line| line.contains("translates")).count(), 5);
    }
}

#[test]
fn the_abort_callback_stops_a_graph_midway_and_the_next_one_runs() {
    for device in ["GYRE_CPU", "GYRE0"] {
        let Some(printed) = drive(&Simulator::new("sm_86"), "aborts", device) else { return };
        assert_eq!(printed.lines(), ["status 1: 7 0", "status 0: 7 7"]);
    }
}

#[test]
fn a_hosts_profile_has_its_steps_and_its_refused_nodes() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("profile");
    for (command, parts) in [
        ("repeats", ["GYRE0 (Simulated sm_86): 7 steps", "scale(f32[4, 2])"]),
        ("supports", ["Refused nodes", "an unknown parameter"]),
    ] {
        let (Some(mut harness), machine) = (harness(), Simulator::new("sm_86").without_blas()) else {
            return;
        };
        let printed =
            run(harness.envs(machine.environment()).env("GYRE_PROFILE", &file).args([command, "GYRE0"]));
        assert!(parts.iter().all(|part| printed.stderr.contains(part)), "{}", printed.stderr);
        assert!(gyre::profile::read_shapes(&std::fs::read_to_string(&file).unwrap()).is_ok());
    }
}
