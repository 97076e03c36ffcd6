//! GEMMs in the vendor's library, behind checks that keep it from aborting the host or giving wrong results.
//!
//! The libraries are column-major, so our row-major `output[M][N]` is their N by M matrix. Each call is therefore `D =
//! transpose(A) * B`, with the weights as A and the activations as B, both K-major. This TN layout is also the only one
//! with fast INT8 kernels.

mod lt;
mod rocblas;
mod self_test;
mod tensile;

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Once, OnceLock};

use crate::arch::route::BlasLibrary;
use crate::arch::{Target, Vendor};
use crate::os::{self, Library};
use crate::runtime::context::{Context, SendHandle};
use crate::runtime::memory::memory;
use crate::vendor::blas::{LtApi, RocblasApi};
use crate::vendor::{Address, Status, search};

/// The operand alignment that every library's fast kernels require.
const OPERAND_ALIGNMENT: u64 = 16;
/// cuBLASLt's INT8 kernels want the leading dimensions in multiples of this.
const WIDTH_MULTIPLE: usize = 4;
/// Some kernels index an operand with 32 bits.
pub(crate) const MAX_OPERAND_BYTES: usize = i32::MAX as usize;
/// AMD's libraries allocate as they start, and end the process if that fails.
const AMD_MIN_FREE_BYTES: usize = 192 << 20;

/// The types of a GEMM in the vendor's library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum VendorGemm {
    /// BF16 in and out, accumulated in F32.
    Bf16,
    /// I8 in, I32 out.
    Int8,
}

impl VendorGemm {
    pub(crate) fn shape(self, m: usize, k: usize, n: usize) -> Shape {
        match self {
            Self::Bf16 => Shape::dense(Element::Bf16, Element::Bf16, m, k, n),
            Self::Int8 => Shape::dense(Element::I8, Element::I32, m, k, n),
        }
    }
}

/// The type of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "they are named for the types")]
pub enum Element {
    I8,
    I32,
    F16,
    Bf16,
    F32,
}

impl Element {
    const COUNT: usize = Self::F32 as usize + 1;

    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::F32 => 4,
        }
    }

    /// The accumulator type for inputs of this type.
    fn accumulator(self) -> Self {
        if self == Self::I8 { Self::I32 } else { Self::F32 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub input: Element,
    pub output: Element,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    /// The leading dimensions of the weights and of the output. The activations are contiguous.
    pub weight_stride: usize,
    pub output_stride: usize,
}

impl Shape {
    fn dense(input: Element, output: Element, m: usize, k: usize, n: usize) -> Self {
        Self { input, output, m, k, n, weight_stride: k, output_stride: n }
    }

    /// The sizes of the weights, the activations and the output.
    pub fn operand_bytes(self) -> [usize; 3] {
        let Self { input, output, m, k, n, weight_stride, output_stride } = self;
        [(n, weight_stride, input), (m, k, input), (m, output_stride, output)]
            .map(|(height, width, element)| height.saturating_mul(width).saturating_mul(element.bytes()))
    }

    /// The bits of alpha, which is 1 in the accumulator type. Beta is 0, which has the same bits in I32 and F32.
    fn alpha_bits(self) -> u32 {
        if self.input.accumulator() == Element::I32 { 1 } else { 1.0_f32.to_bits() }
    }

    /// Accepts only the cases that all the libraries document. The sizes of an accepted shape fit an `i32`.
    pub fn check(self) -> Result<(), String> {
        let Self { k, n, weight_stride, output_stride, .. } = self;
        if !self.operand_bytes().iter().all(|bytes| (1..=MAX_OPERAND_BYTES).contains(bytes)) {
            Err(format!("{self:?} has an operand that is empty or over 2 GiB"))
        } else if ![k, n, weight_stride, output_stride]
            .iter()
            .all(|width| width.is_multiple_of(WIDTH_MULTIPLE))
        {
            Err(format!("the widths of {self:?} are not multiples of {WIDTH_MULTIPLE}"))
        } else if weight_stride < k || output_stride < n {
            Err(format!("the rows of {self:?} overlap"))
        } else {
            Ok(())
        }
    }
}

/// One call of the library: `output[M][N] = activations[M][K] * transpose(weights[N][K])`.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub(crate) shape: Shape,
    /// The weights, the activations and the output.
    pub operands: [Address; 3],
}

impl Gemm {
    fn check(&self) -> Result<(), String> {
        if !self.operands.iter().all(|address| address.is_multiple_of(OPERAND_ALIGNMENT)) {
            return Err(format!("an operand is not aligned to {OPERAND_ALIGNMENT} bytes"));
        }
        self.shape.check()
    }
}

#[derive(Clone, Copy)]
enum Api {
    Lt(LtApi),
    Rocblas(RocblasApi),
}

/// One stream's handle on the library.
pub(crate) enum Session {
    Lt(lt::Session),
    Rocblas(rocblas::Session),
}

impl Session {
    /// rocBLAS keeps the `stream` that it was opened on.
    fn gemm(&mut self, stream: SendHandle, gemm: Gemm) -> Result<(), String> {
        match self {
            Self::Lt(session) => session.gemm(stream, gemm),
            Self::Rocblas(session) => session.gemm(gemm),
        }
    }
}

/// One card's library. It is loaded when it is first asked about, since that maps hundreds of megabytes.
pub(crate) struct Blas {
    context: Arc<Context>,
    target: Target,
    api: OnceLock<Result<(BlasLibrary, Api), String>>,
    /// The self-test's result for each input type.
    self_tests: [OnceLock<Result<(), String>>; Element::COUNT],
    handles: Arc<lt::HandlePool>,
    warning: Once,
    /// How many GEMMs the library ran, and how many fell back to our kernels.
    pub gemm_counts: [AtomicUsize; 2],
}

