//! Kernels compiled ahead of time, for machines with a driver and no compiler.
//!
//! A folder holds the bundles of any number of targets. Each is plain code objects, `KERNEL.TARGET.cubin` or
//! `KERNEL.TARGET.hsaco`, and the text file `TARGET.manifest`. Its first line ties the bundle to the source and
//! options that it was built from, and each other line is a code object's digest and file name, or NVRTC's release.

use std::collections::{BTreeSet, HashMap};

use super::compiler::options;
use super::*;
use crate::arch::Vendor;

/// Starts the line that gives the major version of the NVRTC which built a bundle.
const RELEASE_KEY: &str = "nvrtc ";

/// Compiles `kernels` into `folder`, and returns the path of each one's code object.
pub fn build(
    compiler: &Compiler,
    sources: &Sources,
    kernels: &[Kernel],
    folder: &Path,
) -> Result<Vec<PathBuf>, CodeError> {
    os::create_public_folder(folder).map_err(CodeError::file(folder))?;
    let binaries = in_parallel(kernels, |kernel| compiler.compile(sources, kernel))?;
    write(folder, compiler.target(), compiler.cuda_release(), sources, kernels.iter().zip(binaries))
}

fn write<'a>(
    folder: &Path,
    target: &Target,
    release: Option<u32>,
    sources: &Sources,
    binaries: impl IntoIterator<Item = (&'a Kernel, Vec<u8>)>,
) -> Result<Vec<PathBuf>, CodeError> {
    let mut manifest = heading(target, sources) + "\n";
    let mut paths = Vec::new();
    for (kernel, code) in binaries {
        let name = file_name(kernel, target);
        manifest += &format!("{} {name}\n", code_digest(kernel, &code));
        let path = folder.join(name);
        fs::write(&path, code).map_err(CodeError::file(&path))?;
        paths.push(path);
    }
    manifest.extend(release.map(|release| format!("{RELEASE_KEY}{release}\n")));
    let path = manifest_path(folder, target);
    fs::write(&path, manifest).and_then(|()| os::protect(&path)).map_err(CodeError::file(&path))?;
    Ok(paths)
}

/// The folder of bundles that was installed with this library, if it has one for `target`. They are built for a card's
/// full feature level, so a capped target has none.
pub(crate) fn installed(target: &Target) -> Option<PathBuf> {
    os::installed_bundle_folder()
        .filter(|folder| target.held_level().is_none() && manifest_path(folder, target).exists())
}

/// One target's bundle, known to be built from our source.
pub(super) struct Bundle {
    manifest: PathBuf,
    target: Target,
    /// By file name.
    digests: HashMap<String, String>,
}

impl Bundle {
    /// `driver` is the major version of the driver that is to load it.
    pub fn open(
        folder: &Path,
        target: &Target,
        driver: Option<u32>,
        sources: &Sources,
    ) -> Result<Self, CodeError> {
        let mut bundle =
            Self { manifest: manifest_path(folder, target), target: target.clone(), digests: HashMap::new() };
        // The manifest's digests authenticate the code objects.
        let (_, bytes) = read_trusted(&bundle.manifest)
            .map_err(|error| bundle.problem(format!("cannot be used: {error}")))?;
        let text = String::from_utf8_lossy(&bytes);
        let mut lines = text.lines();
        if lines.next() != Some(&heading(target, sources)) {
            return Err(bundle.problem(
                "is stale: it was built from other kernel source or for another feature level".into(),
            ));
        }
        let release = lines.clone().find_map(|line| line.strip_prefix(RELEASE_KEY)?.parse::<u32>().ok());
        if let Some((release, driver)) = release.zip(driver).filter(|(release, driver)| release > driver) {
            return Err(bundle
                .problem(format!("is from NVRTC {release}, which a driver for CUDA {driver} cannot load")));
        }
        let entries = lines.filter_map(|line| line.split_once(' '));
        bundle.digests = entries.map(|(digest, name)| (name.to_owned(), digest.to_owned())).collect();
        Ok(bundle)
    }

