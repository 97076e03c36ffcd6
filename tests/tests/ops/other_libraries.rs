//! gyre beside another library that uses the same NVIDIA card, and its primary context, from another thread.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::thread;

use fastrand::Rng;
use gyre_conformance::{Linear, Loaded, Problem};
use gyre_gpu::arch::Vendor;
use gyre_gpu::os::Library;
use gyre_gpu::vendor::driver::{CudaApi, DriverApi, GraphApi};
use gyre_gpu::vendor::{Handle, Status};
use gyre_graph::{Device, Step};
use gyre_ops::DType;
use gyre_tests::tools;

use crate::hardware::routes;

/// The driver, with the first card current on this thread.
fn driver() -> Option<Library> {
    let Ok(library) = Library::open("libcuda.so.1".as_ref()) else {
        tools::skip("there is no NVIDIA card");
        return None;
    };
    let (cuda, mut context) = (CudaApi::load(&library, Vendor::Nvidia).unwrap(), null_mut());
    // SAFETY: gyre has started the driver, and the pointer is to a local.
    unsafe { assert_eq!([(cuda.context_retain)(&mut context, 0), (cuda.context_push)(context)], [0; 2]) };
    Some(library)
}

/// Allocates, loads kernels, starts the BLAS, builds and replays a CUDA graph, checks its results, and frees it all.
fn work(device: &dyn Device) {
    let rng = &mut Rng::with_seed(8);
    let problems = [
        Linear::new([64, 512, 512], 64).problem(rng).unwrap(),
        Problem::matmul(rng, DType::F32, [64, 512, 512]).unwrap(),
    ];
    let loaded = problems.each_ref().map(|problem| Loaded::new(device, problem).unwrap());
    let steps: Arc<[Step]> = (0..200).map(|at| loaded[usize::from(at % 20 == 0)].step.clone()).collect();
    let (mut queue, _pinned) = (device.open_queue().unwrap(), device.allocate_pinned(64).unwrap());
    for _ in 0..3 {
        loaded.iter().for_each(|loaded| loaded.poison().unwrap());
        queue.replay(&steps).unwrap();
        queue.synchronize().unwrap();
    }
    loaded.iter().zip(&problems).for_each(|(loaded, problem)| loaded.verify(problem).unwrap());
}

#[test]
fn another_thread_may_wait_for_the_whole_card_at_any_time() {
    let (_turn, routes) = routes();
    let Some((route, driver)) = routes.first().and_then(|route| Some((route, driver()?))) else { return };
    // SAFETY: that is the function's type.
    let wait: unsafe extern "C" fn() -> Status = unsafe { driver.function("cuCtxSynchronize") }.unwrap();
    thread::scope(|scope| {
        let ours = scope.spawn(|| (0..10).for_each(|_| work(&*route.device)));
        while !ours.is_finished() {
            // SAFETY: a context is current.
            assert_eq!(unsafe { wait() }, 0);
        }
    });
}

#[test]
fn the_capture_of_another_thread_survives_all_the_work_of_a_device() {
    const GLOBAL_MODE: c_int = 0;
    let (_turn, routes) = routes();
    let Some((route, driver)) = routes.first().and_then(|route| Some((route, driver()?))) else {
        return;
    };
    let api = DriverApi::load(&driver, Vendor::Nvidia).unwrap();
    let (mut stream, mut graph, mut address) = (null_mut(), null_mut(), 0);
    // SAFETY: those are the functions' types, the pointers are to locals, and each handle is live when it is used.
    unsafe {
        let begin: unsafe extern "C" fn(Handle, c_int) -> Status =
            driver.function("cuStreamBeginCapture_v2").unwrap();
        let end: unsafe extern "C" fn(Handle, *mut Handle) -> Status =
            driver.function("cuStreamEndCapture").unwrap();
        assert_eq!([(api.stream_create)(&mut stream, 1), (api.allocate)(&mut address, 64)], [0; 2]);
        assert_eq!([begin(stream, GLOBAL_MODE), (api.fill)(address, 1, 64, stream)], [0; 2]);
        let worked = thread::scope(|scope| scope.spawn(|| work(&*route.device)).join());
        assert_eq!([(api.fill)(address, 2, 64, stream), end(stream, &mut graph)], [0; 2]);
        worked.unwrap();
        (GraphApi::load(&driver, Vendor::Nvidia).unwrap().destroy_graph)(graph);
        assert_eq!([(api.free)(address), (api.stream_destroy)(stream)], [0; 2]);
    }
}
