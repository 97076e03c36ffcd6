//! One card's context: made on first use, and current only for the length of a call.

use std::fmt::Display;
use std::marker::PhantomData;
use std::slice;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::*;
use crate::runtime::driver::{Card, Driver};
use crate::runtime::peers::Peers;
use crate::runtime::pinned_ring::{MIN_RING_UPLOAD_BYTES, PinnedRing};
use crate::runtime::uploads::Uploads;
use crate::vendor::driver::{
    CAPTURE_RELAXED, CudaApi, OUT_OF_MEMORY, SCHEDULE_MASK, SCHEDULE_SPIN, STREAM_NON_BLOCKING,
};
use crate::vendor::{Address, Constant};

/// GB10's compute capability. Its default scheduling policy is slow to notice that a stream has finished.
const GB10: u32 = 121;

/// A vendor's handle that is `Send` and `Sync`.
#[derive(Clone, Copy)]
pub(crate) struct SendHandle(pub Handle);

// SAFETY: the vendors' objects belong to a context and not to a thread, and we never read through a handle.
unsafe impl Send for SendHandle {}
// SAFETY: the drivers lock what they share. BLAS handles, which do not, are used through `&mut` alone.
unsafe impl Sync for SendHandle {}

pub(crate) struct Context {
    pub driver: Arc<Driver>,
    /// The device's name, for errors.
    pub name: String,
    pub device: c_int,
    pub peers: Peers,
    spins_on_wait: bool,
    /// CUDA's primary context, which a host's own CUDA backend shares.
    primary: OnceLock<SendHandle>,
    /// The stream for all buffer reads, writes and fills.
    transfers: OnceLock<SendHandle>,
    uploads: Mutex<Uploads>,
    /// None for an integrated GPU, which has no bus to feed.
    ring: Option<Mutex<PinnedRing>>,
}

impl Context {
    pub fn new(driver: Arc<Driver>, name: String, card: &Card) -> Self {
        Self {
            driver,
            name,
            device: card.device,
            peers: Peers::default(),
            spins_on_wait: card.target.compute_capability() == Some(GB10),
            primary: OnceLock::new(),
            transfers: OnceLock::new(),
            uploads: Mutex::default(),
            ring: (!card.is_integrated).then(Mutex::default),
        }
    }

    pub fn uploads(&self) -> MutexGuard<'_, Uploads> {
        self.uploads.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ring(&self) -> Option<MutexGuard<'_, PinnedRing>> {
        self.ring.as_ref().map(|ring| ring.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Enqueues a copy from host memory. Unless that is pinned, it has been read when this returns.
    ///
    /// # Safety
    /// The card is current and the stream is its own. Both ranges are valid, and nothing else writes them, until the
    /// stream is done.
    pub unsafe fn upload(
        &self,
        stream: Handle,
        to: Address,
        from: *const u8,
        bytes: usize,
    ) -> Result<(), Error> {
        let needs_ring = bytes >= MIN_RING_UPLOAD_BYTES && !self.driver.pinned.contains(from.addr());
        let mut ring = needs_ring.then(|| self.ring()).flatten();
        // SAFETY: the caller's promise.
        unsafe {
            match ring.as_mut().and_then(|ring| ring.open(self)) {
                Some(slots) => slots.upload(self, stream, to, slice::from_raw_parts(from, bytes)),
                None => {
                    let status = (self.driver.api.copy_to_device)(to, from.cast(), bytes, stream);
                    self.check(status, "copying to the card")
                }
            }
        }
    }

    /// An event that the caller destroys. The card must be current.
    pub fn create_event(&self, flags: u32) -> Result<SendHandle, Error> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        self.check(unsafe { (self.driver.api.event_create)(&mut handle, flags) }, "making an event")?;
        Ok(SendHandle(handle))
    }

