//! Making and converting small checkpoints.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use fastrand::Rng;
use gyre_checkpoint::stable_diffusion::{self, Generation, Outcome};
use gyre_checkpoint::{Checkpoint, Entry, Format, Options, Plan, Progress};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    pub tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
    pub metadata: HashMap<String, String>,
}

impl Contents {
    pub fn with<T: bytemuck::Pod>(mut self, name: &str, dtype: Dtype, shape: &[usize], values: &[T]) -> Self {
        self.tensors.insert(name.into(), (dtype, shape.into(), bytemuck::cast_slice(values).into()));
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.tensors.remove(name).unwrap();
        self
    }

    /// With a random F32 weight for `layer`.
    pub fn float(self, layer: &str, shape: [usize; 2]) -> Self {
        self.with(&format!("{layer}.weight"), Dtype::F32, &shape, &weights(shape[0] * shape[1]))
    }

    /// With a 4 by 256 INT8 weight and its scales, and no descriptor.
    pub fn int8(self, layer: &str) -> Self {
        self.with(&format!("{layer}.weight"), Dtype::I8, &[4, 256], &quants()).with(
            &format!("{layer}.weight_scale"),
            Dtype::F32,
            &[4, 1],
            &SCALES,
        )
    }

    pub fn described(self, layer: &str, text: &str) -> Self {
        self.with(&format!("{layer}.comfy_quant"), Dtype::U8, &[text.len()], text.as_bytes())
    }

    pub fn described_in_header(mut self, layer: &str, text: &str) -> Self {
        let all = format!(r#"{{"format_version": "1.0", "layers": {{"{layer}": {text}}}}}"#);
        self.metadata.insert("_quantization_metadata".into(), all);
        self
    }

    pub fn values<T: bytemuck::Pod>(&self, name: &str) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.tensors[name].2)
    }

    pub fn descriptor(&self, layer: &str) -> Value {
        serde_json::from_slice(&self.values(&format!("{layer}.comfy_quant"))).unwrap()
    }

    /// What a layer that is there is quantized to.
    pub fn format(&self, layer: &str) -> Option<Format> {
        let is_quantized = self.tensors[&format!("{layer}.weight")].0 == Dtype::I8;
        is_quantized.then(|| self.descriptor(layer)["format"].as_str().unwrap().parse().unwrap())
    }

    pub fn bytes(&self) -> Vec<u8> {
        let views = (self.tensors.iter()).map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize(views, Some(self.metadata.clone())).unwrap()
    }

    pub fn parse(bytes: &[u8]) -> Self {
        let (_, header) = SafeTensors::read_metadata(bytes).unwrap();
        let tensors = SafeTensors::deserialize(bytes).unwrap().tensors().into_iter().map(|(name, view)| {
            let offset = view.data().as_ptr().addr() - bytes.as_ptr().addr();
            assert!((8 * offset).is_multiple_of(view.dtype().bitsize()), "{name} is not aligned");
            (name, (view.dtype(), view.shape().into(), view.data().into()))
        });
        Self { tensors: tensors.collect(), metadata: header.metadata().clone().unwrap_or_default() }
    }

    pub fn convert(&self, options: &Options) -> Result<Converted, String> {
        with_file(&self.bytes(), |path| convert(path, options))
    }

    #[track_caller]
    pub fn converted(&self) -> Contents {
        self.convert(&Options::default()).unwrap().contents
    }

    /// The worst that the older and the newer stable-diffusion.cpp make of it.
    pub fn outcomes(&self) -> [Option<Outcome>; 2] {
        self.findings().map(|findings| findings.into_iter().map(|(outcome, _)| outcome).max())
    }

    /// Whether converting is said to fix every fault, in both generations.
    pub fn is_fixable(&self) -> bool {
        self.findings()
            .concat()
            .into_iter()
            .all(|(outcome, is_fixable)| is_fixable || outcome == Outcome::Slow)
    }

    fn findings(&self) -> [Vec<(Outcome, bool)>; 2] {
        let checkpoint = with_file(&self.bytes(), Checkpoint::open).unwrap();
        let layers: Vec<_> = checkpoint.layers(None).map(Result::unwrap).collect();
        Generation::BOTH.map(|generation| {
            let findings = stable_diffusion::review(&checkpoint, &layers, generation);
            findings.iter().map(|finding| (finding.outcome, finding.is_fixable)).collect()
        })
    }
}

