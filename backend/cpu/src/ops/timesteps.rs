//! The sinusoidal timestep embedding of diffusion models.

use gyre_ops::Timesteps;

use super::*;

pub(super) fn plan(op: Timesteps, signature: &Signature) -> Kernel {
    Kernel::new(memory_cost(signature.output().values()), move |Call { operands, .. }| {
        let rows = cast_slice_mut::<_, f32>(operands.output).chunks_mut(op.width as usize);
        for (row, &time) in rows.zip(cast_slice(operands.inputs[0])) {
            row.iter_mut().enumerate().for_each(|(column, value)| *value = op.value(time, column));
        }
        Ok(())
    })
}
