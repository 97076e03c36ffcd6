//! Quantized files as the various converters write them.

use gyre_checkpoint::stable_diffusion::Outcome::{Fails, Slow, Varies, Wrong};
use gyre_checkpoint::{Options, Rotation};
use half::{bf16, f16};
use safetensors::Dtype;

use crate::support::{Contents, SCALES, assert_refused, decode, quants};

pub const PORTABLE: &str = r#"{"convrot":true,"convrot_groupsize":256,"format":"int8_tensorwise"}"#;
const UNROTATED: &str = r#"{"convrot":false,"format":"int8_tensorwise"}"#;

fn bare() -> Contents {
    Contents::default().int8("a")
}

fn portable() -> Contents {
    bare().described("a", PORTABLE)
}

#[test]
fn descriptors_with_missing_nested_or_other_keys_become_portable() {
    let sixty_four = &PORTABLE.replace("256", "64")[..];
    for (text, expected, before) in [
        (PORTABLE, PORTABLE, [None; 2]),
        (sixty_four, sixty_four, [Some(Slow), None]),
        (&PORTABLE.replace("256", "1"), UNROTATED, [Some(Slow); 2]),
        (r#"{"convrot": true, "convrot_groupsize": 256, "per_row": true}"#, PORTABLE, [Some(Fails); 2]),
        (r#"{"format": "int8_tensorwise", "convrot": true}"#, PORTABLE, [Some(Fails), Some(Varies)]),
        (
            r#"{"format": "int8_rowwise", "convrot": true, "convrot_groupsize": 64}"#,
            sixty_four,
            [Some(Fails); 2],
        ),
        (
            r#"{"format": "int8_tensorwise", "params": {"convrot": true, "convrot_groupsize": 64}}"#,
            sixty_four,
            [Some(Wrong); 2],
        ),
        (
            r#"{"format": "int8_tensorwise", "convrot": true, "params": {"convrot_groupsize": 64}}"#,
            sixty_four,
            [Some(Fails), Some(Wrong)],
        ),
        (
            r#"{"format": "int8_tensorwise", "convrot": false, "params": {"convrot": true}}"#,
            UNROTATED,
            [None; 2],
        ),
        (
            r#"{"convrot_groupsize": 256, "params": {"convrot": true, "convrot_groupsize": 64}}"#,
            PORTABLE,
            [Some(Fails); 2],
        ),
        (
            r#"{"format": "int8_tensorwise", "convrot": 1, "convrot_groupsize": null}"#,
            PORTABLE,
            [Some(Fails); 2],
        ),
        ("\u{feff} {\r\n \"new\": [1], \"format\" : \"int8_tensorwise\" }\0\0", UNROTATED, [None; 2]),
    ] {
        let file = bare().described("a", text);
        assert_eq!(file.outcomes(), before, "{text}");
        assert_eq!(file.converted(), bare().described("a", expected), "{text}");
    }
    let precise = bare().described("a", r#"{"full_precision_matrix_mult": true}"#).converted();
    assert_eq!(precise.descriptor("a")["full_precision_matrix_mult"], true);
}

#[test]
fn descriptors_in_the_header_are_found_under_any_prefix_and_win() {
    let prefixes = ["", "model.diffusion_model.", "diffusion_model.", "net.", "model."];
    for (layer, key) in prefixes.iter().flat_map(|a| prefixes.map(|b| (format!("{a}x.q"), format!("{b}x.q"))))
    {
        let weight = Contents::default().int8(&layer);
        let file =
            weight.clone().described_in_header(&key, r#"{"format": "int8_tensorwise", "convrot": true}"#);
        assert_eq!(file.outcomes(), [Some(Fails); 2]);
        assert_eq!(file.converted(), weight.described(&layer, PORTABLE));
    }
    let both = portable().described_in_header("a", r#""int8_tensorwise""#);
    assert_eq!((both.outcomes(), both.converted()), ([Some(Wrong); 2], bare().described("a", UNROTATED)));
}

#[test]
fn scales_of_any_shape_and_type_become_a_column_of_f32() {
    for file in [
        portable().with("a.weight_scale", Dtype::F32, &[4], &SCALES),
        portable().with("a.weight_scale", Dtype::F16, &[4, 1], &SCALES.map(f16::from_f32)),
        portable().with("a.weight_scale", Dtype::BF16, &[4], &SCALES.map(bf16::from_f32)),
        portable().with("a.input_scale", Dtype::F32, &[], &[3.0_f32]),
    ] {
        assert_eq!((file.outcomes(), file.converted()), ([None; 2], portable()));
    }
    let expected =
        bare().described("a", UNROTATED).with("a.weight_scale", Dtype::F32, &[4, 1], &[0.5_f32; 4]);
    for shape in [&[][..], &[1]] {
        let single = bare().with("a.weight_scale", Dtype::F32, shape, &[0.5_f32]);
        for file in [single.clone().described("a", UNROTATED), single] {
            assert_eq!((file.outcomes(), &file.converted()), ([Some(Fails); 2], &expected));
        }
    }
}

#[test]
fn row_scales_with_no_descriptor_need_the_users_word() {
    assert_refused(bare().convert(&Options::default()), "a.weight: no descriptor says whether");
    for (word, descriptor) in [("256", PORTABLE), ("unrotated", UNROTATED)] {
        let options = Options { assumed: word.parse().ok(), ..Options::default() };
        assert_eq!(bare().convert(&options).unwrap().contents, bare().described("a", descriptor));
    }
    assert!("128".parse::<Rotation>().is_err());
}

#[test]
fn a_missing_or_misnamed_scale_is_refused_by_name() {
    for file in [portable(), bare()] {
        let missing = file.without("a.weight_scale");
        assert_refused(
            missing.convert(&Options::default()),
            "a.weight: the tensor a.weight_scale is missing",
        );
        let misnamed = missing.with("a.scale_weight", Dtype::F32, &[4, 1], &SCALES);
        assert_refused(misnamed.convert(&Options::default()), "scale_weight");
    }
}

#[test]
fn unsound_and_unknown_layers_are_refused_with_their_cause() {
    let group = |size| bare().described("a", &PORTABLE.replace("256", size));
    for (file, cause) in [
        (bare().described("a", r#"{"format": "svdquant"}"#), "its format `svdquant` is unknown"),
        (group("128"), "128 is no power of four"),
        (group("1024"), "does not divide its 256 inputs"),
        (group("-4"), "convrot_groupsize is -4"),
        (bare().described("a", r#"{"convrot": "false"}"#), "must be true or false"),
        (bare().described("a", "{"), "a.comfy_quant is not the JSON"),
        (bare().described("a", &"[".repeat(60_000)), "nested more than 16"),
        (bare().described("a", &" ".repeat(70_000)), "past the limit"),
        (portable().with("a.weight_scale", Dtype::F32, &[2, 2], &SCALES), "a.weight_scale is F32 [2, 2]"),
        (portable().with("a.weight_scale", Dtype::F32, &[4], &[f32::NAN; 4]), "a.weight_scale holds NaN"),
        (portable().float("a", [4, 256]), "needs a matrix of I8"),
        (portable().without("a.weight"), "it is missing, though there is a.comfy_quant"),
        (portable().with("b.qweight", Dtype::I32, &[1], &[0]), "GPTQ"),
        (grouped(4, true).0.with("a.weight_correction", Dtype::F32, &[16, 4], &[0.5_f32; 64]), "asymmetric"),
        (grouped(3, false).0, "a.weight_codebook is missing"),
    ] {
        assert_refused(file.convert(&Options::default()), cause);
    }
}

/// A layer of `bits`-bit quants, and the INT8 quants that it means.
pub fn grouped(bits: usize, has_codebook: bool) -> (Contents, Vec<i8>) {
    // Bytes of FP8 E4M3 with their values: a subnormal, one that makes ties, and one that saturates.
    let group_scales = [(0x03_u8, 3.0 / 512.0), (0x42, 2.5), (0x5b, 22.0), (0x6f, 120.0_f32)];
    let stretch = |at: usize| group_scales[(at / 16 + at / 256) % 4];
    let level =
        |quant: u8| (f32::from(quant) - (1 << (bits - 1)) as f32) * if has_codebook { 0.11 } else { 1.0 };
    let raw: Vec<_> = quants().iter().map(|quant| quant.cast_unsigned() >> (8 - bits)).collect();
    let low = if bits == 3 { 2 } else { 4 };
    let mut bytes = Vec::new();
    for row in raw.chunks(256) {
        for plane in [0..low, low..bits] {
            let stream: Vec<_> =
                row.iter().flat_map(|quant| plane.clone().map(move |bit| quant >> bit & 1)).collect();
            bytes.extend(stream.chunks(8).map(|byte| byte.iter().rfold(0_u8, |sum, bit| 2 * sum + bit)));
        }
    }
    let mut file = Contents::default()
        .with("a.weight", Dtype::I8, &[4, 32 * bits], &bytes)
        .with(
            "a.weight_s_rel",
            Dtype::F8_E4M3,
            &[4, 16],
            &Vec::from_iter((0..64).map(|at| stretch(16 * at).0)),
        )
        .with("a.weight_s_channel", Dtype::F32, &[4], &SCALES)
        .described(
            "a",
            if bits == 6 { r#"{"format": "w6a8_int8"}"# } else { r#"{"format": "asym_w4a8_int8"}"# },
        );
    if has_codebook {
        file = file.with(
            "a.weight_codebook",
            Dtype::F32,
            &[1 << bits],
            &Vec::from_iter((0..1 << bits).map(level)),
        );
    }
    let mean = |(at, &quant)| (level(quant) * stretch(at).1).round_ties_even().clamp(-127.0, 127.0) as i8;
    (file, raw.iter().enumerate().map(mean).collect())
}

#[test]
fn packed_layers_become_the_int8_that_they_mean() {
    for (bits, has_codebook) in [(4, true), (4, false), (3, true), (5, false), (6, false)] {
        let (mut file, quants) = grouped(bits, has_codebook);
        let expected = portable().with("a.weight", Dtype::I8, &[4, 256], &quants);
        let before = [Some(Fails), (bits != 4 || !has_codebook).then_some(Fails)];
        assert_eq!((file.outcomes(), &file.converted()), (before, &expected), "{bits} bits");
        file.tensors.get_mut("a.weight_s_rel").unwrap().0 = Dtype::U8;
        assert_eq!(file.converted(), expected);
    }
    let nibbles = (bare().with("a.weight", Dtype::I8, &[4, 128], &[0x97_u8, 0x0f].repeat(256)))
        .described("a", r#"{"format": "convrot_w4a4", "quant_group_size": 64, "linear_dtype": "int8"}"#);
    assert_eq!(
        nibbles.converted(),
        portable().with("a.weight", Dtype::I8, &[4, 256], &[7_i8, -7, -1, 0].repeat(256))
    );
}

#[test]
fn an_int8_table_becomes_f32_unless_it_is_included() {
    for (rows, group) in [(4, 256), (1, 1024)] {
        let file =
            (Contents::default().with("model.embed_tokens.weight", Dtype::I8, &[rows, group], &quants()))
                .with("model.embed_tokens.weight_scale", Dtype::F32, &[rows, 1], &SCALES[..rows])
                .described("model.embed_tokens", &PORTABLE.replace("256", &group.to_string()));
        let values: Vec<_> =
            decode(&quants(), &SCALES[..rows], group).iter().map(|&value| value as f32).collect();
        let out = file.converted();
        assert_eq!(out.tensors.len(), 1);
        assert_eq!(out.values::<f32>("model.embed_tokens.weight"), values);
        let before = [Some(Fails), Some(if group == 256 { Slow } else { Fails })];
        assert_eq!((file.outcomes(), out.outcomes()), (before, [None; 2]));
        let options = Options { include: vec!["embed".into()], ..Options::default() };
        assert_eq!(file.convert(&options).unwrap().contents, file);
    }
}
