//! C programs on the installed libraries.

use std::fs;
use std::path::Path;
use std::process::Command;

use gyre_ops::{Op, Params};
use gyre_tests::sim::Simulator;
use gyre_tests::tools::{self, repository};

use crate::support::{STRICT, as_a_user, build, needs_the_shared_library, prefix, printed};

/// Runs `program` on the CPU. Any bad access fails, and so does any block that is lost at the end.
fn under_valgrind(program: &Path) -> Option<String> {
    let mut valgrind = as_a_user(tools::program("valgrind", "valgrind")?);
    valgrind.args(["--quiet", "--error-exitcode=99", "--leak-check=full"]);
    Some(printed(valgrind.arg("--errors-for-leak-kinds=definite,indirect,possible").arg(program)))
}

/// What `program` prints on a simulated card, before the notice that a first run leaves on the error stream.
fn on_a_card(program: &Path, target: &str) -> String {
    let card = Simulator::new(target);
    let text = printed(as_a_user(program).envs(card.environment()));
    let notice = format!("gyre: compiling kernels for {target}, which takes a few seconds the first time\n");
    text.strip_suffix(&notice).unwrap_or_else(|| panic!("{text}")).to_owned()
}

fn manual() -> String {
    fs::read_to_string(repository().join("docs/reference/c-api.md")).unwrap()
}

#[track_caller]
fn assert_three_layers(printed: &str, device: &str) {
    assert_eq!(printed.matches(&format!(" runs on {device}\n")).count(), 3, "{printed}");
    assert!(printed.ends_with("All three layers are right.\n"), "{printed}");
}

#[test]
fn the_example_is_right_and_clean_on_both_libraries_and_right_on_a_card() {
    for package in ["gyre", "gyre-static"] {
        let Some(example) = build(&repository().join("docs/reference/example.c"), package) else { return };
        assert_eq!(needs_the_shared_library(&example), package == "gyre");
        let Some(on_the_cpu) = under_valgrind(&example) else { return };
        assert_three_layers(&on_the_cpu, "GYRE_CPU");
        assert_three_layers(&on_a_card(&example, "gfx1030"), "GYRE0");
    }
}

#[test]
fn cmake_finds_both_libraries() {
    let Some(programs) = tools::find("python").map(|python| python.join("bin")) else { return };
    let folder = tempfile::tempdir().unwrap();
    let cmake = || Command::new(programs.join("cmake"));
    let mut configure = cmake();
    configure.args(["-G", "Ninja", "-S"]).arg(repository().join("tests/c")).arg("-B").arg(folder.path());
    printed(configure.args([
        format!("-DCMAKE_MAKE_PROGRAM={}", programs.join("ninja").display()),
        format!("-DCMAKE_PREFIX_PATH={}", prefix().display()),
        format!("-DWANTED_VERSION={}", env!("CARGO_PKG_VERSION")),
    ]));
    printed(cmake().arg("--build").arg(folder.path()));
    for (name, is_shared) in [("with_gyre", true), ("with_static", false)] {
        let program = folder.path().join(name);
        assert_eq!(needs_the_shared_library(&program), is_shared);
        assert_three_layers(&printed(&mut as_a_user(program)), "GYRE_CPU");
    }
}

#[test]
fn the_manuals_first_program_prints_what_it_says() {
    let manual = manual();
    let code = manual.split("```c\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let source = prefix().join("first.c");
    fs::write(&source, code).unwrap();
    let Some(program) = build(&source, "gyre") else { return };
    assert!(manual.contains(&format!("prints `{}`", printed(&mut as_a_user(program)).trim())));
}

#[test]
fn the_header_is_also_cpp() {
    let header = prefix().join("include/gyre.h");
    printed(Command::new("c++").args(STRICT).args(["-fsyntax-only", "-xc++"]).arg(header));
}

#[test]
fn mistakes_are_errors_that_name_the_cause_and_leak_nothing() {
    let Some(program) = build(&repository().join("tests/c/mistakes.c"), "gyre") else { return };
    let Some(version) = under_valgrind(&program) else { return };
    assert_eq!(version.trim(), env!("CARGO_PKG_VERSION"));
}

#[test]
fn tensors_live_in_the_callers_memory_on_the_cpu_and_on_a_card() {
    let Some(program) = build(&repository().join("tests/c/memory.c"), "gyre") else { return };
    for target in ["sm_86", "gfx1030"] {
        assert_eq!(
            on_a_card(&program, target),
            "in GYRE0, on GYRE0\nin GYRE0, on GYRE_CPU\nin GYRE_CPU, on GYRE0\nin GYRE_CPU, on GYRE_CPU\n"
        );
    }
    let Some(on_the_cpu) = under_valgrind(&program) else { return };
    assert_eq!(on_the_cpu, "in GYRE_CPU, on GYRE_CPU\n");
}

#[test]
fn ops_compute_by_name_and_each_is_in_the_manual() {
    let Some(program) = build(&repository().join("tests/c/ops.c"), "gyre") else { return };
    let (names, manual) = (printed(&mut as_a_user(program)), manual());
    for name in names.trim().split(", ") {
        assert!(manual.contains(&format!("`{name}`")), "docs/reference/c-api.md lacks the op {name}");
    }
}

/// The op of this name with the `given` parameters, and with 1 for each other that it requires.
fn named(name: &str, given: &[(&str, f64)]) -> Option<Op> {
    Op::named(name, Params::new(given.to_vec())).map_or_else(
        |why| {
            let missing = why.strip_prefix("the parameter `")?.strip_suffix("` is missing")?;
            named(name, &[given, &[(missing, 1.0)]].concat())
        },
        Some,
    )
}

/// `Op` cannot be matched exhaustively outside its crate, so the compiler would not notice.
#[test]
fn every_public_op_has_a_name() {
    let names = Op::names().into_iter().chain(["gated_silu".into()]);
    let ops: Vec<_> = names.flat_map(|name| [named(&name, &[]), named(&name, &[("halves", 1.0)])]).collect();
    let ops = format!("{ops:?}");
    let mut unseen = vec!["Op", "Function", "Reduction", "RopeMode", "Sampling", "Space"];
    let sources = fs::read_dir(repository().join("ops/src/op")).unwrap().map(|entry| entry.unwrap().path());
    for source in sources.filter(|path| path.is_file()) {
        for item in syn::parse_file(&fs::read_to_string(source).unwrap()).unwrap().items {
            let syn::Item::Enum(item) = item else { continue };
            let Some(place) = unseen.iter().position(|name| item.ident == name) else { continue };
            let name = unseen.remove(place);
            let hides = |attribute: &syn::Attribute| {
                attribute.path().is_ident("doc") && attribute.meta.require_list().is_ok()
            };
            for variant in item.variants.iter().filter(|variant| !variant.attrs.iter().any(hides)) {
                let mut words = ops.split(|letter: char| !letter.is_alphanumeric());
                assert!(
                    words.any(|word| variant.ident == word),
                    "no name of the C API gives {name}::{}",
                    variant.ident
                );
            }
        }
    }
    assert_eq!(unseen, [""; 0]);
}
