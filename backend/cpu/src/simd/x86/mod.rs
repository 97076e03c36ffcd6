//! The x86-64 ISA levels.

mod avx2;
mod avx512;

use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};

pub(crate) use avx2::Avx2;
pub(crate) use avx512::Avx512;

/// Prefetches the cache line at `address`, which need not be valid, into L1.
#[inline(always)]
pub(crate) fn prefetch_l1(address: *const u8) {
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// The same into L2.
#[inline(always)]
pub(crate) fn prefetch_l2(address: *const u8) {
    // SAFETY: as above.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}

/// [`super::methods`] whose bodies are intrinsics that touch no memory.
macro_rules! intrinsics {
    ($($name:ident $operands:tt $(-> $result:ty)? = $body:expr;)*) => {
        // SAFETY: `self` proves that the processor has the instructions.
        methods! { $($name $operands $(-> $result)? = unsafe { $body };)* }
    };
}
use intrinsics;

/// Defines `detect` and `enter` from one list of features, so that they cannot disagree.
macro_rules! features {
    ($module:ident: $($feature:tt),*) => {
        mod $module {
            pub(super) fn detect() -> bool {
                $(is_x86_feature_detected!($feature))&&*
            }

            /// A method of the kernel's closure, because that is compiled with the kernel's module. A function would
            /// put all of an ISA level's kernels in one codegen unit, which any change rebuilds whole.
            pub(super) trait Kernel<R> {
                /// # Safety
                ///
                /// `detect` must have passed.
                unsafe fn enter(self) -> R;
            }

            impl<R, F: FnOnce() -> R> Kernel<R> for F {
                #[inline(never)]
                $(#[target_feature(enable = $feature)])*
                unsafe fn enter(self) -> R {
                    // Only a local that needs it makes the compiler align the stack, and so the vectors that it spills.
                    let line = std::mem::MaybeUninit::<std::arch::x86_64::__m512i>::uninit();
                    // SAFETY: there is no instruction.
                    unsafe { std::arch::asm!("/* {} */", in(reg) line.as_ptr().addr(), options(nomem, nostack, preserves_flags)) };
                    self()
                }
            }
        }
    };
}
use features;
