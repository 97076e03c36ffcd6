//! Events, for timing a stream and for synchronizing with it.

use std::any::Any;
use std::time::Duration;

use gyre_graph::Event;

use super::*;
use crate::vendor::driver::{EVENT_DISABLE_TIMING, NOT_READY};

pub(crate) struct GpuEvent {
    context: Arc<Context>,
    pub handle: SendHandle,
}

impl GpuEvent {
    /// An event that records a timestamp.
    pub fn timed(context: &Arc<Context>) -> Result<Self, Error> {
        Self::new(context, 0)
    }

    /// An event that only orders work, which is cheaper.
    pub fn untimed(context: &Arc<Context>) -> Result<Self, Error> {
        Self::new(context, context.constant(EVENT_DISABLE_TIMING).cast_unsigned())
    }

    fn new(context: &Arc<Context>, flags: u32) -> Result<Self, Error> {
        let _current = context.enter()?;
        Ok(Self { context: context.clone(), handle: context.create_event(flags)? })
    }

    /// The time from `start` to this event. Both must be timed events that have completed.
    pub fn since(&self, start: &Self) -> Result<Duration, Error> {
        let current = self.context.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are live.
        let status =
            unsafe { (current.api().event_elapsed)(&mut milliseconds, start.handle.0, self.handle.0) };
        self.context.check(status, "timing")?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    /// `event`, if it was made in `context`.
    pub fn of<'a>(event: &'a dyn Event, context: &Arc<Context>) -> Result<&'a Self, Error> {
        let event = (event as &dyn Any).downcast_ref::<Self>();
        event.filter(|it| Arc::ptr_eq(&it.context, context)).ok_or_else(|| context.wrong_device())
    }

    /// `event`, if it is of any card of `context`'s driver.
    pub fn of_any_card<'a>(event: &'a dyn Event, context: &Context) -> Result<&'a Self, Error> {
        let event = (event as &dyn Any).downcast_ref::<Self>();
        event.filter(|it| it.context.is_peer_of(context)).ok_or_else(|| context.wrong_device())
    }
}

/// Whether [`Event::synchronize`] would return at once, for an event of a GPU.
#[doc(hidden)]
pub fn is_reached(event: &dyn Event) -> Result<bool, Error> {
    let event = (event as &dyn Any).downcast_ref::<GpuEvent>();
    let GpuEvent { context, handle } = event.ok_or_else(|| Error::Misuse("the event is no GPU's".into()))?;
    let current = context.enter()?;
    // SAFETY: the event is live.
    let status = unsafe { (current.api().event_query)(handle.0) };
    // The check also clears HIP's last error.
    let checked = context.check(status, "running kernels");
    if status == context.constant(NOT_READY) { Ok(false) } else { checked.map(|()| true) }
}

impl Event for GpuEvent {
    fn synchronize(&self) -> Result<(), Error> {
        let current = self.context.enter()?;
        // SAFETY: the event is live.
        self.context.check(unsafe { (current.api().event_synchronize)(self.handle.0) }, "running kernels")
    }
}

impl Drop for GpuEvent {
    fn drop(&mut self) {
        if let Ok(current) = self.context.enter() {
            // SAFETY: the event is ours, and the driver defers this if it is still pending.
            unsafe { (current.api().event_destroy)(self.handle.0) };
        }
    }
}
