//! The asynchronous callbacks of a GPU's backend: copies, events and synchronization.

use std::ptr::NonNull;

use super::*;
use crate::ggml::abi::{AsyncCallbacks, Word};
use crate::ggml::memory::Int8Weights;

pub const CALLBACKS: AsyncCallbacks = AsyncCallbacks {
    set_tensor_async,
    get_tensor_async,
    cpy_tensor_async,
    synchronize,
    event_record,
    event_wait,
};

impl Backend {
    /// Where the byte at `offset` of a tensor is on the card.
    ///
    /// # Safety
    /// `tensor` is the host's, and its memory stays valid until the queue is done with it.
    unsafe fn locate(&self, tensor: *const abi::Tensor, offset: usize) -> Result<Operand, Error> {
        // SAFETY: the caller's promise.
        let tensor =
            unsafe { Tensor::new(tensor) }.ok_or_else(|| Error::Misuse("a copy has no tensor".into()))?;
        // SAFETY: likewise.
        Ok(unsafe { self.context.memory.locate(tensor) }?.after(offset))
    }

    /// The device's weights, if a copy of `bytes` bytes at `at` overlaps any that may not be in the host's form.
    fn weights_at(&self, at: &Operand, bytes: usize) -> Option<&Int8Weights> {
        self.context.memory.int8().filter(|int8| int8.overlaps(at, bytes))
    }

    /// Starts a copy of `bytes` bytes at `data` to `offset` of a tensor.
    ///
    /// # Safety
    /// As for [`Self::locate`], and likewise for `data`.
    unsafe fn upload(
        &self,
        State { queue, prefetch, .. }: &mut State,
        tensor: *const abi::Tensor,
        data: *const c_void,
        offset: usize,
        bytes: usize,
    ) -> Result<(), Error> {
        // llama.cpp uploads weights through a backend that runs no graph, so the buffer must remember.
        let mark_corrupt = |_: &Error| {
            // SAFETY: the caller's promise.
            unsafe { Tensor::new(tensor) }.into_iter().for_each(|it| self.context.memory.mark_corrupt(it))
        };
        // SAFETY: likewise.
        let (from, to) = unsafe { (borrowed(data, bytes), self.locate(tensor, offset)?) };
        if let Some(weights) = self.weights_at(&to, bytes) {
            queue.synchronize().and_then(|()| weights.release(&to, bytes)).inspect_err(mark_corrupt)?;
        }
        let done = prefetch.take(data, &to, bytes, &mut **queue);
        queue.copy(&from.after(done), &to.after(done), bytes - done).inspect_err(mark_corrupt)
    }

    /// Starts a scheduler's copy of weights that may have been prefetched.
    ///
    /// # Safety
    /// As for [`Self::locate`].
    unsafe fn upload_weights(&self, from: *const abi::Tensor, to: *const abi::Tensor) -> Option<()> {
        // SAFETY: the caller's promise.
        let (from, mut state) = (unsafe { Tensor::new(from) }?, self.state.lock());
        (from.is_in_host_memory() && state.prefetch.awaits(from.data().cast())).then_some(())?;
        // SAFETY: likewise, and no backend writes weights that are prefetched.
        let started = unsafe { self.upload(&mut state, to, from.data().cast(), 0, from.span()) };
        started.inspect_err(|error| log::debug!("{error}")).ok()
    }

    /// Starts a scheduler's copy of an input, if its bytes are on the card already.
    ///
    /// # Safety
    /// As for [`Self::locate`].
    unsafe fn repeat_input(&self, from: *const abi::Tensor, to: *const abi::Tensor) -> Option<()> {
        // SAFETY: the caller's promise.
        let (from, copy, to) = unsafe { (Tensor::new(from)?, Tensor::new(to)?, self.locate(to, 0).ok()?) };
        copy.is_copy_for(&self.context.device.info().name).then_some(())?;
        let mut state = self.state.lock();
        let earlier = state.input_copies.find_or_add(from, &to)?;
        state.queue.copy(&earlier, &to, from.span()).inspect_err(|error| log::debug!("{error}")).ok()
    }

    /// Starts a scheduler's copy of an input that `source` has left in our pinned memory.
    ///
    /// # Safety
    /// As for [`Self::locate`], and `source` is null or a live backend.
    unsafe fn fetch_input(
        &self,
        source: *mut abi::Backend,
        from: *const abi::Tensor,
        to: *const abi::Tensor,
    ) -> Option<()> {
        let DeviceContext { device, memory, layout, .. } = self.context;
        // SAFETY: the caller's promise. A backend's table follows its GUID.
        let (from, copy, to, synchronize) = unsafe {
            let table = NonNull::new(source)?.cast::<Word>().add(1);
            let synchronize = table.add(layout.backend.position("synchronize")?).read();
            (Tensor::new(from)?, Tensor::new(to)?, self.locate(to, 0).ok()?, synchronize)
        };
        let (State { queue, direct_inputs, .. }, bytes) = (&mut *self.state.lock(), from.span());
        // A backend with nothing to synchronize has finished its work.
        let is_direct = direct_inputs.suits(bytes)
            && synchronize.is_null()
            && from.buffer_type() == Some(memory.pinned_type())
            && copy.is_copy_for(&device.info().name)
            && self.weights_at(&to, bytes).is_none();
        // SAFETY: the scheduler starts our graph next, which waits for the copy.
        let from = is_direct.then(|| unsafe { borrowed(from.data().cast(), bytes) })?;
        let started = direct_inputs.start((&**device, &mut **queue), &from, &to, bytes);
        started.inspect_err(|error| log::debug!("{error}")).ok()
    }

