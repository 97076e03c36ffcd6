//! The limits that planners keep. Kernels count rows and columns in 32 bits and addresses in 64, and scratch is
//! bounded, so a tall operand runs in several passes.

use std::ops::Range;

use super::*;

/// The most that one pass keeps of quantized activations. It holds a 1024 x 1024 diffusion step's widest.
pub(super) const ACTIVATION_BYTES: usize = 96 << 20;
/// With these two, no grid passes the limits of either vendor for tensors that fit a card.
pub(super) const MAX_PASS_ROWS: usize = 1 << 20;
pub(super) const MAX_WIDTH: usize = 1 << 24;
/// A pass that is not the last has a multiple of this many rows, so that no tile is cut short.
pub(super) const PASS_GRANULE: usize = 256;

/// How many rows one pass takes, if each needs `row_bytes` of scratch. Passes come out about equally tall.
pub(super) fn pass_rows(rows: usize, row_bytes: usize) -> usize {
    let fitting = (ACTIVATION_BYTES / row_bytes.max(1)).clamp(1, MAX_PASS_ROWS);
    if rows <= fitting {
        return rows;
    }
    let granule = if fitting >= PASS_GRANULE { PASS_GRANULE } else { 1 };
    rows.div_ceil(rows.div_ceil(fitting / granule * granule)).next_multiple_of(granule)
}

pub(super) fn passes(rows: usize, pass_rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(pass_rows).map(move |start| start..rows.min(start + pass_rows))
}

pub(super) fn check_width(what: &'static str, found: usize) -> Result<(), Refusal> {
    check_limits([(what, found, MAX_WIDTH)])
}

/// Each is what is counted, its count, and the most that it may be.
pub(super) fn check_limits<const N: usize>(limits: [(&'static str, usize, usize); N]) -> Result<(), Refusal> {
    let passed = limits.into_iter().find(|&(_, found, limit)| found > limit);
    passed.map_or(Ok(()), |(what, found, limit)| Err(Refusal::TooLarge { what, found, limit }))
}

pub(super) fn is_fully_aligned(desc: &TensorDesc) -> bool {
    desc.alignment() == TensorDesc::FULL_ALIGNMENT
}

/// A count that planning has bounded, as kernels take it.
pub(super) fn count(value: usize) -> u32 {
    u32::try_from(value).expect("planners bound each count that a kernel gets")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passes_are_even_and_bounded() {
        assert_eq!(pass_rows(8104, 10240), 8104);
        assert_eq!(pass_rows(75600, 5120), 18944);
        assert_eq!(pass_rows(3 << 20, 0), MAX_PASS_ROWS);
        assert_eq!(pass_rows(10, 40 << 20), 2);
        assert_eq!(passes(5, 2).collect::<Vec<_>>(), [0..2, 2..4, 4..5]);
    }
}
