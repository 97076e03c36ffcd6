//! Reads cubins and AMD code objects with the vendors' disassemblers. The compile tests share this file.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Every architecture that CI compiles for.
pub const TARGETS: [&str; 15] = [
    "sm_61", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_120", "sm_121", "gfx906", "gfx90a", "gfx942",
    "gfx1030", "gfx1100", "gfx1151", "gfx1201",
];

/// The pinned tool that has the compiler and the disassembler for `target`.
pub fn toolchain(target: &str) -> &'static str {
    if target.starts_with("gfx") { "rocm-6.3" } else { "cuda-12.9" }
}

/// One function's machine code.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Function {
    /// The instructions with their encodings, which on NVIDIA also hold the scheduling.
    pub lines: Vec<String>,
    /// Registers, shared memory, stack and so on, under the vendor's own names. Empty for a non-entry.
    pub resources: BTreeMap<String, u64>,
}

/// What `program` prints of `file`. `tools` is the folder of a [`toolchain`].
pub fn listing(tools: &Path, program: &str, options: &[&str], file: &Path) -> Result<String> {
    let bin = tools.join("bin");
    // cuobjdump starts nvdisasm, which it finds on the path.
    let output = Command::new(bin.join(program)).env("PATH", &bin).args(options).arg(file).output();
    let output = output.with_context(|| format!("cannot start {program} in {}", bin.display()))?;
    ensure!(
        output.status.success(),
        "{program} {}: {}",
        file.display(),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// The functions in a code object, by name. `tools` is the folder of its [`toolchain`].
pub fn disassemble(tools: &Path, file: &Path) -> Result<BTreeMap<String, Function>> {
    let run = |program: &str, options: &[&str]| listing(tools, program, options, file);
    let functions = if file.extension().is_some_and(|extension| extension == "cubin") {
        parse_nvidia(&run("cuobjdump", &["-sass"])?, &run("cuobjdump", &["-res-usage"])?)
    } else {
        parse_amd(&run("llvm-objdump", &["-d", "--no-leading-addr"])?, &run("llvm-readelf", &["--notes"])?)
    };
    let is_whole = |function: &Function| !function.lines.is_empty() && !function.resources.is_empty();
    ensure!(functions.values().any(is_whole), "found no kernel in the listing of {}", file.display());
    Ok(functions)
}

/// `listing` is from `cuobjdump -sass`, and `usage` from `cuobjdump -res-usage`.
pub fn parse_nvidia(listing: &str, usage: &str) -> BTreeMap<String, Function> {
    let mut functions = BTreeMap::new();
    for section in listing.split("Function : ").skip(1) {
        let (name, body) = section.split_once('\n').unwrap_or_default();
        // A line is `/*address*/ instruction ; /* encoding */`, or more of the encoding alone.
        let code = body.lines().map(str::trim).filter(|line| line.starts_with("/*"));
        let lines = code.map(|line| {
            if line.starts_with("/* ") { line } else { line.split_once("*/").unwrap_or_default().1 }
        });
        functions.insert(
            name.trim().to_owned(),
            Function { lines: lines.map(squeeze).collect(), ..Function::default() },
        );
    }
    for section in usage.split(" Function ").skip(1) {
        let (name, figures) = section.split_once(":\n").unwrap_or_default();
        functions.entry(name.to_owned()).or_default().resources =
            figures.split_whitespace().filter_map(figure).collect();
    }
    functions
}

fn parse_amd(listing: &str, notes: &str) -> BTreeMap<String, Function> {
    let mut functions = BTreeMap::new();
    for section in listing.split("\n<").skip(1) {
        let (name, body) = section.split_once(">:\n").unwrap_or_default();
        // A line is `instruction // address: encoding`.
        let code = body.lines().filter_map(|line| line.split_once("//"));
        let lines = code.map(|(text, rest)| {
            squeeze(&format!("{text} // {}", rest.split_once(':').unwrap_or_default().1))
        });
        functions.insert(name.to_owned(), Function { lines: lines.collect(), ..Function::default() });
    }
    // The notes are YAML: a list of kernels, whose own keys are indented by four.
    for section in notes.split("\n  - .").skip(1) {
        let keys = section.lines().filter_map(|line| line.strip_prefix("    ."));
        if let Some(name) = keys.clone().find_map(|key| key.strip_prefix("name:")) {
            functions.entry(name.trim().to_owned()).or_default().resources =
                keys.filter_map(figure).collect();
        }
    }
    functions
}

/// `name: number`.
fn figure(text: &str) -> Option<(String, u64)> {
    let (name, value) = text.split_once(':')?;
    Some((name.to_owned(), value.trim().parse().ok()?))
}

fn squeeze(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
