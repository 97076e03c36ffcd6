//! Matmuls of M rows of activations by N rows of weights, each K long.
//!
//! [`driver`] packs the activations and splits the output among threads, and [`gemm`] blocks a tile for the caches.
//! Each family of weight types brings its GEMV, its packing and its microkernel.

pub(super) mod driver;
pub(super) mod float;
pub(super) mod gemm;
pub(super) mod int8;
mod operands;
pub(super) mod quantized;

use gyre_ops::formats;
use half::bf16;

use self::driver::{cost, run};
use self::float::{Float, FloatMatmul, PairedBf16, PairedFp8};
use self::operands::MatmulOperands;
use self::quantized::{GgufOperands, QuantizedMatmul};
use super::*;
use crate::formats::BlockFormat;

/// From so many rows on, the faster multiplication in BF16 repays the longer widening of FP8 weights.
const MIN_PAIRED_FP8_ROWS: usize = 64;

type Run = fn(Call) -> Result<(), Error>;

/// Plans a matmul with float or GGUF weights, batched or by expert. A row in the table of block formats does not
/// compile until its block implements [`BlockFormat`].
pub(super) fn plan(level: IsaLevel, signature: &Signature) -> Result<Kernel, Refusal> {
    let dtype = signature.inputs()[0].dtype();
    let has_bf16_dot = with_simd!(level, |simd| simd.has_bf16_dot());
    let pairs_fp8 = has_bf16_dot && signature.inputs()[1].shape()[1] >= MIN_PAIRED_FP8_ROWS;
    macro_rules! kernel_for_dtype {
        ($($(#[$doc:meta])* $variant:ident($id:literal, $name:literal, $block:ident, $bytes:literal),)*) => {
            match dtype {
                DType::F32 => run_float::<f32> as Run,
                DType::F16 => run_float::<f16>,
                DType::BF16 if has_bf16_dot => run_float::<PairedBf16>,
                DType::BF16 => run_float::<bf16>,
                DType::F8_E4M3 if pairs_fp8 => run_float::<PairedFp8<formats::E4m3>>,
                DType::F8_E5M2 if pairs_fp8 => run_float::<PairedFp8<formats::E5m2>>,
                DType::F8_E4M3 => run_float::<formats::E4m3>,
                DType::F8_E5M2 => run_float::<formats::E5m2>,
                $(DType::$variant => run_quantized::<formats::$block>,)*
                found => return Err(Refusal::Type { operand: "the weights", found }),
            }
        };
    }
    Ok(Kernel::new(cost(signature), gyre_ops::block_formats!(kernel_for_dtype)).named(dtype.name()))
}

fn run_float<W: Float>(call: Call) -> Result<(), Error> {
    fn run_on<S: Simd, W: Float>(simd: S, call: Call) -> Result<(), Error> {
        // Being a constant, this keeps the BF16 kernels from being compiled for the levels that cannot run them.
        if const { W::PER_WORD > 1 && !S::MAY_HAVE_BF16_DOT } {
            unreachable!("the planner checked for the instruction");
        } else {
            run(&FloatMatmul::<S, W>::new(simd, MatmulOperands::new(&call)), call)
        }
    }
    with_simd!(call.level, |simd| run_on::<_, W>(simd.floats(), call))
}

fn run_quantized<B: BlockFormat>(call: Call) -> Result<(), Error> {
    let operands = GgufOperands::<B>::new(MatmulOperands::new(&call));
    with_simd!(call.level, |simd| run(&QuantizedMatmul { simd, operands }, call))
}
