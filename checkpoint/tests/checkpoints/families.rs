//! The layers of popular models, under each of the names that they are published with.

use gyre_checkpoint::Format::{Int8, W4A4, W4A8};
use gyre_checkpoint::Options;
use gyre_checkpoint::stable_diffusion::Outcome::Fails;
use safetensors::Dtype;

use crate::support::{Contents, assert_refused, to, weights};

/// A model's layers: those that take any format, that are INT8 at most, that are INT8 only among four-bit layers, and
/// that stay in floating point. `#` is each of three blocks.
const MODELS: [[&str; 4]; 11] = [
    [
        "blocks.#.self_attn.q blocks.#.cross_attn.k_img blocks.#.ffn.0 vace_blocks.#.after_proj",
        "",
        "",
        "text_embedding.0 time_embedding.2 time_projection.1 img_emb.proj.1 head.head",
    ],
    [
        "blocks.#.attn1.to_out.0 blocks.#.attn2.to_k blocks.#.ffn.net.0.proj vace_blocks.#.proj_out",
        "",
        "",
        "condition_embedder.time_proj condition_embedder.image_embedder.ff.net.2 proj_out",
    ],
    [
        "transformer_blocks.#.attn.add_q_proj transformer_blocks.#.txt_mlp.net.2",
        "",
        "transformer_blocks.#.img_mod.1",
        "img_in txt_in time_text_embed.timestep_embedder.linear_2 norm_out.linear proj_out",
    ],
    [
        "double_blocks.#.img_attn.qkv double_blocks.#.txt_mlp.0 single_blocks.#.linear1",
        "",
        "double_blocks.#.img_mod.lin single_blocks.#.modulation.lin",
        "guidance_in.out_layer single_stream_modulation.lin final_layer.adaLN_modulation.1 \
         distilled_guidance_layer.layers.#.in_layer",
    ],
    [
        "transformer_blocks.#.ff.linear_in transformer_blocks.#.ff_context.net.2 single_transformer_blocks.#.proj_out",
        "",
        "transformer_blocks.#.norm1_context.linear single_transformer_blocks.#.norm.linear",
        "context_embedder time_guidance_embed.guidance_embedder.linear_1 double_stream_modulation_img.linear",
    ],
    [
        "layers.#.attention.qkv layers.#.attention.to_out.0 noise_refiner.#.feed_forward.w2",
        "",
        "layers.#.adaLN_modulation.0",
        "cap_embedder.1 t_embedder.mlp.2 final_layer.linear all_final_layer.2-1.linear all_x_embedder.2-1",
    ],
    [
        "middle_block.1.transformer_blocks.#.attn1.to_k input_blocks.7.1.transformer_blocks.#.ff.net.0.proj",
        "middle_block.1.transformer_blocks.#.attn2.to_k",
        "",
        "label_emb.0.0 time_embed.2 middle_block.0.emb_layers.1 middle_block.1.proj_in middle_block.1.proj_out",
    ],
    [
        "down_blocks.2.attentions.0.transformer_blocks.#.attn2.to_v",
        "down_blocks.2.attentions.0.transformer_blocks.#.attn2.to_k",
        "",
        "add_embedding.linear_1 down_blocks.2.resnets.0.time_emb_proj down_blocks.2.attentions.0.proj_in",
    ],
    [
        "encoder.block.#.layer.0.SelfAttention.o encoder.block.#.layer.1.DenseReluDense.wi_1",
        "",
        "",
        "shared encoder.embed_tokens encoder.block.#.layer.0.SelfAttention.relative_attention_bias",
    ],
    [
        "model.layers.#.self_attn.o_proj model.layers.#.mlp.up_proj",
        "",
        "",
        "model.embed_tokens lm_head visual.blocks.#.attn.qkv visual.merger.mlp.0",
    ],
    ["text_model.encoder.layers.#.mlp.fc1", "", "", "text_model.embeddings.token_embedding text_projection"],
];

/// The rest of an all-in-one SDXL file.
const BESIDE_A_UNET: &str = "conditioner.embedders.0.transformer.text_model.encoder.layers.#.self_attn.q_proj \
    conditioner.embedders.1.model.transformer.resblocks.#.mlp.c_fc first_stage_model.decoder.mid.attn_1.q";

fn blocks(names: &str) -> impl Iterator<Item = (String, usize)> {
    names
        .split_whitespace()
        .flat_map(|name| (0..3).map(move |block| (name.replace('#', &block.to_string()), block)))
}

