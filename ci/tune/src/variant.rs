//! From a variant's text to a launcher.

use anyhow::{Context, Result, bail};
use gyre_gpu::arch::DeviceProps;
use gyre_gpu::jit::Kernel;
use gyre_gpu::ops::matmul::int8::product::Product;
use gyre_gpu::ops::matmul::int8::quantize::{self, Quantizer};
use gyre_gpu::ops::matmul::int8::tiling::{Engine, Tiling};
use gyre_gpu::ops::matmul::{self, int8};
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
    pub fn parse(profile: &DeviceProps, signature: &Signature, text: &str) -> Result<Self> {
        let text = text.trim();
        if text == "shipped" {
            let launcher = ops::plan(profile, signature)?;
            return Ok(Self { text: format!("shipped: {}", launcher.route()), launcher });
        }
        let (config, macros) = text.split_once(',').unwrap_or((text, ""));
        let (kernel, parameters) =
            config.split_once(' ').context("a variant names a kernel and its parameters")?;
        let parameters: Vec<u32> = numbers(parameters)?;
        let depth = signature.inputs()[0].width();
        let launcher: Box<dyn Launcher> = match (signature.op(), kernel, parameters.as_slice()) {
            (Op::QuantizeConvRot { group }, "rows", &[kept_spans, max_threads]) => {
                let config = quantize::Config { kept_spans, max_threads, aligned: true };
                let mut quantizer = Quantizer::new(profile, config, depth, Some(group));
                define(&mut quantizer.kernel, macros)?;
                Box::new(quantize::Pack::with_quantizer(signature, quantizer)?)
            }
            (Op::MatMulInt8 { group }, _, &[rows, columns, splits, ref own @ ..]) => {
                let engine = match (kernel, own) {
                    ("matvec", &[chunks]) => Engine::Matvec { chunks },
                    ("dp4a", []) => Engine::Dp4a { aligned: true },
                    ("mma", &[depth, stages, warp_rows, warp_columns]) => {
                        Engine::Mma { depth, stages, warp_rows, warp_columns, aligned: true }
                    }
                    ("wgmma", &[stages, cluster]) => Engine::Wgmma { stages, cluster },
                    _ => bail!("`{text}` is no INT8 variant"),
                };
                let mut product = Product::new(Tiling { engine, rows, columns }, depth, splits as usize);
                define(&mut product.kernel, macros)?;
                Box::new(int8::Linear::with_product(profile, signature, group, |_, _| product)?)
            }
            (Op::W4a8(layer), _, _) => {
                let engine = match (kernel, parameters.as_slice()) {
                    ("matvec", &[rows, columns, loads]) => matmul::Engine::Matvec { rows, columns, loads },
                    ("tiled", &[rows]) => matmul::Engine::Tiled { rows },
                    _ => bail!("`{text}` is no W4A8 variant"),
                };
                let mut layer = matmul::blocks::Layer::w4a8(signature, layer, Some(engine))?;
                define(&mut layer.kernel, macros)?;
                Box::new(layer)
            }
            _ => bail!("`{text}` does not fit {signature}"),
        };
        Ok(Self { text: text.to_owned(), launcher })
    }
}