impl Blas {
    pub fn new(context: Arc<Context>, target: Target) -> Self {
        Self {
            handles: Arc::new(lt::HandlePool::new(context.clone())),
            context,
            target,
            api: OnceLock::new(),
            self_tests: Default::default(),
            warning: Once::new(),
            gemm_counts: Default::default(),
        }
    }

    /// The card's library, if it loads and has kernels for the card. This does not touch the card.
    pub fn find(&self) -> Result<BlasLibrary, String> {
        self.loaded().map(|(library, _)| library)
    }

    fn loaded(&self) -> Result<(BlasLibrary, Api), String> {
        self.api.get_or_init(|| self.load_first()).clone()
    }

    fn load_first(&self) -> Result<(BlasLibrary, Api), String> {
        let mut reasons = Vec::new();
        for &kind in self.target.caps().blas {
            match self.load(kind) {
                Ok(api) => return Ok((kind, api)),
                Err(reason) => reasons.push(reason),
            }
        }
        Err(if reasons.is_empty() {
            format!("no BLAS is known to work on {}", self.target)
        } else {
            reasons.join(", and ")
        })
    }

    fn load(&self, kind: BlasLibrary) -> Result<Api, String> {
        let wanted = match kind {
            BlasLibrary::CublasLt => search::CUBLAS_LT,
            BlasLibrary::HipblasLt => search::HIPBLAS_LT,
            BlasLibrary::Rocblas => search::ROCBLAS,
        };
        let mut search = self.context.driver.search.clone();
        if self.target.compute_capability().is_some_and(|capability| capability < 75) {
            // CUDA 13 has no kernels for Pascal and Volta.
            search = search.for_release(12);
        }
        search.find(wanted, |library| self.accept(library, kind)).map_err(|reason| reason.to_string())
    }

    fn accept(&self, library: &Library, kind: BlasLibrary) -> Result<Api, String> {
        let vendor = self.target.vendor();
        let (api, function) = match kind {
            BlasLibrary::Rocblas => {
                RocblasApi::load(library, vendor).map(|api| (Api::Rocblas(api), api.create))?
            }
            _ => LtApi::load(library, vendor).map(|api| (Api::Lt(api), api.create))?,
        };
        let file = os::file_of(function as usize).unwrap_or_default();
        match &api {
            Api::Rocblas(api) => tensile::check_rocblas(&file, &rocblas::version(api), &self.target)?,
            Api::Lt(_) if vendor == Vendor::Amd => tensile::check_hipblaslt(&file, &self.target)?,
            Api::Lt(_) => {}
        }
        log::debug!("{}: {kind} is {}", self.context.name, file.display());
        Ok(api)
    }

    /// False once it is known that the library cannot run GEMMs on `input`, or only slowly.
    pub fn may_support(&self, input: Element) -> bool {
        // For F16, cuBLASLt picks kernels for tensor cores on every sm_75 card.
        let is_emulated = input == Element::F16 && self.target.lacks_tensor_cores();
        !is_emulated
            && self.loaded().is_ok()
            && !matches!(self.self_tests[input as usize].get(), Some(Err(_)))
    }

    /// Starts `gemm` on `stream`, whose session this opens if need be. The context must be current.
    pub fn gemm(&self, session: &mut Option<Session>, stream: SendHandle, gemm: Gemm) -> Result<(), String> {
        gemm.check()?;
        self.loaded()?;
        let session = self.tested_session(session, stream, gemm.shape.input).inspect_err(|reason| {
            self.warning.call_once(|| log::warn!("{}: {reason}; using our own kernels", self.context.name));
        })?;
        session.gemm(stream, gemm)
    }

    /// Opens the session and runs the self-test, if either is still to do. Running out of memory may be temporary, so
    /// only the self-test's result is cached.
    fn tested_session<'a>(
        &self,
        slot: &'a mut Option<Session>,
        stream: SendHandle,
        input: Element,
    ) -> Result<&'a mut Session, String> {
        let ((library, api), verdict) = (self.loaded()?, &self.self_tests[input as usize]);
        verdict.get().cloned().unwrap_or(Ok(()))?;
        let mut session = slot.take().map_or_else(|| self.open(api, stream), Ok)?;
        if verdict.get().is_none() {
            let outcome = self_test::run(&self.context, &mut session, stream, input)
                .map_err(|error| error.to_string())?;
            verdict.get_or_init(|| {
                outcome.map_err(|reason| format!("{library} failed its self-test for {input:?}: {reason}"))
            });
        }
        verdict.wait().clone().map(|()| slot.insert(session))
    }

    fn open(&self, api: Api, stream: SendHandle) -> Result<Session, String> {
        if self.target.vendor() == Vendor::Amd
            && memory(&self.context).map_err(|error| error.to_string())?.free < AMD_MIN_FREE_BYTES
        {
            return Err(format!("too little memory is free to start {}", self.find()?));
        }
        Ok(match api {
            Api::Lt(api) => Session::Lt(lt::Session::open(api, &self.handles)?),
            Api::Rocblas(api) => Session::Rocblas(rocblas::Session::open(api, &self.context, stream)?),
        })
    }
}

fn succeeded(status: Status, action: &str) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("the BLAS returned status {status} on {action}")) }
}

fn untyped<T>(value: &T) -> *const c_void {
    std::ptr::from_ref(value).cast()
}
