//! The memory plan: offsets in one buffer for tensors whose lifetimes are known.

use std::collections::BTreeMap;

use crate::BUFFER_ALIGNMENT;

/// Hands out aligned offsets, and reuses the ones that come back. Sizes saturate, so that an absurd plan
/// ends as a failed allocation.
#[derive(Default)]
pub struct Arena {
    /// Offset and length of each gap. No two touch.
    gaps: BTreeMap<usize, usize>,
    size: usize,
}

fn padded(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(BUFFER_ALIGNMENT).unwrap_or(usize::MAX)
}

impl Arena {
    /// The size that the buffer needs.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Takes the smallest gap that fits, or else grows the buffer.
    pub fn take(&mut self, bytes: usize) -> usize {
        let bytes = padded(bytes);
        let mut gaps = self.gaps.iter().map(|(&offset, &length)| (offset, length));
        let fitting = gaps.clone().filter(|&(_, length)| length >= bytes).min_by_key(|&(_, length)| length);
        let trailing =
            gaps.next_back().filter(|&(offset, length)| offset.saturating_add(length) == self.size);
        let (offset, length) = fitting.or(trailing).unwrap_or((self.size, 0));
        self.gaps.remove(&offset);
        if length > bytes {
            self.gaps.insert(offset + bytes, length - bytes);
        }
        self.size = self.size.max(offset.saturating_add(bytes));
        offset
    }

    /// Gives back what [`Self::take`] gave for `bytes`.
    pub fn release(&mut self, mut offset: usize, bytes: usize) {
        let mut end = offset.saturating_add(padded(bytes));
        if end == offset {
            return;
        }
        end = end.saturating_add(self.gaps.remove(&end).unwrap_or(0));
        if let Some((&before, &length)) = self.gaps.range(..offset).next_back()
            && before + length == offset
        {
            offset = before;
        }
        self.gaps.insert(offset, end - offset);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_gaps_merge_and_are_reused() {
        let mut arena = Arena::default();
        let [a, b, c, d] = [1, 256, 300, 10].map(|bytes| arena.take(bytes));
        assert_eq!([a, b, c, d, arena.size()], [0, 256, 512, 1024, 1280]);
        arena.release(a, 1);
        arena.release(c, 300);
        arena.release(b, 256);
        assert_eq!((arena.take(1000), arena.size()), (0, 1280));
    }

    #[test]
    fn a_gap_at_the_end_is_extended() {
        let mut arena = Arena::default();
        let [_, last] = [256, 256].map(|bytes| arena.take(bytes));
        arena.release(last, 256);
        assert_eq!((arena.take(1024), arena.size()), (256, 1280));
    }
}
