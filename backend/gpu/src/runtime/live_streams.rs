//! A registry of gyre's streams, so that a free can synchronize only those. A device-wide synchronization would
//! invalidate another library's stream capture.

use std::sync::{PoisonError, RwLock};

use super::*;

/// Identifies a driver and one of its cards. Several `Context`s may refer to one card, and use each other's memory.
type Card = (usize, c_int);

static STREAMS: RwLock<Vec<(Card, SendHandle)>> = RwLock::new(Vec::new());

fn card_of(context: &Context) -> Card {
    (context.driver.api.init as usize, context.device)
}

pub(crate) fn add(context: &Context, stream: SendHandle) {
    STREAMS.write().unwrap_or_else(PoisonError::into_inner).push((card_of(context), stream));
}

/// Destroys a stream, once its work is done.
///
/// # Safety
/// The card is current, and the stream is one of its own that is not used again.
pub(crate) unsafe fn destroy(context: &Context, stream: SendHandle) -> Status {
    // SAFETY: the caller's promise.
    unsafe { (context.driver.api.stream_synchronize)(stream.0) };
    let ours = (card_of(context), stream.0);
    STREAMS.write().unwrap_or_else(PoisonError::into_inner).retain(|&(card, other)| (card, other.0) != ours);
    // SAFETY: likewise, and no other thread can now be waiting for it.
    unsafe { (context.driver.api.stream_destroy)(stream.0) }
}

/// Synchronizes all of gyre's streams on a card, and returns the last failure.
///
/// # Safety
/// The card is current.
pub(crate) unsafe fn synchronize(context: &Context) -> Status {
    let streams = STREAMS.read().unwrap_or_else(PoisonError::into_inner);
    let ours = streams.iter().filter(|(card, _)| *card == card_of(context));
    // SAFETY: the caller's promise, and a listed stream is live while the list is locked.
    let statuses = ours.map(|(_, stream)| unsafe { (context.driver.api.stream_synchronize)(stream.0) });
    statuses.fold(0, |failure, status| if status == 0 { failure } else { status })
}
