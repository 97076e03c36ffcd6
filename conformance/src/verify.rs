//! Compares a device's outputs with the reference, within the tolerance that the op and the plan declare.

use std::mem::take;
use std::ops::Range;

use gyre_graph::{Device, Error, Plan};
use gyre_ops::reference::{self, Rows};
use gyre_ops::{DType, Refusal, Signature, TensorDesc};
use half::{bf16, f16};

use crate::loaded::Loaded;
use crate::problem::Problem;
use crate::problem::data::POISON;

/// The reference gets about this many multiply-adds for one output. A larger output is verified by sampling rows.
const REFERENCE_WORK: usize = 1 << 27;
const FEWEST_SAMPLES: usize = 8;

/// Why a case did not pass.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The device's planner refused it, which is no fault in itself.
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

/// One unit in the last place of a 16-bit float type, relative to the value.
fn ulp(dtype: DType) -> Option<f32> {
    match dtype {
        DType::F16 => Some(f16::EPSILON.to_f32()),
        DType::BF16 => Some(bf16::EPSILON.to_f32()),
        _ => None,
    }
}

/// A plan that rounds to a 16-bit type may be off by three of that type's units in the last place.
fn tolerance(plan: &dyn Plan, output: usize) -> Option<f32> {
    ulp(plan.precision()).map(|ulp| 3.0 * ulp).or(plan.signature().tolerance(output))
}

impl Loaded {
    /// Loads `problem`, runs it once and verifies the result.
    pub fn verified(device: &dyn Device, problem: &Problem) -> Result<Self, Failure> {
        let loaded = Self::new(device, problem)?;
        loaded.run(device)?;
        loaded.verify(problem).map(|()| loaded)
    }

    /// Verifies every output of a run, and that nothing around one was written. `problem` has the inputs as they
    /// were before the run.
    pub fn verify(&self, problem: &Problem) -> Result<(), Failure> {
        self.verify_except(problem, &[])
    }

    /// The same, except for the `exempt` rows of an F32 result.
    pub(crate) fn verify_except(&self, problem: &Problem, exempt: &[usize]) -> Result<(), Failure> {
        let (signature, inputs, plan) = (&problem.signature, problem.input_slices(), self.step.plan());
        let mut outputs = signature.outputs().iter().enumerate();
        for (number, _) in outputs.clone() {
            if !self.guards_are_intact(number)? {
                return Err(Failure::Wrong(format!("bytes outside output {number} were written")));
            }
        }
        if let Some(outcome) =
            verify_samples(signature, &inputs, tolerance(plan, 0), exempt, |range| self.read(0, range))
        {
            return outcome;
        }
        let before_the_run = |(number, desc): (usize, &TensorDesc)| {
            signature
                .updated_input(number)
                .map_or_else(|| vec![POISON; desc.span()], |input| inputs[input].to_vec())
        };
        let mut expected: Vec<_> = outputs.clone().map(before_the_run).collect();
        reference::run_all(
            signature,
            &inputs,
            &mut expected.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>(),
        );
        outputs.try_for_each(|(number, desc)| {
            let outcome = verify_whole(
                desc,
                tolerance(plan, number),
                &self.output(number)?,
                take(&mut expected[number]),
            );
            outcome.map_err(
                |why| if number == 0 { why } else { Failure::Wrong(format!("output {number}: {why}")) },
            )
        })
    }
}

/// Verifies the result of an op with one output, in host memory.
pub fn verify_result(signature: &Signature, inputs: &[&[u8]], result: &[u8]) -> Result<(), Failure> {
    let tolerance = signature.tolerance(0);
    verify_samples(signature, inputs, tolerance, &[], |range| Ok(result[range].to_vec())).unwrap_or_else(
        || {
            let mut expected = result.to_vec();
            reference::run(signature, inputs, &mut expected);
            verify_whole(signature.output(), tolerance, result, expected)
        },
    )
}

