//! The user's GGUF file: what its metadata says, and a path at which llama.cpp's tools can open it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek};
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::os;

/// GGUF's limit for a key. A longer value, such as a chat template, is of no use here.
const LONGEST_STRING: u64 = 65_535;
const STRING: u64 = 8;
const ARRAY: u64 = 9;
/// The size of each type of value, where it is fixed.
const SIZES: [u64; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8];

pub struct Model {
    /// The only file, or the first of a split model.
    pub file: PathBuf,
    /// That file's path for the host.
    pub path: PathBuf,
    pub metadata: Metadata,
    _links: Option<TempDir>,
}

#[derive(Default)]
pub struct Metadata {
    pub name: String,
    /// The longest context that the model was trained for, or 0 if it does not say.
    pub context: u64,
    pub has_tokenizer: bool,
    pub shards: u64,
}

impl Model {
    /// `given` may be any file of a split model.
    pub fn open(given: &Path) -> Result<Self> {
        let read =
            |file: &Path| Metadata::read(file).with_context(|| format!("cannot use {}", file.display()));
        // Links stay as they are: in a download cache, only they have the names of the shards.
        let files = shards(absolute(given)?, read(given)?.shards)?;
        let (file, metadata) = (files[0].clone(), read(&files[0])?);
        files[1..].iter().try_for_each(|shard| read(shard).map(drop))?;
        // llama-bench takes a comma to separate two models.
        if !file.to_string_lossy().contains(',') {
            return Ok(Self { path: file.clone(), file, metadata, _links: None });
        }
        let links = tempfile::tempdir().context("cannot make a temporary folder")?;
        let link = |index| links.path().join(format!("model{}", suffix(index, files.len() as u64)));
        for (index, shard) in (1..).zip(&files) {
            os::link(shard, &link(index)).context("cannot make a link to the model")?;
        }
        Ok(Self { path: link(1), file, metadata, _links: Some(links) })
    }
}

fn suffix(index: u64, count: u64) -> String {
    format!("-{index:05}-of-{count:05}.gguf")
}

/// All `count` files of the model that `file` belongs to.
fn shards(file: PathBuf, count: u64) -> Result<Vec<PathBuf>> {
    if count <= 1 {
        return Ok(vec![file]);
    }
    let name = file.as_os_str().as_encoded_bytes();
    let stem = (1..=count).find_map(|index| name.strip_suffix(suffix(index, count).as_bytes()));
    let stem = stem.with_context(|| {
        format!("{} is one of {count} files, whose names must end like {}", file.display(), suffix(1, count))
    })?;
    let shard = |index| {
        let shard = PathBuf::from(OsString::from_iter([os::text(stem), suffix(index, count).as_ref()]));
        ensure!(shard.is_file(), "the model has {count} files, and {} is missing", shard.display());
        Ok(shard)
    };
    (1..=count).map(shard).collect()
}

impl Metadata {
    fn read(file: &Path) -> Result<Self> {
        // Opening a pipe would wait for a writer.
        ensure!(fs::metadata(file)?.is_file(), "it is not a file");
        let mut reader = Reader(BufReader::new(File::open(file)?));
        let magic = reader.number(4).ok();
        ensure!(magic == Some(u32::from_le_bytes(*b"GGUF").into()), "it is not a GGUF file");
        let (metadata, last_tensor) = reader.header().context("its GGUF header is damaged or cut short")?;
        // llama-bench would not say why such a file fails to load.
        let data = fs::metadata(file)?.len() - reader.0.stream_position()?;
        ensure!(
            last_tensor.is_none_or(|offset| offset < data),
            "it is cut short, as by an unfinished download"
        );
        Ok(metadata)
    }
}

struct Reader(BufReader<File>);

impl Reader {
    /// The metadata, and where the last tensor starts within the data.
    fn header(&mut self) -> Result<(Metadata, Option<u64>)> {
        let version = self.number(4)?;
        ensure!(matches!(version, 2 | 3), "its version is {version}, and gyre knows 2 and 3");
        let (tensors, keys) = (self.number(8)?, self.number(8)?);
        let (mut metadata, mut architecture, mut contexts) = (Metadata::default(), String::new(), Vec::new());
        for _ in 0..keys {
            let (key, kind) = (self.string()?, self.number(4)?);
            match (&*key, kind) {
                ("general.architecture", STRING) => architecture = self.string()?,
                ("general.name", STRING) => metadata.name = self.string()?,
                ("tokenizer.ggml.model", STRING) => {
                    metadata.has_tokenizer = !matches!(&*self.string()?, "none" | "no_vocab");
                }
                ("split.count", 2) => metadata.shards = self.number(2)?,
                (_, 4) if key.ends_with(".context_length") => contexts.push((key, self.number(4)?)),
                (_, ARRAY) => {
                    let (kind, count) = (self.number(4)?, self.number(8)?);
                    self.skip_values(kind, count)?;
                }
                _ => self.skip_values(kind, 1)?,
            }
        }
        let own = format!("{architecture}.context_length");
        metadata.context = contexts.iter().find(|(key, _)| *key == own).map_or(0, |&(_, tokens)| tokens);
        let mut last_tensor = None;
        for _ in 0..tensors {
            let (_name, axes) = (self.string()?, self.number(4)?);
            // The shape and the type.
            self.skip(8 * axes + 4)?;
            last_tensor = last_tensor.max(Some(self.number(8)?));
        }
        Ok((metadata, last_tensor))
    }

    fn number(&mut self, size: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes[..size])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn string(&mut self) -> Result<String> {
        let length = self.number(8)?;
        ensure!(length <= LONGEST_STRING, "a name is {length} bytes long");
        let mut bytes = vec![0; length as usize];
        self.0.read_exact(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn skip_values(&mut self, kind: u64, count: u64) -> Result<()> {
        match SIZES.get(kind as usize) {
            Some(&size) if size > 0 => self.skip(count.saturating_mul(size)),
            _ if kind == STRING => (0..count).try_for_each(|_| {
                let length = self.number(8)?;
                self.skip(length)
            }),
            _ => bail!("a value has the type {kind}"),
        }
    }

    fn skip(&mut self, bytes: u64) -> Result<()> {
        let skipped = io::copy(&mut self.0.by_ref().take(bytes), &mut io::sink())?;
        ensure!(skipped == bytes, "a value ends after the file does");
        Ok(())
    }
}
