//! Operands with gaps and permuted axes, and cases that also run in place.

use bytemuck::cast_slice;
use fastrand::Rng;
use gyre_graph::{Device, Step};
use gyre_ops::{DType, Op, Signature, TensorDesc, reference};

use super::{Body, Case, List, Size, require, route, solve};
use crate::loaded::POISON;
use crate::{Failure, Problem, random};

/// How an operand lies in memory.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Dense,
    /// With so many unused blocks before the first row and after each.
    Gaps(usize),
    /// With the second and third axes exchanged, as heads and tokens often are.
    Permuted,
    /// With the first two axes exchanged.
    Transposed,
}

impl Layout {
    pub fn of(self, dtype: DType, shape: [usize; 4]) -> TensorDesc {
        let (order, gap) = match self {
            Self::Dense => ([0, 1, 2, 3], 0),
            Self::Gaps(gap) => ([0, 1, 2, 3], gap),
            Self::Permuted => ([0, 2, 1, 3], 0),
            Self::Transposed => ([1, 0, 2, 3], 0),
        };
        let (mut strides, mut bytes) = ([0; 4], dtype.block_bytes());
        for axis in order {
            strides[axis] = bytes;
            bytes *= if axis == 0 { shape[0] / dtype.block_values() + gap } else { shape[axis] };
        }
        TensorDesc::strided(dtype, shape, strides, gap * dtype.block_bytes())
            .expect("a case's tensors are valid")
    }
}

/// An input's description and bytes.
pub type Input = (TensorDesc, Vec<u8>);

/// A tensor that holds `values`, with poison in its gaps.
pub fn holding(desc: TensorDesc, values: &[f32]) -> Input {
    if desc.dtype() == DType::I64 {
        let integers: Vec<i64> = values.iter().map(|&value| value as i64).collect();
        return copied(DType::I64, cast_slice(&integers), desc);
    }
    copied(DType::F32, cast_slice(values), desc)
}

fn copied(dtype: DType, source: &[u8], desc: TensorDesc) -> Input {
    let copy = Op::Copy { to: desc.dtype() };
    let signature = Signature::new(copy, vec![Layout::Dense.of(dtype, desc.shape())], desc);
    let mut bytes = vec![POISON; desc.span()];
    reference::run(&signature.expect("a case's tensors are valid"), &[source], &mut bytes);
    (desc, bytes)
}

/// A tensor of random activations.
pub fn filled(rng: &mut Rng, desc: TensorDesc) -> Input {
    holding(desc, &random::activations(rng, desc.values()))
}

impl List {
    /// A case with a stated result, which runs again over each input that the op may overwrite.
    pub(super) fn strided(
        &mut self,
        size: Size,
        label: impl std::fmt::Display,
        (op, result): (Op, TensorDesc),
        inputs: impl Fn(&mut Rng) -> Vec<Input> + Send + Sync + 'static,
    ) {
        let make = move |rng: &mut Rng| {
            let (descs, inputs) = inputs(rng).into_iter().unzip();
            Ok(Problem { signature: Signature::new(op, descs, result)?, inputs })
        };
        let name = format!("{} {label} to {result}", op.name());
        self.cases.push(Case { name, size, body: Body::Problem(Box::new(make), solve_in_place_too) });
    }
}

fn solve_in_place_too(device: &dyn Device, problem: &Problem) -> Result<String, Failure> {
    let signature = &problem.signature;
    let mut loaded = solve(device, problem)?;
    let (apart, expected) = (loaded.step.clone(), loaded.result()?);
    for (index, desc) in signature.inputs().iter().enumerate() {
        let result = signature.output();
        if signature.op().may_overwrite(index)
            && desc.has_layout_of(result)
            && desc.alignment() == result.alignment()
        {
            let (mut inputs, output) = (apart.inputs().to_vec(), apart.output());
            output.buffer.write(output.offset, &problem.inputs[index])?;
            inputs[index] = output.clone();
            loaded.step =
                Step::new(device.plan(signature).map_err(Failure::Refused)?, inputs, output.clone())?;
            loaded.run(device)?;
            require(loaded.result()? == expected, &format!("the result over input {index} is another"))?;
        }
    }
    Ok(route(&loaded))
}
