//! FP8, MXFP8 and NVFP4 as their writers store them. Each must convert as the F32 weights that it stands for would.

use fastrand::Rng;
use gyre_checkpoint::Options;
use half::bf16;
use safetensors::Dtype;

use crate::support::{Contents, assert_refused};
use crate::variants::PORTABLE;

/// Bytes with their values as E4M3 and as E5M2.
const QUANTS: [(u8, f32, f32); 5] = [
    (0x00, 0.0, 0.0),
    (0x38, 1.0, 0.5),
    (0xc2, -2.5, -3.0),
    (0x5b, 22.0, 224.0),
    (0x03, 3.0 / 512.0, 3.0 / 65536.0),
];

/// A layer `a` of FP8 quants with no scale yet, and their values.
fn quants(dtype: Dtype, shape: &[usize]) -> (Contents, Vec<f32>) {
    let mut rng = Rng::with_seed(1);
    let drawn: Vec<_> = (0..shape.iter().product()).map(|_: usize| QUANTS[rng.usize(..5)]).collect();
    let values = drawn.iter().map(|it| if dtype == Dtype::F8_E5M2 { it.2 } else { it.1 }).collect();
    (Contents::default().with("a.weight", dtype, shape, &Vec::from_iter(drawn.iter().map(|it| it.0))), values)
}

fn scale(at: usize) -> f32 {
    0.003 + at as f32 * 0.0007
}

fn with_scales(file: Contents, part: &str, shape: &[usize]) -> Contents {
    file.with(
        &format!("a.{part}"),
        Dtype::F32,
        shape,
        &Vec::from_iter((0..shape.iter().product()).map(scale)),
    )
}

/// `values` in rows of `columns`, each times the factor of its row and column.
fn times(values: &[f32], columns: usize, factor: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    values.iter().enumerate().map(|(at, value)| value * factor(at / columns, at % columns)).collect()
}

/// Checks that `file` holds just the layer `a` with these `weights`, whether it is quantized or not.
#[track_caller]
fn assert_means(file: &Contents, shape: &[usize], weights: &[f32]) {
    let names = Vec::from_iter(file.tensors.iter().map(|(name, (_, shape, _))| (name, shape)));
    let rounded = Vec::from_iter(weights.iter().copied().map(bf16::from_f32));
    let kept = file.convert(&Options { exclude: vec!["a".into()], ..Options::default() }).unwrap().contents;
    assert!(kept == Contents::default().with("a.weight", Dtype::BF16, shape, &rounded), "{names:?}");
    assert!(file.is_fixable() && kept.outcomes() == [None; 2], "{names:?}");
    if shape.len() == 2 {
        let original = Contents::default().with("a.weight", Dtype::F32, shape, weights);
        assert!(file.converted() == original.converted(), "{names:?}");
    }
}

