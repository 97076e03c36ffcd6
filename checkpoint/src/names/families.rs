//! Each model's names in diffusers or llama.cpp, and in its original checkpoint.

use super::{Family, Origin, Rule};

pub const FAMILIES: [Family; 6] = [FLUX_1, FLUX_2, WAN, Z_IMAGE, T5, QWEN];

/// diffusers' last modulation gives a scale and then a shift, and Flux's own a shift and then a scale.
pub const SWAPPED: Rule = ("norm_out.linear", "final_layer.adaLN_modulation.1");

const FLUX_DOUBLE_ATTENTION: &[Rule] = &[
    ("attn.to_q+attn.to_k+attn.to_v", "img_attn.qkv"),
    ("attn.add_q_proj+attn.add_k_proj+attn.add_v_proj", "txt_attn.qkv"),
    ("attn.to_out.0", "img_attn.proj"),
    ("attn.to_add_out", "txt_attn.proj"),
    ("attn.norm_q.weight", "img_attn.norm.query_norm.scale"),
    ("attn.norm_k.weight", "img_attn.norm.key_norm.scale"),
    ("attn.norm_added_q.weight", "txt_attn.norm.query_norm.scale"),
    ("attn.norm_added_k.weight", "txt_attn.norm.key_norm.scale"),
];

const FLUX_SINGLE_NORMS: &[Rule] =
    &[("attn.norm_q.weight", "norm.query_norm.scale"), ("attn.norm_k.weight", "norm.key_norm.scale")];

const FLUX_1: Family = Family {
    model: "Flux.1",
    origin: Origin::Diffusers,
    // Its ControlNets, which hosts load under diffusers' names, have no output layer.
    marks: &[
        "single_transformer_blocks.0.proj_mlp.weight",
        "x_embedder.weight",
        "time_text_embed.text_embedder.linear_1.weight",
        "proj_out.weight",
    ],
    outside_blocks: &[
        ("x_embedder", "img_in"),
        ("context_embedder", "txt_in"),
        ("time_text_embed.timestep_embedder.linear_1", "time_in.in_layer"),
        ("time_text_embed.timestep_embedder.linear_2", "time_in.out_layer"),
        ("time_text_embed.text_embedder.linear_1", "vector_in.in_layer"),
        ("time_text_embed.text_embedder.linear_2", "vector_in.out_layer"),
        ("time_text_embed.guidance_embedder.linear_1", "guidance_in.in_layer"),
        ("time_text_embed.guidance_embedder.linear_2", "guidance_in.out_layer"),
        ("proj_out", "final_layer.linear"),
        SWAPPED,
    ],
    blocks: &[
        (
            ("transformer_blocks", "double_blocks"),
            &[
                FLUX_DOUBLE_ATTENTION,
                &[
                    ("norm1.linear", "img_mod.lin"),
                    ("norm1_context.linear", "txt_mod.lin"),
                    ("ff.net.0.proj", "img_mlp.0"),
                    ("ff.net.2", "img_mlp.2"),
                    ("ff_context.net.0.proj", "txt_mlp.0"),
                    ("ff_context.net.2", "txt_mlp.2"),
                ],
            ],
        ),
        (
            ("single_transformer_blocks", "single_blocks"),
            &[
                FLUX_SINGLE_NORMS,
                &[
                    ("norm.linear", "modulation.lin"),
                    ("attn.to_q+attn.to_k+attn.to_v+proj_mlp", "linear1"),
                    ("proj_out", "linear2"),
                ],
            ],
        ),
    ],
};

const FLUX_2: Family = Family {
    model: "Flux.2",
    origin: Origin::Diffusers,
    marks: &[
        "double_stream_modulation_img.linear.weight",
        "time_guidance_embed.timestep_embedder.linear_1.weight",
        "proj_out.weight",
    ],
    outside_blocks: &[
        ("x_embedder", "img_in"),
        ("context_embedder", "txt_in"),
        ("time_guidance_embed.timestep_embedder.linear_1", "time_in.in_layer"),
        ("time_guidance_embed.timestep_embedder.linear_2", "time_in.out_layer"),
        ("time_guidance_embed.guidance_embedder.linear_1", "guidance_in.in_layer"),
        ("time_guidance_embed.guidance_embedder.linear_2", "guidance_in.out_layer"),
        ("double_stream_modulation_img.linear", "double_stream_modulation_img.lin"),
        ("double_stream_modulation_txt.linear", "double_stream_modulation_txt.lin"),
        ("single_stream_modulation.linear", "single_stream_modulation.lin"),
        ("proj_out", "final_layer.linear"),
        SWAPPED,
    ],
    blocks: &[
        (
            ("transformer_blocks", "double_blocks"),
            &[
                FLUX_DOUBLE_ATTENTION,
                &[
                    ("ff.linear_in", "img_mlp.0"),
                    ("ff.linear_out", "img_mlp.2"),
                    ("ff_context.linear_in", "txt_mlp.0"),
                    ("ff_context.linear_out", "txt_mlp.2"),
                ],
            ],
        ),
        (
            ("single_transformer_blocks", "single_blocks"),
            &[FLUX_SINGLE_NORMS, &[("attn.to_qkv_mlp_proj", "linear1"), ("attn.to_out", "linear2")]],
        ),
    ],
};

