//! A GGUF model's tensors and metadata, as a checkpoint has them.

use std::collections::BTreeMap;
use std::sync::Arc;

use safetensors::Dtype;

use super::{Gguf, Tensor, ensure};
use crate::Error;
use crate::descriptor::HEADER_KEY;
use crate::file::{self, Header, METADATA, Source};

/// The types that both formats have, by GGUF's names.
const SCALARS: [(&str, Dtype); 9] = [
    ("f32", Dtype::F32),
    ("f16", Dtype::F16),
    ("bf16", Dtype::BF16),
    ("f64", Dtype::F64),
    ("f8_e4m3", Dtype::F8_E4M3),
    ("i8", Dtype::I8),
    ("i16", Dtype::I16),
    ("i32", Dtype::I32),
    ("i64", Dtype::I64),
];

impl Gguf {
    /// Of the metadata it keeps the text, but for the tokenizer's.
    pub(crate) fn header(&self) -> Result<Header, Error> {
        let sources = self.files.iter().map(|path| Source::open(path)).collect::<Result<Vec<_>, _>>()?;
        let tensor = |tensor: &Tensor| {
            let source = &sources[tensor.file];
            self.tensor(tensor, source).map_err(|problem| Error::file(&source.path, problem))
        };
        let mut metadata: BTreeMap<_, _> = self.metadata.texts.clone();
        metadata.retain(|key, _| !key.starts_with("tokenizer.") && key != HEADER_KEY);
        Ok(Header { tensors: self.tensors.iter().map(tensor).collect::<Result<_, _>>()?, metadata })
    }

    fn tensor(&self, tensor: &Tensor, source: &Arc<Source>) -> Result<file::Tensor, String> {
        let Tensor { name, type_name, offset, .. } = tensor;
        ensure!(name != METADATA, "a tensor is named {METADATA}, which safetensors does not allow");
        let count: usize = tensor.shape.iter().product();
        let stored = || tensor.shape.iter().rev().copied().collect();
        let shape = self.metadata.original_shapes.get(name).cloned().unwrap_or_else(stored);
        ensure!(
            shape.iter().product::<usize>() == count,
            "{name} has {count} values, and its original shape is said to be {shape:?}"
        );
        let blocks = tensor.dtype.filter(|dtype| dtype.is_block());
        let (dtype, bytes) = match SCALARS.iter().find(|(scalar, _)| scalar == type_name) {
            Some(&(_, dtype)) => (dtype, (count * (dtype.bitsize() / 8)) as u64),
            None if blocks.is_some() => (Dtype::F32, tensor.bytes),
            None => return Err(format!("{name} is of {type_name}, which gyre cannot decode")),
        };
        ensure!(bytes <= tensor.bytes, "{name} is cut short, or overlaps another tensor");
        let place = *offset..offset + bytes;
        Ok(file::Tensor { name: name.clone(), dtype, shape, blocks, source: source.clone(), place })
    }
}
