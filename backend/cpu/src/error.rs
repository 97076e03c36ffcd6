//! The device's name, and the errors that carry it.

use gyre_graph::Error;

pub(crate) const NAME: &str = "GYRE_CPU";

pub(crate) fn out_of_memory(bytes: usize) -> Error {
    Error::OutOfMemory { device: NAME.into(), bytes }
}

pub(crate) fn wrong_device() -> Error {
    Error::WrongDevice { device: NAME.into() }
}

pub(crate) fn failure(message: String) -> Error {
    Error::Device { device: NAME.into(), message }
}
