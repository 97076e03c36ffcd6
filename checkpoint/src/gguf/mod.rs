//! The headers of a GGUF model. The file is not trusted: time and memory are bounded, whatever it claims.

mod reader;
mod tensors;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf, absolute};

use gyre_ops::DType;

use self::reader::Reader;
use crate::{Error, os};

const MAGIC: [u8; 4] = *b"GGUF";
/// Several times the largest real header, which is mostly a vocabulary.
const LONGEST_HEADER: u64 = 128 << 20;
/// The most keys or tensors. Real models have a few thousand.
const MOST_ENTRIES: u64 = 1 << 16;
const DEFAULT_ALIGNMENT: u64 = 32;

/// Returns the formatted problem unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($problem:tt)+) => {
        if !$condition {
            return Err(format!($($problem)+));
        }
    };
}
use ensure;

/// A model in one file or several.
#[derive(Debug)]
pub struct Gguf {
    /// In the order of their numbers.
    pub files: Vec<PathBuf>,
    /// That of the first file.
    pub metadata: Metadata,
    /// In the order of their data.
    pub tensors: Vec<Tensor>,
}

/// What a header says of its model.
#[derive(Debug, Default)]
pub struct Metadata {
    /// Empty if it is not stated.
    pub name: String,
    /// Empty if it is not stated.
    pub architecture: String,
    /// Whether it has a vocabulary.
    pub has_tokenizer: bool,
    counts: BTreeMap<String, u64>,
    texts: BTreeMap<String, String>,
    /// By the tensor's name, and outermost first.
    original_shapes: BTreeMap<String, Vec<usize>>,
}

/// A tensor as the header lists it.
#[derive(Debug)]
pub struct Tensor {
    /// Its full name.
    pub name: String,
    /// Innermost first.
    pub shape: Vec<usize>,
    /// As GGUF spells it.
    pub type_name: String,
    /// None if gyre lacks the type.
    pub dtype: Option<DType>,
    /// For a type that gyre lacks, the distance to the next tensor.
    pub bytes: u64,
    /// Which of the model's files holds it, and where.
    file: usize,
    offset: u64,
}

/// Whether `file` is named or starts as a GGUF file does.
pub fn is_meant(file: &Path) -> bool {
    let mut start = [0; 4];
    // Opening a pipe would wait for a writer.
    let is_read = file.is_file() && File::open(file).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    is_read && start == MAGIC
        || !file.is_dir() && file.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf"))
}

impl Gguf {
    /// `given` may be any file of a split model.
    pub fn open(given: &Path) -> Result<Self, Error> {
        let read = |file: &Path| Self::read(file).map_err(|problem| Error::file(file, problem));
        let alone = read(given)?;
        let count = alone.metadata.counts.get("split.count").copied().unwrap_or(1);
        if count <= 1 {
            return Ok(alone);
        }
        let files = shards(&alone.files[0], count).map_err(|problem| Error::file(given, problem))?;
        let mut model = read(&files[0])?;
        for (file, path) in files.iter().enumerate().skip(1) {
            model.tensors.extend(read(path)?.tensors.into_iter().map(|tensor| Tensor { file, ..tensor }));
            if model.tensors.len() as u64 > MOST_ENTRIES {
                return Err(Error::file(given, format!("the model has over {MOST_ENTRIES} tensors")));
            }
        }
        Ok(Self { files, ..model })
    }

    fn read(file: &Path) -> Result<Self, String> {
        let entry = fs::metadata(file).map_err(|error| error.to_string())?;
        // Opening a pipe would wait for a writer.
        ensure!(entry.is_file(), "it is not a file");
        let limit = entry.len().min(LONGEST_HEADER);
        let opened = File::open(file).map_err(|error| error.to_string())?;
        let mut reader = Reader(BufReader::new(opened).take(limit));
        ensure!(reader.number(4).ok() == Some(u32::from_le_bytes(MAGIC).into()), "it is not a GGUF file");
        let (metadata, mut tensors) = reader
            .header()
            .map_err(|problem| format!("its GGUF header is damaged or cut short: {problem}"))?;

        let alignment = metadata.counts.get("general.alignment").copied().unwrap_or(DEFAULT_ALIGNMENT);
        ensure!(alignment.is_power_of_two(), "its GGUF header is damaged: the alignment is {alignment}");
        let start = (limit - reader.0.limit()).next_multiple_of(alignment);
        let data = entry.len().saturating_sub(start);
        // llama.cpp's tools do not all say why such a file fails to load.
        let is_whole = tensors.iter().all(|tensor| tensor.offset.saturating_add(tensor.bytes) <= data);
        ensure!(is_whole, "it is cut short, as by an unfinished download");
        tensors.sort_by_key(|tensor| (tensor.offset, tensor.bytes));
        let mut end = data;
        for tensor in tensors.iter_mut().rev() {
            let room = end - tensor.offset;
            ensure!(
                tensor.bytes <= room,
                "its GGUF header is damaged: {} overlaps another tensor",
                tensor.name
            );
            if tensor.dtype.is_none() {
                tensor.bytes = room;
            }
            end = tensor.offset;
            tensor.offset += start;
        }
        // Links stay as they are: in a download cache, only they have the names of the shards.
        Ok(Self { files: vec![absolute(file).map_err(|error| error.to_string())?], metadata, tensors })
    }
}

impl Metadata {
    /// One of the architecture's own numbers, such as `block_count`.
    pub fn count(&self, key: &str) -> Option<u64> {
        self.counts.get(&format!("{}.{key}", self.architecture)).copied()
    }

    /// The longest context that the model was trained for, or 0 if it does not say.
    pub fn context(&self) -> u64 {
        self.count("context_length").unwrap_or(0)
    }
}

/// How the name of a split model's file ends. `index` counts from 1.
pub fn suffix(index: u64, count: u64) -> String {
    format!("-{index:05}-of-{count:05}.gguf")
}

/// All `count` files of the model that `file` belongs to.
fn shards(file: &Path, count: u64) -> Result<Vec<PathBuf>, String> {
    ensure!(count < MOST_ENTRIES, "it claims to be one of {count} files");
    let name = file.as_os_str().as_encoded_bytes();
    let stem = (1..=count).find_map(|index| name.strip_suffix(suffix(index, count).as_bytes()));
    let stem = stem.ok_or_else(|| {
        format!("it is one of {count} files, whose names must end like {}", suffix(1, count))
    })?;
    let shard = |index| {
        let shard = PathBuf::from(OsString::from_iter([os::text(stem), suffix(index, count).as_ref()]));
        ensure!(shard.is_file(), "the model has {count} files, and {} is missing", shard.display());
        Ok(shard)
    };
    (1..=count).map(shard).collect()
}
