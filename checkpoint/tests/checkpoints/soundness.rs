//! What neither inspecting nor converting may let through.

use gyre_checkpoint::{Checkpoint, Options};
use half::{bf16, f16};
use safetensors::Dtype;

use crate::files::framed;
use crate::support::{Contents, assert_refused, with_file};
use crate::variants::{PORTABLE, grouped};

fn sound() -> Contents {
    Contents::default().int8("a").described("a", PORTABLE)
}

/// What inspecting finds.
fn faults(file: &Contents) -> Vec<String> {
    let checkpoint = with_file(&file.bytes(), Checkpoint::open).unwrap();
    let layers: Vec<_> = checkpoint.layers(None).flatten().collect();
    let faults = checkpoint.layers(None).filter_map(Result::err).chain(checkpoint.check_values(&layers));
    faults.map(|fault| fault.to_string()).collect()
}

#[track_caller]
fn assert_unsound(file: &Contents, cause: &str) {
    assert!(faults(file).iter().any(|fault| fault.contains(cause)), "{:?} lacks `{cause}`", faults(file));
    assert_refused(file.convert(&Options::default()), cause);
}

#[test]
fn a_value_that_is_no_number_is_found_in_any_tensor() {
    let mut long = vec![bf16::ONE; (4 << 20) + 9];
    *long.last_mut().unwrap() = bf16::NAN;
    let fp8 = |quant: u8, scale: f32| {
        let file = sound().with("img_in.weight", Dtype::U8, &[1, 2], &[0x38, quant]);
        file.with("img_in.weight_scale", Dtype::F32, &[], &[scale]).described("img_in", r#""float8_e4m3fn""#)
    };
    for (file, cause) in [
        (sound().with("a.weight_scale", Dtype::F32, &[4, 1], &[f32::NAN; 4]), "a.weight_scale holds NaN"),
        (sound().with("img_in.weight", Dtype::F32, &[1, 2], &[0.0, f32::NAN]), "img_in.weight holds NaN"),
        (sound().with("a.bias", Dtype::F16, &[4], &[f16::INFINITY; 4]), "a.bias holds inf"),
        (sound().with("table", Dtype::BF16, &[long.len()], &long), "table holds NaN"),
        (sound().with("table", Dtype::F64, &[1], &[f64::NAN]), "table holds NaN"),
        (sound().with("in_proj_weight", Dtype::F8_E5M2, &[1], &[0xfc_u8]), "in_proj_weight holds -inf"),
        (sound().with("a.input_max", Dtype::F32, &[], &[f32::NAN]), "a.input_max holds NaN"),
        (sound().with("attn_mask", Dtype::F32, &[1], &[f32::NAN]), "attn_mask holds NaN"),
        (
            grouped(4, true).0.with("a.weight_s_rel", Dtype::U8, &[4, 16], &[0x7f_u8; 64]),
            "a.weight_s_rel holds NaN",
        ),
        (fp8(0x7f, 1.0), "img_in.weight holds NaN"),
        (fp8(0x38, f32::INFINITY), "img_in.weight_scale holds inf"),
    ] {
        assert_unsound(&file, cause);
    }
    let masked = (sound().with("attn_mask", Dtype::F32, &[1], &[f32::NEG_INFINITY])).with(
        "attn.bias",
        Dtype::U8,
        &[1, 1, 2, 2],
        &[1_u8, 0, 1, 1],
    );
    assert_eq!((faults(&masked), &masked.converted()), (vec![], &masked));
}

#[test]
fn infinity_is_kept_outside_weights_biases_and_scales() {
    for name in ["a.input_min", "a.output_max", "a.weight_max", "loss.best"] {
        let file = sound().with(name, Dtype::F32, &[2], &[f32::NEG_INFINITY, f32::INFINITY]);
        assert_eq!((faults(&file), &file.converted()), (vec![], &file));
    }
}

#[test]
fn the_layers_of_other_quantizers_are_refused() {
    let with = |name, dtype: Dtype| sound().with(name, dtype, &[2, 2], &vec![1_u8; dtype.bitsize() / 2]);
    let scaled = |file: Contents, name| file.with(name, Dtype::F32, &[], &[0.5_f32]);
    for (file, cause) in [
        (
            scaled(with("b.weight._data", Dtype::I8), "b.weight._scale"),
            "b.weight._data belongs to optimum-quanto",
        ),
        (scaled(with("b.weight._data", Dtype::F8_E4M3), "b.weight._scale"), "optimum-quanto"),
        (with("b.weight._data._data", Dtype::U8), "b.weight: b.weight._data._data belongs to optimum-quanto"),
        (scaled(with("b.weight", Dtype::BF16), "b.weight.absmax"), "bitsandbytes"),
        (scaled(with("b.weight", Dtype::U32), "b.scales"), "b.weight: it is U32"),
        (with("experts.down_proj_blocks", Dtype::U8), "experts.down_proj_blocks is U8 [2, 2], quantized"),
        (scaled(with("experts.up", Dtype::F8_E4M3), "experts.up_scale_inv"), "experts.up is F8_E4M3"),
        (with("a.weight_zero_point", Dtype::I8), "a.weight_zero_point has no place"),
        (scaled(sound(), "a.pre_quant_scale"), "a.pre_quant_scale has no place"),
    ] {
        assert_unsound(&file, cause);
        assert_eq!(faults(&file).len(), 1, "{cause}");
    }
    assert_eq!(sound().with("a.weight_zero_point", Dtype::I8, &[4, 1], &[0_i8; 4]).converted(), sound());
}

#[test]
fn a_file_with_no_weights_is_refused() {
    for bytes in [framed(b"{}", &[]), Contents::default().float("a", [0, 64]).bytes()] {
        let error = with_file(&bytes, Checkpoint::open).unwrap_err();
        assert!(error.to_string().ends_with("it holds no weights"), "{error}");
    }
}

#[test]
fn hashes_of_the_inputs_tensors_are_not_copied() {
    let mut file = Contents::default().float("a", [2, 64]);
    let keys = ["modelspec.hash_sha256", "sshs_model_hash", "sshs_legacy_hash", "modelspec.title"];
    file.metadata.extend(keys.map(|key| (key.into(), "0x12".into())));
    assert_eq!(Vec::from_iter(file.converted().metadata.into_keys()), ["modelspec.title"]);
}
