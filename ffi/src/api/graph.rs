//! Building a graph, and asking a device about its nodes.

use std::sync::atomic::{AtomicU32, Ordering};

use gyre_ops::Params;

use super::arguments::text;
use super::buffer::Buffer;
use super::desc::{Desc, checked};
use super::status::Failure;
use super::*;

/// Nodes in the order that they run. Each is checked as it is added, and a failure leaves the graph as it was.
pub struct Graph {
    pub(super) inner: gyre::Graph,
    pub(super) tensors: Tensors,
}

/// Names a tensor in one graph and in the programs compiled from it. It needs no freeing, and is never 0.
pub type Tensor = u64;

/// One parameter of an op. A flag is 0 or 1, and a list gives its name once for each item.
#[repr(C)]
pub struct Param {
    /// Such as "epsilon".
    pub name: *const c_char,
    /// Its value.
    pub value: f64,
}

/// One use of an op. docs/reference/c-api.md lists the ops, with their parameters and inputs.
#[repr(C)]
pub struct Node {
    /// Such as "rms_norm".
    pub op: *const c_char,
    /// What it reads, in the op's order.
    pub inputs: *const Tensor,
    /// How many inputs there are.
    pub input_count: usize,
    /// In any order. A name that the op lacks is an error.
    pub params: *const Param,
    /// How many parameters there are.
    pub param_count: usize,
}

/// A graph's values. The upper half of a [`Tensor`] names the graph, so that another graph's is detected.
#[derive(Clone)]
pub(super) struct Tensors {
    first: Tensor,
    values: Vec<Value>,
}

impl Tensors {
    fn new() -> Self {
        static NEXT_GRAPH: AtomicU32 = AtomicU32::new(1);
        Self {
            first: Tensor::from(NEXT_GRAPH.fetch_add(1, Ordering::Relaxed).max(1)) << 32,
            values: Vec::new(),
        }
    }

    pub fn value(&self, tensor: Tensor) -> Outcome<Value> {
        let index = tensor.checked_sub(self.first).and_then(|index| usize::try_from(index).ok());
        let value = index.and_then(|index| self.values.get(index)).copied();
        value.ok_or_else(|| invalid(format!("{tensor:#x} is not a tensor of this graph")))
    }
}

/// Runs a function that adds one tensor to `graph`.
///
/// # Safety
/// `out` is null or may be written.
unsafe fn add(
    graph: Option<&mut Graph>,
    out: *mut Tensor,
    make: impl FnOnce(&mut gyre::Graph, &Tensors) -> Outcome<Value>,
) -> Status {
    let body = || {
        let Graph { inner, tensors } = given(graph, "graph")?;
        let value = make(inner, tensors)?;
        tensors.values.push(value);
        Ok(tensors.first + tensors.values.len() as Tensor - 1)
    };
    // SAFETY: the caller's promise.
    unsafe { produce(out, body) }
}

/// Runs a function that adds `node` to `graph`. Its failures name the op.
///
/// # Safety
/// The header's rule holds for `out` and for the pointers in `node`.
unsafe fn add_node(
    graph: Option<&mut Graph>,
    node: Option<&Node>,
    out: *mut Tensor,
    apply: impl FnOnce(&mut gyre::Graph, &Tensors, Op, &[Value]) -> Outcome<Value>,
) -> Status {
    let make = |graph: &mut gyre::Graph, tensors: &Tensors| {
        let node = given(node, "node")?;
        // SAFETY: the caller's promise.
        let (name, inputs, params) = unsafe {
            let inputs = list(node.inputs, node.input_count, "inputs")?;
            (text(node.op, "op")?, inputs, list(node.params, node.param_count, "params")?)
        };
        // SAFETY: the caller's promise.
        let params = params.iter().map(|param| Ok((unsafe { text(param.name, "name") }?, param.value)));
        let build = || {
            let op = Op::named(name, Params::new(params.collect::<Outcome<_>>()?)).map_err(invalid)?;
            let inputs = inputs.iter().map(|&input| tensors.value(input)).collect::<Outcome<Vec<_>>>()?;
            apply(graph, tensors, op, &inputs)
        };
        build().map_err(|failure| Failure { message: format!("{name}: {}", failure.message), ..failure })
    };
    // SAFETY: the caller's promise.
    unsafe { add(graph, out, make) }
}

/// Makes an empty graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_graph_new(out: *mut *mut Graph) -> Status {
    let empty = || Graph { inner: gyre::Graph::new(), tensors: Tensors::new() };
    // SAFETY: the header's rule for pointers.
    unsafe { produce(out, || Ok(Box::into_raw(Box::new(empty())))) }
}

/// Frees the graph. Programs compiled from it stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_graph_free(graph: Option<Box<Graph>>) {
    release(graph);
}

/// Adds an input, whose memory each program has for itself. `gyre_program_write` sets it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_graph_input(
    graph: Option<&mut Graph>,
    desc: Option<&Desc>,
    out: *mut Tensor,
) -> Status {
    // SAFETY: the header's rule for pointers.
    unsafe { add(graph, out, |graph, _| Ok(graph.input(checked(desc)?))) }
}

