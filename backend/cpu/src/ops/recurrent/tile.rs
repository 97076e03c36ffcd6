//! The part of a head's state that a kernel applies one token to.

use std::marker::PhantomData;
use std::slice;

use super::*;

/// The values of a tile before and after a token, which may be the same memory.
pub(super) struct Tile<'a> {
    old: *const f32,
    new: *mut f32,
    length: usize,
    _borrows: PhantomData<&'a mut [f32]>,
}

impl<'a> Tile<'a> {
    #[inline(always)]
    pub(super) fn in_place(values: &'a mut [f32]) -> Self {
        let (length, new) = (values.len(), values.as_mut_ptr());
        Self { old: new, new, length, _borrows: PhantomData }
    }

    /// Without `old` values, it starts from zeros.
    #[inline(always)]
    pub(super) fn apart(old: Option<&'a [f32]>, new: &'a mut [f32]) -> Self {
        match old {
            Some(old) => Self { old: old[..new.len()].as_ptr(), ..Self::in_place(new) },
            None => {
                new.fill(0.0);
                Self::in_place(new)
            }
        }
    }

    #[inline(always)]
    pub(super) fn length(&self) -> usize {
        self.length
    }

    /// # Safety
    ///
    /// The `lanes` from `at` on lie in the tile.
    #[inline(always)]
    pub(super) unsafe fn old(&self, at: usize, lanes: usize) -> &[f32] {
        // SAFETY: the tile borrows that memory, and writes it only through `&mut self`.
        unsafe { slice::from_raw_parts(self.old.add(at), lanes) }
    }

    /// # Safety
    ///
    /// Likewise.
    #[inline(always)]
    pub(super) unsafe fn new_mut(&mut self, at: usize, lanes: usize) -> &mut [f32] {
        // SAFETY: the tile borrows that memory exclusively.
        unsafe { slice::from_raw_parts_mut(self.new.add(at), lanes) }
    }

    /// Prefetches the old values that lie one tile beyond `range`.
    #[inline(always)]
    pub(super) fn prefetch_next(&self, range: Range<usize>) {
        prefetch(self.old.wrapping_add(self.length + range.start), range.len());
    }
}

/// Transposes `values`, whose rows have this `width`.
pub(super) fn transpose(values: &[f32], width: usize, transposed: &mut [f32]) {
    for (column, line) in transposed.chunks_exact_mut(values.len() / width).enumerate() {
        for (value, row) in line.iter_mut().zip(values.chunks_exact(width)) {
            *value = row[column];
        }
    }
}
