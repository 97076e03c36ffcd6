//! Floating-point weights: the vendor's BLAS where it suits and works, and else our own kernels.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::{Refusal, TensorDesc};

use super::layout::{Layout, Product};
use super::schedule::{Engine, Height, Schedule};
use super::vendor::VendorProduct;
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::{FlatRows, RowFormat};
use crate::ops::{Addresses, Launcher, Scratch};

/// Loads of four weights that a lane has in flight.
const QUADS_IN_FLIGHT: u32 = 8;

fn product_kernel(engine: Engine) -> Kernel {
    match engine {
        Engine::Matvec { rows, columns, loads } => {
            Kernel::new("gemv_float", vec![("ROWS", rows), ("COLUMNS", columns), ("QUADS", loads)])
        }
        Engine::Tiled { rows } => Kernel::new("gemm_float", vec![("TILE_ROWS", rows)]),
    }
}

pub(super) fn catalog() -> Vec<Kernel> {
    Height::ALL.map(|height| product_kernel(height.engine(QUADS_IN_FLIGHT))).into()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Params {
    pub product: Product,
    pub weights: RowFormat,
    pub activations: FlatRows,
}

pub(super) struct Layer {
    layout: Layout,
    vendor: Option<VendorProduct>,
    schedule: Schedule,
    kernel: Kernel,
    weights: RowFormat,
    activations: FlatRows,
    scratch: Scratch,
}

impl Layer {
    pub fn plan(target: &Target, operands: &[TensorDesc]) -> Result<Self, Refusal> {
        let mut scratch = Scratch::default();
        let (vendor, layout) = match VendorProduct::plan(target, operands, &mut scratch)? {
            Some((vendor, layout)) => (Some(vendor), layout),
            None => (None, Layout::of(operands, 0)?),
        };
        let engine = Height::of(&layout).engine(QUADS_IN_FLIGHT);
        Ok(Self {
            vendor,
            schedule: Schedule::new(engine, &layout, &mut scratch),
            layout,
            kernel: product_kernel(engine),
            weights: RowFormat::of("the weights", &operands[0])?,
            activations: FlatRows::of("the activations", &operands[1])?,
            scratch,
        })
    }

    /// Whether it goes to the BLAS, and reads the activations as they are.
    pub fn needs_only_blas(&self) -> bool {
        self.vendor.is_some() && self.scratch.bytes == 0
    }
}

impl Launcher for Layer {
    fn route(&self) -> String {
        let kernels = self.kernels().iter().map(Kernel::name).collect::<Vec<_>>();
        let vendor = self.vendor.iter().map(|_| format!("blas, else {}", self.kernel.name()));
        kernels.into_iter().chain(vendor).collect::<Vec<_>>().join(" + ")
    }

    fn kernels(&self) -> Vec<Kernel> {
        match &self.vendor {
            Some(vendor) => vendor.kernels(),
            None => self.schedule.kernel().into_iter().chain([self.kernel.clone()]).collect(),
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        self.layout.passes(at.inputs[0], at.inputs.get(2).copied(), at.outputs[0]).try_for_each(|pass| {
            if let Some(vendor) = &self.vendor
                && vendor.launch(stream, &pass, at.inputs[1], at.scratch)?
            {
                return Ok(());
            }
            let activations = self.activations.at(at.inputs[1], pass.inputs.start);
            let (geometry, product) = self.schedule.start(stream, &pass, at.scratch)?;
            stream.launch(&self.kernel, geometry, &Params { product, weights: self.weights, activations })
        })
    }
}
