//! The support check: which nodes a device accepts, and what becomes of the others.

mod cache;
mod extension_ops;

use std::collections::HashSet;
use std::ffi::CString;
use std::fmt;
use std::sync::{Arc, Once};

use gyre::Settings;
use gyre_graph::{Device, DeviceKind};
use gyre_ops::{DType, Op, Refusal, Signature, Space, Unfold};

use self::cache::SupportCache;
use self::extension_ops::ExtensionOps;
use crate::ggml::abi::{self, Layout, c_string};
use crate::ggml::execute::host_fallback;
use crate::ggml::host::{Tensor, ggml};
use crate::ggml::memory::{Memory, PlanCache};
use crate::ggml::translate::translate;
use crate::sync::Mutex;

/// Reasons can include shapes, which change from call to call, so only this many are remembered.
const MAX_REPORTED_REFUSALS: usize = 1024;

/// From this many tokens on, uploading a weight costs less than using it on the CPU. ggml's own GPU
/// backends use the same threshold.
const MIN_OFFLOADED_TOKENS: usize = 32;

/// Ops that stable-diffusion.cpp decomposes into simpler ones when refused, which is faster than host fallback.
const DECOMPOSED_BY_HOST: [&str; 5] =
    ["FLASH_ATTN_EXT", "sd.rope_apply.v1", "sd.sage_attn.v1", "sd.sol_attn.v1", "sd.window_attn.v1"];

/// The state of a device that is registered with the host. It lives as long as the process.
pub struct DeviceContext {
    pub device: Arc<dyn Device>,
    pub layout: &'static Layout,
    pub memory: Memory,
    pub plans: Arc<PlanCache>,
    pub name: CString,
    /// The threads for host fallback, unless the host sets a count.
    pub threads: usize,
    pub extension_ops: ExtensionOps,
    accepted: SupportCache,
    /// Whether the host should prefer its other GPUs, unless the user names this one.
    pub is_secondary: bool,
    /// Whether it leaves all but ConvRot to the host, whose own code is faster.
    pub is_convrot_only: bool,
    /// Whether it uploads weights from host memory before the host asks for them.
    /// As [`gyre::Settings::prefetch`].
    pub prefetches: Option<bool>,
    pub description: CString,
    pub pci_id: Option<CString>,
    reported: Mutex<HashSet<(&'static str, Refusal, Disposition)>>,
}

/// What becomes of a node that the support check refuses.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Disposition {
    LeftToHost,
    /// It writes our memory, so no other backend can run it either.
    Unrunnable,
    HostFallback,
}

/// Of the nodes that gyre does not run, the first gets a warning, since it explains a slow model.
static WARNING: Once = Once::new();

/// So does the first host fallback on a GPU, even after another node was left to the host: each one stalls the GPU.
static STALL_WARNING: Once = Once::new();

fn warn_of_first(warning: &Once, message: &str) {
    if warning.is_completed() {
        log::info!("{message}");
    }
    warning.call_once(|| log::warn!("{message}; GYRE_LOG=info names any others"));
}

/// Whether `node` multiplies by FP8 weights in stable-diffusion.cpp. That host asks before it writes such a node, and
/// at a refusal casts the weights to BF16 on the device, so nothing is left to it.
fn host_casts_weights(node: Tensor) -> bool {
    let is_fp8 = |weights: Tensor| weights.dtype().is_ok_and(|dtype| DType::FP8.contains(&dtype));
    node.op() == "MUL_MAT" && node.source(0).is_some_and(is_fp8) && ggml().is_built_for_stable_diffusion()
}

