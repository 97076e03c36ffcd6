//! Floating-point weights.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::{Refusal, Signature};

use super::layout::{Layout, Product};
use super::schedule::{Engine, Height, Schedule};
use crate::kernel::Kernel;
use crate::plan::formats::{FlatRows, RowFormat};
use crate::plan::{Addresses, Launcher, Scratch};
use crate::stream::Stream;

/// Loads of four weights that a lane has in flight.
const QUADS_IN_FLIGHT: u32 = 8;

fn product_kernel(engine: Engine) -> Kernel {
    match engine {
        Engine::Matvec { rows, columns, loads } => Kernel {
            file: "float_matvec",
            defines: vec![("ROWS", rows), ("COLUMNS", columns), ("QUADS", loads)],
        },
        Engine::Tiled { rows } => Kernel { file: "float_tiles", defines: vec![("TILE_ROWS", rows)] },
    }
}

pub(super) fn catalog() -> Vec<Kernel> {
    Height::ALL.map(|height| product_kernel(height.engine(QUADS_IN_FLIGHT))).into()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    product: Product,
    weights: RowFormat,
    activations: FlatRows,
}

pub(super) struct Layer {
    layout: Layout,
    schedule: Schedule,
    kernel: Kernel,
    weights: RowFormat,
    activations: FlatRows,
    scratch: Scratch,
}

impl Layer {
    pub fn plan(signature: &Signature) -> Result<Self, Refusal> {
        let layout = Layout::of(signature, 0)?;
        let engine = Height::of(&layout).engine(QUADS_IN_FLIGHT);
        let mut scratch = Scratch::default();
        Ok(Self {
            schedule: Schedule::new(engine, &layout, &mut scratch),
            layout,
            kernel: product_kernel(engine),
            weights: RowFormat::of("the weights", &signature.inputs()[0])?,
            activations: FlatRows::of("the activations", &signature.inputs()[1])?,
            scratch,
        })
    }
}

impl Launcher for Layer {
    fn kernels(&self) -> Vec<Kernel> {
        self.schedule.kernel().into_iter().chain([self.kernel.clone()]).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut Stream, at: &Addresses<'_>) -> Result<(), Error> {
        self.layout.passes(at.inputs[0], at.inputs.get(2).copied(), at.output).try_for_each(|pass| {
            let activations = self.activations.at(at.inputs[1], pass.inputs.start);
            let (geometry, product) = self.schedule.start(stream, &pass, at.scratch)?;
            stream.launch(&self.kernel, geometry, &Params { product, weights: self.weights, activations })
        })
    }
}
