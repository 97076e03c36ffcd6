//! The seeded models of `tests/hosts/synthetic.py`.

use std::path::PathBuf;
use std::process::Command;

use crate::tools::{self, repository};

/// Python that finds this checkout's packages, and llama.cpp's gguf module, as the released one lacks the newest types.
pub fn python() -> Option<Command> {
    let mut python = Command::new(tools::find("python")?.join("bin/python"));
    python.env("PYTHONPATH", tools::find("llama-1.0-source")?.join("gguf-py")).current_dir(repository());
    Some(python)
}

/// Writes `files`, whose names are `MODEL.TYPE.gguf`.
pub fn write(files: impl IntoIterator<Item = PathBuf>) -> Option<()> {
    let mut command = python()?;
    command.arg("tests/hosts/synthetic.py").arg(tools::find("llama-1.0")?.join("bin/libggml-base.so"));
    let output = command.args(files).output().expect("Python starts");
    assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&output.stderr));
    Some(())
}
