//! GGUF models as the input.

use std::fs;

use fastrand::Rng;
use gyre_checkpoint::{Format, Options};
use gyre_ops::DType;
use gyre_ops::formats::encode_values;
use half::{bf16, f16};
use safetensors::Dtype;

use crate::support::{Contents, Converted, assert_refused, convert, to, weights, with_file};

const F32: u32 = 0;
const F16: u32 = 1;
const Q8_0: u32 = 8;
/// Every type with blocks, and its number in a file.
const BLOCKS: &str = "q4_0=2 q4_1=3 q5_0=6 q5_1=7 q8_0=8 q2_K=10 q3_K=11 q4_K=12 q5_K=13 q6_K=14 iq2_xxs=16 iq2_xs=17 \
    iq3_xxs=18 iq1_s=19 iq4_nl=20 iq3_s=21 iq2_s=22 iq4_xs=23 iq1_m=29 tq1_0=34 tq2_0=35 mxfp4=39 nvfp4=40 q1_0=41 q2_0=42";

#[derive(Clone, Default)]
struct Gguf {
    keys: Vec<Vec<u8>>,
    tensors: Vec<Vec<u8>>,
    data: Vec<u8>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Gguf {
    fn key(mut self, key: &str, kind: u32, value: &[u8]) -> Self {
        self.keys.push([&string(key), &kind.to_le_bytes()[..], value].concat());
        self
    }

    fn text(self, key: &str, text: &str) -> Self {
        self.key(key, 8, &string(text))
    }

    fn original_shape(self, tensor: &str, shape: &[i32]) -> Self {
        let array = [&[5, shape.len() as i32, 0], shape].concat();
        self.key(&format!("comfy.gguf.orig_shape.{tensor}"), 9, bytemuck::cast_slice(&array))
    }

    /// `shape` is outermost first.
    fn tensor(mut self, name: &str, shape: &[u64], dtype: u32, bytes: &[u8]) -> Self {
        let mut entry = [string(name), (shape.len() as u32).to_le_bytes().into()].concat();
        entry.extend(shape.iter().rev().flat_map(|extent| extent.to_le_bytes()));
        self.data.resize(self.data.len().next_multiple_of(32), 0);
        entry.extend(dtype.to_le_bytes().into_iter().chain((self.data.len() as u64).to_le_bytes()));
        self.tensors.push(entry);
        self.data.extend(bytes);
        self
    }

    fn q8_0(self, name: &str, shape: &[u64]) -> Self {
        self.tensor(
            name,
            shape,
            Q8_0,
            &encode_values(DType::Q8_0, &weights(shape.iter().product::<u64>() as usize)),
        )
    }

    fn bytes(&self) -> Vec<u8> {
        let counts = [&self.tensors, &self.keys].map(|list| (list.len() as u64).to_le_bytes()).concat();
        let mut bytes =
            [&b"GGUF\x03\0\0\0"[..], &counts, &self.keys.concat(), &self.tensors.concat()].concat();
        bytes.resize(bytes.len().next_multiple_of(32), 0);
        [bytes, self.data.clone()].concat()
    }

    fn convert(&self, options: &Options) -> Result<Converted, String> {
        with_file(&self.bytes(), |path| convert(path, options))
    }

    #[track_caller]
    fn converted(&self) -> Contents {
        self.convert(&Options::default()).unwrap().contents
    }
}

fn decoded(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.block_bytes() * dtype.block_values()];
    dtype.decode(bytes, &mut values);
    values
}

fn narrowed(values: &[f32]) -> Vec<bf16> {
    values.iter().copied().map(bf16::from_f32).collect()
}

