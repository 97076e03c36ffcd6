//! How a call ends: its status, and the text of the thread's last failure.

use std::cell::RefCell;

use super::*;
use crate::guard::catch;

/// How a call ended. After a failure, `gyre_last_error` names the cause.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The call succeeded.
    Ok = 0,
    /// An argument or a setting is wrong, or the call came out of order.
    Invalid = 1,
    /// The node is valid, but no device that was named runs it.
    Unsupported = 2,
    /// A device has too little memory.
    OutOfMemory = 3,
    /// A driver, a compiler or a vendor's library failed.
    DeviceFailed = 4,
    /// A fault in gyre. The handles of that call may only be freed.
    InternalError = 5,
}

#[derive(Debug)]
pub(super) struct Failure {
    pub status: Status,
    pub message: String,
}

pub(super) type Outcome<T> = Result<T, Failure>;

pub(super) fn invalid(message: impl ToString) -> Failure {
    Failure { status: Status::Invalid, message: message.to_string() }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        invalid(refusal)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::NoDevice { .. } => Status::Unsupported,
            Error::OutOfMemory { .. } => Status::OutOfMemory,
            Error::Device { .. } => Status::DeviceFailed,
            _ => Status::Invalid,
        };
        Self { status, message: error.to_string() }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function, and keeps the text of its failure or its panic.
pub(super) fn call(body: impl FnOnce() -> Outcome<()>) -> Status {
    let panicked = |message| Err(Failure { status: Status::InternalError, message });
    let Err(Failure { status, message }) = catch(body).unwrap_or_else(panicked) else { return Status::Ok };
    // A thread that is ending has lost its text, and gets the status alone.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_text(&message)));
    status
}

pub(super) fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// The cause of this thread's last failure, or an empty text. It lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn gyre_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn gyre_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_text_of_this_thread_alone() {
        let last = || LAST_ERROR.with_borrow(|text| text.to_str().unwrap().to_owned());
        assert_eq!(call(|| panic!("planted")), Status::InternalError);
        assert_eq!(call(|| Ok(())), Status::Ok);
        assert_eq!(last(), "internal error: planted");
        assert_eq!(std::thread::spawn(last).join().unwrap(), "");
    }
}
