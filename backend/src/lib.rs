//! Fast, exact inference of quantized models on GPUs and CPUs.
