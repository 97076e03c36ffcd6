//! Carrying out a plan, a few rows at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype;
use serde::Serialize;

use super::codec::{self, Loss, Rows};
use super::{Action, Entry, Plan, destination};
use crate::descriptor::{Descriptor, TENSOR_PART};
use crate::file::{MAX_HEADER_BYTES, METADATA, SIZE_BYTES};
use crate::os::AtomicFile;
use crate::values::{self, Floats, chunks};
use crate::{Error, Rotation, Tensor};

/// How the keys of metadata start that hold a hash of the input's tensors: ModelSpec's, and sd-scripts' two.
const HASH_KEYS: [&str; 3] = ["modelspec.hash_", "sshs_model_hash", "sshs_legacy_hash"];

/// Receives the progress of a conversion.
pub trait Progress {
    /// This many more of [`Plan::bytes`] are written.
    fn advanced(&mut self, bytes: u64);

    /// An entry is done. One that was quantized has an error: its RMS error, relative to the RMS of the weights.
    fn finished(&mut self, entry: &Entry<'_>, error: Option<f64>);
}

/// A tensor of the output.
struct OutputTensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl OutputTensor {
    fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() as u128 * self.dtype.bitsize() as u128 / 8) as u64
    }
}

impl Entry<'_> {
    fn part(&self, part: &str) -> String {
        format!("{}.{part}", self.layer().unwrap_or_default())
    }

    fn descriptor(&self) -> Option<Vec<u8>> {
        match &self.action {
            Action::Quantize(_, group) => Some(Descriptor::default().portable(Rotation::Group(group.size()))),
            Action::Rewrite(integer, descriptor) => Some(descriptor.portable(integer.rotation)),
            _ => None,
        }
    }

    fn pieces(&self) -> Vec<OutputTensor> {
        let Tensor { name, dtype, shape, .. } = self.tensor;
        let piece = |name: &str, dtype, shape: &[usize]| OutputTensor {
            name: name.into(),
            dtype,
            shape: shape.into(),
        };
        let int8 = |shape: &[usize]| {
            vec![piece(name, Dtype::I8, shape), piece(&self.part("weight_scale"), Dtype::F32, &[shape[0], 1])]
        };
        let mut pieces = match &self.action {
            Action::Quantize(from, _) => int8(&from.shape),
            Action::Dequantize(from, _) => vec![piece(name, from.plain_type(), &from.shape)],
            Action::Rewrite(from, _) => int8(&from.shape),
            Action::Expand(from) => vec![piece(name, Dtype::F32, &from.shape)],
            Action::Copy | Action::Keep(_) => vec![piece(name, *dtype, shape)],
        };
        pieces.extend(self.descriptor().map(|text| piece(&self.part(TENSOR_PART), Dtype::U8, &[text.len()])));
        pieces
    }
}

impl Plan<'_> {
    /// The size of the output's tensors.
    pub fn bytes(&self) -> u64 {
        self.entries().iter().flat_map(Entry::pieces).map(|piece| piece.bytes()).sum()
    }

    /// Fails as [`Self::write`] would before its first weight, and leaves nothing behind.
    pub fn check(&self, path: &Path, replace: bool) -> Result<(), Error> {
        self.reserve(path, replace, &self.layout().0).map(drop)
    }

    /// Writes the file `path`, which appears whole or not at all. One that exists is replaced only if asked. The work
    /// is done on the current rayon pool.
    pub fn write(&self, path: &Path, replace: bool, progress: &mut dyn Progress) -> Result<(), Error> {
        let (header, places) = self.layout();
        let output = self.reserve(path, replace, &header)?;
        let mut writer = Writer { path, output: &output, data_start: header.len() as u64, places, progress };
        for entry in self.entries() {
            let error = writer.entry(entry)?;
            writer.progress.finished(entry, error);
        }
        output.write_at(0, &header).and_then(|()| output.publish(path, replace)).map_err(Error::io(path))
    }

    fn reserve(&self, path: &Path, replace: bool, header: &[u8]) -> Result<AtomicFile, Error> {
        destination::check(path, replace, self.checkpoint)?;
        if header.len() as u64 > SIZE_BYTES + MAX_HEADER_BYTES {
            return Err(Error::file(
                path,
                format!("its header would pass the limit of {MAX_HEADER_BYTES} bytes"),
            ));
        }
        let size = header.len() as u64 + self.bytes();
        AtomicFile::new(path, size)
            .map_err(|error| Error::file(path, format!("cannot write {size} bytes: {error}")))
    }

    /// All that comes before the data, and where in the data each tensor starts.
    fn layout(&self) -> (Vec<u8>, BTreeMap<String, u64>) {
        #[derive(Serialize)]
        #[serde(untagged)]
        enum Member<'a> {
            Metadata(BTreeMap<&'a String, &'a String>),
            Tensor { dtype: Dtype, shape: &'a [usize], data_offsets: [u64; 2] },
        }
        let mut pieces: Vec<_> = self.entries().iter().flat_map(Entry::pieces).collect();
        // The format allows no padding, so this is what keeps every tensor aligned.
        pieces.sort_by_key(|piece| Reverse(piece.dtype.bitsize()));
        let is_stale = |key: &str| HASH_KEYS.iter().any(|start| key.starts_with(start));
        let metadata: BTreeMap<_, _> =
            self.checkpoint.metadata.iter().filter(|(key, _)| !is_stale(key)).collect();
        let mut members =
            BTreeMap::from_iter((!metadata.is_empty()).then_some((METADATA, Member::Metadata(metadata))));
        let (mut places, mut end) = (BTreeMap::new(), 0);
        for piece @ OutputTensor { name, dtype, shape } in &pieces {
            let data_offsets = [end, end + piece.bytes()];
            members.insert(name, Member::Tensor { dtype: *dtype, shape, data_offsets });
            places.insert(name.clone(), end);
            end = data_offsets[1];
        }
        let mut text = serde_json::to_vec(&members).expect("every key is a string");
        text.resize(text.len().next_multiple_of(SIZE_BYTES as usize), b' ');
        ([&(text.len() as u64).to_le_bytes()[..], &text].concat(), places)
    }
}

