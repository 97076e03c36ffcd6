//! Imports point one way: no cycle among a crate's top-level modules, nor among sibling folders at any depth.
//!
//! A module may use what its ancestors define. A name that an ancestor only imports or re-exports counts as an import
//! of the module that it comes from. Code under `#[cfg(test)]` is exempt.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use regex::Regex;

const CRATES: [&str; 9] =
    ["ops", "graph", "conformance", "checkpoint", "backend", "backend/cpu", "backend/gpu", "ffi", "cli"];

/// A path such as `crate::a::b`, or a module's or file's position below the root.
type Segments = Vec<String>;

/// Imports between siblings, as `(parent, importer) -> imported -> an example`.
#[derive(Default)]
struct Imports(BTreeMap<(Segments, String), BTreeMap<String, String>>);

impl Imports {
    /// Adds the import where the two positions diverge, if that is at the top level or between two folders.
    fn add(&mut self, root: &Path, from: &[String], to: &[String], example: String) {
        let Some(depth) = from.iter().zip(to).position(|(a, b)| a != b) else { return };
        let is_folder = |position: &[String]| root.join(position[..=depth].join("/")).is_dir();
        if depth == 0 || is_folder(from) && is_folder(to) {
            let imported = self.0.entry((from[..depth].to_vec(), from[depth].clone())).or_default();
            imported.entry(to[depth].clone()).or_insert(example);
        }
    }

    /// The shortest cycle through each module, each given once with the imports that close it.
    fn cycles(&self) -> Vec<String> {
        let mut cycles = BTreeMap::new();
        for (parent, start) in self.0.keys() {
            let mut queue = vec![(vec![start.as_str()], String::new())];
            let mut seen = BTreeSet::new();
            while !queue.is_empty() {
                let (chain, examples) = queue.remove(0);
                let imported = self.0.get(&(parent.clone(), chain[chain.len() - 1].to_owned()));
                for (next, example) in imported.into_iter().flatten().filter(|(next, _)| seen.insert(*next)) {
                    let (chain, examples) =
                        ([&chain[..], &[next]].concat(), format!("{examples}\n    {example}"));
                    if next == start {
                        let members: BTreeSet<_> = chain.iter().copied().collect();
                        cycles.entry((parent, members)).or_insert(chain.join(" -> ") + &examples);
                    } else {
                        queue.push((chain, examples));
                    }
                }
            }
        }
        cycles.into_values().collect()
    }

    /// The top-level imports that point to a later entry of `order`. Modules that it does not list may be anywhere.
    fn against_order(&self, order: &[&str]) -> Vec<String> {
        let rank = |name: &str| order.iter().position(|entry| *entry == name);
        let mut found = Vec::new();
        for ((_, from), imported) in self.0.iter().filter(|((parent, _), _)| parent.is_empty()) {
            let later = imported
                .iter()
                .filter(|(to, _)| rank(from).zip(rank(to)).is_some_and(|(from, to)| from < to));
            found.extend(later.map(|(to, example)| format!("{from} comes before {to}\n    {example}")));
        }
        found
    }
}

#[derive(Default)]
struct Module {
    /// Every path in the module's text, macros included.
    paths: Vec<Segments>,
    /// What `use` brings into scope, by its name there.
    uses: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    items: BTreeSet<String>,
}

struct Crate<'a> {
    root: &'a Path,
    modules: BTreeMap<Segments, Module>,
}

