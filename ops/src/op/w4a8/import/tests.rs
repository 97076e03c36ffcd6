//! The importers against data that is packed here a word at a time, and against words written out in full.

use bytemuck::{cast_slice, pod_collect_to_vec};

use super::*;
use crate::formats::nibble;
use crate::w4a8::Inputs;
use crate::{Op, Signature, reference};

const PACKINGS: [Packing; 3] = [Packing::GptqV1, Packing::GptqV2, Packing::AwqGemm];

fn checkpoint(packing: Packing, inputs: usize, outputs: usize, group_size: i64) -> Checkpoint {
    Checkpoint { packing, inputs, outputs, group_size, desc_act: false, scale_type: DType::F16 }
}

fn word_bytes(words: impl IntoIterator<Item = u32>) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

/// A matrix whose values are functions of their position.
struct Matrix {
    layer: Checkpoint,
    seed: usize,
}

impl Matrix {
    fn group(&self) -> usize {
        usize::try_from(self.layer.group_size).unwrap_or(self.layer.inputs)
    }

    fn noise(&self, kind: usize, row: usize, column: usize) -> u32 {
        let key = (((self.seed * 3 + kind) << 40) + (row << 20) + column) as u64;
        ((key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 60) as u32
    }

    /// Exact in every scale type, and of either sign.
    fn scale(&self, group: usize, column: usize) -> f32 {
        (self.noise(2, group, column) as f32 - 7.5) / 64.0
    }

    fn weight(&self, input: usize, column: usize) -> f32 {
        let group = input / self.group();
        let zero = self.noise(1, group, column);
        (self.noise(0, input, column) as f32 - zero as f32) * self.scale(group, column)
    }

    /// `qweight`, `qzeros`, `scales` and `g_idx`.
    fn pack(&self) -> [Vec<u8>; 4] {
        let Checkpoint { packing, inputs, outputs, scale_type, .. } = self.layer;
        let grid =
            |rows, columns| (0..rows).flat_map(move |row| (0..columns).map(move |column| (row, column)));
        let order =
            if packing == Packing::AwqGemm { [0, 2, 4, 6, 1, 3, 5, 7] } else { [0, 1, 2, 3, 4, 5, 6, 7] };
        let word = |values: [u32; 8]| values.iter().rev().fold(0_u32, |word, value| word << 4 | value);
        let zeros_offset = if packing == Packing::GptqV1 { 0x1111_1111 } else { 0 };
        let by_outputs =
            |kind, rows, offset| {
                word_bytes(grid(rows, outputs / 8).map(|(row, at)| {
                    word(order.map(|j| self.noise(kind, row, 8 * at + j))).wrapping_sub(offset)
                }))
            };
        let by_inputs = grid(inputs / 8, outputs)
            .map(|(at, column)| word(order.map(|j| self.noise(0, 8 * at + j, column))));
        let scales = grid(inputs / self.group(), outputs).map(|(group, column)| self.scale(group, column));
        [
            if packing == Packing::AwqGemm { by_outputs(0, inputs, 0) } else { word_bytes(by_inputs) },
            by_outputs(1, inputs / self.group(), zeros_offset),
            match scale_type {
                DType::F16 => scales.flat_map(|scale| f16::from_f32(scale).to_le_bytes()).collect(),
                DType::BF16 => scales.flat_map(|scale| bf16::from_f32(scale).to_le_bytes()).collect(),
                _ => scales.flat_map(f32::to_le_bytes).collect(),
            },
            word_bytes((0..inputs).map(|input| (input / self.group()) as u32)),
        ]
    }
}

fn tensors([qweight, qzeros, scales, g_idx]: &[Vec<u8>; 4]) -> PackedTensors<'_> {
    PackedTensors { qweight, qzeros, scales, g_idx: Some(g_idx) }
}