#[test]
fn each_family_keeps_its_sensitive_layers_under_every_prefix() {
    let cases = [("", Int8), ("model.diffusion_model.", Int8), ("", W4A8), ("model.diffusion_model.", W4A4)];
    for (lists, (prefix, format)) in MODELS.iter().flat_map(|lists| cases.map(|case| (lists, case))) {
        let mut expected = Vec::from_iter(blocks(BESIDE_A_UNET).map(|(name, _)| (name, None)));
        for (kind, names) in lists.iter().enumerate() {
            expected.extend(blocks(names).map(|(name, block)| {
                let middle = if block == 1 { format } else { Int8 };
                let formats = [Some(middle), Some(Int8), (format != Int8).then_some(Int8), None];
                (format!("{prefix}{name}"), formats[kind])
            }));
        }
        let file = expected.iter().fold(Contents::default(), |file, (name, _)| file.float(name, [4, 256]));
        let out = file.convert(&to(format)).unwrap().contents;
        for (name, wanted) in &expected {
            assert_eq!(out.format(name), *wanted, "{name} for {format}");
        }
        assert_eq!(out.outcomes(), [(format != Int8).then_some(Fails), None], "{lists:?}");
    }
}

#[test]
fn layers_that_give_a_host_the_models_sizes_keep_a_shape_that_it_can_read() {
    let gates = ["model.layers.0.mlp.gate_proj", "model.layers.1.mlp.gate_proj"];
    let layers = gates.iter().fold(Contents::default(), |file, gate| file.float(gate, [4, 256]));
    let qwen = layers.float("model.embed_tokens", [4, 256]);
    let formats = |file: &Contents| gates.map(|gate| file.format(gate));
    assert_eq!(formats(&qwen.converted()), [None, Some(Int8)]);
    let all = qwen.convert(&Options { include: vec!["gate".into()], ..to(Int8) }).unwrap().contents;
    assert_eq!((formats(&all), all.outcomes()), ([Some(Int8); 2], [Some(Fails), None]));
    assert_eq!((formats(&all.converted()), all.converted().outcomes()), ([None, Some(Int8)], [None; 2]));

    let layers = ["q", "k"].map(|part| format!("encoder.block.0.layer.0.SelfAttention.{part}"));
    let t5 = layers.iter().fold(Contents::default(), |file, layer| file.float(layer, [4, 256]));
    let out = t5.convert(&Options { include: vec!["*".into()], ..to(W4A8) }).unwrap().contents;
    assert_eq!(layers.map(|layer| out.format(&layer)), [Some(Int8), Some(W4A8)]);
}

#[test]
fn a_model_of_convolutions_is_said_to_need_no_conversion() {
    let convolution =
        |name, shape: &[usize]| Contents::default().with(name, Dtype::F32, shape, &weights(576));
    for file in [
        convolution("body.0.rdb1.conv1.weight", &[1, 64, 3, 3]),
        convolution("decoder.conv1.weight", &[4, 16, 1, 3, 3]),
        convolution("decoder.conv_in.weight", &[4, 16, 3, 3])
            .float("decoder.mid_block.attentions.0.to_q", [4, 64]),
    ] {
        assert_refused(
            file.convert(&to(W4A8)),
            "no layer to convert (it is made of convolutions, as VAEs and ESRGAN",
        );
    }
}

/// Each line is a tensor of the original, and diffusers' tensors for its parts. A `~` marks exchanged halves.
const FLUX: &str = "img_in.weight x_embedder.weight
    vector_in.in_layer.weight time_text_embed.text_embedder.linear_1.weight
    final_layer.linear.weight proj_out.weight
    final_layer.adaLN_modulation.1.weight ~norm_out.linear.weight
    final_layer.adaLN_modulation.1.bias ~norm_out.linear.bias
    double_blocks.#.img_mod.lin.weight transformer_blocks.#.norm1.linear.weight
    double_blocks.#.img_attn.norm.key_norm.scale transformer_blocks.#.attn.norm_k.weight
    double_blocks.#.img_attn.qkv.bias transformer_blocks.#.attn.to_q.bias transformer_blocks.#.attn.to_k.bias \
        transformer_blocks.#.attn.to_v.bias
    single_blocks.#.linear2.weight single_transformer_blocks.#.proj_out.weight
    single_blocks.#.linear1.weight single_transformer_blocks.#.attn.to_q.weight \
        single_transformer_blocks.#.attn.to_k.weight single_transformer_blocks.#.attn.to_v.weight \
        single_transformer_blocks.#.proj_mlp.weight";
