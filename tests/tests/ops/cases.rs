//! The conformance cases and the fork's vectors, on each kind of device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;
use std::{env, fs};

use gyre::{DType, DeviceKind, Int8Preference, Op, Signature};
use gyre_conformance::{Case, Failure, Loaded, SEED, Size, cases};
use gyre_gpu::arch::Target;
use gyre_tests::sim::{LaneOrder, Simulator};
use rayon::prelude::*;

use crate::catalog::{CARDS, profile};
use crate::fusion::scalar::Scalar;
use crate::router::Filtered;
use crate::subjects::{self, Subject};
use crate::vectors;

const REFUSALS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data/refusals.txt");
const LEGEND: &str = "The conformance cases that planners refuse, under the targets that refuse them. BLOCKS is each block format.\n\
                      A target such as hopper-80-mma is sm_90a, held to that feature level and INT8 route, and gfx942-mma has that route.\n";

/// `name` for each block format if it has the word BLOCKS, and otherwise unchanged.
fn expanded(name: &str) -> impl Iterator<Item = String> {
    DType::BLOCKS.iter().map(move |dtype| name.replace("BLOCKS", dtype.name()))
}

/// The names of the cases that each target is known to refuse.
fn expected_refusals() -> BTreeMap<String, BTreeSet<String>> {
    let mut by_target = BTreeMap::<_, BTreeSet<_>>::new();
    for section in fs::read_to_string(REFUSALS).unwrap().split("\n# ").skip(1) {
        let (targets, names) = section.split_once('\n').unwrap();
        for target in targets.split(' ') {
            by_target.entry(target.to_owned()).or_default().extend(names.lines().flat_map(expanded));
        }
    }
    by_target
}

/// The name of each case up to `largest`, with the signature that it first asks a device to plan.
fn signatures(largest: Size) -> Vec<(String, Signature)> {
    let (sender, asked) = mpsc::channel();
    let probe =
        Filtered(move |signature: &Signature| sender.send(signature.clone()).is_err(), subjects::cpu());
    let chosen = cases().into_iter().filter(|case| case.size <= largest);
    let signatures = chosen.map(|case| {
        assert!(matches!(case.run(&probe, SEED), Err(Failure::Refused(_))), "{} plans nothing", case.name);
        (case.name, asked.try_recv().unwrap())
    });
    signatures.collect()
}

/// A device that lacks an op, or a planner that loses a fusion, adds lines to the file.
#[test]
fn each_target_refuses_exactly_the_listed_cases() {
    let cpu = subjects::cpu();
    let defaults = CARDS
        .map(|(name, sms)| (name.to_owned(), profile(&name.parse().unwrap(), sms, Int8Preference::Auto)));
    let forced = subjects::ROUTES[1..].iter().map(|&(route, level)| {
        let props = profile(&"sm_90a".parse::<Target>().unwrap().capped(level), 132, route);
        (format!("hopper-{}-{}", level.unwrap_or(90), props.int8_route), props)
    });
    let amd = CARDS.into_iter().chain([("gfx900", 64)]).filter(|card| card.0.starts_with("gfx"));
    let own_routes = amd.map(|(name, sms)| {
        let props = profile(&name.parse().unwrap(), sms, Int8Preference::Tensor);
        (format!("{name}-{}", props.own_route), props)
    });
    let own_routes = own_routes.filter(|(name, _)| name.ends_with("mma") || name.starts_with("gfx900"));
    let cards: Vec<_> = defaults.into_iter().chain(forced).chain(own_routes).collect();
    let mut by_targets = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, signature) in signatures(Size::Medium) {
        let cards = cards.iter().filter(|(_, card)| gyre_gpu::ops::plan(card, &signature).is_err());
        let targets =
            cpu.plan(&signature).is_err().then_some("cpu").into_iter().chain(cards.map(|card| &*card.0));
        by_targets.entry(targets.collect::<Vec<_>>().join(" ")).or_default().insert(name);
    }
    by_targets.remove("");
    let mut text = LEGEND.to_owned();
    for (targets, names) in by_targets {
        let collapsed = |name: &String| {
            let mut patterns = DType::BLOCKS.iter().map(|dtype| name.replace(dtype.name(), "BLOCKS"));
            patterns
                .find(|it| it != name && expanded(it).all(|it| names.contains(&it)))
                .unwrap_or(name.clone())
                + "\n"
        };
        text += &format!(
            "\n# {targets}\n{}",
            String::from_iter(names.iter().map(collapsed).collect::<BTreeSet<_>>())
        );
    }
    if env::var_os("GYRE_TEST_REWRITE").is_some() {
        fs::write(REFUSALS, &text).unwrap();
    }
    let kept = fs::read_to_string(REFUSALS).unwrap();
    let difference = kept.lines().zip(text.lines()).find(|(kept, now)| kept != now);
    let advice =
        "if that is meant, run `GYRE_TEST_REWRITE=1 cargo test -p gyre-tests --test ops refuses_exactly`";
    assert!(kept == text, "the refusals have changed; {advice}\n{difference:#?}");
}