/// None unless the only output is contiguous F32 and the reference can compute single rows of it.
fn verify_samples(
    signature: &Signature,
    inputs: &[&[u8]],
    tolerance: Option<f32>,
    exempt: &[usize],
    read: impl Fn(Range<usize>) -> Result<Vec<u8>, Error>,
) -> Option<Result<(), Failure>> {
    let verify_part = |Rows { desc, offset, work, row: expected }: &Rows<'_>| {
        samples(desc.rows(), *work).filter(|row| !exempt.contains(row)).try_for_each(|row| {
            let start = offset + desc.row_offset(row);
            let found = bytemuck::pod_collect_to_vec(&read(start..start + desc.row_bytes())?);
            verify_row(tolerance, row, &found, &expected(row))
        })
    };
    Some(signature.output()).filter(|desc| desc.dtype() == DType::F32 && desc.is_contiguous())?;
    reference::with_rows(signature, inputs, |parts| parts.iter().try_for_each(verify_part))
}

/// The rows to check if each costs the reference `row_work`: evenly spread, with the first and the last.
fn samples(rows: usize, row_work: usize) -> impl Iterator<Item = usize> {
    // Fetching a row from a card costs about as much as this many multiply-adds.
    let samples = (REFERENCE_WORK / (row_work + (1 << 16))).max(FEWEST_SAMPLES).min(rows);
    (0..samples).map(move |sample| sample * (rows - 1) / (samples - 1).max(1))
}

/// Compares the whole span of an output. The gaps between its values must always be the `expected` bytes.
fn verify_whole(
    desc: &TensorDesc,
    tolerance: Option<f32>,
    found: &[u8],
    mut expected: Vec<u8>,
) -> Result<(), Failure> {
    let is_inexact = tolerance.is_some() && DType::FLOATS.contains(&desc.dtype()) && !desc.is_empty();
    for row in (0..desc.rows()).filter(|_| is_inexact) {
        let starts = (0..desc.width()).map(|column| desc.row_offset(row) + column * desc.strides()[0]);
        let items = starts.map(|start| start..start + desc.dtype().block_bytes());
        // A row of a cache that was not written holds poison, which is NaN.
        if items.clone().all(|item| found[item.clone()] == expected[item]) {
            continue;
        }
        let [mut values, wanted] = [found, &expected].map(|bytes| reference::values(desc, bytes, row));
        for (value, &wanted) in values.iter_mut().zip(&wanted) {
            // A value near a tie may round to either neighbour in a 16-bit type.
            if (*value - wanted).abs() <= ulp(desc.dtype()).unwrap_or(0.0) * wanted.abs() {
                *value = wanted;
            }
        }
        verify_row(tolerance, row, &values, &wanted)?;
        items.for_each(|item| expected[item.clone()].copy_from_slice(&found[item]));
    }
    let difference = found.iter().zip(&expected).position(|(found, expected)| found != expected);
    difference.map_or(Ok(()), |at| Err(Failure::Wrong(format!("byte {at} differs from the reference"))))
}

fn verify_row(tolerance: Option<f32>, row: usize, found: &[f32], expected: &[f32]) -> Result<(), Failure> {
    let largest = expected.iter().fold(0.0_f32, |largest, value| largest.max(value.abs()));
    let agree = |found: f32, expected: f32| match tolerance {
        None => found.to_bits() == expected.to_bits(),
        Some(tolerance) => (found - expected).abs() <= tolerance * largest,
    };
    match found.iter().zip(expected).position(|(&found, &expected)| !agree(found, expected)) {
        Some(at) => {
            Err(Failure::Wrong(format!("row {row}, column {at} is {:e}, not {:e}", found[at], expected[at])))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_bit_a_large_error_and_poison_are_all_seen() {
        assert!(verify_row(None, 0, &[1.0, -0.0], &[1.0, -0.0]).is_ok());
        assert!(verify_row(None, 0, &[1.0, 0.0], &[1.0, -0.0]).is_err());
        assert!(verify_row(Some(1e-6), 0, &[1.0, 1e-7], &[1.0, 0.0]).is_ok());
        assert!(verify_row(Some(1e-6), 0, &[1.0, 1e-5], &[1.0, 0.0]).is_err());
        assert!(verify_row(Some(1e-6), 0, &[f32::from_ne_bytes([POISON; 4])], &[1.0]).is_err());
    }
}
