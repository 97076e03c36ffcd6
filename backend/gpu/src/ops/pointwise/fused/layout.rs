//! How the points of a fused pointwise op are assigned to threads.

use gyre_ops::pointwise::{Indexer, MAX_AXES, Output, Pointwise, Term};
use gyre_ops::{Function, Refusal, Signature, TensorDesc, Unary};

use crate::arch::Target;
use crate::ops::{WARP, check_limits};

/// Points that a thread loads and stores together.
const VECTOR_SIZE: usize = 4;
/// Vectors per thread in one span.
const SPAN_VECTORS: usize = 4;
const SPAN_LANES: usize = 16;
/// Beyond this, a wider row gets more spans per thread instead of more threads, so that several CTAs fit an SM.
const PREFERRED_LANES: usize = 384;
/// The widest row whose threads may take one vector each.
const MAX_SPREAD_WIDTH: usize = 1024;
const MAX_WIDTH: usize = 32768;
/// The CTA size when several rows share a CTA.
const THREADS: usize = 256;
/// The least that a cache fetches.
const SECTOR_BYTES: usize = 32;
/// The side of a transpose's tile along its stores.
const TILE_POINTS: usize = 16;
/// The registers of an SM, and those that a thread needs besides its points.
const REGISTERS: usize = 65536;
const BASE_REGISTERS: usize = 48;

/// A load or a store.
pub struct Access {
    /// The tensor's position among the inputs followed by the outputs.
    pub tensor: usize,
    pub desc: TensorDesc,
    pub offset: usize,
    /// Along [`Layout::inner`] and then [`Layout::outer`].
    pub strides: Vec<usize>,
}

pub struct Layout {
    /// The axes within a row. If the op has no row reduction or packing, a row is one vector.
    pub inner: Vec<usize>,
    /// How many of them form a vector.
    pub vector_axes: usize,
    /// The axes over rows. There is at least one.
    pub outer: Vec<usize>,
    /// One for each term, then one for each output.
    pub accesses: Vec<Option<Access>>,
    /// Threads per row, and vectors per thread.
    pub lanes: usize,
    pub vectors: usize,
    pub threads: usize,
    /// The target number of CTAs per SM.
    pub blocks: usize,
}

impl Layout {
    pub fn new(target: &Target, signature: &Signature, pointwise: &Pointwise) -> Result<Self, Refusal> {
        let mut accesses = accesses(signature, pointwise);
        let (mut axes, mut row_axes) = (pointwise.axes.clone(), pointwise.row_axes);
        let (width, packs) = (pointwise.width(), matches!(pointwise.outputs[0], Output::Pack { .. }));
        let has_rows = packs || pointwise.terms.iter().any(Term::is_statistic);
        let vector_axes = match axes[..] {
            _ if has_rows && !width.is_multiple_of(VECTOR_SIZE) => 0,
            [first, ..] if first.is_multiple_of(VECTOR_SIZE) => 1,
            [2, second, ..] if second.is_multiple_of(2) => 2,
            _ => 0,
        };
        if vector_axes > 0 {
            let (axis, inner) = (vector_axes - 1, VECTOR_SIZE / vector_axes);
            axes.splice(axis..=axis, [inner, axes[axis] / inner]);
            for access in accesses.iter_mut().flatten() {
                access.strides.insert(axis + 1, access.strides[axis] * inner);
            }
            row_axes += 1;
        } else if has_rows {
            return Err(Refusal::Layout {
                operand: "the rows of a fused pointwise op",
                required: "a multiple of four values wide",
            });
        }
        check_limits([(
            "the width of a fused pointwise op's rows",
            if has_rows { width } else { 0 },
            MAX_WIDTH,
        )])?;

        let outer = axes.split_off(if has_rows { row_axes } else { vector_axes });
        let mut layout = Self {
            inner: axes,
            vector_axes,
            outer,
            accesses,
            lanes: 1,
            vectors: 1,
            threads: THREADS,
            blocks: 4,
        };
        if has_rows {
            let wave = target.caps().wave_size as usize;
            if !packs && width <= MAX_SPREAD_WIDTH && pointwise.terms.iter().any(is_silu) {
                layout.spread_threads(width, wave);
            } else {
                layout.assign_threads(width, packs, wave);
            }
            layout.blocks = (REGISTERS
                / (layout.threads * (BASE_REGISTERS + VECTOR_SIZE * layout.vectors.max(8))))
            .clamp(1, 16);
        }
        layout.order_outer(has_rows && !packs);
        if !has_rows {
            layout.tile_transpose();
        }
        Ok(layout)
    }

