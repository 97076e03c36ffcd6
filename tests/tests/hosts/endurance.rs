//! A host that runs for long, from several threads, or on a card whose calls fail.

use gyre_tests::sim::Simulator;

use crate::support::{Printed, harness, run};

const CARD: &str = "sm_86";

fn drive(machine: &Simulator, arguments: &[&str]) -> Option<Printed> {
    // The C library counts the freed chunks that a thread keeps at hand as in use.
    let settings = [("GYRE_DEVICES", "GYRE0,GYRE_CPU"), ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")];
    Some(run(harness()?.envs(machine.environment()).envs(settings).args(arguments)))
}

fn machine() -> Simulator {
    Simulator::new(CARD).without_blas().lean()
}

/// The second half of the run must take nothing that the first did not.
fn assert_flat(device: &str, kind: &str, times: usize) {
    let Some(printed) = drive(&machine(), &["endure", device, kind, &times.to_string()]) else { return };
    print!("{kind} on {device}:\n{}", printed.stdout);
    let figures = |line: &str| line.split(' ').map(|word| word.parse().unwrap()).collect::<Vec<i64>>();
    let [half, end] = [1, 2].map(|line| figures(printed.lines()[line]));
    // A chunk that is used again may be a little larger than was asked for.
    assert!(end[1] - half[1] < half[1] / 200, "the heap grows");
    // The CPU's memory is the whole machine's.
    assert!(device == "GYRE_CPU" || end[2..] == half[2..], "the card's memory or the driver's objects grow");
}

/// Half of these are more than the plan cache holds.
#[test]
fn graphs_of_changing_shape_leave_memory_flat() {
    ["GYRE0", "GYRE_CPU"].into_iter().for_each(|device| assert_flat(device, "graphs", 2208));
}

#[test]
#[ignore = "it takes minutes"]
fn a_hundred_thousand_graphs_leave_memory_flat() {
    ["GYRE0", "GYRE_CPU"].into_iter().for_each(|device| assert_flat(device, "graphs", 100_032));
}

/// Each is freed with work in flight.
#[test]
fn two_hundred_loads_leave_memory_flat() {
    ["GYRE0", "GYRE_CPU"].into_iter().for_each(|device| assert_flat(device, "loads", 200));
}

#[test]
fn four_threads_have_a_backend_each() {
    for device in ["GYRE0", "GYRE_CPU"] {
        let Some(printed) = drive(&machine(), &["endure", device, "threads", "100"]) else { return };
        assert_eq!(printed.lines(), ["100 graphs were right"; 4]);
    }
}

#[test]
fn a_host_may_exit_with_work_in_flight() {
    let machine = Simulator::new(CARD).without_blas();
    let Some(printed) = drive(&machine, &["endure", "GYRE0", "exit", "2"]) else { return };
    assert_eq!(printed.lines(), ["leaving"]);
    assert!(printed.log().iter().all(|line| line.contains("compiling")), "{}", printed.stderr);
    let calls = machine.calls();
    let last = calls.iter().rfind(|call| !call.contains("Current") && !call.contains("CaptureMode"));
    assert_eq!(last.unwrap(), "cuGraphLaunch", "nothing waited for the last graph");
}

#[test]
fn each_failed_call_reaches_the_host_and_the_next_graph_runs() {
    let machine = machine();
    let Some(printed) = drive(&machine, &["faults", "GYRE0"]) else { return };
    let (calls, lines) = (machine.injected(), printed.lines());
    assert_eq!(calls.len(), lines.len());
    for (call, line) in calls.iter().zip(&lines) {
        let [first, next, leaked, errors] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        // ggml gives reads and waits no status. A failed wait fails the graph after it.
        let is_wait = call == "cuStreamSynchronize";
        assert!(!first.contains('w') || call.contains("DtoH"), "{call}: {line}");
        assert!(first == "rrrr" || errors.contains("GYRE0"), "{call}: {line}");
        assert!(next == "rr" || is_wait && next == "fr", "{call}: {line}");
        assert_eq!(leaked, "0", "{call}: {line}");
    }
    // The backend that uploads the three weights is not the one that runs graphs.
    let uploads = calls.iter().zip(&lines).filter(|(call, _)| call.contains("HtoD"));
    let corrupted =
        uploads.take(3).filter(|(_, line)| line.starts_with("ffff rr") && line.contains("corrupted"));
    assert_eq!(corrupted.count(), 3, "{}", printed.stdout);
    assert!(calls.iter().any(|call| call == "cuGraphLaunch"));
}

#[test]
#[ignore = "it is a benchmark, and prints times"]
fn planning_time() {
    for device in ["GYRE0", "GYRE_CPU"] {
        let Some(printed) = drive(&machine(), &["planning", device, "1", "32", "320"]) else { return };
        print!("{device}:\n{}", printed.stdout);
        assert_eq!(printed.lines().len(), 2);
    }
}