struct Writer<'a> {
    path: &'a Path,
    output: &'a AtomicFile,
    data_start: u64,
    /// Where each tensor's next bytes go.
    places: BTreeMap<String, u64>,
    progress: &'a mut dyn Progress,
}

impl Writer<'_> {
    /// Returns the error, if there is any.
    fn entry(&mut self, entry: &Entry<'_>) -> Result<Option<f64>, Error> {
        let tensor = entry.tensor;
        let mut loss = None;
        match &entry.action {
            Action::Quantize(from, group) => {
                let ([outputs, inputs], layer) = (from.matrix(), entry.layer().unwrap_or_default());
                for rows in chunks(outputs, inputs) {
                    let (rows, more) = codec::quantize(layer, &from.read(rows)?, inputs, *group)?;
                    self.append_rows(entry, &rows)?;
                    loss = Some(more.plus(loss.unwrap_or_default()));
                }
            }
            Action::Dequantize(from, _) => {
                let [outputs, inputs] = from.matrix();
                for rows in chunks(outputs, inputs) {
                    self.append(&tensor.name, &from.read(rows)?.plain()?)?;
                }
            }
            Action::Rewrite(from, _) => {
                for rows in chunks(from.shape[0], from.shape[1]) {
                    self.append_rows(entry, &codec::unpack(tensor, from, rows)?)?;
                }
            }
            Action::Expand(from) => {
                for rows in chunks(from.shape[0], from.shape[1]) {
                    let weights = codec::unpack(tensor, from, rows)?.expand(from.rotation);
                    values::check(tensor, &weights)?;
                    self.append(&tensor.name, bytemuck::cast_slice(&weights))?;
                }
            }
            Action::Copy | Action::Keep(_) => self.copy(tensor)?,
        }
        if let Some(text) = entry.descriptor() {
            self.append(&entry.part(TENSOR_PART), &text)?;
        }
        Ok(loss.map(Loss::relative))
    }

    fn copy(&mut self, tensor: &Tensor) -> Result<(), Error> {
        let name = &tensor.name;
        match Floats::of(tensor) {
            Some(floats) => {
                chunks(tensor.count(), 1).try_for_each(|it| self.append(name, &floats.checked(it)?))
            }
            None => chunks(tensor.bytes(), 1).try_for_each(|it| self.append(name, &tensor.read(it)?)),
        }
    }

    fn append_rows(&mut self, entry: &Entry<'_>, rows: &Rows) -> Result<(), Error> {
        self.append(&entry.tensor.name, bytemuck::cast_slice(&rows.quants))?;
        self.append(&entry.part("weight_scale"), bytemuck::cast_slice(&rows.scales))
    }

    fn append(&mut self, tensor: &str, bytes: &[u8]) -> Result<(), Error> {
        let place = self.places.get_mut(tensor).expect("an entry writes only its own pieces");
        self.output.write_at(self.data_start + *place, bytes).map_err(Error::io(self.path))?;
        *place += bytes.len() as u64;
        self.progress.advanced(bytes.len() as u64);
        Ok(())
    }
}
