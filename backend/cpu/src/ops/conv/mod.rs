//! Convolution, as one op or as the im2col before a matmul.

pub(super) mod im2col;
pub(super) mod implicit_gemm;
