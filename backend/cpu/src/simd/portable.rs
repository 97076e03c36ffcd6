//! The tier for any processor: four lanes of plain Rust, shaped so that the compiler can vectorize them.

use bytemuck::cast;
use half::f16;

use super::{Isa, Segment, Simd, array};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

type Lanes = [i32; 4];

#[inline(always)]
fn zip_f32(a: Lanes, b: Lanes, op: impl Fn(f32, f32) -> f32) -> Lanes {
    array(|lane| cast(op(cast(a[lane]), cast(b[lane]))))
}

impl Simd for Portable {
    type Vector = Lanes;

    const REGISTERS: usize = 16;
    const VNNI: bool = false;

    fn isa(self) -> Isa {
        Isa::Portable
    }

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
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
        array(|index| cast(lane(index).to_f32_const()))
    }

    #[inline(always)]
    fn gather_segments(self, segment: impl Fn(usize) -> Segment) -> Lanes {
        cast(segment(0))
    }

    #[inline(always)]
    fn spread(self, words: &[i32]) -> Lanes {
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
        self.gather_f16(|lane| f16::from_bits(a[lane] as u16))
    }

    #[inline(always)]
    fn max_i32(self, a: Lanes, b: Lanes) -> Lanes {
        array(|lane| a[lane].max(b[lane]))
    }

    #[inline(always)]
    fn nibbles(self, bytes: Lanes) -> [Lanes; 2] {
        array(|half| array(|lane| (bytes[lane] >> (4 * half)) & 0x0f0f_0f0f))
    }

    #[inline(always)]
    fn add_i32(self, a: Lanes, b: Lanes) -> Lanes {
        array(|lane| a[lane].wrapping_add(b[lane]))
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
    fn mul_add_f32(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        self.add_f32(self.mul_f32(a, b), c)
    }

    #[inline(always)]
    fn exact_parts(self, bytes: Lanes) -> [Lanes; 2] {
        let pairs: [i16; 8] = cast(bytes);
        cast([pairs.map(|pair| (pair << 8) >> 8), pairs.map(|pair| pair >> 8)])
    }

    #[inline(always)]
    fn dot_exact(self, sums: Lanes, weights: Lanes, codes: Lanes) -> Lanes {
        self.add_i32(sums, self.dot_i16(weights, codes))
    }

    #[inline(always)]
    fn dot_bytes(self, sums: Lanes, weights: Lanes, codes: Lanes) -> Lanes {
        let (weights, codes) = (self.exact_parts(weights), self.exact_parts(codes));
        self.dot_exact(self.dot_exact(sums, weights[0], codes[0]), weights[1], codes[1])
    }

    #[inline(always)]
    fn dot_nibbles(self, sums: Lanes, weights: Lanes, codes: Lanes) -> Lanes {
        self.dot_bytes(sums, weights, codes)
    }
}
