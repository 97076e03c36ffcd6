//! The cut of a formula's grid into pieces, and where a piece's points lie in an operand.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use gyre_ops::DType;
use gyre_ops::elementwise::Element;
use gyre_ops::pointwise::Indexer;

use crate::formats::convert;
use crate::simd::Tier;
use crate::threads::shared::Shared;

/// The points in a piece, unless a row has more. A few terms of that size fit the first-level cache.
const POINTS: usize = 1024;

/// Shorter runs are moved value by value.
const SHORTEST_RUN: usize = 16;

/// A piece spans the first few axes and a stretch of the next, so all pieces lie alike in each operand.
#[derive(Clone, Copy)]
pub(super) struct Pieces {
    /// The axes that a piece spans.
    whole_axes: usize,
    /// The points of a full piece.
    points: usize,
    /// The points of those axes and the next.
    line: usize,
    lines: usize,
}

impl Pieces {
    /// Each piece spans at least the first `whole_axes`.
    pub(super) fn new(axes: &[usize], mut whole_axes: usize) -> Self {
        let points = |count: usize| axes[..count.min(axes.len())].iter().product::<usize>();
        while whole_axes < axes.len() && points(whole_axes + 1) <= POINTS {
            whole_axes += 1;
        }
        let (inner, line) = (points(whole_axes), points(whole_axes + 1));
        let full = (inner * (POINTS / inner).max(1)).min(line);
        Pieces { whole_axes, points: full, line, lines: points(axes.len()) / line }
    }

    pub(super) fn points(&self) -> usize {
        self.points
    }

    pub(super) fn count(&self) -> usize {
        self.line.div_ceil(self.points) * self.lines
    }

    /// The number of a piece's first point, and how many points it has.
    pub(super) fn place(&self, piece: usize) -> (usize, usize) {
        let in_line = self.line.div_ceil(self.points);
        let start = piece % in_line * self.points;
        (piece / in_line * self.line + start, self.points.min(self.line - start))
    }
}

/// A walk over a piece, as runs of points that are neighbours in memory or that all have one place.
pub(super) struct Access {
    pub(super) walk: Indexer,
    element: Element,
    run: usize,
    is_constant: bool,
    /// Of each run, in values from the piece's first.
    offsets: Vec<usize>,
}

impl Access {
    pub(super) fn new(axes: &[usize], pieces: Pieces, walk: Indexer, dtype: DType) -> Self {
        let bytes = dtype.block_bytes();
        let steps = axes.iter().zip(walk.strides).take(pieces.whole_axes + 1).filter(|&(&size, _)| size > 1);
        let is_constant = steps.clone().next().is_some_and(|(_, stride)| stride == 0);
        let mut run = 1;
        for (size, stride) in steps {
            if stride != if is_constant { 0 } else { run * bytes } {
                break;
            }
            run *= size;
        }
        let run = if run < SHORTEST_RUN.min(pieces.points) { 1 } else { run.min(pieces.points) };
        let offsets =
            (0..pieces.points).step_by(run).map(|point| (walk.at(axes, point) - walk.offset) / bytes);
        Access { walk, element: Element::of(dtype), run, is_constant, offsets: offsets.collect() }
    }

    fn is_dense(&self) -> bool {
        self.offsets.len() == 1 && !self.is_constant
    }

    /// Whether a piece is F32 without gaps.
    pub(super) fn is_plain(&self) -> bool {
        self.is_dense() && self.element == Element::F32
    }

    /// Fills `values` with those of the piece that starts `bytes`.
    pub(super) fn load(&self, tier: Tier, bytes: &[u8], values: &mut [f32], spare: &mut [u8]) {
        let narrow = &mut spare[..values.len() * self.element.bytes()];
        if self.is_dense() {
            convert::decode(tier, self.element, &bytes[..narrow.len()], values);
        } else if self.element == Element::F32 {
            self.gather(cast_slice(bytes), values);
        } else {
            self.gather::<u16>(cast_slice(bytes), cast_slice_mut(narrow));
            convert::decode(tier, self.element, narrow, values);
        }
    }

    fn gather<T: Pod>(&self, from: &[T], values: &mut [T]) {
        if self.run == 1 {
            return values.iter_mut().zip(&self.offsets).for_each(|(value, &offset)| *value = from[offset]);
        }
        for (run, &offset) in values.chunks_mut(self.run).zip(&self.offsets) {
            if self.is_constant {
                run.fill(from[offset])
            } else {
                run.copy_from_slice(&from[offset..][..run.len()])
            }
        }
    }

    /// Writes the `values` of the piece whose first point lies `start` bytes into `result`.
    ///
    /// # Safety
    ///
    /// Nothing else touches the places of the piece's points meanwhile.
    pub(super) unsafe fn store(
        &self,
        tier: Tier,
        values: &[f32],
        result: &Shared,
        start: usize,
        spare: &mut [u8],
    ) {
        let size = self.element.bytes();
        // SAFETY: the caller's promise, as only points of the piece are asked for.
        let place =
            |offset, bytes| unsafe { result.write(start + offset * size..start + offset * size + bytes) };
        if self.run > 1 {
            for (run, &offset) in values.chunks(self.run).zip(&self.offsets) {
                convert::encode(tier, self.element, run, place(offset, run.len() * size));
            }
        } else if self.element == Element::F32 {
            for (value, &offset) in values.iter().zip(&self.offsets) {
                place(offset, 4).copy_from_slice(&value.to_ne_bytes());
            }
        } else {
            let narrow = &mut spare[..values.len() * size];
            convert::encode(tier, self.element, values, narrow);
            for (item, &offset) in narrow.as_chunks::<2>().0.iter().zip(&self.offsets) {
                place(offset, 2).copy_from_slice(item);
            }
        }
    }
}
