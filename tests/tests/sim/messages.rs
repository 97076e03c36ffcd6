//! Collects what gyre tells the user.

use std::cell::RefCell;

use gyre_gpu::jit::COMPILE_NOTICE;
use log::{Level, LevelFilter, Log, Metadata, Record};

thread_local! {
    pub static NOTICES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    static WARNINGS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Collector;

impl Log for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn
    }

    fn log(&self, record: &Record<'_>) {
        let list = if record.target() == COMPILE_NOTICE { &NOTICES } else { &WARNINGS };
        list.with_borrow_mut(|lines| lines.push(record.args().to_string()));
    }

    fn flush(&self) {}
}

/// The result of `work`, and the warnings that it logged on this thread.
pub fn with_warnings<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    // Only the first call in a process installs it.
    _ = log::set_logger(&Collector);
    log::set_max_level(LevelFilter::Warn);
    WARNINGS.take();
    (work(), WARNINGS.take())
}

/// Checks that there is exactly one warning, and that it holds each of `parts`.
#[track_caller]
pub fn assert_one_warning(warnings: &[String], parts: &[&str]) {
    let is_right = matches!(warnings, [warning] if parts.iter().all(|part| warning.contains(part)));
    assert!(is_right, "expected one warning with {parts:?}, not {warnings:?}");
}
