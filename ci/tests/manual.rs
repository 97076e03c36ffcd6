//! The manual against the tree: its links resolve, every page is reachable, and it lists the real settings.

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
    files.filter(|path| is_page(path)).collect()
}

fn is_page(path: &Path) -> bool {
    path.extension() == Some("md".as_ref())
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

/// A page's relative links, each as a file and an anchor, which may be empty.
fn links(page: &Path) -> Vec<(PathBuf, String)> {
    let resolve = |link: &String| {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
        (target.canonicalize().unwrap_or(target), anchor.to_owned())
    };
    captures(r"\]\(([^):\s]+)\)", &prose(page)).iter().map(resolve).collect()
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages() {
        for (target, anchor) in links(&page) {
            if !target.exists() || !(anchor.is_empty() || anchors(&target).contains(&anchor)) {
                broken.push(format!("{}: {}#{anchor}", page.display(), target.display()));
            }
            checked += 1;
        }
    }
    assert!(checked > 0);
    assert!(broken.is_empty(), "these links lead nowhere: {broken:#?}");
}

#[test]
fn every_file_of_the_manual_is_reachable_from_the_readme() {
    let root = repository().canonicalize().unwrap();
    let mut orphans = BTreeSet::from_iter(files_below(&root.join("docs")));
    let mut unread = vec![root.join("README.md"), root.join("CONTRIBUTING.md")];
    assert!(!orphans.is_empty());
    while let Some(page) = unread.pop() {
        let targets = links(&page).into_iter().map(|(target, _)| target);
        unread.extend(targets.filter(|target| orphans.remove(target) && is_page(target)));
    }
    assert!(orphans.is_empty(), "no chain of links leads to these files: {orphans:#?}");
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
