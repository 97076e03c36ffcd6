//! The benchmark in `ci/matrix`, whose tests are in Python.

use gyre_tests::{models, tools};

use crate::support::{plugin, run};

#[test]
fn the_benchmark_passes_its_own_tests() {
    let (Some(mut python), Some(llama)) = (models::python(), tools::find("llama-9222")) else { return };
    python.env("LLAMA", llama.join("bin")).env("PLUGIN", plugin()).env("GYRE_DEVICES", "GYRE_CPU");
    run(python.args(["-m", "unittest", "ci.matrix.tests"]));
}
