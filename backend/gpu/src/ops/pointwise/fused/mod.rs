//! A generated kernel for each [`gyre_ops::Pointwise`].
//!
//! The source holds the expression and the form of a row. Addresses, constants, and the sizes and strides of all
//! that lies between rows are arguments, so a new number of rows compiles nothing.

mod layout;
mod source;

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::convrot::Packed;
use gyre_ops::pointwise::Output;
use gyre_ops::{Refusal, Signature};

use self::layout::{Layout, MAX_AXES};
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::indexer::Divisor;
use crate::ops::matmul::int8::quantize::check_packed;
use crate::ops::{Addresses, Launcher, after, blocks, check_limits, count};
use crate::runtime::stream::Geometry;

const MAX_STREAMS: usize = 24;
const MAX_CONSTANTS: usize = 24;
/// AMD counts a grid's threads in 32 bits.
const MAX_THREADS: usize = (1 << 32) - (1 << 16);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    divisors: [Divisor; MAX_AXES],
    sizes: [u32; MAX_AXES],
    rows: u32,
    padded_rows: u32,
    unused: u32,
    quants: u64,
    scales: u64,
    constants: [f32; MAX_CONSTANTS],
    /// Each is an address and its strides.
    streams: [[u64; 1 + MAX_AXES]; MAX_STREAMS],
}

pub(crate) struct Generated {
    kernel: Kernel,
    geometry: Geometry,
    /// Its addresses are offsets in their operands.
    params: Box<Params>,
    /// The input of each stream, or none for the output.
    operands: Vec<Option<usize>>,
}

impl Generated {
    pub fn plan(target: &Target, signature: &Signature) -> Result<Self, Refusal> {
        let formula = signature.pointwise().expect("the op is a formula");
        let layout = Layout::new(target, signature, formula)?;
        let source::Source { text, streams, constants } = source::write(&layout, formula);
        let rows: usize = layout.outer.iter().product();
        let (mut padded_rows, mut scales) = (rows, 0);
        if let Output::Pack { .. } = formula.outputs[0] {
            check_packed(signature.output())?;
            let packed = Packed { depth: formula.width(), rows };
            (padded_rows, scales) = (packed.padded_rows(), packed.scales_offset());
        }
        check_limits([
            ("the number of a formula's operands", streams.len(), MAX_STREAMS),
            ("the number of a formula's constants", constants.len(), MAX_CONSTANTS),
            ("the number of a formula's threads", padded_rows.saturating_mul(layout.lanes), MAX_THREADS),
        ])?;

        let (rows, scales) = (count(rows), scales as u64);
        let mut params =
            Box::new(Params { rows, padded_rows: count(padded_rows), scales, ..Params::zeroed() });
        params.constants[..constants.len()].copy_from_slice(&constants);
        for (axis, &size) in layout.outer.iter().enumerate() {
            (params.divisors[axis], params.sizes[axis]) = (Divisor::new(size), count(size));
        }
        for (words, stream) in params.streams.iter_mut().zip(&streams) {
            let values = [stream.offset].into_iter().chain(stream.strides.iter().copied());
            words.iter_mut().zip(values).for_each(|(word, value)| *word = value as u64);
        }
        Ok(Self {
            kernel: Kernel::generated("pointwise", text),
            geometry: blocks(padded_rows.div_ceil(layout.threads / layout.lanes), count(layout.threads)),
            params,
            operands: streams.iter().map(|stream| stream.input).collect(),
        })
    }
}

impl Launcher for Generated {
    fn kernels(&self) -> Vec<Kernel> {
        vec![self.kernel.clone()]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let scales = after(at.outputs[0], self.params.scales as usize);
        let mut params = Params { quants: at.outputs[0], scales, ..*self.params };
        for (words, input) in params.streams.iter_mut().zip(&self.operands) {
            words[0] += input.map_or(at.outputs[0], |input| at.inputs[input]);
        }
        stream.launch(&self.kernel, self.geometry, &params)
    }
}
