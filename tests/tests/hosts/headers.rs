//! The plugin's declarations against real headers. `tests/hosts/abi_check.rs` has the checks.

use std::path::Path;
use std::process::Command;

use gyre_tests::tools::{self, repository};

use crate::support::{Printed, run};

fn check(ggml: &Path, defines: &[&str]) -> Printed {
    let scratch = tempfile::tempdir().unwrap();
    let (bindings, program) = (scratch.path().join("bindings.rs"), scratch.path().join("check"));
    bindgen::builder()
        .header_contents("all.h", "#include <ggml-backend-impl.h>\n#include <ggml-impl.h>")
        .clang_args(["include", "src"].map(|folder| format!("-I{}", ggml.join(folder).display())))
        .clang_args(defines)
        .allowlist_item("(ggml|GGML)_.*")
        .prepend_enum_name(false)
        .formatter(bindgen::Formatter::None)
        .generate()
        .unwrap()
        .write_to_file(&bindings)
        .unwrap();
    run(Command::new("rustc")
        .args(["--edition", "2024", "tests/hosts/abi_check.rs", "-o"])
        .arg(&program)
        .env("BINDINGS", bindings)
        .current_dir(repository()));
    run(&mut Command::new(program))
}

#[test]
fn declarations_match_ggml_1_0_in_every_constant() {
    let Some(llama) = tools::find("llama-1.0-source") else { return };
    assert_eq!(check(&llama.join("ggml"), &[]).lines(), ["layout 1.0"]);
}

#[test]
fn declarations_match_ggml_0_15_with_longer_names() {
    let Some(ggml) = tools::find("ggml-0.15-source") else { return };
    assert_eq!(check(&ggml, &["-DGGML_MAX_NAME=160"]).lines()[0], "layout 0.12 to 0.25");
}

#[test]
fn declarations_match_ggml_0_9() {
    let Some(ggml) = tools::find("ggml-0.9-source") else { return };
    assert_eq!(check(&ggml, &[]).lines()[0], "layout 0.9");
}