#[test]
fn comfyuis_files_of_both_generations_lose_their_scales_and_markers() {
    for (dtype, format) in [(Dtype::F8_E4M3, "float8_e4m3fn"), (Dtype::F8_E5M2, "float8_e5m2")] {
        let (bare, values) = quants(dtype, &[4, 256]);
        let earlier = with_scales(with_scales(bare.clone(), "scale_weight", &[1]), "scale_input", &[]);
        let later = with_scales(with_scales(bare.clone(), "weight_scale", &[]), "input_scale", &[]);
        let descriptor = format!(r#"{{"format": "{format}", "full_precision_matrix_mult": true}}"#);
        let mut as_bytes = later.clone().described("a", &descriptor);
        as_bytes.tensors.get_mut("a.weight").unwrap().0 = Dtype::U8;
        for file in [
            earlier.clone().with::<u8>("scaled_fp8", dtype, &[0], &[]),
            // The marker's values are whatever was in memory.
            earlier.with("model.diffusion_model.scaled_fp8", dtype, &[2], &[0xff_u8; 2]),
            later.clone().described("a", &descriptor),
            later.described_in_header("a", r#"{"format": "float8_e4m3fn"}"#),
            as_bytes,
        ] {
            assert_means(&file, &[4, 256], &times(&values, 256, |_, _| scale(0)));
        }
        assert_means(&bare.clone().described("a", &descriptor), &[4, 256], &values);
        assert_eq!(
            bare.converted(),
            Contents::default().with("a.weight", Dtype::F32, &[4, 256], &values).converted()
        );
    }
}

#[test]
fn a_scale_may_cover_a_row_or_a_block() {
    let blockwise = Some(r#"{"format": "float8_e4m3fn_blockwise", "group_size": 96}"#);
    for (shape, part, scales, descriptor, [height, width]) in [
        ([4, 256], "weight_scale", &[4][..], Some(r#"{"format": "float8_e4m3fn_rowwise"}"#), [1, 256]),
        ([4, 256], "weight_scale", &[4, 1], None, [1, 256]),
        ([4, 256], "scale_weight", &[4, 4, 1], None, [1, 64]),
        ([256, 384], "weight_scale", &[2, 1, 3, 1], None, [128, 128]),
        ([192, 192], "weight_scale", &[2, 2], blockwise, [96, 96]),
        ([192, 320], "weight_scale_inv", &[2, 3], None, [128, 128]),
        // More than is held at a time, cut within a block.
        ([1100, 3840], "weight_scale_inv", &[9, 30], None, [128, 128]),
    ] {
        let (file, values) = quants(Dtype::F8_E4M3, &shape);
        let file =
            descriptor.iter().fold(with_scales(file, part, scales), |file, text| file.described("a", text));
        let across = shape[1].div_ceil(width);
        let weights = times(&values, shape[1], |row, column| scale(row / height * across + column / width));
        assert_means(&file, &shape, &weights);
    }
    let (convolution, values) = quants(Dtype::F8_E4M3, &[2, 4, 3, 3]);
    let convolution = with_scales(convolution, "scale_weight", &[2, 1, 1, 1]);
    assert_means(&convolution, &[2, 4, 3, 3], &times(&values, 36, |row, _| scale(row)));
}

#[test]
fn a_mixed_file_keeps_its_int8_and_applies_the_scale_of_a_wider_float() {
    let int8 = || Contents::default().int8("b").described("b", PORTABLE);
    let file = (int8().with("img_in.weight", Dtype::F32, &[1, 2], &[1.5_f32, -3.0])).with(
        "img_in.scale_weight",
        Dtype::F32,
        &[1],
        &[0.5_f32],
    );
    assert_eq!(file.converted(), int8().with("img_in.weight", Dtype::F32, &[1, 2], &[0.75_f32, -1.5]));
}

/// A byte for each of 160 rows and 6 groups, in cuBLAS's tiles of 128 by 4.
fn swizzled(byte: impl Fn(usize, usize) -> u8) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (top, left) in [(0, 0), (0, 4), (128, 0), (128, 4)] {
        for row in (top..top + 32).flat_map(|row| [row, row + 32, row + 64, row + 96]) {
            bytes.extend(
                (left..left + 4).map(|group| if row < 160 && group < 6 { byte(row, group) } else { 0 }),
            );
        }
    }
    bytes
}

#[test]
fn mxfp8_and_nvfp4_are_read_from_their_tiles() {
    let (file, values) = quants(Dtype::F8_E4M3, &[160, 192]);
    let exponent = |row: usize, group: usize| (row * 3 + group) % 13;
    for dtype in [Dtype::U8, Dtype::F8_E8M0] {
        let scales = swizzled(|row, group| 120 + exponent(row, group) as u8);
        let file = file.clone().with("a.weight_scale", dtype, &[256, 8], &scales);
        let weights = times(&values, 192, |row, column| (1 << exponent(row, column / 32)) as f32 / 128.0);
        assert_means(&file.described("a", r#"{"format": "mxfp8"}"#), &[160, 192], &weights);
    }

    let bytes = [0x01_u8, 0x23, 0x45, 0x67, 0x9a, 0xfd].repeat(160 * 8);
    let values = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.5, -1.0, -6.0, -3.0].repeat(160 * 8);
    let quant = |row: usize, group: usize| QUANTS[(row / 3 + group) % 5];
    let file = (Contents::default().with("a.weight", Dtype::U8, &[160, 48], &bytes))
        .with("a.weight_scale", Dtype::F8_E4M3, &[256, 8], &swizzled(|row, group| quant(row, group).0))
        .with("a.weight_scale_2", Dtype::F32, &[], &[0.25_f32])
        .described_in_header("a", r#"{"format": "nvfp4"}"#);
    let weights = times(&values, 96, |row, column| quant(row, column / 16).1 * 0.25);
    assert_means(&file, &[160, 96], &weights);
    let smoothed = with_scales(file, "pre_quant_scale", &[96]);
    assert_means(&smoothed, &[160, 96], &times(&weights, 96, |_, column| scale(column)));
}

#[test]
fn scales_whose_meaning_is_in_doubt_are_refused() {
    let fp8 = |part, shape: &[usize]| with_scales(quants(Dtype::F8_E4M3, &[192, 64]).0, part, shape);
    let single = || fp8("weight_scale", &[]);
    for (file, cause) in [
        (fp8("weight_scale", &[2, 1]), "a.weight_scale is F32 [2, 1], and must be"),
        (fp8("weight_scale", &[64]), "a.weight_scale is F32 [64]"),
        (fp8("weight_scale_inv", &[0, 1]), "a.weight_scale_inv is F32 [0, 1]"),
        (fp8("scale", &[]), "a.scale has no place in its format"),
        (fp8("qscale", &[]), "a.qscale has no place in its format"),
        (with_scales(single(), "scale_weight", &[]), "a.scale_weight has no place"),
        (single().with("a.weight_scale", Dtype::U8, &[192, 2], &[127_u8; 384]), "a.weight_scale is U8"),
        (single().described("a", r#"{"format": "mxfp8"}"#), "must be F8_E8M0 [256, 4]"),
        (single().described("a", r#"{"format": "float8_e4m3fn", "convrot": true}"#), "said to be rotated"),
        (single().with("a.weight", Dtype::F8_E4M3FNUZ, &[1, 16], &[1_u8; 16]), "it is F8_E4M3FNUZ"),
    ] {
        assert_refused(file.convert(&Options::default()), cause);
    }
}

#[test]
fn a_models_own_scales_are_copied_and_leave_the_weight_alone() {
    let plain = quants(Dtype::F8_E4M3, &[4, 256]).0;
    for file in [plain.clone(), with_scales(plain, "weight_scale", &[])] {
        for part in ["scale_shift_table", "logit_scale", "layer_scale_1"] {
            let with = |file| with_scales(file, part, &[2, 4]);
            assert!(with(file.clone()).converted() == with(file.converted()), "{part}");
        }
        let with_cast = |file: Contents| file.with("a.scale", Dtype::F8_E4M3, &[4], &[0x38_u8; 4]);
        assert!(with_cast(file.clone()).converted() == with_cast(file.converted()));
    }
}
