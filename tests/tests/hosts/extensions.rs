//! The operator extensions of newer stable-diffusion.cpp, in the stand-in for that host.

use std::fs;

use gyre_tests::sim::Simulator;

use crate::convrot::matches_the_fork;
use crate::models::Subject;
use crate::sd::Generation::{Newer, Older};
use crate::sd::{STEPS, assert_nothing_is_left_to_the_host, assert_one_warning, card, facts};
use crate::support::{Printed, run};

/// A step whose one split came through the executor, with no work for the host's kernels.
const WHOLE: &str = "1 whole splits, 0 single nodes, 0 host kernels";
const BLOCKS: &str = "z_image 2 256 37";

fn subjects() -> [Subject; 2] {
    [Subject::Cpu, card()]
}

/// Runs a command on each device, which must print the bits that the host gives by itself.
fn with_the_hosts_bits(command: &str, words: &str, check: impl Fn(&Subject, &Printed)) {
    let Some(mut host) = Newer.on(&Subject::Cpu) else { return };
    let expected =
        run(host.env_remove("GGML_BACKEND_PATH").args([command, "CPU"]).args(words.split_whitespace()));
    assert!(!facts(&expected, "bits ").is_empty());
    for subject in subjects() {
        let printed = Newer.run(&subject, command, words).unwrap();
        assert_eq!(facts(&printed, "bits "), facts(&expected, "bits "), "{words} on {}", subject.name());
        check(&subject, &printed);
    }
}

fn lines_with<'a>(printed: &'a Printed, part: &str) -> Vec<&'a str> {
    printed.log().into_iter().filter(|line| line.contains(part)).collect()
}

/// A card must take every node, as the host's fallback is unsafe with its memory. The CPU may leave some.
#[track_caller]
fn assert_fallback_or_left(subject: &Subject, printed: &Printed, op: &str, reason: &str) {
    let is_card = !matches!(subject, Subject::Cpu);
    assert_one_warning(printed, &format!("{} {op} ", if is_card { "host fallback for" } else { "leaves" }));
    assert_one_warning(printed, reason);
    assert_eq!(facts(printed, "refused").is_empty(), is_card, "{}", printed.stdout);
}

#[test]
fn z_image_comes_down_to_the_older_hosts_steps_and_bits() {
    for subject in subjects() {
        let [Some(older), Some(newer)] = [Older, Newer].map(|host| host.run(&subject, "bits", BLOCKS)) else {
            return;
        };
        assert_eq!(facts(&newer, "bits "), facts(&older, "bits "));
        assert_eq!(lines_with(&newer, " runs "), lines_with(&older, " runs "));
        // Each block's five layers, of which a card fuses gate and up, and not one of its four packings by itself.
        let matmuls = if matches!(subject, Subject::Cpu) { 5 } else { 4 };
        assert_eq!(lines_with(&newer, " runs matmul_int8").len(), STEPS * 2 * matmuls);
        assert_eq!(lines_with(&newer, " runs quantize_convrot").len(), 0);
        assert_eq!(facts(&newer, "step: "), [WHOLE; STEPS]);
        // Although its nodes hold new garbage at each step, and wherever it is built.
        let moving = Newer.run(&subject, "bits", &format!("{BLOCKS} --graphs=moving")).unwrap();
        assert_eq!([&newer, &moving].map(|printed| lines_with(printed, "translates a graph").len()), [1; 2]);
        assert_eq!(facts(&moving, "bits "), facts(&older, "bits "));
    }
}

#[test]
fn the_forks_recorded_cases_pass_through_the_extension_ops() {
    for (subject, form) in subjects().iter().flat_map(|subject| [(subject, "f32"), (subject, "packed")]) {
        let Some(mut host) = Newer.on(subject) else { return };
        let printed = matches_the_fork(&mut host, form, subject.name());
        assert!(printed.lines().iter().all(|line| line.ends_with(WHOLE)), "{}", printed.stdout);
    }
}

