//! Event timings of each of many steps, with no synchronization between them.

use std::ffi::c_void;
use std::sync::mpsc::{self, Receiver, Sender};

use gyre_graph::Timings;

use super::*;
use crate::runtime::stream::Stream;

/// This many steps' launches and events fit the driver's queue, which blocks the caller when it is full.
const STEPS_PER_BATCH: usize = 128;
/// Prevents a deadlock if a step synchronizes the stalled stream, as a BLAS does when it initializes.
const MAX_STALL: Duration = Duration::from_millis(50);

/// Starts each of `steps` through `launch`, with an event after it.
///
/// A card runs short kernels faster than the CPU launches them, so the time between two events would measure the CPU.
/// The stream is therefore stalled until a batch of steps is enqueued.
pub(crate) fn start(
    context: &Arc<Context>,
    stream: &mut GpuStream,
    steps: &[Step],
    launch: impl Fn(&mut GpuStream, &[Step]) -> Result<(), Error>,
) -> Result<Timings, Error> {
    let mut batches = Vec::new();
    for batch in steps.chunks(STEPS_PER_BATCH) {
        let events = (0..=batch.len()).map(|_| GpuEvent::timed(context)).collect::<Result<Vec<_>, _>>()?;
        let _stall = stall(stream)?;
        stream.record(&events[0])?;
        for (step, end) in batch.chunks(1).zip(&events[1..]) {
            launch(stream, step)?;
            stream.record(end)?;
        }
        batches.push(events);
    }
    Ok(Box::new(move || {
        batches.iter().flatten().last().map(Event::synchronize).transpose()?;
        let pairs = batches.iter().flat_map(|events| events.windows(2));
        pairs.map(|pair| pair[1].since(&pair[0])).collect()
    }))
}

/// Stalls `stream` in a host function until the result is dropped.
fn stall(stream: &Stream) -> Result<Sender<()>, Error> {
    unsafe extern "C" fn wait(receiver: *mut c_void) {
        // SAFETY: the argument is the box made below, and the driver calls this once.
        _ = unsafe { Box::from_raw(receiver.cast::<Receiver<()>>()) }.recv_timeout(MAX_STALL);
    }
    let (sender, receiver) = mpsc::channel::<()>();
    let receiver = Box::into_raw(Box::new(receiver));
    // SAFETY: the stream is live, and the function calls no driver.
    let queued = stream.call("stalling a stream", |api, stream| unsafe {
        (api.launch_host_function)(stream, wait, receiver.cast())
    });
    // SAFETY: the function was not queued, so the box is still ours.
    queued.inspect_err(|_| drop(unsafe { Box::from_raw(receiver) })).map(|()| sender)
}
