//! Finding the devices, and what they say of themselves.

use gyre_cpu::MAX_THREADS;

use super::*;
use crate::{ggml, os};

/// The devices of this machine.
pub struct Devices(Vec<Device>);

/// A GPU or the CPU. It belongs to its list.
pub struct Device {
    pub(super) inner: Arc<dyn gyre::Device>,
    name: CString,
    description: CString,
}

/// A device's memory, in bytes.
#[repr(C)]
pub struct Memory {
    /// What can still be allocated.
    pub free: usize,
    /// What is installed.
    pub total: usize,
}

impl Device {
    fn new(inner: Arc<dyn gyre::Device>) -> Self {
        Self { name: c_text(&inner.info().name), description: c_text(&inner.info().description), inner }
    }
}

/// Finds the devices, best first: the GPUs and then the CPU, or those that GYRE_DEVICES names. Every GYRE_ setting
/// is read here. `threads` is for the CPU, and 0 leaves it to GYRE_THREADS or to gyre.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_devices_open(threads: usize, out: *mut *mut Devices) -> Status {
    let open = || {
        if threads > MAX_THREADS {
            return Err(invalid(format!("`threads` is {threads}, and the limit is {MAX_THREADS}")));
        }
        let mut settings = Settings::from_env().map_err(invalid)?;
        if threads > 0 {
            settings.cpu.threads = Some(threads);
        }
        os::stay_loaded();
        ggml::logger::install();
        log::set_max_level(settings.log);
        let devices = gyre::devices(&settings).into_iter().map(Device::new).collect();
        Ok(Box::into_raw(Box::new(Devices(devices))))
    };
    // SAFETY: the header's rule for pointers.
    unsafe { produce(out, open) }
}

/// Frees the list, with its devices and their texts. Buffers, graphs and programs that use them stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_devices_free(devices: Option<Box<Devices>>) {
    release(devices);
}

/// How many devices there are; 0 for a null list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_devices_count(devices: Option<&Devices>) -> usize {
    devices.map_or(0, |devices| devices.0.len())
}

/// The device at `index`, or null if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_devices_get(devices: Option<&Devices>, index: usize) -> Option<&Device> {
    devices?.0.get(index)
}

/// "GYRE0", "GYRE1"... or "GYRE_CPU"; null for a null device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_device_name(device: Option<&Device>) -> *const c_char {
    device.map_or(ptr::null(), |device| device.name.as_ptr())
}

/// The hardware's own name; null for a null device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_device_description(device: Option<&Device>) -> *const c_char {
    device.map_or(ptr::null(), |device| device.description.as_ptr())
}

/// Whether the device has memory of its own; false for a null device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_device_is_gpu(device: Option<&Device>) -> bool {
    device.is_some_and(|device| device.inner.info().kind == DeviceKind::Gpu)
}

/// Measures the device's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_device_memory(device: Option<&Device>, out: *mut Memory) -> Status {
    let measure = || {
        let gyre::Memory { free, total } = given(device, "device")?.inner.memory()?;
        Ok(Memory { free, total })
    };
    // SAFETY: the header's rule for pointers.
    unsafe { produce(out, measure) }
}
