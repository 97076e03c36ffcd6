//! GPTQ and AWQ checkpoint tensors to the layout of [`W4a8`]. No weight changes its value.

#[cfg(test)]
mod tests;

use half::{bf16, f16};

use super::{DEFAULT_ZERO_POINT, W4a8};
use crate::{DType, Refusal, TensorDesc};

/// How a checkpoint packs 4-bit values into little-endian 32-bit words. K is inputs, N outputs and G the
/// group; shapes here are outermost first, as in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Packing {
    /// `qweight` is `[K / 8, N]`, and each word of zero points is stored less 0x11111111. The config calls it
    /// `gptq`.
    GptqV1,
    /// The same with zero points stored as they are: `gptq_v2`.
    GptqV2,
    /// `qweight` is `[K, N / 8]`, and a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7.
    AwqGemm,
}

/// A layer's shape, with the settings from the model's `quantization_config`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    /// How the words are packed.
    pub packing: Packing,
    /// K.
    pub inputs: usize,
    /// N, a multiple of 8.
    pub outputs: usize,
    /// 32, 64 or 128, or -1 for one group in each row.
    pub group_size: i64,
    /// Whether the config asks for activation ordering, which is refused.
    pub desc_act: bool,
    /// F16, BF16 or F32.
    pub scale_type: DType,
}

/// The bytes of one weight matrix's tensors, under their names in the checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct PackedTensors<'a> {
    /// The quants.
    pub qweight: &'a [u8],
    /// The zero points, I32 `[K / G, N / 8]`.
    pub qzeros: &'a [u8],
    /// `[K / G, N]`, of either sign.
    pub scales: &'a [u8],
    /// Each input's group, I32 `[K]`, where the checkpoint has it.
    pub g_idx: Option<&'a [u8]>,
}

/// A contiguous tensor with its data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImportedTensor {
    /// Its type and shape.
    pub desc: TensorDesc,
    /// Its values.
    pub bytes: Vec<u8>,
}

/// Weights as [`super::Inputs`] describes them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Imported {
    /// The value for [`W4a8::group`].
    pub group: usize,
    /// The quants.
    pub codes: ImportedTensor,
    /// F16 if the checkpoint's are, and otherwise F32.
    pub scales: ImportedTensor,
    /// None if every one is [`DEFAULT_ZERO_POINT`].
    pub zero_points: Option<ImportedTensor>,
}

