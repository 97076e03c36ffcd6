//! Sends gyre's log to the host's log callback. It goes to standard error while no host is known, and when the user
//! has asked for it, as hosts hide much of their own.

use std::io::Write;
use std::mem::take;
use std::sync::atomic::{AtomicBool, Ordering};

use log::{Level, LevelFilter, Log, Metadata, Record};

use super::*;
use crate::ggml::abi::{GGML_LOG_LEVEL_ERROR, GGML_LOG_LEVEL_WARN, c_string};
use crate::sync::Mutex;

const MAX_KEPT_WARNINGS: usize = 16;

static IS_ASKED_FOR: AtomicBool = AtomicBool::new(false);

/// llama.cpp first loads a model in a dry run, with warnings muted, and most of ours are given only once.
struct Warnings {
    /// Since the host last did real work.
    recent: Vec<String>,
    /// Those of a dry run, which are yet to be repeated.
    unseen: Vec<String>,
}

static WARNINGS: Mutex<Warnings> = Mutex::new(Warnings { recent: Vec::new(), unseen: Vec::new() });

struct HostLogger;

/// Starts logging errors and warnings. Later calls do nothing.
pub fn install() {
    if log::set_logger(&HostLogger).is_ok() {
        log::set_max_level(LevelFilter::Warn);
    }
}

/// Logs up to `level` on standard error from now on. The host's log still gets errors.
pub fn show(level: LevelFilter) {
    IS_ASKED_FOR.store(true, Ordering::Relaxed);
    log::set_max_level(level);
}

/// Records that the host has planned graphs and dropped them unused, so that it may have shown no warning.
pub fn end_dry_run() {
    let Warnings { recent, unseen } = &mut *WARNINGS.lock();
    unseen.append(recent);
    unseen.truncate(MAX_KEPT_WARNINGS);
}

/// Records that the host is running real work, and repeats the warnings of any dry run.
pub fn resume() {
    let unseen = {
        let mut warnings = WARNINGS.lock();
        warnings.recent.clear();
        take(&mut warnings.unseen)
    };
    unseen.iter().for_each(|line| send(GGML_LOG_LEVEL_WARN, line));
}

fn send(level: u32, line: &str) {
    if let Some(ggml) = Ggml::found() {
        let line = c_string(line);
        // SAFETY: the format takes one C string.
        unsafe { (ggml.functions.ggml_log_internal)(level, c"%s".as_ptr(), line.as_ptr()) };
    }
}

impl Log for HostLogger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        // A line may quote the name of a tensor, which comes from the model's file.
        let line = format!("gyre: {}\n", gyre::visible(&record.args().to_string()));
        let is_asked_for = IS_ASKED_FOR.load(Ordering::Relaxed);
        let is_direct = is_asked_for || Ggml::found().is_none();
        if is_asked_for {
            let level = record.level().as_str().to_lowercase();
            _ = std::io::stderr().write_all(format!("[{level}] {line}").as_bytes());
        } else if is_direct {
            _ = std::io::stderr().write_all(line.as_bytes());
        }
        if record.level() == Level::Error {
            send(GGML_LOG_LEVEL_ERROR, &line);
        } else if !is_direct {
            send(GGML_LOG_LEVEL_WARN, &line);
            let recent = &mut WARNINGS.lock().recent;
            recent.extend((recent.len() < MAX_KEPT_WARNINGS).then_some(line));
        }
    }

    fn flush(&self) {}
}
