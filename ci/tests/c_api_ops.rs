//! The table of ops in the C API's manual is made of the rows that stand beside each op's constructors.

use std::path::Path;
use std::{env, fs};

const HEAD: &str = "| Op | Inputs | Parameters |\n|---|---|---|\n";

#[test]
fn the_manual_has_the_rows_of_every_op() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut rows = String::new();
    for path in
        glob::glob(&format!("{}/ops/src/op/**/*.rs", glob::Pattern::escape(repository.to_str().unwrap())))
            .unwrap()
    {
        let source = fs::read_to_string(path.unwrap()).unwrap();
        rows.extend(source.lines().filter_map(|line| Some(format!("| {}\n", line.strip_prefix("// | ")?))));
    }
    let path = repository.join("docs/reference/c-api.md");
    let manual = fs::read_to_string(&path).unwrap();
    let (before, table) = manual.split_once(HEAD).unwrap();
    let old_rows: usize =
        table.split_inclusive('\n').take_while(|line| line.starts_with('|')).map(str::len).sum();
    let expected = [before, HEAD, &rows, &table[old_rows..]].concat();
    if env::var_os("GYRE_TEST_REWRITE").is_some() {
        fs::write(&path, &expected).unwrap();
    }
    assert!(
        fs::read_to_string(&path).unwrap() == expected,
        "docs/reference/c-api.md is outdated: run `GYRE_TEST_REWRITE=1 cargo test -p xtask --test c_api_ops`"
    );
}