/// Why a checkpoint's layer cannot be imported. `expert` is 0 in a dense layer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the message of each variant explains its fields")]
pub enum ImportError {
    #[error("activation ordering (desc_act) is not supported: quantize the model with desc_act off")]
    DescAct,
    #[error(
        "activation ordering (desc_act) is not supported: g_idx of matrix {expert} puts input {input} in group {found}"
    )]
    ScatteredGroups { expert: usize, input: usize, found: i32 },
    #[error("{tensor} of matrix {expert} has {found} bytes, and the layer's shape needs {expected}")]
    Size { tensor: &'static str, expert: usize, expected: usize, found: usize },
    #[error("scale {index} of matrix {expert} is not finite")]
    NotFinite { expert: usize, index: usize },
    #[error(transparent)]
    Refused(#[from] Refusal),
}

/// Values in a packed word.
const WORD: usize = 8;

/// What version 1 takes from a word of zero points. GPTQModel subtracts it whole, so a zero point of 0 borrows
/// from the next. AutoGPTQ subtracts from each, which is the same unless one is 0: it then overwrites the word's
/// later zero points, which no reader can restore.
const GPTQ_V1_OFFSET: u32 = 0x1111_1111;

/// Quants in a sub-block of the target layout.
const SUB_BLOCK: usize = 32;

impl Packing {
    /// The value for `column` in a row of words that are packed along the outputs.
    fn along_outputs(self, row: &[u8], column: usize) -> u8 {
        let position = match self {
            Self::GptqV1 | Self::GptqV2 => column % WORD,
            Self::AwqGemm => column % WORD / 2 + column % 2 * 4,
        };
        word_nibble(row, column / WORD, position)
    }

    fn quant(self, qweight: &[u8], outputs: usize, input: usize, column: usize) -> u8 {
        match self {
            Self::GptqV1 | Self::GptqV2 => {
                word_nibble(qweight, input / WORD * outputs + column, input % WORD)
            }
            Self::AwqGemm => self.along_outputs(&qweight[input * (outputs / 2)..], column),
        }
    }

    fn zero_point(self, qzeros: &[u8], outputs: usize, group: usize, column: usize) -> u8 {
        let stored = u32::from_le_bytes(qzeros.as_chunks().0[(group * outputs + column) / WORD]);
        let word = if self == Self::GptqV1 { stored.wrapping_add(GPTQ_V1_OFFSET) } else { stored };
        self.along_outputs(&word.to_le_bytes(), column % WORD)
    }
}

fn word_nibble(words: &[u8], word: usize, position: usize) -> u8 {
    (words[4 * word + position / 2] >> (4 * (position % 2))) & 0x0f
}

impl Checkpoint {
    /// Converts one matrix for a dense layer, or one for each expert. A tensor that stacks the experts along
    /// its outermost axis is given as its equal parts.
    pub fn import(&self, matrices: &[PackedTensors<'_>]) -> Result<Imported, ImportError> {
        let (stored_group, group) = self.groups()?;
        Refusal::check_parameter(!matrices.is_empty(), "the number of matrices", "at least 1", 0)?;
        let tensor = |dtype, width| TensorDesc::contiguous(dtype, &[width, self.outputs, matrices.len()]);
        let scale_type = if self.scale_type == DType::F16 { DType::F16 } else { DType::F32 };
        let groups = self.inputs / group;
        let descs =
            [tensor(DType::U8, self.inputs / 2)?, tensor(scale_type, groups)?, tensor(DType::U8, groups)?];
        // Nothing is allocated until real tensors have borne the shape out.
        for (expert, matrix) in matrices.iter().enumerate() {
            self.check(expert, matrix, stored_group)?;
        }

        let [mut codes, mut scales, mut zero_points] =
            descs.map(|desc| ImportedTensor { desc, bytes: Vec::with_capacity(desc.span()) });
        for matrix in matrices {
            self.append_quants(matrix.qweight, &mut codes.bytes);
            for column in 0..self.outputs {
                for stored in (0..groups).map(|index| index * group / stored_group) {
                    self.append_scale(matrix.scales, stored * self.outputs + column, &mut scales.bytes);
                    zero_points.bytes.push(self.packing.zero_point(
                        matrix.qzeros,
                        self.outputs,
                        stored,
                        column,
                    ));
                }
            }
        }
        let symmetric = zero_points.bytes.iter().all(|&zero| zero == DEFAULT_ZERO_POINT);
        Ok(Imported { group, codes, scales, zero_points: (!symmetric).then_some(zero_points) })
    }

    /// Checks the settings, and gives the checkpoint's group and ours. They differ for a group that is a whole
    /// row, which becomes several with the same scale.
    fn groups(&self) -> Result<(usize, usize), ImportError> {
        if self.desc_act {
            return Err(ImportError::DescAct);
        }
        if !DType::FLOATS.contains(&self.scale_type) {
            return Err(Refusal::Type { operand: "the scales", found: self.scale_type }.into());
        }
        for (name, size, unit, allowed) in [
            ("the number of outputs", self.outputs, WORD, "a positive multiple of 8"),
            ("the number of inputs", self.inputs, SUB_BLOCK, "a positive multiple of 32"),
        ] {
            Refusal::check_parameter(size > 0 && size.is_multiple_of(unit), name, allowed, size)?;
        }
        let divides = |group: &usize| self.inputs.is_multiple_of(*group);
        match usize::try_from(self.group_size) {
            Err(_) if self.group_size == -1 => {
                Ok((self.inputs, W4a8::GROUPS.into_iter().rfind(divides).unwrap_or(SUB_BLOCK)))
            }
            Ok(group) if W4a8::GROUPS.contains(&group) => {
                Refusal::check_width(self.inputs, group)?;
                Ok((group, group))
            }
            _ => Err(Refusal::parameter("group_size", "32, 64, 128 or -1", self.group_size).into()),
        }
    }

    fn check(
        &self,
        expert: usize,
        matrix: &PackedTensors<'_>,
        stored_group: usize,
    ) -> Result<(), ImportError> {
        let size = |tensor, bytes: &[u8], expected| match bytes.len() {
            found if found == expected => Ok(()),
            found => Err(ImportError::Size { tensor, expert, expected, found }),
        };
        let groups = self.inputs / stored_group * self.outputs;
        size("qweight", matrix.qweight, self.inputs / 2 * self.outputs)?;
        size("qzeros", matrix.qzeros, groups / 2)?;
        size("scales", matrix.scales, groups * self.scale_type.block_bytes())?;
        if let Some(index) = (0..groups).find(|&index| !self.scale(matrix.scales, index).is_finite()) {
            return Err(ImportError::NotFinite { expert, index });
        }
        let Some(g_idx) = matrix.g_idx else { return Ok(()) };
        size("g_idx", g_idx, self.inputs * size_of::<i32>())?;
        let mut groups = g_idx.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes)).enumerate();
        match groups.find(|&(input, found)| usize::try_from(found) != Ok(input / stored_group)) {
            Some((input, found)) => Err(ImportError::ScatteredGroups { expert, input, found }),
            None => Ok(()),
        }
    }

    fn append_quants(&self, qweight: &[u8], quants: &mut Vec<u8>) {
        let start = quants.len();
        quants.resize(start + qweight.len(), 0);
        // Outputs vary fastest in the checkpoint, so this order reads it through once.
        for first in (0..self.inputs).step_by(SUB_BLOCK) {
            for (column, row) in quants[start..].chunks_exact_mut(self.inputs / 2).enumerate() {
                let quant = |at| self.packing.quant(qweight, self.outputs, first + at, column);
                for (at, byte) in row[first / 2..][..SUB_BLOCK / 2].iter_mut().enumerate() {
                    *byte = quant(at) | (quant(at + SUB_BLOCK / 2) << 4);
                }
            }
        }
    }

    fn scale(&self, stored: &[u8], index: usize) -> f32 {
        match self.scale_type {
            DType::F16 => f16::from_le_bytes(stored.as_chunks().0[index]).into(),
            DType::BF16 => bf16::from_le_bytes(stored.as_chunks().0[index]).into(),
            _ => f32::from_le_bytes(stored.as_chunks().0[index]),
        }
    }

    fn append_scale(&self, stored: &[u8], index: usize, scales: &mut Vec<u8>) {
        match self.scale_type {
            DType::F16 => scales.extend(u16::from_le_bytes(stored.as_chunks().0[index]).to_ne_bytes()),
            _ => scales.extend(self.scale(stored, index).to_ne_bytes()),
        }
    }
}
