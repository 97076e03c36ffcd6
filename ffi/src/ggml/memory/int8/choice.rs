//! Which weights may be converted, and which nodes can read them afterwards.

use super::matrix::Matrix;
use super::*;
use crate::ggml::abi::{GGML_PREC_Q4, GGML_PREC_Q8};
use crate::ggml::translate::Operation;

/// What the lists of a model's repeated blocks are called, in part.
const BLOCK_LISTS: [&str; 4] = ["blk", "block", "layer", "refiner"];
/// Routers, modulations and adapters see few rows or are small, and their errors reach everything after them.
const SENSITIVE: [&str; 10] = [
    "gate_inp",
    "router",
    ".gate.weight",
    "expert_gate",
    "indexer",
    "modulation",
    "_mod.",
    "adaln",
    "norm",
    "lora",
];
/// llama.cpp's cache of experts is named after the weights that it holds, and is written whenever it misses.
const CACHE: &str = "cache";
/// A smaller group spreads outliers too little.
const SMALLEST_GROUP: usize = 16;

/// Whether `name` is that of a linear layer in a numbered block. Embeddings and output heads are in none.
///
/// A tensor that the host computes or copies for one graph has another ending, such as `(reshaped)` or `#0`.
fn names_a_block_linear(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let parts: Vec<_> = name.split('.').collect();
    let numbers_a_block = |pair: &[&str]| {
        BLOCK_LISTS.iter().any(|list| pair[0].contains(list)) && pair[1].parse::<u32>().is_ok()
    };
    name.ends_with(".weight")
        && parts.windows(2).any(numbers_a_block)
        && !SENSITIVE.iter().chain([&CACHE]).any(|part| name.contains(part))
}

/// `tensor` as a matrix to convert, if it is one.
pub fn candidate(tensor: Tensor, memory: &Memory) -> Option<Matrix> {
    if tensor.op() != "NONE" || !memory.owns(tensor) || !names_a_block_linear(&tensor.name()) {
        return None;
    }
    let desc =
        tensor.desc().ok().filter(|it| matches!(it.dtype(), DType::F16 | DType::BF16 | DType::Q8_0))?;
    let group = Group::largest_dividing(desc.width()).filter(|group| group.size() >= SMALLEST_GROUP)?;
    // SAFETY: the buffer is our own, and a record of it is dropped when it is freed.
    Matrix::new(unsafe { memory.locate(tensor) }.ok()?, desc, group)
}

/// Whether `operation` is a matmul with `matrix` as its weights, which `device` could run on its INT8 form.
pub fn can_take(operation: &Operation, matrix: &Matrix, device: &dyn Device) -> bool {
    let allows_8_bits = matches!(operation.output.parameters()[3], 0 | GGML_PREC_Q8 | GGML_PREC_Q4);
    matches!(operation.op, Op::MatMul | Op::MatMulId)
        && allows_8_bits
        && operation.inputs[0].data().addr() == matrix.addresses().start
        && operation.signature().is_ok_and(|it| matrix::plan_matmul(matrix, &it, device).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_linear_layers_of_blocks_are_chosen() {
        for name in [
            "blk.0.attn_q.weight",
            "blk.31.ffn_gate.weight",
            "blk.2.attn_output.weight",
            "blk.5.ffn_down_exps.weight",
            "model.diffusion_model.layers.7.feed_forward.w2.weight",
            "model.diffusion_model.noise_refiner.0.attention.qkv.weight",
            "model.diffusion_model.double_blocks.3.img_mlp.0.weight",
            "text_encoders.llm.model.layers.1.mlp.gate_proj.weight",
        ] {
            assert!(names_a_block_linear(name), "{name}");
        }
        for name in [
            "output.weight",
            "token_embd.weight",
            "blk.0.ffn_gate_inp.weight",
            "moe_cache.0.blk.5.ffn_down_exps.weight",
            "blk.0.attn_q.weight.lora_a",
            "GYRE0#blk.0.attn_q.weight#0",
            "model.layers.1.mlp.gate.weight",
            "model.diffusion_model.cap_embedder.1.weight",
            "model.diffusion_model.final_layer.linear.weight",
            "model.diffusion_model.layers.7.adaLN_modulation.0.weight",
            "model.diffusion_model.double_blocks.3.img_mod.lin.weight",
            "lora.model.diffusion_model.layers.7.attention.qkv.lora_down.weight",
            "leaf_3",
        ] {
            assert!(!names_a_block_linear(name), "{name}");
        }
    }
}
