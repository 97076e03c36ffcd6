//! Every ISA level that this processor has, at several thread counts, against the scalar reference.

mod attention;

mod convolution;
mod convrot;
mod device;
mod elementwise;
mod fused;
mod harness;
mod matmul;
mod moves;
mod w4a8;
