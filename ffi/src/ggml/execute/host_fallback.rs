//! Host fallback: runs a node that gyre lacks on the host's own CPU backend, over copies of its operands.
//!
//! This is for hosts that have nowhere else to run it. stable-diffusion.cpp's own fallback writes in place through GPU
//! addresses, and its older releases have none. ggml's RPC client claims every op for its server, which never calls
//! `supports_op` and aborts on a graph that fails. And an in-place op can run only on the device that has its tensor.

use std::ops::Range;
use std::ptr::NonNull;

use super::*;
use crate::ggml::host::cpu_backend::{self, CpuBackend, ShadowTensor};

/// A copy keeps its address modulo this, which suits any vector type.
const ALIGNMENT: usize = 64;

static HOST_CHECKS_SUPPORT: AtomicBool = AtomicBool::new(false);

/// Records that the host calls `supports_op`, and so can run a refused node elsewhere.
pub fn note_support_query() {
    HOST_CHECKS_SUPPORT.store(true, Ordering::Relaxed);
}

/// Whether `node` may use host fallback, if it is refused. It `is_tied` to a device if no other can reach its result.
pub fn can_fall_back(node: Tensor, is_tied: bool) -> bool {
    // A custom op names a function in what may be another process, and AdamW also writes its sources.
    let is_portable = || !node.op().contains("CUSTOM") && node.op() != "OPT_STEP_ADAMW";
    let has_no_fallback = is_tied || !HOST_CHECKS_SUPPORT.load(Ordering::Relaxed);
    let is_needed = ggml().is_built_for_stable_diffusion() || (has_no_fallback && is_portable());
    is_needed && cpu_backend::supports(node)
}

/// Computes `node` for the device that has `memory`, on `threads` threads. A card's operands are copied.
///
/// # Safety
/// The operands' memory is valid and idle.
pub unsafe fn run(cpu: &mut CpuBackend, node: Tensor, memory: &Memory, threads: usize) -> Result<(), Error> {
    let host = &ggml().functions;
    let sources = (0..GGML_MAX_SRC).map(|index| node.source(index));
    // The result is fetched too: the op may write only a part of it, and it may have gaps.
    let mut copied: Vec<_> = sources.clone().flatten().chain([node]).filter(|it| !it.is_empty()).collect();
    let is_on_other_device = |tensor: Tensor| memory.holds(tensor) == Some(false);
    for &tensor in copied.iter().filter(|&&tensor| !is_on_other_device(tensor)) {
        // SAFETY: the caller's promise. This checks that it has memory.
        unsafe { memory.locate(tensor) }?;
    }
    copied.retain(|&tensor| memory.has_own_buffers() || is_on_other_device(tensor));
    let mut mirror = Mirror::of(&copied)?;
    for &tensor in &copied {
        // SAFETY: the caller's promise; the mirror has room for the tensor's span.
        unsafe {
            (host.ggml_backend_tensor_get)(
                tensor.as_ptr(),
                mirror.address_of(tensor).cast(),
                0,
                tensor.span(),
            )
        };
    }

    let mut shadow = |tensor| ShadowTensor::new(tensor, mirror.address_of(tensor));
    let (result, sources) = (shadow(node), sources.map(|source| source.map(&mut shadow)).collect());
    // SAFETY: the caller's promise, and the mirror has room for each tensor that it stands for.
    unsafe { cpu.compute(result, sources, threads) }?;
    if copied.contains(&node) {
        // SAFETY: as for fetching it.
        unsafe {
            (host.ggml_backend_tensor_set)(node.as_ptr(), mirror.address_of(node).cast(), 0, node.span())
        };
    }
    Ok(())
}

/// Host memory for some ranges of the host's buffers. Tensors that overlap there overlap alike here, which an op
/// that works in place relies on.
struct Mirror(Vec<(Span, Vec<u8>)>);

/// A buffer, and addresses in it. Those of two devices may be the same.
type Span = (Option<NonNull<abi::Buffer>>, Range<usize>);

impl Mirror {
    fn of(tensors: &[Tensor]) -> Result<Self, Error> {
        let mut spans: Vec<Span> = tensors.iter().map(|it| (it.buffer(), it.addresses())).collect();
        spans.sort_by_key(|(buffer, span)| (*buffer, span.start));
        spans.dedup_by(|(buffer, next), (last_buffer, last)| {
            let overlaps = buffer == last_buffer && next.start <= last.end;
            last.end = if overlaps { last.end.max(next.end) } else { last.end };
            overlaps
        });
        let reserve = |span: Span| {
            let (bytes, mut room) = (span.1.len() + ALIGNMENT, Vec::new());
            room.try_reserve_exact(bytes)
                .map_err(|_| Error::OutOfMemory { device: "the host".into(), bytes })?;
            Ok((span, room))
        };
        spans.into_iter().map(reserve).collect::<Result<_, _>>().map(Self)
    }

    /// Where the copy of `tensor` is, or the tensor itself if it has none.
    fn address_of(&mut self, tensor: Tensor) -> *mut u8 {
        let address = tensor.data().addr();
        let holder = self.0.iter_mut().find(|((buffer, span), _)| {
            *buffer == tensor.buffer() && (span.start..=span.end).contains(&address)
        });
        holder.map_or(tensor.data(), |((_, span), room)| {
            let skipped = span.start.wrapping_sub(room.as_ptr().addr()) % ALIGNMENT;
            room.as_mut_ptr().wrapping_add(skipped + address - span.start)
        })
    }
}
