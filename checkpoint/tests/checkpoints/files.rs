//! Damaged files.

use gyre_checkpoint::Options;

use crate::support::{Contents, assert_refused, convert, with_file};

pub fn framed(header: &[u8], data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, data].concat()
}

#[test]
fn a_file_that_is_cut_anywhere_is_called_truncated() {
    let bytes = Contents::default().float("a", [1, 16]).bytes();
    for length in 0..bytes.len() {
        assert_refused(with_file(&bytes[..length], |path| convert(path, &Options::default())), "truncated");
    }
}

#[test]
fn damaged_headers_and_other_files_are_refused_with_their_cause() {
    let entry = |name: &str, shape: &str, start: u64, end: u64| {
        format!(r#""{name}": {{"dtype": "F32", "shape": [{shape}], "data_offsets": [{start}, {end}]}}"#)
    };
    let file = |entries: &[String]| framed(format!("{{{}}}", entries.join(",")).as_bytes(), &[0; 16]);
    for (bytes, cause) in [
        (file(&[entry("a", "2", 0, 8), entry("b", "2", 4, 12)]), "the offsets of a and b overlap"),
        (file(&[entry("a", "4", 0, 16), entry("none", "0", 2, 2), entry("b", "1", 4, 8)]), "a and b overlap"),
        (file(&[entry("a", "2", 0, 8), entry("a", "2", 8, 16)]), "a is given twice"),
        (file(&[entry("a", "3", 0, 8)]), "a is F32 [3], or 12 bytes, but its offsets are 0 and 8"),
        (file(&[entry("a", "2", 8, 0)]), "its offsets are 8 and 0"),
        (file(&[entry("a", "1", u64::MAX - 4, u64::MAX)]), "truncated"),
        (file(&[entry("a", "4294967296, 4294967296", 0, 0)]), "overflows"),
        (file(&[entry("a", "-1", 0, 4)]), "the header's entry for a"),
        (file(&[entry("a", &["1"; 5000].join(","), 0, 4)]), "past the limit of 4096 bytes"),
        (file(&[entry("a", "1", 0, 4).replace("F32", "F31")]), "F31"),
        (file(&[format!(r#""a": {}"#, "[".repeat(1 << 20))]), "nested more than 16 deep"),
        (
            file(&[r#""__metadata__": {"_quantization_metadata": "{"}"#.into()]),
            "its _quantization_metadata is not",
        ),
        (framed(b"[]", &[]), "its header is not the JSON"),
        (100_000_001_u64.to_le_bytes().into(), "past the limit of 100000000"),
        (b"GGUF\x03\0\0\0".into(), "its GGUF header is damaged or cut short"),
        (b"version 1 of a pointer".into(), "Git LFS"),
        (b"<!DOCTYPE html>".into(), "it is text"),
        (br#"{"error": "Unauthorized"}"#.into(), "it is text"),
        (b"Entry not found".into(), "it is text"),
    ] {
        assert_refused(with_file(&bytes, |path| convert(path, &Options::default())), cause);
    }
}
