//! How gyre's ops connect: the IR, the device interface, the router and the memory plan.
#![forbid(unsafe_code)]

mod arena;
mod device;
mod error;
mod fuse;
mod ir;
#[doc(hidden)]
pub mod observer;
mod program;
mod router;

pub use device::{
    BUFFER_ALIGNMENT, Buffer, Device, DeviceInfo, DeviceKind, Event, Memory, Operand, Plan, Queue, Step,
    Timings, check_range,
};
pub use error::Error;
pub use fuse::{Workspace, fuse};
pub use ir::{Graph, Node, Value};
pub use program::{Placement, Program};
pub use router::lower;
