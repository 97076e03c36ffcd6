//! What names one compiled kernel.

use std::fmt::Write;

/// One configuration of one source file.
///
/// `kernels/FILE.cu` has one `extern "C"` entry, `gyre_FILE`, whose one argument is a struct passed by value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The source file, without its extension.
    pub file: &'static str,
    /// The macros that configure it.
    pub defines: Vec<(&'static str, u32)>,
}

impl Kernel {
    /// The file and the defines' values, such as `int8_dp4a-128-64`, for logs and bundles.
    pub fn name(&self) -> String {
        let mut name = self.file.to_owned();
        for (_, value) in &self.defines {
            write!(name, "-{value}").expect("a string takes any write");
        }
        name
    }

    /// The entry's symbol.
    pub fn entry(&self) -> String {
        format!("gyre_{}", self.file)
    }
}