/// Serde lists every variant of `Op` in its error, so this needs no list of its own.
#[test]
fn every_op_has_a_small_case() {
    let error = serde_json::from_str::<Op>(r#""?""#).unwrap_err().to_string();
    let mut untested: BTreeSet<&str> = error.split('`').skip(3).step_by(2).collect();
    assert!(untested.contains("MatMul"), "{error}");
    for (_, signature) in signatures(Size::Small) {
        untested.remove(serde_json::to_string(&signature.op()).unwrap().split('"').nth(1).unwrap());
    }
    assert!(untested.is_empty(), "there are no small cases for {untested:?}");
}

#[test]
fn a_wrong_byte_in_or_beside_any_output_is_seen() {
    let (device, all) = (Scalar::new(), cases());
    for op in ["rope_cache", "routing", "formula"] {
        let problem = all.iter().filter(|case| case.op() == op).find_map(|case| case.problem(SEED)).unwrap();
        for (output, desc) in problem.signature.outputs().iter().enumerate() {
            // The guards on both sides, and the byte that holds the sign of the last value.
            for offset in [-1, desc.span() as isize, desc.span() as isize - 1] {
                let loaded = Loaded::new(&device, &problem).unwrap();
                loaded.run(&device).unwrap();
                loaded.verify(&problem).unwrap();
                let at = &loaded.step.outputs()[output];
                at.buffer.write(at.offset.strict_add_signed(offset), &[0x55]).unwrap();
                assert!(
                    matches!(loaded.verify(&problem), Err(Failure::Wrong(_))),
                    "{op}, output {output}, byte {offset}"
                );
            }
        }
    }
}

/// Runs the cases up to `largest` whose names start with `prefix`. Those that the device refuses must be exactly
/// those of one target of its kind.
pub fn passes(subject: &Subject, largest: Size, prefix: &str) {
    let chosen = cases().into_iter().filter(|case| case.size <= largest && case.name.starts_with(prefix));
    judge(subject, chosen.map(|case| (case.run(&*subject.device, SEED), case.name)));
}

/// The same for all the cases up to `largest` on several devices. Every core takes cases, since the reference and the
/// kernels' compiler need far longer than a real card does. The devices take turns, so that a run that is cut short
/// still has verdicts.
pub fn pass_on_each(subjects: &[Subject], largest: Size) {
    let chosen: Vec<_> = cases().into_iter().filter(|case| case.size <= largest).collect();
    for subject in subjects {
        let run = |case: &Case| (case.run(&*subject.device, SEED), case.name.clone());
        judge(subject, chosen.par_iter().with_max_len(1).map(run).collect::<Vec<_>>().into_iter());
    }
}

fn judge(subject: &Subject, outcomes: impl Iterator<Item = (Result<String, Failure>, String)>) {
    let (mut passed, mut refused, mut failures) = (Vec::new(), Vec::new(), Vec::new());
    for (outcome, name) in outcomes {
        match outcome {
            Ok(_) => passed.push(name),
            Err(Failure::Refused(_)) => refused.push(name),
            Err(failure) => failures.push(format!("{name}: {failure}")),
        }
    }
    assert!(!passed.is_empty() && failures.is_empty(), "on {}:\n{}", subject.name, failures.join("\n"));
    let is_cpu = subject.device.info().kind == DeviceKind::Cpu;
    let is_listed = expected_refusals().iter().any(|(target, names)| {
        (target == "cpu") == is_cpu
            && refused.iter().all(|name| names.contains(name))
            && !passed.iter().any(|name| names.contains(name))
    });
    assert!(is_listed, "no target refuses what {} does: {refused:#?}", subject.name);
    vectors::check(subject);
    println!("{}: {} cases and the vectors pass", subject.name, passed.len());
}

#[test]
fn every_cpu_tier_passes_the_small_cases() {
    pass_on_each(&subjects::cpu_tiers(), Size::Small);
}

#[test]
#[ignore = "takes minutes"]
fn the_best_cpu_tier_passes_whole_layers() {
    passes(subjects::cpu_tiers().last().unwrap(), Size::Medium, "");
}

pub fn simulate(simulator: Simulator, route: Int8Preference, prefix: &str) {
    passes(&subjects::simulated(&simulator, route), Size::Small, prefix);
}

#[test]
fn simulated_ampere_passes_with_tensor_cores_and_async_copies() {
    simulate(Simulator::new("sm_86"), Int8Preference::Auto, "");
}

#[test]
fn simulated_turing_passes_with_tensor_cores() {
    for prefix in
        ["matmul_int8", "matmul q4_K 1", "matmul q6_K 11x", "matmul iq4_xs 11x", "convolution_3d f16"]
    {
        simulate(Simulator::new("sm_75").lane_order(LaneOrder::Reverse), Int8Preference::Auto, prefix);
    }
}

#[test]
fn simulated_pascal_passes_with_its_fused_gemm() {
    for prefix in ["matmul q4_K 13x", "matmul q4_K 61x", "matmul q6_K 11x"] {
        simulate(Simulator::new("sm_61").lane_order(LaneOrder::Reverse), Int8Preference::Auto, prefix);
    }
}

/// Few outputs and many rows make some rows cancel, which shows any bits that the bias of a dot product costs.
#[test]
fn simulated_pascal_keeps_the_low_bits_of_half_scales() {
    let subject = subjects::simulated(&Simulator::new("sm_61"), Int8Preference::Auto);
    passes(&subject, Size::Medium, "matmul_id 600 tokens by q6_K");
}

#[test]
#[ignore = "takes minutes"]
fn simulated_turing_and_pascal_pass_every_small_case() {
    ["sm_75", "sm_61"].into_iter().for_each(|card| simulate(Simulator::new(card), Int8Preference::Auto, ""));
}

#[test]
fn simulated_turing_attends_on_tensor_cores() {
    // These widths have decode and prefill kernels, and compile one kernel each.
    for prefix in ["attention [64,", "attention [24,", "attention_int8 [64,"] {
        simulate(Simulator::new("sm_75").lane_order(LaneOrder::Reverse), Int8Preference::Auto, prefix);
    }
}

#[test]
fn simulated_cdna2_keeps_the_subnormals_of_a_convolution() {
    simulate(Simulator::new("gfx90a"), Int8Preference::Auto, "convolution of");
}

#[test]
fn simulated_rdna3_runs_a_delta_net_in_chunks() {
    let simulator = Simulator::new("gfx1100").lane_order(LaneOrder::Reverse);
    passes(&subjects::simulated(&simulator, Int8Preference::Auto), Size::Small, "gated_delta_net of one key");
    assert!(simulator.launches().iter().any(|kernel| kernel == "gyre_chunk_scan_mma"));
}

#[test]
fn a_simulated_card_with_many_sms_merges_many_splits_of_the_keys() {
    for sm_count in [24, 64] {
        simulate(
            Simulator::new("sm_86").sm_count(sm_count),
            Int8Preference::Auto,
            "attention [16, 16], heads [2, 1]",
        );
    }
}

#[test]
fn simulated_ampere_passes_with_cublaslt_and_dp4a() {
    simulate(Simulator::new("sm_86"), Int8Preference::Blas, "matmul_int8");
    simulate(Simulator::new("sm_86").lane_order(LaneOrder::Reverse), Int8Preference::Dp4a, "matmul_int8");
}

#[test]
fn simulated_rdna2_passes_with_sdot4_and_rocblas() {
    for prefix in ["matmul_int8", "matmul q4_K", "linear 1x", "w4a8", "attention [64,", "rms_norm", "softmax"]
    {
        simulate(Simulator::new("gfx1030"), Int8Preference::Dp4a, prefix);
    }
    simulate(Simulator::new("gfx1030"), Int8Preference::Auto, "matmul_int8");
}

#[test]
fn simulated_cdna_passes_in_waves_of_64_with_sdot4_and_hipblaslt() {
    for prefix in ["matmul_int8", "rms_norm", "softmax"] {
        simulate(Simulator::new("gfx942").lane_order(LaneOrder::Reverse), Int8Preference::Dp4a, prefix);
    }
    simulate(Simulator::new("gfx942"), Int8Preference::Auto, "matmul_int8");
}

#[test]
fn simulated_rdna3_passes_with_sudot4() {
    simulate(Simulator::new("gfx1100"), Int8Preference::Dp4a, "matmul_int8 21 rows");
}
