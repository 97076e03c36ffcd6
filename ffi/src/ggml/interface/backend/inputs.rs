//! The copies that a scheduler makes of a split's inputs from other backends.

use gyre_graph::Device;

use super::*;

/// A buffer, and an address and a length in it. Some backends number every buffer from the same address.
type Source = [usize; 3];

/// The copies made for the graph that is about to start. Nothing changes a source or a copy until it does.
///
/// The scheduler copies each view by itself, also when many show the same bytes. Newer stable-diffusion.cpp has a view of
/// its RoPE table for each query and key of each block: for Z-Image, 4 MB some sixty times a step. Only the first need
/// cross the bus.
#[derive(Default)]
pub struct InputCopies(Vec<(Source, Operand)>);

impl InputCopies {
    /// Another place that holds the bytes of `from`. If there is none, the caller has them copied to `to`.
    pub fn find_or_add(&mut self, from: Tensor, to: &Operand) -> Option<Operand> {
        let source = [from.buffer()?.addr().get(), from.data().addr(), from.span()];
        // Every known scheduler starts the graph after its copies. One that gave up instead shows it by starting over.
        if self.0.iter().any(|(_, place)| place.address() == to.address()) {
            self.clear();
        }
        let found = self.0.iter().find(|(known, _)| *known == source).map(|(_, place)| place.clone());
        if found.is_none() {
            self.0.push((source, to.clone()));
        }
        found
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

/// From this size on, the processor takes longer to stage an input than the card takes to fetch it.
const MIN_DIRECT_BYTES: usize = 32 << 10;

/// Inputs that the card reads straight from the host's pinned buffer, such as the results of experts on the CPU.
///
/// The scheduler takes such a copy for done, and may let the CPU overwrite its source in the next split. So
/// `graph_compute` waits for the copies, but only after it has launched the graph.
#[derive(Default)]
pub struct DirectInputs {
    copied: Option<Box<dyn Event>>,
    is_pending: bool,
    /// Whether the queue may have a graph to finish first. The wait would then hold up a pipeline of GPUs.
    pub is_queue_busy: bool,
}

impl DirectInputs {
    pub fn suits(&self, bytes: usize) -> bool {
        bytes >= MIN_DIRECT_BYTES && !self.is_queue_busy
    }

    pub fn start(
        &mut self,
        (device, queue): (&dyn Device, &mut dyn Queue),
        from: &Operand,
        to: &Operand,
        bytes: usize,
    ) -> Result<(), Error> {
        let copied = self.copied.take().map_or_else(|| device.create_event(), Ok)?;
        let copied = self.copied.insert(copied);
        queue.copy(from, to, bytes)?;
        self.is_pending = true;
        queue.record(&**copied).or_else(|_| queue.synchronize())
    }

    /// Waits until the sources have been read.
    pub fn finish(&mut self) -> Result<(), Error> {
        let pending = self.copied.as_ref().filter(|_| std::mem::take(&mut self.is_pending));
        pending.map_or(Ok(()), |copied| copied.synchronize())
    }
}
