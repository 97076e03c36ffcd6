//! Maps, copies, casts, repeats, concatenations and row updates: a launch for each [`Elementwise`].

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::elementwise::{Access, Element, Elementwise};
use gyre_ops::{Function, Signature, Unary};

use crate::jit::Kernel;
use crate::ops::args::Indexer;
use crate::ops::dispatch::Dispatch;
use crate::ops::{Addresses, Launcher, after, blocks, passes};

const THREADS: u32 = 256;
/// Values in one launch, which keeps its grid within both vendors' limits. A loop in the kernel would make AMD's
/// compiler hold all the arguments in registers, and spill.
const PASS_VALUES: usize = 1 << 30;
/// Values for each thread, where the operands allow more than one.
const WIDE: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Operand {
    data: u64,
    element: u32,
    is_packed: u32,
    walk: Indexer,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    /// In the order of [`accesses`].
    operands: [Operand; 4],
    first: u64,
    count: u64,
    table_rows: u64,
    table_stride: u64,
    function: u32,
    activation: u32,
    constants: [f32; 4],
}

fn to_scalars(width: usize) -> Kernel {
    Kernel::new("elementwise", vec![("WIDTH", width as u32)])
}

fn to_blocks() -> Kernel {
    Kernel::new("elementwise_quantize", Vec::new())
}

pub(crate) fn catalog() -> Vec<Kernel> {
    vec![to_scalars(1), to_scalars(WIDE), to_blocks()]
}

fn accesses(sweep: &Elementwise) -> [Option<&Access>; 4] {
    [
        Some(&sweep.x),
        sweep.y.as_ref(),
        Some(&sweep.target),
        sweep.lookup.as_ref().map(|lookup| &lookup.numbers),
    ]
}

/// The kernel's number for the function, its activation and its constants.
fn encode(function: Function) -> (u32, Unary, [f32; 4]) {
    let plain = |number, [a, b, c]: [f32; 3]| (number, Unary::Identity, [a, b, c, 0.0]);
    match function {
        Function::Unary(activation) => (0, activation, [0.0; 4]),
        Function::Gated(activation) => (1, activation, [0.0; 4]),
        Function::Scale { factor, offset } => plain(2, [factor, offset, 0.0]),
        Function::Clamp { low, high } => plain(3, [low, high, 0.0]),
        Function::Fill(value) => plain(4, [value, 0.0, 0.0]),
        Function::Add => plain(5, [0.0; 3]),
        Function::Sub => plain(6, [0.0; 3]),
        Function::Mul => plain(7, [0.0; 3]),
        Function::Div => plain(8, [0.0; 3]),
        Function::ClampedSwiGlu { sharpness, limit, offset } => plain(9, [sharpness, limit, offset]),
        Function::Situ { gate_cap, cap } => plain(10, [gate_cap, cap, 0.0]),
    }
}

/// Whether each [`WIDE`] values can be moved in one aligned access.
fn is_packed(signature: &Signature, sweep: &Elementwise, access: &Access) -> bool {
    let desc = access.input.map_or(signature.output(), |input| &signature.inputs()[input]);
    let (first, outer) = (access.axes()[0], &access.axes()[1..]);
    let mut steps = (outer.iter().map(|axis| axis.stride))
        .chain([desc.alignment(), access.offset])
        .chain(sweep.lookup.map(|lookup| lookup.stride));
    let is_fp8 = matches!(access.element, Element::F8_E4M3 | Element::F8_E5M2);
    (is_fp8 || matches!(access.element, Element::F32 | Element::F16 | Element::BF16 | Element::U16))
        && first.stride == access.element.bytes()
        && steps.all(|step| step.is_multiple_of(WIDE * first.stride))
}

struct Launch {
    sweep: Elementwise,
    kernel: Kernel,
    width: usize,
    /// Complete but for its addresses.
    params: Params,
}

impl Launch {
    fn plan(signature: &Signature, sweep: Elementwise) -> Self {
        let writes_blocks = sweep.target.element.values() > 1;
        let has_whole_fours =
            |access: &Access| (access.axes()[0].size * access.element.values()).is_multiple_of(WIDE);
        let is_wide = !writes_blocks
            && accesses(&sweep).into_iter().flatten().all(has_whole_fours)
            && sweep.lookup.is_none_or(|lookup| lookup.numbers.axes()[0].stride == 0);
        let width = if is_wide { WIDE } else { 1 };
        let operand = |access: &Access| Operand {
            data: 0,
            element: access.element as u32,
            is_packed: (is_wide && is_packed(signature, &sweep, access)).into(),
            walk: Indexer::new(access.axes()),
        };
        let (function, activation, constants) = encode(sweep.function);
        let params = Params {
            operands: accesses(&sweep).map(|access| access.map_or(Operand::zeroed(), operand)),
            first: 0,
            count: sweep.count as u64,
            table_rows: sweep.lookup.map_or(0, |lookup| lookup.rows as u64),
            table_stride: sweep.lookup.map_or(0, |lookup| lookup.stride as u64),
            function,
            activation: activation as u32,
            constants,
        };
        Self { sweep, kernel: if writes_blocks { to_blocks() } else { to_scalars(width) }, width, params }
    }
}

pub(crate) struct Sweeps(Vec<Launch>);

impl Sweeps {
    pub fn plan(signature: &Signature) -> Self {
        Self(Elementwise::all(signature).into_iter().map(|sweep| Launch::plan(signature, sweep)).collect())
    }
}

impl Launcher for Sweeps {
    fn kernels(&self) -> Vec<Kernel> {
        self.0.iter().map(|launch| launch.kernel.clone()).collect()
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        // An empty table may have a null address, which the kernel would take for an absent operand.
        let address = |access: &Access| {
            after(access.input.map_or(at.outputs[0], |input| at.inputs[input]), access.offset).max(1)
        };
        self.0.iter().try_for_each(|launch| {
            let mut params = launch.params;
            for (operand, access) in params.operands.iter_mut().zip(accesses(&launch.sweep)) {
                operand.data = access.map_or(0, address);
            }
            passes(launch.sweep.count, PASS_VALUES).try_for_each(|values| {
                params.first = values.start as u64;
                let needed = values.len().div_ceil(THREADS as usize * launch.width);
                stream.launch(&launch.kernel, blocks(needed, THREADS), &params)
            })
        })
    }
}
