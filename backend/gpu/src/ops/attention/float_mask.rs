//! An F32 mask on the matrix cores, which read F16. The mask is rounded before the main kernel. After it, the F32
//! kernel does again any tile with a row that the rounding changed, such as one that is -1e9 throughout.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::attention::Inputs;
use gyre_ops::{DType, Refusal, TensorDesc};

use super::float::{Floats, Marks};
use super::{Engine, Layer, MAX_BLOCKS, Work};
use crate::arch::DeviceProps;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::outer_strides;
use crate::ops::{Scratch, blocks, count};

const THREADS: u32 = 128;

pub const KERNEL: Kernel = Kernel::new("attention_mask_f16", Vec::new());

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    mask: u64,
    strides: [u64; 3],
    narrowed: u64,
    marks: u64,
    width: u32,
    rows: u32,
    planes: u32,
    unused: u32,
}

pub struct FloatMask {
    /// With offsets in place of the addresses in scratch.
    params: Params,
    blocks: usize,
    /// Between the marks of queries, planes and volumes.
    mark_strides: [u64; 3],
    repair: Floats,
    layer: Layer,
}

/// The mask without its spare or repeated rows.
fn distinct_shape(work: &Work, mask: &TensorDesc) -> [usize; 4] {
    let [width, _, planes, volumes] = mask.shape();
    [width, if mask.strides()[1] == 0 { 1 } else { work.sizes.queries }, planes, volumes]
}

/// The same work with its mask rounded, if a row of that mask alone says which keys count and how much.
pub fn narrowed(work: &Work) -> Option<Work> {
    let mask = work.inputs.mask.filter(|_| work.is_plain() && !work.op.causal)?;
    let dense = TensorDesc::contiguous(DType::F16, &distinct_shape(work, &mask)).ok()?;
    let (mut shape, mut strides) = (dense.shape(), dense.strides());
    if shape[1] == 1 {
        (shape[1], strides[1]) = (work.sizes.queries, 0);
    }
    let mask = Some(TensorDesc::strided(DType::F16, shape, strides, dense.alignment()).ok()?);
    (dense.rows() <= MAX_BLOCKS).then_some(Work { inputs: Inputs { mask, ..work.inputs }, ..*work })
}

impl FloatMask {
    /// For `work` that could be [`narrowed`].
    pub fn plan(props: &DeviceProps, work: &Work, scratch: &mut Scratch) -> Result<Self, Refusal> {
        let mask = work.inputs.mask.expect("the work has a mask");
        let [width, rows, planes, volumes] = distinct_shape(work, &mask);
        let blocks = rows * planes * volumes;
        let params = Params {
            strides: outer_strides(&mask),
            narrowed: scratch.reserve(size_of::<u16>() * width * blocks),
            marks: scratch.reserve(blocks),
            width: count(width),
            rows: count(rows),
            planes: count(planes),
            ..Params::zeroed()
        };
        let mark_strides = [usize::from(rows > 1), rows, rows * planes].map(|stride| stride as u64);
        let repair = Floats::plan(props, work);
        Ok(Self { params, blocks, mark_strides, layer: Layer::new(work, repair.needs().tile_rows)?, repair })
    }

    pub fn kernels(&self) -> [Kernel; 2] {
        [KERNEL, self.repair.kernel()]
    }

    /// Returns the address of the rounded mask.
    pub fn narrow(&self, stream: &mut dyn Dispatch, mask: u64, scratch: u64) -> Result<u64, Error> {
        let (narrowed, marks) = (scratch + self.params.narrowed, scratch + self.params.marks);
        let params = Params { mask, narrowed, marks, ..self.params };
        stream.launch(&KERNEL, blocks(self.blocks, THREADS), &params).map(|()| narrowed)
    }

    pub fn repair(
        &self,
        stream: &mut dyn Dispatch,
        inputs: Inputs<u64>,
        results: u64,
        scratch: u64,
    ) -> Result<(), Error> {
        let marks = Marks { data: scratch + self.params.marks, strides: self.mark_strides };
        self.repair.launch_marked(stream, self.layer.at(inputs, results), marks)
    }
}
