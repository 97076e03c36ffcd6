//! What a GGUF model asks of a device, as far as its header shows. Tensors are known by llama.cpp's names.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use gyre::{Attention, DType, Device, Op, Signature, TensorDesc};
use gyre_checkpoint::gguf::{Gguf, Tensor};

/// Decode, and llama.cpp's usual batch in prefill.
const TOKENS: [usize; 2] = [1, 512];

/// Whether the host multiplies by `tensor`. Integers are tables, and a convolution's kernel takes another op.
pub fn is_matrix(tensor: &Tensor) -> bool {
    tensor.name.ends_with(".weight")
        && matches!(tensor.shape.len(), 2 | 3)
        && !tensor.shape.contains(&0)
        && !tensor.name.contains("conv")
        && tensor.dtype != Some(DType::I32)
}

/// Asks the planner of `device` about the matmul that reads `tensor`.
pub fn check(model: &Gguf, tensor: &Tensor, device: &dyn Device) -> Result<()> {
    let dtype = tensor.dtype.with_context(|| format!("gyre lacks {}", tensor.type_name))?;
    if !is_matrix(tensor) {
        return Ok(());
    }
    let weights = TensorDesc::contiguous(dtype, &tensor.shape)?;
    let [k, n, matrices, _] = weights.shape();
    let floats = |shape: [usize; 3]| TensorDesc::contiguous(DType::F32, &shape);
    for tokens in TOKENS {
        let signature = if tensor.name.contains("_exps.") {
            let used =
                model.metadata.count("expert_used_count").unwrap_or(1).clamp(1, matrices as u64) as usize;
            let ids = TensorDesc::contiguous(DType::I32, &[used, tokens])?;
            Signature::new(
                Op::MatMulId,
                vec![weights, floats([k, used, tokens])?, ids],
                floats([n, used, tokens])?,
            )
        } else {
            Signature::new(
                Op::MatMul,
                vec![weights, floats([k, tokens, matrices])?],
                floats([n, tokens, matrices])?,
            )
        };
        device.plan(&signature?)?;
    }
    Ok(())
}

/// Asks the planner of `device` about flash attention over an F16 cache. None if the header does not give the heads
/// of plain attention.
pub fn check_attention(model: &Gguf, device: &dyn Device) -> Option<Result<()>> {
    const CACHED: usize = 1024;
    cache_bytes_per_token(model)?;
    let count = |key| Some(u16::try_from(model.metadata.count(key)?).ok()?.into()).filter(|&count| count > 0);
    let heads: usize = count("attention.head_count")?;
    let cache_heads = count("attention.head_count_kv").unwrap_or(heads);
    let width = |key| count(key).or_else(|| Some(count("embedding_length")? / heads));
    let (key_width, value_width) = (width("attention.key_length")?, width("attention.value_length")?);
    let mut op = Attention::new(1.0);
    op.mask = true;
    Some(TOKENS.into_iter().try_for_each(|tokens| {
        let inputs = vec![
            TensorDesc::contiguous(DType::F32, &[key_width, tokens, heads])?,
            TensorDesc::contiguous(DType::F16, &[key_width, CACHED, cache_heads])?,
            TensorDesc::contiguous(DType::F16, &[value_width, CACHED, cache_heads])?,
            TensorDesc::contiguous(DType::F16, &[CACHED, tokens])?,
        ];
        device.plan(&Signature::with_outputs(Op::Attention(op), inputs, &[])?)?;
        Ok(())
    }))
}

/// The bytes of the tables that llama.cpp only looks tokens up in, and so keeps in host memory beside a GPU.
pub fn lookup_bytes(model: &Gguf) -> u64 {
    // Without a head of its own, the model also multiplies by its embeddings.
    let has_head = model.tensors.iter().any(|tensor| tensor.name == "output.weight");
    let is_lookup = |tensor: &&Tensor| {
        tensor.name == "per_layer_token_embd.weight" || has_head && tensor.name == "token_embd.weight"
    };
    total_bytes(model.tensors.iter().filter(is_lookup))
}

pub fn total_bytes<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> u64 {
    tensors.into_iter().fold(0, |sum, tensor| sum.saturating_add(tensor.bytes))
}

/// What an F16 KV cache takes for each token, if every layer keeps every token. None unless all layers have plain
/// attention: the header does not show the size of a latent cache or of a recurrent state.
pub fn cache_bytes_per_token(model: &Gguf) -> Option<u64> {
    let mut layers = BTreeMap::<_, BTreeMap<_, _>>::new();
    for tensor in &model.tensors {
        if let Some((layer, part)) = tensor.name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) {
            layers.entry(layer).or_default().insert(part, tensor.shape.get(1).map(|&rows| rows as u64));
        }
    }
    let values = |parts: &BTreeMap<&str, Option<u64>>| {
        let rows = |part| *parts.get(part)?;
        if parts.keys().any(|part| part.starts_with("ssm_")) {
            return None;
        }
        let Some(fused) = rows("attn_qkv.weight") else {
            return rows("attn_k.weight")?.checked_add(rows("attn_v.weight")?);
        };
        let heads = model.metadata.count("attention.head_count")?;
        let cached = model.metadata.count("attention.head_count_kv").unwrap_or(heads).checked_mul(2)?;
        fused.checked_mul(cached)?.checked_div(heads.checked_add(cached)?)
    };
    let values = layers.values().try_fold(0, |sum: u64, parts| sum.checked_add(values(parts)?))?;
    values.checked_mul(2).filter(|&bytes| bytes > 0)
}
