//! A checkpoint: one file, or the shards of one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::descriptor::{HEADER_KEY, HeaderDescriptors};
use crate::file::{self, Header, Tensor};
use crate::gguf::{self, Gguf};
use crate::shards::{Shards, name_of};

/// The checked headers of a checkpoint. No tensor's data is held.
#[derive(Debug, Default)]
pub struct Checkpoint {
    files: Vec<PathBuf>,
    pub(crate) indexes: Vec<PathBuf>,
    tensors: BTreeMap<String, Tensor>,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) header_descriptors: HeaderDescriptors,
}

impl Checkpoint {
    /// Opens a safetensors or GGUF file, an index of shards, any one of some shards, or a folder with one safetensors
    /// checkpoint. A file that may be one shard of an unknown number is refused.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if gguf::is_meant(path) {
            return Self::of_gguf(path);
        }
        let Shards { files, indexes } = Shards::find(path)?;
        let mut checkpoint = Self::of_files(files)?;
        for index in indexes {
            if let Some((name, shard)) = index.weight_map.iter().find(|it| checkpoint.tensor(it.0).is_none())
            {
                return Err(Error::file(&index.path, format!("{name} is not in {}", shard.display())));
            }
            checkpoint.indexes.push(index.path);
        }
        Ok(checkpoint)
    }

    /// Opens one safetensors file, whatever its name suggests.
    pub fn open_file(path: &Path) -> Result<Self, Error> {
        Self::of_files([path.to_owned()])
    }

    fn of_files(paths: impl IntoIterator<Item = PathBuf>) -> Result<Self, Error> {
        let mut checkpoint = Self::default();
        for path in paths {
            let mut header = file::read_header(&path)?;
            if let Some(text) = header.metadata.remove(HEADER_KEY) {
                checkpoint.header_descriptors.add(&text).map_err(|problem| Error::file(&path, problem))?;
            }
            checkpoint.add(header)?;
            checkpoint.files.push(path);
        }
        checkpoint.unless_empty()
    }

    fn of_gguf(path: &Path) -> Result<Self, Error> {
        let model = Gguf::open(path)?;
        let header = model.header()?;
        let mut checkpoint = Self { files: model.files, ..Self::default() };
        checkpoint.add(header)?;
        checkpoint.unless_empty()
    }

    fn add(&mut self, mut header: Header) -> Result<(), Error> {
        self.metadata.append(&mut header.metadata);
        for tensor in header.tensors {
            if let Some(first) = self.tensor(&tensor.name) {
                let problem =
                    format!("{} is given twice, first in {}", first.name, name_of(&first.source.path));
                return Err(Error::file(&tensor.source.path, problem));
            }
            self.tensors.insert(tensor.name.clone(), tensor);
        }
        Ok(())
    }

    fn unless_empty(self) -> Result<Self, Error> {
        match self.files.first() {
            Some(path) if self.tensors().all(|tensor| tensor.bytes() == 0) => {
                Err(Error::file(path, "it holds no weights"))
            }
            _ => Ok(self),
        }
    }

    /// The files that hold the tensors.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Every tensor, in the order of the names.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.values()
    }

    pub(crate) fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// The tensor `LAYER.PART`.
    pub(crate) fn part(&self, layer: &str, part: &str) -> Option<&Tensor> {
        self.tensor(&format!("{layer}.{part}"))
    }

    /// Each `PART` for which there is a tensor `LAYER.PART`.
    pub(crate) fn parts(&self, layer: &str) -> impl Iterator<Item = &str> {
        let prefix = format!("{layer}.");
        self.tensors.range(prefix.clone()..).map_while(move |(name, _)| name.strip_prefix(&prefix))
    }
}
