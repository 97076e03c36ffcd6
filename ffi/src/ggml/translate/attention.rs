//! Flash attention.

use std::num::NonZeroUsize;

use super::*;

pub const OPS: Ops = &[("FLASH_ATTN_EXT", flash_attn_ext)];

fn flash_attn_ext(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the queries", "the keys", "the values"])?;
    node.allow(3, "the precision of the accumulators", &[GGML_PREC_F32, GGML_PREC_BF16, GGML_PREC_F16])?;
    // `n_kv_max` only promises that the mask is sparse. Masked keys are never read, with or without it.
    node.integer(4);
    Ok(Op::Attention(Attention {
        mask: node.optional_input(3).is_some(),
        sinks: node.optional_input(4).is_some(),
        // The list of each sequence's rows is a table of one-row pages.
        page_size: node.optional_input(5).map(|_| NonZeroUsize::MIN),
        max_bias: node.float(1),
        softcap: node.float(2),
        ..Attention::new(node.float(0))
    }))
}
