//! The share of an AMD card's peak that a mainloop's instructions allow, and its occupancy. docs/reference/amd.md gives the
//! model and its sources.

use gyre_gpu::arch::{Mma, Target};
use gyre_gpu::ops::dispatch::Geometry;

use super::path::multiplies;
use crate::toolchain::kernel_code::Function;

const LDS_BYTES_PER_CLOCK: u32 = 128;
const QUARTER_RATE: [&str; 9] = [
    "v_exp",
    "v_log",
    "v_rcp",
    "v_rsq",
    "v_sqrt",
    "v_mul_lo_u32",
    "v_mul_hi_u32",
    "v_mad_u64",
    "v_mad_co_u64",
];

/// Of one wavefront, in one turn.
pub struct Counts {
    /// Matrix instructions, or without matrix cores those of dot products.
    pub products: u32,
    pub vector: u32,
    pub lds: u32,
    pub share: f64,
}

/// For each lane.
fn lds_bytes(opcode: &str) -> u32 {
    let bits = ["128", "96", "64"].into_iter().find(|bits| opcode.contains(&format!("_b{bits}")));
    let is_pair = ["read2", "write2", "2addr"].iter().any(|it| opcode.contains(it));
    let is_store = ["write", "store"].iter().any(|it| opcode.contains(it));
    bits.map_or(4, |bits| bits.parse::<u32>().unwrap() / 8) << u32::from(is_pair) << u32::from(is_store)
}

pub fn count(target: &Target, opcodes: &[&str]) -> Counts {
    let caps = target.caps();
    let (vector_clocks, simds_per_cu) = if caps.wave_size == 64 { (4, 4) } else { (1, 2) };
    let is_product = |opcode: &str| multiplies(opcode) && opcode.starts_with("v_dot") == caps.mma.is_none();
    let product_clocks = |opcode: &str| match caps.mma {
        None => vector_clocks,
        Some(Mma::Rdna3 | Mma::Cdna2) => 32,
        Some(Mma::Rdna4) if opcode.contains("iu8") => 8,
        Some(_) => 16,
    };
    let [mut products, mut vector, mut lds, mut busy, mut issue, mut bytes] = [0; 6];
    for &opcode in opcodes {
        if is_product(opcode) {
            products += 1;
            busy += product_clocks(opcode);
            issue += if opcode.starts_with("v_mfma") { vector_clocks } else { product_clocks(opcode) };
        } else if opcode.starts_with("v_") {
            vector += 1;
            // CDNA3 issues no packed F32 instruction beside an MFMA, so it counts as the two that it stands for.
            let is_packed =
                caps.mma == Some(Mma::Cdna3) && opcode.starts_with("v_pk") && opcode.contains("f32");
            let is_slow = QUARTER_RATE.iter().any(|it| opcode.starts_with(it));
            issue += vector_clocks * if is_slow { 4 } else { 1 + u32::from(is_packed) };
        } else if opcode.starts_with("ds_") {
            lds += 1;
            bytes += lds_bytes(opcode) * caps.wave_size * simds_per_cu;
        }
    }
    let clocks = busy.max(issue).max(bytes / LDS_BYTES_PER_CLOCK);
    Counts { products, vector, lds, share: f64::from(busy) / f64::from(clocks) }
}

/// The wavefronts that a SIMD holds. Four SIMDs share their blocks and their LDS: a CU of gfx9, or a pair of RDNA's.
pub fn occupancy(target: &Target, function: &Function, geometry: Geometry) -> f64 {
    let (registers, granule, most, lds_bytes): (u64, u64, u64, u64) =
        match (target.gfx_version(), target.caps().mma) {
            (Some((9, ..)), None) => (256, 4, 10, 64 << 10),
            (Some((9, ..)), Some(_)) => (512, 8, 8, 64 << 10),
            (_, None) => (1024, 16, 16, 128 << 10),
            (_, Some(_)) => (1536, 24, 16, 128 << 10),
        };
    let block_waves = u64::from(geometry.block.div_ceil(target.caps().wave_size));
    let waves = (registers / function.resources["vgpr_count"].next_multiple_of(granule)).min(most);
    let block_bytes = function.resources["group_segment_fixed_size"] + u64::from(geometry.shared_bytes);
    ((4 * waves / block_waves).min(lds_bytes / block_bytes) * block_waves) as f64 / 4.0
}

#[test]
fn vector_instructions_delay_wmma_and_hide_behind_mfma_until_they_fill_it() {
    let share = |target: &str, product, other, others| {
        count(&target.parse().unwrap(), &[vec![product], vec![other; others]].concat()).share
    };
    assert_eq!(share("gfx1201", "v_wmma_i32_16x16x16_iu8", "v_fma_f32", 8), 0.5);
    assert_eq!(share("gfx942", "v_mfma_f32_16x16x16_f16", "v_fma_f32", 3), 1.0);
    assert_eq!(share("gfx942", "v_mfma_f32_16x16x16_f16", "v_fma_f32", 7), 0.5);
    assert_eq!(share("gfx942", "v_mfma_f32_16x16x16_f16", "ds_read_b128", 1), 0.5);
    assert_eq!(share("gfx1030", "v_dot4c_i32_i8", "v_exp_f32", 1), 0.2);
}
