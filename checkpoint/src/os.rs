//! What depends on the operating system: reading at an offset, and files that appear whole or not at all.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;
use tempfile::TempPath;

/// What any new file gets, less the user's mask.
const PERMISSIONS: u32 = 0o666;

pub fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

/// A part of what [`OsStr::as_encoded_bytes`] gave.
pub fn text(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}

/// Whether two paths lead to one file, by whatever links.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    identity(a).is_some_and(|a| identity(b) == Some(a))
}

/// A file that vanishes unless it is published, even if the process is killed.
pub struct AtomicFile {
    file: File,
    /// None on file systems that have files with no name.
    named: Option<(TempPath, Cleaner)>,
}

impl AtomicFile {
    /// Reserves `size` bytes beside `destination`, so that a disk without room says so at once.
    pub fn new(destination: &Path, size: u64) -> io::Result<Self> {
        let folder = folder_of(destination);
        let output = Self::nameless(folder).map_or_else(|| Self::named(folder), Ok)?;
        match rustix::fs::fallocate(&output.file, FallocateFlags::empty(), 0, size) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(error.into()),
            // Not every file system can reserve.
            _ => Ok(output),
        }
    }

    fn nameless(folder: &Path) -> Option<Self> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(PERMISSIONS)).ok()?);
        link_to(&file).exists().then_some(Self { file, named: None })
    }

    fn named(folder: &Path) -> io::Result<Self> {
        let (file, path) = hidden_name().tempfile_in(folder)?.into_parts();
        let cleaner = Cleaner::new(&path);
        Ok(Self { file, named: Some((path, cleaner)) })
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// Gives the file its name, once its bytes are on the disk.
    pub fn publish(self, destination: &Path, replace: bool) -> io::Result<()> {
        self.file.sync_all()?;
        let link = |name: &Path| {
            rustix::fs::linkat(CWD, link_to(&self.file), CWD, name, AtFlags::SYMLINK_FOLLOW)
                .map_err(io::Error::from)
        };
        match self.named {
            Some((path, _cleaner)) if replace => Ok(path.persist(destination)?),
            Some((path, _cleaner)) => Ok(path.persist_noclobber(destination)?),
            // A link cannot take another file's place, but a renaming can.
            None if replace => {
                Ok(hidden_name().make_in(folder_of(destination), link)?.persist(destination)?)
            }
            None => link(destination),
        }
    }
}

pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn link_to(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn hidden_name() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".gyre-").suffix(".partial").permissions(Permissions::from_mode(PERMISSIONS));
    builder
}

/// A shell that removes a file when its input closes, which happens however this process ends.
struct Cleaner(Option<Child>);

impl Cleaner {
    fn new(file: &Path) -> Self {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r line; rm -f -- "$0""#]).arg(file).stdin(Stdio::piped());
        // In a group of its own, it does not get the terminal's signals.
        Self(shell.process_group(0).spawn().ok())
    }
}

impl Drop for Cleaner {
    fn drop(&mut self) {
        // Waiting closes the input first.
        _ = self.0.as_mut().map(Child::wait);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn either_kind_of_file_replaces_only_when_asked_and_leaves_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let out = folder.path().join("out");
        for is_named in [false, true] {
            let publish = |text: &str, replace| {
                let output =
                    if is_named { AtomicFile::named(folder.path()) } else { AtomicFile::new(&out, 1) }
                        .unwrap();
                output.write_at(0, text.as_bytes()).unwrap();
                (output.publish(&out, replace).is_ok(), fs::read_to_string(&out).unwrap())
            };
            assert_eq!(publish("a", false), (true, "a".into()));
            assert_eq!(publish("b", false), (false, "a".into()));
            assert_eq!(publish("c", true), (true, "c".into()));
            fs::remove_file(&out).unwrap();
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        }
    }

    #[test]
    fn a_named_file_is_removed_when_its_owner_is_gone() {
        let folder = tempfile::tempdir().unwrap();
        let (path, cleaner) = AtomicFile::named(folder.path()).unwrap().named.unwrap();
        let path = path.keep().unwrap();
        assert!(path.exists());
        drop(cleaner);
        assert!(!path.exists());
    }
}
