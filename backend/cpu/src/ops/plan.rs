//! The gate: which kernel runs a signature.

use std::array;

use bytemuck::cast_slice_mut;
use gyre_graph::{Error, Plan};
use gyre_ops::convolution::Patches;
use gyre_ops::elementwise::Elementwise;
use gyre_ops::pointwise::Pointwise;
use gyre_ops::{
    Attention, Convolution, Group, GroupNorm, Int8Epilogue, Op, Reduction, Refusal, Resize, Rope, Signature,
    TensorDesc, Timesteps, Unfold, W4a8,
};

use crate::buffer::{MAX_FURTHER_RESULTS, Operands};
use crate::ops::attention;
use crate::ops::convrot;
use crate::ops::elementwise;
use crate::ops::get_rows;
use crate::ops::image;
use crate::ops::matmul::batched::Batched;
use crate::ops::matmul::block::{BlockProduct, Grouped};
use crate::ops::matmul::convolution::ConvolutionProduct;
use crate::ops::matmul::int8::Int8Product;
use crate::ops::matmul::{self, Staging};
use crate::ops::pointwise::Evaluation;
use crate::ops::rope;
use crate::ops::rows;
use crate::ops::sweep;
use crate::ops::unfold;
use crate::simd::{Simd, Tier, with_simd};
use crate::threads::parallel::Workers;
use crate::threads::shared::Shared;

#[derive(Clone, Copy)]
enum Kernel {
    Quantize(Group),
    Int8(Int8Epilogue),
    Pointwise,
    Batched,
    GetRows,
    W4a8(W4a8),
    Attention(Attention),
    Convolution(Convolution),
    Unfold(Unfold),
    Resize(Resize),
    GroupNorm(GroupNorm),
    Timesteps(Timesteps),
    Elementwise,
    Reduce(Reduction),
    Rope(Rope),
    Sort { descending: bool },
}

pub(crate) struct CpuPlan {
    signature: Signature,
    tier: Tier,
    kernel: Kernel,
    sweeps: Vec<Elementwise>,
    evaluation: Option<Evaluation>,
    /// Of the inputs, and last of the output.
    spans: Vec<usize>,
    work: usize,
}

impl CpuPlan {
    pub(crate) fn new(tier: Tier, signature: &Signature) -> Result<Self, Refusal> {
        let kernel = match signature.op() {
            Op::QuantizeConvRot { group } => Kernel::Quantize(group),
            Op::MatMulInt8 { group } | Op::MatMulInt8With { group, .. } => {
                Kernel::Int8(Int8Epilogue::none(group))
            }
            Op::Int8Epilogue(epilogue) => Kernel::Int8(epilogue),
            Op::Pointwise => Kernel::Pointwise,
            Op::MatMul | Op::MatMulId => Kernel::Batched,
            Op::GetRows => Kernel::GetRows,
            Op::W4a8(layer) => Kernel::W4a8(layer),
            Op::Attention(op) => Kernel::Attention(op),
            Op::Reduce(reduction) => Kernel::Reduce(reduction),
            Op::Rope(rope) => Kernel::Rope(rope),
            Op::ArgSort { descending, .. } => Kernel::Sort { descending },
            Op::Convolution(op) => Kernel::Convolution(op),
            Op::Unfold(op) => Kernel::Unfold(op),
            Op::Resize(op) => Kernel::Resize(op),
            Op::GroupNorm(op) => Kernel::GroupNorm(op),
            Op::Timesteps(op) => Kernel::Timesteps(op),
            op if op.is_elementwise() => Kernel::Elementwise,
            op => return Err(Refusal::Op { name: op.name().into() }),
        };
        let mut plan = CpuPlan {
            signature: signature.clone(),
            tier,
            kernel,
            sweeps: Elementwise::all(signature),
            evaluation: signature
                .pointwise()
                .map(|formula| Evaluation::new(formula, signature))
                .transpose()?,
            spans: signature.inputs().iter().chain([signature.output()]).map(TensorDesc::span).collect(),
            work: 0,
        };
        plan.work = plan.count_work();
        Ok(plan)
    }

    pub(crate) fn spans(&self) -> &[usize] {
        &self.spans
    }

    /// The size of the job, as [`Workers`] count it.
    pub(crate) fn work(&self) -> usize {
        self.work
    }

    fn pointwise(&self) -> (&Evaluation, &Pointwise) {
        self.evaluation.as_ref().zip(self.signature.pointwise()).expect("the op is a formula")
    }