#[test]
fn every_form_of_the_ops_gives_the_hosts_bits() {
    with_the_hosts_bits("bits", "forms", |_, printed| assert_eq!(facts(printed, "step: "), [WHOLE; STEPS]));
}

#[test]
fn single_nodes_give_the_same_bits_and_a_warning() {
    for way in ["callback", "direct"] {
        with_the_hosts_bits("bits", &format!("forms --run={way}"), |_, printed| {
            assert_eq!(facts(printed, "step: "), ["0 whole splits, 66 single nodes, 0 host kernels"; STEPS]);
            assert_one_warning(printed, "one by one");
        });
    }
}

#[test]
fn the_nodes_between_single_ones_are_still_fused_rightly() {
    for subject in subjects() {
        let Some(printed) = Newer.compare(&subject, "z_image 1 256 37 --run=callback", 5e-4) else { return };
        assert_eq!(
            facts(&printed, "step: ")[..STEPS],
            ["0 whole splits, 9 single nodes, 0 host kernels"; STEPS]
        );
        assert!(!lines_with(&printed, " runs formula").is_empty());
    }
}

#[test]
fn an_op_that_has_changed_under_its_name_is_not_misread() {
    for (drift, op, reason) in [
        ("flag", "sd.linear_i8.v1", "its flags must be"),
        ("attributes", "sd.linear_i8.v1", "not 40 bytes"),
        ("order", "sd.linear_i8.v1", "the host's own kernel"),
        ("rotation", "sd.quantize_i8_convrot.v1", "the host's own kernel"),
        ("handle", "CUSTOM", "the host's record of the op"),
    ] {
        with_the_hosts_bits("bits", &format!("layers --drift={drift}"), |subject, printed| {
            assert_fallback_or_left(subject, printed, op, reason);
        });
    }
}

#[test]
fn four_bit_layers_stay_on_the_device_in_both_revisions() {
    // The earlier revision's CPU kernel does not round a codebook's levels, so it agrees only on whole ones.
    for form in ["w4a4", "w4a8", "w4a4 --four-bits=kinds", "whole --four-bits=kinds"] {
        with_the_hosts_bits("bits", &format!("four_bits {form}"), |_, printed| {
            assert_nothing_is_left_to_the_host(printed);
            assert_eq!(facts(printed, "step: "), [WHOLE; STEPS]);
            let counts = [" runs matmul_int4(", " runs matmul_int4_epilogue(", "translates a graph"];
            assert_eq!(counts.map(|part| lines_with(printed, part).len()), [2 * STEPS, 2 * STEPS, 1]);
        });
    }
}

#[test]
fn a_codebook_gives_the_later_revisions_bits_in_both() {
    let [Some(earlier), Some(later)] = ["--four-bits=kinds", ""]
        .map(|option| Newer.run(&Subject::Cpu, "bits", &format!("four_bits w4a8 {option}")))
    else {
        return;
    };
    assert_eq!(facts(&earlier, "step: "), [WHOLE; STEPS]);
    assert_eq!(facts(&earlier, "bits "), facts(&later, "bits "));
}

#[test]
fn another_order_of_nibbles_is_not_misread() {
    for (form, op) in [("w4a4", "sd.linear_w4_convrot.v1"), ("w4a8", "sd.linear_i8.v1")] {
        with_the_hosts_bits("bits", &format!("four_bits {form} --drift=nibbles"), |subject, printed| {
            assert_fallback_or_left(subject, printed, op, "the host's own kernel");
        });
    }
}

#[test]
fn plain_callbacks_go_to_the_hosts_kernels() {
    with_the_hosts_bits("bits", "embedding", |subject, printed| {
        assert_fallback_or_left(subject, printed, "CUSTOM", "is not supported");
        assert_eq!(lines_with(printed, " runs matmul_int8").len(), STEPS);
    });
}

