//! Checks of the pointers that C passes. Each failure names the argument.

use std::slice;

use super::*;
use crate::guard::guard;

/// No list of inputs, parameters or devices comes near this, so a larger count is garbage and is not followed.
const LONGEST_LIST: usize = 256;

pub(super) fn given<T>(argument: Option<T>, name: &str) -> Outcome<T> {
    argument.ok_or_else(|| invalid(format!("`{name}` is null")))
}

/// Runs an exported function whose result goes to `out`, which a failure leaves alone.
///
/// # Safety
/// `out` is null or may be written.
pub(super) unsafe fn produce<T>(out: *mut T, body: impl FnOnce() -> Outcome<T>) -> Status {
    call(|| {
        given((!out.is_null()).then_some(()), "out")?;
        let result = body()?;
        // SAFETY: the caller's promise, and it is not null.
        unsafe { out.write(result) };
        Ok(())
    })
}

/// Frees a handle, without letting a panic reach C.
pub(super) fn release<T>(handle: Option<Box<T>>) {
    guard((), || drop(handle));
}

/// # Safety
/// `start` is null or a C string, which outlives the result.
pub(super) unsafe fn text<'a>(start: *const c_char, name: &str) -> Outcome<&'a str> {
    given((!start.is_null()).then_some(()), name)?;
    // SAFETY: the caller's promise, and it is not null.
    unsafe { CStr::from_ptr(start) }.to_str().map_err(|_| invalid(format!("`{name}` is not UTF-8")))
}

/// # Safety
/// `start` is null or points to `count` items, which outlive the result.
pub(super) unsafe fn list<'a, T>(start: *const T, count: usize, name: &str) -> Outcome<&'a [T]> {
    if count > LONGEST_LIST {
        return Err(invalid(format!("`{name}` has {count} items, and the limit is {LONGEST_LIST}")));
    }
    // SAFETY: the caller's promise, with a pointer that a slice may hold.
    Ok(unsafe { slice::from_raw_parts(checked_start(start.cast_mut(), count, name)?, count) })
}

/// The start of `count` items, as a slice may hold it. Null will do for no items.
pub(super) fn checked_start<T>(start: *mut T, count: usize, name: &str) -> Outcome<*mut T> {
    if count == 0 {
        return Ok(std::ptr::dangling_mut());
    }
    given((!start.is_null()).then_some(()), name)?;
    let bytes = count.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
    match bytes.and_then(|bytes| start.addr().checked_add(bytes)) {
        Some(_) => Ok(start),
        None => Err(invalid(format!("the size of `{name}`, {count}, overflows"))),
    }
}

/// # Safety
/// `data` is null or points to `bytes` bytes, which outlive the result.
pub(super) unsafe fn source<'a>(data: *const c_void, bytes: usize) -> Outcome<&'a [u8]> {
    // SAFETY: the caller's promise, with a range that a slice may hold.
    Ok(unsafe { slice::from_raw_parts(checked_start(data.cast_mut().cast(), bytes, "data")?, bytes) })
}

/// # Safety
/// As for [`source`], and nothing else uses the bytes meanwhile.
pub(super) unsafe fn destination<'a>(data: *mut c_void, bytes: usize) -> Outcome<&'a mut [u8]> {
    // SAFETY: the caller's promise, with a range that a slice may hold.
    Ok(unsafe { slice::from_raw_parts_mut(checked_start(data.cast(), bytes, "data")?, bytes) })
}
