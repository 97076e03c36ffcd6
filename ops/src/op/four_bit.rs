//! Four-bit weights of an INT8 layer. Each stands for an INT8 weight exactly, so the layer's arithmetic is unchanged.

use super::*;
use crate::formats::E4m3;

/// Weights that share a relative scale. The K of four-bit weights is a multiple of it.
pub const GROUP: usize = 16;

/// The INT8 weight that each value of a nibble stands for.
pub type Levels = [i8; 16];

/// Those of [`WeightFormat::Int4`].
pub const INT4_LEVELS: Levels = [0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1];

/// How an INT8 layer stores its weights. Four-bit ones are I8 `[K / 2, N]`, with the even column in the low nibble.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum WeightFormat {
    /// I8 `[K, N]`.
    #[default]
    Int8,
    /// Nibbles in two's complement, as in comfy-kitchen's `convrot_w4a4`.
    Int4,
    /// Nibbles that index a [`Codebook`], as in its `asym_w4a8_int8`.
    Codebook,
}

/// The further inputs of [`WeightFormat::Codebook`], in their order.
#[derive(Clone, Copy, Debug)]
pub struct Codebook<T> {
    /// 16 F32 values.
    pub entries: T,
    /// E4M3 `[K / 16, N]`.
    pub relative_scales: T,
}

/// The levels of a group with that relative scale: each entry's product with it in F32, rounded with ties to even and
/// clamped to -127..=127. A NaN gives 0.
pub fn levels(entries: &[f32], relative_scale: u8) -> Levels {
    let scale = f32::from(E4m3(relative_scale));
    std::array::from_fn(|nibble| (entries[nibble] * scale).round_ties_even().clamp(-127.0, 127.0) as i8)
}

impl WeightFormat {
    /// How many weights a byte holds.
    pub fn per_byte(self) -> usize {
        if self == Self::Int8 { 1 } else { 2 }
    }

    /// Checks `n` rows of `k` weights.
    pub(super) fn check(
        self,
        k: usize,
        n: usize,
        codebook: Option<Codebook<TensorDesc>>,
    ) -> Result<(), Refusal> {
        if self != Self::Int8 {
            Refusal::check_width(k, GROUP)?;
        }
        if let Some(Codebook { entries, relative_scales }) = codebook {
            entries.operand("the codebook").f32_vector(size_of::<Levels>())?;
            let rule = relative_scales.operand("the relative scales").typed(&[DType::F8_E4M3])?;
            rule.shaped([k / GROUP, n, 1, 1])?.contiguous()?;
        }
        Ok(())
    }
}

/// Four-bit weights as INT8, for the reference.
pub(super) fn expand(weights: Tensor<'_>, codebook: Option<Codebook<Tensor<'_>>>) -> Vec<u8> {
    let entries =
        codebook.map(|it| (0..size_of::<Levels>()).map(|at| it.entries.at(at)).collect::<Vec<f32>>());
    let by_scale =
        entries.map(|entries| (0..=u8::MAX).map(|scale| levels(&entries, scale)).collect::<Vec<_>>());
    let groups = weights.bytes[..weights.desc.span()].chunks(GROUP / 2).enumerate();
    let expand = |(group, bytes): (usize, &[u8])| -> [u8; GROUP] {
        let scaled = codebook.zip(by_scale.as_ref());
        let levels =
            scaled.map_or(INT4_LEVELS, |(it, all)| all[usize::from(it.relative_scales.bytes[group])]);
        std::array::from_fn(|at| levels[usize::from(bytes[at / 2] >> (at % 2 * 4) & 15)].cast_unsigned())
    };
    groups.flat_map(expand).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_round_ties_to_even_and_saturate() {
        let mut entries = [0.0; 16];
        entries[..7].copy_from_slice(&[0.25, 0.75, -1.25, 63.9, -64.0, f32::NAN, f32::INFINITY]);
        // That E4M3 is 2.
        assert_eq!(levels(&entries, 0x40)[..7], [0, 2, -2, 127, -127, 0, 127]);
        assert_eq!(levels(&entries, 0x7f), [0; 16]);
    }
}
