//! What depends on the operating system: shared libraries, where vendors install them, and the user's folders.

pub mod machine;

use std::env;
use std::ffi::{CStr, OsStr, c_void};
use std::fs;
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use libloading::os::unix::{self, RTLD_LAZY, RTLD_LOCAL};

use crate::arch::Vendor;

/// A vendor's shared library. It is never unloaded: these libraries leave threads and exit handlers behind.
pub struct Library(ManuallyDrop<unix::Library>);

impl Library {
    /// Loads `name`, which is a path or a file name for the system's loader to find.
    pub fn open(name: &Path) -> Result<Self, String> {
        Self::open_with(name, 0)
    }

    /// The library of this file name, if the process has loaded it already.
    pub fn loaded(name: &str) -> Option<Self> {
        Self::open_with(Path::new(name), libc::RTLD_NOLOAD).ok()
    }

    fn open_with(name: &Path, flags: i32) -> Result<Self, String> {
        // SAFETY: only vendor libraries are named, and their initialisers ask nothing of the caller.
        unsafe { unix::Library::open(Some(name), RTLD_LAZY | RTLD_LOCAL | flags) }
            .map(|library| Self(ManuallyDrop::new(library)))
            .map_err(|error| {
                std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
            })
    }

    /// The function of this name.
    ///
    /// # Safety
    /// `F` must be a function pointer of the type that the library defines.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type, and the library stays loaded for good.
        unsafe { self.0.get::<F>(name) }
            .map(|symbol| *symbol)
            .map_err(|_| format!("it has no function {name}"))
    }
}

/// Has `handler` called when the process exits.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the C library calls the handler no later than when it unloads this code.
    unsafe { libc::atexit(handler) };
}

/// The file that the function at this address came from, as the loader names it.
pub fn file_of(function: usize) -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: dladdr takes any address and fills `info`, for which zeros are valid too. The name is the
    // loader's own string, which lives as long as the library.
    let name = unsafe {
        libc::dladdr(function as *const c_void, info.as_mut_ptr());
        CStr::from_ptr(info.assume_init().dli_fname.as_ref()?)
    };
    Some(PathBuf::from(OsStr::from_bytes(name.to_bytes())))
}

/// The file name of library `stem` at an ABI version, or with none.
pub fn library_name(stem: &str, version: Option<&str>) -> String {
    version.map_or_else(|| format!("lib{stem}.so"), |version| format!("lib{stem}.so.{version}"))
}

/// The library folders of the toolkit that the vendor's own variables name.
pub fn named_folders(vendor: Vendor) -> Vec<PathBuf> {
    let variables = match vendor {
        Vendor::Nvidia => ["CUDA_PATH", "CUDA_HOME"],
        Vendor::Amd => ["ROCM_PATH", "HIP_PATH"],
    };
    variables.into_iter().filter_map(folder_variable).flat_map(|root| toolkit_folders(&root)).collect()
}

/// The library folders of the usual installations, conda's and Python wheels' included.
pub fn usual_folders(vendor: Vendor) -> Vec<PathBuf> {
    let (parent, prefix) = match vendor {
        Vendor::Nvidia => ("/usr/local", "cuda"),
        Vendor::Amd => ("/opt", "rocm"),
    };
    let mut roots = vec![Path::new(parent).join(prefix)];
    roots.extend(children(Path::new(parent), &format!("{prefix}-")));
    roots.extend(folder_variable("CONDA_PREFIX"));
    let mut folders: Vec<_> = roots.iter().flat_map(|root| toolkit_folders(root)).collect();
    folders.extend(python_prefixes().iter().flat_map(|prefix| wheel_folders(vendor, prefix)));
    folders
}

