//! Compiling a graph, and running it.

use super::graph::{Graph, Tensor, Tensors};
use super::*;

/// A graph made ready to run many times, with its memory.
pub struct Program {
    inner: gyre::Program,
    tensors: Tensors,
    /// The texts of each [`Placement`].
    placements: Vec<[CString; 2]>,
}

/// Where and how a node runs. The texts last as long as the program.
#[repr(C)]
pub struct Placement {
    /// The device's name.
    pub device: *const c_char,
    /// The kernels that run there.
    pub route: *const c_char,
}

/// Gives each node of `graph` to the first of `devices` that supports it, and allocates the memory. What is added to
/// the graph afterwards is not in the program.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_program_compile(
    graph: Option<&Graph>,
    devices: *const Option<&Device>,
    device_count: usize,
    out: *mut *mut Program,
) -> Status {
    let compile = || {
        let graph = given(graph, "graph")?;
        // SAFETY: the header's rule for pointers.
        let devices = unsafe { list(devices, device_count, "devices") }?.iter();
        let devices = devices.map(|&device| Ok(Arc::clone(&given(device, "devices[i]")?.inner)));
        let inner = gyre::Program::compile(&graph.inner, &devices.collect::<Outcome<Vec<_>>>()?)?;
        let placements =
            inner.placements().iter().map(|at| [c_text(&at.device), c_text(&at.route)]).collect();
        Ok(Box::into_raw(Box::new(Program { inner, tensors: graph.tensors.clone(), placements })))
    };
    // SAFETY: the header's rule for pointers.
    unsafe { produce(out, compile) }
}

/// Frees the program and its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_program_free(program: Option<Box<Program>>) {
    release(program);
}

/// Sets an input from host memory. `bytes` is the tensor's span. An input keeps its data from run to run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_program_write(
    program: Option<&mut Program>,
    input: Tensor,
    data: *const c_void,
    bytes: usize,
) -> Status {
    call(|| {
        let Program { inner, tensors, .. } = given(program, "program")?;
        // SAFETY: the header's rule for pointers.
        Ok(inner.write(tensors.value(input)?, unsafe { source(data, bytes) }?)?)
    })
}

/// Runs the graph to its end. On a GPU, the first run loads or compiles the kernels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_program_run(program: Option<&mut Program>) -> Status {
    call(|| Ok(given(program, "program")?.inner.run()?))
}

/// Copies a marked output of the last run to host memory. `bytes` is the tensor's span.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_program_read(
    program: Option<&mut Program>,
    output: Tensor,
    data: *mut c_void,
    bytes: usize,
) -> Status {
    call(|| {
        let Program { inner, tensors, .. } = given(program, "program")?;
        // SAFETY: the header's rule for pointers.
        Ok(inner.read_into(tensors.value(output)?, unsafe { destination(data, bytes) }?)?)
    })
}

/// Says where a node runs. Nodes count from 0, in the order that they were added.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_program_placement(
    program: Option<&mut Program>,
    node: usize,
    out: *mut Placement,
) -> Status {
    let find = || {
        let placements = &given(program, "program")?.placements;
        let absent = || invalid(format!("there is no node {node}: the program has {}", placements.len()));
        let [device, route] = placements.get(node).ok_or_else(absent)?;
        Ok(Placement { device: device.as_ptr(), route: route.as_ptr() })
    };
    // SAFETY: the header's rule for pointers.
    unsafe { produce(out, find) }
}
