//! How close to the reference a result must be.

use gyre_graph::{Error, Plan};
use gyre_ops::linear::Epilogue;
use gyre_ops::{DType, Function, Op, Reduction, Refusal, Signature, reference};
use half::{bf16, f16};

use crate::loaded::POISON;
use crate::{Loaded, Problem};

/// The reference gets about this many multiply-adds for one result. A larger result is checked by samples.
const REFERENCE_WORK: usize = 1 << 27;
const FEWEST_SAMPLES: usize = 8;

/// Why a case did not pass.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The gate said no, which is no fault in itself.
    #[error("refused: {0}")]
    Refused(Refusal),
    /// The run failed.
    #[error(transparent)]
    Failed(Error),
    /// The run gave a wrong result.
    #[error("{0}")]
    Wrong(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        if let Error::Refused(why) = error { Self::Refused(why) } else { Self::Failed(error) }
    }
}

/// The error that a value may have, as a share of the largest magnitude in its row. None asks for equal bits.
fn tolerance(op: Op) -> Option<f32> {
    match op {
        // A few roundings, and an exponential that is good to a few units in the last place.
        Op::Map(
            Function::Unary(_) | Function::Gated(_) | Function::ClampedSwiGlu { .. } | Function::Situ { .. },
        )
        | Op::MapHalves { .. }
        | Op::Rope(_)
        | Op::GroupNorm(_)
        | Op::Timesteps(_)
        | Op::Reduce(Reduction::RmsNorm { .. } | Reduction::LayerNorm { .. } | Reduction::Sum) => Some(1e-6),
        // The rounding of a logit is multiplied by its size.
        Op::Reduce(Reduction::SoftMax(_)) => Some(1e-5),
        // Only the F32 sum of exact terms differs from the reference.
        Op::W4a8(_) | Op::MatMul | Op::MatMulId => Some(1e-5),
        // The errors of gate and up meet in one value.
        Op::Linear(layer) => Some(if matches!(layer.epilogue, Epilogue::Gated(_)) { 2e-5 } else { 1e-5 }),
        // Likewise, but matrix cores cut each partial sum short, and do not round it.
        Op::Convolution(_) => Some(3e-5),
        // The exponential turns the rounding of an F32 score, which may be in the hundreds, into a relative error.
        Op::Attention(_) => Some(1e-4),
        // Equal values, whatever the sign of a zero.
        Op::GetRows => Some(0.0),
        _ => None,
    }
}

/// A plan that rounds to a 16-bit type gets three of that type's last places.
fn plan_tolerance(plan: &dyn Plan) -> Option<f32> {
    match plan.precision() {
        DType::F16 => Some(3.0 * f16::EPSILON.to_f32()),
        DType::BF16 => Some(3.0 * bf16::EPSILON.to_f32()),
        _ => tolerance(plan.signature().op()),
    }
}

/// Checks one row of an F32 result of `op`.
fn judge_row(op: Op, row: usize, found: &[f32], expected: &[f32]) -> Result<(), Failure> {
    judge_row_within(tolerance(op), row, found, expected)
}

fn judge_row_within(
    tolerance: Option<f32>,
    row: usize,
    found: &[f32],
    expected: &[f32],
) -> Result<(), Failure> {
    let largest = expected.iter().fold(0.0_f32, |largest, value| largest.max(value.abs()));
    let agree = |found: f32, expected: f32| match tolerance {
        None => found.to_bits() == expected.to_bits(),
        Some(share) => (found - expected).abs() <= share * largest,
    };
    match found.iter().zip(expected).position(|(&found, &expected)| !agree(found, expected)) {
        Some(at) => {
            Err(Failure::Wrong(format!("row {row}, column {at} is {:e}, not {:e}", found[at], expected[at])))
        }
        None => Ok(()),
    }
}

/// Others are judged whole, with the gaps between their values.
fn is_judged_by_rows(signature: &Signature) -> bool {
    signature.output().dtype() == DType::F32
        && signature.output().is_contiguous()
        && !signature.op().is_move()
}

impl Loaded {
    /// Checks the result of a run, and that nothing around it was written.
    pub fn judge(&self, problem: &Problem) -> Result<(), Failure> {
        self.judge_but(problem, &[])
    }

    /// The same, but for the `exempt` rows of an F32 result.
    pub(crate) fn judge_but(&self, problem: &Problem, exempt: &[usize]) -> Result<(), Failure> {
        if !self.guards_are_intact()? {
            return Err(Failure::Wrong("bytes outside the result were written".into()));
        }
        let (signature, inputs) = (&problem.signature, problem.input_slices());
        if is_judged_by_rows(signature) {
            let tolerance = plan_tolerance(self.step.plan());
            judge_rows(signature, tolerance, &inputs, exempt, |row| self.row(row))
        } else {
            judge_bytes(signature, &inputs, &self.result()?, vec![POISON; signature.output().span()])
        }
    }
}

/// Checks a result in host memory.
pub fn verify_result(signature: &Signature, inputs: &[&[u8]], result: &[u8]) -> Result<(), Failure> {
    let desc = signature.output();
    if is_judged_by_rows(signature) {
        let row = |row| Ok(bytemuck::pod_collect_to_vec(&result[desc.row_offset(row)..][..desc.row_bytes()]));
        judge_rows(signature, tolerance(signature.op()), inputs, &[], row)
    } else {
        judge_bytes(signature, inputs, result, result.to_vec())
    }
}

