//! Compiled kernels on disk. The cache only saves time, so no failure here is an error.
//!
//! An entry is the code followed by a digest of its key and the code. It appears by rename, so other processes
//! see all of it or none, and one that is damaged all the same fails its digest and is compiled again.

#[cfg(test)]
mod tests;

use std::io::Write;
use std::time::{Duration, SystemTime};

use super::*;

/// Some thousands of kernels. Each new release, compiler and generated kernel adds to them.
const MAX_BYTES: u64 = 256 << 20;
/// A write takes milliseconds, so one that began this long ago was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
const ENTRY: &str = ".kernel";
const PARTIAL: &str = ".partial";

pub(super) struct Cache {
    /// None for a user with no home.
    folder: Option<PathBuf>,
    max_bytes: u64,
    warning: Once,
}

impl Cache {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, max_bytes: MAX_BYTES, warning: Once::new() }
    }

    pub fn read(&self, key: &str) -> Option<Vec<u8>> {
        let (file, mut code) = read_trusted(&entry(self.folder.as_ref()?, key)).ok()?;
        // Its time says when it was last used.
        _ = file.set_modified(SystemTime::now());
        let stored = code.split_off(code.len().checked_sub(DIGEST_LENGTH)?);
        (stored == digest([key.as_bytes(), &code]).as_bytes()).then_some(code)
    }

    /// `key` is a digest.
    pub fn write(&self, key: &str, code: &[u8]) {
        let why = match &self.folder {
            None => "there is no home folder".into(),
            Some(folder) => match publish(folder, key, code) {
                Ok(()) => return,
                Err(error) => format!("{}: {error}", folder.display()),
            },
        };
        self.warning.call_once(|| {
            log::warn!("cannot keep compiled kernels ({why}); GYRE_CACHE_DIR may name another folder");
        });
    }

    /// Removes what killed processes left, and the entries unused longest until the rest fit.
    pub fn trim(&self) {
        let is_ours = |folder: &&PathBuf| fs::metadata(folder).is_ok_and(|it| !os::others_can_write(&it));
        let Some(folder) = self.folder.as_ref().filter(is_ours) else { return };
        // Other processes may be trimming too, so any file may be gone already.
        for (used, _, path) in files(folder, PARTIAL) {
            if used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER) {
                _ = fs::remove_file(path);
            }
        }
        let mut entries = files(folder, ENTRY);
        entries.sort_unstable();
        let mut total = 0;
        for (_, bytes, path) in entries.into_iter().rev() {
            total += bytes;
            if total > self.max_bytes {
                _ = fs::remove_file(path);
            }
        }
    }
}

fn entry(folder: &Path, key: &str) -> PathBuf {
    folder.join(format!("{key}{ENTRY}"))
}

fn publish(folder: &Path, key: &str, code: &[u8]) -> io::Result<()> {
    os::create_private_folder(folder)?;
    check_trust(Path::new("it"), &fs::metadata(folder)?)?;
    let mut file = tempfile::Builder::new().prefix(key).suffix(PARTIAL).tempfile_in(folder)?;
    file.write_all(code)?;
    file.write_all(digest([key.as_bytes(), code]).as_bytes())?;
    file.persist(entry(folder, key))?;
    Ok(())
}

/// The time, size and path of our files with `ending`. The user may keep others in the folder.
fn files(folder: &Path, ending: &str) -> Vec<(SystemTime, u64, PathBuf)> {
    let describe = |path: PathBuf| {
        let key = path.file_name()?.to_str()?.strip_suffix(ending)?.get(..DIGEST_LENGTH)?;
        let metadata = key.bytes().all(|byte| byte.is_ascii_hexdigit()).then(|| fs::metadata(&path))?.ok()?;
        Some((metadata.modified().ok()?, metadata.len(), path))
    };
    os::children(folder, "").into_iter().filter_map(describe).collect()
}
