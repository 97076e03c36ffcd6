//! A host that links gyre in through `ggml-gyre.h`.

use std::path::Path;
use std::process::Command;

use gyre_tests::sim::Simulator;
use gyre_tests::tools::{self, repository};

use crate::support::{STRICT, as_a_user, flags, prefix, printed};

/// As much of ggml as a host needs that has no backend of its own.
const GGML: [&str; 7] = [
    "ggml.c",
    "ggml-alloc.c",
    "ggml-quants.c",
    "ggml-backend.cpp",
    "ggml-backend-dl.cpp",
    "ggml-backend-reg.cpp",
    "ggml-threading.cpp",
];

fn headers_of(ggml: &Path) -> String {
    format!("-isystem{}", ggml.join("include").display())
}

#[test]
fn a_static_stripped_host_computes_on_both_devices() {
    let (Some(ggml), Some(gyre)) = (tools::find("ggml-0.9-source"), flags("gyre-static")) else { return };
    let host = prefix().join("bin/linked_host");
    let mut build = Command::new("cc");
    build.args([
        "-w",
        "-I.",
        "-s",
        "-D_GNU_SOURCE",
        "-DGGML_VERSION=\"\"",
        "-DGGML_COMMIT=\"\"",
        &headers_of(&ggml),
    ]);
    build.arg(repository().join("tests/c/linked_host.c")).args(GGML).current_dir(ggml.join("src"));
    printed(build.args(gyre).args(["-lstdc++", "-o"]).arg(&host));
    let symbols_and_libraries = printed(Command::new("readelf").args(["--syms", "--dynamic"]).arg(&host));
    assert!(!symbols_and_libraries.contains("ggml"), "{symbols_and_libraries}");

    let on_the_cpu = printed(&mut as_a_user(&host));
    assert!(on_the_cpu.starts_with("GYRE_CPU: 210 430\n"), "{on_the_cpu}");
    assert!(on_the_cpu.contains("does not pass ggml_op_name"), "{on_the_cpu}");
    let card = Simulator::new("gfx1030");
    let on_the_card = printed(as_a_user(&host).envs(card.environment()));
    assert!(on_the_card.starts_with("GYRE0: 210 430\n"), "{on_the_card}");
}

#[test]
fn a_host_with_operator_extensions_passes_those_too() {
    let (Some(ggml), Some(gyre)) = (tools::find("ggml-extensions"), flags("gyre-static")) else { return };
    let (ggml, host) = (ggml.join("bin"), prefix().join("bin/linked_host_with_extensions"));
    let mut build = Command::new("c++");
    build.arg(headers_of(&ggml)).arg(repository().join("tests/c/linked_host.c")).args(gyre);
    build.args(["-L", "-Wl,-rpath,"].map(|flag| format!("{flag}{}", ggml.display())));
    printed(build.args(["-lggml", "-lggml-base", "-o"]).arg(&host));
    let said = printed(as_a_user(&host).env("GYRE_LOG", "info"));
    assert!(said.contains("operator extensions, which gyre serves") && said.contains("210 430"), "{said}");
}

#[test]
fn the_header_compiles_with_extensions_that_lack_a_function() {
    let Some(ggml) = tools::find("ggml-extensions").map(|folder| folder.join("bin")) else { return };
    let earlier = tempfile::tempdir().unwrap();
    let header = std::fs::read_to_string(ggml.join("include/ggml-ext.h")).unwrap();
    std::fs::write(earlier.path().join("ggml-ext.h"), header.replace("_kernel_ex", "_kernel")).unwrap();
    let mut check = Command::new("cc");
    check.args(STRICT).args(["-fsyntax-only", "-xc++", &headers_of(&ggml), "-I"]).arg(earlier.path());
    printed(check.arg("-I").arg(prefix().join("include")).arg(repository().join("tests/c/linked_host.c")));
}

#[test]
fn the_header_compiles_with_each_ggml_as_c_and_as_cpp() {
    for (tool, folder) in [("ggml-0.9-source", ""), ("ggml-0.15-source", ""), ("llama-1.0-source", "ggml")] {
        let Some(source) = tools::find(tool) else { return };
        for language in ["-xc", "-xc++"] {
            let mut check = Command::new("cc");
            check.args(STRICT).args(["-fsyntax-only", language, &headers_of(&source.join(folder))]);
            printed(
                check.arg("-I").arg(prefix().join("include")).arg(repository().join("tests/c/linked_host.c")),
            );
        }
    }
}
