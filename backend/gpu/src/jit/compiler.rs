//! Compiling one kernel with NVRTC or hiprtc.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use super::*;
use crate::arch::Vendor;
use crate::os::Library;
use crate::vendor::compiler::{ComgrApi, CompilerApi, NvrtcTargetApi};
use crate::vendor::{Handle, Status, search};

/// A run-time compiler that serves one target. It needs no GPU.
pub struct Compiler {
    api: CompilerApi,
    target: Target,
    version: (c_int, c_int),
    /// The level of the PTX that it makes, if it is too old to make machine code for the target.
    ptx_level: Option<u32>,
    /// The libraries that do the work, the first being NVRTC or hiprtc.
    files: Vec<PathBuf>,
}

impl Compiler {
    /// The first compiler that knows `target`.
    pub fn find(target: &Target, search: &Search) -> Result<Self, CodeError> {
        Self::find_first(target, search, false)
    }

    /// The same, or else an NVRTC from before the card. That makes PTX, which the card's driver compiles.
    pub fn find_for_card(target: &Target, search: &Search) -> Result<Self, CodeError> {
        Self::find(target, search).or_else(|error| match target.vendor() {
            Vendor::Nvidia => Self::find_first(target, search, true),
            Vendor::Amd => Err(error),
        })
    }

    fn find_first(target: &Target, search: &Search, takes_ptx: bool) -> Result<Self, CodeError> {
        let wanted = match target.vendor() {
            Vendor::Nvidia => search::NVRTC,
            Vendor::Amd => search::HIPRTC,
        };
        search
            .find(wanted, |library| Self::open(library, target, search, takes_ptx))
            .map_err(|reason| CodeError::NoCompiler { target: target.clone(), reason: reason.to_string() })
    }

    fn open(library: &Library, target: &Target, search: &Search, takes_ptx: bool) -> Result<Self, String> {
        let mut api = CompilerApi::load(library, target.vendor())?;
        let mut version = (0, 0);
        // SAFETY: both pointers are to live integers.
        succeeded(unsafe { (api.version)(&mut version.0, &mut version.1) })?;
        let file = os::file_of(api.version as usize).unwrap_or_default();
        let mut files = vec![file.clone()];
        let mut ptx_level = None;
        let known = match target.compute_capability() {
            Some(capability) => {
                // NVRTC asks the loader for this by name, and a wheel's folder is not on the loader's path.
                let builtins =
                    os::library_name("nvrtc-builtins", Some(&format!("{}.{}", version.0, version.1)));
                let _ = Library::open(&file.with_file_name(builtins));
                let nvrtc = NvrtcTargetApi::load(library, Vendor::Nvidia)?;
                let levels = nvrtc_levels(&nvrtc)?;
                if takes_ptx {
                    // A generation's first level has all that kernels ask of it, and is never renumbered.
                    ptx_level =
                        levels.iter().copied().filter(|&level| level % 10 == 0 && level < capability).max();
                    (api.code_size, api.code) = (nvrtc.ptx_size, nvrtc.ptx);
                    ptx_level.is_some()
                } else {
                    levels.contains(&capability)
                }
            }
            // hiprtc crashes on a target that it does not know, so ask the library behind it first.
            None => {
                let comgr = search.clone().beside(Some(&file));
                let comgr = comgr.find(search::COMGR, |library| ComgrApi::load(library, Vendor::Amd));
                let comgr = comgr.map_err(|reason| reason.to_string())?;
                files.extend(os::file_of(comgr.count as usize));
                comgr_targets(&comgr)?.contains(target)
            }
        };
        if !known {
            return Err(format!("it does not know {target}"));
        }
        Ok(Self { api, target: target.clone(), version, ptx_level, files })
    }

    /// What it compiles for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// NVRTC's major version. No driver of an earlier one loads its code.
    pub(super) fn cuda_release(&self) -> Option<u32> {
        (self.target.vendor() == Vendor::Nvidia).then_some(self.version.0.cast_unsigned())
    }

