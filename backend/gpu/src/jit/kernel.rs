//! What names one compiled kernel.

use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use gyre_ops::DType;

/// One configuration of one source file.
///
/// `FILE.cu`, in any folder of `kernels/`, has one `extern "C"` entry, `gyre_FILE`, whose one argument is a struct passed by value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The source file, without its extension.
    pub file: &'static str,
    /// The macros that configure it.
    pub defines: Vec<(&'static str, u32)>,
    /// The block formats that it takes, which it sees as the macro `FORMATS`.
    pub formats: &'static [DType],
    /// The text of a kernel that has no file.
    generated: Option<Arc<str>>,
}

impl Kernel {
    /// A configuration of `FILE.cu`.
    pub const fn new(file: &'static str, defines: Vec<(&'static str, u32)>) -> Self {
        Self { file, defines, formats: &[], generated: None }
    }

    /// The same for these block formats.
    #[must_use]
    pub fn taking(self, formats: &'static [DType]) -> Self {
        Self { formats, ..self }
    }

    /// A kernel whose source is `text`, as if that were `FILE.cu`. No bundle has it.
    pub fn generated(file: &'static str, text: String) -> Self {
        Self { file, defines: Vec::new(), formats: &[], generated: Some(text.into()) }
    }

    /// The source of a generated kernel.
    pub fn text(&self) -> Option<&str> {
        self.generated.as_deref()
    }

    /// The file, the defines' values and the formats, such as `gemv_mma-0-1-q4_K`, for logs and bundles.
    pub fn name(&self) -> String {
        let mut name = self.file.to_owned();
        for (_, value) in &self.defines {
            write!(name, "-{value}").expect("a string takes any write");
        }
        match self.formats {
            [] => {}
            [only] => name += &format!("-{only}"),
            several => name += &format!("-{}formats", several.len()),
        }
        if let Some(text) = &self.generated {
            let mut hasher = DefaultHasher::new();
            text.hash(&mut hasher);
            write!(name, "-{:08x}", hasher.finish() as u32).expect("a string takes any write");
        }
        name
    }

    /// The entry's symbol.
    pub fn entry(&self) -> String {
        format!("gyre_{}", self.file)
    }
}
