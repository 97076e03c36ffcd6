//! The C API. `include/gyre.h` is generated from the public items of these modules, with their comments.
//!
//! Every function has the same safety terms, which head that header: a pointer is null, or valid for what the
//! function does with it. Handles therefore arrive as optional references. Results go through raw pointers and are
//! written last, because C may name one variable as both an input and the result.

mod arguments;
mod buffer;
mod desc;
mod device;
mod graph;
mod program;
mod status;

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr;
use std::sync::Arc;

use gyre::{DType, DeviceKind, Error, Op, Refusal, Settings, TensorDesc, Value};

use self::arguments::{destination, given, list, produce, release, source};
use self::device::Device;
use self::status::{Outcome, Status, c_text, call, invalid};
