//! A step's memory, for kernels whose threads write scattered parts of an output that may also be an input.

use std::marker::PhantomData;
use std::slice;

use super::*;

/// Every access is checked against its tensor's span.
pub(crate) struct SharedOperands<'a> {
    /// An input that is the output itself is empty here.
    inputs: &'a [&'a [u8]],
    output: *mut u8,
    output_bytes: usize,
    _borrows_output: PhantomData<&'a mut [u8]>,
}

// SAFETY: the output is reached only through unsafe methods, whose callers keep the threads apart.
unsafe impl Sync for SharedOperands<'_> {}

impl<'a> SharedOperands<'a> {
    pub(crate) fn new(inputs: &'a [&'a [u8]], output: &'a mut [u8]) -> Self {
        SharedOperands {
            inputs,
            output: output.as_mut_ptr(),
            output_bytes: output.len(),
            _borrows_output: PhantomData,
        }
    }

    /// Whether input `index` is the output itself.
    #[inline]
    pub(crate) fn is_output(&self, index: usize) -> bool {
        self.inputs[index].is_empty()
    }

    /// The whole of an input that the op may not overwrite.
    #[inline]
    pub(crate) fn input(&self, index: usize) -> &'a [u8] {
        self.inputs[index]
    }

    /// # Safety
    ///
    /// If the input is the output, nothing writes `bytes` while the result is in use.
    #[inline]
    pub(crate) unsafe fn read(&self, index: usize, bytes: Range<usize>) -> &[u8] {
        match self.inputs[index] {
            // SAFETY: the range is checked, and the caller keeps writers out.
            [] => unsafe { slice::from_raw_parts(self.checked(&bytes), bytes.len()) },
            input => &input[bytes],
        }
    }

    /// # Safety
    ///
    /// Nothing else reads or writes `bytes` of the output while the result is in use.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "the caller promises exclusive use")]
    pub(crate) unsafe fn write(&self, bytes: Range<usize>) -> &mut [u8] {
        // SAFETY: the range is checked, and the caller keeps others out.
        unsafe { slice::from_raw_parts_mut(self.checked(&bytes), bytes.len()) }
    }

    #[inline]
    fn checked(&self, bytes: &Range<usize>) -> *mut u8 {
        assert!(bytes.start <= bytes.end && bytes.end <= self.output_bytes, "an access leaves the output");
        self.output.wrapping_add(bytes.start)
    }
}
