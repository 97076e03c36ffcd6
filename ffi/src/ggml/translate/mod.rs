//! Turns one ggml node into one of gyre's ops.
//!
//! To add an op, write a function that reads the node through a [`Node`] and list it in the `OPS` of its file.
//! Whatever source or parameter that function leaves unread must be empty, or the node is refused. That is
//! what keeps gyre right when a host gives an op a new option.

mod attention;
mod copy;
mod elementwise;
mod extension;
mod hyper_connection;
mod image;
mod linalg;
mod matmul;
mod node;
mod recurrent;
mod reduce;
mod resize;
mod rope;
mod sparse;
mod verify;

use gyre_ops::convrot::{Packed, Scales};
use gyre_ops::four_bit::{self, WeightFormat};
use gyre_ops::{
    Attention, Convolution, DType, Function, Group, GroupNorm, Op, Refusal, Resize, Rope, RopeMode, Sampling,
    Signature, Space, TensorDesc, Timesteps, Unary, Unfold, Window, Yarn,
};
use node::Node;

use crate::ggml::abi::extensions::HEADER_WORDS;
use crate::ggml::abi::{GGML_PREC_BF16, GGML_PREC_F16, GGML_PREC_F32};
use crate::ggml::host::{ExtensionOp, Tensor};

/// ggml's names of some ops, each with the function that reads such a node.
type Ops = &'static [(&'static str, fn(&mut Node) -> Result<Op, Refusal>)];

const OPS: &[Ops] = &[
    attention::OPS,
    copy::OPS,
    elementwise::OPS,
    hyper_connection::OPS,
    image::OPS,
    linalg::OPS,
    matmul::OPS,
    recurrent::OPS,
    reduce::OPS,
    resize::OPS,
    rope::OPS,
    sparse::OPS,
];

/// A ggml node as one of gyre's ops, with its operands.
pub struct Operation<'a> {
    pub op: Op,
    /// In the op's order.
    pub inputs: Vec<Tensor<'a>>,
    pub output: Tensor<'a>,
    /// Where each of the op's results lies, unless there is one and it is the whole output.
    pub parts: Vec<Part>,
}

/// Some values of a tensor.
#[derive(Clone, Copy)]
pub struct Part {
    pub desc: TensorDesc,
    /// Bytes from the tensor's start.
    pub offset: usize,
}

impl Operation<'_> {
    /// The form of the op's first result.
    pub fn result(&self) -> Result<TensorDesc, Refusal> {
        self.parts.first().map_or_else(|| self.output.desc(), |part| Ok(part.desc))
    }

    pub fn signature(&self) -> Result<Signature, Refusal> {
        let inputs = self.inputs.iter().map(|input| input.desc()).collect::<Result<_, _>>()?;
        Signature::new(self.op, inputs, self.result()?)
    }
}

/// The operation of `tensor`, or `None` if there is nothing to compute. The support check caches its answers, so
/// this may read only what that cache's key holds.
pub fn translate(tensor: Tensor<'_>) -> Result<Option<Operation<'_>>, Refusal> {
    if tensor.is_leaf_or_view() {
        return Ok(None);
    }
    if let Some(op) = tensor.extension() {
        return extension::translate(Node::new(tensor), op).map(Some);
    }
    let name = tensor.op();
    let known = OPS.iter().copied().flatten().find(|(known, _)| *known == name);
    let (_, read) = known.ok_or_else(|| unsupported(tensor.variant()))?;
    let mut node = Node::new(tensor);
    let op = read(&mut node)?;
    let operation = node.finish(op)?;
    Ok((!tensor.is_empty()).then_some(operation))
}

fn unsupported(name: &str) -> Refusal {
    Refusal::Op { name: name.into() }
}