/// What the reference makes of one-hot rows of 127, as `[input][expert][output]`.
fn probe(imported: &Imported, inputs: usize, experts: usize) -> Vec<f32> {
    let tensor = |dtype, shape: &[usize], bytes: &[u8]| ImportedTensor {
        desc: TensorDesc::contiguous(dtype, shape).unwrap(),
        bytes: bytes.to_vec(),
    };
    let rows: Vec<f32> =
        (0..inputs * inputs).map(|at| if at / inputs == at % inputs { 127.0 } else { 0.0 }).collect();
    let ids: Vec<i32> = (0..experts as i32).cycle().take(experts * inputs).collect();
    let Imported { group, codes, scales, zero_points } = imported.clone();
    let op = Op::W4a8(W4a8 { group, zero_points: zero_points.is_some(), bias: false, experts: experts > 1 });
    let activations = tensor(DType::F32, &[inputs, 1, inputs], cast_slice(&rows));
    let expert_ids = (experts > 1).then(|| tensor(DType::I32, &[experts, inputs], cast_slice(&ids)));
    let operands = Inputs { codes, activations, scales, zero_points, bias: None, expert_ids }.into_vec();

    let descs: Vec<TensorDesc> = operands.iter().map(|operand| operand.desc).collect();
    let result = op.output(&descs, None).unwrap();
    let mut output = vec![0; result.span()];
    let bytes: Vec<&[u8]> = operands.iter().map(|operand| &operand.bytes[..]).collect();
    reference::run(&Signature::new(op, descs, result).unwrap(), &bytes, &mut output);
    pod_collect_to_vec(&output)
}

#[test]
fn imported_layers_multiply_as_the_checkpoint_means() {
    for packing in PACKINGS {
        for (inputs, group_size, group, scale_type, experts) in [
            (96, 32, 32, DType::F16, 1),
            (128, 64, 64, DType::BF16, 3),
            (256, 128, 128, DType::F32, 1),
            (192, -1, 64, DType::F16, 2),
        ] {
            let layer = Checkpoint { scale_type, ..checkpoint(packing, inputs, 24, group_size) };
            let matrices: Vec<Matrix> = (0..experts).map(|seed| Matrix { layer, seed }).collect();
            let packed: Vec<_> = matrices.iter().map(Matrix::pack).collect();
            let imported = layer.import(&packed.iter().map(tensors).collect::<Vec<_>>()).unwrap();
            assert_eq!(imported.group, group);
            for (at, actual) in probe(&imported, inputs, experts).into_iter().enumerate() {
                let expected = 127.0 * matrices[at / 24 % experts].weight(at / 24 / experts, at % 24);
                assert_eq!(actual, expected, "{layer:?}, value {at}");
            }
        }
    }
}

#[test]
fn literal_gptq_words() {
    // Output 1 has the quants 0 to 15 and then 15 down to 0. The other outputs have zeros.
    let column = [0x7654_3210, 0xfedc_ba98, 0x89ab_cdef, 0x0123_4567];
    let qweight = word_bytes(column.into_iter().flat_map(|word| [0, word, 0, 0, 0, 0, 0, 0]));
    let scales = [[0x00, 0x3c], [0x00, 0xb8]].repeat(4).concat();
    let import = |packing, zeros| {
        let matrix =
            PackedTensors { qweight: &qweight, qzeros: &word_bytes([zeros]), scales: &scales, g_idx: None };
        checkpoint(packing, 32, 8, 32).import(&[matrix]).unwrap()
    };

    let imported = import(Packing::GptqV1, 0xf654_3210);
    let row =
        [0xf0, 0xe1, 0xd2, 0xc3, 0xb4, 0xa5, 0x96, 0x87, 0x78, 0x69, 0x5a, 0x4b, 0x3c, 0x2d, 0x1e, 0x0f];
    assert_eq!(imported.codes.bytes, [&[0; 16][..], &row, &[0; 96]].concat());
    assert_eq!(
        pod_collect_to_vec::<u8, f16>(&imported.scales.bytes),
        [1.0, -0.5].map(f16::from_f32).repeat(4)
    );
    assert_eq!(imported.zero_points.unwrap().bytes, [1, 2, 3, 4, 5, 6, 7, 0]);
    // A zero point of 0 has borrowed from the next.
    assert_eq!(import(Packing::GptqV1, 0x4444_76f2).zero_points.unwrap().bytes, [3, 0, 8, 8, 5, 5, 5, 5]);
    assert_eq!(import(Packing::GptqV2, 0xf654_3210).zero_points.unwrap().bytes, [0, 1, 2, 3, 4, 5, 6, 15]);
    assert_eq!(import(Packing::GptqV1, 0x7777_7777).zero_points, None);
    assert_eq!(import(Packing::GptqV2, 0x8888_8888).zero_points, None);
}

