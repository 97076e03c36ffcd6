//! The ops with a sliding window: convolutions, as one op or around a matmul, and pooling.

pub(super) mod col2im;
pub(super) mod depthwise;
pub(super) mod im2col;
pub(super) mod implicit_gemm;
