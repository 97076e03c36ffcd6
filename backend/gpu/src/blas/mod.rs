//! GEMMs in the vendor's library, behind the guards that keep it from aborting the host or giving wrong sums.
//!
//! The libraries are column-major, where our row-major `output[rows][columns]` is a matrix of `columns` by
//! `rows`. So each call is `D = transpose(A) * B` with the weights as A and the activations as B, both stored
//! with `depth` as their leading dimension. That is also the one form for which there are fast INT8 kernels.

mod lt;
mod rocblas;

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Once, OnceLock};

use gyre_graph::Buffer;

use crate::context::{Context, Shared};
use crate::memory::{Allocation, memory};
use crate::os::{self, Library};
use crate::route::BlasLibrary;
use crate::target::{Target, Vendor};
use crate::vendor::blas::{LtApi, RocblasApi};
use crate::vendor::search::{self, Wanted};
use crate::vendor::{Address, Status};

/// What the fast kernels of every library want of each operand's address.
const OPERAND_ALIGNMENT: u64 = 16;
/// cuBLASLt's INT8 kernels want the leading dimensions in multiples of this.
const WIDTH_MULTIPLE: usize = 4;
/// Some kernels index an operand with 32 bits.
pub(crate) const LARGEST_OPERAND_BYTES: usize = i32::MAX as usize;
/// AMD's libraries allocate as they start, and end the process if that fails.
const AMD_START_BYTES: usize = 192 << 20;

/// `sums[rows][columns] = activations[rows][depth] * weights[columns][depth]`, all dense.
#[derive(Clone, Copy, Debug)]
pub struct Int8Gemm {
    /// The address of the I8 weights.
    pub weights: u64,
    /// The address of the I8 activations.
    pub activations: u64,
    /// The address of the I32 result.
    pub sums: u64,
    /// Rows of activations.
    pub rows: usize,
    /// Values in a row of either input.
    pub depth: usize,
    /// Rows of weights.
    pub columns: usize,
}

/// The types of a GEMM in the vendor's library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum VendorGemm {
    /// BF16 in and out, summed in F32.
    Bf16,
    /// I8 in, I32 out.
    Int8,
}

