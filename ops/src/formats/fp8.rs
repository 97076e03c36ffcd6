//! The two eight-bit floats of the OCP specification. Each of their numbers is exact in F16, BF16 and F32.

use bytemuck::{Pod, Zeroable};
use half::f16;

/// Four bits of exponent and three of fraction. It has no infinity, and only the largest magnitude is NaN.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct E4m3(pub u8);

/// The upper byte of an F16.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct E5m2(pub u8);

impl E4m3 {
    const NAN: u32 = 0x7f;
    const MAX: f32 = 448.0;
    const MIN_NORMAL: f32 = 1.0 / 64.0;
    /// Between the two exponents' biases, in this type's bit fields.
    const REBIAS: u32 = (127 - 7) << 3;
    /// The bits of an F32's fraction that it lacks.
    const DROPPED: u32 = 20;

    /// Rounds ties to even. Whatever is too large, infinity included, becomes the largest number.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        // From this number on, an F32 counts in the steps of a subnormal.
        const ROUNDER: f32 = 16384.0;
        let magnitude = value.abs().min(Self::MAX);
        let bits = magnitude.to_bits();
        let rounded = (bits + (1 << (Self::DROPPED - 1)) - 1 + (bits >> Self::DROPPED & 1)) >> Self::DROPPED;
        let subnormal = (magnitude + ROUNDER).to_bits() - ROUNDER.to_bits();
        let unsigned =
            if magnitude < Self::MIN_NORMAL { subnormal } else { rounded.wrapping_sub(Self::REBIAS) };
        Self(if value.is_nan() { Self::NAN } else { unsigned | value.to_bits() >> 31 << 7 } as u8)
    }

    /// The value over 256, which is what its fields mean in an F16.
    #[inline(always)]
    pub fn to_small_f16(self) -> f16 {
        // The sign is in the top two bits. The sum has it in the second, unless the fields of a NaN carry into that.
        let bits = (self.0 as i8 as u16) << 7;
        f16::from_bits(bits ^ bits.wrapping_add(0x80) & 0x4000)
    }
}

impl From<E4m3> for f32 {
    /// It has no branch and no table, so that a loop of it is vectorized.
    #[inline(always)]
    fn from(E4m3(byte): E4m3) -> Self {
        let unsigned = u32::from(byte & 0x7f);
        let normal = if unsigned == E4m3::NAN {
            f32::NAN.to_bits()
        } else {
            (unsigned + E4m3::REBIAS) << E4m3::DROPPED
        };
        let subnormal = (f32::from(byte & 0x7f) * (E4m3::MIN_NORMAL / 8.0)).to_bits();
        f32::from_bits(u32::from(byte >> 7) << 31 | if unsigned < 8 { subnormal } else { normal })
    }
}

impl From<E5m2> for f32 {
    fn from(E5m2(byte): E5m2) -> Self {
        f16::from_bits(u16::from(byte) << 8).to_f32_const()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_are_the_specifications() {
        // The largest, the least normal and the least subnormal number, and then -1.
        assert_eq!(
            [0x7e, 0x08, 0x01, 0xb8].map(|byte| f32::from(E4m3(byte))),
            [448.0, 1.0 / 64.0, 1.0 / 512.0, -1.0]
        );
        assert_eq!(
            [0x7b, 0x04, 0x01, 0xbc].map(|byte| f32::from(E5m2(byte))),
            [57344.0, 1.0 / 16384.0, 1.0 / 65536.0, -1.0]
        );
        assert_eq!(f32::from(E5m2(0xfc)), f32::NEG_INFINITY);
        assert!([E4m3(0x7f).into(), E4m3(0xff).into(), E5m2(0x7d).into()].into_iter().all(f32::is_nan));
    }

    #[test]
    fn every_e4m3_is_its_f16_and_takes_the_values_nearest_to_it() {
        for byte in 0..=u8::MAX {
            let (value, small) = (f32::from(E4m3(byte)), E4m3(byte).to_small_f16().to_f32());
            assert!(
                value.to_bits() == (256.0 * small).to_bits() || value.is_nan() && small.is_nan(),
                "{byte:#x}"
            );
            assert_eq!(E4m3::from_f32(value).0, if value.is_nan() { 0x7f } else { byte });
        }
        for byte in 0..0x7e {
            let tie = (f32::from(E4m3(byte)) + f32::from(E4m3(byte + 1))) / 2.0;
            let found = [tie.next_down(), tie, tie.next_up()].map(|value| E4m3::from_f32(value).0);
            assert_eq!(found, [byte, byte + byte % 2, byte + 1]);
        }
        assert_eq!([465.0, f32::NEG_INFINITY].map(|value| E4m3::from_f32(value).0), [0x7e, 0xfe]);
    }
}
