//! Compiled kernels on disk. The cache only saves time, so no failure here is an error.
//!
//! An entry is the code followed by a digest of its key and the code. It appears by rename, so other processes
//! see all of it or none, and one that is damaged all the same fails its digest and is compiled again.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Once;

use super::{DIGEST_LENGTH, digest};
use crate::os;

pub(super) struct Cache {
    folder: PathBuf,
    warning: Once,
}

impl Cache {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, warning: Once::new() }
    }

    pub fn read(&self, key: &str) -> Option<Vec<u8>> {
        let mut code = fs::read(self.path(key)).ok()?;
        let stored = code.split_off(code.len().checked_sub(DIGEST_LENGTH)?);
        (stored == digest([key.as_bytes(), &code]).as_bytes()).then_some(code)
    }

    pub fn write(&self, key: &str, code: &[u8]) {
        if let Err(error) = self.publish(key, code) {
            self.warning.call_once(|| {
                log::warn!("cannot keep compiled kernels in {}: {error}", self.folder.display());
            });
        }
    }

    fn publish(&self, key: &str, code: &[u8]) -> io::Result<()> {
        os::create_private_folder(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(code)?;
        file.write_all(digest([key.as_bytes(), code]).as_bytes())?;
        file.persist(self.path(key))?;
        Ok(())
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{key}.kernel"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_entry_under_its_own_key_is_read() {
        let home = tempfile::tempdir().unwrap();
        let cache = Cache::new(home.path().join("not/yet/there"));
        assert_eq!(cache.read("key"), None);
        cache.write("key", b"code");
        assert_eq!(cache.read("key").unwrap(), b"code");
        assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 1);

        let whole = fs::read(cache.path("key")).unwrap();
        fs::write(cache.path("other"), &whole).unwrap();
        assert_eq!(cache.read("other"), None);
        let changed = [b"C", &whole[1..]].concat();
        for damaged in [&whole[..0], &whole[..3], &whole[..whole.len() - 1], &changed] {
            fs::write(cache.path("key"), damaged).unwrap();
            assert_eq!(cache.read("key"), None);
        }
        cache.write("key", b"code");
        assert_eq!(cache.read("key").unwrap(), b"code");
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_an_empty_cache() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache::new(file.path().join("folder"));
        cache.write("key", b"code");
        assert_eq!(cache.read("key"), None);
    }
}