    /// Its name and file, for people.
    pub fn describe(&self) -> String {
        let (major, minor) = self.version;
        match self.target.vendor() {
            Vendor::Nvidia => {
                let through = self.ptx_level.map(|level| format!(", through PTX for compute_{level}"));
                format!("NVRTC {major}.{minor} ({}){}", self.files[0].display(), through.unwrap_or_default())
            }
            // hiprtc reports one version in every release.
            Vendor::Amd => format!("hiprtc ({})", self.files[0].display()),
        }
    }

    fn options(&self, kernel: &Kernel) -> Vec<String> {
        let mut options = options(&self.target, &kernel.defines);
        let formats: u64 = kernel.formats.iter().map(|dtype| 1 << dtype.id()).sum();
        options.push(format!("-DFORMATS={formats}ull"));
        if let Some(level) = self.ptx_level {
            options[0] = format!("--gpu-architecture=compute_{level}");
        }
        options
    }

    /// Changes with anything that could change what [`Self::compile`] returns.
    pub(super) fn fingerprint(&self, sources: &Sources, kernel: &Kernel) -> String {
        let path = source_path(kernel);
        let mut parts = self.options(kernel);
        parts.push(format!("{:?}", self.version));
        parts.extend(self.files.iter().map(|file| build_of(file)));
        let texts = [&path, sources.of(kernel).unwrap_or_default(), sources.headers_digest()];
        digest(parts.iter().map(String::as_str).chain(texts))
    }

    /// A cubin, PTX with its terminator, or an AMD code object. The compilers want a deep stack, which [`super::in_parallel`] gives.
    pub(super) fn compile(&self, sources: &Sources, kernel: &Kernel) -> Result<Vec<u8>, CodeError> {
        let compiled = Program::create(&self.api, sources, kernel)
            .and_then(|program| program.compile(&self.options(kernel)));
        compiled.map_err(|log| CodeError::Compile { kernel: kernel.name(), target: self.target.clone(), log })
    }
}

/// The compiler's options, the architecture first. Results must match the CPU's to the bit, so the arithmetic is plain IEEE.
pub(super) fn options(target: &Target, defines: &[(&str, u32)]) -> Vec<String> {
    let (architecture, flags): (_, &[&str]) = match target.vendor() {
        Vendor::Nvidia => (
            "--gpu-architecture",
            // By default NVRTC raises the stack limit of the whole process while it works.
            &[
                "--std=c++17",
                "--fmad=false",
                "--prec-div=true",
                "--prec-sqrt=true",
                "--ftz=false",
                "--modify-stack-limit=false",
            ],
        ),
        Vendor::Amd => (
            "--offload-arch",
            &[
                "-std=c++17",
                "-O3",
                // Kernels write shared memory as one type and read it as another.
                "-fno-strict-aliasing",
                "-ffp-contract=off",
                "-fhip-fp32-correctly-rounded-divide-sqrt",
                "-fno-gpu-flush-denormals-to-zero",
            ],
        ),
    };
    let features =
        [("GYRE_HIP", u32::from(target.vendor() == Vendor::Amd)), ("GYRE_SM", target.compiled_level())];
    let mut options = vec![format!("{architecture}={target}")];
    options.extend(flags.iter().map(ToString::to_string));
    options.extend(
        features
            .iter()
            .chain(&target.compiled_caps().macros())
            .chain(defines)
            .map(|(name, value)| format!("-D{name}={value}")),
    );
    options
}

/// The name that the compiler gives the source in its messages.
fn source_path(kernel: &Kernel) -> String {
    format!("{}.cu", kernel.file)
}

/// Tells builds of a library apart, which its version does not: the name behind its links, and its size.
pub(crate) fn build_of(library: &Path) -> String {
    let file = fs::canonicalize(library).unwrap_or_default();
    format!("{:?} {:?}", file.file_name(), fs::metadata(&file).map(|metadata| metadata.len()).ok())
}

