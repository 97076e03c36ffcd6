//! Copies from one card to another of the same driver.
//!
//! The driver orders such a copy in a stream whether or not the cards map each other's memory. If they do not, it
//! passes the bytes through buffers of its own.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use gyre_graph::Error;

use crate::runtime::context::Context;
use crate::runtime::driver::Platform;
use crate::runtime::stream::Stream;
use crate::vendor::Address;

/// The cards whose memory one card maps.
#[derive(Default)]
pub(crate) struct Peers {
    /// Some mainboards claim direct transfers and then corrupt them, so the user must ask.
    pub are_mapped: AtomicBool,
    tried: Mutex<Vec<c_int>>,
}

impl Peers {
    fn is_due(&self, peer: c_int) -> bool {
        let mut tried = self.tried.lock().unwrap_or_else(PoisonError::into_inner);
        let is_due = self.are_mapped.load(Ordering::Relaxed) && !tried.contains(&peer);
        tried.extend(is_due.then_some(peer));
        is_due
    }
}

/// Starts a copy between checked ranges, on a stream of the source's.
pub(crate) fn copy(
    stream: &Stream,
    (source, from): (&Context, Address),
    (peer, to): (&Context, Address),
    bytes: usize,
) -> Result<(), Error> {
    const ACTION: &str = "copying to another card";
    if source.device != peer.device && source.peers.is_due(peer.device) {
        match map(source, peer) {
            Ok(()) => log::info!("{} copies directly to {}", source.name, peer.name),
            // That includes a mapping which the host has already made, and which the copy then uses.
            Err(error) => log::info!("{error}"),
        }
    }
    match &source.driver.platform {
        Platform::Cuda { api, .. } => {
            let (from_context, to_context) = (source.primary(api)?, peer.primary(api)?);
            // SAFETY: the ranges are checked. Freeing the source waits for this stream, and the caller makes the
            // peer wait for it.
            stream.call(ACTION, |_, stream| unsafe {
                (api.copy_to_peer)(to, to_context, from, from_context, bytes, stream)
            })
        }
        // SAFETY: as above.
        Platform::Hip(api) => stream.call(ACTION, |_, stream| unsafe {
            (api.copy_to_peer)(to, peer.device, from, source.device, bytes, stream)
        }),
    }
}

fn map(source: &Context, peer: &Context) -> Result<(), Error> {
    let current = source.enter()?;
    let mut reaches = 0;
    // SAFETY: the pointer is to a live integer, and the driver listed both devices.
    let status = unsafe { (current.api().reaches_peer)(&mut reaches, source.device, peer.device) };
    source.check(status, "asking about a peer")?;
    if reaches == 0 {
        return Err(source.error(format_args!("it has no direct link to {}", peer.name)));
    }
    let status = match &source.driver.platform {
        // SAFETY: the source is current, and the peer's context lives as long as `peer`.
        Platform::Cuda { api, .. } => unsafe { (api.map_peer)(peer.primary(api)?, 0) },
        // SAFETY: the source is current.
        Platform::Hip(api) => unsafe { (api.map_peer)(peer.device, 0) },
    };
    source.check(status, format_args!("mapping {}", peer.name))
}
