//! Compiled kernels on disk. The cache only saves time, so no failure to keep or find one is an error.
//!
//! An entry is the code followed by a digest of its key and the code. It appears by rename, so other processes
//! see all of it or none, and one that is damaged all the same fails its digest and is compiled again.
//! The verdicts of first-use checks are stored in the same way. So are the results of `gyre tune`, which are never evicted.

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
const VERDICT: &str = ".verdict";
const TUNED: &str = ".tuned";
const PARTIAL: &str = ".partial";

pub(crate) struct Cache {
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
        read(&entry(self.folder.as_ref()?, key), key)
    }

    pub fn read_verdict(&self, key: &str) -> Option<Vec<u8>> {
        read(&verdict(self.folder.as_ref()?, key), key)
    }

    /// `key` is a digest. A verdict that cannot be kept is reached again at the next start.
    pub fn write_verdict(&self, key: &str, contents: &[u8]) {
        if let Some(folder) = &self.folder {
            _ = publish(folder, key, contents, &verdict(folder, key));
        }
    }

    /// Runs `work`, which may crash or hang, unless an earlier process ended inside the work for `key`.
    ///
    /// A file says that the work has started, and its lock says that the process is alive. Without that file, or while
    /// another process has it, the work just runs.
    pub fn unless_fatal<T>(&self, key: &str, work: impl FnOnce() -> T) -> Option<T> {
        let claim = |folder: &PathBuf| {
            let path = verdict(folder, &format!("{key}-started"));
            os::create_private_folder(folder).ok()?;
            check_trust(folder, &fs::metadata(folder).ok()?).ok()?;
            let file = File::options().create(true).write(true).truncate(false).open(&path).ok()?;
            file.try_lock().ok().map(|()| (file, path))
        };
        let Some((file, path)) = self.folder.as_ref().and_then(claim) else { return Some(work()) };
        let was_fatal = file.metadata().is_ok_and(|it| it.len() > 0);
        _ = file.set_len(1);
        let result = (!was_fatal).then(work);
        // Another process may have opened it already.
        _ = file.set_len(0).and_then(|()| fs::remove_file(path));
        result
    }

    /// `key` is a digest.
    pub fn write(&self, key: &str, code: &[u8]) {
        let why = match &self.folder {
            None => "there is no home folder".into(),
            Some(folder) => match publish(folder, key, code, &entry(folder, key)) {
                Ok(()) => return,
                Err(error) => format!("{}: {error}", folder.display()),
            },
        };
        self.warning.call_once(|| {
            log::warn!("cannot keep compiled kernels ({why}); GYRE_CACHE_DIR may name another folder");
        });
    }

    /// None if there are no such results. An error names the file.
    pub fn read_tuned(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let Some(path) = self.existing_tuned(key) else { return Ok(None) };
        let problem = |what: String| io::Error::other(format!("{} {what}", path.display()));
        let (_, bytes) = read_trusted(&path).map_err(|error| problem(format!("cannot be used ({error})")))?;
        checked(key, bytes).map(Some).ok_or_else(|| problem("is damaged".into()))
    }

    /// Returns the file. `key` is a digest.
    pub fn write_tuned(&self, key: &str, results: &[u8]) -> io::Result<PathBuf> {
        let folder = self.folder.as_ref().ok_or_else(|| io::Error::other("there is no home folder"))?;
        let path = tuned(folder, key);
        publish(folder, key, results, &path).map_err(at(folder)).map(|()| path)
    }

    /// Returns whether there was a file.
    pub fn remove_tuned(&self, key: &str) -> io::Result<bool> {
        let Some(path) = self.existing_tuned(key) else { return Ok(false) };
        fs::remove_file(&path).map_err(at(&path)).map(|()| true)
    }

    fn existing_tuned(&self, key: &str) -> Option<PathBuf> {
        Some(tuned(self.folder.as_ref()?, key)).filter(|path| path.is_file())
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
        let mut entries = [files(folder, ENTRY), files(folder, VERDICT)].concat();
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

fn verdict(folder: &Path, key: &str) -> PathBuf {
    folder.join(format!("{key}{VERDICT}"))
}

fn tuned(folder: &Path, key: &str) -> PathBuf {
    folder.join(format!("{key}{TUNED}"))
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn read(path: &Path, key: &str) -> Option<Vec<u8>> {
    let (file, bytes) = read_trusted(path).ok()?;
    // Its time says when it was last used.
    _ = file.set_modified(SystemTime::now());
    checked(key, bytes)
}

/// What was published as `bytes`, if it matches its digest.
fn checked(key: &str, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
    let stored = bytes.split_off(bytes.len().checked_sub(DIGEST_LENGTH)?);
    (stored == digest([key.as_bytes(), &bytes]).as_bytes()).then_some(bytes)
}

fn publish(folder: &Path, key: &str, contents: &[u8], path: &Path) -> io::Result<()> {
    os::create_private_folder(folder)?;
    check_trust(Path::new("it"), &fs::metadata(folder)?)?;
    let mut file = tempfile::Builder::new().prefix(key).suffix(PARTIAL).tempfile_in(folder)?;
    file.write_all(contents)?;
    file.write_all(digest([key.as_bytes(), contents]).as_bytes())?;
    file.persist(path)?;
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
