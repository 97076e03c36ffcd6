//! The ISA level for any processor: four lanes of plain Rust, shaped so that the compiler can vectorize them.

use bytemuck::cast;
use half::f16;

use super::{Int8Dot, Segment, Simd, array};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

/// Stands in where no prefetch instruction is known.
#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub(crate) fn prefetch(_address: *const u8) {}

/// A method of the kernel's closure, so that it is compiled with the kernel's module, as on the other levels.
trait Kernel<R>: FnOnce() -> R + Sized {
    #[inline(never)]
    fn call_outlined(self) -> R {
        self()
    }
}

impl<R, F: FnOnce() -> R> Kernel<R> for F {}

type Lanes = [i32; 4];

#[inline(always)]
fn zip_f32(a: Lanes, b: Lanes, op: impl Fn(f32, f32) -> f32) -> Lanes {
    array(|lane| cast(op(cast(a[lane]), cast(b[lane]))))
}

/// The F16 in each lane's low half as F32, without a branch.
#[inline]
fn widen_f16(lanes: Lanes) -> Lanes {
    const REBIAS: u32 = (127 - 15) << 23;
    const SUBNORMAL_STEP: f32 = 1.0 / (1 << 24) as f32;
    array(|lane| {
        let (sign, magnitude) = (lanes[lane] as u32 & 0x8000, lanes[lane] & 0x7fff);
        let subnormal = (magnitude as f32 * SUBNORMAL_STEP).to_bits();
        let normal =
            ((magnitude as u32) << 13).wrapping_add(if magnitude < 0x7c00 { REBIAS } else { 2 * REBIAS });
        (sign << 16 | if magnitude < 0x0400 { subnormal } else { normal }) as i32
    })
}

impl Simd for Portable {
    type Vector = Lanes;
    type Floats = Self;

    const REGISTERS: usize = 16;

    fn floats(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel.call_outlined()
    }

    #[inline(always)]
    fn splat(self, bits: i32) -> Lanes {
        [bits; 4]
    }

    #[inline(always)]
    fn gather(self, lane: impl Fn(usize) -> i32) -> Lanes {
        array(lane)
    }