/// The folders of the installation that holds `library`: its own, then those of the wheels that go with it.
pub fn folders_beside(library: &Path) -> Vec<PathBuf> {
    let packages = library.ancestors().nth(3);
    let wheels = packages.into_iter().flat_map(|packages| children(packages, "_rocm_sdk_libraries"));
    library.parent().map(Path::to_owned).into_iter().chain(wheels.map(|wheel| wheel.join("lib"))).collect()
}

fn toolkit_folders(root: &Path) -> Vec<PathBuf> {
    let mut folders = vec![root.join("lib64"), root.join("lib")];
    folders.extend(children(root, "core").iter().map(|core| core.join("lib")));
    folders
}

fn wheel_folders(vendor: Vendor, python_prefix: &Path) -> Vec<PathBuf> {
    let wheels: &[&str] = match vendor {
        Vendor::Nvidia => &["nvidia/cu13", "nvidia/cuda_nvrtc", "nvidia/cublas"],
        Vendor::Amd => &["_rocm_sdk_core"],
    };
    // Fedora and its kin put wheels with machine code in `lib64`.
    ["lib", "lib64"]
        .into_iter()
        .flat_map(|lib| children(&python_prefix.join(lib), "python3"))
        .flat_map(|python| [python.join("site-packages"), python.join("dist-packages")])
        .flat_map(|packages| wheels.iter().map(move |wheel| packages.join(wheel).join("lib")))
        .collect()
}

/// The active environments, the prefix of each Python on the search path, and pip's own two.
fn python_prefixes() -> Vec<PathBuf> {
    let mut prefixes: Vec<_> =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(folder_variable).collect();
    let path = env::var_os("PATH").unwrap_or_default();
    let with_python = env::split_paths(&path).filter(|bin| bin.is_absolute() && bin.join("python3").exists());
    prefixes.extend(with_python.filter_map(|bin| bin.parent().map(Path::to_owned)));
    prefixes.extend(folder_variable("HOME").map(|home| home.join(".local")));
    prefixes.push("/usr/local".into());
    prefixes
}

/// The entries of `folder` whose names start with `prefix`, last name first, which is mostly newest first.
pub fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes()))
        .map(|entry| entry.path())
        .collect();
    paths.sort_unstable_by(|a, b| b.cmp(a));
    paths
}

/// The folder that an environment variable names, unless it is unset or empty.
pub fn folder_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Where compiled kernels live unless the user says otherwise.
pub fn default_cache_folder() -> Option<PathBuf> {
    let absolute = |name| folder_variable(name).filter(|folder| folder.is_absolute());
    Some(absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?.join("gyre"))
}

/// Where an installation keeps its kernel bundles, if this code runs from a file in its `bin` or `lib`.
pub fn installed_bundle_folder() -> Option<PathBuf> {
    Some(own_file()?.parent()?.parent()?.join("share/gyre/kernels"))
}

/// The file that this code runs from.
fn own_file() -> Option<PathBuf> {
    // The kernel's name for the file, unlike the loader's, is absolute and has its links resolved.
    mapped_file(&fs::read("/proc/self/maps").ok()?, own_file as *const () as usize)
}

/// The file that is mapped at `address`. Each line of `maps` starts with a range, and may end with a path.
fn mapped_file(maps: &[u8], address: usize) -> Option<PathBuf> {
    maps.split(|&byte| byte == b'\n').find_map(|line| {
        let (fields, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
        let (start, end) = str::from_utf8(fields).ok()?.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&address).then(|| OsStr::from_bytes(path).into())
    })
}

/// Creates `folder` and its missing parents for this user alone.
pub fn create_private_folder(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Creates `folder` and its missing parents for all to read, and for this user alone to write.
pub(crate) fn create_public_folder(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o755).create(folder)
}

/// Removes the group's and others' permission to write `file`.
pub(crate) fn protect(file: &Path) -> io::Result<()> {
    fs::set_permissions(file, fs::Permissions::from_mode(fs::metadata(file)?.mode() & !0o022))
}

