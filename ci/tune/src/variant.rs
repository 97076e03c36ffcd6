//! From a variant's text to a launcher.

use anyhow::{Context, Result, bail};
use gyre_gpu::arch::DeviceProps;
use gyre_gpu::arch::{Int8Kernel, Int8Tiling};
use gyre_gpu::jit::Kernel;
use gyre_gpu::ops::matmul::int8::gemm::Gemm;
use gyre_gpu::ops::matmul::int8::quantize::{self, Quantizer};
use gyre_gpu::ops::matmul::{int8, simt};
use gyre_gpu::ops::{self, Launcher};
use gyre_ops::{Op, Signature};

pub struct Variant {
    pub text: String,
    pub launcher: Box<dyn Launcher>,
}

pub fn numbers<T: std::str::FromStr>(text: &str) -> Result<Vec<T>> {
    text.split_whitespace()
        .map(|word| word.parse().ok().with_context(|| format!("`{word}` is no number")))
        .collect()
}

/// Sets each `NAME=VALUE` of `macros`, which lets an experiment in a kernel's source be switched on.
fn define(kernel: &mut Kernel, macros: &str) -> Result<()> {
    for setting in macros.split_whitespace() {
        let (name, value) = setting.split_once('=').context("a macro is NAME=VALUE")?;
        kernel.defines.retain(|(other, _)| *other != name);
        kernel.defines.push((name.to_owned().leak(), value.parse()?));
    }
    Ok(())
}

impl Variant {
    /// `text` is `KERNEL NUMBER... [, MACRO...]`, or `shipped` for what the planner chooses.
    pub fn parse(props: &DeviceProps, signature: &Signature, text: &str) -> Result<Self> {
        let text = text.trim();
        if text == "shipped" {
            let launcher = ops::plan(props, signature)?;
            return Ok(Self { text: format!("shipped: {}", launcher.route()), launcher });
        }
        let (config, macros) = text.split_once(',').unwrap_or((text, ""));
        let (kernel, parameters) =
            config.split_once(' ').context("a variant names a kernel and its parameters")?;
        let parameters: Vec<u32> = numbers(parameters)?;
        let k = signature.inputs()[0].width();
        let launcher: Box<dyn Launcher> = match (signature.op(), kernel, parameters.as_slice()) {
            (Op::QuantizeConvRot { group }, "rows", &[kept_spans, max_threads]) => {
                let config = quantize::Config { kept_spans, max_threads, aligned: true };
                let mut quantizer = Quantizer::new(props, config, k, Some(group));
                define(&mut quantizer.kernel, macros)?;
                Box::new(quantize::Pack::with_quantizer(signature, quantizer)?)
            }
            (Op::MatMulInt8 { .. }, _, &[m, n, splits, ref own @ ..]) => {
                let choice = match (kernel, own) {
                    ("gemv", &[vectors]) => Int8Kernel::Gemv { vectors },
                    ("dp4a", []) => Int8Kernel::Dp4a { aligned: true },
                    ("mma", &[k, stages, warp_m, warp_n]) => {
                        Int8Kernel::Mma { k, stages, warp_m, warp_n, aligned: true }
                    }
                    ("wgmma" | "cooperative", &[stages, cluster]) => {
                        Int8Kernel::Wgmma { stages, cluster, cooperative: kernel == "cooperative" }
                    }
                    _ => bail!("`{text}` is no INT8 variant"),
                };
                let mut gemm = Gemm::new(Int8Tiling { kernel: choice, m, n }, k, splits as usize);
                define(&mut gemm.kernel, macros)?;
                Box::new(int8::Linear::with_gemm(props, signature, gemm)?)
            }
            (Op::W4a8(layer), _, _) => {
                let choice = match (kernel, parameters.as_slice()) {
                    ("gemv", &[m, n, loads]) => simt::Tiling::Gemv { m, n, loads },
                    ("gemm", &[m]) => simt::Tiling::Gemm { m },
                    _ => bail!("`{text}` is no W4A8 variant"),
                };
                let mut layer = simt::dp4a::Dp4aMatmul::w4a8(signature, layer, Some(choice))?;
                define(&mut layer.kernel, macros)?;
                Box::new(layer)
            }
            _ => bail!("`{text}` does not fit {signature}"),
        };
        Ok(Self { text: text.to_owned(), launcher })
    }
}