pub const SCALES: [f32; 4] = [0.5, 0.25, -2.0, 0.015625];

/// Every byte four times over, -128 included.
pub fn quants() -> Vec<i8> {
    (0..1024).map(|at| (at * 37 + at / 256) as i8).collect()
}

/// Bell-shaped, with outliers.
pub fn weights(count: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(5);
    (0..count).map(|at| (rng.f32() + rng.f32() - 1.0) * if at % 199 == 0 { 4.0 } else { 0.2 }).collect()
}

/// The weights that INT8 rows stand for, by the rotation's definition as a matrix.
pub fn decode(quants: &[i8], scales: &[f32], group: usize) -> Vec<f64> {
    let entry = |i: usize, j: usize| {
        let flips =
            (0..group.ilog2() / 2).filter(|digit| (i >> (2 * digit) & 3) + (j >> (2 * digit) & 3) == 3);
        (-1.0_f64).powi(flips.count() as i32) / (group as f64).sqrt()
    };
    let value = |at: usize| {
        let run = quants[at - at % group..][..group].iter().enumerate();
        let sum: f64 = run.map(|(j, &quant)| entry(at % group, j) * f64::from(quant)).sum();
        sum * f64::from(scales[at / (quants.len() / scales.len())])
    };
    (0..quants.len()).map(value).collect()
}

/// The RMS error of `found`, relative to the RMS of `wanted`.
pub fn relative_error<T: Copy + Into<f64>>(found: &[f64], wanted: &[T]) -> f64 {
    let errors = found.iter().zip(wanted).map(|(found, &wanted)| (found - wanted.into()).powi(2));
    (errors.sum::<f64>() / wanted.iter().map(|&wanted| wanted.into().powi(2)).sum::<f64>()).sqrt()
}

pub fn to(format: Format) -> Options {
    Options { format, ..Options::default() }
}

pub fn with_file<T>(bytes: &[u8], act: impl FnOnce(&Path) -> T) -> T {
    // A file's name and its neighbours decide whether it is a shard.
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.safetensors");
    fs::write(&file, bytes).unwrap();
    act(&file)
}

#[derive(Debug, Default)]
pub struct Converted {
    pub contents: Contents,
    pub errors: BTreeMap<String, f64>,
    bytes: u64,
}

impl Progress for Converted {
    fn advanced(&mut self, bytes: u64) {
        self.bytes += bytes;
    }

    fn finished(&mut self, entry: &Entry<'_>, error: Option<f64>) {
        self.errors.extend(entry.layer().map(String::from).zip(error));
    }
}

/// Also checks that a failure leaves nothing behind.
pub fn convert(input: &Path, options: &Options) -> Result<Converted, String> {
    let checkpoint = Checkpoint::open(input).map_err(|error| error.to_string())?;
    let plan = Plan::new(&checkpoint, options).map_err(|error| error.to_string())?;
    let (folder, mut converted) = (tempfile::tempdir().unwrap(), Converted::default());
    let out = folder.path().join("out.safetensors");
    let written = plan.write(&out, false, &mut converted);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), usize::from(written.is_ok()));
    written.map_err(|error| error.to_string())?;
    assert_eq!(converted.bytes, plan.bytes());
    Ok(Converted { contents: Contents::parse(&fs::read(out).unwrap()), ..converted })
}

#[track_caller]
pub fn assert_refused(result: Result<Converted, String>, cause: &str) {
    let message = result.map(drop).expect_err(cause);
    assert!(message.contains(cause), "`{message}` lacks `{cause}`");
}