/// Whether a file or folder can be written by anyone but this user, root, and the owner of gyre's own file.
pub(crate) fn others_can_write(metadata: &fs::Metadata) -> bool {
    static INSTALLER: LazyLock<u32> =
        LazyLock::new(|| own_file().and_then(|file| fs::metadata(file).ok()).map_or(0, |file| file.uid()));
    // SAFETY: neither takes an argument, and neither can fail.
    let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
    !is_trusted([metadata.uid(), metadata.gid(), metadata.mode()], [user, group], *INSTALLER)
}

fn is_trusted([owner, group, mode]: [u32; 3], [user, users_group]: [u32; 2], installer: u32) -> bool {
    // Many systems give each user a group with the user's own number, and let it write all that the user makes.
    let is_private_group = group == 0 || group == users_group && group == user;
    [user, installer, 0].contains(&owner) && mode & 0o002 == 0 && (mode & 0o020 == 0 || is_private_group)
}

/// The bytes of the machine's memory that can be had without swapping.
pub(crate) fn available_memory() -> Option<usize> {
    available_in(&fs::read_to_string("/proc/meminfo").ok()?)
}

/// If huge pages are reserved, ggml-cuda reports the free ones. This does too, so that hosts get the same answer from
/// both.
fn available_in(meminfo: &str) -> Option<usize> {
    let number = |key: &str| {
        let value = meminfo.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
        value.split_whitespace().next()?.parse::<usize>().ok()
    };
    let kibibytes = match number("HugePages_Total") {
        Some(1..) => number("HugePages_Free")?.checked_mul(number("Hugepagesize")?)?,
        _ => number("MemAvailable")?,
    };
    kibibytes.checked_mul(1024).filter(|&bytes| bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_no_other_user_can_write_is_trusted() {
        let trusts = |file| is_trusted(file, [1000, 1000], 500);
        for file in [[1000, 100, 0o755], [1000, 1000, 0o775], [0, 0, 0o755], [500, 500, 0o644]] {
            assert!(trusts(file), "{file:?}");
        }
        for file in [[1001, 1000, 0o700], [1000, 100, 0o775], [1000, 1000, 0o757], [0, 0, 0o1777]] {
            assert!(!trusts(file), "{file:?}");
        }
        assert!(!is_trusted([1000, 100, 0o770], [1000, 100], 0), "a group that all users are in");
    }

    #[test]
    fn available_memory_counts_the_page_cache_or_else_the_huge_pages() {
        let meminfo = |total: usize, free: usize| {
            let usual = "MemFree:    10 kB\nMemAvailable:   700 kB\nHugepagesize:  2048 kB\n";
            available_in(&format!("{usual}HugePages_Total:  {total}\nHugePages_Free:  {free}\n"))
        };
        assert_eq!([meminfo(0, 0), meminfo(8, 3), meminfo(8, 0)], [Some(700 << 10), Some(6 << 20), None]);
    }

    #[test]
    fn wheels_are_found_in_lib64() {
        let prefix = tempfile::tempdir().unwrap();
        let nvrtc = prefix.path().join("lib64/python3.13/site-packages/nvidia/cuda_nvrtc/lib");
        fs::create_dir_all(&nvrtc).unwrap();
        assert!(wheel_folders(Vendor::Nvidia, prefix.path()).contains(&nvrtc));
    }

    #[test]
    fn a_rocm_wheel_leads_to_the_wheel_with_its_blas() {
        let prefix = tempfile::tempdir().unwrap();
        let packages = prefix.path().join("lib/python3.12/site-packages");
        let [core, blas] =
            ["_rocm_sdk_core/lib", "_rocm_sdk_libraries_gfx103X_all/lib"].map(|lib| packages.join(lib));
        fs::create_dir_all(&blas).unwrap();
        assert!(wheel_folders(Vendor::Amd, prefix.path()).contains(&core));
        assert_eq!(folders_beside(&core.join("libamdhip64.so.7")), [core, blas]);
    }
}
