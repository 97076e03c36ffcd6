//! Another process of this program, whose crash or hang the report survives.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::{env, thread};

use super::*;

/// Far longer than any compile or measurement.
const MAX_SILENCE: Duration = Duration::from_secs(300);

/// It gives the lines that the process prints.
pub struct Child {
    process: process::Child,
    lines: Receiver<String>,
    has_hung: bool,
}

impl Child {
    /// `with_messages` adds the lines of standard error.
    pub fn start(
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
        with_messages: bool,
    ) -> Result<Self> {
        let (reader, writer) = io::pipe()?;
        let messages = if with_messages { writer.try_clone()?.into() } else { Stdio::null() };
        let process = Command::new(env::current_exe()?)
            .args(arguments)
            .env_remove("GYRE_PROFILE")
            .stdin(Stdio::piped())
            .stdout(writer)
            .stderr(messages)
            .spawn()
            .context("cannot start another gyre")?;
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(reader).split(b'\n').map_while(io::Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Ok(Self { process, lines, has_hung: false })
    }

    /// A process that has ended shows that by printing no more.
    pub fn tell(&mut self, line: impl std::fmt::Display) {
        _ = self.process.stdin.as_mut().map(|input| writeln!(input, "{line}"));
    }

    /// Closes its input, and waits for it. The error is the predicate of a sentence.
    pub fn end(mut self) -> Result<(), String> {
        self.process.stdin = None;
        self.by_ref().for_each(drop);
        if self.has_hung {
            // A process that is stuck in the driver may never end, so nothing waits for it.
            _ = self.process.kill();
            return Err(format!("was stopped after {} s of silence", MAX_SILENCE.as_secs()));
        }
        match self.process.wait() {
            Ok(status) if status.success() => Ok(()),
            Ok(status) => Err(format!("ended with {status}")),
            Err(error) => Err(format!("was lost ({error})")),
        }
    }
}

impl Iterator for Child {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        let line = (!self.has_hung).then(|| self.lines.recv_timeout(MAX_SILENCE))?;
        self.has_hung = line == Err(RecvTimeoutError::Timeout);
        line.ok()
    }
}
