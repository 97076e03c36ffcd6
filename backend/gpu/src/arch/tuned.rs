//! What `gyre tune` has measured on one card. It overrides the tables in `tuning.rs`.

use std::fmt;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;

use gyre_ops::DType;

use super::{Int8Tiling, Tuning};

/// A family of kernels for matmuls of GGUF weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GgufKernel {
    /// The GEMV on tensor cores.
    GemvMma,
    /// The fused GEMV on DP4A, for cards that do not get that one.
    GemvFusedDp4a,
    /// The GEMM that quantizes activations to INT8, on tensor cores or else on DP4A.
    GemmInt8,
    /// The GEMM that dequantizes weights to F16.
    GemmF16,
    /// The DP4A kernels that every card has. They run no fused layer.
    Simt,
}

impl GgufKernel {
    /// Every family.
    pub const ALL: [Self; 5] =
        [Self::GemvMma, Self::GemvFusedDp4a, Self::GemmInt8, Self::GemmF16, Self::Simt];

    /// Its name in reports and in the stored results.
    pub fn name(self) -> &'static str {
        match self {
            Self::GemvMma => "gemv_mma",
            Self::GemvFusedDp4a => "gemv_fused_dp4a",
            Self::GemmInt8 => "gemm_int8",
            Self::GemmF16 => "gemm_f16",
            Self::Simt => "dp4a",
        }
    }

    /// The family whose matmul is in the source file `file`. A prologue has none.
    pub fn of_file(file: &str) -> Option<Self> {
        match file {
            "gemv_mma" => Some(Self::GemvMma),
            "gemv_fused_dp4a" => Some(Self::GemvFusedDp4a),
            "gemm_int8" => Some(Self::GemmInt8),
            "gemm_mma" | "gemm_wgmma" => Some(Self::GemmF16),
            "gemv_dp4a" | "gemm_dp4a" => Some(Self::Simt),
            _ => None,
        }
    }
}

/// The winners that displace the tables' choices. The default has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tuned {
    gguf: Vec<(DType, RangeInclusive<usize>, GgufKernel)>,
    /// Rates in place of those in [`Tuning`], and on the same scale, so that a tiling that is not here keeps its own.
    pub int8_rates: Vec<(Int8Tiling, NonZeroUsize)>,
    /// Whether the BLAS or our own kernel runs the INT8 GEMMs of one dense matrix by at least
    /// [`Self::MIN_BLAS_ROWS`] rows. None leaves that to the route. Where ours beats a BLAS that is the automatic
    /// route, it becomes the route for every layer.
    pub int8_uses_blas: Option<bool>,
}

impl Tuned {
    /// With fewer rows, the weights' traffic and the launches count for more than in the GEMMs that were timed.
    pub const MIN_BLAS_ROWS: usize = 256;

    /// The fastest kernels for `rows` rows of activations by one dense matrix of such weights.
    pub fn gguf_kernel(&self, weights: DType, rows: usize) -> Option<GgufKernel> {
        self.gguf.iter().find(|(dtype, range, _)| *dtype == weights && range.contains(&rows)).map(|it| it.2)
    }

    /// Replaces the choices for any of `rows`. None leaves them to the tables.
    pub fn set_gguf_kernel(
        &mut self,
        weights: DType,
        rows: RangeInclusive<usize>,
        kernel: Option<GgufKernel>,
    ) {
        let overlaps =
            |other: &RangeInclusive<usize>| other.start() <= rows.end() && rows.start() <= other.end();
        self.gguf.retain(|(dtype, other, _)| *dtype != weights || !overlaps(other));
        self.gguf.extend(kernel.map(|kernel| (weights, rows, kernel)));
    }

    /// The measured rate of `tiling`, if there is one.
    pub(crate) fn int8_rate(&self, tiling: Int8Tiling) -> Option<usize> {
        self.int8_rates.iter().find(|(measured, _)| *measured == tiling).map(|(_, rate)| rate.get())
    }

