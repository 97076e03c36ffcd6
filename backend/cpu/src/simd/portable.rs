//! The ISA level for any processor: four lanes of plain Rust, shaped so that the compiler can vectorize them.

use bytemuck::cast;
use half::f16;

use super::{Int8Dot, Segment, Simd, array, methods};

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
    const HAS_FMA: bool = false;

    fn floats(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel.call_outlined()
    }

    methods! {
        #[inline]
        splat(bits: i32) = [bits; 4];
        gather(lane: impl Fn(usize) -> i32) = array(lane);
        gather_f16(lane: impl Fn(usize) -> f16) =
            Portable.f16_to_f32(array(|index| lane(index).to_bits().into()));
        load_f16(values: &[f16]) = Portable.gather_f16(|lane| values[lane]);
        gather_segments(segment: impl Fn(usize) -> Segment) = cast(segment(0));
        splat_segments(words: &[i32]) = [words[0]; 4];
        transpose(rows: [Lanes; 4]) -> [Lanes; 4] = array(|column| array(|row| rows[row][column]));
        interleave(rows: [Lanes; 2]) -> [Lanes; 2] = array(|half| array(|lane| rows[lane % 2][2 * half + lane / 2]));
        xor(a, b) = array(|lane| a[lane] ^ b[lane]);
        and(a, b) = array(|lane| a[lane] & b[lane]);
        or(a, b) = array(|lane| a[lane] | b[lane]);
        shift_left(a, count: i32) = array(|lane| a[lane] << count);
        shift_right(a, counts) = array(|lane| (a[lane] as u32).unbounded_shr(counts[lane] as u32) as i32);
        shuffle_bytes(table, indices) = {
            let (table, indices): (Segment, Segment) = (cast(table), cast(indices));
            cast::<Segment, _>(array(|at| table[usize::from(indices[at] % 16)]))
        };
        equal_bytes(a, b) = {
            let (a, b): (Segment, Segment) = (cast(a), cast(b));
            cast::<Segment, _>(array(|at| if a[at] == b[at] { 0xff } else { 0 }))
        };
        f16_to_f32(a) = widen_f16(a);
        max_i32(a, b) = array(|lane| a[lane].max(b[lane]));
        add_i32(a, b) = array(|lane| a[lane].wrapping_add(b[lane]));
        mul_i32(a, b) = array(|lane| a[lane].wrapping_mul(b[lane]));
        add_pairs(a, b) = Portable.add_i32([a[0], a[2], b[0], b[2]], [a[1], a[3], b[1], b[3]]);
        add_small_pairs(a, b) = Portable.add_pairs(a, b);
        pack_i8(vectors: [Lanes; 4]) =
            cast::<[i8; 16], _>(array(|at| vectors[at / 4][at % 4].clamp(-128, 127) as i8));
        min_i32(a, b) = array(|lane| a[lane].min(b[lane]));
        dot_i16(a, b) = {
            let low = |lane: i32| i32::from(lane as i16);
            array(|lane| (low(a[lane]) * low(b[lane])).wrapping_add((a[lane] >> 16) * (b[lane] >> 16)))
        };
        mul_u16(a, b) -> [Lanes; 2] = {
            let (a, b): ([u16; 8], [u16; 8]) = (cast(a), cast(b));
            let bits = |shift: u32| array::<_, 8>(|at| ((u32::from(a[at]) * u32::from(b[at])) >> shift) as u16);
            cast([bits(0), bits(16)])
        };
        i32_to_f32(a) = a.map(|lane| cast(lane as f32));
        add_f32(a, b) = zip_f32(a, b, |a, b| a + b);
        sub_f32(a, b) = zip_f32(a, b, |a, b| a - b);
        mul_f32(a, b) = zip_f32(a, b, |a, b| a * b);
        div_f32(a, b) = zip_f32(a, b, |a, b| a / b);
        mul_add_f32(a, b, c) = Portable.add_f32(Portable.mul_f32(a, b), c);
    }
}

/// Signed by signed bytes with 32-bit accumulators, as a level for Arm would have them.
impl Int8Dot for Portable {
    type Base = Self;

    const HAS_DOT_INSTRUCTION: bool = false;

    fn base(self) -> Self {
        self
    }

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
