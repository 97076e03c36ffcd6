//! The kernels' arguments. Each is declared once, in its kernel's source, from which the build makes these twins.
#![allow(dead_code)]

use bytemuck::Pod;

use super::*;
use crate::vendor::driver::TensorMap;

include!(concat!(env!("OUT_DIR"), "/args.rs"));
