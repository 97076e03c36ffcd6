//! Ops that work value by value.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::{Signature, TensorDesc};

use super::{Addresses, Launcher, blocks, is_fully_aligned};
use crate::kernel::Kernel;
use crate::stream::Stream;

const THREADS: u32 = 256;
/// Each thread loops over what this many blocks do not cover.
const MAX_BLOCKS: usize = 1 << 20;
const WIDTHS: [u32; 2] = [1, 4];

#[derive(Clone, Copy)]
enum Function {
    Scale,
    SwiGlu,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Input {
    data: u64,
    strides: [u64; 3],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    inputs: [Input; 2],
    results: u64,
    width: u64,
    count: u64,
    rows: u64,
    planes: u64,
    factor: f32,
    offset: f32,
}

fn kernel(function: Function, width: u32) -> Kernel {
    Kernel { file: "elementwise", defines: vec![("OP", function as u32), ("WIDTH", width)] }
}

pub(super) fn catalog() -> Vec<Kernel> {
    [Function::Scale, Function::SwiGlu]
        .into_iter()
        .flat_map(|function| WIDTHS.map(|width| kernel(function, width)))
        .collect()
}

pub(super) struct Map {
    kernel: Kernel,
    /// Complete but for its addresses.
    params: Params,
}

impl Map {
    pub fn scale(signature: &Signature, factor: f32, offset: f32) -> Self {
        let map = Self::plan(signature, Function::Scale);
        Self { params: Params { factor, offset, ..map.params }, ..map }
    }

    pub fn swiglu(signature: &Signature) -> Self {
        Self::plan(signature, Function::SwiGlu)
    }

    fn plan(signature: &Signature, function: Function) -> Self {
        let (inputs, output) = (signature.inputs(), signature.output());
        let is_flat = inputs.iter().all(TensorDesc::is_contiguous);
        let [width, rows, planes, _] = if is_flat { [output.values(), 1, 1, 1] } else { output.shape() };
        let has_aligned_rows = |input: &TensorDesc| {
            let steps_by_vectors = input.strides()[1..].iter().all(|stride| stride.is_multiple_of(16));
            is_fully_aligned(input) && (is_flat || steps_by_vectors)
        };
        let is_wide =
            width.is_multiple_of(4) && is_fully_aligned(output) && inputs.iter().all(has_aligned_rows);
        let access = WIDTHS[usize::from(is_wide)];

        let mut params = Params {
            width: width as u64 / u64::from(access),
            count: output.values() as u64 / u64::from(access),
            rows: rows as u64,
            planes: planes as u64,
            ..Params::zeroed()
        };
        for (slot, input) in params.inputs.iter_mut().zip(inputs) {
            slot.strides = [1, 2, 3].map(|axis| input.strides()[axis] as u64);
        }
        Self { kernel: kernel(function, access), params }
    }
}

impl Launcher for Map {
    fn kernels(&self) -> Vec<Kernel> {
        vec![self.kernel.clone()]
    }

    fn launch(&self, stream: &mut Stream, at: &Addresses<'_>) -> Result<(), Error> {
        let mut params = Params { results: at.output, ..self.params };
        for (slot, &address) in params.inputs.iter_mut().zip(at.inputs) {
            slot.data = address;
        }
        let needed = params.count.div_ceil(THREADS.into()) as usize;
        stream.launch(&self.kernel, blocks(needed.min(MAX_BLOCKS), THREADS), &params)
    }
}
