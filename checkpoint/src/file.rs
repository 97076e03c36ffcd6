//! Tensors whose bytes are read on demand, and the checked header of a safetensors file that lists them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gyre_ops::DType;
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde_json::value::RawValue;

use crate::json::{self, Members};
use crate::{Error, os};

/// The format's own limit.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;
/// For one tensor's type, shape and offsets, which take about a hundred.
const MAX_ENTRY_BYTES: usize = 4096;
/// The header's size comes first.
pub const SIZE_BYTES: u64 = 8;
pub const METADATA: &str = "__metadata__";

/// Blocks that one thread decodes at a time.
const DECODED_BLOCKS: usize = 256;

/// How other kinds of file start.
const OTHER_MAGICS: [(&[u8], &str); 3] = [
    (b"GGUF", "a GGUF file"),
    (b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint"),
    (b"version ", "a Git LFS pointer to a file that was not fetched"),
];

#[derive(Debug)]
pub struct Source {
    pub path: PathBuf,
    file: File,
}

impl Source {
    pub fn open(path: &Path) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self { path: path.to_owned(), file: open_regular(path)?.0 }))
    }
}

/// A tensor that lies wholly within its file.
#[derive(Debug)]
pub struct Tensor {
    /// Its full name.
    pub name: String,
    /// Its type. GGUF's blocks are read as F32.
    pub dtype: Dtype,
    /// Outermost first.
    pub shape: Vec<usize>,
    /// The GGUF type that it is stored in, if that has blocks. They may straddle its rows.
    pub(crate) blocks: Option<DType>,
    pub(crate) source: Arc<Source>,
    pub(crate) place: Range<u64>,
}

impl Tensor {
    /// Its size in its file.
    pub fn bytes(&self) -> usize {
        (self.place.end - self.place.start) as usize
    }

    /// The name of the type that it is stored in.
    pub(crate) fn type_name(&self) -> String {
        self.blocks.map_or_else(|| self.dtype.to_string(), |blocks| blocks.name().to_uppercase())
    }

    pub(crate) fn is_float(&self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16)
    }

    pub(crate) fn is_fp8(&self) -> bool {
        matches!(self.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2)
    }

    /// What follows the last dot of its name.
    pub(crate) fn last_part(&self) -> &str {
        self.name.rsplit_once('.').map_or(&self.name, |(_, part)| part)
    }

    /// Whether it is an attention mask that a model keeps among its weights. GPT-2 calls its own `bias`.
    pub(crate) fn is_mask(&self) -> bool {
        self.last_part().contains("mask") || self.last_part() == "bias" && self.shape.len() == 4
    }

    pub(crate) fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Some of the bytes of its values, as [`Self::dtype`].
    pub(crate) fn read(&self, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let Some(blocks) = self.blocks else { return self.stored(range) };
        let (block_values, block_bytes) = (blocks.block_values(), blocks.block_bytes());
        let decoded_bytes = block_values * size_of::<f32>();
        let (first, end) = (range.start / decoded_bytes, range.end.div_ceil(decoded_bytes));
        let stored = self.stored(first * block_bytes..end * block_bytes)?;
        let mut values = vec![0.0_f32; (end - first) * block_values];
        (stored.par_chunks(DECODED_BLOCKS * block_bytes))
            .zip(values.par_chunks_mut(DECODED_BLOCKS * block_values))
            .for_each(|(stored, values)| blocks.decode(stored, values));
        Ok(bytemuck::cast_slice(&values)[range.start % decoded_bytes..][..range.len()].to_vec())
    }

    /// They are read and not mapped, so a file that shrinks is an error and not a signal.
    fn stored(&self, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; range.len()];
        os::read_at(&self.source.file, self.place.start + range.start as u64, &mut bytes)
            .map_err(Error::io(&self.source.path))?;
        Ok(bytes)
    }
}

pub struct Header {
    pub tensors: Vec<Tensor>,
    pub metadata: BTreeMap<String, String>,
}

