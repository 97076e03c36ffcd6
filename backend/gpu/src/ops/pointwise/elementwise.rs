//! Strided elementwise ops (maps, copies, casts, repeats, concatenations and row updates): a launch for each
//! [`Elementwise`].

use bytemuck::Zeroable;
use gyre_graph::Error;
use gyre_ops::elementwise::{Access, Element, Elementwise};
use gyre_ops::{Function, Signature, Unary};

use crate::jit::Kernel;
use crate::ops::args::{Divisor, ElementwiseOperand, ElementwiseParams, Indexer};
use crate::ops::dispatch::Dispatch;
use crate::ops::single::PlanResult;
use crate::ops::{Addresses, Launcher, after, blocks, passes};

const THREADS: u32 = 256;
/// Values in one launch, which keeps its grid within both vendors' limits. A loop in the kernel would make AMD's
/// compiler hold all the arguments in registers, and spill.
const PASS_VALUES: usize = 1 << 30;
/// Values per thread, where the operands allow more than one.
const VECTOR_SIZE: usize = 4;

fn scalar_kernel(width: usize) -> Kernel {
    Kernel::new("elementwise", vec![("WIDTH", width as u32)])
}

fn quantize_kernel() -> Kernel {
    Kernel::new("elementwise_quantize", Vec::new())
}

pub(crate) fn catalog() -> Vec<Kernel> {
    vec![scalar_kernel(1), scalar_kernel(VECTOR_SIZE), quantize_kernel()]
}

fn accesses(op: &Elementwise) -> [Option<&Access>; 4] {
    [Some(&op.x), op.y.as_ref(), Some(&op.target), op.lookup.as_ref().map(|lookup| &lookup.indices)]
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
        Function::LeakyRelu { slope } => plain(11, [slope, 0.0, 0.0]),
        Function::Xielu { alpha_n, alpha_p, beta, epsilon } => {
            (12, Unary::Identity, [alpha_n, alpha_p, beta, epsilon])
        }
        Function::Arange { start, step, .. } => plain(13, [start, step, 0.0]),
        Function::Triangle { .. } | Function::Diagonal => {
            let band = function.band().expect("these functions keep a band");
            plain(14, [*band.start() as f32, *band.end() as f32, 0.0])
        }
        Function::Set { .. } | Function::Acc { .. } => unreachable!("their loops copy or add"),
    }
}

/// Whether each [`VECTOR_SIZE`] values can be moved in one aligned access.
fn is_vectorized(signature: &Signature, op: &Elementwise, access: &Access) -> bool {
    let desc = access.input.map_or(signature.output(), |input| &signature.inputs()[input]);
    let (first, outer) = (access.axes()[0], &access.axes()[1..]);
    let mut alignments = (outer.iter().map(|axis| axis.stride))
        .chain([desc.alignment(), access.offset])
        .chain(op.lookup.map(|lookup| lookup.stride));
    let is_fp8 = matches!(access.element, Element::F8_E4M3 | Element::F8_E5M2);
    (is_fp8 || matches!(access.element, Element::F32 | Element::F16 | Element::BF16 | Element::U16))
        && first.stride == access.element.bytes()
        && alignments.all(|bytes| bytes.is_multiple_of(VECTOR_SIZE * first.stride))
}

struct Launch {
    op: Elementwise,
    kernel: Kernel,
    width: usize,
    /// Complete but for its addresses.
    params: ElementwiseParams,
}

impl Launch {
    fn plan(signature: &Signature, op: Elementwise) -> Self {
        let writes_blocks = op.target.element.values() > 1;
        let has_whole_vectors =
            |access: &Access| (access.axes()[0].size * access.element.values()).is_multiple_of(VECTOR_SIZE);
        let uses_vectors = !writes_blocks
            && accesses(&op).into_iter().flatten().all(has_whole_vectors)
            && op.lookup.is_none_or(|lookup| lookup.indices.axes()[0].stride == 0);
        let width = if uses_vectors { VECTOR_SIZE } else { 1 };
        let operand = |access: &Access| ElementwiseOperand {
            data: 0,
            dtype: access.element as u32,
            is_vectorized: (uses_vectors && is_vectorized(signature, &op, access)).into(),
            indexer: Indexer::new(access.axes()),
        };
        let (function, activation, constants) = encode(op.function);
        let [x, y, target, indices] = accesses(&op).map(|access| access.map_or(Zeroable::zeroed(), operand));
        let params = ElementwiseParams {
            x,
            y,
            target,
            indices,
            first: 0,
            count: op.count as u64,
            table_rows: op.lookup.map_or(0, |lookup| lookup.rows as u64),
            table_stride: op.lookup.map_or(0, |lookup| lookup.stride as u64),
            by_width: Divisor::new(op.width),
            width: op.width as u64,
            function,
            activation: activation as u32,
            constants,
        };
        Self {
            op,
            kernel: if writes_blocks { quantize_kernel() } else { scalar_kernel(width) },
            width,
            params,
        }
    }
}

struct Launches(Vec<Launch>);

pub(crate) fn plan(signature: &Signature) -> PlanResult {
    let launches = Elementwise::all(signature).into_iter().map(|op| Launch::plan(signature, op));
    Ok(Box::new(Launches(launches.collect())))
}

impl Launcher for Launches {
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
            [params.x.data, params.y.data, params.target.data, params.indices.data] =
                accesses(&launch.op).map(|access| access.map_or(0, address));
            passes(launch.op.count, PASS_VALUES).try_for_each(|values| {
                params.first = values.start as u64;
                let needed = values.len().div_ceil(THREADS as usize * launch.width);
                stream.launch(&launch.kernel, blocks(needed, THREADS), &params)
            })
        })
    }
}
