//! Mends a graph in which ggml's scheduler has parted an op in place from the tensor that it overwrites.
//!
//! The scheduler gives such an op a copy of the tensor to read, but its result still lies in the first. It also takes
//! the views of that result to be where the tensor is, and copies them before the op has run. This runs between the
//! splitting of a graph and its allocation, when both can still be changed.

use std::collections::HashMap;
use std::iter::successors;
use std::sync::Arc;

use gyre_cpu::{Cpu, CpuOptions};
use gyre_graph::{Buffer, Device, Error};

use super::abi::{self, GGML_MAX_SRC};
use super::host::ggml;
use super::needs::Uses;
use super::tensor::Tensor;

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

/// That memory, by the address of the tensor's struct. Nothing says when a graph ends, but a tensor has ended once
/// another is built in its place.
#[derive(Default)]
pub struct Rehomed(HashMap<usize, HostMemory>);

impl Rehomed {
    fn memory_for(&mut self, tensor: Tensor) -> Result<&HostMemory, Error> {
        if self.0.get(&tensor.identity()).is_none_or(|known| known.bytes.size() < tensor.span()) {
            let bytes = Cpu::new(&CpuOptions::default()).allocate(tensor.span())?;
            let start = std::ptr::with_exposed_provenance_mut(bytes.address());
            // SAFETY: the bytes are aligned for any tensor, and outlive the buffer.
            let buffer = unsafe { (ggml().functions.ggml_backend_cpu_buffer_from_ptr)(start, bytes.size()) };
            self.0.insert(tensor.identity(), HostMemory { bytes, buffer });
        }
        Ok(&self.0[&tensor.identity()])
    }
}

/// Whether the scheduler has put `node` on the backend of this name, and what it overwrites on another.
fn is_parted(node: Tensor, backend: &str) -> bool {
    node.owner() != node
        && node.sources().all(|source| source.owner() != node.owner())
        && node.sources().any(|source| source.is_copy_for(backend))
}

/// Mends what concerns `split`, the nodes that the `backend` of this name is given from `graph`. A tensor that the
/// host's CPU backend overwrites moves to host memory, where our devices [reach it](super::foreign).
///
/// # Safety
/// The graph has been split, and not yet allocated. Nothing else reads its tensors meanwhile.
pub unsafe fn mend(split: &[Tensor], graph: Uses, backend: &str, rehomed: &mut Rehomed) -> Result<(), Error> {
    let mut parted: Vec<_> =
        split.iter().filter(|&&node| is_parted(node, backend)).map(|&node| (node, backend)).collect();
    let mut homes = Vec::new();
    for node in graph.tensors().filter(|&node| is_parted(node, HOST_CPU) && node.buffer().is_none()) {
        let owner = node.owner();
        if split.iter().flat_map(|&ours| ours.sources().chain([ours])).any(|ours| ours.owner() == owner) {
            let memory = rehomed.memory_for(owner)?;
            homes.push((owner.as_ptr(), memory.buffer, memory.bytes.address()));
            parted.push((node, HOST_CPU));
        }
    }
    let mut sources = Vec::new();
    for (node, backend) in parted {
        for view in graph.tensors().filter(|&view| is_view_of(view, node)) {
            let copied =
                copied_reads(view, graph)?.into_iter().filter(|read| read.source.is_copy_for(backend));
            sources.extend(copied.map(|read| (read.reader.as_ptr(), read.index, view.as_ptr())));
        }
    }
    // SAFETY: the caller's promise, and no `Tensor` is used from here on. The allocator passes over a tensor that
    // has memory, and lays its views there.
    unsafe {
        for (owner, buffer, address) in homes {
            ((*owner).buffer, (*owner).data) = (buffer, std::ptr::with_exposed_provenance_mut(address));
        }
        for (reader, index, view) in sources {
            (*reader).src[index] = view;
        }
    }
    Ok(())
}

fn is_view_of<'a>(view: Tensor<'a>, node: Tensor<'a>) -> bool {
    let viewed = |&view: &Tensor<'a>| view.source(0).filter(|_| view.is_leaf_or_view());
    view.owner() == node.owner() && successors(Some(view), viewed).skip(1).any(|viewed| viewed == node)
}

struct Read<'a> {
    reader: Tensor<'a>,
    index: usize,
    source: Tensor<'a>,
}

/// Where nodes read a scheduler's copy of `view`.
///
/// A copy shows only the name and the layout of its original, and the layers of a model may repeat both. But a host
/// builds each node after its sources, at rising addresses, so the copy is one that is first read between `view` and
/// the next that looks the same.
fn copied_reads<'a>(view: Tensor<'a>, graph: Uses<'a>) -> Result<Vec<Read<'a>>, Error> {
    let reads_of = |reader: Tensor<'a>| {
        (0..GGML_MAX_SRC).filter_map(move |index| Some(Read { reader, index, source: reader.source(index)? }))
    };
    let (direct, others): (Vec<_>, Vec<_>) =
        graph.tensors().flat_map(reads_of).partition(|read| read.source == view);
    let mut reads: Vec<_> = others.into_iter().filter(|read| read.source.may_be_copy_of(view)).collect();
    let twins = graph
        .tensors()
        .filter(|&other| other != view && other.has_layout_of(view) && other.name() == view.name());
    let twins: Vec<usize> = twins.map(Tensor::identity).collect();
    if !twins.is_empty() {
        let end = twins.into_iter().filter(|&twin| twin > view.identity()).min().unwrap_or(usize::MAX);
        let mut first_readers = HashMap::new();
        for read in &reads {
            let first = first_readers.entry(read.source).or_insert(usize::MAX);
            *first = read.reader.identity().min(*first);
        }
        reads.retain(|read| (view.identity()..end).contains(&first_readers[&read.source]));
    }
    if graph.of(view).is_some_and(|uses| uses != direct.len() + reads.len()) {
        let name = view.name();
        return Err(Error::Misuse(format!(
            "the scheduler has parted an op in place from its tensor, and several of its views are named `{name}`"
        )));
    }
    Ok(reads)
}
