//! From a kernel's name to its machine code: out of a bundle, the disk cache or the compiler.

pub mod bundle;
mod cache;
pub mod compiler;
mod formats;
mod kernel;
pub mod sources;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use sha2::{Digest as _, Sha256};

use self::bundle::Bundle;
use self::cache::Cache;
use self::compiler::Compiler;
pub(crate) use self::compiler::build_of;
pub use self::kernel::Kernel;
use self::sources::Sources;
use crate::arch::Target;
use crate::os;
use crate::vendor::search::Search;

/// Both compilers recurse deeply, and a host's thread may have little stack. Unused pages cost nothing.
const COMPILER_STACK_BYTES: usize = 64 << 20;

/// The log target of the one line which says that kernels are being compiled. It reports no fault.
pub const COMPILE_NOTICE: &str = "gyre::compiling";

/// Why there is no machine code.
#[derive(Debug, thiserror::Error)]
pub enum CodeError {
    /// No compiler was found that knows the target.
    #[error("no compiler for {target}: {reason}")]
    NoCompiler {
        /// What it was wanted for.
        target: Target,
        /// What the search found.
        reason: String,
    },
    /// The compiler refused a kernel.
    #[error("kernel {kernel} does not compile for {target}: {log}")]
    Compile {
        /// The kernel's name.
        kernel: String,
        /// What it was compiled for.
        target: Target,
        /// What the compiler said.
        log: String,
    },
    /// A bundle is absent, stale or damaged.
    #[error("the kernel bundle {} {problem}; make one with `gyre kernels build --arch {target} --out DIR`", manifest.display())]
    Bundle {
        /// The bundle's manifest.
        manifest: PathBuf,
        /// What it was opened for.
        target: Target,
        /// What is wrong with it.
        problem: String,
    },
    /// A file could not be read or written.
    #[error("{}: {error}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// The system's reason.
        error: io::Error,
    },
    /// No thread could be started to compile on.
    #[error("cannot start a compiler thread: {0}")]
    Thread(io::Error),
}

impl CodeError {
    fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::File { path: path.to_owned(), error }
    }
}

/// Provides one target's machine code.
pub(crate) struct Jit {
    bundle: Option<Bundle>,
    compiler: Option<Compiler>,
    pub cache: Cache,
    notice: Once,
}

impl Jit {
    /// Fails, naming what is wrong with each, unless there is a compiler or a bundle.
    pub fn new(
        target: &Target,
        search: &Search,
        bundle_folder: Option<&Path>,
        cache_folder: Option<PathBuf>,
    ) -> Result<Self, String> {
        let bundle =
            bundle_folder.map(|folder| Bundle::open(folder, target, search.release(), Sources::embedded()));
        let (compiler, bundle) = match (Compiler::find_for_card(target, search), bundle) {
            (Err(compiler), None) => {
                return Err(format!(
                    "{compiler}; install one, or use a bundle from `gyre kernels build --arch {target} --out DIR`"
                ));
            }
            (Err(compiler), Some(Err(bundle))) => return Err(format!("{compiler}, and {bundle}")),
            (compiler, bundle) => (compiler.ok(), bundle),
        };
        let bundle = bundle.and_then(|bundle| bundle.inspect_err(|error| log::warn!("{error}")).ok());
        Ok(Self { bundle, compiler, cache: Cache::new(cache_folder), notice: Once::new() })
    }

    /// Whether it can compile generated kernels.
    pub fn has_compiler(&self) -> bool {
        self.compiler.is_some()
    }

    /// Where the code comes from, for people.
    pub fn describe(&self) -> String {
        let bundle = self.bundle.iter().map(|bundle| format!("the bundle {}", bundle.manifest().display()));
        bundle.chain(self.compiler.iter().map(Compiler::describe)).collect::<Vec<_>>().join(", then ")
    }

    /// Changes with the bundle's contents, the compiler and its options.
    pub fn origin(&self) -> String {
        let nothing = Kernel::generated("origin", String::new());
        let compiler = self.compiler.as_ref().map(|it| it.fingerprint(Sources::embedded(), &nothing));
        digest([self.bundle.as_ref().map(Bundle::digest), compiler].map(Option::unwrap_or_default))
    }