const WAN_BLOCK: &[Rule] = &[
    ("attn1.to_q", "self_attn.q"),
    ("attn1.to_k", "self_attn.k"),
    ("attn1.to_v", "self_attn.v"),
    ("attn1.to_out.0", "self_attn.o"),
    ("attn1", "self_attn"),
    ("attn2.to_q", "cross_attn.q"),
    ("attn2.to_k", "cross_attn.k"),
    ("attn2.to_v", "cross_attn.v"),
    ("attn2.to_out.0", "cross_attn.o"),
    ("attn2.add_k_proj", "cross_attn.k_img"),
    ("attn2.add_v_proj", "cross_attn.v_img"),
    ("attn2.norm_added_k", "cross_attn.norm_k_img"),
    ("attn2", "cross_attn"),
    ("ffn.net.0.proj", "ffn.0"),
    ("ffn.net.2", "ffn.2"),
    ("norm2", "norm3"),
    ("scale_shift_table", "modulation"),
];

const WAN: Family = Family {
    model: "Wan",
    origin: Origin::Diffusers,
    marks: &["condition_embedder.time_proj.weight", "patch_embedding.weight", "blocks.0.attn2.norm_k.weight"],
    outside_blocks: &[
        ("condition_embedder.time_embedder.linear_1", "time_embedding.0"),
        ("condition_embedder.time_embedder.linear_2", "time_embedding.2"),
        ("condition_embedder.time_proj", "time_projection.1"),
        ("condition_embedder.text_embedder.linear_1", "text_embedding.0"),
        ("condition_embedder.text_embedder.linear_2", "text_embedding.2"),
        ("condition_embedder.image_embedder.norm1", "img_emb.proj.0"),
        ("condition_embedder.image_embedder.ff.net.0.proj", "img_emb.proj.1"),
        ("condition_embedder.image_embedder.ff.net.2", "img_emb.proj.3"),
        ("condition_embedder.image_embedder.norm2", "img_emb.proj.4"),
        ("condition_embedder.image_embedder.pos_embed", "img_emb.emb_pos"),
        ("proj_out", "head.head"),
        ("scale_shift_table", "head.modulation"),
    ],
    blocks: &[
        (("blocks", "blocks"), &[WAN_BLOCK]),
        (
            ("vace_blocks", "vace_blocks"),
            &[WAN_BLOCK, &[("proj_in", "before_proj"), ("proj_out", "after_proj")]],
        ),
    ],
};

const Z_IMAGE_BLOCK: &[Rule] = &[
    ("attention.to_q+attention.to_k+attention.to_v", "attention.qkv"),
    ("attention.to_out.0", "attention.out"),
    ("attention.norm_q", "attention.q_norm"),
    ("attention.norm_k", "attention.k_norm"),
];

const Z_IMAGE: Family = Family {
    model: "Z-Image",
    origin: Origin::Diffusers,
    marks: &["layers.0.attention.to_q.weight", "all_x_embedder.2-1.weight", "cap_embedder.0.weight"],
    outside_blocks: &[("all_x_embedder.2-1", "x_embedder"), ("all_final_layer.2-1", "final_layer")],
    blocks: &[
        (("layers", "layers"), &[Z_IMAGE_BLOCK]),
        (("noise_refiner", "noise_refiner"), &[Z_IMAGE_BLOCK]),
        (("context_refiner", "context_refiner"), &[Z_IMAGE_BLOCK]),
    ],
};

const T5: Family = Family {
    model: "T5",
    origin: Origin::LlamaCpp(&["t5", "t5encoder"]),
    marks: &["enc.blk.0.attn_q.weight"],
    outside_blocks: &[("token_embd", "shared"), ("enc.output_norm", "encoder.final_layer_norm")],
    blocks: &[(
        ("enc.blk", "encoder.block"),
        &[&[
            ("attn_norm", "layer.0.layer_norm"),
            ("attn_q", "layer.0.SelfAttention.q"),
            ("attn_k", "layer.0.SelfAttention.k"),
            ("attn_v", "layer.0.SelfAttention.v"),
            ("attn_o", "layer.0.SelfAttention.o"),
            ("attn_rel_b", "layer.0.SelfAttention.relative_attention_bias"),
            ("ffn_norm", "layer.1.layer_norm"),
            ("ffn_gate", "layer.1.DenseReluDense.wi_0"),
            ("ffn_up", "layer.1.DenseReluDense.wi_1"),
            ("ffn_down", "layer.1.DenseReluDense.wo"),
        ]],
    )],
};

const QWEN: Family = Family {
    model: "Qwen",
    origin: Origin::LlamaCpp(&["qwen2", "qwen2vl", "qwen3", "qwen3vl"]),
    marks: &["token_embd.weight", "blk.0.attn_q.weight"],
    outside_blocks: &[
        ("token_embd", "model.embed_tokens"),
        ("output_norm", "model.norm"),
        ("output", "lm_head"),
    ],
    blocks: &[(
        ("blk", "model.layers"),
        &[&[
            ("attn_norm", "input_layernorm"),
            ("attn_q", "self_attn.q_proj"),
            ("attn_k", "self_attn.k_proj"),
            ("attn_v", "self_attn.v_proj"),
            ("attn_output", "self_attn.o_proj"),
            ("attn_q_norm", "self_attn.q_norm"),
            ("attn_k_norm", "self_attn.k_norm"),
            ("ffn_norm", "post_attention_layernorm"),
            ("ffn_gate", "mlp.gate_proj"),
            ("ffn_up", "mlp.up_proj"),
            ("ffn_down", "mlp.down_proj"),
        ]],
    )],
};
