//! The profile as a file: a trace in Chrome's JSON format, which Perfetto opens, with a list of shapes beside it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::*;

/// The parameters that may be infinite, which JSON writes as null, each with a number that rounds to its infinity in
/// F32. The sign of a fill value is lost, but does not affect timing.
const INFINITIES: [(&str, f64); 8] = [
    ("/Routing/normalize/0", f64::MIN),
    ("/Routing/normalize/1", f64::MAX),
    ("/Linear/clamp/limit", f64::MAX),
    ("/Map/Clamp/low", f64::MIN),
    ("/Map/Clamp/high", f64::MAX),
    ("/Map/Fill", f64::MIN),
    ("/Map/ClampedSwiGlu/limit", f64::MAX),
    ("/MapHalves/function/ClampedSwiGlu/limit", f64::MAX),
];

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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    other_outputs: Vec<Operand>,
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
        // A fused pointwise op cannot be rebuilt from its op and operands, as they lack its expression.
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
            other_outputs: signature.outputs()[1..].iter().map(Operand::of).collect(),
        }
    }

    /// What ran, or why that cannot be told.
    pub fn signature(&self) -> Result<Signature, String> {
        if self.op.is_null() {
            return Err("a profile does not hold the parts of this fused op".into());
        }
        let mut op = self.op.clone();
        for (path, infinity) in INFINITIES {
            if let Some(parameter @ Value::Null) = op.pointer_mut(path) {
                *parameter = infinity.into();
            }
        }
        let op = Op::deserialize(op).map_err(|error| error.to_string())?;
        let mut inputs: Vec<_> = self.inputs.iter().map(Operand::desc).collect::<Result<_, _>>()?;
        let outputs = [&self.output].into_iter().chain(&self.other_outputs);
        let mut outputs: Vec<_> = outputs.map(Operand::desc).collect::<Result<_, _>>()?;
        // A profile without `other_outputs` lists the expert ids of MoE top-k as its last input.
        if matches!(op, Op::MoeTopK(top_k) if !top_k.bias) && inputs.len() == 2 {
            outputs.extend(inputs.pop());
        }
        Signature::with_outputs(op, inputs, &outputs).map_err(|why| why.to_string())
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

#[cfg(test)]
mod tests {
    use gyre_ops::linear::{Clamp, Epilogue};
    use gyre_ops::{Function, Linear, MoeTopK, Unary};

    use super::*;

    #[test]
    fn infinite_parameters_are_read_back() {
        let (low, high) = (f32::NEG_INFINITY, f32::INFINITY);
        let glu = Function::ClampedSwiGlu { sharpness: 1.0, limit: high, offset: 0.0 };
        let clamp = Some(Clamp { sharpness: 1.0, limit: high, offset: 0.0 });
        for (op, inputs) in [
            (Op::Linear(Linear { epilogue: Epilogue::Gated(Unary::Silu), clamp, ..Linear::PLAIN }), 3),
            (Op::MoeTopK(MoeTopK { sigmoid: false, normalize: Some([low, high]), bias: false }), 1),
            (Op::Map(Function::Clamp { low, high }), 1),
            (Op::Map(Function::Fill(low)), 1),
            (Op::Map(glu), 2),
            (Op::MapHalves { function: glu, swapped: false }, 1),
        ] {
            let x = TensorDesc::contiguous(DType::F32, &[8]).unwrap();
            let shape = json!({
                "name": "", "device": "", "kernels": "", "calls": 1, "microseconds": 1.0, "op": op,
                "inputs": vec![json!(Operand::of(&x)); inputs],
                "output": Operand::of(&op.output(&vec![x; inputs], None).unwrap()),
            });
            assert_eq!(Shape::deserialize(shape).unwrap().signature().unwrap().op(), op);
        }
    }

    #[test]
    fn expert_ids_are_an_output_wherever_a_profile_lists_them() {
        let operand = |dtype, width| Operand::of(&TensorDesc::contiguous(dtype, &[width, 3]).unwrap());
        let (logits, ids) = (json!(operand(DType::F32, 64)), json!(operand(DType::I32, 4)));
        for (inputs, others) in [(json!([logits, ids]), json!([])), (json!([logits]), json!([ids]))] {
            let shape = json!({
                "name": "", "device": "", "kernels": "", "calls": 1, "microseconds": 1.0,
                "op": { "Routing": { "sigmoid": false, "normalize": null } },
                "inputs": inputs, "output": operand(DType::F32, 4), "other_outputs": others,
            });
            let signature = Shape::deserialize(shape).unwrap().signature().unwrap();
            assert_eq!(signature.to_string(), "routing(f32[64, 3]) -> f32[4, 3], i32[4, 3]");
        }
    }
}
