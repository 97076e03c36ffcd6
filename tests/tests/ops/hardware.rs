//! What only a real card can show. These tests say that they were skipped where there is none.

use std::sync::{Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use gyre_conformance::{Linear, Loaded, Size, Z_IMAGE_SHAPES};
use gyre_tests::tools;

use crate::subjects::{self, Subject};
use crate::{blas, cases, hardware_record, router};

const SPARE_BYTES: usize = 256 << 20;
const LARGE_CARD_BYTES: usize = 15 << 30;

/// Some of these tests fill the card, so they take turns.
pub fn routes() -> (MutexGuard<'static, ()>, Vec<Subject>) {
    static CARD: Mutex<()> = Mutex::new(());
    (CARD.lock().unwrap_or_else(PoisonError::into_inner), subjects::real_routes())
}

fn is_large(subject: &Subject) -> bool {
    let is_large = subject.device.memory().unwrap().free >= LARGE_CARD_BYTES;
    if !is_large {
        tools::skip("the card has under 15 GiB free");
    }
    is_large
}

#[test]
fn every_route_passes_whole_layers() {
    let (_turn, routes) = routes();
    if let Some(route) = routes.first() {
        cases::pass_on_each(&routes, Size::Medium);
        hardware_record::report_pass(&route.device.info().description);
    }
}

#[test]
fn f16_weights_take_activations_beyond_their_range() {
    routes().1.iter().take(1).for_each(|route| blas::passes(route, &blas::beyond_f16()));
}

#[test]
fn every_route_is_right_past_two_billion_values() {
    let (_turn, routes) = routes();
    let routes: Vec<_> = routes.iter().take(4).filter(|route| is_large(route)).collect();
    let devices: Vec<_> = routes.iter().map(|route| &*route.device).collect();
    for case in
        gyre_conformance::cases().iter().filter(|case| case.size == Size::Large && !devices.is_empty())
    {
        for (route, outcome) in routes.iter().zip(case.run_on_each(&devices, 7)) {
            outcome.unwrap_or_else(|failure| panic!("{} on {}: {failure}", case.name, route.name));
        }
        println!("{} passes on {} routes", case.name, routes.len());
    }
}

#[test]
fn activations_packed_on_one_device_multiply_on_another() {
    for route in &routes().1 {
        [1, 5, 8104].into_iter().for_each(|rows| router::packs_across(&route.device, [rows, 3840, 384]));
    }
}

#[test]
fn every_cpu_tier_and_gpu_route_gives_the_same_bits_at_z_image_shapes() {
    let (_turn, routes) = routes();
    if routes.is_empty() {
        return;
    }
    let all: Vec<Subject> = subjects::cpu_tiers().into_iter().chain(routes).collect();
    for (shape, group) in Z_IMAGE_SHAPES.into_iter().flat_map(|shape| [(shape, 64), (shape, 256)]) {
        let problem = Linear::new(shape, group).problem(&mut Rng::with_seed(5)).unwrap();
        let mut first = None;
        for subject in &all {
            let loaded = Loaded::new(&*subject.device, &problem).unwrap();
            loaded.run(&*subject.device).unwrap();
            let result = loaded.result().unwrap();
            let Some(first) = &first else {
                loaded.verify(&problem).unwrap();
                first = Some(result);
                continue;
            };
            assert!(result == *first, "{} differs from {} at {shape:?}, G{group}", subject.name, all[0].name);
        }
    }
    println!(
        "the same bits on: {}",
        all.iter().map(|subject| subject.name.as_str()).collect::<Vec<_>>().join("; ")
    );
}

#[test]
fn a_video_layer_runs_with_256_mb_to_spare_and_a_real_shortage_is_an_error() {
    let (_turn, routes) = routes();
    let mut problem = None;
    for Subject { name, device } in routes.iter().take(4).filter(|route| is_large(route)) {
        let problem = problem.get_or_insert_with(|| {
            Linear::new([75600, 5120, 13824], 256).problem(&mut Rng::with_seed(9)).unwrap()
        });
        let loaded = Loaded::new(&**device, problem).unwrap();
        let mut queue = device.open_queue().unwrap();
        let leave = |bytes| device.allocate(device.memory().unwrap().free - bytes).unwrap();

        let _ballast = leave(SPARE_BYTES);
        let more_ballast = leave(SPARE_BYTES / 8);
        let shortage = queue.run(std::slice::from_ref(&loaded.step));
        assert!(matches!(shortage, Err(gyre::Error::OutOfMemory { .. })), "{name}: {shortage:?}");
        drop(more_ballast);
        queue.run(std::slice::from_ref(&loaded.step)).unwrap();
        queue.synchronize().unwrap();
        loaded.verify(problem).unwrap();
    }
}
