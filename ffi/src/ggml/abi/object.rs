//! Objects that the host reads as its own structs.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr;

use super::layout::Slots;
use super::signatures::Callbacks;

/// Room for the longest table, and the few fields around it.
const WORDS: usize = 32;

/// A pointer-sized field of a host's struct.
pub type Word = *const c_void;

/// The host's struct, followed by our state at an offset that no layout moves.
#[repr(C)]
pub struct Object<T> {
    words: [Word; WORDS],
    state: T,
}

impl<T> Object<T> {
    /// Makes an object whose fields and state may point back at it. Fields not given are null.
    ///
    /// `build` must not read through the address that it gets.
    pub fn create<Handle>(build: impl FnOnce(*mut Handle) -> (Vec<Word>, T)) -> *mut Handle {
        let this = Box::into_raw(Box::<Self>::new_uninit()).cast::<Self>();
        let (fields, state) = build(this.cast());
        let mut words = [ptr::null(); WORDS];
        words[..fields.len()].copy_from_slice(&fields);
        // SAFETY: `this` is a fresh allocation for a `Self`.
        unsafe { this.write(Self { words, state }) };
        this.cast()
    }

    /// The state behind a handle.
    ///
    /// # Safety
    /// `handle` came from `create` for this `T`, and is not destroyed while the state is in use.
    pub unsafe fn state<'a, Handle>(handle: *mut Handle) -> &'a T {
        // SAFETY: the caller's promise.
        unsafe { &(*handle.cast::<Self>()).state }
    }

    /// Frees an object.
    ///
    /// # Safety
    /// `handle` came from `create` for this `T`, and is never used again.
    pub unsafe fn destroy<Handle>(handle: *mut Handle) {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(handle.cast::<Self>()) });
    }
}

/// A struct's fields: those before its table, the table in the host's order, and those after it.
pub fn fields(before: &[Word], slots: Slots, callbacks: &impl Callbacks, after: &[Word]) -> Vec<Word> {
    let table = slots.names().map(|name| callbacks.slot(name));
    before.iter().copied().chain(table).chain(after.iter().copied()).collect()
}

/// `text` as C will read it: up to its first NUL.
pub fn c_string(text: &str) -> CString {
    CString::new(text.split('\0').next().unwrap_or_default()).unwrap_or_default()
}

/// # Safety
/// `name` is null or a string that the host keeps for as long as the process lives.
pub unsafe fn static_name(name: *const c_char) -> &'static str {
    // SAFETY: the caller's promise.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    name.and_then(|name| name.to_str().ok()).unwrap_or("?")
}