impl Crate<'_> {
    fn read_file(&mut self, module: &[String]) {
        let stem = self.root.join(module.join("/"));
        let names = if module.is_empty() { ["lib.rs", "main.rs"].as_slice() } else { &["mod.rs"] };
        let file = names.iter().map(|name| stem.join(name)).find(|file| file.exists());
        self.read_module(module, read(&file.unwrap_or(stem.with_extension("rs"))).parse().unwrap());
    }

    fn read_module(&mut self, position: &[String], tokens: TokenStream) {
        let mut module = Module::default();
        self.scan(position, &mut module, tokens, true);
        self.modules.insert(position.to_vec(), module);
    }

    fn scan(&mut self, position: &[String], module: &mut Module, tokens: TokenStream, at_top: bool) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut rest = tokens.as_slice();
        while let [first, tail @ ..] = rest {
            rest = tail;
            match (first, tail) {
                (TokenTree::Group(group), _)
                    if group.stream().to_string().replace(' ', "") == "cfg(test)" =>
                {
                    let ends_item = |token: &TokenTree| is_braces(token) || is(token, ";") || is(token, ",");
                    rest = &tail[tail.iter().position(ends_item).map_or(tail.len(), |end| end + 1)..];
                }
                (TokenTree::Group(group), _) => self.scan(position, module, group.stream(), false),
                (keyword, [TokenTree::Ident(name), body, after @ ..]) if is(keyword, "mod") => {
                    let child = [position, &[name.to_string()]].concat();
                    match body {
                        TokenTree::Group(body) => self.read_module(&child, body.stream()),
                        _ => self.read_file(&child),
                    }
                    rest = after;
                }
                (keyword, _) if is(keyword, "use") => {
                    for (name, mut path) in path_tree(&mut rest, Vec::new()) {
                        if name == "*" {
                            path.pop();
                            module.globs.push(path.clone());
                        } else if at_top {
                            module.uses.insert(name, path.clone());
                        }
                        module.paths.push(path);
                    }
                }
                (keyword, [TokenTree::Ident(name), ..]) if at_top && is_item_keyword(keyword) => {
                    module.items.insert(name.to_string());
                }
                (TokenTree::Ident(name), [a, b, after @ ..]) if is(a, ":") && is(b, ":") => {
                    rest = after;
                    module.paths.extend(
                        path_tree(&mut rest, vec![name.to_string()]).into_iter().map(|(_, path)| path),
                    );
                }
                _ => {}
            }
        }
    }

    /// The module that `path`, written in `scope`, leads to, or `None` for another crate's path. Re-exports are
    /// followed only in the ancestors of `importer`: those of a sibling are that sibling's own imports.
    fn resolve(&self, importer: &[String], scope: &[String], path: &[String]) -> Option<Segments> {
        let Some((first, rest)) = path.split_first() else { return Some(scope.to_vec()) };
        let (module, child) = (&self.modules[scope], [scope, &path[..1]].concat());
        match first.as_str() {
            "crate" => self.resolve(importer, &[], rest),
            "self" => self.resolve(importer, scope, rest),
            "super" => self.resolve(importer, &scope[..scope.len() - 1], rest),
            _ if self.modules.contains_key(&child) => self.resolve(importer, &child, rest),
            _ if !importer.starts_with(scope) || module.items.contains(first) => Some(scope.to_vec()),
            _ => match module.uses.get(first).filter(|source| source[0] != *first) {
                Some(source) => self.resolve(importer, scope, &[source, rest].concat()),
                None => self.glob_source(scope, first),
            },
        }
    }

    /// The child module whose glob re-export gives `scope` this name.
    fn glob_source(&self, scope: &[String], name: &str) -> Option<Segments> {
        self.modules[scope].globs.iter().map(|glob| [scope, glob].concat()).find(|child| {
            self.modules.get(child).is_some_and(|module| {
                module.items.contains(name)
                    || module.uses.contains_key(name)
                    || self.glob_source(child, name).is_some()
            })
        })
    }
}

/// Consumes a path, which may branch as in `a::{b, c::d as e}`, and returns each leaf with the name that it binds.
fn path_tree(tokens: &mut &[TokenTree], mut path: Segments) -> Vec<(String, Segments)> {
    while let [first, rest @ ..] = *tokens {
        match first {
            TokenTree::Group(group) if is_braces(first) => {
                *tokens = rest;
                let inner: Vec<_> = group.stream().into_iter().collect();
                let branches = inner.split(|token| is(token, ",")).filter(|branch| !branch.is_empty());
                return branches.flat_map(|mut branch| path_tree(&mut branch, path.clone())).collect();
            }
            _ if is(first, "self") && !path.is_empty() => {}
            _ if is(first, "*") || matches!(first, TokenTree::Ident(_)) => path.push(first.to_string()),
            _ => break,
        }
        *tokens = rest;
        match rest {
            [a, b, after @ ..] if is(a, ":") && is(b, ":") => *tokens = after,
            [keyword, alias, ..] if is(keyword, "as") => return vec![(alias.to_string(), path)],
            _ => break,
        }
    }
    path.last().map(|name| (name.clone(), path.clone())).into_iter().collect()
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

fn is_braces(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace)
}

fn is_item_keyword(token: &TokenTree) -> bool {
    ["const", "enum", "fn", "static", "struct", "trait", "type", "union"]
        .iter()
        .any(|keyword| is(token, keyword))
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()))
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

fn rust_imports(root: &Path) -> Imports {
    let mut source = Crate { root, modules: BTreeMap::new() };
    source.read_file(&[]);
    let mut imports = Imports::default();
    for (from, module) in &source.modules {
        for path in &module.paths {
            if let Some(to) = source.resolve(from, from, path) {
                imports.add(root, from, &to, format!("{} uses {}", from.join("::"), path.join("::")));
            }
        }
    }
    imports
}