    pub fn manifest(&self) -> &Path {
        &self.manifest
    }

    /// Changes whenever any code object does.
    pub fn digest(&self) -> String {
        digest(BTreeSet::from_iter(self.digests.values()))
    }

    pub fn read(&self, kernel: &Kernel) -> Result<Vec<u8>, CodeError> {
        let name = file_name(kernel, &self.target);
        let expected = self.digests.get(&name).ok_or_else(|| self.problem(format!("lacks {name}")))?;
        let code = fs::read(self.manifest.with_file_name(&name))
            .map_err(|error| self.problem(format!("lists {name}, which cannot be read: {error}")))?;
        if code_digest(kernel, &code) != *expected {
            return Err(self.problem(format!("has a damaged {name}")));
        }
        Ok(code)
    }

    fn problem(&self, problem: String) -> CodeError {
        CodeError::Bundle { manifest: self.manifest.clone(), target: self.target.clone(), problem }
    }
}

fn heading(target: &Target, sources: &Sources) -> String {
    let origin = digest(options(target, &[]).into_iter().chain([sources.digest()]));
    format!("gyre-bundle-1 {target} {origin}")
}

/// Covers the defines' names as well, which a file name leaves out.
fn code_digest(kernel: &Kernel, code: &[u8]) -> String {
    digest(kernel.defines.iter().map(|(name, _)| name.as_bytes()).chain([code]))
}

fn manifest_path(folder: &Path, target: &Target) -> PathBuf {
    folder.join(format!("{target}.manifest"))
}

fn file_name(kernel: &Kernel, target: &Target) -> String {
    let extension = match target.vendor() {
        Vendor::Nvidia => "cubin",
        Vendor::Amd => "hsaco",
    };
    format!("{}.{target}.{extension}", kernel.name())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_bundle_gives_back_only_what_this_source_compiles_to() {
        let folder = tempfile::tempdir().unwrap();
        let target: Target = "sm_90a".parse().unwrap();
        let sources = Sources::new([("add.cu", "one")]);
        let kernel = |tile| Kernel::new("add", vec![("TILE", tile)]);
        let paths =
            write(folder.path(), &target, Some(13), &sources, [(&kernel(64), b"code".to_vec())]).unwrap();
        assert_eq!(paths, [folder.path().join("add-64.sm_90a.cubin")]);

        let read = |target: &Target, sources: &Sources, tile| {
            let code = Bundle::open(folder.path(), target, Some(13), sources)
                .and_then(|bundle| bundle.read(&kernel(tile)));
            code.map_err(|error| error.to_string())
        };
        assert_eq!(read(&target, &sources, 64).unwrap(), b"code");
        let for_an_older_driver = Bundle::open(folder.path(), &target, Some(12), &sources).err().unwrap();
        assert!(for_an_older_driver.to_string().contains("is from NVRTC 13"));
        assert!(read(&target, &sources, 32).unwrap_err().contains("lacks add-32.sm_90a.cubin"));
        assert!(read(&target, &Sources::new([("add.cu", "two")]), 64).unwrap_err().contains("is stale"));
        assert!(read(&target.clone().capped(Some(80)), &sources, 64).unwrap_err().contains("is stale"));
        assert!(read(&"sm_89".parse().unwrap(), &sources, 64).unwrap_err().contains("--arch sm_89"));
        for path in [folder.path(), &manifest_path(folder.path(), &target)] {
            let own = fs::metadata(path).unwrap().permissions();
            fs::set_permissions(path, fs::Permissions::from_mode(own.mode() | 0o002)).unwrap();
            let refusal = format!("other users can write {};", path.display());
            assert!(read(&target, &sources, 64).unwrap_err().contains(&refusal));
            fs::set_permissions(path, own).unwrap();
        }
        fs::write(&paths[0], "cod").unwrap();
        assert!(read(&target, &sources, 64).unwrap_err().contains("damaged add-64.sm_90a.cubin"));
    }
}
