//! Writing W4A8 and W4A4, and choosing the layers that stay INT8 among them.

use fastrand::Rng;
use gyre_checkpoint::Format::{self, Int8, W4A4, W4A8};
use gyre_checkpoint::Options;
use gyre_checkpoint::stable_diffusion::Outcome::Fails;
use gyre_ops::formats::E4m3;
use safetensors::Dtype;
use serde_json::json;

use crate::support::{Contents, assert_refused, decode, relative_error, to, weights};
use crate::variants::grouped;

/// The INT8 quants and the row scales that the four-bit layer `a` stands for, by each format's definition.
fn widened(file: &Contents, format: Format) -> (Vec<i8>, Vec<f32>) {
    let codes = file.values::<u8>("a.weight").into_iter().flat_map(|byte| [byte & 15, byte >> 4]);
    if format == W4A4 {
        let signed = |code: u8| code as i8 - if code < 8 { 0 } else { 16 };
        return (codes.map(signed).collect(), file.values("a.weight_scale"));
    }
    let (levels, scales) = (file.values::<f32>("a.weight_codebook"), file.values::<E4m3>("a.weight_s_rel"));
    let quant = |(at, code): (usize, u8)| {
        let exact = levels[usize::from(code)] * f32::from(scales[at / 16]);
        assert!(exact.abs() <= 127.0, "readers that clamp and readers that do not must agree");
        exact.round_ties_even() as i8
    };
    (codes.enumerate().map(quant).collect(), file.values("a.weight_s_channel"))
}

fn normal(count: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(3);
    (0..count).map(|_| (0..12).map(|_| rng.f32() - 0.5).sum::<f32>() * 0.02).collect()
}

fn layer(rows: usize, values: &[f32]) -> Contents {
    Contents::default().with("a.weight", Dtype::F32, &[rows, values.len() / rows], values)
}

#[test]
fn each_form_has_its_tensors_and_decodes_with_the_reported_error() {
    let original = normal(6 * 1088);
    let w4a8 = [
        ("a.weight_codebook", Dtype::F32, &[16][..]),
        ("a.weight_s_channel", Dtype::F32, &[6]),
        ("a.weight_s_rel", Dtype::F8_E4M3, &[6, 68]),
    ];
    // Scales that merely fit the largest magnitudes give errors of 7.5% and 14%.
    for (format, name, key, size, scales, bound) in [
        (W4A8, "asym_w4a8_int8", "group_size", 16, &w4a8[..], 0.072),
        (W4A4, "convrot_w4a4", "quant_group_size", 64, &[("a.weight_scale", Dtype::F32, &[6])], 0.117),
    ] {
        let converted = layer(6, &original).convert(&to(format)).unwrap();
        let out = &converted.contents;
        assert_eq!(
            out.descriptor("a"),
            json!({"format": name, "convrot": true, "convrot_groupsize": 64, key: size})
        );
        let tensors =
            out.tensors.iter().skip(1).map(|(name, (dtype, shape, _))| (&**name, *dtype, &shape[..]));
        assert_eq!(Vec::from_iter(tensors), [&[("a.weight", Dtype::I8, &[6, 544][..])], scales].concat());

        let (quants, scales) = widened(out, format);
        assert!(format == W4A8 || quants.iter().all(|quant| quant.abs() <= 7));
        let error = relative_error(&decode(&quants, &scales, 64), &original);
        assert!(error < bound && (error - converted.errors["a"]).abs() < 1e-5, "{error} {converted:?}");
        assert_eq!(out.outcomes(), [Some(Fails), None]);
        assert_eq!(&out.convert(&to(format)).unwrap().contents, out, "converting again changes nothing");
        assert_eq!(out.converted().values::<i8>("a.weight"), quants);
    }
}

