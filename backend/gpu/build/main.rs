//! Embeds every file under `kernels/`, so that adding a kernel needs no list, and declares the kernels' arguments in Rust.

mod args;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let [root, out] = ["CARGO_MANIFEST_DIR", "OUT_DIR"]
        .map(|name| PathBuf::from(env::var_os(name).expect("cargo sets it")));
    let root = root.join("kernels");
    println!("cargo::rerun-if-changed=kernels");
    let mut files = Vec::new();
    collect(&root, &mut files)?;
    files.sort();
    let texts = files.iter().map(fs::read_to_string).collect::<Result<Vec<_>, _>>()?;
    let args::Declarations { rust, checks } = args::declare(&texts).map_err(io::Error::other)?;
    let mut table = String::from("&[\n");
    for (file, checks) in files.iter().zip(checks) {
        let name = file.strip_prefix(&root).expect("it was found there").to_string_lossy().replace('\\', "/");
        writeln!(table, "({name:?}, concat!(include_str!({file:?}), {checks:?})),")
            .expect("a string takes any write");
    }
    fs::write(out.join("kernels.rs"), table + "]")?;
    fs::write(out.join("args.rs"), rust)
}

fn collect(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            collect(&path, files)?;
        } else if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
            files.push(path);
        }
    }
    Ok(())
}
