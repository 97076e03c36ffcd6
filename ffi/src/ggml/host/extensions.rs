//! The operator extensions of newer stable-diffusion.cpp: `CUSTOM` nodes whose op the application has defined.

use super::*;
use crate::ggml::abi::Tensor;
use crate::ggml::abi::extensions::{ABI_VERSION, GetOp, OpDefinition, RegisterKernel};

pub const UNKNOWN_REVISION: &str = "this host's operator extensions are of a revision that gyre does not know, so its INT8 layers stay on the CPU";

/// The functions of a host that has extensions.
pub struct Extensions {
    get_op: GetOp,
    /// The earliest revisions lack it, and have other kernel descriptors.
    pub register_kernel: Option<RegisterKernel>,
}

impl Extensions {
    /// None if the host has no extensions.
    ///
    /// # Safety
    /// `find` gives the address of ggml's function of that name, which stays loaded.
    pub unsafe fn resolve(find: impl Fn(&str) -> Option<*mut c_void>) -> Option<Self> {
        // SAFETY: the caller's promise, and these are the types of the functions with those names.
        unsafe {
            Some(Self {
                get_op: transmute::<*mut c_void, GetOp>(find("ggml_ext_op_get")?),
                register_kernel: find("ggml_ext_register_kernel_ex")
                    .map(|address| transmute::<*mut c_void, RegisterKernel>(address)),
            })
        }
    }

    /// Logs whether gyre supports them. `gyre doctor` reads these lines.
    pub fn announce(&self) {
        match self.register_kernel {
            Some(_) => log::info!("the host has operator extensions, which gyre serves"),
            None => log::warn!("{UNKNOWN_REVISION}"),
        }
    }

    /// The op of `node`, if that is an extension.
    ///
    /// # Safety
    /// `node` is valid.
    pub unsafe fn op_of(&self, node: *const Tensor) -> Option<ExtensionOp> {
        // SAFETY: the caller's promise.
        NonNull::new(unsafe { (self.get_op)(node) }.cast_mut()).map(ExtensionOp)
    }
}

/// An op that the application has registered. It lives as long as the process, and never changes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ExtensionOp(pub NonNull<OpDefinition>);

// SAFETY: what it points at is only read.
unsafe impl Send for ExtensionOp {}

impl ExtensionOp {
    /// Its name and the bytes of its attributes, which no function of the host's tells. None if its definition is laid
    /// out in another way than gyre knows.
    pub fn definition(self) -> Option<(&'static str, usize)> {
        // SAFETY: with any C++ library, a string and a descriptor take at least this many bytes. The name is followed
        // only once two fields have agreed on it.
        unsafe {
            let OpDefinition { owned_name, abi_version, name, attributes_size, .. } = self.0.read();
            (abi_version == ABI_VERSION && ptr::eq(name, owned_name))
                .then(|| (static_name(name), attributes_size))
        }
    }
}
