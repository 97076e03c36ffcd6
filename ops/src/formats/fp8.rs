//! The two eight-bit floats of the OCP specification. Each of their numbers is exact in F16, BF16 and F32.

use bytemuck::{Pod, Zeroable};
use half::f16;

/// Four bits of exponent and three of fraction. It has no infinity, and only the largest magnitude is NaN.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct E4m3(u8);

/// The upper byte of an F16.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct E5m2(u8);

/// The value of each byte, as an E4M3 and as an E5M2.
static VALUES: [[f32; 256]; 2] = {
    let (mut values, mut byte) = ([[0.0; 256]; 2], 0_u16);
    while byte < 256 {
        // In an F16's places, the exponent's bias is 8 too large.
        let small = f16::from_bits((byte & 0x80) << 8 | (byte & 0x7f) << 7).to_f32_const();
        values[0][byte as usize] = if byte & 0x7f == 0x7f { f32::NAN } else { small * 256.0 };
        values[1][byte as usize] = f16::from_bits(byte << 8).to_f32_const();
        byte += 1;
    }
    values
};

impl From<E4m3> for f32 {
    fn from(E4m3(byte): E4m3) -> Self {
        VALUES[0][usize::from(byte)]
    }
}

impl From<E5m2> for f32 {
    fn from(E5m2(byte): E5m2) -> Self {
        VALUES[1][usize::from(byte)]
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
}
