//! The user's GGUF file: what its metadata says, and a path at which llama.cpp's tools can open it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gyre_checkpoint::gguf::{Gguf, Metadata, suffix};
use tempfile::TempDir;

use crate::os;

pub struct Model {
    /// The only file, or the first of a split model.
    pub file: PathBuf,
    /// That file's path for the host.
    pub path: PathBuf,
    pub metadata: Metadata,
    _links: Option<TempDir>,
}

impl Model {
    /// `given` may be any file of a split model.
    pub fn open(given: &Path) -> Result<Self> {
        let Gguf { files, metadata, .. } = Gguf::open(given)?;
        let file = files[0].clone();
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