#[test]
fn literal_awq_words() {
    // At input 17, output n has the quant n + 1. Its zero point is n + 8.
    let qweight = word_bytes((0..32).map(|input| if input == 17 { 0x8642_7531 } else { 0 }));
    let matrix = PackedTensors {
        qweight: &qweight,
        qzeros: &word_bytes([0xfdb9_eca8]),
        scales: &[0; 16],
        g_idx: None,
    };
    let imported = checkpoint(Packing::AwqGemm, 32, 8, 32).import(&[matrix]).unwrap();
    for at in 0..32 * 8 {
        assert_eq!(
            usize::from(nibble(&imported.codes.bytes, at)),
            if at % 32 == 17 { at / 32 + 1 } else { 0 }
        );
    }
    assert_eq!(imported.zero_points.unwrap().bytes, [8, 9, 10, 11, 12, 13, 14, 15]);
}

#[test]
fn what_cannot_be_imported_is_refused_by_name() {
    let layer = checkpoint(Packing::GptqV2, 64, 8, 32);
    let packed = Matrix { layer, seed: 0 }.pack();
    let good = tensors(&packed);
    let shuffled = word_bytes((0..64).map(|input| input % 2));
    let second = |matrix| layer.import(&[good, matrix]);
    for (result, cause) in [
        (Checkpoint { desc_act: true, ..layer }.import(&[good]), "activation ordering (desc_act)"),
        (
            second(PackedTensors { g_idx: Some(&shuffled), ..good }),
            "(desc_act) is not supported: g_idx of matrix 1",
        ),
        (
            Checkpoint { group_size: 16, ..layer }.import(&[good]),
            "group_size must be 32, 64, 128 or -1, not 16",
        ),
        (Checkpoint { group_size: 0, ..layer }.import(&[good]), "group_size must be"),
        (Checkpoint { group_size: -2, ..layer }.import(&[good]), "group_size must be"),
        (Checkpoint { group_size: 128, ..layer }.import(&[good]), "no multiple of the group size 128"),
        (Checkpoint { inputs: 0, group_size: -1, ..layer }.import(&[good]), "the number of inputs"),
        (Checkpoint { outputs: 12, ..layer }.import(&[good]), "a positive multiple of 8, not 12"),
        (Checkpoint { inputs: 1 << 40, outputs: 1 << 40, ..layer }.import(&[good]), "overflows"),
        (Checkpoint { inputs: 1 << 50, ..layer }.import(&[good]), "qweight of matrix 0 has 256 bytes"),
        (Checkpoint { scale_type: DType::I8, ..layer }.import(&[good]), "the scales cannot have the type i8"),
        (Checkpoint { scale_type: DType::F32, ..layer }.import(&[good]), "scales of matrix 0 has 32 bytes"),
        (second(PackedTensors { qzeros: &[0; 4], ..good }), "qzeros of matrix 1 has 4 bytes"),
        (second(PackedTensors { g_idx: Some(&[0; 4]), ..good }), "g_idx of matrix 1 has 4 bytes"),
        (second(PackedTensors { scales: &[0x7c; 32], ..good }), "scale 0 of matrix 1 is not finite"),
        (layer.import(&[]), "at least 1"),
    ] {
        let message = result.expect_err(cause).to_string();
        assert!(message.contains(cause), "`{message}` lacks `{cause}`");
    }
}
