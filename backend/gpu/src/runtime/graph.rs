//! A sequence of kernel launches as a CUDA or HIP graph.
//!
//! The graph is built node by node and not by stream capture: during a capture, a device-wide synchronization fails in
//! every thread of the process.

use std::ffi::c_void;

use super::*;
use crate::arch::Vendor;
use crate::runtime::memory::memory;
use crate::runtime::stream::{Geometry, Launch, Stream};
use crate::vendor::driver::{self as api, CudaKernelNode, Edge, GraphApi, HipKernelNode, LaunchAttribute};

/// HIP keeps a graph's arguments on the card, and may crash if it finds no room for them.
const AMD_MIN_FREE_BYTES: usize = 64 << 20;

/// An instantiated graph. It refers to its launches' buffers and kernels, but does not keep them alive.
pub(crate) struct GraphExec {
    context: Arc<Context>,
    api: GraphApi,
    executable: SendHandle,
}

impl GraphExec {
    /// Makes a graph that repeats `launches` in order, and runs none of them.
    pub fn of(context: &Arc<Context>, api: GraphApi, launches: &[Launch]) -> Result<Self, Error> {
        let _current = context.enter()?;
        if context.driver.vendor() == Vendor::Amd && memory(context)?.free < AMD_MIN_FREE_BYTES {
            return Err(context.error("too little memory is free to build a graph"));
        }
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointer is to a live handle.
        context.check(unsafe { (api.create)(&mut graph, 0) }, "starting a graph")?;
        let add = |before, launch| add_node(context, &api, graph, before, launch).map(Some);
        let made = launches.iter().try_fold(None, add).and_then(|_| {
            // SAFETY: the graph is live, and the pointer is to a live handle.
            context.check(unsafe { (api.instantiate)(&mut executable, graph, 0) }, "building a graph")
        });
        // SAFETY: the graph is ours, and its executable does not depend on it.
        unsafe { (api.destroy_graph)(graph) };
        made.map(|()| Self { context: context.clone(), api, executable: SendHandle(executable) })
    }

    pub fn launch(&self, stream: &Stream) -> Result<(), Error> {
        // SAFETY: the executable and the stream are live.
        stream.call("launching a graph", |_, stream| unsafe { (self.api.launch)(self.executable.0, stream) })
    }
}

/// Adds a kernel node that depends on `before`. A PDL launch gets a programmatic edge, which allows the same overlap.
fn add_node(
    context: &Context,
    api: &GraphApi,
    graph: Handle,
    before: Option<Handle>,
    launch: &Launch,
) -> Result<Handle, Error> {
    let (hopper, pdl_edges) = match &context.driver.platform {
        Platform::Cuda { hopper, edges, .. } => (*hopper, edges.filter(|_| launch.uses_pdl)),
        Platform::Hip(_) => (None, None),
    };
    let (Geometry { grid, block, shared_bytes }, function) = (launch.geometry, launch.entry.0);
    let mut parameters = [launch.args.as_ptr().cast_mut().cast::<c_void>()];
    let (block, parameters, null) = ([block, 1, 1], parameters.as_mut_ptr(), ptr::null_mut());
    let cuda = CudaKernelNode { function, grid, block, shared_bytes, parameters, unused: [null; 3] };
    let hip = HipKernelNode { block, extra: null, function, grid, parameters, shared_bytes };
    let kernel: *const c_void = match context.driver.vendor() {
        Vendor::Nvidia => (&raw const cuda).cast(),
        Vendor::Amd => (&raw const hip).cast(),
    };
    let (mut node, dependency) = (ptr::null_mut(), before.filter(|_| pdl_edges.is_none()));
    let count = dependency.as_slice().len();
    let dependency = dependency.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the graph, the node before and the function are live, and the driver copies the argument.
    let status = unsafe { (api.add_kernel)(&mut node, graph, dependency, count, kernel) };
    context.check(status, "adding to a graph")?;
    if let Some((hopper, extents)) = hopper.zip(launch.cluster) {
        let LaunchAttribute { id, value, .. } = &LaunchAttribute::new(api::LAUNCH_CLUSTER_DIM, &extents);
        // SAFETY: the node is a kernel's, and the value is a whole union.
        let status = unsafe { (hopper.set_node_attribute)(node, *id, value.as_ptr().cast()) };
        context.check(status, "giving a graph's kernel its clusters")?;
    }
    if let Some((edges, before)) = pdl_edges.zip(before) {
        // SAFETY: both nodes are kernels' in this graph, and each list has one entry.
        let status = unsafe { (edges.add_edges)(graph, &before, &node, &Edge::PROGRAMMATIC, 1) };
        context.check(status, "ordering a graph")?;
    }
    Ok(node)
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        // SAFETY: the executable is ours, and `release` waits for its launches.
        self.context.release(|_| unsafe { (self.api.destroy_executable)(self.executable.0) });
    }
}
