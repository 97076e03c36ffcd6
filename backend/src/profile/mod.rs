//! `GYRE_PROFILE`: the time of every step that the process runs, written out when it exits.
//!
//! | Module | Job |
//! |---|---|
//! | `queue` | times a queue's steps |
//! | `record` | adds the times up by shape |
//! | `roofline` | the peak rates of a device |
//! | `table`, `file` | the report for people, and the trace from which `gyre bench` replays |
//! | `destination` | checks and replaces their files |

mod destination;
mod file;
mod queue;
mod record;
mod roofline;
mod table;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::panic;
use std::path::{self, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

pub(crate) use destination::check;
pub use file::{Shape, read_shapes};
use gyre_graph::observer::{self, Observer};
use gyre_graph::{Buffer, Device, Error, Event, Operand, Plan, Queue, Step, Timings};
pub use gyre_ops::Cost;
use gyre_ops::{DType, Op, Refusal, Signature, TensorDesc};
use queue::TimedQueue;
use record::Record;
pub use roofline::Roofline;

use self::record::Row;
use crate::visible;

static PROFILER: OnceLock<Profiler> = OnceLock::new();

struct Profiler {
    file: PathBuf,
    start: Instant,
    record: Mutex<Record>,
    is_finished: AtomicBool,
}

/// Profiles the queues that are opened from now on, into `file`. Only the first call counts.
pub(crate) fn start(file: &Path) {
    observer::install(PROFILER.get_or_init(|| {
        gyre_gpu::os::at_exit(finish_at_exit);
        // A program may have named the file itself, and not in the environment.
        check(file).unwrap_or_else(|error| log::error!("the profile cannot be written to {error}"));
        // The process may have another current folder by then.
        let file = path::absolute(file).unwrap_or_else(|_| file.to_owned());
        Profiler { file, start: Instant::now(), record: Mutex::default(), is_finished: false.into() }
    }));
}

/// Prints and writes the profile, if there is one, now and not at the exit, where a failure cannot change the status.
pub fn finish() -> io::Result<()> {
    let profiler = PROFILER.get().filter(|it| !it.is_finished.swap(true, Ordering::Relaxed));
    let written = profiler.map_or(Ok(()), Profiler::report);
    written.map_err(|error| io::Error::new(error.kind(), format!("cannot write the profile to {error}")))
}

/// It calls neither a driver nor the host's log, since either may be gone.
extern "C" fn finish_at_exit() {
    _ = panic::catch_unwind(|| finish().unwrap_or_else(say));
}

fn say(message: impl Display) {
    _ = writeln!(io::stderr(), "gyre: {}", visible(&message.to_string()));
}

impl Profiler {
    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A process that ran nothing, such as one that only starts the host, leaves the files alone.
    fn report(&self) -> io::Result<()> {
        let record = self.record();
        if record.rows.is_empty() && record.refusals.is_empty() {
            return Ok(());
        }
        let (table, table_file) = (table::render(&record), destination::table_of(&self.file));
        _ = writeln!(io::stderr(), "{table}");
        destination::write(&self.file, |to| file::write(&record, to))?;
        destination::write(&table_file, |to| to.write_all(table.as_bytes()))?;
        say(format_args!("wrote {} and {}", self.file.display(), table_file.display()));
        Ok(())
    }
}

impl Observer for Profiler {
    fn watch(&self, device: &Arc<dyn Device>, queue: Box<dyn Queue>) -> Box<dyn Queue> {
        Box::new(TimedQueue::new(PROFILER.wait(), device.clone(), queue))
    }

    fn refused(&self, device: &str, op: &str, node: &dyn Display, why: &Refusal) {
        let key = (device.to_owned(), op.to_owned(), why.to_string());
        self.record().refusals.entry(key).or_insert_with(|| (0, visible(&node.to_string()))).0 += 1;
    }
}
