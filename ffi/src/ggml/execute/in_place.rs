//! Repairs a graph in which ggml's scheduler has put an in-place op and the tensor that it overwrites on different backends.
//!
//! The scheduler gives such an op a copy of the tensor to read, but its result still lies in the original. Later readers
//! on the op's backend get copies too, which are made before the op has run. The repair happens after the graph is
//! split and before it is allocated, when both can still be changed.

use std::ptr;
use std::sync::Arc;

use gyre_cpu::{Cpu, CpuOptions};

use super::*;

const HOST_CPU: &str = "CPU";

/// Host memory for a tensor that the host's CPU backend overwrites.
struct HostMemory {
    bytes: Arc<dyn Buffer>,
    buffer: *mut abi::Buffer,
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: the buffer is this value's own, and does not own the bytes.
        unsafe { (ggml().functions.ggml_backend_buffer_free)(self.buffer) }
    }
}

/// What a backend keeps of the graphs that it has repaired, by the addresses of their tensors' structs. Nothing says when
/// a graph ends, but a tensor has ended once another is built in its place.
#[derive(Default)]
pub struct InPlaceRepairs {
    memory: HashMap<usize, HostMemory>,
    /// For the first node of each split that could not be repaired, the reason.
    failures: HashMap<usize, String>,
}

impl InPlaceRepairs {
    /// Repairs what concerns `split`, the nodes that the `backend` of this name is given from `graph`. The backend of a
    /// separated op then uses the tensor itself, and no copy. If that is the host's CPU backend, the tensor moves to host
    /// memory, where our devices [reach it](super::cross_device).
    ///
    /// # Safety
    /// The graph has been split, and not yet allocated. Nothing else reads its tensors meanwhile.
    pub unsafe fn repair(&mut self, split: &[Tensor], graph: UseCounts, backend: &str) {
        let Some(first) = split.first().map(|first| first.identity()) else { return };
        // SAFETY: the caller's promise.
        match unsafe { self.try_repair(split, graph, backend) } {
            Ok(()) => self.failures.remove(&first),
            Err(error) => self.failures.insert(first, error.to_string()),
        };
    }

    /// Fails for a split that would give wrong results.
    pub fn check(&self, split: &[Tensor]) -> Result<(), Error> {
        let failure = split.first().and_then(|first| self.failures.get(&first.identity()));
        failure.map_or(Ok(()), |why| Err(Error::Misuse(why.clone())))
    }

    /// # Safety
    /// As for [`Self::repair`].
    unsafe fn try_repair(&mut self, split: &[Tensor], graph: UseCounts, backend: &str) -> Result<(), Error> {
        let ours = split.iter().filter(|&&node| is_separated(node, backend));
        let mut separated: HashSet<_> = ours.map(|node| (node.owner(), backend)).collect();
        let mut moves = Vec::new();
        for owner in graph.tensors().filter(|&node| is_separated(node, HOST_CPU)).map(Tensor::owner) {
            let mut touched = split.iter().flat_map(|&ours| ours.sources().chain([ours]));
            if owner.buffer().is_none() && touched.any(|ours| ours.owner() == owner) {
                let memory = self.memory_for(owner)?;
                moves.push((owner.as_ptr(), memory.buffer, memory.bytes.address()));
                separated.insert((owner, HOST_CPU));
            }
        }
        if separated.is_empty() {
            return Ok(());
        }
        let (reads, mut sources) = (Reads::of(graph), Vec::new());
        for (owner, backend) in separated {
            for alias in graph.tensors().filter(|alias| alias.owner() == owner) {
                let copied =
                    reads.of_copies(alias)?.into_iter().filter(|read| read.source.is_copy_for(backend));
                sources.extend(copied.map(|read| (read.reader.as_ptr(), read.index, alias.as_ptr())));
            }
        }
        // SAFETY: the caller's promise, and no `Tensor` is used from here on. The allocator passes over a tensor that
        // has memory, and lays its views there.
        unsafe {
            for (owner, buffer, address) in moves {
                ((*owner).buffer, (*owner).data) = (buffer, ptr::with_exposed_provenance_mut(address));
            }
            for (reader, index, alias) in sources {
                (*reader).src[index] = alias;
            }
        }
        Ok(())
    }

