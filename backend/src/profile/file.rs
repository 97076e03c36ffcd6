//! The profile as a file: a trace in Chrome's JSON format, which Perfetto opens, with a list of shapes beside it.

use std::io::{self, Write};
use std::time::Duration;

use gyre_ops::{DType, Op, Signature, TensorDesc};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::record::{Record, Row};

/// One row of a profile.
#[derive(Serialize, Deserialize)]
pub struct Shape {
    /// The signature, for people.
    pub name: String,
    /// Where it ran.
    pub device: String,
    /// What ran it.
    pub kernels: String,
    /// How often it ran.
    pub calls: u64,
    /// The mean time of a call.
    pub microseconds: f64,
    /// Left unread until it is asked for, so that an op of another release spoils only its own row.
    op: Value,
    inputs: Vec<Operand>,
    output: Operand,
}

#[derive(Serialize, Deserialize)]
struct Operand {
    dtype: DType,
    shape: [usize; 4],
    strides: [usize; 4],
    alignment: usize,
}

impl Operand {
    fn of(desc: &TensorDesc) -> Self {
        Self {
            dtype: desc.dtype(),
            shape: desc.shape(),
            strides: desc.strides(),
            alignment: desc.alignment(),
        }
    }

    fn desc(&self) -> Result<TensorDesc, String> {
        TensorDesc::strided(self.dtype, self.shape, self.strides, self.alignment)
            .map_err(|why| why.to_string())
    }
}

impl Shape {
    fn of(row: &Row) -> Self {
        let signature = &row.signature;
        // Some fused ops are more than their op and operands.
        let again = Signature::new(signature.op(), signature.inputs().to_vec(), *signature.output());
        Self {
            name: signature.to_string(),
            device: row.device.clone(),
            kernels: row.kernels.clone(),
            calls: row.calls,
            microseconds: row.seconds_each() * 1e6,
            op: again.ok().and_then(|it| serde_json::to_value(it.op()).ok()).unwrap_or_default(),
            inputs: signature.inputs().iter().map(Operand::of).collect(),
            output: Operand::of(signature.output()),
        }
    }

    /// What ran, or why that cannot be told.
    pub fn signature(&self) -> Result<Signature, String> {
        if self.op.is_null() {
            return Err("a profile does not hold the parts of this fused op".into());
        }
        let op = Op::deserialize(&self.op).map_err(|error| error.to_string())?;
        let inputs = self.inputs.iter().map(Operand::desc).collect::<Result<_, _>>()?;
        Signature::new(op, inputs, self.output.desc()?).map_err(|why| why.to_string())
    }
}

/// The shapes of the profile `text`, the one that took longest first.
pub fn read_shapes(text: &str) -> serde_json::Result<Vec<Shape>> {
    #[derive(Deserialize)]
    struct Profile {
        shapes: Vec<Shape>,
    }
    serde_json::from_str(text).map(|Profile { shapes }| shapes)
}

/// One entry to a line.
pub(super) fn write(record: &Record, file: &mut dyn Write) -> io::Result<()> {
    write!(file, "{{\"shapes\": ")?;
    write_list(file, record.by_time().into_iter().map(Shape::of))?;

    let tracks = record.tracks.iter().enumerate().map(|(track, it)| {
        let name = format!("{} queue {track}", it.device);
        json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": track + 1, "args": { "name": name } })
    });
    let shapes: Vec<_> = record.rows.iter().map(|row| row.signature.to_string()).collect();
    let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
    let slices = record.slices.iter().map(|slice| {
        let row = &record.rows[slice.row];
        json!({
            "ph": "X", "name": row.signature.op().name(), "pid": 1, "tid": slice.track + 1,
            "ts": microseconds(slice.start), "dur": microseconds(slice.time),
            "args": { "shape": shapes[slice.row], "kernels": row.kernels },
        })
    });
    write!(file, ",\n\"traceEvents\": ")?;
    write_list(file, tracks.chain(slices))?;
    writeln!(file, "}}")
}

fn write_list(file: &mut dyn Write, entries: impl Iterator<Item = impl Serialize>) -> io::Result<()> {
    write!(file, "[")?;
    for (index, entry) in entries.enumerate() {
        file.write_all(if index == 0 { b"\n" } else { b",\n" })?;
        serde_json::to_writer(&mut *file, &entry)?;
    }
    write!(file, "\n]")
}
