//! What depends on the operating system.

use std::io;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

/// The plugin's file name.
pub const PLUGIN: &str = "libggml_gyre.so";

/// A path at which a program opens its standard input afresh, even for writing, and even if that file has no name.
pub const STANDARD_INPUT: &str = "/proc/self/fd/0";

/// A file that holds nothing.
pub const EMPTY_FILE: &str = "/dev/null";

/// Makes `link` a symbolic link to `file`.
pub fn link(file: &Path, link: &Path) -> io::Result<()> {
    symlink(file, link)
}

/// Becomes `command`, so that its signals, terminal and exit status are the caller's. Returns only on failure.
pub fn become_process(command: &mut Command) -> io::Error {
    command.exec()
}