fn nvrtc_levels(api: &NvrtcTargetApi) -> Result<Vec<u32>, String> {
    let mut count = 0;
    // SAFETY: the first call gives the number of levels that the second writes.
    unsafe {
        succeeded((api.count)(&mut count))?;
        let mut levels = vec![0; count.try_into().unwrap_or(0)];
        succeeded((api.levels)(levels.as_mut_ptr()))?;
        Ok(levels.into_iter().map(c_int::cast_unsigned).collect())
    }
}

fn comgr_targets(api: &ComgrApi) -> Result<Vec<Target>, String> {
    let mut count = 0;
    // SAFETY: the pointer is to a live integer.
    succeeded(unsafe { (api.count)(&mut count) })?;
    let target_at = |index| {
        let mut name = ptr::null();
        // SAFETY: the index is below the count, and on success the name is a static string.
        let name = unsafe { ((api.name)(index, &mut name) == 0).then(|| CStr::from_ptr(name)) }?;
        name.to_str().ok()?.split_once("--")?.1.parse().ok()
    };
    Ok((0..count).filter_map(target_at).collect())
}

fn succeeded(status: Status) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("the compiler returned status {status}")) }
}

/// A list of strings as C takes it.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(strings: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let owners: Vec<_> = strings
            .into_iter()
            .map(CString::new)
            .collect::<Result<_, _>>()
            .map_err(|error| error.to_string())?;
        Ok(Self { pointers: owners.iter().map(|owner| owner.as_ptr()).collect(), _owners: owners })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }
}

struct Program<'a> {
    api: &'a CompilerApi,
    handle: Handle,
}

impl<'a> Program<'a> {
    fn create(api: &'a CompilerApi, sources: &Sources, kernel: &Kernel) -> Result<Self, String> {
        let path = source_path(kernel);
        let main = CStrings::new([sources.of(kernel).ok_or_else(|| format!("there is no {path}"))?, &path])?;
        let names = CStrings::new(sources.headers().map(|(name, _)| name))?;
        let texts = CStrings::new(sources.headers().map(|(_, text)| text))?;
        let mut handle = ptr::null_mut();
        // SAFETY: the strings outlive the call, which copies them, and both lists have `count` entries.
        succeeded(unsafe {
            let (text, name) = (main.pointers[0], main.pointers[1]);
            (api.create)(
                &mut handle,
                text,
                name,
                names.count(),
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            )
        })?;
        Ok(Self { api, handle })
    }

    fn compile(&self, options: &[String]) -> Result<Vec<u8>, String> {
        let options = CStrings::new(options.iter().map(String::as_str))?;
        // SAFETY: the program is live, and the list has `count` entries.
        let compiled =
            succeeded(unsafe { (self.api.compile)(self.handle, options.count(), options.pointers.as_ptr()) });
        let log = self.output(self.api.log_size, self.api.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end_matches(['\0', '\n']);
        compiled.map_err(|status| format!("{status}\n{log}"))?;
        if !log.is_empty() {
            log::debug!("the compiler says: {log}");
        }
        self.output(self.api.code_size, self.api.code)
    }

    fn output(
        &self,
        size: unsafe extern "C" fn(Handle, *mut usize) -> Status,
        copy: unsafe extern "C" fn(Handle, *mut c_char) -> Status,
    ) -> Result<Vec<u8>, String> {
        let mut bytes = 0;
        // SAFETY: the program is live, and `copy` writes the bytes that `size` announced. The one more is for
        // a terminator that the size may not count.
        unsafe {
            succeeded(size(self.handle, &mut bytes))?;
            let mut output = vec![0_u8; bytes + 1];
            succeeded(copy(self.handle, output.as_mut_ptr().cast()))?;
            output.truncate(bytes);
            Ok(output)
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is live, and is not used again.
        unsafe { (self.api.destroy)(&mut self.handle) };
    }
}
