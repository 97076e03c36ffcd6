//! The manual against the tree: its links lead somewhere, and it lists the settings that there are.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()))
}

/// The first group of each match.
fn captures(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

fn pages() -> Vec<PathBuf> {
    let top_level = fs::read_dir(repository()).unwrap().map(|entry| entry.unwrap().path());
    let files = top_level.chain(files_below(&repository().join("docs")));
    files.filter(|path| path.extension() == Some("md".as_ref())).collect()
}

fn files_below(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_below(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

/// All the Rust source below `path`.
fn source(path: &Path) -> String {
    let files = files_below(path);
    files.iter().filter(|file| file.extension() == Some("rs".as_ref())).map(|file| read(file)).collect()
}

/// A page without its fenced code.
fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

/// The anchors of a page's headings, as GitHub makes them.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: String| {
        let kept = heading.chars().filter(|&letter| letter.is_alphanumeric() || " -_".contains(letter));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    captures(r"(?m)^#+ (.*)$", &prose(page)).into_iter().map(anchor).collect()
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages() {
        for link in captures(r"\]\(([^):\s]+)\)", &prose(&page)) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            if !target.exists() || !(anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
            checked += 1;
        }
    }
    assert!(checked > 0);
    assert!(broken.is_empty(), "these links lead nowhere: {broken:#?}");
}

#[test]
fn the_settings_page_lists_exactly_the_variables_that_are_read() {
    let settings = read(&repository().join("backend/src/settings.rs"));
    let mut variables = captures(r#""((?:GYRE|GGML)_\w+)""#, settings.split("#[cfg(test)]").next().unwrap());
    assert!(variables.contains("GYRE_LOG"));
    for folder in ["ops", "graph", "backend", "checkpoint", "ffi", "cli"] {
        variables.extend(captures(r#"\bvar(?:_os)?\("(GYRE_\w+)""#, &source(&repository().join(folder))));
    }
    let page = read(&repository().join("docs/reference/settings.md"));
    assert_eq!(captures(r"(?m)^\| `((?:GYRE|GGML)_\w+)` \|", &page), variables);
}
