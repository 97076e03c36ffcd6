//! Runs a node that has operands in another device's memory, over copies of those.
//!
//! ggml's scheduler makes such nodes around an [in-place op](super::in_place) that it has separated from its tensor.

use super::*;

/// The operands of `node`, itself included, that lie where the device cannot work.
pub fn operands<'a>(node: Tensor<'a>, memory: &Memory) -> impl Iterator<Item = Tensor<'a>> {
    let is_on_other_device = |tensor: &Tensor| !tensor.is_empty() && memory.holds(*tensor) == Some(false);
    node.sources().chain([node]).filter(move |it| is_on_other_device(it) && !node.is_leaf_or_view())
}

/// Computes `node`, which the support check accepts, and waits for it.
///
/// # Safety
/// The operands' memory is valid and idle.
pub unsafe fn run(
    node: Tensor,
    device: &dyn Device,
    memory: &Memory,
    queue: &mut dyn Queue,
) -> Result<(), Error> {
    let (host, mut bytes, mut copies) = (&ggml().functions, Vec::new(), HashMap::new());
    // The result is fetched too, and last: the op may write only a part of it, and it may have gaps.
    for tensor in operands(node, memory) {
        bytes.resize(tensor.span(), 0);
        // SAFETY: the caller's promise; `bytes` has room for the tensor's span.
        unsafe { (host.ggml_backend_tensor_get)(tensor.as_ptr(), bytes.as_mut_ptr().cast(), 0, bytes.len()) };
        // The support check assumed this alignment.
        let offset = tensor.data().addr() % BUFFER_ALIGNMENT;
        let buffer = device.allocate(offset + bytes.len())?;
        buffer.write(offset, &bytes)?;
        copies.insert(tensor, Operand { buffer, offset });
    }
    // SAFETY: the caller's promise, and the steps end with this call.
    let locate = |tensor| copies.get(&tensor).cloned().map_or_else(|| unsafe { memory.locate(tensor) }, Ok);
    queue.run(&memory.adapt(split::unfused_steps(&[node], device, locate)?)?)?;
    queue.synchronize()?;
    if let Some(result) = copies.get(&node) {
        result.buffer.read(result.offset, &mut bytes)?;
        // SAFETY: as for fetching it.
        unsafe { (host.ggml_backend_tensor_set)(node.as_ptr(), bytes.as_ptr().cast(), 0, bytes.len()) };
    }
    Ok(())
}
