//! Which kernel source last passed the conformance cases on a real card.
//!
//! CI has no GPU, and the simulator cannot run Hopper's own kernels, so a change to those may never have run.

use std::{env, fs};

use gyre_gpu::jit::sources::Sources;
use gyre_tests::tools::{self, repository};
use sha2::{Digest, Sha256};

const RECORD: &str = "tests/data/hardware-passes.txt";
const HASH_DIGITS: usize = 16;

/// A hash of the kernels that ignores `//` comments, indentation and blank lines.
fn source_hash(sources: &Sources) -> String {
    let mut hasher = Sha256::new();
    for (path, text) in sources.files() {
        let code = text.lines().map(|line| without_comment(line).trim()).filter(|line| !line.is_empty());
        [path].into_iter().chain(code).for_each(|line| hasher.update(format!("{line}\n")));
    }
    format!("{:x}", hasher.finalize())[..HASH_DIGITS].to_owned()
}

fn without_comment(line: &str) -> &str {
    let mut before_slashes = line.match_indices("//").map(|(start, _)| &line[..start]);
    before_slashes.find(|code| code.matches('"').count().is_multiple_of(2)).unwrap_or(line)
}

/// The hash and the card of a line that is no comment.
fn parse(line: &str) -> Option<(&str, &str)> {
    (!line.starts_with('#')).then(|| line.split_once(' ').unwrap_or((line, "")))
}

/// `record` with `hash` in the place of `card`'s earlier pass.
fn with_pass(record: &str, hash: &str, card: &str) -> String {
    let others = record.lines().filter(|line| parse(line).is_none_or(|(_, other)| other != card));
    others.map(|line| format!("{line}\n")).chain([format!("{hash} {card}\n")]).collect()
}

/// Prints the line that records a pass of this program's kernels on `card`, and writes it under `GYRE_TEST_REWRITE`.
pub fn report_pass(card: &str) {
    let hash = source_hash(Sources::embedded());
    println!("the line for {RECORD}: {hash} {card}");
    if env::var_os("GYRE_TEST_REWRITE").is_some() {
        let file = repository().join(RECORD);
        fs::write(&file, with_pass(&fs::read_to_string(&file).unwrap(), &hash, card)).unwrap();
    }
}

#[test]
fn these_kernels_have_passed_on_a_real_card() {
    let record = fs::read_to_string(repository().join(RECORD)).unwrap();
    let passes: Vec<_> = record.lines().filter_map(parse).collect();
    for (hash, card) in &passes {
        assert!(hash.len() == HASH_DIGITS && !card.is_empty(), "{RECORD} has the bad line `{hash} {card}`");
    }
    let current = source_hash(Sources::embedded());
    if !passes.iter().any(|(hash, _)| *hash == current) {
        tools::skip(&format!(
            "these kernels ({current}) have not passed on a real card; {RECORD} has the earlier passes and the command"
        ));
    }
}

#[test]
fn code_changes_the_hash_and_comments_do_not() {
    let hash = |text| source_hash(&Sources::new([("add.cu", text)]));
    assert_eq!(hash("a;\nb;"), hash("// Adds.\n\n    a;  // \"first\"\nb;\n"));
    assert_ne!(hash("a;\nb;"), hash("a;\nc;"));
    assert_ne!(hash("asm(\"// a\");"), hash("asm(\"// b\");"));
}

#[test]
fn a_pass_replaces_only_that_cards_line() {
    let record = "# Passes.\n01 NVIDIA H100\n02 NVIDIA H200\n";
    assert_eq!(with_pass(record, "03", "NVIDIA H100"), "# Passes.\n02 NVIDIA H200\n03 NVIDIA H100\n");
}