#[test]
fn every_type_of_blocks_converts_as_its_values_would() {
    let mut rng = Rng::with_seed(1);
    for dtype in DType::ALL.iter().copied().filter(|dtype| dtype.is_block()) {
        let number = BLOCKS.split(' ').find_map(|it| it.strip_prefix(dtype.name())?.strip_prefix('='));
        // With no high bits, every kind of scale is finite.
        let bytes =
            Vec::from_iter((0..1024 / dtype.block_values() * dtype.block_bytes()).map(|_| rng.u8(..0x70)));
        let (values, number) = (decoded(dtype, &bytes), number.unwrap().parse().unwrap());
        let model = Gguf::default().tensor("a.weight", &[2, 512], number, &bytes);
        let plain = Contents::default().with("a.weight", Dtype::F32, &[2, 512], &values);
        let expected = plain.converted().with("img_in.weight", Dtype::BF16, &[4, 256], &narrowed(&values));
        assert!(
            model.tensor("img_in.weight", &[4, 256], number, &bytes).converted() == expected,
            "{dtype:?}"
        );
    }
}

#[test]
fn comfyui_ggufs_shapes_are_restored_and_other_tensors_are_copied() {
    let (values, halves) = (weights(48), [f16::ONE; 3]);
    let model = (Gguf::default().text("general.architecture", "sdxl").text("tokenizer.ggml.model", "t5"))
        .q8_0("a.weight", &[3, 256])
        .original_shape("a.weight", &[16, 48])
        .q8_0("conv.weight", &[9, 256])
        .original_shape("conv.weight", &[16, 16, 3, 3])
        .tensor("patch_embedding.weight", &[4, 3, 1, 2, 2], F32, bytemuck::cast_slice(&values))
        .tensor("a.bias", &[3], F16, bytemuck::cast_slice(&halves))
        .tensor("steps", &[1], 27, &7_i64.to_le_bytes());
    let rounded = |count| decoded(DType::Q8_0, &encode_values(DType::Q8_0, &weights(count)));
    let mut plain = (Contents::default().with("a.weight", Dtype::F32, &[16, 48], &rounded(768)))
        .with("conv.weight", Dtype::BF16, &[16, 16, 3, 3], &narrowed(&rounded(2304)))
        .with("patch_embedding.weight", Dtype::F32, &[4, 3, 1, 2, 2], &values)
        .with("a.bias", Dtype::F16, &[3], &halves)
        .with("steps", Dtype::I64, &[1], &[7_i64]);
    plain.metadata.insert("general.architecture".into(), "sdxl".into());
    assert_eq!(model.converted(), plain.converted());
}

#[test]
fn a_block_may_straddle_two_chunks_of_rows() {
    // 87,381 rows of 48 values fill a chunk, and end half way through a block.
    let blocks = encode_values(DType::Q8_0, &weights(96));
    let model = |times: usize| {
        (Gguf::default().tensor("a.weight", &[3 * times as u64, 32], Q8_0, &blocks.repeat(times)))
            .original_shape("a.weight", &[2 * times as i32, 48])
            .converted()
    };
    assert!(model(43_700).values::<u8>("a.weight") == model(1).values::<u8>("a.weight").repeat(43_700));
}

#[test]
fn text_encoders_get_their_original_names_unless_rows_may_be_permuted() {
    let model = |architecture, names: &str| {
        let start = Gguf::default().text("general.architecture", architecture);
        let shape = |name: &str| if name.ends_with("norm") { &[64][..] } else { &[2, 64] };
        names.split(' ').fold(start, |model, name| model.q8_0(&format!("{name}.weight"), shape(name)))
    };
    let layers = |model: &Gguf, options: &Options| {
        let out = model.convert(options).unwrap().contents;
        let layers = out.tensors.keys().filter_map(|name| name.strip_suffix(".weight"));
        Vec::from_iter(layers.map(|it| format!("{it}{}", out.format(it).map_or("", |_| "*")))).join(" ")
    };
    let t5 = model("t5encoder", "token_embd enc.blk.0.attn_q enc.blk.0.attn_rel_b enc.blk.0.ffn_gate");
    assert_eq!(
        layers(&t5, &Options::default()),
        "encoder.block.0.layer.0.SelfAttention.q* encoder.block.0.layer.0.SelfAttention.relative_attention_bias \
         encoder.block.0.layer.1.DenseReluDense.wi_0* shared"
    );
    let names = "blk.0.attn_output blk.0.attn_q blk.0.attn_q_norm blk.0.ffn_gate_inp output token_embd";
    assert_eq!(
        layers(&model("qwen3", names), &to(Format::W4A8)),
        "lm_head model.embed_tokens model.layers.0.ffn_gate_inp model.layers.0.self_attn.o_proj* \
         model.layers.0.self_attn.q_norm model.layers.0.self_attn.q_proj*"
    );
    let kept = "blk.0.attn_output* blk.0.attn_q* blk.0.attn_q_norm blk.0.ffn_gate_inp output token_embd";
    assert_eq!(layers(&model("llama", names), &Options::default()), kept);
    assert_eq!(layers(&model("qwen3", names), &Options { keep_names: true, ..Options::default() }), kept);
}

