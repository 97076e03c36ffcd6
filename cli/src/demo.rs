//! `gyre demo`: one feed-forward block of Z-Image, as stable-diffusion.cpp builds it, compiled as a `Program`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;
use gyre::profile::Cost;
use gyre::{DType, DeviceKind, Function, Graph, Group, Op, Program, Settings, TensorDesc, Value};
use gyre_conformance::{random, verify_result};

use crate::devices;

const WIDTH: usize = 3840;
const HIDDEN: usize = 10240;
/// The host scales the last layer's input down and its output up by this, to spare its own F16 kernels.
const PRE_SCALE: f32 = 128.0;
/// A 1024 x 1024 image with its caption on a GPU, and a 256 x 256 one on a CPU.
const GPU_ROWS: u32 = 4128;
const CPU_ROWS: u32 = 256;
const TIMED_RUNS: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Rows of activations [default: 4128 on a GPU, 256 on a CPU]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=32768))]
    rows: Option<u32>,
}

/// The graph, with the data of its inputs and a name for each node.
struct Block {
    graph: Graph,
    data: HashMap<Value, Vec<u8>>,
    names: Vec<&'static str>,
    rng: Rng,
}

impl Block {
    fn build(rows: usize) -> Result<Self> {
        let mut block =
            Self { graph: Graph::new(), data: HashMap::new(), names: Vec::new(), rng: Rng::with_seed(1) };
        let x = block.input(DType::F32, &[WIDTH, rows], random::activations)?;
        let packed =
            block.node("rotate and quantize", Op::QuantizeConvRot { group: Group::new(256)? }, &[x])?;
        let gate = block.linear("w1", packed, WIDTH, HIDDEN)?;
        let up = block.linear("w3", packed, WIDTH, HIDDEN)?;
        let hidden = block.node("SwiGLU", Op::Map(Function::SWIGLU), &[gate, up])?;
        let scaled = block.node(
            "scale down",
            Op::Map(Function::Scale { factor: 1.0 / PRE_SCALE, offset: 0.0 }),
            &[hidden],
        )?;
        let down = block.linear("w2", scaled, HIDDEN, WIDTH)?;
        block.node("scale up", Op::Map(Function::Scale { factor: PRE_SCALE, offset: 0.0 }), &[down])?;
        Ok(block)
    }

    fn input<T: bytemuck::Pod>(
        &mut self,
        dtype: DType,
        shape: &[usize],
        draw: impl Fn(&mut Rng, usize) -> Vec<T>,
    ) -> Result<Value> {
        let desc = TensorDesc::contiguous(dtype, shape)?;
        let value = self.graph.input(desc);
        self.data.insert(value, bytemuck::cast_slice(&draw(&mut self.rng, desc.values())).to_vec());
        Ok(value)
    }

    /// Every result is kept, so that each node can be checked by itself.
    fn node(&mut self, name: &'static str, op: Op, inputs: &[Value]) -> Result<Value> {
        let value = self.graph.apply(op, inputs)?;
        self.graph.mark_output(value)?;
        self.names.push(name);
        Ok(value)
    }

    fn linear(&mut self, name: &'static str, x: Value, k: usize, n: usize) -> Result<Value> {
        let weights = self.input(DType::I8, &[k, n], random::quants)?;
        // Quants have a spread near 32 and scales lie near 0.01, so this keeps the spread of the activations.
        let gain = 3.0 / (k as f32).sqrt();
        let scales = self.input(DType::F32, &[n], |rng, count| {
            random::scales(rng, count).iter().map(|scale| scale * gain).collect()
        })?;
        self.node(name, Op::MatMulInt8 { group: Some(Group::new(256)?) }, &[weights, x, scales])
    }

    /// Checks each node against the reference, on the inputs that it really had.
    fn check(&mut self, program: &Program) -> Result<()> {
        for (node, name) in self.graph.nodes().iter().zip(&self.names) {
            self.data.insert(node.output, program.read(node.output)?);
            let inputs: Vec<&[u8]> = node.inputs.iter().map(|input| self.data[input].as_slice()).collect();
            verify_result(&node.signature, &inputs, &self.data[&node.output])
                .with_context(|| format!("{name} is wrong"))?;
        }
        Ok(())
    }
}

fn speed(cost: Cost, time: Duration) -> String {
    if cost.operations > 0.0 {
        operation_rate(cost.operations, time)
    } else {
        format!("{:.0} GB/s", cost.bytes / time.as_secs_f64() / 1e9)
    }
}

fn operation_rate(count: f64, time: Duration) -> String {
    let giga = count / time.as_secs_f64() / 1e9;
    if giga < 1e4 { format!("{giga:.0} GOPS") } else { format!("{:.0} TOPS", giga / 1e3) }
}

pub fn run(args: &Args, settings: &Settings) -> Result<()> {
    let devices = devices::find(settings)?;
    let best = devices[0].info();
    let rows = args.rows.unwrap_or(if best.kind == DeviceKind::Gpu { GPU_ROWS } else { CPU_ROWS }) as usize;
    println!("An INT8 ConvRot feed-forward block, {WIDTH} -> {HIDDEN} -> {WIDTH}, on {rows} random rows");
    println!("Best device: {} ({})", best.name, best.description);
    println!();

    let mut block = Block::build(rows)?;
    let mut program = Program::compile(&block.graph, &devices)?;
    block.data.iter().try_for_each(|(&input, data)| program.write(input, data))?;
    program.run()?;
    let mut node_times = vec![Duration::MAX; block.names.len()];
    let mut whole = Duration::MAX;
    for _ in 0..TIMED_RUNS {
        for (best, time) in node_times.iter_mut().zip(program.time_nodes()?) {
            *best = time.min(*best);
        }
        let start = Instant::now();
        program.run()?;
        whole = whole.min(start.elapsed());
    }

    println!("{:<20} {:<9} {:>10} {:>11}  kernels", "node", "device", "time", "speed");
    let costs: Vec<_> = block.graph.nodes().iter().map(|node| Cost::of(&node.signature)).collect();
    for (((&cost, name), place), time) in
        costs.iter().zip(&block.names).zip(program.placements()).zip(node_times)
    {
        let milliseconds = time.as_secs_f64() * 1e3;
        println!(
            "{name:<20} {:<9} {milliseconds:>7.3} ms {:>11}  {}",
            place.device,
            speed(cost, time),
            place.route
        );
    }
    let rate = operation_rate(costs.iter().map(|cost| cost.operations).sum(), whole);
    println!(
        "{:<30} {:>7.3} ms {rate:>11}  best of {TIMED_RUNS} runs",
        "whole block",
        whole.as_secs_f64() * 1e3
    );

    block.check(&program)?;
    println!();
    println!(
        "Every node matches the reference, and the INT8 nodes bit for bit. Large results are checked by sampled rows."
    );
    Ok(())
}
