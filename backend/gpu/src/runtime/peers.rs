//! Peer-to-peer copies between cards of the same driver.
//!
//! Such a copy is stream-ordered whether or not peer access is enabled. Without it, the driver stages the bytes through
//! host memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use super::*;
use crate::runtime::stream::Stream;
use crate::vendor::Address;

/// One card's peer access to others.
#[derive(Default)]
pub(crate) struct Peers {
    /// Some mainboards report peer access and then corrupt the transfers, so the user must opt in.
    pub is_enabled: AtomicBool,
    tried: Mutex<Vec<c_int>>,
}

impl Peers {
    fn should_enable(&self, peer: c_int) -> bool {
        let mut tried = self.tried.lock().unwrap_or_else(PoisonError::into_inner);
        let should_enable = self.is_enabled.load(Ordering::Relaxed) && !tried.contains(&peer);
        tried.extend(should_enable.then_some(peer));
        should_enable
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
    if source.device != peer.device && source.peers.should_enable(peer.device) {
        match enable_access(source, peer) {
            Ok(()) => log::info!("{} copies directly to {}", source.name, peer.name),
            // This includes access that the host has already enabled, which the copy then uses.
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

fn enable_access(source: &Context, peer: &Context) -> Result<(), Error> {
    let current = source.enter()?;
    let mut can_access = 0;
    // SAFETY: the pointer is to a live integer, and the driver listed both devices.
    let status = unsafe { (current.api().can_access_peer)(&mut can_access, source.device, peer.device) };
    source.check(status, "asking about a peer")?;
    if can_access == 0 {
        return Err(source.error(format_args!("it has no direct link to {}", peer.name)));
    }
    let status = match &source.driver.platform {
        // SAFETY: the source is current, and the peer's context lives as long as `peer`.
        Platform::Cuda { api, .. } => unsafe { (api.enable_peer_access)(peer.primary(api)?, 0) },
        // SAFETY: the source is current.
        Platform::Hip(api) => unsafe { (api.enable_peer_access)(peer.device, 0) },
    };
    source.check(status, format_args!("mapping {}", peer.name))
}