/// Opens a file, and gives its size. Opening a pipe would wait for ever.
pub fn open_regular(path: &Path) -> Result<(File, u64), Error> {
    let metadata = fs::metadata(path).map_err(Error::io(path))?;
    if !metadata.is_file() {
        return Err(Error::file(path, "it is not a regular file"));
    }
    Ok((File::open(path).map_err(Error::io(path))?, metadata.len()))
}

pub fn read_header(path: &Path) -> Result<Header, Error> {
    let (file, size) = open_regular(path)?;
    let refuse = |problem: String| Error::file(path, problem);
    if size < SIZE_BYTES {
        return Err(refuse(format!("it is truncated: {size} bytes are too few for a safetensors file")));
    }
    let mut start = [0; SIZE_BYTES as usize];
    os::read_at(&file, 0, &mut start).map_err(Error::io(path))?;
    let length = u64::from_le_bytes(start);
    if length > MAX_HEADER_BYTES {
        return Err(refuse(match OTHER_MAGICS.iter().find(|(sign, _)| start.starts_with(sign)) {
            Some((_, kind)) => format!("it is {kind}, and not a safetensors file"),
            None if start.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) => {
                "it is text, such as the error page of a failed download, and not a safetensors file".into()
            }
            None => format!(
                "its header claims {length} bytes, past the limit of {MAX_HEADER_BYTES}; is it a safetensors file?"
            ),
        }));
    }
    let data_start = SIZE_BYTES + length;
    if data_start > size {
        return Err(refuse(format!("it is truncated: the header ends at byte {data_start} of {size}")));
    }
    let mut text = vec![0; length as usize];
    os::read_at(&file, SIZE_BYTES, &mut text).map_err(Error::io(path))?;
    parse_header(&text, &Arc::new(Source { path: path.to_owned(), file }), data_start..size).map_err(refuse)
}

fn parse_header(text: &[u8], source: &Arc<Source>, data: Range<u64>) -> Result<Header, String> {
    let Members::<&RawValue>(members) = json::parse(text).map_err(|why| format!("its header {why}"))?;
    let (mut tensors, mut metadata) = (Vec::new(), BTreeMap::new());
    for (name, entry) in members {
        let entry = entry.get().as_bytes();
        if name == METADATA {
            let pairs: Option<BTreeMap<_, _>> = json::parse(entry).map_err(|why| format!("{name} {why}"))?;
            metadata.extend(pairs.unwrap_or_default());
            continue;
        }
        if entry.len() > MAX_ENTRY_BYTES {
            return Err(format!(
                "the header's entry for {name} is past the limit of {MAX_ENTRY_BYTES} bytes"
            ));
        }
        let info = json::parse(entry).map_err(|why| format!("the header's entry for {name} {why}"))?;
        let place = locate(&name, &info, &data)?;
        let TensorInfo { dtype, shape, .. } = info;
        tensors.push(Tensor { name, dtype, shape, blocks: None, source: source.clone(), place });
    }
    tensors.sort_by_key(|tensor| (tensor.place.start, tensor.place.end));
    let filled: Vec<_> = tensors.iter().filter(|tensor| tensor.bytes() > 0).collect();
    match filled.windows(2).find(|pair| pair[0].place.end > pair[1].place.start) {
        Some(pair) => Err(format!("the offsets of {} and {} overlap", pair[0].name, pair[1].name)),
        None => Ok(Header { tensors, metadata }),
    }
}

fn locate(name: &str, info: &TensorInfo, data: &Range<u64>) -> Result<Range<u64>, String> {
    let TensorInfo { dtype, shape, data_offsets: (start, end) } = info;
    let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &extent| bits.checked_mul(extent));
    let bits = bits.ok_or_else(|| format!("the size of {name}, with the shape {shape:?}, overflows"))?;
    if !bits.is_multiple_of(8) || end.checked_sub(*start) != Some(bits / 8) {
        let bytes = bits.div_ceil(8);
        return Err(format!(
            "{name} is {dtype} {shape:?}, or {bytes} bytes, but its offsets are {start} and {end}"
        ));
    }
    let held = data.end - data.start;
    if *end as u64 > held {
        return Err(format!("it is truncated: {name} ends at byte {end} of the data, and there are {held}"));
    }
    Ok(data.start + *start as u64..data.start + *end as u64)
}