const WAN: &str = "time_projection.1.weight condition_embedder.time_proj.weight
    patch_embedding.weight patch_embedding.weight
    head.modulation scale_shift_table
    blocks.#.modulation blocks.#.scale_shift_table
    blocks.#.norm3.bias blocks.#.norm2.bias
    blocks.#.cross_attn.norm_k.weight blocks.#.attn2.norm_k.weight
    blocks.#.cross_attn.o.weight blocks.#.attn2.to_out.0.weight";
const Z_IMAGE: &str = "x_embedder.weight all_x_embedder.2-1.weight
    cap_embedder.0.weight cap_embedder.0.weight
    final_layer.linear.weight all_final_layer.2-1.linear.weight
    noise_refiner.#.attention.out.weight noise_refiner.#.attention.to_out.0.weight
    layers.#.attention.qkv.weight layers.#.attention.to_q.weight layers.#.attention.to_k.weight \
        layers.#.attention.to_v.weight";

/// The same weights in both layouts.
fn original_and_diffusers(table: &str, prefix: &str) -> [Contents; 2] {
    let [mut original, mut diffusers] = [Contents::default(), Contents::default()];
    let (all, mut used) = (weights(1 << 16), 0);
    for line in table.lines().flat_map(|line| (0..3).map(move |block| line.replace('#', &block.to_string())))
    {
        let names: Vec<_> = line.split_whitespace().collect();
        let is_matrix = names[0].ends_with(".weight") && !names[0].contains("norm_k");
        let shape = |rows| if is_matrix { vec![rows, 256] } else { vec![rows] };
        let (start, size) = (used, shape(4).iter().product::<usize>());
        for name in &names[1..] {
            let mut values = all[used..][..size].to_vec();
            values.rotate_left(if name.starts_with('~') { size / 2 } else { 0 });
            let name = format!("{prefix}{}", name.trim_start_matches('~'));
            (diffusers, used) = (diffusers.with(&name, Dtype::F32, &shape(4), &values), used + size);
        }
        let (name, shape) = (format!("{prefix}{}", names[0]), shape(4 * (names.len() - 1)));
        original = original.with(&name, Dtype::F32, &shape, &all[start..used]);
    }
    [original, diffusers]
}

#[test]
fn diffusers_layout_converts_to_what_the_original_does() {
    for (table, prefix) in [(FLUX, ""), (FLUX, "model.diffusion_model."), (WAN, ""), (Z_IMAGE, "")] {
        let [original, diffusers] = original_and_diffusers(table, prefix);
        assert!(diffusers.outcomes() == [Some(Fails); 2] && diffusers.is_fixable());
        for options in [to(Int8), to(W4A8), Options { include: vec!["*".into()], ..to(W4A4) }] {
            let expected = original.convert(&options).unwrap().contents;
            assert!(diffusers.convert(&options).unwrap().contents == expected, "{table} {options:?}");
        }
        let kept = diffusers.convert(&Options { keep_names: true, ..to(Int8) }).unwrap().contents;
        assert!(diffusers.tensors.keys().all(|name| kept.tensors.contains_key(name)));
        assert!(
            kept.converted() == original.converted(),
            "a file that was converted with its names is mended"
        );
    }
}

#[test]
fn layers_that_cannot_be_joined_or_renamed_are_refused() {
    let [_, flux] = original_and_diffusers(FLUX, "");
    let part = "single_transformer_blocks.1.attn.to_k";
    let cause = "single_blocks.1.linear1.weight cannot be made of";
    assert_refused(flux.convert(&Options { exclude: vec![part.into()], ..to(Int8) }), cause);
    for (file, cause) in [
        (flux.clone().without(&format!("{part}.weight")), cause),
        (flux.clone().float(part, [4, 512]), cause),
        (flux.clone().float("img_in", [4, 256]), "they would have the same name"),
        (flux.clone().float("norm_out.linear", [3, 256]), "it needs two halves"),
    ] {
        assert_refused(file.convert(&to(Int8)), cause);
    }
    let controlnet = flux.without("proj_out.weight").converted();
    assert!(controlnet.format(part).is_some(), "hosts load a ControlNet under diffusers' names");
}
