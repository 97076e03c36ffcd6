//! The sinusoidal timestep embedding of diffusion models.

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_ops::{Signature, Timesteps};

use super::kernel::{Call, Kernel, memory_cost};

pub(super) fn plan(op: Timesteps, signature: &Signature) -> Kernel {
    Kernel::new(memory_cost(signature.output().values()), move |Call { operands, .. }| {
        let rows = cast_slice_mut::<_, f32>(operands.output).chunks_mut(op.width as usize);
        for (row, &time) in rows.zip(cast_slice(operands.inputs[0])) {
            row.iter_mut().enumerate().for_each(|(column, value)| *value = op.value(time, column));
        }
        Ok(())
    })
}
