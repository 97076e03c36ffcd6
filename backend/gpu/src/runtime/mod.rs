//! The driver API made safe: a card's context, memory, loaded kernels, streams and graphs.

pub(crate) mod context;
pub(crate) mod driver;
pub(crate) mod event;
pub(crate) mod functions;
pub(crate) mod graph;
pub(crate) mod host_memory;
pub(crate) mod live_streams;
pub(crate) mod memory;
mod parallel_copy;
pub(crate) mod peers;
mod pinned_ring;
pub mod stream;
mod uploads;

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use gyre_graph::Error;

use self::context::{Context, SendHandle};
use self::driver::Platform;
use crate::vendor::driver::DriverApi;
use crate::vendor::{Handle, Status};
