//! Fast, exact inference of quantized models on GPUs and CPUs.
//!
//! Build a [`Graph`], compile it into a [`Program`] for the [`devices`] at hand, and run it many times.
//!
//! ```
//! use gyre::{DType, Graph, Group, Op, Program, Settings, TensorDesc};
//!
//! // An INT8 ConvRot layer from 64 inputs to 2 outputs. Shapes are innermost first.
//! let mut graph = Graph::new();
//! let weights = graph.input(TensorDesc::contiguous(DType::I8, &[64, 2])?);
//! let x = graph.input(TensorDesc::contiguous(DType::F32, &[64, 1])?);
//! let scales = graph.input(TensorDesc::contiguous(DType::F32, &[2])?);
//! let y = graph.apply(Op::MatMulInt8 { group: Some(Group::new(64)?) }, &[weights, x, scales])?;
//! graph.mark_output(y)?;
//!
//! let mut program = Program::compile(&graph, &gyre::devices(&Settings::from_env()?))?;
//! program.write(weights, &[1_i8; 128])?;
//! program.write(scales, &[1.0_f32, 0.5])?;
//! program.write(x, &[127.0_f32; 64])?;
//! program.run()?;
//! assert_eq!(program.read::<f32>(y)?, [8128.0, 4064.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Tensors in your own memory
//!
//! [`Graph::input_in`] puts a tensor in a [`Buffer`], which programs may share. A buffer comes from
//! [`Device::allocate`], or is borrowed: host memory by [`borrow_memory`], and a card's by
//! [`borrow_device_memory`]. [`Graph::apply_over`] writes a result there.
//!
//! ```
//! use gyre::{DType, DeviceKind, Function, Graph, Op, Program, Settings, TensorDesc};
//!
//! let devices = gyre::devices(&Settings::default());
//! let cpu = devices.iter().find(|device| device.info().kind == DeviceKind::Cpu).ok_or("no CPU")?;
//! let mut data = [1.0_f32, 2.0, 3.0];
//! {
//!     // SAFETY: `data` outlives this block, in which nothing else touches it.
//!     let buffer = unsafe { gyre::borrow_memory(data.as_mut_ptr().cast(), size_of_val(&data)) };
//!     let mut graph = Graph::new();
//!     let x = graph.input_in(TensorDesc::contiguous(DType::F32, &[3])?, cpu, &buffer, 0)?;
//!     graph.apply_over(Op::Map(Function::Add), &[x, x], x)?;
//!     let mut program = Program::compile(&graph, &devices)?;
//!     program.run()?;
//!     program.run()?;
//! }
//! assert_eq!(data, [4.0, 8.0, 12.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Asking a device
//!
//! A node that breaks its op's rules is refused as it is added. Of a valid node, [`Device::plan`] says how a device
//! would run it, or why it cannot. This one is causal attention over a cache in pages of 16 rows.
//!
//! ```
//! use std::num::NonZeroUsize;
//!
//! use gyre::{Attention, DType, Graph, Op, Settings, TensorDesc};
//!
//! let mut graph = Graph::new();
//! let queries = graph.input(TensorDesc::contiguous(DType::F32, &[64, 1, 8])?);
//! let cache = graph.input(TensorDesc::contiguous(DType::F16, &[64, 256, 2])?);
//! let pages = graph.input(TensorDesc::contiguous(DType::I32, &[4])?);
//! let op = Op::Attention(Attention { causal: true, page_size: NonZeroUsize::new(16), ..Attention::new(0.125) });
//!
//! let mistake = graph.apply(op, &[queries, cache, cache]).unwrap_err();
//! assert_eq!(mistake.to_string(), "the op takes 4 inputs, not 3");
//! let y = graph.apply(op, &[queries, cache, cache, pages])?;
//! assert_eq!(graph.desc(y)?.shape(), [64, 8, 1, 1]);
//!
//! for device in gyre::devices(&Settings::from_env()?) {
//!     match device.plan(&graph.nodes()[0].signature) {
//!         Ok(plan) => println!("{} runs it with {}", device.info().name, plan.route()),
//!         Err(why) => println!("{} does not: {why}", device.info().name),
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod hardware;
#[doc(hidden)]
pub mod profile;
mod settings;
mod visible;

pub use gyre_cpu::{CpuOptions, Isa, borrow_memory};
pub use gyre_gpu::{GpuOptions, Int8Preference, borrow_device_memory};
pub use gyre_graph::{
    Buffer, Device, DeviceInfo, DeviceKind, Error, Graph, Memory, Node, Placement, Plan, Program, Value,
};
pub use gyre_ops::{
    Attention, Convolution, DType, Function, Group, GroupNorm, Op, Pooling, Recurrence, Reduction, Refusal,
    Resize, Rope, RopeMode, Sampling, Signature, SoftMax, Space, SsmConv, TensorDesc, Timesteps, TopKMask,
    Unary, Unfold, UpdateRule, W4a8, Window, Yarn, attention, convrot, w4a8,
};
pub use hardware::devices;
pub use settings::{BadSetting, Precision, Settings};
#[doc(hidden)]
pub use visible::visible;
