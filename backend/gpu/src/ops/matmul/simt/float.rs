//! Floating-point weights: the vendor's BLAS where it suits and works, and otherwise our own FMA kernels.

use super::*;
use crate::ops::args::{FloatMatmulParams, RowFormat};
use crate::ops::matmul::MatmulCandidate;
use crate::ops::matmul::blas::{self, BlasMatmul};
use crate::ops::matmul::problem::{Layout, boxed};

/// Loads of four weights that a lane has in flight.
const VECTORS_IN_FLIGHT: u32 = 8;

pub(in crate::ops::matmul) const CANDIDATE: MatmulCandidate = MatmulCandidate {
    requires: |_| true,
    kernels: |target| {
        Tiling::all(VECTORS_IN_FLIGHT).map(kernel).into_iter().chain(blas::catalog(target)).collect()
    },
    plan: |props, signature| {
        let is_plain = !matches!(signature.op(), Op::Linear(_));
        boxed(is_plain.then(|| FloatMatmul::plan(&props.target, signature.inputs())).transpose()?)
    },
};

fn kernel(tiling: Tiling) -> Kernel {
    match tiling {
        Tiling::Gemv { m, n, loads } => {
            Kernel::new("gemv_float", vec![("ROWS", m), ("COLUMNS", n), ("VECTORS", loads)])
        }
        Tiling::Gemm { m } => Kernel::new("gemm_float", vec![("TILE_M", m)]),
    }
}

pub(in crate::ops::matmul) struct FloatMatmul {
    layout: Layout,
    blas: Option<BlasMatmul>,
    schedule: Schedule,
    kernel: Kernel,
    weights: RowFormat,
    activations: FlatRows,
    scratch: Scratch,
}

impl FloatMatmul {
    pub fn plan(target: &Target, operands: &[TensorDesc]) -> Result<Self, Refusal> {
        let mut scratch = Scratch::default();
        let (blas, layout) = match BlasMatmul::plan(target, operands, &mut scratch)? {
            Some((blas, layout)) => (Some(blas), layout),
            None => (None, Layout::of(operands, 0)?),
        };
        let tiling = Tiling::all(VECTORS_IN_FLIGHT)[Tiling::choice(&layout)];
        Ok(Self {
            blas,
            schedule: Schedule::new(tiling, &layout, &mut scratch),
            layout,
            kernel: kernel(tiling),
            weights: RowFormat::of("the weights", &operands[0])?,
            activations: FlatRows::of("the activations", &operands[1])?,
            scratch,
        })
    }

    /// Whether it goes to the BLAS, and reads the activations as they are.
    pub fn needs_only_blas(&self) -> bool {
        self.blas.as_ref().is_some_and(BlasMatmul::has_no_prologue)
    }
}

impl Launcher for FloatMatmul {
    fn route(&self) -> String {
        let kernels = self.kernels().iter().map(Kernel::name).collect::<Vec<_>>();
        let blas = self.blas.iter().map(|_| format!("blas, else {}", self.kernel.name()));
        kernels.into_iter().chain(blas).collect::<Vec<_>>().join(" + ")
    }

    fn kernels(&self) -> Vec<Kernel> {
        match &self.blas {
            Some(blas) => blas.kernels(),
            None => self.schedule.kernel().into_iter().chain([self.kernel.clone()]).collect(),
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        self.layout.passes(at.inputs[0], at.inputs.get(2).copied(), at.outputs[0]).try_for_each(|pass| {
            if let Some(blas) = &self.blas
                && blas.launch(stream, &pass, at.inputs[1], at.scratch)?
            {
                return Ok(());
            }
            let activations = self.activations.at(at.inputs[1], pass.inputs.start);
            let (geometry, matmul) = self.schedule.start(stream, &pass, at.scratch)?;
            stream.launch(
                &self.kernel,
                geometry,
                &FloatMatmulParams { matmul, weights: self.weights, activations },
            )
        })
    }
}
