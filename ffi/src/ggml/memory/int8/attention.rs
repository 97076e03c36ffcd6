//! The attention that INT8 mode runs on eight bits.

use gyre_ops::Attention;

use super::*;

/// Turns unmasked attention into [`Op::AttentionInt8`] where the device runs that faster, which it does only for long
/// sequences. A language model's attention is masked.
pub fn substitute(step: Step, device: &dyn Device) -> Result<Step, Error> {
    let signature = step.plan().signature();
    let scale = match signature.op() {
        Op::Attention(op) if op == Attention::new(op.scale) => op.scale,
        _ => return Ok(step),
    };
    let quantized =
        Signature::new(Op::AttentionInt8 { scale }, signature.inputs().to_vec(), *signature.output())?;
    match device.plan(&quantized) {
        Ok(plan) if !plan.is_slower_than_its_parts() => {
            Step::new(plan, step.inputs().to_vec(), step.output().clone())
        }
        _ => Ok(step),
    }
}