    /// # Safety
    /// `handle` is a live event of any backend.
    unsafe fn event<'a>(&self, handle: *mut abi::Event) -> Result<&'a dyn Event, Error> {
        // SAFETY: the caller's promise.
        unsafe { event::of(handle, self.owner) }
            .ok_or_else(|| Error::WrongDevice { device: self.context.to_string() })
    }
}

/// Runs a callback that returns no status, behind the guard, and keeps its failure for the next graph.
///
/// # Safety
/// `backend` is ours, as any that the host finds these callbacks in is.
unsafe fn with(backend: *mut abi::Backend, body: impl FnOnce(&Backend, &mut State) -> Result<(), Error>) {
    guard((), || {
        // SAFETY: the caller's promise.
        let backend = unsafe { Object::<Backend>::state(backend) };
        let mut state = backend.state.lock();
        if let Err(error) = body(backend, &mut state) {
            log::error!("{} failed: {error}", backend.context);
            state.unreported = Some(error);
        }
    });
}

/// # Safety
/// As for [`gyre_gpu::borrow_host_memory`].
unsafe fn borrowed(data: *const c_void, bytes: usize) -> Operand {
    // SAFETY: the caller's promise.
    Operand { buffer: unsafe { gyre_gpu::borrow_host_memory(data.cast_mut().cast(), bytes) }, offset: 0 }
}

unsafe extern "C" fn set_tensor_async(
    backend: *mut abi::Backend,
    tensor: *mut abi::Tensor,
    data: *const c_void,
    offset: usize,
    bytes: usize,
) {
    // SAFETY: the backend is ours, and the host lends the tensor's memory and `data` until it synchronizes.
    unsafe { with(backend, |this, state| this.upload(state, tensor, data, offset, bytes)) }
}

unsafe extern "C" fn get_tensor_async(
    backend: *mut abi::Backend,
    tensor: *const abi::Tensor,
    data: *mut c_void,
    offset: usize,
    bytes: usize,
) {
    // SAFETY: the backend is ours, and the host lends the tensor's memory and `data` until it synchronizes.
    unsafe {
        with(backend, |this, State { queue, .. }| {
            let from = this.locate(tensor, offset)?;
            let Some(weights) = this.weights_at(&from, bytes) else {
                return queue.copy(&from, &borrowed(data, bytes), bytes);
            };
            queue.synchronize()?;
            weights.read(&from, slice::from_raw_parts_mut(data.cast(), bytes))
        })
    }
}

/// Copies within a card, or to another of the same vendor. False leaves the copy to the host, which goes through its own memory.
unsafe extern "C" fn cpy_tensor_async(
    source: *mut abi::Backend,
    destination: *mut abi::Backend,
    from: *const abi::Tensor,
    to: *mut abi::Tensor,
) -> bool {
    // SAFETY: the destination is ours. Every backend starts with its GUID, so the source is too past the first check.
    // The host lends the tensors' memory until it synchronizes.
    guard(false, || unsafe {
        if source.is_null() || !ptr::addr_eq(source.cast::<Word>().read(), GUID.as_ptr()) {
            let this = Object::<Backend>::state(destination);
            return this
                .upload_weights(from, to)
                .or_else(|| this.repeat_input(from, to))
                .or_else(|| this.fetch_input(source, from, to))
                .is_some();
        }
        let [source, destination] = [source, destination].map(|it| Object::<Backend>::state(it));
        let bytes = Tensor::new(from).map_or(0, Tensor::span);
        let (Ok(from), Ok(to)) = (source.locate(from, 0), destination.locate(to, 0)) else { return false };
        let is_plain = source.weights_at(&from, bytes).or(destination.weights_at(&to, bytes)).is_none();
        let copy = || copy_between(source, destination, &from, &to, bytes);
        is_plain
            && !source.context.memory.is_host()
            && copy().inspect_err(|error| log::debug!("{error}")).is_ok()
    })
}

/// The source's queue copies, so that its later work cannot overwrite `from` too early. Each queue waits for the
/// other: the destination may still be reading `to`, and must then see the copy.
fn copy_between(
    source: &Backend,
    destination: &Backend,
    from: &Operand,
    to: &Operand,
    bytes: usize,
) -> Result<(), Error> {
    let order = |first: &Backend, second: &Backend| {
        let event = first.context.device.create_event()?;
        first.state.lock().queue.record(&*event)?;
        second.state.lock().queue.wait(&*event)
    };
    order(destination, source)?;
    source.state.lock().queue.copy(from, to, bytes)?;
    order(source, destination)
}

unsafe extern "C" fn synchronize(backend: *mut abi::Backend) {
    // SAFETY: the backend is ours.
    unsafe {
        with(backend, |_, state| {
            state.direct_inputs.is_queue_busy = false;
            state.queue.synchronize()
        })
    }
}

unsafe extern "C" fn event_record(backend: *mut abi::Backend, event: *mut abi::Event) {
    // SAFETY: the backend is ours, and the host lends the event.
    unsafe { with(backend, |this, state| state.queue.record(this.event(event)?)) }
}

unsafe extern "C" fn event_wait(backend: *mut abi::Backend, event: *mut abi::Event) {
    // SAFETY: the backend is ours, and the host lends the event.
    unsafe {
        with(backend, |this, State { queue, .. }| {
            let event = this.event(event)?;
            match queue.wait(event) {
                // One vendor's queue cannot wait for another's event, so the host does.
                Err(Error::WrongDevice { .. }) => event.synchronize(),
                outcome => outcome,
            }
        })
    }
}
