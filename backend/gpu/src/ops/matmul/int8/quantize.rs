//! ConvRot's rotate-and-quantize.

use gyre_ops::Group;
use gyre_ops::convrot::Packed;

use super::*;
use crate::ops::args::{ConvrotQuantizeParams, ConvrotRow};

/// Values that a thread holds of each span.
const THREAD_VALUES: usize = 16;
/// The threads of either aligned kernel for which an SM has registers, on the cards that prefetch rows.
const RESIDENT_THREADS: u32 = 1024;
/// Up to so many values for each SM, which are two waves of [`SPREAD`], latency matters more than throughput.
const SPREAD_VALUES: usize = 32768;
/// A row with a norm must stay in registers, and every aligned kernel keeps so many values.
pub(in crate::ops::matmul) const MAX_NORM_WIDTH: usize = 16384;

/// One configuration of `convrot_quantize.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// Spans that each thread keeps in registers.
    pub kept_spans: u32,
    /// The largest block.
    pub max_threads: u32,
    /// Whether it loads and stores four values at a time.
    pub aligned: bool,
}

/// Spreads a row over the most threads, which ends soonest when there are too few rows to fill the card.
const SPREAD: Config = Config { kept_spans: 1, max_threads: 1024, aligned: true };
const UNALIGNED: Config = Config { kept_spans: 1, max_threads: 256, aligned: false };

impl Config {
    /// Has more loads in flight than [`SPREAD`], and fewer threads at each barrier. It comes with the least width for which
    /// that pays. A card that prefetches rows needs fewer in its registers.
    fn deep(target: &Target) -> (Self, usize) {
        match target.caps().pdl {
            true => (Self { kept_spans: 2, max_threads: 1024, aligned: true }, 2048),
            false => (Self { kept_spans: 4, max_threads: 512, aligned: true }, 1536),
        }
    }

    fn kernel(self) -> Kernel {
        let defines = vec![
            ("KEPT_SPANS", self.kept_spans),
            ("MAX_THREADS", self.max_threads),
            ("ALIGNED", self.aligned.into()),
        ];
        Kernel::new("convrot_quantize", defines)
    }
}

pub(crate) fn catalog(target: &Target) -> Vec<Kernel> {
    [SPREAD, Config::deep(target).0, UNALIGNED].map(Config::kernel).into()
}

/// Quantizes rows of one width into quants and scales that are 4-byte aligned.
pub struct Quantizer {
    /// The kernel.
    pub kernel: Kernel,
    threads: u32,
    prefetch_distance: u32,
    k: usize,
    group: Option<Group>,
}

impl Quantizer {
    pub(crate) fn choose(props: &DeviceProps, values: &TensorDesc, group: Option<Group>) -> Self {
        let (k, sms) = (values.width(), props.sm_count as usize);
        let (deep, deep_width) = Config::deep(&props.target);
        let config = match k {
            _ if !is_fully_aligned(values) || !k.is_multiple_of(4) => UNALIGNED,
            _ if k < deep_width || values.rows() < sms || values.values() <= SPREAD_VALUES * sms => SPREAD,
            _ => deep,
        };
        Self::new(props, config, k, group)
    }

    /// For rows of `k` values.
    pub fn new(props: &DeviceProps, config: Config, k: usize, group: Option<Group>) -> Self {
        let needed = k
            .div_ceil(THREAD_VALUES * config.kept_spans as usize)
            .next_multiple_of(props.target.caps().wave_size as usize);
        let threads = count(needed.min(config.max_threads as usize));
        let prefetch_distance = props.sm_count * (RESIDENT_THREADS / threads.max(1)).max(1);
        Self { kernel: config.kernel(), threads, prefetch_distance, k, group }
    }

    /// The argument for `rows` rows, with no norm and no experts.
    pub(super) fn params(&self, [values, quants, scales]: [u64; 3], rows: usize) -> ConvrotQuantizeParams {
        let (group, normalizer) = rotation(self.group);
        let row = ConvrotRow { values, k: count(self.k), group, normalizer, ..Zeroable::zeroed() };
        ConvrotQuantizeParams {
            row,
            quants,
            scales,
            rows: count(rows),
            slots: 1,
            inputs: 1,
            prefetch_distance: self.prefetch_distance,
            ..Zeroable::zeroed()
        }
    }

    /// Quantizes the rows of `params`, and writes rows of zeros after them up to `padded_rows`.
    pub(super) fn launch(
        &self,
        stream: &mut dyn Dispatch,
        params: &ConvrotQuantizeParams,
        padded_rows: usize,
    ) -> Result<(), Error> {
        stream.launch(&self.kernel, blocks(padded_rows, self.threads), params)
    }
}

/// The size of the rotation and its normalizer, as kernels take them.
pub(super) fn rotation(group: Option<Group>) -> (u32, f32) {
    group.map_or((1, 1.0), |group| (count(group.size()), group.normalizer()))
}

/// Kernels read and write the scales of packed activations as whole words.
pub(crate) fn check_packed(packed: &TensorDesc) -> Result<(), Refusal> {
    let refusal = Refusal::Layout { operand: "packed activations", required: "aligned to 4 bytes" };
    if packed.alignment() >= 4 { Ok(()) } else { Err(refusal) }
}

/// A planned packing.
pub struct Pack {
    quantizer: Quantizer,
    packed: Packed,
}

impl Pack {
    pub(crate) fn plan(props: &DeviceProps, signature: &Signature, group: Group) -> Result<Self, Refusal> {
        Self::with_quantizer(signature, Quantizer::choose(props, &signature.inputs()[0], Some(group)))
    }

    /// `quantizer` must be for the signature's width and alignment.
    pub fn with_quantizer(signature: &Signature, quantizer: Quantizer) -> Result<Self, Refusal> {
        let values = &signature.inputs()[0];
        check_width("the width of a row", values.width())?;
        check_packed(signature.output())?;
        let packed = Packed { depth: values.width(), rows: values.rows() };
        Ok(Self { quantizer, packed })
    }
}

impl Launcher for Pack {
    fn kernels(&self) -> Vec<Kernel> {
        vec![self.quantizer.kernel.clone()]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let Packed { depth: k, rows } = self.packed;
        passes(self.packed.padded_rows(), MAX_PASS_ROWS).try_for_each(|pass| {
            let addresses = [
                after(at.inputs[0], 4 * pass.start * k),
                after(at.outputs[0], pass.start * k),
                after(at.outputs[0], self.packed.scales_offset() + 4 * pass.start),
            ];
            let params = self.quantizer.params(addresses, rows.min(pass.end) - pass.start);
            self.quantizer.launch(stream, &params, pass.len())
        })
    }
}