impl VendorGemm {
    /// The bits of alpha, which is 1 in the type of the sums. Beta is 0, which is the same bits in both.
    fn one(self) -> u32 {
        match self {
            Self::Bf16 => 1.0_f32.to_bits(),
            Self::Int8 => 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub kind: VendorGemm,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

impl Shape {
    /// Of the weights, the activations and the output.
    pub fn operand_bytes(self) -> [usize; 3] {
        let (input, output) = match self.kind {
            VendorGemm::Bf16 => (2, 2),
            VendorGemm::Int8 => (1, 4),
        };
        [(self.columns, self.depth, input), (self.rows, self.depth, input), (self.rows, self.columns, output)]
            .map(|(rows, width, bytes)| rows.saturating_mul(width).saturating_mul(bytes))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Gemm {
    pub shape: Shape,
    /// The weights, the activations and the output.
    pub operands: [Address; 3],
}

impl From<Int8Gemm> for Gemm {
    fn from(Int8Gemm { weights, activations, sums, rows, depth, columns }: Int8Gemm) -> Self {
        Self {
            shape: Shape { kind: VendorGemm::Int8, rows, depth, columns },
            operands: [weights, activations, sums],
        }
    }
}

impl Gemm {
    /// Keeps the libraries to the cases that all of them document. What passes has sizes that fit an `i32`.
    fn check(&self) -> Result<(), String> {
        let Shape { depth, columns, .. } = self.shape;
        if !self.shape.operand_bytes().iter().all(|bytes| (1..=LARGEST_OPERAND_BYTES).contains(bytes)) {
            Err(format!("{:?} has an operand that is empty or over 2 GiB", self.shape))
        } else if !depth.is_multiple_of(WIDTH_MULTIPLE) || !columns.is_multiple_of(WIDTH_MULTIPLE) {
            Err(format!("the widths of {:?} are not multiples of {WIDTH_MULTIPLE}", self.shape))
        } else if !self.operands.iter().all(|address| address.is_multiple_of(OPERAND_ALIGNMENT)) {
            Err(format!("an operand is not aligned to {OPERAND_ALIGNMENT} bytes"))
        } else {
            Ok(())
        }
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
    fn multiply(&mut self, gemm: Gemm) -> Result<(), String> {
        match self {
            Self::Lt(session) => session.multiply(gemm),
            Self::Rocblas(session) => session.multiply(gemm),
        }
    }
}

/// One card's library. It is loaded when it is first asked about, since that maps hundreds of megabytes.
pub(crate) struct Blas {
    context: Arc<Context>,
    target: Target,
    api: OnceLock<Result<Api, String>>,
    self_test: OnceLock<Result<(), String>>,
    warning: Once,
    /// How many INT8 products it ran, and how many it left to our kernels.
    pub int8_outcomes: [AtomicUsize; 2],
}

impl Blas {
    pub fn new(context: Arc<Context>, target: Target) -> Self {
        Self {
            context,
            target,
            api: OnceLock::new(),
            self_test: OnceLock::new(),
            warning: Once::new(),
            int8_outcomes: Default::default(),
        }
    }

    /// The card's library, if it loads and has kernels for the card. This does not touch the card.
    pub fn find(&self) -> Result<BlasLibrary, String> {
        self.api().and(self.library())
    }

    fn library(&self) -> Result<BlasLibrary, String> {
        BlasLibrary::of(&self.target).ok_or_else(|| format!("no BLAS is known to work on {}", self.target))
    }

    fn api(&self) -> Result<Api, String> {
        self.api.get_or_init(|| self.load()).clone()
    }

    fn load(&self) -> Result<Api, String> {
        let kind = self.library()?;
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
        search.find(wanted, |library| self.accept(library, kind, wanted)).map_err(|reason| reason.to_string())
    }

    fn accept(&self, library: &Library, kind: BlasLibrary, wanted: Wanted) -> Result<Api, String> {
        let vendor = self.target.vendor();
        let (api, function) = match kind {
            BlasLibrary::Rocblas => {
                RocblasApi::load(library, vendor).map(|api| (Api::Rocblas(api), api.create))?
            }
            _ => LtApi::load(library, vendor).map(|api| (Api::Lt(api), api.create))?,
        };
        let file = os::file_of(function as usize).unwrap_or_default();
        if vendor == Vendor::Amd {
            search::check_tensile_kernels(wanted, &file, &self.target)?;
        }
        log::debug!("{}: {kind} is {}", self.context.name, file.display());
        Ok(api)
    }

    /// Starts `gemm` on `stream`, whose session this opens if need be. The context must be current.
    pub fn multiply(&self, session: &mut Option<Session>, stream: Shared, gemm: Gemm) -> Result<(), String> {
        gemm.check()?;
        let session = match session {
            Some(session) => session,
            None => session.insert(self.open(self.api()?, stream).inspect_err(|reason| {
                self.warning
                    .call_once(|| log::warn!("{}: {reason}; using our own kernels", self.context.name));
            })?),
        };
        session.multiply(gemm)
    }

    /// A shortage of memory may pass, so only the self-test's verdict is kept.
    fn open(&self, api: Api, stream: Shared) -> Result<Session, String> {
        self.self_test.get().cloned().unwrap_or(Ok(()))?;
        let library = self.library()?;
        if self.target.vendor() == Vendor::Amd
            && memory(&self.context).map_err(|error| error.to_string())?.free < AMD_START_BYTES
        {
            return Err(format!("too little memory is free to start {library}"));
        }
        let mut session = match api {
            Api::Lt(api) => Session::Lt(lt::Session::open(api, &self.context, stream)?),
            Api::Rocblas(api) => Session::Rocblas(rocblas::Session::open(api, &self.context, stream)?),
        };
        if self.self_test.get().is_none() {
            let verdict = self.test(&mut session, stream).map_err(|error| error.to_string())?;
            self.self_test.get_or_init(|| {
                verdict.map_err(|reason| format!("{library} failed its self-test: {reason}"))
            });
        }
        self.self_test.wait().clone().map(|()| session)
    }

    /// Multiplies matrices of three different sizes over the whole I8 range, and compares every sum. Libraries
    /// have shipped with INT8 kernels that are missing, or that read another layout.
    fn test(&self, session: &mut Session, stream: Shared) -> Result<Result<(), String>, gyre_graph::Error> {
        let shape = Shape { kind: VendorGemm::Int8, rows: 32, depth: 128, columns: 64 };
        let [weight_bytes, activation_bytes, sum_bytes] = shape.operand_bytes();
        let scramble = |index: usize| ((index * index).wrapping_mul(0x9e37_79b1) >> 16) as i8;
        let inputs: Vec<i8> = (0..weight_bytes + activation_bytes).map(scramble).collect();
        let (weights, activations) = inputs.split_at(weight_bytes);

        let buffer = Allocation::new(&self.context, inputs.len() + sum_bytes)?;
        buffer.write(0, bytemuck::cast_slice(&inputs))?;
        buffer.fill(inputs.len(), sum_bytes, 0x55)?;
        let operands = [0, weight_bytes, inputs.len()].map(|offset| buffer.address + offset as Address);
        if let Err(reason) = session.multiply(Gemm { shape, operands }) {
            return Ok(Err(reason));
        }
        // SAFETY: the stream is live, and its context is current.
        let status = unsafe { (self.context.driver.api.stream_synchronize)(stream.0) };
        self.context.check(status, "testing the BLAS")?;
        let mut sums = vec![0_i32; shape.rows * shape.columns];
        buffer.read(inputs.len(), bytemuck::cast_slice_mut(&mut sums))?;

        let dot =
            |a: &[i8], b: &[i8]| a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum::<i32>();
        let exact = activations
            .chunks(shape.depth)
            .flat_map(|row| weights.chunks(shape.depth).map(move |it| dot(row, it)));
        Ok(if exact.eq(sums) { Ok(()) } else { Err("its sums are wrong".into()) })
    }
}

fn succeeded(status: Status, action: &str) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("the BLAS returned status {status} on {action}")) }
}

fn untyped<T>(value: &T) -> *const c_void {
    std::ptr::from_ref(value).cast()
}
