//! A node with its data, and the generators of random ones.

mod attention;
pub(crate) mod data;
mod filled;
mod int8;
mod linear;
mod matmul;
mod w4a8;

use bytemuck::{Pod, cast_slice};
use fastrand::Rng;
use gyre_ops::formats::encode_values;
use gyre_ops::{Attention, DType, Group, Op, Refusal, Signature, TensorDesc, Unary, W4a8};
use half::f16;

pub use self::attention::AttentionLayer;
pub use self::data::Layout;
use self::data::{Input, POISON, floats, indices, input, weights};
pub use self::int8::Linear;
pub use self::linear::FusedLayer;
pub use self::w4a8::W4a8Layer;
use crate::random;

/// A signature, and the bytes of each input.
#[derive(Clone)]
pub struct Problem {
    /// What to compute.
    pub signature: Signature,
    /// In the signature's order.
    pub inputs: Vec<Vec<u8>>,
    /// An input that a device is given inside another.
    pub view: Option<View>,
}

/// Input `input` starts `offset` bytes into input `of`.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the struct's comment explains each")]
pub struct View {
    pub input: usize,
    pub of: usize,
    pub offset: usize,
}

impl Problem {
    /// `op` of these descriptions and bytes. Packed activations need the `unpacked` shape.
    pub fn new(op: Op, inputs: Vec<Input>, unpacked: Option<[usize; 4]>) -> Result<Self, Refusal> {
        let (descs, inputs): (Vec<_>, _) = inputs.into_iter().unzip();
        let output = op.output(&descs, unpacked)?;
        Ok(Self { signature: Signature::new(op, descs, output)?, inputs, view: None })
    }

    /// The same with the first outputs stated.
    pub(crate) fn with_outputs(op: Op, inputs: Vec<Input>, outputs: &[TensorDesc]) -> Result<Self, Refusal> {
        let (descs, inputs) = inputs.into_iter().unzip();
        Ok(Self { signature: Signature::with_outputs(op, descs, outputs)?, inputs, view: None })
    }

    /// Input `index` as values.
    pub fn values<T: Pod>(&self, index: usize) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.inputs[index])
    }

    /// Changes the values of input `index`.
    pub fn edited<T: Pod>(mut self, index: usize, edit: impl FnOnce(&mut [T])) -> Self {
        let mut values = self.values(index);
        edit(&mut values);
        self.inputs[index].copy_from_slice(bytemuck::cast_slice(&values));
        self
    }

    /// Moves an operand `offset` bytes off its alignment. The outputs are numbered after the inputs.
    pub fn misaligned(self, operand: usize, offset: usize) -> Result<Self, Refusal> {
        let mut descs = [self.signature.inputs(), self.signature.outputs()].concat();
        let moved = descs[operand];
        descs[operand] = TensorDesc::strided(moved.dtype(), moved.shape(), moved.strides(), offset)?;
        let outputs = descs.split_off(self.inputs.len());
        Ok(Self { signature: Signature::with_outputs(self.signature.op(), descs, &outputs)?, ..self })
    }

    /// Lays input `index` out anew, with the same values and with NaN in the gaps.
    pub fn viewed(mut self, index: usize, layout: Layout) -> Result<Self, Refusal> {
        let mut descs = self.signature.inputs().to_vec();
        let old = descs[index];
        let new =
            TensorDesc::strided(old.dtype(), old.shape(), layout.of(old.dtype(), old.shape()).strides(), 0)?;
        let mut bytes = vec![POISON; new.span()];
        for row in 0..old.rows() {
            let values = &self.inputs[index][old.row_offset(row)..][..old.row_bytes()];
            bytes[new.row_offset(row)..][..values.len()].copy_from_slice(values);
        }
        (descs[index], self.inputs[index]) = (new, bytes);
        Ok(Self {
            signature: Signature::with_outputs(self.signature.op(), descs, self.signature.outputs())?,
            ..self
        })
    }

    /// Makes input `input` a view of the columns of input `of`, from `first` on. Neither may be edited afterwards.
    pub fn with_view(mut self, input: usize, of: usize, first: usize) -> Result<Self, Refusal> {
        let mut descs = self.signature.inputs().to_vec();
        let whole = descs[of];
        let offset = first / whole.dtype().block_values() * whole.dtype().block_bytes();
        descs[input] = TensorDesc::strided(
            whole.dtype(),
            descs[input].shape(),
            whole.strides(),
            whole.alignment() + offset,
        )?;
        self.inputs[input] = self.inputs[of][offset..][..descs[input].span()].to_vec();
        let signature = Signature::with_outputs(self.signature.op(), descs, self.signature.outputs())?;
        Ok(Self { signature, view: Some(View { input, of, offset }), ..self })
    }

    /// The inputs, as the reference takes them.
    pub fn input_slices(&self) -> Vec<&[u8]> {
        self.inputs.iter().map(Vec::as_slice).collect()
    }
}

/// How the tokens of an MoE layer choose experts.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    /// How many there are.
    pub count: usize,
    /// How many each token uses.
    pub used: usize,
    /// Whether a token's experts all read one row.
    pub share_input: bool,
}

impl Experts {
    /// The shape of the activations of `m` rows or tokens, in a dense layer or one with `experts`.
    fn activations(experts: Option<Self>, m: usize, k: usize) -> [usize; 3] {
        experts.map_or([k, m, 1], |it| [k, if it.share_input { 1 } else { it.used }, m])
    }
}
