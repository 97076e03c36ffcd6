//! The support check: which nodes a device accepts, and what becomes of the others.

mod cache;
mod extension_ops;

use std::collections::HashSet;
use std::ffi::CString;
use std::fmt;
use std::sync::{Arc, Once};

use gyre::Settings;
use gyre_graph::Device;
use gyre_ops::{DType, Op, Refusal};

use self::cache::GateCache;
use self::extension_ops::Kernels;
use crate::ggml::abi;
use crate::ggml::abi::layout::Layout;
use crate::ggml::abi::object::c_string;
use crate::ggml::execute::host_fallback;
use crate::ggml::host::ggml;
use crate::ggml::host::tensor::Tensor;
use crate::ggml::memory::Memory;
use crate::ggml::memory::plan_cache::PlanCache;
use crate::ggml::translate::translate;
use crate::sync::Mutex;

/// Reasons can hold shapes, which change from call to call, so what is remembered of them is bounded.
const MAX_REPORTED_REFUSALS: usize = 1024;

/// From this many tokens on, sending a weight to the card costs less than using it where it is. ggml's own GPU
/// backends draw the line at the same place.
const MIN_OFFLOADED_TOKENS: usize = 32;

/// Ops that stable-diffusion.cpp writes out in others when they are refused, which is faster than staging them.
const WRITTEN_OUT: [&str; 5] =
    ["FLASH_ATTN_EXT", "sd.rope_apply.v1", "sd.sage_attn.v1", "sd.sol_attn.v1", "sd.window_attn.v1"];

/// A device offered to the host. It lives as long as the process.
pub struct Offer {
    pub device: Arc<dyn Device>,
    pub layout: &'static Layout,
    pub memory: Memory,
    pub plans: Arc<PlanCache>,
    pub name: CString,
    /// The threads for a staged node, unless the host names a count.
    pub threads: usize,
    pub kernels: Kernels,
    accepted: GateCache,
    /// Whether the host should pass it over unless the user names it.
    pub stands_back: bool,
    /// Whether it leaves all but ConvRot to the host, whose own code is faster.
    pub is_sparing: bool,
    pub description: CString,
    pub pci_id: Option<CString>,
    reported: Mutex<HashSet<(&'static str, Refusal, Fate)>>,
}

/// What becomes of a node that the gate refuses.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fate {
    Left,
    Stranded,
    Staged,
}

/// Of the nodes that gyre does not run, the first gets a warning, since it explains a slow model.
static WARNING: Once = Once::new();

/// So does the first that a card stages, even after another was left to the host: each one stalls the card.
static STALL_WARNING: Once = Once::new();

fn warn_of_first(warning: &Once, message: &str) {
    if warning.is_completed() {
        log::info!("{message}");
    }
    warning.call_once(|| log::warn!("{message}; GYRE_LOG=info names any others"));
}

/// Whether `node` multiplies by FP8 weights in stable-diffusion.cpp. That host asks before it writes such a node, and
/// at a refusal casts the weights to BF16 on the device, so nothing is left to it.
fn gets_a_cast(node: Tensor) -> bool {
    let is_fp8 = |weights: Tensor| weights.dtype().is_ok_and(|dtype| DType::FP8.contains(&dtype));
    node.op() == "MUL_MAT" && node.source(0).is_some_and(is_fp8) && ggml().is_built_for_stable_diffusion()
}

impl Offer {
    /// The context of `device`, which the host knows as `owner`.
    pub fn new(
        owner: *mut abi::Device,
        layout: &'static Layout,
        device: Arc<dyn Device>,
        settings: &Settings,
    ) -> Self {
        let plans = Arc::default();
        Self {
            layout,
            memory: Memory::of(owner, layout, &device, &plans, settings.precision),
            plans,
            threads: settings.cpu.thread_count(),
            kernels: Kernels::default(),
            accepted: GateCache::default(),
            stands_back: false,
            is_sparing: false,
            name: c_string(&device.info().name),
            description: c_string(&device.info().description),
            pci_id: device.info().pci_id.as_deref().map(c_string),
            reported: Mutex::default(),
            device,
        }
    }

    pub fn gate(&self, node: Tensor) -> Result<(), Refusal> {
        let Some(work) = translate(node)? else { return Ok(()) };
        if self.is_sparing
            && !matches!(
                work.op,
                Op::QuantizeConvRot { .. } | Op::MatMulInt8 { .. } | Op::MatMulInt8With { .. }
            )
        {
            return Err(Refusal::Layout {
                operand: "the processor",
                required: "one that gyre has vector code for",
            });
        }
        self.accepted.check(work.signature()?, |signature| self.device.plan(signature).map(drop))
    }

