//! Which layers need more precision than the rest, going by their names.

use std::collections::BTreeMap;

use glob::Pattern;

use crate::descriptor::bare;
use crate::stable_diffusion::ends_with_parts;

const EMBEDDING: &str = "an embedding";
const INPUT: &str = "an input projection";
pub const MODULATION: &str = "a norm or a modulation";

/// Why a layer is left alone, and patterns for any one part of its name, between dots and in lower case.
const SENSITIVE: [(&str, &str); 8] = [
    ("a CLIP of an all-in-one file", "conditioner"),
    (EMBEDDING, "*embed* *embd* emb *_emb emb_* *_emb_* shared wte wpe relative_attention_bias attn_rel_b"),
    (INPUT, "*_in *patch*_proj *_projection first tmlp tproj txtmlp distilled_guidance_layer"),
    ("an output layer", "final_* all_final_layer *head last norm_out video_out audio_out audio_proj_out"),
    (MODULATION, "*norm* *adaln* *modulation* mod *_mod"),
    ("a router", "router shared_expert_gate ffn_gate_inp*"),
    ("an adapter", "*lora* dora* lokr* loha* hada_* lycoris* oft_* ip_* *_ip *adapter*"),
    ("a vision tower or a VAE", "visual vision_* vae first_stage_model"),
];

/// How the names end of the lists that hold a model's blocks.
const STACKS: [&str; 5] = ["blocks", "block", "blk", "layers", "refiner"];

/// The layers from which stable-diffusion.cpp and ComfyUI take T5's width, under both of their names.
const T5_SIZES: &str = "block.0.layer.0.SelfAttention.q block.0.layer.1.DenseReluDense.wi_0 \
    block.23.layer.1.DenseReluDense.wi_1 enc.blk.0.attn_q enc.blk.0.ffn_gate enc.blk.23.ffn_up";

/// More outputs than this make a `gate` the gate of a feed-forward block, and not a router.
const MAX_EXPERTS: usize = 512;

/// The layers that converters leave alone: they are small or see few rows, and their errors reach everything.
pub struct Sensitive(Vec<(&'static str, Pattern)>);

impl Sensitive {
    pub fn new() -> Self {
        let patterns = SENSITIVE.iter().flat_map(|&(reason, patterns)| {
            patterns.split(' ').map(move |text| (reason, Pattern::new(text).expect("the table is valid")))
        });
        Self(patterns.collect())
    }

    /// What kind of sensitive layer this is, if any.
    pub fn kind(&self, layer: &str, [outputs, inputs]: [usize; 2]) -> Option<&'static str> {
        let name = bare(layer).to_lowercase();
        let parts: Vec<_> = name.split('.').collect();
        match parts[..] {
            [.., "gate"] if outputs <= MAX_EXPERTS && outputs < inputs => Some("a router"),
            // In these blocks it is the largest layer, and not the model's last.
            [.., "single_transformer_blocks", _, "proj_out"] => None,
            // These are inside a block too.
            [.., "ff" | "ff_context", "linear_in"] | [.., "vace_blocks", _, "proj_in" | "proj_out"] => None,
            [.., "proj_out"] | ["output"] => Some("an output layer"),
            ["encoder" | "decoder", "mid" | "mid_block", ..] | ["v" | "mm", _, ..] => {
                Some("a vision tower or a VAE")
            }
            _ => self
                .0
                .iter()
                .find(|(_, pattern)| parts.iter().any(|part| pattern.matches(part)))
                .map(|it| it.0),
        }
    }
}

/// What holds a model's blocks, such as `encoder.block`, and the number of the one that a layer is in.
pub fn block(layer: &str) -> Option<(&str, u64)> {
    // The innermost one, as a UNet's blocks hold stacks of transformer blocks.
    layer.rmatch_indices('.').find_map(|(at, _)| {
        let (stack, number) = (&layer[..at], layer[at + 1..].split('.').next()?.parse().ok()?);
        STACKS.iter().any(|end| stack.ends_with(end)).then_some((stack, number))
    })
}

/// The last block of each stack.
pub struct Stacks<'a>(BTreeMap<&'a str, u64>);

impl<'a> Stacks<'a> {
    pub fn new(names: &[&'a str]) -> Self {
        let mut last = BTreeMap::new();
        for (stack, number) in names.iter().filter_map(|name| block(name)) {
            last.entry(stack).and_modify(|last| *last = number.max(*last)).or_insert(number);
        }
        Self(last)
    }

    /// Whether a layer is in the first or the last block of its stack, where four bits do the most harm.
    pub fn is_at_an_end(&self, layer: &str) -> bool {
        block(layer).is_some_and(|(stack, number)| number == 0 || self.0.get(stack) == Some(&number))
    }
}

/// Whether a host may take a size of the model from a layer's inputs, which packing would halve. `kind` is the
/// layer's, if it is sensitive.
pub fn gives_a_size(layer: &str, kind: Option<&str>) -> bool {
    let in_unet =
        layer.ends_with(".attn2.to_k") && block(layer).is_some_and(|it| it.0.ends_with("transformer_blocks"));
    in_unet
        || matches!(kind, Some(EMBEDDING | INPUT))
        || T5_SIZES.split(' ').any(|end| ends_with_parts(layer, end))
}
