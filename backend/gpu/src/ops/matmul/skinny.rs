//! F32 weights with few, long rows, such as an expert router's, times many rows. A BLAS is no faster there, and a call
//! of it would cut a replayed graph in two at every layer.

use gyre_graph::Error;
use gyre_ops::{DType, Refusal, TensorDesc};

use super::floats::Params;
use super::layout::Layout;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::{FlatRows, RowFormat, has_aligned_rows};
use crate::ops::{Addresses, Launcher};
use crate::runtime::stream::Geometry;

const THREADS: u32 = 512;
/// A block's share of the results.
const ROWS: u32 = 16;
const COLUMNS: u32 = 32;
const MOST_COLUMNS: usize = 512;
/// Shorter rows do not repay the sums across lanes.
const FEWEST_INPUTS: usize = 1024;
/// Multiply-adds. Beyond this, larger tiles fill a card too, and load less.
const MOST_WORK: usize = 1 << 29;

pub(super) const KERNEL: Kernel = Kernel::new("gemm_skinny", Vec::new());

pub(super) struct Layer {
    layout: Layout,
    weights: RowFormat,
    activations: FlatRows,
}

impl Layer {
    pub fn plan(operands: &[TensorDesc]) -> Result<Option<Self>, Refusal> {
        let [weights, activations] = operands else { return Ok(None) };
        let is_plain = |desc: &TensorDesc| {
            desc.dtype() == DType::F32
                && desc.shape()[2..] == [1, 1]
                && has_aligned_rows(desc, 16)
                && u32::try_from(desc.span()).is_ok()
        };
        let suits = operands.iter().all(is_plain)
            && weights.rows() <= MOST_COLUMNS
            && weights.width() >= FEWEST_INPUTS
            && weights.width().is_multiple_of(4)
            && activations.rows() > ROWS as usize
            && weights.values().saturating_mul(activations.rows()) <= MOST_WORK;
        if !suits {
            return Ok(None);
        }
        Ok(Some(Self {
            layout: Layout::of(operands, 0)?,
            weights: RowFormat::of("the weights", weights)?,
            activations: FlatRows::of("the activations", activations)?,
        }))
    }
}

impl Launcher for Layer {
    fn kernels(&self) -> Vec<Kernel> {
        vec![KERNEL]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        self.layout.passes(at.inputs[0], None, at.outputs[0]).try_for_each(|pass| {
            let (product, activations) = (pass.product, self.activations.at(at.inputs[1], pass.inputs.start));
            let grid = [product.rows.div_ceil(ROWS), product.columns.div_ceil(COLUMNS), 1];
            let params = Params { product, weights: self.weights, activations };
            stream.launch(&KERNEL, Geometry { grid, block: THREADS, shared_bytes: 0 }, &params)
        })
    }
}
