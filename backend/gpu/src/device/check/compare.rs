//! Runs one case of the first-use check, and compares its results with the vector kernels' or else the reference's.

use fastrand::Rng;
use gyre_graph::Operand;
use gyre_ops::{DType, TensorDesc, reference};

use super::*;

/// Fills each output before a run, and some bytes on both sides of it. Four of them are a NaN.
const POISON: u8 = 0xff;
const GUARD_BYTES: usize = 256;
/// Relative to the largest magnitude in a row. Rounding to F16 stays several times below it, and a misplaced value is
/// off by about that magnitude.
const TOLERANCE: f32 = 1.0 / 64.0;
const BF16_TOLERANCE: f32 = 1.0 / 32.0;

/// The first wrong value, if there is one. `key` is that of the kernel's verdict.
pub fn mismatch(gpu: &Gpu, case: Case, key: &str) -> Result<Option<String>, Error> {
    let vector_plan = case.vector_plan(&gpu.card.target);
    let Case { signature, fills, view, launcher } = case;
    let (rng, mut inputs) = (&mut Rng::with_seed(1), Vec::new());
    inputs.extend(signature.inputs().iter().zip(fills).map(|(desc, fill)| fill.bytes(rng, desc)));
    if let Some((input, of)) = view {
        inputs[input] = inputs[of].clone();
    }
    let tolerance = if launcher.precision() == DType::BF16 { BF16_TOLERANCE } else { TOLERANCE };
    let prepare = |launcher| prepare(gpu, gpu.plan_with(&signature, launcher), &inputs, view);
    // ROCm ends the process if a kernel faults, and a user ends one that hangs.
    let run = prepare(launcher)?;
    let Some(found) = gpu.functions.jit.cache.unless_fatal(key, run).transpose()? else {
        return Ok(Some("an earlier process ended while it ran".into()));
    };
    let against = |expected: &[Vec<u8>]| {
        let mut outputs = signature.outputs().iter().zip(found.iter().zip(expected)).enumerate();
        outputs.find_map(|(number, (desc, (found, expected)))| {
            let difference =
                difference(desc, signature.tolerance(number).map(|_| tolerance), found, expected)?;
            Some(format!("in output {number} of {signature}, {difference}"))
        })
    };
    let Some(vector_plan) = vector_plan else { return Ok(against(&scalar(&signature, &inputs))) };
    let route = vector_plan.route();
    let Some(disagreement) = against(&prepare(vector_plan)?()?) else { return Ok(None) };
    // The vector kernels have not run on AMD's hardware either, so the reference says which is wrong.
    let mismatch = against(&scalar(&signature, &inputs));
    if mismatch.is_none() {
        let name = &gpu.info.name;
        log::warn!(
            "{name}: {route} is wrong ({disagreement}); please report this with the output of `gyre report`"
        );
    }
    Ok(mismatch)
}

/// An output between its guards, before a run.
fn poisoned(desc: &TensorDesc) -> Vec<u8> {
    vec![POISON; desc.span() + 2 * GUARD_BYTES]
}

/// Compiles and uploads, and returns what runs the plan and gives each output between its guards. No case updates an input.
fn prepare(
    gpu: &Gpu,
    plan: Arc<dyn Plan>,
    inputs: &[Vec<u8>],
    view: Option<(usize, usize)>,
) -> Result<impl FnOnce() -> Result<Vec<Vec<u8>>, Error> + use<>, Error> {
    let upload = |data: &[Vec<u8>], offset| {
        let operand = |bytes: &Vec<u8>| {
            let buffer = gpu.allocate(bytes.len())?;
            buffer.write(0, bytes).map(|()| Operand { buffer, offset })
        };
        data.iter().map(operand).collect::<Result<Vec<_>, Error>>()
    };
    let mut results: Vec<_> = plan.signature().outputs().iter().map(poisoned).collect();
    let (mut inputs, outputs) = (upload(inputs, 0)?, upload(&results, GUARD_BYTES)?);
    if let Some((input, of)) = view {
        inputs[input] = inputs[of].clone();
    }
    let (steps, mut queue) = ([Step::with_outputs(plan, inputs, outputs.clone())?], gpu.open_queue()?);
    gpu.load(&steps)?;
    Ok(move || {
        queue.run(&steps)?;
        queue.synchronize()?;
        outputs.iter().zip(&mut results).try_for_each(|(output, bytes)| output.buffer.read(0, bytes))?;
        Ok(results)
    })
}

/// The same from the scalar reference.
fn scalar(signature: &Signature, inputs: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut results: Vec<_> = signature.outputs().iter().map(poisoned).collect();
    let mut outputs: Vec<_> = results.iter_mut().map(|bytes| &mut bytes[GUARD_BYTES..]).collect();
    reference::run_all(signature, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut outputs);
    results
}

/// With no `tolerance` the bits must be equal. A NaN agrees with nothing.
fn difference(desc: &TensorDesc, tolerance: Option<f32>, found: &[u8], expected: &[u8]) -> Option<String> {
    let mut guards = found[..GUARD_BYTES].iter().chain(&found[found.len() - GUARD_BYTES..]);
    if guards.any(|&byte| byte != POISON) {
        return Some("bytes outside it were written".into());
    }
    (0..desc.rows()).find_map(|row| {
        let [found, expected] = [found, expected].map(|it| reference::values(desc, &it[GUARD_BYTES..], row));
        let largest = expected.iter().fold(0.0_f32, |largest, value| largest.max(value.abs()));
        let agree = |found: f32, expected: f32| match tolerance {
            None => found.to_bits() == expected.to_bits() && found.is_finite(),
            Some(tolerance) => (found - expected).abs() <= tolerance * largest && expected.is_finite(),
        };
        let at = found.iter().zip(&expected).position(|(&found, &expected)| !agree(found, expected))?;
        Some(format!("row {row}, column {at} is {:e} and not {:e}", found[at], expected[at]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_passes_and_a_wrong_unwritten_or_stray_value_does_not() {
        let desc = TensorDesc::contiguous(DType::F32, &[2]).unwrap();
        let holding = |values: &[f32]| {
            let mut bytes = poisoned(&desc);
            bytes[GUARD_BYTES..][..4 * values.len()].copy_from_slice(bytemuck::cast_slice(values));
            bytes
        };
        let agree = |tolerance, found: &[f32], expected: &[f32]| {
            difference(&desc, tolerance, &holding(found), &holding(expected)).is_none()
        };
        assert!(agree(Some(TOLERANCE), &[4.0, 1.001], &[4.0, 1.0]) && agree(None, &[4.0, 1.0], &[4.0, 1.0]));
        assert!(!agree(None, &[4.0, 1.001], &[4.0, 1.0]));
        for tolerance in [None, Some(TOLERANCE)] {
            for found in [&[1.0, 4.0][..], &[4.0], &[4.0, 1.0, 0.0]] {
                assert!(!agree(tolerance, found, &[4.0, 1.0]), "{found:?}");
            }
            assert!(!agree(tolerance, &[4.0], &[4.0]));
        }
    }
}