    fn memory_for(&mut self, tensor: Tensor) -> Result<&HostMemory, Error> {
        if self.memory.get(&tensor.identity()).is_none_or(|known| known.bytes.size() < tensor.span()) {
            let bytes = Cpu::new(&CpuOptions::default()).allocate(tensor.span())?;
            let start = ptr::with_exposed_provenance_mut(bytes.address());
            // SAFETY: the bytes are aligned for any tensor, and outlive the buffer.
            let buffer = unsafe { (ggml().functions.ggml_backend_cpu_buffer_from_ptr)(start, bytes.size()) };
            self.memory.insert(tensor.identity(), HostMemory { bytes, buffer });
        }
        Ok(&self.memory[&tensor.identity()])
    }
}

/// Whether the scheduler has put `node` on the backend of this name, and what it overwrites on another.
fn is_separated(node: Tensor, backend: &str) -> bool {
    node.owner() != node
        && node.sources().all(|source| source.owner() != node.owner())
        && node.sources().any(|source| source.is_copy_for(backend))
}

#[derive(Clone, Copy)]
struct Read<'a> {
    reader: Tensor<'a>,
    index: usize,
    source: Tensor<'a>,
}

/// Where a split graph reads its scheduler's copies.
struct Reads<'a> {
    /// The reads of each copy.
    copies: Vec<Vec<Read<'a>>>,
    /// How many reads of each tensor go to copies, unless none does.
    originals: HashMap<Tensor<'a>, usize>,
}

impl<'a> Reads<'a> {
    fn of(graph: UseCounts<'a>) -> Self {
        let mut by_source = HashMap::<Tensor, Vec<Read>>::new();
        for (reader, index) in
            graph.tensors().flat_map(|reader| (0..GGML_MAX_SRC).map(move |at| (reader, at)))
        {
            if let Some(source) = reader.source(index) {
                by_source.entry(source).or_default().push(Read { reader, index, source });
            }
        }
        let mut lost_reads = |tensor| {
            let lost =
                graph.of(tensor)?.saturating_sub(by_source.remove(&tensor).map_or(0, |reads| reads.len()));
            (lost > 0).then_some((tensor, lost))
        };
        let originals = graph.tensors().filter_map(&mut lost_reads).collect();
        Self { originals, copies: by_source.into_values().collect() }
    }

    /// A copy shows only the name and the layout of its `original`, and the layers of a model may repeat both. But a
    /// host builds each node after its sources, at rising addresses, so the copy is one that is first read between
    /// the original and the next that looks the same.
    fn of_copies(&self, original: Tensor<'a>) -> Result<Vec<Read<'a>>, Error> {
        let Some(&count) = self.originals.get(&original) else { return Ok(Vec::new()) };
        let is_twin = |other: &&Tensor| other.has_layout_of(original) && other.name() == original.name();
        let twins: Vec<usize> = self.originals.keys().filter(is_twin).map(|twin| twin.identity()).collect();
        let end =
            twins.iter().copied().filter(|&twin| twin > original.identity()).min().unwrap_or(usize::MAX);
        let is_its_copy = |reads: &&Vec<Read>| {
            let first_reader = reads.iter().map(|read| read.reader.identity()).min().unwrap_or(0);
            reads[0].source.may_be_copy_of(original)
                && (twins.len() == 1 || (original.identity()..end).contains(&first_reader))
        };
        let reads: Vec<_> = self.copies.iter().filter(is_its_copy).flatten().copied().collect();
        if reads.len() != count {
            return Err(Error::Misuse(format!(
                "the scheduler has separated an in-place op from its tensor, and gyre cannot tell apart the copies of the \
                 tensors named `{}`; give them names of their own",
                original.name()
            )));
        }
        Ok(reads)
    }
}
