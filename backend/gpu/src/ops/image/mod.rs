//! Ops of image and diffusion models, other than convolutions and norms.

pub(super) mod resize;
pub(super) mod timesteps;
