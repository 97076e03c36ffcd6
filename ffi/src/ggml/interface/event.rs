//! `ggml_backend_event`: a point in a backend's queue.

use super::*;

type State = Box<dyn Event>;

/// Hands the host an event of the device that it knows as `owner`.
pub fn create(owner: *mut abi::Device, event: Box<dyn Event>) -> *mut abi::Event {
    Object::<State>::create(|_| (vec![owner.cast_const().cast()], event))
}

/// The event behind `handle`, if it is of any device in `ours`'s registry.
///
/// # Safety
/// `handle` is a live event of any backend, and `ours` is a device of ours.
pub unsafe fn of<'a>(handle: *mut abi::Event, ours: *mut abi::Device) -> Option<&'a dyn Event> {
    let registry = ggml().functions.ggml_backend_dev_backend_reg;
    // SAFETY: the caller's promise; only `create` makes events for our devices.
    unsafe { (registry((*handle).device) == registry(ours)).then(|| &**Object::<State>::state(handle)) }
}

pub unsafe extern "C" fn free(_: *mut abi::Device, handle: *mut abi::Event) {
    // SAFETY: the host passes an event of the device in which it found this callback, for the last time.
    guard((), || unsafe { Object::<State>::destroy(handle) });
}

pub unsafe extern "C" fn synchronize(_: *mut abi::Device, handle: *mut abi::Event) {
    guard((), || {
        // SAFETY: the host passes an event of the device in which it found this callback.
        if let Err(error) = unsafe { Object::<State>::state(handle) }.synchronize() {
            log::error!("{error}");
        }
    });
}
