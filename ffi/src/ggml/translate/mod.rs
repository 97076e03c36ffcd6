//! Turns one ggml node into one of gyre's ops.
//!
//! To add an op, write a function that reads the node through a [`Node`] and name it in [`translate`].
//! Whatever source or parameter that function leaves unread must be empty, or the node is refused. That is
//! what keeps gyre right when a host gives an op a new option.

mod attention;
mod elementwise;
mod extension;
mod image;
mod matmul;
mod moves;
mod node;
mod rope;
mod rows;

use gyre_ops::{Op, Refusal, Signature, TensorDesc};

use super::tensor::Tensor;
use node::Node;

/// What a node asks of a device.
pub struct Work<'a> {
    pub op: Op,
    /// In the op's order.
    pub inputs: Vec<Tensor<'a>>,
    pub output: Tensor<'a>,
    /// What the op writes, if that is not the whole output.
    pub part: Option<Part>,
}

/// Some values of a tensor.
#[derive(Clone, Copy)]
pub struct Part {
    pub desc: TensorDesc,
    /// Bytes from the tensor's start.
    pub offset: usize,
}

impl Work<'_> {
    /// The form of what the op writes.
    pub fn result(&self) -> Result<TensorDesc, Refusal> {
        self.part.map_or_else(|| self.output.desc(), |part| Ok(part.desc))
    }

    pub fn signature(&self) -> Result<Signature, Refusal> {
        let inputs = self.inputs.iter().map(|input| input.desc()).collect::<Result<_, _>>()?;
        Signature::new(self.op, inputs, self.result()?)
    }
}

/// The work behind `tensor`, or `None` if there is nothing to compute.
pub fn translate(tensor: Tensor<'_>) -> Result<Option<Work<'_>>, Refusal> {
    if tensor.is_leaf_or_view() {
        return Ok(None);
    }
    if let Some(op) = tensor.extension() {
        return extension::translate(Node::new(tensor), op).map(Some);
    }
    let read = match tensor.op() {
        "ADD" | "CLAMP" | "DIV" | "FILL" | "LOG" | "MUL" | "SCALE" | "SQR" | "SQRT" | "SUB" | "UNARY" => {
            elementwise::map
        }
        "ADD_ID" => elementwise::add_id,
        "ARGSORT" => rows::argsort,
        "CONCAT" => moves::concat,
        "CONT" | "CPY" | "DUP" => moves::copy,
        "CONV_2D" => image::conv_2d,
        "GET_ROWS" => matmul::get_rows,
        "GLU" => elementwise::glu,
        "FLASH_ATTN_EXT" => attention::flash_attn_ext,
        "GROUP_NORM" => image::group_norm,
        "IM2COL" | "IM2COL_3D" => image::im2col,
        "MUL_MAT" => matmul::mul_mat,
        "MUL_MAT_ID" => matmul::mul_mat_id,
        "NORM" => rows::norm,
        "PAD" => image::pad,
        "QUANTIZE_I8_CONVROT" => matmul::quantize_convrot,
        "REPEAT" => moves::repeat,
        "RMS_NORM" => rows::rms_norm,
        "ROPE" => rope::rope,
        "SET" => moves::set,
        "SET_ROWS" => moves::set_rows,
        "SOFT_MAX" => rows::soft_max,
        "SUM_ROWS" => rows::sum_rows,
        "TIMESTEP_EMBEDDING" => image::timestep_embedding,
        "TOP_K" => rows::top_k,
        "UPSCALE" => image::upscale,
        _ => return Err(unsupported(tensor.variant())),
    };
    let mut node = Node::new(tensor);
    let op = read(&mut node)?;
    let work = node.finish(op)?;
    Ok((!tensor.is_empty()).then_some(work))
}

fn unsupported(name: &str) -> Refusal {
    Refusal::Op { name: name.into() }
}