    pub fn vector_size(&self) -> usize {
        self.inner[..self.vector_axes].iter().product()
    }

    /// One vector for each thread. A thread's divisions follow each other, so the gated norm of a recurrent layer's
    /// few heads would otherwise take longer than the recurrence.
    fn spread_threads(&mut self, width: usize, wave: usize) {
        self.lanes = (width / VECTOR_SIZE).next_power_of_two();
        if self.lanes > WARP as usize {
            self.lanes = (width / VECTOR_SIZE).next_multiple_of(wave);
            self.threads = self.lanes;
        }
    }

    fn assign_threads(&mut self, width: usize, packs: bool, wave: usize) {
        let span_threads = width.div_ceil(VECTOR_SIZE * SPAN_VECTORS);
        if span_threads <= SPAN_LANES {
            self.lanes = if packs { SPAN_LANES } else { span_threads.next_power_of_two() };
            self.vectors = if packs { SPAN_VECTORS } else { width.div_ceil(VECTOR_SIZE * self.lanes) };
            return;
        }
        let spans = span_threads.div_ceil(PREFERRED_LANES).min(4);
        self.lanes = span_threads.div_ceil(spans).next_multiple_of(wave);
        (self.vectors, self.threads) = (spans * SPAN_VECTORS, self.lanes);
    }

    /// If the rows may be reordered, makes those that read the same broadcast operand consecutive, for cache hits.
    fn order_outer(&mut self, may_reorder: bool) {
        let first = self.inner.len();
        let mut order: Vec<usize> = (0..self.outer.len()).filter(|&axis| self.outer[axis] > 1).collect();
        if may_reorder {
            order.sort_by_key(|axis| {
                self.accesses.iter().flatten().filter(|it| it.strides[first + axis] != 0).count()
            });
        }
        self.outer = order.iter().map(|&axis| self.outer[axis]).collect();
        for access in self.accesses.iter_mut().flatten() {
            let strides = access.strides.split_off(first);
            access.strides.extend(order.iter().map(|&axis| strides[axis]));
            access.strides.resize(first + order.len().max(1), 0);
        }
        self.outer.resize(order.len().max(1), 1);
    }

    /// If a load is contiguous along a later axis than the first, neighbouring threads take a few vectors of the first and
    /// then go along that one. Loads and stores then both use whole sectors.
    fn tile_transpose(&mut self) {
        let first = self.inner.len();
        let contiguous_axis = |access: &Access| {
            let (strides, item) = (&access.strides[first..], access.desc.dtype().block_bytes());
            let is_whole = strides[0] >= SECTOR_BYTES * VECTOR_SIZE && !strides.contains(&0);
            strides.iter().position(|&stride| stride == item).filter(|_| is_whole)
        };
        let Some(axis) = self.accesses.iter().flatten().find_map(contiguous_axis) else { return };
        let run = (1..=TILE_POINTS / self.vector_size()).rfind(|&run| self.outer[0].is_multiple_of(run));
        let Some(run) = run.filter(|_| first + self.outer.len() <= MAX_AXES) else { return };
        let reorder = |along: &mut Vec<usize>, split: [usize; 2]| {
            let moved = along.remove(axis);
            along.splice(..1, [split[0], moved, split[1]]);
        };
        let sizes = [run, self.outer[0] / run];
        reorder(&mut self.outer, sizes);
        for access in self.accesses.iter_mut().flatten() {
            let mut strides = access.strides.split_off(first);
            let split = [strides[0], strides[0] * run];
            reorder(&mut strides, split);
            access.strides.extend(strides);
        }
    }
}

fn is_silu(term: &Term) -> bool {
    matches!(term, Term::Map { function: Function::Unary(Unary::Silu) | Function::Gated(Unary::Silu), .. })
}

fn accesses(signature: &Signature, pointwise: &Pointwise) -> Vec<Option<Access>> {
    let descs = [signature.inputs(), signature.outputs()].concat();
    let access = |tensor: usize, indexer: &Indexer| Access {
        tensor,
        desc: descs[tensor],
        offset: indexer.offset,
        strides: indexer.strides[..pointwise.axes.len()].to_vec(),
    };
    let loads = pointwise.terms.iter().map(|term| match term {
        Term::Load { input, indexer } => Some(access(*input, indexer)),
        _ => None,
    });
    let stores =
        pointwise.outputs.iter().zip(signature.inputs().len()..).map(|(output, tensor)| match output {
            Output::Store { indexer, .. } => Some(access(tensor, indexer)),
            Output::Pack { .. } => None,
        });
    loads.chain(stores).collect()
}