    fn count_work(&self) -> usize {
        let (inputs, output) = (self.signature.inputs(), self.signature.output());
        match self.kernel {
            Kernel::Attention(op) => attention::work(op, &self.signature),
            Kernel::Quantize(_) => convrot::work(inputs[0].values()),
            Kernel::Elementwise => self.sweeps.iter().map(sweep::work).max().unwrap_or(0),
            Kernel::Reduce(_) | Kernel::Rope(_) | Kernel::Sort { .. } => rows::work(&self.signature),
            Kernel::GetRows | Kernel::Resize(_) | Kernel::GroupNorm(_) | Kernel::Timesteps(_) => {
                elementwise::work(output.values())
            }
            Kernel::Pointwise => self.pointwise().0.work(self.pointwise().1),
            Kernel::Unfold(_) => elementwise::work(output.span()),
            Kernel::Convolution(_) => elementwise::work(output.values()).saturating_mul(inputs[0].span()),
            Kernel::Int8(_) | Kernel::Batched | Kernel::W4a8(_) => {
                let [_, _, planes, volumes] = inputs[0].shape();
                let matrices = (planes * volumes).min(output.rows());
                matmul::work(matrices, output.rows(), inputs[1].width(), output.width())
            }
        }
    }

    pub(crate) fn run(
        &self,
        operands: Operands,
        workers: &mut Workers,
        staging: &mut Staging,
    ) -> Result<(), Error> {
        if self.signature.output().is_empty() {
            return Ok(());
        }
        with_simd!(self.tier, |simd| self.run_on(simd, operands, workers, staging))
    }

    fn run_on<S: Simd>(
        &self,
        simd: S,
        Operands { inputs, output, further }: Operands,
        workers: &mut Workers,
        staging: &mut Staging,
    ) -> Result<(), Error> {
        let signature = &self.signature;
        let (descs, inputs) = (signature.inputs(), &inputs[..signature.inputs().len()]);
        let product: &dyn matmul::Product = match self.kernel {
            Kernel::Attention(op) => {
                return attention::run(
                    simd.floats(),
                    workers,
                    &mut staging.slab,
                    op,
                    signature,
                    inputs,
                    cast_slice_mut(output),
                );
            }
            Kernel::Quantize(group) => {
                return convrot::pack(simd.floats(), workers, group, &descs[0], inputs[0], output);
            }
            Kernel::Elementwise => {
                let memory = Shared::new(inputs, output);
                return self.sweeps.iter().try_for_each(|each| sweep::run(self.tier, workers, each, &memory));
            }
            Kernel::Reduce(reduction) => {
                return rows::reduce(self.tier, workers, reduction, signature, &Shared::new(inputs, output));
            }
            Kernel::Rope(rope) => {
                return rope::run(self.tier, workers, &rope, signature, &Shared::new(inputs, output));
            }
            Kernel::Sort { descending } => {
                return rows::sort(workers, descending, signature, inputs[0], output);
            }
            Kernel::Convolution(op) => &ConvolutionProduct::new(simd.floats(), op, signature, inputs)?,
            Kernel::Pointwise => {
                let ((evaluation, formula), mut results) =
                    (self.pointwise(), [output].into_iter().chain(further));
                let results: [_; 1 + MAX_FURTHER_RESULTS] =
                    array::from_fn(|_| Shared::new(&[], results.next().unwrap_or_default()));
                return evaluation.run(self.tier, workers, formula, inputs, &results);
            }
            Kernel::Unfold(op) => {
                let (patches, x) =
                    (Patches::new(op.window, op.space, &descs[0])?, (descs[0].dtype(), inputs[0]));
                return unfold::run(self.tier, workers, &patches, x, (op.to, output));
            }
            Kernel::Resize(op) => {
                return image::resize(workers, &op, (&descs[0], inputs[0]), cast_slice_mut(output));
            }
            Kernel::GroupNorm(op) => {
                return image::group_norm(self.tier, workers, op, &descs[0], &Shared::new(inputs, output));
            }
            Kernel::Timesteps(op) => {
                image::embed(op, inputs[0], cast_slice_mut(output));
                return Ok(());
            }
            Kernel::Int8(epilogue) => &Int8Product::new(simd, epilogue, signature, inputs)?,
            Kernel::GetRows => return get_rows::run(workers, descs, inputs, output),
            Kernel::Batched => {
                return Batched::new(descs, inputs).run(simd, workers, staging, cast_slice_mut(output));
            }
            Kernel::W4a8(layer) => &BlockProduct { simd, source: Grouped::new(layer, descs, inputs)? },
        };
        matmul::run(product, workers, staging, cast_slice_mut(output))
    }
}

impl Plan for CpuPlan {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn route(&self) -> String {
        let kernel = match self.kernel {
            Kernel::Quantize(_) => "rotate-quantize",
            Kernel::Int8(_) => "int8",
            Kernel::Batched => self.signature.inputs()[0].dtype().name(),
            Kernel::GetRows => "get-rows",
            Kernel::W4a8(_) => "w4a8",
            Kernel::Attention(_) => "attention",
            _ => self.signature.op().name(),
        };
        format!("{} {kernel}", self.tier.isa())
    }
}
