//! Quantizing floating-point layers, and choosing which.

use gyre_checkpoint::Options;
use gyre_ops::Group;
use half::{bf16, f16};
use safetensors::Dtype;
use serde_json::json;

use crate::support::{Contents, assert_refused, decode, relative_error, weights};

#[test]
fn each_type_and_width_gets_its_group_and_decodes_with_the_reported_error() {
    for (dtype, inputs, group) in [(Dtype::F32, 512, 256), (Dtype::F16, 2688, 64), (Dtype::BF16, 48, 16)] {
        let (mut original, shape) = (weights(3 * inputs), [3, inputs]);
        let file = match dtype {
            Dtype::F32 => Contents::default().with("a.weight", dtype, &shape, &original),
            _ => {
                // Values that both 16-bit types hold.
                original
                    .iter_mut()
                    .for_each(|value| *value = bf16::from_f32((*value * 4096.0).round() / 4096.0).into());
                let bits = |&it: &f32| {
                    if dtype == Dtype::F16 {
                        f16::from_f32(it).to_bits()
                    } else {
                        bf16::from_f32(it).to_bits()
                    }
                };
                Contents::default().with(
                    "a.weight",
                    dtype,
                    &shape,
                    &original.iter().map(bits).collect::<Vec<_>>(),
                )
            }
        };
        let file = file.with("a.bias", Dtype::F16, &[3], &[f16::ONE; 3]);
        let converted = file.convert(&Options::default()).unwrap();
        let out = &converted.contents;
        assert_eq!(
            out.descriptor("a"),
            json!({"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": group})
        );
        assert_eq!(
            (out.tensors["a.weight_scale"].0, &out.tensors["a.weight_scale"].1[..]),
            (Dtype::F32, &[3, 1][..])
        );
        assert_eq!(out.tensors["a.bias"], file.tensors["a.bias"]);
        let quants = out.values::<i8>("a.weight");
        assert!(
            quants.chunks(inputs).all(|row| row.iter().map(|quant| quant.unsigned_abs()).max() == Some(127))
        );

        let decoded = decode(&quants, &out.values("a.weight_scale"), group);
        let error = relative_error(&decoded, &original);
        assert!(
            error < 0.01 && (error - converted.errors["a"]).abs() < 1e-6,
            "{error} {:?}",
            converted.errors
        );
        assert_eq!(&out.converted(), out, "converting again changes nothing");
    }
}

#[test]
fn a_layer_of_several_chunks_has_the_rows_that_a_small_one_has() {
    let small = Contents::default().float("a", [3, 4096]);
    let large = Contents::default().with(
        "a.weight",
        Dtype::F32,
        &[1029, 4096],
        &small.values::<u8>("a.weight").repeat(343),
    );
    let (small, large) = (small.converted(), large.converted());
    for name in ["a.weight", "a.weight_scale"] {
        assert!(large.values::<u8>(name) == small.values::<u8>(name).repeat(343), "{name}");
    }
    assert!(large.converted() == large);
}

#[test]
fn zeros_get_the_smallest_scale_and_infinity_is_refused() {
    let file = |last: f32| {
        Contents::default().with("a.weight", Dtype::F32, &[2, 16], &[&[0.0; 31][..], &[last]].concat())
    };
    assert_eq!(file(0.0).converted().values::<f32>("a.weight_scale"), [1e-30; 2]);
    for value in [f32::NAN, f32::NEG_INFINITY] {
        assert_refused(file(value).convert(&Options::default()), "a.weight: row 1 is not finite");
    }
}

const QUANTIZED: &str = "blocks.0.mlp.gate blocks.10.ffn.0 double_blocks.0.img_attn.qkv layers.0.attention.out \
    model.diffusion_model.layers.1.feed_forward.w2 model.layers.3.mlp.gate_proj single_transformer_blocks.2.proj_out";
const SENSITIVE: &str = "x_embedder t_embedder.mlp.0 cap_embedder.1 final_layer.linear layers.0.adaLN_modulation.0 \
    img_in txt_in time_text_embed.linear_1 norm_out.linear proj_out time_projection.1 head.head lm_head \
    model.embed_tokens double_stream_modulation_img.lin transformer_blocks.0.img_mod.1 model.layers.3.mlp.gate \
    visual.blocks.0.attn.qkv llm_adapter.blocks.0.q blocks.0.attn.lora_A \
    double_blocks.0.processor.qkv_lora1.down double_blocks.0.processor.proj_lora2.up attn2.to_k_ip decoder.mid_block.attentions.0.to_q";

fn model() -> Contents {
    let file = QUANTIZED.split(' ').fold(Contents::default(), |file, layer| file.float(layer, [64, 64]));
    SENSITIVE.split(' ').fold(file, |file, layer| file.float(layer, [8, 64]))
}

fn options(include: &[&str], exclude: &[&str]) -> Options {
    let [include, exclude] = [include, exclude].map(|list| list.iter().map(ToString::to_string).collect());
    Options { include, exclude, ..Options::default() }
}

#[test]
fn only_the_layers_of_blocks_are_quantized_and_the_rest_is_copied() {
    let mut file = (model().float("odd", [2, 24]).float("empty", [0, 64]))
        .with("conv.weight", Dtype::F32, &[1, 64, 1, 1], &weights(64))
        .with("table", Dtype::F32, &[1, 64], &weights(64))
        .with("steps", Dtype::I64, &[], &[7_i64]);
    file.metadata.insert("licence".into(), "\"naïve\"".into());
    let converted = file.convert(&Options::default()).unwrap();
    assert_eq!(Vec::from_iter(converted.errors.keys()), Vec::from_iter(QUANTIZED.split(' ')));
    let same = file.tensors.iter().filter(|(name, tensor)| converted.contents.tensors[*name] == **tensor);
    assert_eq!(same.count(), file.tensors.len() - converted.errors.len());
    assert_eq!(converted.contents.metadata, file.metadata);
}

#[test]
fn patterns_and_the_group_overrule_the_defaults() {
    let chosen =
        options(&["adaLN*.0", "t?t_in", "img_"], &["blocks.[01]", "w2.weight", "**gate_proj", "img_in"]);
    let converted = model().convert(&Options { largest_group: Group::new(16).ok(), ..chosen }).unwrap();
    let expected = [
        "layers.0.adaLN_modulation.0",
        "layers.0.attention.out",
        "single_transformer_blocks.2.proj_out",
        "txt_in",
    ];
    assert_eq!(Vec::from_iter(converted.errors.keys()), expected);
    assert_eq!(converted.contents.descriptor("txt_in")["convrot_groupsize"], 16);
    assert_refused(model().convert(&options(&[], &[r"blocks\.\d+"])), "matches no weight");
    assert_refused(model().convert(&options(&["[0-"], &[])), "the pattern `[0-` is wrong");
    assert_refused(model().convert(&options(&[], &["*"])), "no layer to convert");
}
