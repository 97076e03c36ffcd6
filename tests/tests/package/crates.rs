//! The crates, as other projects get them.

use std::fs;
use std::process::Command;

use gyre_tests::tools::{self, repository};
use serde_json::Value;

use crate::support::printed;

fn cargo(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args(arguments.split(' ')).arg("--quiet").current_dir(repository());
    command
}

#[test]
fn what_is_published_is_described_and_depends_only_on_what_is_published() {
    let metadata = printed(&mut cargo("metadata --format-version 1 --no-deps --offline"));
    let metadata: Value = serde_json::from_str(&metadata).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    let published: Vec<_> = packages.iter().filter(|package| package["publish"].is_null()).collect();
    assert!(published.iter().any(|package| package["name"] == "gyre"));
    for package in &published {
        let name = &package["name"];
        for field in ["description", "license", "readme", "rust_version"] {
            assert!(package[field].is_string(), "{name} has no {field}");
        }
        for ours in package["dependencies"].as_array().unwrap().iter().filter(|it| it["path"].is_string()) {
            let is_published = published.iter().any(|other| other["name"] == ours["name"]);
            assert!(is_published && ours["req"] != "*", "{name} cannot be published with {}", ours["name"]);
        }
    }
}

/// It resolves the last commit and does not build it, which takes minutes.
#[test]
fn a_new_crate_gets_gyre_by_git_url_and_none_of_its_tools() {
    if !repository().join(".git").exists() {
        return tools::skip("this is not a git checkout");
    }
    let folder = tempfile::tempdir().unwrap();
    let url = format!("file://{}", repository().display());
    let manifest = format!(
        "[package]\nname = 'caller'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n[dependencies]\ngyre.git = '{url}'\n"
    );
    fs::write(folder.path().join("Cargo.toml"), manifest).unwrap();
    fs::write(folder.path().join("lib.rs"), "").unwrap();
    fs::copy(repository().join("Cargo.lock"), folder.path().join("Cargo.lock")).unwrap();

    let tree = printed(cargo("tree --prefix none").current_dir(&folder));
    let source_of = |name: &str| tree.lines().find(|line| line.starts_with(&format!("{name} v")));
    for ours in ["gyre", "gyre-cpu", "gyre-gpu"] {
        assert!(source_of(ours).is_some_and(|line| line.contains(&url)), "{tree}");
    }
    assert_eq!(["bindgen", "cbindgen", "cc", "clap", "gyre-conformance"].map(source_of), [None; 5]);
}