#[test]
fn a_split_model_is_read_whole_from_any_of_its_files() {
    let folder = tempfile::tempdir().unwrap();
    let files = [1, 2].map(|index| folder.path().join(format!("m-0000{index}-of-00002.gguf")));
    let start = Gguf::default().key("split.count", 2, &2_u16.to_le_bytes());
    fs::write(&files[1], start.clone().q8_0("b.weight", &[3, 32]).bytes()).unwrap();
    assert_refused(convert(&files[1], &Options::default()), "m-00001-of-00002.gguf is missing");
    fs::write(&files[0], start.q8_0("a.weight", &[2, 64]).bytes()).unwrap();
    let whole = Gguf::default().q8_0("a.weight", &[2, 64]).q8_0("b.weight", &[3, 32]);
    assert_eq!(convert(&files[1], &Options::default()).unwrap().contents, whole.converted());
}

#[test]
fn what_is_damaged_or_cannot_be_decoded_is_named() {
    let sound = || Gguf::default().q8_0("a.weight", &[2, 32]);
    let not_finite = [&f16::NAN.to_le_bytes()[..], &[1; 32]].concat();
    for (model, cause) in [
        (sound().tensor("b", &[256], 15, &[0; 292]), "b is of q8_K, which gyre cannot decode"),
        (sound().tensor("b", &[4], 28, &[0; 31]), "b is cut short"),
        (sound().tensor("b", &[1 << 40, 1 << 40, 0], F32, &[]), "b has the impossible shape"),
        (sound().q8_0("a.weight", &[1, 32]), "a.weight is given twice"),
        (sound().q8_0("__metadata__", &[32]), "a tensor is named __metadata__"),
        (sound().original_shape("a.weight", &[3, 32]), "a.weight has 64 values"),
        (sound().original_shape("a.weight", &[-2, -32]), "a.weight has the impossible shape"),
        (sound().text("comfy.gguf.orig_shape.a.weight", "2x32"), "is not an array of integers"),
        (sound().tensor("a.scale", &[1], F32, &[0; 4]), "a.scale has no place in its format"),
        (sound().tensor("b.weight", &[1, 32], Q8_0, &not_finite), "b.weight: row 0 is not finite"),
        (sound().tensor("img_in.weight", &[1, 32], Q8_0, &not_finite), "img_in.weight holds NaN"),
        (Gguf::default().q8_0("img_in.weight", &[1, 32]), "no layer to convert"),
        (Gguf::default(), "it holds no weights"),
    ] {
        assert_refused(model.convert(&Options::default()), cause);
    }
    let whole = sound().text("general.name", "a").original_shape("a.weight", &[1, 64]).bytes();
    for length in 4..whole.len() {
        assert_refused(with_file(&whole[..length], |path| convert(path, &Options::default())), "cut short");
    }
    let mut rng = Rng::with_seed(2);
    for _ in 0..300 {
        let mut bytes = whole.clone();
        bytes[rng.usize(4..whole.len())] = [0, 1, 0x80, 0xff, rng.u8(..)][rng.usize(..5)];
        if let Ok(converted) = with_file(&bytes, |path| convert(path, &Options::default())) {
            assert_eq!(converted.contents.converted(), converted.contents, "what is written must be sound");
        }
    }
}
