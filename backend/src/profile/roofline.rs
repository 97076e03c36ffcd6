//! The roofline of a device: its peak bandwidth and arithmetic rates, measured now.

use std::any::Any;
use std::hint::black_box;
use std::{iter, thread};

use gyre_cpu::{Cpu, CpuOptions};
use gyre_gpu::ops::read_memory;
use gyre_gpu::{Gpu, VendorGemm};

use super::*;

/// Several times any cache.
const MAX_READ_BYTES: usize = 512 << 20;
const LARGEST_SIDE: usize = 4096;
/// Values repeat after this many. It is prime, so no two rows line up.
const PERIOD: u32 = 65_537;
const REPEATS: u32 = 8;
/// A card that takes this long for one size is given no larger one.
const LONG_ENOUGH: Duration = Duration::from_millis(5);

/// Rates per second. One that could not be measured is absent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Roofline {
    /// Of a loop or a kernel that only reads.
    pub bytes: Option<f64>,
    /// Of the vendor's bare INT8 GEMM, or of the processor's instructions from registers.
    pub integer_operations: Option<f64>,
    /// Of the vendor's bare BF16 GEMM.
    pub float_operations: Option<f64>,
}

impl Roofline {
    /// Takes a second or two. `threads` are those of the CPU, if not all.
    pub fn measure(device: &dyn Device, threads: Option<usize>) -> Self {
        let device: &dyn Any = device;
        if let Some(gpu) = device.downcast_ref() {
            return Self::of_gpu(gpu);
        }
        device.downcast_ref().map_or_else(Self::default, |cpu| Self::of_cpu(cpu, threads))
    }

    fn of_gpu(gpu: &Gpu) -> Self {
        let gemm_rate = |kind| {
            at_largest(64, LARGEST_SIDE, |side| Ok((2.0 * (side as f64).powi(3), multiply(gpu, kind, side)?)))
        };
        Self {
            bytes: at_largest(32 << 10, MAX_READ_BYTES, |bytes| Ok((bytes as f64, read(gpu, bytes)?))),
            integer_operations: gemm_rate(VendorGemm::Int8),
            float_operations: gemm_rate(VendorGemm::Bf16),
        }
    }

    fn of_cpu(cpu: &Cpu, threads: Option<usize>) -> Self {
        let threads = threads.unwrap_or(cpu.threads());
        let cpu = Cpu::new(&CpuOptions { isa_cap: Some(cpu.isa()), threads: Some(threads) });
        Self {
            bytes: host_bandwidth(threads),
            integer_operations: Some(cpu.peak_int8_rate()),
            float_operations: None,
        }
    }

    /// The minimum seconds that `cost` takes, and the name of the limit that applies.
    fn min_time(&self, cost: Cost) -> Option<(f64, &'static str)> {
        let (rate, name) =
            if cost.is_integer { (self.integer_operations, "INT8") } else { (self.float_operations, "BF16") };
        let bounds = [(cost.bytes, self.bytes, "memory"), (cost.operations, rate, name)];
        let known = bounds.into_iter().filter_map(|(work, rate, name)| Some((work / rate?, name)));
        known.filter(|bound| bound.0 > 0.0).max_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// Such as `87% memory`, for `cost` done in `seconds`.
    pub fn share(&self, cost: Cost, seconds: f64) -> String {
        let bound = self.min_time(cost).filter(|_| seconds > 0.0);
        bound.map_or("-".into(), |(least, bound)| format!("{:.0}% {bound}", 100.0 * least / seconds))
    }
}

/// The rate at the largest size that fits the card and ends soon. `time` gives a size's work and its time.
fn at_largest(
    least: usize,
    most: usize,
    time: impl Fn(usize) -> Result<(f64, Duration), Error>,
) -> Option<f64> {
    let mut rate = None;
    for size in iter::successors(Some(least), |size| Some(4 * size)).take_while(|&size| size <= most) {
        let Ok((work, time)) = time(size) else { break };
        rate = Some(work / time.as_secs_f64());
        if time > LONG_ENOUGH {
            break;
        }
    }
    rate
}

fn read(gpu: &Gpu, bytes: usize) -> Result<Duration, Error> {
    let (buffer, mut stream) = (gpu.allocate(bytes)?, gpu.open_stream()?);
    let address = buffer.address() as u64;
    read_memory(&mut stream, address, bytes)?;
    Ok(stream.time(|stream| (0..REPEATS).try_for_each(|_| read_memory(stream, address, bytes)))? / REPEATS)
}

fn multiply(gpu: &Gpu, kind: VendorGemm, side: usize) -> Result<Duration, Error> {
    // A card's clock follows how many bits toggle. As BF16, these are values of either sign between 0.5 and 2.
    let scramble =
        |index: u32| ((index.wrapping_mul(index).wrapping_mul(0x9e37_79b1) >> 16) as u16 & 0x80ff) | 0x3f00;
    let period: Vec<u8> = (0..PERIOD).flat_map(|index| scramble(index).to_ne_bytes()).collect();
    let values = period.repeat((2 * side * side).div_ceil(period.len()));
    let (inputs, output) = (gpu.allocate(values.len())?, gpu.allocate(4 * side * side)?);
    inputs.write(0, &values)?;
    let operands: [&dyn Buffer; 3] = [&*inputs, &*inputs, &*output];
    gpu.time_vendor_gemm(kind, side, side, side, &[operands], REPEATS)
}

/// The best of a few passes, since other programs can only slow one.
fn host_bandwidth(threads: usize) -> Option<f64> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(MAX_READ_BYTES).ok()?;
    while bytes.len() < MAX_READ_BYTES {
        bytes.extend_from_slice(&[1_u8; 4096]);
    }
    let pass = |_| {
        let start = Instant::now();
        thread::scope(|scope| {
            for part in bytes.chunks(MAX_READ_BYTES.div_ceil(threads).next_multiple_of(2)) {
                // The C library compares equal halves with the processor's widest loads, however we were built.
                let (first, second) = part.split_at(part.len() / 2);
                scope.spawn(move || black_box(black_box(first) == second));
            }
        });
        MAX_READ_BYTES as f64 / start.elapsed().as_secs_f64()
    };
    (0..3).map(pass).max_by(f64::total_cmp)
}
