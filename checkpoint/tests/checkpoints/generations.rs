//! Layers that the two generations of stable-diffusion.cpp read differently.

use gyre_checkpoint::stable_diffusion::Outcome::{Fails, Slow, Wrong};
use half::f16;
use safetensors::Dtype;

use crate::support::{Contents, SCALES};
use crate::variants::{PORTABLE, grouped};

const W4A4: &str = r#"{"format": "convrot_w4a4"}"#;

fn int8(layer: &str) -> Contents {
    Contents::default().int8(layer).described(layer, PORTABLE)
}

fn nibbles(layer: &str) -> Contents {
    int8(layer).with(&format!("{layer}.weight"), Dtype::I8, &[4, 128], &[0x17_u8; 512]).described(layer, W4A4)
}

#[test]
fn four_bit_layers_run_in_the_newer_host_if_they_have_its_one_form() {
    let w4a8 = || grouped(4, true).0;
    assert_eq!([nibbles("a").outcomes(), w4a8().outcomes()], [[Some(Fails), None]; 2]);
    let nested = r#"{"format": "convrot_w4a4", "params": {"convrot_groupsize": 64}}"#;
    let wide = w4a8().with("a.weight_s_rel", Dtype::F8_E4M3, &[4, 8], &[0x38_u8; 32]);
    for (at, (file, newer)) in [
        (nibbles("a").described("a", nested), Wrong),
        (nibbles("a").without("a.comfy_quant").described_in_header("a", W4A4), Fails),
        (nibbles("a").with("a.weight", Dtype::U8, &[4, 128], &[0x17_u8; 512]), Fails),
        (nibbles("a").with("a.weight_scale", Dtype::F16, &[4], &SCALES.map(f16::from_f32)), Fails),
        (nibbles("a").with("a.weight_scale", Dtype::F32, &[], &[0.5_f32]), Fails),
        (w4a8().with("a.weight_s_rel", Dtype::F32, &[4, 16], &[1.0_f32; 64]), Fails),
        (wide.described("a", r#"{"format": "asym_w4a8_int8", "group_size": 32}"#), Fails),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(file.outcomes(), [Some(Fails), Some(newer)], "case {at}");
        let [older, newer] = file.converted().outcomes();
        assert!(file.is_fixable() && older <= Some(Slow) && newer.is_none(), "case {at}");
    }
    let asymmetric = w4a8().with("a.weight_correction", Dtype::F32, &[16, 4], &[0.5_f32; 64]);
    assert_eq!((asymmetric.outcomes(), asymmetric.is_fixable()), ([Some(Fails), Some(Wrong)], false));
}

#[test]
fn the_newer_host_applies_an_fp8_scale_to_any_linear_layer() {
    let fp8 =
        |layer: &str, part: &str, shape: &[usize]| {
            let scales = &SCALES[..shape.iter().product()];
            (Contents::default().with(&format!("{layer}.weight"), Dtype::F8_E5M2, &[4, 16], &[0x38_u8; 64]))
                .with(&format!("{layer}.{part}"), Dtype::F32, shape, scales)
        };
    for (layer, part, shape, outcomes) in [
        ("a", "weight_scale", &[][..], [Some(Wrong), None]),
        ("a", "scale_weight", &[1], [Some(Wrong), None]),
        ("a", "weight_scale", &[4], [Some(Wrong), None]),
        ("a", "weight_scale", &[4, 1], [Some(Wrong), Some(Fails)]),
        ("a", "weight_scale_inv", &[], [Some(Wrong); 2]),
        ("a", "input_scale", &[], [None; 2]),
        ("embed_tokens", "weight_scale", &[], [Some(Wrong); 2]),
    ] {
        assert_eq!(fp8(layer, part, shape).outcomes(), outcomes, "{layer}.{part} {shape:?}");
    }
    let in_ideogram =
        |shape| fp8("a", "weight_scale", shape).float("embed_image_indicator", [2, 16]).outcomes();
    assert_eq!([in_ideogram(&[4]), in_ideogram(&[])], [[None; 2], [Some(Fails), None]]);
    let mxfp8 = (fp8("a", "input_scale", &[]).with("a.weight_scale", Dtype::U8, &[128, 4], &[127_u8; 512]))
        .described("a", r#"{"format": "mxfp8"}"#);
    assert_eq!(mxfp8.outcomes(), [Some(Wrong); 2]);
}

#[test]
fn what_a_weight_is_used_for_decides_whether_it_may_be_integers() {
    let in_z_image = |file: Contents| file.float("cap_embedder.0", [4, 16]);
    assert_eq!(in_z_image(nibbles("final_layer.linear")).outcomes(), [Some(Fails), None]);
    let one_scale = int8("shared").with("shared.weight_scale", Dtype::F32, &[1], &[0.5_f32]);
    for (file, newer) in [
        (int8("model.embed_tokens"), Slow),
        (one_scale, Slow),
        (nibbles("model.embed_tokens"), Fails),
        (int8("text_model.token_embedding"), Fails),
        (in_z_image(int8("final_layer.linear")), Fails),
        (int8("conditioner.embedders.1.model.transformer.resblocks.0.mlp.c_fc"), Fails),
    ] {
        let names = Vec::from_iter(file.tensors.keys());
        assert_eq!(file.outcomes(), [Some(Fails), Some(newer)], "{names:?}");
        assert!(file.is_fixable() && file.converted().outcomes() == [None; 2], "{names:?}");
    }
}

#[test]
fn each_generations_cuda_backend_has_its_own_limits() {
    let group = |size| int8("a").described("a", &PORTABLE.replace("256", size)).outcomes();
    assert_eq!(["256", "64", "16"].map(group), [[None; 2], [Some(Slow), None], [Some(Slow); 2]]);
    let three_rows = (int8("a").with("a.weight", Dtype::I8, &[3, 256], &[1_i8; 768])).with(
        "a.weight_scale",
        Dtype::F32,
        &[3],
        &SCALES[..3],
    );
    assert_eq!(three_rows.outcomes(), [Some(Slow), None]);
}
