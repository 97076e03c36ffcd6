//! A small F32 matrix, such as an expert router's: a block for each result.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::linear::Inputs;
use gyre_ops::{DType, Linear, TensorDesc};

use super::address;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::has_aligned_rows;
use crate::ops::{Addresses, Launcher, MAX_WIDTH, count};
use crate::runtime::stream::Geometry;

const THREADS: u32 = 256;
/// Beyond a few waves of blocks, reading the activations again for each result costs more than it saves.
const MAX_RESULTS: usize = 4096;

pub(super) fn kernel() -> Kernel {
    Kernel::new("gemv_small", Vec::new())
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    weights: u64,
    weight_stride: u64,
    activations: u64,
    activation_stride: u64,
    norm_weights: u64,
    bias: u64,
    residual: u64,
    residual_stride: u64,
    results: u64,
    quads: u32,
    is_hazard_free: u32,
    epsilon: f32,
    unused: u32,
}

pub(super) struct Layer {
    layer: Linear,
    geometry: Geometry,
    /// Without the addresses.
    params: Params,
}

impl Layer {
    pub fn plan(layer: Linear, inputs: &Inputs<'_, TensorDesc>, activation_stride: u64) -> Option<Self> {
        let [weights] = inputs.weights else { return None };
        let (depth, columns, rows) = (weights.width(), weights.rows(), inputs.activations.rows());
        let suits = weights.dtype() == DType::F32
            && !layer.experts
            && has_aligned_rows(weights, 16)
            && depth.is_multiple_of(4)
            && depth <= MAX_WIDTH
            && columns <= MAX_RESULTS / rows;
        suits.then(|| Self {
            layer,
            geometry: Geometry { grid: [count(columns), count(rows), 1], block: THREADS, shared_bytes: 0 },
            params: Params {
                weight_stride: weights.strides()[1] as u64,
                activation_stride,
                residual_stride: inputs.residual.map_or(0, |residual| residual.strides()[1] as u64),
                quads: count(depth / 4),
                epsilon: layer.norm.unwrap_or(0.0),
                ..Params::zeroed()
            },
        })
    }
}

impl Launcher for Layer {
    fn kernels(&self) -> Vec<Kernel> {
        vec![kernel()]
    }

    fn pdl_inputs(&self) -> &[usize] {
        &[0]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let inputs = self.layer.inputs(at.inputs)?;
        let params = Params {
            weights: inputs.weights[0],
            activations: *inputs.activations,
            norm_weights: address(inputs.norm_weights),
            bias: address(inputs.biases.first()),
            residual: address(inputs.residual),
            results: at.outputs[0],
            is_hazard_free: at.neighbours.is_hazard_free.into(),
            ..self.params
        };
        stream.launch(&kernel(), self.geometry, &params)
    }
}
