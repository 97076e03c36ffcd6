//! Drives a simulator through the vendors' functions alone, so that a test can do what gyre never would.

use std::ffi::{CString, c_char};
use std::ptr::{null, null_mut};

use gyre_gpu::arch::{Target, Vendor};
use gyre_gpu::os::Library;
use gyre_gpu::vendor::compiler::CompilerApi;
use gyre_gpu::vendor::driver::{CudaApi, DriverApi};
use gyre_gpu::vendor::{Address, Handle, Status};
use gyre_tests::sim::Simulator;

/// Every test kernel is `gyre_test`, with a body of its own and these in scope.
const PREAMBLE: &str = r#"
#if SIM_HIP
#define shuffle_xor(value, mask) __shfl_xor(value, mask)
#else
#include "arch/ptx.cuh"
#define shuffle_xor(value, mask) __shfl_xor_sync(~0u, value, mask)
#endif
struct Arguments { int* data; };
extern "C" __global__ void __launch_bounds__(256) gyre_test(const Arguments arguments) {
    int* const data = arguments.data;
    const int lane = threadIdx.x;
"#;

/// A launch's sizes.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
}

impl Sizes {
    pub const ONE_BLOCK: Self = Self { grid: [1; 3], threads: 128, shared_bytes: 0 };
}

/// The first card of a simulator, current on this thread, with one non-blocking stream.
pub struct RawGpu {
    pub simulator: Simulator,
    pub vendor: Vendor,
    pub driver: DriverApi,
    pub stream: Handle,
    target: String,
}

impl RawGpu {
    pub fn new(target: &str) -> Self {
        Self::on(Simulator::new(target), target)
    }

    pub fn on(simulator: Simulator, target: &str) -> Self {
        let vendor = target.parse::<Target>().unwrap().vendor();
        let library = open(&simulator, vendor, "libcuda.so.1", "libamdhip64.so.6");
        let driver = DriverApi::load(&library, vendor).unwrap();
        let (mut context, mut stream) = (null_mut(), null_mut());
        // SAFETY: the pointers are to locals of the declared types.
        unsafe {
            assert_eq!((driver.init)(0), 0);
            if let Ok(cuda) = CudaApi::load(&library, vendor) {
                assert_eq!((cuda.context_retain)(&mut context, 0), 0);
                assert_eq!((cuda.context_push)(context), 0);
            }
            assert_eq!((driver.stream_create)(&mut stream, 1), 0);
        }
        Self { simulator, vendor, driver, stream, target: target.to_owned() }
    }

    pub fn library(&self, nvidia: &str, amd: &str) -> Library {
        open(&self.simulator, self.vendor, nvidia, amd)
    }

    /// Compiles and loads a kernel, or returns the compiler's log.
    pub fn kernel(&self, body: &str) -> Result<Handle, String> {
        let compiler =
            CompilerApi::load(&self.library("libnvrtc.so.12", "libhiprtc.so.6"), self.vendor).unwrap();
        let source = CString::new(format!("{PREAMBLE}#line 1\n{body}\n}}")).unwrap();
        let option = CString::new(format!("--gpu-architecture={}", self.target)).unwrap();
        let (mut program, mut module, mut function, mut bytes) = (null_mut(), null_mut(), null_mut(), 0);
        // SAFETY: the strings outlive the calls, and each buffer has the size that the library asked for.
        unsafe {
            assert_eq!(
                (compiler.create)(&mut program, source.as_ptr(), c"test.cu".as_ptr(), 0, null(), null()),
                0
            );
            let compiled = (compiler.compile)(program, 1, &option.as_ptr()) == 0;
            let (size, get) = if compiled {
                (compiler.code_size, compiler.code)
            } else {
                (compiler.log_size, compiler.log)
            };
            assert_eq!(size(program, &mut bytes), 0);
            let mut output = vec![0u8; bytes];
            assert_eq!(get(program, output.as_mut_ptr().cast::<c_char>()), 0);
            if !compiled {
                return Err(String::from_utf8_lossy(&output).into_owned());
            }
            assert_eq!((self.driver.module_load)(&mut module, output.as_ptr().cast()), 0);
            assert_eq!((self.driver.module_function)(&mut function, module, c"gyre_test".as_ptr()), 0);
        }
        Ok(function)
    }

    pub fn allocate(&self, bytes: usize) -> Address {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        assert_eq!(unsafe { (self.driver.allocate)(&mut address, bytes) }, 0);
        address
    }

    pub fn upload(&self, bytes: &[u8]) -> Address {
        let address = self.allocate(bytes.len());
        // SAFETY: the source has that many bytes, and is staged before the call returns.
        let status =
            unsafe { (self.driver.copy_to_device)(address, bytes.as_ptr().cast(), bytes.len(), self.stream) };
        assert_eq!(status, 0);
        address
    }

    /// Reads `count` words through `stream`, or returns the fault that stopped it.
    pub fn download(&self, address: Address, count: usize, stream: Handle) -> Result<Vec<i32>, String> {
        let mut words = vec![0; count];
        // SAFETY: `words` has that many bytes, and outlives the synchronization.
        let status = unsafe {
            (self.driver.copy_to_host)(words.as_mut_ptr().cast(), address, 4 * count, stream)
                | (self.driver.stream_synchronize)(stream)
        };
        self.outcome(status).map(|()| words)
    }

    pub fn launch(&self, kernel: Handle, sizes: Sizes, mut data: Address) -> Result<(), String> {
        let Sizes { grid: [x, y, z], threads, shared_bytes } = sizes;
        let mut parameter = (&raw mut data).cast();
        let launch = self.driver.launch;
        // SAFETY: `data` is the kernel's whole argument, and is copied before the call returns.
        self.outcome(unsafe {
            launch(kernel, x, y, z, threads, 1, 1, shared_bytes, self.stream, &mut parameter, null_mut())
        })
    }

    /// Runs `body` as one block over `words`.
    pub fn run(&self, body: &str, words: &[i32]) -> Result<Vec<i32>, String> {
        let data = self.upload(bytemuck::cast_slice(words));
        self.launch(self.kernel(body).unwrap(), Sizes { shared_bytes: 2048, ..Sizes::ONE_BLOCK }, data)?;
        self.download(data, words.len(), self.stream)
    }

    /// A fault must fail its call, and a call must fail for no other reason.
    pub fn outcome(&self, status: Status) -> Result<(), String> {
        let faults = self.simulator.take_faults();
        assert_eq!(status == 0, faults.is_empty(), "status {status} with faults {faults:?}");
        if status == 0 { Ok(()) } else { Err(faults.join("\n")) }
    }
}

fn open(simulator: &Simulator, vendor: Vendor, nvidia: &str, amd: &str) -> Library {
    Library::open(&simulator.library_dir().join(if vendor == Vendor::Nvidia { nvidia } else { amd })).unwrap()
}

/// Checks that `outcome` is a failure whose text holds `cause`.
#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(outcome: Result<T, String>, cause: &str) {
    let message = outcome.expect_err(cause);
    assert!(message.contains(cause), "expected `{cause}` in: {message}");
}