/// An `#include` names a header from the root of the kernels.
fn kernel_imports(root: &Path) -> Imports {
    let include = Regex::new(r#"(?m)^\s*#\s*include\s*"([^"]+)""#).unwrap();
    let segments = |path: &str| -> Segments { path.split('/').map(str::to_owned).collect() };
    let mut imports = Imports::default();
    for file in glob::glob(&format!("{}/**/*.cu*", glob::Pattern::escape(root.to_str().unwrap()))).unwrap() {
        let file = file.unwrap();
        let name = file.strip_prefix(root).unwrap().to_str().unwrap();
        for header in include.captures_iter(&read(&file)) {
            imports.add(
                root,
                &segments(name),
                &segments(&header[1]),
                format!("{name} includes {}", &header[1]),
            );
        }
    }
    imports
}

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn no_crate_has_an_import_cycle() {
    let mut cycles = Vec::new();
    for name in CRATES {
        let imports = rust_imports(&in_repository(name).join("src"));
        assert!(!imports.0.is_empty(), "found no imports in {name}");
        cycles.extend(imports.cycles().iter().map(|cycle| format!("{name}: {cycle}")));
    }
    assert_none(&cycles);
}

#[test]
fn the_devices_modules_import_only_earlier_ones() {
    let cpu = ["simd", "threads", "formats", "ops", "device"].as_slice();
    let gpu = ["arch", "os", "vendor", "jit", "runtime", "blas", "ops", "device"].as_slice();
    for (root, order) in [("backend/cpu/src", cpu), ("backend/gpu/src", gpu)] {
        let root = in_repository(root);
        let exists = |name: &&str| root.join(name).exists() || root.join(name).with_extension("rs").exists();
        assert!(order.iter().all(exists), "{} lacks one of {order:?}", root.display());
        assert_none(&rust_imports(&root).against_order(order));
    }
}

#[test]
fn kernels_include_only_earlier_folders() {
    let imports = kernel_imports(&in_repository("backend/gpu/kernels"));
    assert!(!imports.0.is_empty());
    assert_none(&[imports.cycles(), imports.against_order(&["arch", "formats", "tile", "ops"])].concat());
}

fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
        fs::write(root.path().join(name), text).unwrap();
    }
    root
}

#[test]
fn a_cycle_is_named_however_the_import_is_written() {
    let cycles = |a: &str| {
        let lib = "mod a; mod b; pub use b::{B as Renamed}; pub use b::*; pub struct Error;";
        let b = "use crate::a::A; pub struct B; pub fn f() {}";
        rust_imports(tree(&[("lib.rs", lib), ("a.rs", a), ("b.rs", b)]).path()).cycles()
    };
    assert_eq!(cycles("use crate::b::B;"), ["a -> b -> a\n    a uses crate::b::B\n    b uses crate::a::A"]);
    for a in [
        "use super::b;",
        "use crate::{Error, b::{self, B}};",
        "use crate::b::*;",
        "use crate::Renamed;",
        "use crate::f;",
        "fn g() { assert!(crate::b::f()); }",
        "mod inner { type T = Vec<super::super::b::B>; }",
        "#[cfg(test)] mod tests; use crate::b::B;",
    ] {
        assert_eq!(cycles(a).len(), 1, "{a}");
    }
    for a in
        ["use crate::Error;", "/// [`crate::b::B`]\nstruct A;", "#[cfg(test)] mod tests { use crate::b::B; }"]
    {
        assert_none(&cycles(a));
    }
}

#[test]
fn cycles_among_nested_folders_and_imports_against_the_order_are_named() {
    let rust = tree(&[
        ("lib.rs", "mod top;"),
        ("top/mod.rs", "mod x; mod y; use y::Y;"),
        ("top/x/mod.rs", "use super::Y;"),
        ("top/y/mod.rs", "use super::x::X;"),
    ]);
    assert!(rust_imports(rust.path()).cycles()[0].starts_with("x -> y -> x\n"));

    let kernels = tree(&[
        ("ops/x/x.cu", "#include \"ops/y/y.cuh\"\n#include \"generated.cuh\""),
        ("ops/y/y.cuh", "#include \"ops/x/x.cuh\""),
        ("arch/a.cuh", "#include \"ops/y/y.cuh\""),
    ]);
    let imports = kernel_imports(kernels.path());
    assert!(imports.cycles()[0].starts_with("x -> y -> x\n"));
    assert_eq!(
        imports.against_order(&["arch", "ops"]),
        ["arch comes before ops\n    arch/a.cuh includes ops/y/y.cuh"]
    );
}
