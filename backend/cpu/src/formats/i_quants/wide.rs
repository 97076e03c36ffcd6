//! The I-quants whose indices are wider than a byte, where the codebook is read by a load for each entry.
//!
//! In a GEMV, inserting each entry into a vector would take longer than all else. So a stretch of the rows goes through three
//! passes: vector code joins the indices, scalar code replaces each by its entry, and vector code multiplies those.

use super::*;

/// A format with entries of eight values, whose indices have a low byte and some high bits elsewhere.
///
/// # Safety
///
/// Each lane of [`WideIndices::indices`] must be less than the length of [`WideIndices::table`].
pub(super) unsafe trait WideIndices: BlockFormat {
    /// Packed digits.
    fn table() -> &'static [i32];

    /// A lane for each eight values of each segment's sub-block.
    fn indices<'a, S: Simd>(simd: S, sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>) -> S::Vector;

    /// [`BlockFormat::quants`], from the entries of those indices.
    fn quants_of_digits<'a, S: Simd>(
        simd: S,
        sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>,
        digits: S::Vector,
    ) -> [S::Vector; 2];

    /// [`BlockFormat::quants`].
    #[inline(always)]
    fn load_quants<'a, S: Simd>(
        simd: S,
        sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>,
    ) -> [S::Vector; 2] {
        let indices = Self::indices(simd, sub_block);
        let indices: &[u32] = cast_slice(bytes_of(&indices));
        // SAFETY: the trait's terms.
        let digits =
            simd.gather(|lane| unsafe { *Self::table().get_unchecked(reload(&indices[lane]) as usize) });
        Self::quants_of_digits(simd, sub_block, digits)
    }
}

/// Indices below `count`, whose low bytes are in an array at `low`, and whose high bits start the lanes of `high`.
#[inline(always)]
pub(super) fn join_indices<'a, S: Simd, B: Block>(
    simd: S,
    sub_block: &impl Fn(usize) -> SubBlockRef<'a, B>,
    low: usize,
    high: S::Vector,
    count: usize,
) -> S::Vector {
    let low =
        simd.shuffle_bytes(own_bytes::<4, _, _>(simd, sub_block, low), constant!(simd, |byte| byte / 4));
    simd.or(
        simd.and(low, simd.splat(0xff)),
        simd.and(simd.shift_left(high, 8), simd.splat(count as i32 - 256)),
    )
}

/// Few enough for the passes to stay in L1, and enough for one's stores to land before the next loads them.
const STRETCH_BLOCKS: usize = 4;
/// Of a block.
const ENTRIES: usize = 32;

#[inline(always)]
pub(super) fn gemv<S: Int8Dot, B: WideIndices>(
    simd: S,
    rows: [&[B]; GEMV_COLUMNS],
    x_blocks: &[ActivationBlock],
    prefetcher: &mut GemvPrefetcher,
) -> [f32; GEMV_COLUMNS] {
    let (mut acc, mut stretch) = (simd.zero(), [[[0_i32; ENTRIES]; GEMV_COLUMNS]; STRETCH_BLOCKS]);
    for (first, x_blocks) in
        (0..).step_by(STRETCH_BLOCKS).zip(x_blocks.as_chunks::<2>().0.chunks(STRETCH_BLOCKS))
    {
        let stretch = &mut stretch[..x_blocks.len()];
        for (at, entries) in stretch.iter_mut().enumerate() {
            prefetcher.advance(size_of::<B>());
            for (row, entries) in rows.iter().zip(entries) {
                let block = &row[first + at];
                for step in 0..2 * SUB_BLOCKS / S::SEGMENTS {
                    let index = step * S::SEGMENTS;
                    simd.store(
                        B::indices(simd, &|at| SubBlockRef { block, index: index + at }),
                        &mut entries[4 * index..],
                    );
                }
            }
        }
        for entries in stretch.as_flattened_mut() {
            for entry in entries {
                // SAFETY: a reference is valid for writes, and the entry is still an index that the format made.
                unsafe { ptr::write_volatile(entry, *B::table().get_unchecked(*entry as usize)) };
            }
        }
        for (at, (entries, x_blocks)) in stretch.iter().zip(x_blocks).enumerate() {
            let blocks = array(|column| &rows[column][first + at]);
            // Unrolled by hand, so that a sub-block's half of its block is a constant.
            for step in 0..SUB_BLOCKS / S::SEGMENTS {
                acc = add_sub_blocks(simd, acc, blocks, entries, &x_blocks[0], step * S::SEGMENTS);
            }
            for step in 0..SUB_BLOCKS / S::SEGMENTS {
                acc =
                    add_sub_blocks(simd, acc, blocks, entries, &x_blocks[1], SUB_BLOCKS + step * S::SEGMENTS);
            }
        }
    }
    column_sums::<S>(acc)
}

/// Each segment of `acc` takes one of the sub-blocks from `first` on.
#[inline(always)]
fn add_sub_blocks<S: Int8Dot, B: WideIndices>(
    simd: S,
    acc: S::Vector,
    blocks: [&B; GEMV_COLUMNS],
    entries: &[[i32; ENTRIES]; GEMV_COLUMNS],
    x_block: &ActivationBlock,
    first: usize,
) -> S::Vector {
    let sub_block =
        |column: usize, segment: usize| SubBlockRef { block: blocks[column], index: first + segment };
    let mut columns = [[simd.zero(); 2]; GEMV_COLUMNS];
    for (column, dots) in columns.iter_mut().enumerate() {
        let digits = simd.load(&entries[column][4 * first..]);
        let quants = B::quants_of_digits(simd, &|segment| sub_block(column, segment), digits);
        *dots = B::Kind::dot_sub_blocks(simd, quants, x_block, first % SUB_BLOCKS);
    }
    let scales = B::scales(simd, |lane| sub_block(lane % GEMV_COLUMNS, lane / GEMV_COLUMNS));
    B::Kind::add_scaled(simd, acc, columns, &scales, x_block, first % SUB_BLOCKS)
}
