//! The entry point of `ggml-gyre.h`, for a host that links gyre in and passes its own functions.

use super::*;
use crate::ggml::abi::HostFunctions;
use crate::ggml::host::extensions::Extensions;

/// `struct gyre_ggml_function`.
#[repr(C)]
struct Function {
    name: *const c_char,
    address: *mut c_void,
}

/// # Safety
/// `functions` is null, or holds `count` of ggml's functions under their own names.
#[unsafe(no_mangle)]
unsafe extern "C" fn gyre_ggml_registry(functions: *const Function, count: usize) -> *mut abi::Registry {
    // SAFETY: the caller's promise.
    let passed = if functions.is_null() { &[] } else { unsafe { slice::from_raw_parts(functions, count) } };
    let passed = passed.iter().filter(|function| !function.name.is_null() && !function.address.is_null());
    let find = |wanted: &str| {
        // SAFETY: the caller's promise.
        let is_wanted =
            |function: &&Function| unsafe { CStr::from_ptr(function.name) }.to_bytes() == wanted.as_bytes();
        passed.clone().find(is_wanted).map(|function| function.address)
    };
    registry::serve(|| {
        // SAFETY: the caller's promise, and what is linked into it stays loaded while it can call us.
        let (functions, extensions) = unsafe { (HostFunctions::resolve(find), Extensions::resolve(find)) };
        Ggml::adopt(functions.map_err(HostError::NotPassed)?, extensions, None)
    })
}