    /// Reads what `Display` wrote for a card with these tables. None unless every line is understood.
    pub(crate) fn parse(text: &str, tables: &Tuning) -> Option<Self> {
        let mut tuned = Self::default();
        for line in text.lines() {
            match *line.split(' ').collect::<Vec<_>>() {
                ["gguf", weights, first, last, kernel] => {
                    let weights = *DType::BLOCKS.iter().find(|it| it.name() == weights)?;
                    let kernel = GgufKernel::ALL.into_iter().find(|it| it.name() == kernel)?;
                    tuned.set_gguf_kernel(weights, first.parse().ok()?..=last.parse().ok()?, Some(kernel));
                }
                ["int8_rate", rate, ref tiling @ ..] => {
                    let mut tilings = tables.int8_tilings.iter().map(|entry| entry.0);
                    let tiling = tilings.find(|it| format!("{it:?}") == tiling.join(" "))?;
                    tuned.int8_rates.push((tiling, rate.parse().ok()?));
                }
                ["int8_uses_blas", answer] => tuned.int8_uses_blas = Some(answer.parse().ok()?),
                _ => return None,
            }
        }
        Some(tuned)
    }
}

/// A line for each choice.
impl fmt::Display for Tuned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (weights, rows, kernel) in &self.gguf {
            writeln!(f, "gguf {weights} {} {} {}", rows.start(), rows.end(), kernel.name())?;
        }
        for (tiling, rate) in &self.int8_rates {
            writeln!(f, "int8_rate {rate} {tiling:?}")?;
        }
        self.int8_uses_blas.map_or(Ok(()), |answer| writeln!(f, "int8_uses_blas {answer}"))
    }
}

#[cfg(test)]
mod tests {
    use gyre_ops::DType::{Q4_K, Q6_K};

    use super::GgufKernel::{GemmF16, Simt};
    use super::*;
    use crate::arch::tuning::H100;

    #[test]
    fn a_choice_covers_its_own_format_and_rows_until_it_is_replaced() {
        let mut tuned = Tuned::default();
        tuned.set_gguf_kernel(Q4_K, 5..=8, Some(Simt));
        tuned.set_gguf_kernel(Q4_K, 9..=16, Some(GemmF16));
        tuned.set_gguf_kernel(Q6_K, 5..=8, None);
        let chosen = |tuned: &Tuned| [4, 5, 8, 9, 17].map(|rows| tuned.gguf_kernel(Q4_K, rows));
        assert_eq!(chosen(&tuned), [None, Some(Simt), Some(Simt), Some(GemmF16), None]);
        assert_eq!(tuned.gguf_kernel(Q6_K, 8), None);
        tuned.set_gguf_kernel(Q4_K, 5..=8, None);
        assert_eq!(chosen(&tuned), [None, None, None, Some(GemmF16), None]);
    }

    #[test]
    fn the_text_is_read_back_whole_or_not_at_all() {
        let int8_rates = H100.int8_tilings.iter().map(|entry| (entry.0, NonZeroUsize::MAX)).collect();
        let mut tuned = Tuned { int8_rates, int8_uses_blas: Some(false), ..Tuned::default() };
        for (&weights, &kernel) in DType::BLOCKS.iter().zip(GgufKernel::ALL.iter().cycle()) {
            tuned.set_gguf_kernel(weights, 65..=usize::MAX, Some(kernel));
        }
        assert_eq!(Tuned::parse(&tuned.to_string(), &H100).as_ref(), Some(&tuned));
        let no_rate = format!("int8_rate 0 {:?}", H100.int8_tilings[0].0);
        for line in ["gguf f16 1 1 dp4a", "gguf q4_K 1 1 other", "int8_rate 9 other", "other 1", &no_rate] {
            assert_eq!(Tuned::parse(&format!("{tuned}{line}\n"), &H100), None, "{line}");
        }
    }
}