impl DeviceContext {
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
            extension_ops: ExtensionOps::default(),
            accepted: SupportCache::default(),
            is_secondary: false,
            is_convrot_only: false,
            prefetches: if device.info().kind == DeviceKind::Gpu && !device.is_integrated() {
                settings.prefetch
            } else {
                Some(false)
            },
            name: c_string(&device.info().name),
            description: c_string(&device.info().description),
            pci_id: device.info().pci_id.as_deref().map(c_string),
            reported: Mutex::default(),
            device,
        }
    }

    /// Whether the device itself can run `node`: translation and planning must both succeed.
    pub fn check_support(&self, node: Tensor) -> Result<(), Refusal> {
        if node.is_leaf_or_view() {
            return Ok(());
        }
        self.accepted.check(|key| cache::write_key(node, key), || self.translate_and_plan(node))
    }

    fn translate_and_plan(&self, node: Tensor) -> Result<(), Refusal> {
        let Some(operation) = translate(node)? else { return Ok(()) };
        let is_convrot = matches!(
            operation.op,
            Op::QuantizeConvRot { .. } | Op::MatMulInt8 { .. } | Op::MatMulInt8With { .. }
        );
        let has_kernel = is_convrot || !self.is_convrot_only;
        Refusal::check_layout(has_kernel, "the processor", "one that gyre has vector code for")?;
        self.device.plan(&operation.signature()?).map(drop)
    }

    /// For a node that works in place on a result which has no memory yet, whether we accept that result's node.
    ///
    /// ggml's scheduler places the two separately, and the first decides the memory of both. Only the same answer
    /// for both keeps them on one device.
    fn accepts_owner(&self, node: Tensor) -> Option<bool> {
        let owner = node.owner();
        let is_undecided = node.is_in_place() && owner.buffer().is_none() && !owner.is_leaf_or_view();
        (is_undecided && self.memory.has_own_buffers()).then(|| {
            self.extension_ops.covers(owner)
                && (self.check_support(owner).is_ok() || self.accepts_with_fallback(owner))
        })
    }

    /// Whether `node` may use host fallback, if the support check refuses it.
    pub fn can_fall_back(&self, node: Tensor) -> bool {
        let is_tied =
            self.accepts_owner(node).unwrap_or_else(|| node.is_in_place() && self.memory.owns(node));
        host_fallback::can_fall_back(node, is_tied)
    }

    /// Whether to accept a refused node and run it by host fallback. In host memory, the scheduler's own fallback is safe.
    fn accepts_with_fallback(&self, node: Tensor) -> bool {
        self.memory.has_own_buffers()
            && !DECOMPOSED_BY_HOST.contains(&node.variant())
            && !host_casts_weights(node)
            && self.can_fall_back(node)
    }

    /// Whether to refuse `node` so that stable-diffusion.cpp writes `CONV_3D` in place of its im2col and matmul. Fusion would
    /// make the same of those, but the host would still reserve the patches, which for a video take over 10 GB.
    ///
    /// The host asks with a node that is in no graph, and so has neither a name nor a mark. One in a graph is never refused.
    fn prefers_direct_convolution(&self, node: Tensor) -> bool {
        let plan = || {
            let Op::Unfold(Unfold { window, space: Space::Volume { channels }, .. }) =
                translate(node).ok()??.op
            else {
                return None;
            };
            let inputs = vec![node.source(0)?.desc().ok()?, node.source(1)?.desc().ok()?];
            let op = Op::Convolution3d { window, channels, bias: false };
            self.device.plan(&Signature::with_outputs(op, inputs, &[]).ok()?).ok()
        };
        node.op() == "IM2COL_3D"
            && node.name().is_empty()
            && !node.is_marked_for_computing()
            && ggml().is_built_for_stable_diffusion()
            && !self.is_convrot_only
            && plan().is_some_and(|plan| !plan.is_slower_than_its_parts())
    }

    /// The answer to a host that asks whether `node` can run here.
    pub fn supports(&self, node: Tensor) -> bool {
        if self.prefers_direct_convolution(node) {
            return false;
        }
        let (refusal, is_accepted) = if self.accepts_owner(node) == Some(false) {
            let required = "the result of a node that gyre takes";
            (Refusal::Layout { operand: "what it overwrites", required }, false)
        } else {
            let Err(refusal) = self.check_support(node) else { return true };
            (refusal, self.accepts_with_fallback(node))
        };
        if host_casts_weights(node) {
            return false;
        }
        self.note_in_profile(node, &refusal);
        if !is_accepted {
            self.report(node, refusal);
        }
        is_accepted
    }

    fn is_first(&self, op: &'static str, refusal: &Refusal, disposition: Disposition) -> bool {
        let mut reported = self.reported.lock();
        reported.len() < MAX_REPORTED_REFUSALS && reported.insert((op, refusal.clone(), disposition))
    }

    fn note_in_profile(&self, node: Tensor, refusal: &Refusal) {
        if let Some(observer) = gyre_graph::observer::get() {
            let example = format_args!("`{}` {:?}", node.name(), node.shape());
            observer.refused(&self.device.info().name, node.variant(), &example, refusal);
        }
    }

    /// Logs each reason for host fallback once.
    pub fn report_fallback(&self, node: Tensor, refusal: &Refusal) {
        self.note_in_profile(node, refusal);
        let op = node.variant();
        if self.is_first(op, refusal, Disposition::HostFallback) {
            let message = format!(
                "{self} uses host fallback for {op} (the host's CPU backend), which is slow: {refusal}"
            );
            warn_of_first(if self.memory.is_host() { &WARNING } else { &STALL_WARNING }, &message);
        }
    }

    /// Logs each reason for a refusal once. That is an error if the host has no other device to turn to.
    fn report(&self, node: Tensor, refusal: Refusal) {
        static THREADS_ARE_SHARED: Once = Once::new();
        if self.memory.is_host() {
            THREADS_ARE_SHARED.call_once(|| ggml().lend_threads());
        }
        let is_unrunnable = self.memory.owns(node);
        let (op, disposition) =
            (node.variant(), if is_unrunnable { Disposition::Unrunnable } else { Disposition::LeftToHost });
        let should_warn = !self.is_convrot_only && !WARNING.is_completed();
        let is_logged = is_unrunnable || should_warn || log::log_enabled!(log::Level::Info);
        if !is_logged || !self.is_first(op, &refusal, disposition) {
            return;
        }
        if is_unrunnable {
            log::error!(
                "the host wants {op} to write `{}` in {self}'s memory, but {refusal}; \
                 keep that tensor on the CPU (in llama.cpp, pass --no-kv-offload)",
                node.name()
            );
        } else if should_warn {
            warn_of_first(&WARNING, &format!("{self} leaves {op} to the host: {refusal}"));
        } else {
            log::info!("{self} leaves {op} to the host: {refusal}");
        }
    }

    /// Whether a node whose weights are in host memory is worth copying them for.
    pub fn should_offload(&self, node: Tensor) -> bool {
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

impl fmt::Display for DeviceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.device.info().name)
    }
}