    /// Makes the card this thread's current one, until the guard puts back whatever the host had.
    pub fn enter(&self) -> Result<ContextGuard<'_>, Error> {
        let mut previous = self.device;
        match &self.driver.platform {
            Platform::Cuda { api, .. } => {
                let context = self.primary(api)?;
                // SAFETY: we hold a reference to the context.
                self.check(unsafe { (api.context_push)(context) }, "entering the context")?;
            }
            Platform::Hip(api) => {
                // SAFETY: the pointer is to a live integer.
                self.check(unsafe { (api.get_device)(&mut previous) }, "asking for the current card")?;
                // SAFETY: the driver listed this device.
                self.check(unsafe { (api.set_device)(self.device) }, "selecting the card")?;
            }
        }
        // In the default capture mode, an allocation, a free or a synchronization on this thread would fail while
        // another library captures a stream, and would invalidate that capture.
        let mut mode = self.constant(CAPTURE_RELAXED);
        // SAFETY: the pointer is to a live integer.
        let swapped = unsafe { (self.driver.api.exchange_capture_mode)(&mut mode) };
        let capture_mode = self.check(swapped, "relaxing the capture mode").ok().map(|()| mode);
        Ok(ContextGuard { context: self, previous, capture_mode, _this_thread: PhantomData })
    }

    pub fn primary(&self, api: &CudaApi) -> Result<Handle, Error> {
        if self.primary.get().is_none() {
            if self.spins_on_wait {
                self.spin_while_waiting(api).unwrap_or_else(|error| log::debug!("{error}"));
            }
            let mut context = ptr::null_mut();
            // SAFETY: the pointer is to a live handle.
            self.check(unsafe { (api.context_retain)(&mut context, self.device) }, "making a context")?;
            if self.primary.set(SendHandle(context)).is_err() {
                // SAFETY: another thread came first, and this gives back only the reference just taken.
                unsafe { (api.context_release)(self.device) };
            }
        }
        Ok(self.primary.wait().0)
    }

    /// The host shares the primary context, so a scheduling policy that it has set is left alone.
    fn spin_while_waiting(&self, api: &CudaApi) -> Result<(), Error> {
        let [mask, spin] = [SCHEDULE_MASK, SCHEDULE_SPIN].map(|flag| self.constant(flag).cast_unsigned());
        let (mut flags, mut is_active) = (0, 0);
        // SAFETY: both pointers are to live integers.
        let status = unsafe { (api.context_state)(self.device, &mut flags, &mut is_active) };
        self.check(status, "reading the context's flags")?;
        if flags & mask != 0 {
            return Ok(());
        }
        // SAFETY: the driver listed this device, and since CUDA 11 the context may be in use.
        self.check(
            unsafe { (api.context_set_flags)(self.device, flags | spin) },
            "setting the context's flags",
        )
    }

    /// Whether both belong to one driver, so that each can copy to the other and wait for its events.
    pub fn is_peer_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.driver, &other.driver)
    }

    pub fn constant(&self, constant: Constant) -> c_int {
        constant.of(self.driver.vendor())
    }

    pub fn check(&self, status: Status, action: impl Display) -> Result<(), Error> {
        self.driver.check(status, action).map_err(|message| self.error(message))
    }

    /// Like [`Self::check`], but reports exhaustion as [`Error::OutOfMemory`] of the memory that `pool` names.
    pub fn check_allocation(
        &self,
        status: Status,
        action: &str,
        bytes: usize,
        pool: &str,
    ) -> Result<(), Error> {
        let checked = self.check(status, format_args!("{action} {bytes} bytes"));
        if status == self.constant(OUT_OF_MEMORY) {
            return Err(Error::OutOfMemory { device: pool.into(), bytes });
        }
        checked
    }

    pub fn error(&self, message: impl Display) -> Error {
        Error::Device { device: self.name.clone(), message: message.to_string() }
    }

    pub fn wrong_device(&self) -> Error {
        Error::WrongDevice { device: self.name.clone() }
    }

    /// Frees something once no work of ours can still be using it. A failure means that the driver is lost or the
    /// process is ending, and then there is nothing left to free.
    pub fn release(&self, free: impl FnOnce(&DriverApi) -> Status) {
        let released = self.enter().and_then(|current| {
            // SAFETY: the context is current.
            let idle = unsafe { live_streams::synchronize(self) };
            self.check(free(current.api()), "freeing").and(self.check(idle, "waiting for the card"))
        });
        if let Err(error) = released {
            log::debug!("{error}");
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let stream = self.transfers.get().copied();
        if stream.is_some() || self.ring().is_some_and(|ring| matches!(*ring, PinnedRing::Open(_))) {
            self.release(|api| {
                self.uploads().free(api);
                self.ring().into_iter().for_each(|mut ring| ring.free(api));
                // SAFETY: every buffer holds the context, so none is left to use the stream.
                stream.map_or(0, |stream| unsafe { live_streams::destroy(self, stream) })
            });
        }
        if let (Platform::Cuda { api, .. }, Some(_)) = (&self.driver.platform, self.primary.get()) {
            // SAFETY: this gives back our one reference.
            unsafe { (api.context_release)(self.device) };
        }
    }
}

/// Keeps a card current on this thread, and restores the previous state when dropped.
pub(crate) struct ContextGuard<'a> {
    context: &'a Context,
    /// HIP's previous device. CUDA keeps a context stack instead.
    previous: c_int,
    /// The thread's previous stream capture mode.
    capture_mode: Option<c_int>,
    _this_thread: PhantomData<Handle>,
}

impl ContextGuard<'_> {
    pub fn api(&self) -> &DriverApi {
        &self.context.driver.api
    }

    /// A stream that is not ordered against the host's default stream. The caller [destroys](live_streams::destroy) it.
    pub fn create_stream(&self) -> Result<SendHandle, Error> {
        let mut stream = ptr::null_mut();
        let flags = self.context.constant(STREAM_NON_BLOCKING).cast_unsigned();
        // SAFETY: the pointer is to a live handle.
        self.context.check(unsafe { (self.api().stream_create)(&mut stream, flags) }, "making a stream")?;
        live_streams::add(self.context, SendHandle(stream));
        Ok(SendHandle(stream))
    }

    pub fn transfer_stream(&self) -> Result<Handle, Error> {
        let slot = &self.context.transfers;
        if slot.get().is_none()
            && let Err(spare) = slot.set(self.create_stream()?)
        {
            // SAFETY: another thread came first, so nothing has used this one.
            unsafe { live_streams::destroy(self.context, spare) };
        }
        Ok(slot.wait().0)
    }
}

impl Drop for ContextGuard<'_> {
    fn drop(&mut self) {
        if let Some(mut mode) = self.capture_mode {
            // SAFETY: the pointer is to a live integer.
            unsafe { (self.api().exchange_capture_mode)(&mut mode) };
        }
        match &self.context.driver.platform {
            // SAFETY: `enter` pushed on this thread.
            Platform::Cuda { api, .. } => unsafe { (api.context_pop)(&mut ptr::null_mut()) },
            // SAFETY: the device was current before.
            Platform::Hip(api) => unsafe { (api.set_device)(self.previous) },
        };
    }
}