    /// For a node that works in place on a result which has no memory yet, whether we take that result's node.
    ///
    /// ggml's scheduler places the two separately, and the first decides the memory of both. Only the same answer
    /// for both keeps them on one device.
    fn takes_owner(&self, node: Tensor) -> Option<bool> {
        let owner = node.owner();
        let is_undecided = node.is_in_place() && owner.buffer().is_none() && !owner.is_leaf_or_view();
        (is_undecided && self.memory.has_own_buffers())
            .then(|| self.kernels.cover(owner) && (self.gate(owner).is_ok() || self.takes_to_stage(owner)))
    }

    /// Whether `node` may be staged, if the gate refuses it.
    pub fn can_stage(&self, node: Tensor) -> bool {
        let is_tied = self.takes_owner(node).unwrap_or_else(|| node.is_in_place() && self.memory.owns(node));
        host_fallback::can_stage(node, is_tied)
    }

    /// Whether to take a node that the gate refuses, and stage it. A scheduler's fallback is safe in host memory.
    fn takes_to_stage(&self, node: Tensor) -> bool {
        self.memory.has_own_buffers()
            && !WRITTEN_OUT.contains(&node.variant())
            && !gets_a_cast(node)
            && self.can_stage(node)
    }

    /// The answer to a host that asks whether `node` can run here.
    pub fn supports(&self, node: Tensor) -> bool {
        let (refusal, is_taken) = if self.takes_owner(node) == Some(false) {
            let required = "the result of a node that gyre takes";
            (Refusal::Layout { operand: "what it overwrites", required }, false)
        } else {
            let Err(refusal) = self.gate(node) else { return true };
            (refusal, self.takes_to_stage(node))
        };
        if gets_a_cast(node) {
            return false;
        }
        self.note_in_profile(node, &refusal);
        if !is_taken {
            self.report(node, refusal);
        }
        is_taken
    }

    fn is_first(&self, op: &'static str, refusal: &Refusal, fate: Fate) -> bool {
        let mut reported = self.reported.lock();
        reported.len() < MAX_REPORTED_REFUSALS && reported.insert((op, refusal.clone(), fate))
    }

    fn note_in_profile(&self, node: Tensor, refusal: &Refusal) {
        if let Some(observer) = gyre_graph::observer::get() {
            let example = format_args!("`{}` {:?}", node.name(), node.shape());
            observer.refused(&self.device.info().name, node.variant(), &example, refusal);
        }
    }

    /// Logs each reason for staging once.
    pub fn report_staged(&self, node: Tensor, refusal: &Refusal) {
        self.note_in_profile(node, refusal);
        let op = node.variant();
        if self.is_first(op, refusal, Fate::Staged) {
            let message =
                format!("{self} stages {op} through the host's CPU backend, which is slow: {refusal}");
            warn_of_first(if self.memory.is_host() { &WARNING } else { &STALL_WARNING }, &message);
        }
    }

    /// Logs each reason for a refusal once. That is an error if the host has no other device to turn to.
    fn report(&self, node: Tensor, refusal: Refusal) {
        static THREADS_ARE_SHARED: Once = Once::new();
        if self.memory.is_host() {
            THREADS_ARE_SHARED.call_once(|| ggml().lend_threads());
        }
        let is_stranded = self.memory.owns(node);
        let (op, fate) = (node.variant(), if is_stranded { Fate::Stranded } else { Fate::Left });
        let is_news = !self.is_sparing && !WARNING.is_completed();
        let is_heard = is_stranded || is_news || log::log_enabled!(log::Level::Info);
        if !is_heard || !self.is_first(op, &refusal, fate) {
            return;
        }
        if is_stranded {
            log::error!(
                "the host wants {op} to write `{}` in {self}'s memory, but {refusal}; \
                 keep that tensor on the CPU (in llama.cpp, pass --no-kv-offload)",
                node.name()
            );
        } else if is_news {
            warn_of_first(&WARNING, &format!("{self} leaves {op} to the host: {refusal}"));
        } else {
            log::info!("{self} leaves {op} to the host: {refusal}");
        }
    }

    /// Whether a node whose weights are in host memory is worth copying them for.
    pub fn wants(&self, node: Tensor) -> bool {
        let [_, rows, matrices, batches] = node.shape();
        let tokens = match node.op() {
            // It reads a few rows of a large table.
            "GET_ROWS" => 0,
            "MUL_MAT" => rows,
            "MUL_MAT_ID" | "ROPE" => matrices,
            _ => rows.saturating_mul(matrices).saturating_mul(batches),
        };
        !self.memory.is_host() && tokens >= MIN_OFFLOADED_TOKENS
    }
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.device.info().name)
    }
}
