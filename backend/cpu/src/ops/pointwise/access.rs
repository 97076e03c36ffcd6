//! Splits the grid of a fused pointwise op into chunks, and loads and stores a chunk of one operand.

use bytemuck::Pod;
use gyre_ops::pointwise::Indexer;

use super::*;

/// The points in a chunk, unless a row has more. A few terms of that size fit in L1.
const CHUNK_POINTS: usize = 1024;

/// Shorter slices are copied value by value.
const MIN_SLICE: usize = 16;

/// A chunk spans the first few axes and a range of the next, so all chunks have the same layout in an operand.
#[derive(Clone, Copy)]
pub(super) struct Chunks {
    /// How many axes a chunk spans in full.
    whole_axes: usize,
    /// The points of a full chunk.
    points: usize,
    /// The points of those axes and the next.
    line: usize,
    lines: usize,
}

impl Chunks {
    /// Each chunk spans at least the first `whole_axes`.
    pub(super) fn new(axes: &[usize], mut whole_axes: usize) -> Self {
        let points = |count: usize| axes[..count.min(axes.len())].iter().product::<usize>();
        while whole_axes < axes.len() && points(whole_axes + 1) <= CHUNK_POINTS {
            whole_axes += 1;
        }
        let (inner, line) = (points(whole_axes), points(whole_axes + 1));
        let full = (inner * (CHUNK_POINTS / inner).max(1)).min(line);
        Chunks { whole_axes, points: full, line, lines: points(axes.len()) / line }
    }

    pub(super) fn points(&self) -> usize {
        self.points
    }

    pub(super) fn count(&self) -> usize {
        self.line.div_ceil(self.points) * self.lines
    }

    /// The index of a chunk's first point, and how many points it has.
    pub(super) fn locate(&self, chunk: usize) -> (usize, usize) {
        let in_line = self.line.div_ceil(self.points);
        let start = chunk % in_line * self.points;
        (chunk / in_line * self.line + start, self.points.min(self.line - start))
    }
}

/// A chunk's layout in one operand, as slices of points that are contiguous in memory or that broadcast one value.
pub(super) struct Access {
    pub(super) indexer: Indexer,
    element: Element,
    /// Points in a slice.
    slice: usize,
    is_broadcast: bool,
    /// The start of each slice, in values from the chunk's first.
    offsets: Vec<usize>,
}

impl Access {
    pub(super) fn new(axes: &[usize], chunks: Chunks, indexer: Indexer, dtype: DType) -> Self {
        let bytes = dtype.block_bytes();
        let steps =
            axes.iter().zip(indexer.strides).take(chunks.whole_axes + 1).filter(|&(&size, _)| size > 1);
        let is_broadcast = steps.clone().next().is_some_and(|(_, stride)| stride == 0);
        let mut slice = 1;
        for (size, stride) in steps {
            if stride != if is_broadcast { 0 } else { slice * bytes } {
                break;
            }
            slice *= size;
        }
        let slice = if slice < MIN_SLICE.min(chunks.points) { 1 } else { slice.min(chunks.points) };
        let offsets =
            (0..chunks.points).step_by(slice).map(|point| (indexer.at(axes, point) - indexer.offset) / bytes);
        Access { indexer, element: Element::of(dtype), slice, is_broadcast, offsets: offsets.collect() }
    }

    fn is_dense(&self) -> bool {
        self.offsets.len() == 1 && !self.is_broadcast
    }

    /// Whether a chunk is contiguous F32.
    pub(super) fn is_dense_f32(&self) -> bool {
        self.is_dense() && self.element == Element::F32
    }

    /// Fills `values` with those of the chunk at the start of `bytes`.
    pub(super) fn load(&self, level: IsaLevel, bytes: &[u8], values: &mut [f32], buffer: &mut [u8]) {
        let encoded = &mut buffer[..values.len() * self.element.bytes()];
        if self.is_dense() {
            convert::decode(level, self.element, &bytes[..encoded.len()], values);
        } else if self.element == Element::F32 {
            self.gather(cast_slice(bytes), values);
        } else {
            self.gather::<u16>(cast_slice(bytes), cast_slice_mut(encoded));
            convert::decode(level, self.element, encoded, values);
        }
    }

    fn gather<T: Pod>(&self, from: &[T], values: &mut [T]) {
        if self.slice == 1 {
            return values.iter_mut().zip(&self.offsets).for_each(|(value, &offset)| *value = from[offset]);
        }
        for (slice, &offset) in values.chunks_mut(self.slice).zip(&self.offsets) {
            if self.is_broadcast {
                slice.fill(from[offset])
            } else {
                slice.copy_from_slice(&from[offset..][..slice.len()])
            }
        }
    }

    /// Writes the `values` of the chunk whose first point lies `start` bytes into `memory`.
    ///
    /// # Safety
    ///
    /// Nothing else accesses the bytes of the chunk's points meanwhile.
    pub(super) unsafe fn store(
        &self,
        level: IsaLevel,
        values: &[f32],
        memory: &SharedOperands,
        start: usize,
        buffer: &mut [u8],
    ) {
        let size = self.element.bytes();
        // SAFETY: the caller's promise, as only the chunk's points are asked for.
        let target =
            |offset, bytes| unsafe { memory.write(start + offset * size..start + offset * size + bytes) };
        if self.slice > 1 {
            for (slice, &offset) in values.chunks(self.slice).zip(&self.offsets) {
                convert::encode(level, self.element, slice, target(offset, slice.len() * size));
            }
        } else if self.element == Element::F32 {
            for (value, &offset) in values.iter().zip(&self.offsets) {
                target(offset, 4).copy_from_slice(&value.to_ne_bytes());
            }
        } else {
            let encoded = &mut buffer[..values.len() * size];
            convert::encode(level, self.element, values, encoded);
            for (item, &offset) in encoded.as_chunks::<2>().0.iter().zip(&self.offsets) {
                target(offset, 2).copy_from_slice(item);
            }
        }
    }
}