/// `expected` starts as what the bytes that the op does not write should be.
fn judge_bytes(
    signature: &Signature,
    inputs: &[&[u8]],
    found: &[u8],
    mut expected: Vec<u8>,
) -> Result<(), Failure> {
    reference::run(signature, inputs, &mut expected);
    let (op, desc) = (signature.op(), signature.output());
    if tolerance(op).is_some() && desc.dtype() != DType::I32 && !desc.is_empty() {
        // A value near a tie may round to either neighbour in a 16-bit type.
        let last_place = match desc.dtype() {
            DType::F16 => f16::EPSILON.to_f32(),
            DType::BF16 => bf16::EPSILON.to_f32(),
            _ => 0.0,
        };
        for row in 0..desc.rows() {
            let [mut values, wanted] = [found, &expected].map(|bytes| reference::values(desc, bytes, row));
            for (value, &wanted) in values.iter_mut().zip(&wanted) {
                if (*value - wanted).abs() <= last_place * wanted.abs() {
                    *value = wanted;
                }
            }
            judge_row(op, row, &values, &wanted)?;
            for column in 0..desc.width() {
                let at = desc.row_offset(row) + column * desc.strides()[0];
                let bytes = at..at + desc.dtype().block_bytes();
                expected[bytes.clone()].copy_from_slice(&found[bytes]);
            }
        }
    }
    let difference = found.iter().zip(&expected).position(|(found, expected)| found != expected);
    difference.map_or(Ok(()), |at| Err(Failure::Wrong(format!("byte {at} differs from the reference"))))
}

fn judge_rows(
    signature: &Signature,
    tolerance: Option<f32>,
    inputs: &[&[u8]],
    exempt: &[usize],
    found: impl Fn(usize) -> Result<Vec<f32>, Error>,
) -> Result<(), Failure> {
    let result = signature.output();
    if let Op::Linear(layer) = signature.op()
        && let Epilogue::Stacked(_) = layer.epilogue
        && !result.is_empty()
    {
        return judge_stack(signature, layer.matrices(), inputs, &found(0)?);
    }
    let rows = if result.is_empty() { 0 } else { result.rows() };
    let work_per_value = match signature.op() {
        // Each key and value is decoded anew for each row.
        Op::Attention(op) => {
            op.inputs(signature.inputs()).map_or(0, |inputs| 32 * op.sizes(&inputs).positions)
        }
        // Each value is gathered anew for each result, and each group measured anew for each row.
        Op::Convolution(_) => 16 * signature.inputs()[0].shape()[..3].iter().product::<usize>(),
        Op::GroupNorm(op) => 4 * op.sizes(result)[0] / result.width().max(1),
        op if op.is_elementwise() || matches!(op, Op::Reduce(_) | Op::Rope(_)) => 16,
        _ => signature.inputs().get(1).map_or(16, |activations| activations.width()),
    };
    samples(rows, result.width() * work_per_value).filter(|row| !exempt.contains(row)).try_for_each(|row| {
        judge_row_within(tolerance, row, &found(row)?, &reference::row(signature, inputs, row))
    })
}

/// Judges each of the stacked products in `found` by its own rows.
fn judge_stack(
    signature: &Signature,
    matrices: usize,
    inputs: &[&[u8]],
    mut found: &[f32],
) -> Result<(), Failure> {
    let rows = signature.inputs()[matrices].rows();
    for (matrix, weights) in signature.inputs()[..matrices].iter().enumerate() {
        let columns = weights.rows();
        for row in samples(rows, weights.values() * matrices) {
            let expected = reference::matmul_row(signature, inputs, matrix, row);
            judge_row(signature.op(), matrix * rows + row, &found[row * columns..][..columns], &expected)?;
        }
        found = &found[rows * columns..];
    }
    Ok(())
}

/// The rows to check if each costs the reference `row_work`: evenly spread, with the first and the last.
fn samples(rows: usize, row_work: usize) -> impl Iterator<Item = usize> {
    // Fetching a row from a card costs about as much as this many multiply-adds.
    let samples = (REFERENCE_WORK / (row_work + (1 << 16))).max(FEWEST_SAMPLES).min(rows);
    (0..samples).map(move |sample| sample * (rows - 1) / (samples - 1).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_bit_a_large_error_and_poison_are_all_seen() {
        let exact = Op::MatMulInt8 { group: None };
        assert!(judge_row(exact, 0, &[1.0, -0.0], &[1.0, -0.0]).is_ok());
        assert!(judge_row(exact, 0, &[1.0, 0.0], &[1.0, -0.0]).is_err());
        assert!(judge_row(Op::Map(Function::SWIGLU), 0, &[1.0, 1e-7], &[1.0, 0.0]).is_ok());
        assert!(judge_row(Op::Map(Function::SWIGLU), 0, &[1.0, 1e-5], &[1.0, 0.0]).is_err());
        assert!(judge_row(Op::Map(Function::SWIGLU), 0, &[f32::from_ne_bytes([POISON; 4])], &[1.0]).is_err());
    }
}
