//! Carrying out a plan, a few rows at a time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use half::bf16;

use super::codec::{self, Loss, Rows};
use super::layout::{Place, Stream};
use super::{Action, Encoding, Entry, Format, Plan, Source, destination};
use crate::file::{MAX_HEADER_BYTES, SIZE_BYTES};
use crate::os::AtomicFile;
use crate::values::{self, Floats, chunks};
use crate::{Error, Tensor};

/// Receives the progress of a conversion.
pub trait Progress {
    /// This many more of [`Plan::bytes`] are written.
    fn advanced(&mut self, bytes: u64);

    /// An entry is done. One that was quantized has an error: its RMS error, relative to the RMS of the weights.
    fn finished(&mut self, entry: &Entry<'_>, error: Option<f64>);
}

impl Plan<'_> {
    /// The size of the output's tensors.
    pub fn bytes(&self) -> u64 {
        self.layout.data_bytes
    }

    /// Fails as [`Self::write`] would before its first weight, and leaves nothing behind.
    pub fn check(&self, path: &Path, replace: bool) -> Result<(), Error> {
        self.reserve(path, replace).map(drop)
    }

    /// Writes the file `path`, which appears whole or not at all. One that exists is replaced only if asked. The work
    /// is done on the current rayon pool.
    pub fn write(&self, path: &Path, replace: bool, progress: &mut dyn Progress) -> Result<(), Error> {
        let (output, header) = (self.reserve(path, replace)?, &self.layout.header);
        let (data_start, places) = (header.len() as u64, self.layout.places.clone());
        let mut writer = Writer { path, output: &output, data_start, places, entry: 0, progress };
        for entry in self.entries() {
            let error = writer.write_entry(entry)?;
            writer.progress.finished(entry, error);
            writer.entry += 1;
        }
        self.layout.fixed.iter().try_for_each(|(start, bytes)| writer.write_at(*start, bytes))?;
        output.write_at(0, header).and_then(|()| output.publish(path, replace)).map_err(Error::io(path))
    }

    fn reserve(&self, path: &Path, replace: bool) -> Result<AtomicFile, Error> {
        destination::check(path, replace, self.checkpoint)?;
        let header_bytes = self.layout.header.len() as u64;
        if header_bytes > SIZE_BYTES + MAX_HEADER_BYTES {
            return Err(Error::file(
                path,
                format!("its header would pass the limit of {MAX_HEADER_BYTES} bytes"),
            ));
        }
        let size = header_bytes + self.bytes();
        AtomicFile::new(path, size)
            .map_err(|error| Error::file(path, format!("cannot write {size} bytes: {error}")))
    }
}

struct Writer<'a> {
    path: &'a Path,
    output: &'a AtomicFile,
    data_start: u64,
    places: BTreeMap<(usize, Stream), Place>,
    /// The index of the one that is being written.
    entry: usize,
    progress: &'a mut dyn Progress,
}

impl Writer<'_> {
    /// Returns the error, if there is any.
    fn write_entry(&mut self, entry: &Entry<'_>) -> Result<Option<f64>, Error> {
        let tensor = entry.tensor;
        match &entry.action {
            Action::Quantize(from, to) => {
                let ([outputs, inputs], mut loss) = (from.shape(), Loss::default());
                for rows in chunks(outputs, inputs) {
                    let (rows, more) = quantize(entry, from, rows, to)?;
                    self.append_rows(&rows)?;
                    loss = more.plus(loss);
                }
                return Ok(Some(loss.relative()));
            }
            Action::Dequantize(from, _) => {
                let [outputs, inputs] = from.matrix();
                for rows in chunks(outputs, inputs) {
                    self.append(Stream::Values, &from.read(rows)?.plain()?)?;
                }
            }
            Action::Rewrite(from, _, format) => {
                let read = if *format == Format::Int8 { codec::unpack } else { codec::stored };
                for rows in chunks(from.shape[0], from.shape[1]) {
                    self.append_rows(&read(tensor, from, rows)?)?;
                }
            }
            Action::Expand(from) => {
                for rows in chunks(from.shape[0], from.shape[1]) {
                    let weights = codec::unpack(tensor, from, rows)?.expand(from.rotation);
                    values::check(tensor, &weights)?;
                    self.append(Stream::Values, bytemuck::cast_slice(&weights))?;
                }
            }
            Action::Decode(_) => {
                for range in chunks(tensor.count(), 1) {
                    let values = Floats { tensor, dtype: tensor.dtype }.read(range)?;
                    let values: Vec<_> = values.into_iter().map(bf16::from_f32).collect();
                    self.append(Stream::Values, bytemuck::cast_slice(&values))?;
                }
            }
            Action::Copy | Action::Keep(_) => self.copy(tensor)?,
        }
        Ok(None)
    }

    fn copy(&mut self, tensor: &Tensor) -> Result<(), Error> {
        let mut append = |bytes: Vec<u8>| self.append(Stream::Values, &bytes);
        match Floats::of(tensor) {
            Some(floats) => chunks(tensor.count(), 1).try_for_each(|it| append(floats.checked(it)?)),
            None => chunks(tensor.bytes(), 1).try_for_each(|it| append(tensor.read(it)?)),
        }
    }

    fn append_rows(&mut self, rows: &Rows) -> Result<(), Error> {
        self.append(Stream::Values, &rows.quants)?;
        self.append(Stream::RowScales, bytemuck::cast_slice(&rows.scales))?;
        if rows.group_scales.is_empty() {
            Ok(())
        } else {
            self.append(Stream::GroupScales, &rows.group_scales)
        }
    }

    fn append(&mut self, stream: Stream, bytes: &[u8]) -> Result<(), Error> {
        let place = self.places.get_mut(&(self.entry, stream)).expect("an entry writes only its own pieces");
        let Place { start, bytes: size, next } = *place;
        place.next = (next + bytes.len() as u64) % size;
        let (before_end, wrapped) = bytes.split_at((size - next).min(bytes.len() as u64) as usize);
        self.write_at(start + next, before_end)?;
        self.write_at(start, wrapped)
    }

    fn write_at(&mut self, place: u64, bytes: &[u8]) -> Result<(), Error> {
        self.output.write_at(self.data_start + place, bytes).map_err(Error::io(self.path))?;
        self.progress.advanced(bytes.len() as u64);
        Ok(())
    }
}

fn quantize(
    entry: &Entry<'_>,
    from: &Source<'_>,
    rows: Range<usize>,
    to: &Encoding,
) -> Result<(Rows, Loss), Error> {
    let (layer, [_, inputs]) = (entry.layer().unwrap_or_default(), from.shape());
    match from {
        Source::Floats(floats) => {
            let chunk = floats.read(rows.clone())?;
            codec::quantize(layer, rows, inputs, &|row| chunk.row(row), to)
        }
        Source::Integers(integers) => {
            let weights = codec::unpack(entry.tensor, integers, rows.clone())?.expand(integers.rotation);
            let read = |row| weights[(row - rows.start) * inputs..][..inputs].to_vec();
            codec::quantize(layer, rows.clone(), inputs, &read, to)
        }
    }
}