    #[inline(always)]
    fn gather_f16(self, lane: impl Fn(usize) -> f16) -> Lanes {
        self.f16_to_f32(array(|index| lane(index).to_bits().into()))
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16]) -> Lanes {
        self.gather_f16(|lane| values[lane])
    }

    #[inline(always)]
    fn gather_segments(self, segment: impl Fn(usize) -> Segment) -> Lanes {
        cast(segment(0))
    }

    #[inline(always)]
    fn splat_segments(self, words: &[i32]) -> Lanes {
        [words[0]; 4]
    }

    #[inline(always)]
    fn transpose(self, rows: [Lanes; 4]) -> [Lanes; 4] {
        array(|column| array(|row| rows[row][column]))
    }

    #[inline(always)]
    fn xor(self, a: Lanes, b: Lanes) -> Lanes {
        array(|lane| a[lane] ^ b[lane])
    }

    #[inline(always)]
    fn and(self, a: Lanes, b: Lanes) -> Lanes {
        array(|lane| a[lane] & b[lane])
    }

    #[inline(always)]
    fn or(self, a: Lanes, b: Lanes) -> Lanes {
        array(|lane| a[lane] | b[lane])
    }

    #[inline(always)]
    fn shift_left(self, a: Lanes, count: i32) -> Lanes {
        array(|lane| a[lane] << count)
    }

    #[inline(always)]
    fn shift_right(self, a: Lanes, counts: Lanes) -> Lanes {
        array(|lane| (a[lane] as u32).unbounded_shr(counts[lane] as u32) as i32)
    }

    #[inline(always)]
    fn shuffle_bytes(self, table: Lanes, indices: Lanes) -> Lanes {
        let (table, indices): (Segment, Segment) = (cast(table), cast(indices));
        cast::<Segment, _>(array(|at| table[usize::from(indices[at] % 16)]))
    }

    #[inline(always)]
    fn equal_bytes(self, a: Lanes, b: Lanes) -> Lanes {
        let (a, b): (Segment, Segment) = (cast(a), cast(b));
        cast::<Segment, _>(array(|at| if a[at] == b[at] { 0xff } else { 0 }))
    }

    #[inline(always)]
    fn f16_to_f32(self, a: Lanes) -> Lanes {
        widen_f16(a)
    }

    #[inline(always)]
    fn max_i32(self, a: Lanes, b: Lanes) -> Lanes {
        array(|lane| a[lane].max(b[lane]))
    }

    #[inline(always)]
    fn add_i32(self, a: Lanes, b: Lanes) -> Lanes {
        array(|lane| a[lane].wrapping_add(b[lane]))
    }

    #[inline(always)]
    fn add_pairs(self, a: Lanes, b: Lanes) -> Lanes {
        self.add_i32([a[0], a[2], b[0], b[2]], [a[1], a[3], b[1], b[3]])
    }

    #[inline(always)]
    fn add_small_pairs(self, a: Lanes, b: Lanes) -> Lanes {
        self.add_pairs(a, b)
    }

    #[inline(always)]
    fn pack_i8(self, vectors: [Lanes; 4]) -> Lanes {
        cast::<[i8; 16], _>(array(|at| vectors[at / 4][at % 4].clamp(-128, 127) as i8))
    }

    #[inline(always)]
    fn min_i32(self, a: Lanes, b: Lanes) -> Lanes {
        array(|lane| a[lane].min(b[lane]))
    }

    #[inline(always)]
    fn dot_i16(self, a: Lanes, b: Lanes) -> Lanes {
        let low = |lane: i32| i32::from(lane as i16);
        array(|lane| (low(a[lane]) * low(b[lane])).wrapping_add((a[lane] >> 16) * (b[lane] >> 16)))
    }

    #[inline(always)]
    fn i32_to_f32(self, a: Lanes) -> Lanes {
        a.map(|lane| cast(lane as f32))
    }

    #[inline(always)]
    fn add_f32(self, a: Lanes, b: Lanes) -> Lanes {
        zip_f32(a, b, |a, b| a + b)
    }

    #[inline(always)]
    fn sub_f32(self, a: Lanes, b: Lanes) -> Lanes {
        zip_f32(a, b, |a, b| a - b)
    }

    #[inline(always)]
    fn mul_f32(self, a: Lanes, b: Lanes) -> Lanes {
        zip_f32(a, b, |a, b| a * b)
    }

    #[inline(always)]
    fn div_f32(self, a: Lanes, b: Lanes) -> Lanes {
        zip_f32(a, b, |a, b| a / b)
    }

    #[inline(always)]
    fn mul_add_f32(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        self.add_f32(self.mul_f32(a, b), c)
    }
}

/// Signed by signed bytes with 32-bit accumulators, as a level for Arm would have them.
impl Int8Dot for Portable {
    const HAS_DOT_INSTRUCTION: bool = false;

    #[inline(always)]
    fn exact_parts(self, bytes: Lanes) -> [Lanes; 2] {
        let pairs: [i16; 8] = cast(bytes);
        cast([pairs.map(|pair| (pair << 8) >> 8), pairs.map(|pair| pair >> 8)])
    }

    #[inline(always)]
    fn dot_signed(self, acc: Lanes, weights: Lanes, activations: Lanes) -> Lanes {
        let (weights, activations) = (self.exact_parts(weights), self.exact_parts(activations));
        self.dot_exact(self.dot_exact(acc, weights[0], activations[0]), weights[1], activations[1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_to_its_value() {
        for bits in 0..=u16::MAX {
            let (found, expected) =
                (cast::<_, f32>(widen_f16([bits.into(); 4])[0]), f16::from_bits(bits).to_f32());
            assert!(
                found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(),
                "{bits:#x}"
            );
        }
    }
}