/// Adds an input that lives in `buffer` from byte `offset` on. Nodes on the buffer's device use it in place. For
/// nodes elsewhere, each run copies it there and copies back what they wrote. Memory that a node writes must not lie
/// in two inputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_graph_input_in(
    graph: Option<&mut Graph>,
    desc: Option<&Desc>,
    buffer: Option<&Buffer>,
    offset: usize,
    out: *mut Tensor,
) -> Status {
    let make = |graph: &mut gyre::Graph, _: &Tensors| {
        let Buffer { device, inner } = given(buffer, "buffer")?;
        Ok(graph.input_in(checked(desc)?, device, inner, offset)?)
    };
    // SAFETY: the header's rule for pointers.
    unsafe { add(graph, out, make) }
}

/// Adds a tensor that is the memory of `source` from byte `offset` on, read as `desc` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_graph_view(
    graph: Option<&mut Graph>,
    desc: Option<&Desc>,
    source: Tensor,
    offset: usize,
    out: *mut Tensor,
) -> Status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        add(graph, out, |graph, tensors| Ok(graph.view(tensors.value(source)?, checked(desc)?, offset)?))
    }
}

/// Adds a node, and infers its result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_graph_apply(
    graph: Option<&mut Graph>,
    node: Option<&Node>,
    out: *mut Tensor,
) -> Status {
    // SAFETY: the header's rule for pointers.
    unsafe { add_node(graph, node, out, |graph, _, op, inputs| Ok(graph.apply(op, inputs)?)) }
}

/// Adds a node whose result is stated: a copy into another shape, or a matmul of activations packed elsewhere.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_graph_apply_into(
    graph: Option<&mut Graph>,
    node: Option<&Node>,
    desc: Option<&Desc>,
    out: *mut Tensor,
) -> Status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        add_node(graph, node, out, |graph, _, op, inputs| Ok(graph.apply_into(op, inputs, checked(desc)?)?))
    }
}

/// Adds a node that writes its result over `target`. With a target from `gyre_graph_input_in`, the result is in the
/// caller's memory after each run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_graph_apply_over(
    graph: Option<&mut Graph>,
    node: Option<&Node>,
    target: Tensor,
    out: *mut Tensor,
) -> Status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        add_node(graph, node, out, |graph, tensors, op, inputs| {
            Ok(graph.apply_over(op, inputs, tensors.value(target)?)?)
        })
    }
}

/// Gives result number `index` of the node that makes `result`. A node's first result has the number 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_graph_result(
    graph: Option<&mut Graph>,
    result: Tensor,
    index: usize,
    out: *mut Tensor,
) -> Status {
    let find = |graph: &mut gyre::Graph, tensors: &Tensors| {
        let node = producer(graph, tensors.value(result)?)?;
        let missing = || invalid(format!("{} has no result number {index}", node.signature));
        node.outputs.get(index).copied().ok_or_else(missing)
    };
    // SAFETY: the header's rule for pointers.
    unsafe { add(graph, out, find) }
}

fn producer(graph: &gyre::Graph, value: Value) -> Outcome<&gyre::Node> {
    let earlier =
        &graph.nodes()[..graph.nodes().partition_point(|node| node.output.index() <= value.index())];
    let node = earlier.last().filter(|node| node.outputs.contains(&value));
    node.ok_or_else(|| invalid("no node makes this tensor: it is an input or a view"))
}

/// Keeps a result for `gyre_program_read`. The memory of other results is reused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_graph_mark_output(graph: Option<&mut Graph>, tensor: Tensor) -> Status {
    call(|| {
        let Graph { inner, tensors } = given(graph, "graph")?;
        Ok(inner.mark_output(tensors.value(tensor)?)?)
    })
}

/// Describes a tensor. All four sizes and strides are filled in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_graph_desc(graph: Option<&Graph>, tensor: Tensor, out: *mut Desc) -> Status {
    let describe = || {
        let Graph { inner, tensors } = given(graph, "graph")?;
        Ok(inner.desc(tensors.value(tensor)?)?.into())
    };
    // SAFETY: the header's rule for pointers.
    unsafe { produce(out, describe) }
}

/// Asks whether `device` runs the node that makes `result`. The answer is GYRE_STATUS_OK, or
/// GYRE_STATUS_UNSUPPORTED with the reason in `gyre_last_error`. Nothing is compiled or allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_device_supports(
    device: Option<&Device>,
    graph: Option<&Graph>,
    result: Tensor,
) -> Status {
    call(|| {
        let (device, graph) = (&given(device, "device")?.inner, given(graph, "graph")?);
        let node = producer(&graph.inner, graph.tensors.value(result)?)?;
        device.plan(&node.signature).map(drop).map_err(|why| {
            let refusals = vec![(device.info().name.clone(), why)];
            Error::NoDevice { node: node.signature.to_string(), refusals }.into()
        })
    })
}