    /// The code of each of `kernels`, in order. What has to be compiled is compiled in parallel.
    pub fn load_code(&self, kernels: &[&Kernel]) -> Result<Vec<Vec<u8>>, CodeError> {
        let stored = kernels.iter().map(|kernel| self.lookup(kernel)).collect::<Result<Vec<_>, _>>()?;
        let missing: Vec<_> =
            kernels.iter().zip(&stored).filter(|(_, code)| code.is_none()).map(|(it, _)| it).collect();
        let Some(compiler) = self.compiler.as_ref().filter(|_| !missing.is_empty()) else {
            return Ok(stored.into_iter().flatten().collect());
        };
        // Hosts show nothing below a warning, and their users would take the pause for a hang.
        self.notice.call_once(|| {
            log::warn!(target: COMPILE_NOTICE, "compiling kernels for {}, which takes a few seconds the first time", compiler.target());
        });
        missing
            .iter()
            .for_each(|kernel| log::info!("compiling kernel {} for {}", kernel.name(), compiler.target()));
        let compiled = in_parallel(&missing, |kernel| compiler.compile(Sources::embedded(), kernel))?;
        for (kernel, code) in missing.iter().zip(&compiled) {
            self.cache.write(&compiler.fingerprint(Sources::embedded(), kernel), code);
        }
        self.cache.trim();
        let mut compiled = compiled.into_iter();
        Ok(stored.into_iter().filter_map(|code| code.or_else(|| compiled.next())).collect())
    }

    /// The code from the bundle or the cache, or None if the kernel must be compiled.
    fn lookup(&self, kernel: &Kernel) -> Result<Option<Vec<u8>>, CodeError> {
        let bundle = self.bundle.as_ref().filter(|_| kernel.text().is_none() || self.compiler.is_none());
        match bundle.map(|bundle| bundle.read(kernel)) {
            Some(Err(error)) if self.compiler.is_some() => log::warn!("{error}"),
            Some(read) => return read.map(Some),
            None => {}
        }
        let key = self.compiler.as_ref().map(|compiler| compiler.fingerprint(Sources::embedded(), kernel));
        Ok(key.and_then(|key| self.cache.read(&key)))
    }
}

/// Code runs with the host's rights over its memory on the card, so it must come from where no other user can write.
fn check_trust(path: &Path, metadata: &fs::Metadata) -> io::Result<()> {
    if os::others_can_write(metadata) {
        return Err(io::Error::other(format!("other users can write {}", path.display())));
    }
    Ok(())
}

/// The file at `path` and its contents, if it and its folder pass [`check_trust`].
fn read_trusted(path: &Path) -> io::Result<(File, Vec<u8>)> {
    let folder = path.with_file_name(".");
    check_trust(folder.components().as_path(), &fs::metadata(&folder)?)?;
    // The open file is checked and not the path, which may be replaced at any time.
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    check_trust(path, &file.metadata()?)?;
    file.read_to_end(&mut bytes)?;
    Ok((file, bytes))
}

/// Maps `items` in order on threads of its own, which have the stack that a compiler needs.
fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, CodeError> + Sync,
) -> Result<Vec<R>, CodeError> {
    let next = AtomicUsize::new(0);
    let drain = || -> Vec<_> {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indices.map_while(|index| Some((index, work(items.get(index)?)))).collect()
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(items.len());
    let mut results = thread::scope(|scope| {
        let mut workers = Vec::new();
        for _ in 0..threads {
            match thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, drain) {
                Ok(worker) => workers.push(worker),
                Err(error) if workers.is_empty() => return Err(CodeError::Thread(error)),
                Err(_) => break,
            }
        }
        let finished = workers.into_iter().map(|worker| worker.join());
        Ok(finished
            .flat_map(|done| done.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect::<Vec<_>>())
    })?;
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The length of what [`digest`] returns.
const DIGEST_LENGTH: usize = 64;

/// A SHA-256 of `parts` in hexadecimal. Lengths go in too, so that no two lists give the same bytes.
pub(crate) fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.as_ref().len() as u64).to_le_bytes());
        hasher.update(part);
    }
    format!("{:x}", hasher.finalize())
}