#[test]
fn rows_of_any_magnitude_are_as_accurate_and_zeros_stay_zero() {
    for format in [W4A8, W4A4] {
        let error = |factor: f32| {
            let values: Vec<_> = normal(512).iter().map(|value| value * factor).collect();
            layer(2, &values).convert(&to(format)).unwrap().errors["a"]
        };
        assert!([2_f32.powi(-80), 2_f32.powi(120)].iter().all(|&it| (error(it) - error(1.0)).abs() < 1e-6));

        // A constant run is its own rotation, so each row has groups of very different sizes.
        let steps = [[0.0; 256], [0.0; 256], [3.0; 256], [0.0; 256], [-1e-3; 256], [1.0; 256]].concat();
        let (quants, scales) = widened(&layer(3, &steps).convert(&to(format)).unwrap().contents, format);
        assert!(scales.iter().all(|scale| scale.is_normal() && *scale > 0.0), "{scales:?}");
        assert!(quants[..512].iter().chain(&quants[768..1024]).all(|&quant| quant == 0));
        assert!(relative_error(&decode(&quants, &scales, 256), &steps) < 2e-3);
        assert_refused(layer(1, &[f32::INFINITY; 64]).convert(&to(format)), "row 0 is not finite");
    }
}

#[test]
fn integer_layers_are_rounded_again_only_where_their_form_differs() {
    let int8 = layer(4, &weights(1024)).converted();
    let original = decode(&int8.values("a.weight"), &int8.values("a.weight_scale"), 256);
    for format in [W4A8, W4A4] {
        let converted = int8.convert(&to(format)).unwrap();
        let (quants, scales) = widened(&converted.contents, format);
        let error = relative_error(&decode(&quants, &scales, 256), &original);
        assert!(error < 0.12 && (error - converted.errors["a"]).abs() < 1e-5, "{error}");
    }
    let excluded = Options { exclude: vec!["a".into()], ..to(W4A8) };
    assert_eq!(int8.convert(&excluded).unwrap().contents, int8);

    let (mut foreign, _) = grouped(4, true);
    foreign.tensors.get_mut("a.weight_s_rel").unwrap().0 = Dtype::U8;
    let kept = foreign.convert(&to(W4A8)).unwrap();
    assert!(kept.errors.is_empty() && kept.contents.outcomes() == [Some(Fails), None]);
    assert_eq!(kept.contents.converted(), foreign.converted());
    let six_bits = grouped(6, false).0.convert(&to(W4A8)).unwrap();
    assert!(six_bits.errors.contains_key("a") && six_bits.contents.outcomes() == [Some(Fails), None]);

    let text = r#"{"format": "convrot_w4a4", "params": {"linear_dtype": "int8"}}"#;
    let wide = int8.convert(&to(W4A4)).unwrap().contents.described("a", text);
    assert_eq!(wide.convert(&to(W4A4)).unwrap().contents.descriptor("a")["linear_dtype"], "int8");
}

#[test]
fn patterns_move_layers_between_the_formats_but_never_past_a_hosts_limit() {
    let layers = ["blocks.0.q", "blocks.1.q", "blocks.1.k", "blocks.1.mod.1", "blocks.2.q", "img_in"];
    let fixed = ["transformer_blocks.1.attn2.to_k", "embed_tokens"];
    let file = layers.iter().chain(&fixed).fold(Contents::default(), |file, it| file.float(it, [2, 64]));
    let file = file.float("blocks.1.narrow", [2, 48]);
    let formats = |include: &[&str], int8: &[&str], exclude: &[&str]| {
        let [include, int8, exclude] =
            [include, int8, exclude].map(|it| it.iter().map(|&it| it.into()).collect());
        let out = file.convert(&Options { include, int8, exclude, ..to(W4A4) }).unwrap().contents;
        (layers.map(|it| out.format(it)), [fixed[0], fixed[1], "blocks.1.narrow"].map(|it| out.format(it)))
    };
    let (four, eight) = (Some(W4A4), Some(Int8));
    assert_eq!(formats(&[], &[], &[]), ([eight, four, four, eight, eight, None], [eight, None, eight]));
    assert_eq!(formats(&["*"], &[], &[]), ([four, four, four, four, four, eight], [eight; 3]));
    assert_eq!(
        formats(&["blocks"], &["1.k", "img_in", "2.q"], &["2.q"]).0,
        [four, four, eight, four, None, eight]
    );
}
