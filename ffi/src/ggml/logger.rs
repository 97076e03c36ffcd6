//! Sends gyre's log to the host's log callback, or to standard error while no host is known.

use std::io::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};

use super::abi::{GGML_LOG_LEVEL_DEBUG, GGML_LOG_LEVEL_ERROR, GGML_LOG_LEVEL_INFO, GGML_LOG_LEVEL_WARN};
use super::host::Ggml;
use super::object::c_string;

struct HostLogger;

/// Starts logging errors and warnings. Later calls do nothing.
pub fn install() {
    if log::set_logger(&HostLogger).is_ok() {
        log::set_max_level(LevelFilter::Warn);
    }
}

impl Log for HostLogger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let line = format!("gyre: {}\n", record.args());
        let Some(ggml) = Ggml::found() else {
            let _ = std::io::stderr().write_all(line.as_bytes());
            return;
        };
        let level = match record.level() {
            Level::Error => GGML_LOG_LEVEL_ERROR,
            Level::Warn => GGML_LOG_LEVEL_WARN,
            Level::Info => GGML_LOG_LEVEL_INFO,
            Level::Debug | Level::Trace => GGML_LOG_LEVEL_DEBUG,
        };
        let line = c_string(&line);
        // SAFETY: the format takes one C string.
        unsafe { (ggml.functions.ggml_log_internal)(level, c"%s".as_ptr(), line.as_ptr()) };
    }

    fn flush(&self) {}
}
