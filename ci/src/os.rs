//! What depends on the operating system.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// Points `link` at `target` in one step, so that a reader sees either the old folder or the new one.
pub fn publish_link(target: &Path, link: &Path) -> io::Result<()> {
    if fs::read_link(link).is_ok_and(|current| current == target) {
        return Ok(());
    }
    if fs::symlink_metadata(link).is_ok_and(|entry| entry.is_dir()) {
        let message = format!("{} was not made by this command: move it away", link.display());
        return Err(io::Error::new(io::ErrorKind::AlreadyExists, message));
    }
    let fresh = link.with_added_extension(format!("{}.new", std::process::id()));
    std::os::unix::fs::symlink(target, &fresh)?;
    fs::rename(fresh, link)
}

/// The folder of a Python environment's programs.
pub fn python_programs(environment: &Path) -> PathBuf {
    environment.join("bin")
}
