//! The tensors of the output, and where each lies in its file.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use safetensors::Dtype;
use serde::Serialize;

use super::{Action, Entry, Format, four_bit};
use crate::descriptor::{Descriptor, TENSOR_PART};
use crate::file::{METADATA, SIZE_BYTES};
use crate::format::SCALE_GROUP;
use crate::layer::{Grouped, Packing};
use crate::{Checkpoint, Error, Rotation};

/// How the keys of metadata start that hold a hash of the input's tensors: ModelSpec's, and sd-scripts' two.
const HASH_KEYS: [&str; 3] = ["modelspec.hash_", "sshs_model_hash", "sshs_legacy_hash"];

/// Which of an entry's tensors some rows belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    Values,
    RowScales,
    GroupScales,
}

#[derive(Debug, PartialEq)]
enum Contents {
    Rows(Stream),
    /// A descriptor or a codebook. Entries that are joined share it.
    Fixed(Vec<u8>),
}

/// A tensor of the output, or what one entry gives to it.
#[derive(Debug)]
struct Piece {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    contents: Contents,
}

impl Piece {
    fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() as u128 * self.dtype.bitsize() as u128 / 8) as u64
    }

    /// Whether `other`'s rows can follow its own.
    fn joins(&self, other: &Self) -> bool {
        let is_alike = (self.dtype, &self.contents) == (other.dtype, &other.contents);
        is_alike && !self.shape.is_empty() && self.shape.get(1..) == other.shape.get(1..)
    }
}

impl Entry<'_> {
    fn pieces(&self) -> Result<Vec<Piece>, Error> {
        let values = |dtype, shape: &[usize]| {
            let contents = Contents::Rows(Stream::Values);
            vec![Piece { name: self.target.name.clone(), dtype, shape: shape.into(), contents }]
        };
        Ok(match &self.action {
            Action::Copy | Action::Keep(_) => values(self.tensor.dtype, &self.tensor.shape),
            Action::Decode(_) => values(Dtype::BF16, &self.tensor.shape),
            Action::Dequantize(from, _) => values(from.plain_type(), &from.shape),
            Action::Expand(from) => values(Dtype::F32, &from.shape),
            Action::Quantize(from, to) => {
                let descriptor = Descriptor::default().portable(to.format, Rotation::Group(to.group.size()));
                self.quantized(from.shape(), to.format, descriptor, &four_bit::CODEBOOK)
            }
            Action::Rewrite(from, descriptor, format) => {
                let codebook = match (format, &from.packing) {
                    (Format::W4A8, Packing::Grouped(Grouped { codebook: Some(it), .. })) => it.read(0..16)?,
                    _ => Vec::new(),
                };
                self.quantized(from.shape, *format, descriptor.portable(*format, from.rotation), &codebook)
            }
        })
    }

    fn quantized(
        &self,
        shape: [usize; 2],
        format: Format,
        descriptor: Vec<u8>,
        codebook: &[f32],
    ) -> Vec<Piece> {
        use {Contents::*, Dtype::*, Stream::*};
        let ([rows, inputs], name) = (shape, &self.target.name);
        let layer = name.strip_suffix(".weight").unwrap_or(name);
        let piece = |part, dtype, shape: &[usize], contents| Piece {
            name: format!("{layer}.{part}"),
            dtype,
            shape: shape.into(),
            contents,
        };
        let mut pieces = vec![piece("weight", I8, &[rows, format.row_bytes(inputs)], Rows(Values))];
        match format {
            Format::Int8 => pieces.push(piece("weight_scale", F32, &[rows, 1], Rows(RowScales))),
            Format::W4A4 => pieces.push(piece("weight_scale", F32, &[rows], Rows(RowScales))),
            Format::W4A8 => pieces.extend([
                piece("weight_s_channel", F32, &[rows], Rows(RowScales)),
                piece("weight_s_rel", F8_E4M3, &[rows, inputs / SCALE_GROUP], Rows(GroupScales)),
                piece(
                    "weight_codebook",
                    F32,
                    &[codebook.len()],
                    Fixed(bytemuck::cast_slice(codebook).into()),
                ),
            ]),
        }
        pieces.push(piece(TENSOR_PART, U8, &[descriptor.len()], Fixed(descriptor)));
        pieces
    }
}

/// Where an entry's rows go, in the file's data.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub start: u64,
    pub bytes: u64,
    /// Where the next row goes, from `start`. Past the end, rows continue at the start.
    pub next: u64,
}

