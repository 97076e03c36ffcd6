//! The names of the ISA levels, and the choice among them.

use std::fmt;
use std::str::FromStr;

use super::Simd;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};

/// An ISA level, which the command line calls a SIMD tier. Faster levels compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// Plain Rust, for any processor.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX2 and the 256-bit byte dot product.
    AvxVnni,
    /// AVX-512 and its byte dot product.
    Avx512Vnni,
}

impl Isa {
    /// Every level, slowest first.
    pub const ALL: [Isa; 4] = [Isa::Portable, Isa::Avx2, Isa::AvxVnni, Isa::Avx512Vnni];

    /// The levels that this processor runs, slowest first.
    pub fn available() -> Vec<Isa> {
        Isa::ALL.into_iter().filter(|&isa| IsaLevel::detect(isa).is_some()).collect()
    }

    fn name(self) -> &'static str {
        match self {
            Isa::Portable => "portable",
            Isa::Avx2 => "avx2",
            Isa::AvxVnni => "avx-vnni",
            Isa::Avx512Vnni => "avx512-vnni",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Isa {
    /// A message that lists the right names.
    type Err = String;

    fn from_str(text: &str) -> Result<Isa, String> {
        Isa::ALL.into_iter().find(|isa| isa.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            format!("`{text}` is not a SIMD tier: use one of {}", Isa::ALL.map(Isa::name).join(", "))
        })
    }
}

/// An ISA level that was detected on this processor.
#[derive(Clone, Copy, Debug)]
pub(crate) enum IsaLevel {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512),
}

impl IsaLevel {
    /// The fastest level that is no greater than `cap`.
    pub(crate) fn best(cap: Option<Isa>) -> IsaLevel {
        let allowed = Isa::ALL.into_iter().filter(|&isa| cap.is_none_or(|cap| isa <= cap));
        allowed.rev().find_map(IsaLevel::detect).unwrap_or(IsaLevel::Portable(Portable))
    }

    pub(crate) fn isa(self) -> Isa {
        match self {
            IsaLevel::Portable(_) => Isa::Portable,
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx2(_) => Isa::Avx2,
            #[cfg(target_arch = "x86_64")]
            IsaLevel::AvxVnni(_) => Isa::AvxVnni,
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx512Vnni(_) => Isa::Avx512Vnni,
        }
    }

    /// As [`Simd::enter`], for a kernel without dot products of bytes.
    #[inline(always)]
    pub(crate) fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        with_simd!(self, |simd| simd.floats().enter(kernel))
    }

    fn detect(isa: Isa) -> Option<IsaLevel> {
        match isa {
            Isa::Portable => Some(IsaLevel::Portable(Portable)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Avx2::detect().map(IsaLevel::Avx2),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => Avx2::detect().map(IsaLevel::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni => Avx512::detect().map(IsaLevel::Avx512Vnni),
            #[cfg(not(target_arch = "x86_64"))]
            _ => None,
        }
    }
}

/// Evaluates `$body` with `$simd` bound to the [`Int8Dot`](super::Int8Dot) value inside an [`IsaLevel`].
macro_rules! with_simd {
    ($level:expr, |$simd:ident| $body:expr) => {
        match $level {
            $crate::simd::IsaLevel::Portable($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::IsaLevel::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::IsaLevel::AvxVnni($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::IsaLevel::Avx512Vnni($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

/// Evaluates `$body` with the target features of an [`IsaLevel`] or of a [`Simd`] value, so that its intrinsics are
/// inlined and its plain loops vectorized.
macro_rules! vectorized {
    ($level:expr, $body:expr) => {
        $level.enter(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;