/// If a card took it, the host would use it in place of the ordinary ops that gyre fuses.
#[test]
fn the_fused_rope_of_another_devices_graph_is_refused_without_host_fallback() {
    with_the_hosts_bits("bits", "rope", |_, printed| {
        assert_eq!(facts(printed, "refused "), ["CUSTOM"; STEPS]);
        assert_one_warning(printed, "leaves sd.rope_apply.v1");
    });
}

#[test]
fn a_result_may_lie_over_its_input() {
    with_the_hosts_bits("bits", "overlapping", |_, printed| {
        assert_one_warning(printed, "apart from the inputs")
    });
}

const UNKNOWN_REVISION: &str = "operator extensions are of a revision that gyre does not know";

/// The ops in place on the layers' results must then stay on the CPU too.
#[test]
fn a_host_that_rejects_our_kernels_keeps_its_layers() {
    with_the_hosts_bits("bits", "layers --drift=kernel", |_, printed| {
        assert!(lines_with(printed, "[warn]")[0].contains(UNKNOWN_REVISION), "{:#?}", printed.log());
        assert_eq!(facts(printed, "step: "), ["0 whole splits, 0 single nodes, 4 host kernels"; STEPS]);
    });
}

#[test]
fn a_revision_without_the_function_to_register_is_named_at_loading() {
    let (Some(ggml), Some(mut host)) = (Newer.ggml(), Newer.on(&Subject::Cpu)) else { return };
    // The program names the function too, but calls it only for a model.
    let (folder, name) = (tempfile::tempdir().unwrap(), b"ggml_ext_register_kernel_ex");
    let mut library = fs::read(ggml.join("libggml-base.so.1")).unwrap();
    let at = library.windows(name.len()).position(|bytes| bytes == name).unwrap();
    library[at] = b'_';
    fs::write(folder.path().join("libggml-base.so.1"), library).unwrap();
    let printed = run(host.env("LD_LIBRARY_PATH", folder.path()).args(["probe", "GYRE_CPU"]));
    assert_one_warning(&printed, UNKNOWN_REVISION);
}

#[test]
fn the_step_after_a_lora_merge_uses_the_new_weights() {
    with_the_hosts_bits("merge", "", |subject, printed| {
        let [before, _, replayed, _status, after, again] = facts(printed, "bits ")[..] else {
            panic!("not six steps")
        };
        assert!(before == replayed && after == again && before != after);
        assert_eq!(facts(printed, "step: ")[4..], [WHOLE; 2]);
        assert_fallback_or_left(subject, printed, "sd.i8_lora_merge.v1", "is not supported");
    });
}

#[test]
fn the_same_bytes_of_an_input_cross_the_bus_once_a_step() {
    let simulated = Subject::Gpu(Simulator::new("sm_86"));
    let (Some(counted), Subject::Gpu(machine)) = (Newer.run(&simulated, "views", ""), &simulated) else {
        return;
    };
    // One more brings the weights.
    assert_eq!(["HtoD", "DtoD"].map(|direction| machine.count_calls(direction)), [1 + 3 * STEPS, 2 * STEPS]);
    with_the_hosts_bits("views", "", |_, printed| {
        assert_eq!(facts(printed, "bits "), facts(&counted, "bits "))
    });
}

#[test]
fn fp8_weights_are_multiplied_without_a_cast() {
    for subject in subjects() {
        // The activations may be rounded to F16.
        let Some(printed) = Newer.compare(&subject, "fp8", 1e-6) else { return };
        assert_nothing_is_left_to_the_host(&printed);
        for dtype in ["f8_e4m3", "f8_e5m2"] {
            assert_eq!(lines_with(&printed, &format!(" runs matmul({dtype}")).len(), STEPS);
        }
    }
}

#[test]
fn the_situ_gate_is_its_written_out_form() {
    for subject in subjects() {
        Newer.compare(&subject, "situ", 1e-12).iter().for_each(assert_nothing_is_left_to_the_host);
    }
}