#[derive(Debug, Default)]
pub struct Layout {
    /// All that comes before the data.
    pub header: Vec<u8>,
    pub data_bytes: u64,
    /// By the index of the entry.
    pub places: BTreeMap<(usize, Stream), Place>,
    /// Where each descriptor and codebook goes, and its bytes.
    pub fixed: Vec<(u64, Vec<u8>)>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Member<'a> {
    Metadata(BTreeMap<&'a String, &'a String>),
    Tensor { dtype: Dtype, shape: Vec<usize>, data_offsets: [u64; 2] },
}

impl Layout {
    pub fn new(checkpoint: &Checkpoint, entries: &[Entry<'_>]) -> Result<Self, Error> {
        let mut tensors = joined(entries)?;
        // The format allows no padding, so this is what keeps every tensor aligned.
        tensors.sort_by_key(|pieces| Reverse(pieces[0].1.dtype.bitsize()));
        let is_stale = |key: &str| HASH_KEYS.iter().any(|start| key.starts_with(start));
        let metadata: BTreeMap<_, _> = checkpoint.metadata.iter().filter(|(key, _)| !is_stale(key)).collect();
        let mut members =
            BTreeMap::from_iter((!metadata.is_empty()).then_some((METADATA, Member::Metadata(metadata))));
        let mut layout = Self::default();
        for pieces in &tensors {
            let (start, first) = (layout.data_bytes, &pieces[0].1);
            let shape = layout.add(pieces, entries);
            let data_offsets = [start, layout.data_bytes];
            members.insert(&first.name, Member::Tensor { dtype: first.dtype, shape, data_offsets });
        }
        let mut text = serde_json::to_vec(&members).expect("every key is a string");
        text.resize(text.len().next_multiple_of(SIZE_BYTES as usize), b' ');
        layout.header = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
        Ok(layout)
    }

    /// Places one tensor's pieces after all the others, and returns its shape.
    fn add(&mut self, pieces: &[(usize, Piece)], entries: &[Entry<'_>]) -> Vec<usize> {
        let first = &pieces[0].1;
        let mut shape = first.shape.clone();
        match &first.contents {
            Contents::Fixed(bytes) => {
                self.fixed.push((self.data_bytes, bytes.clone()));
                self.data_bytes += first.bytes();
            }
            Contents::Rows(stream) => {
                for (entry, piece) in pieces {
                    let (start, bytes) = (self.data_bytes, piece.bytes());
                    let next = if entries[*entry].target.is_swapped { bytes / 2 } else { 0 };
                    self.places.insert((*entry, *stream), Place { start, bytes, next });
                    self.data_bytes += bytes;
                }
                pieces[1..].iter().for_each(|(_, piece)| shape[0] = shape[0].saturating_add(piece.shape[0]));
            }
        }
        shape
    }
}

/// For each tensor of the output, its pieces in order, each with the index of its entry.
fn joined(entries: &[Entry<'_>]) -> Result<Vec<Vec<(usize, Piece)>>, Error> {
    let (mut tensors, mut indexes) = (Vec::<Vec<_>>::new(), BTreeMap::new());
    for (entry, pieces) in entries.iter().map(Entry::pieces).enumerate() {
        for piece in pieces? {
            let index = *indexes.entry(piece.name.clone()).or_insert(tensors.len());
            tensors.resize_with(indexes.len(), Vec::new);
            tensors[index].push((entry, piece));
        }
    }
    for pieces in &mut tensors {
        pieces.sort_by_key(|(entry, _)| entries[*entry].target.part);
        if let Some(problem) = fault(pieces, entries) {
            let sources: Vec<_> =
                pieces.iter().map(|(entry, _)| entries[*entry].tensor.name.as_str()).collect();
            let (name, sources) = (&pieces[0].1.name, sources.join(", "));
            return Err(Error::Options(format!("{name} cannot be made of {sources}: {problem}")));
        }
    }
    Ok(tensors)
}

fn fault(pieces: &[(usize, Piece)], entries: &[Entry<'_>]) -> Option<&'static str> {
    let (target, first) = (&entries[pieces[0].0].target, &pieces[0].1);
    let [_, count] = target.part;
    let parts = pieces.iter().map(|(entry, _)| entries[*entry].target.part);
    if pieces.len() > count {
        Some("they would have the same name; `--keep-names` renames nothing")
    } else if !parts.eq((0..count).map(|index| [index, count]))
        || !pieces[1..].iter().all(|(_, piece)| first.joins(piece))
    {
        Some("the parts of a fused layer must all be there, in one format; `--keep-names` leaves them apart")
    } else if target.is_swapped
        && matches!(first.contents, Contents::Rows(_))
        && !first.shape.first().is_some_and(|rows| rows.is_multiple_of(2))
    {
        Some("it needs two halves, a scale and a shift; `--keep-names` leaves it as it is")
    } else {
        None
    }
}
