//! How a formula's points are dealt to threads.

use gyre_ops::pointwise::{self, Indexer, Output, Pointwise, Term};
use gyre_ops::{Refusal, Signature, TensorDesc};

use crate::arch::Target;
use crate::ops::check_limits;

/// One of a formula's axes may be split, to make a run.
pub const MAX_AXES: usize = pointwise::MAX_AXES + 1;
/// Points that a thread loads and stores together.
const RUN: usize = 4;
/// Runs in a thread's part of a span.
const SPAN_RUNS: usize = 4;
const SPAN_LANES: usize = 16;
/// A wider row gives each thread more spans rather than a block more threads, so that several blocks fit.
const PREFERRED_LANES: usize = 384;
const MAX_WIDTH: usize = 32768;
/// For rows that share a block.
const THREADS: usize = 256;
/// Those of a multiprocessor, and what a thread needs besides its points.
const REGISTERS: usize = 65536;
const BASE_REGISTERS: usize = 48;

/// A load or a store.
pub struct Touch {
    /// None for the output.
    pub input: Option<usize>,
    pub desc: TensorDesc,
    pub offset: usize,
    /// Along [`Layout::inner`] and then [`Layout::outer`].
    pub strides: Vec<usize>,
}

pub struct Layout {
    /// The axes of a row. Where the formula has no rows, a row is one run.
    pub inner: Vec<usize>,
    /// How many of them make a run.
    pub run_axes: usize,
    /// The axes over rows. There is at least one.
    pub outer: Vec<usize>,
    /// By term, and then by sink.
    pub touches: Vec<Option<Touch>>,
    /// Threads for each row, and runs for each thread.
    pub lanes: usize,
    pub runs: usize,
    pub threads: usize,
    /// How many blocks should fit a multiprocessor.
    pub blocks: usize,
}

impl Layout {
    pub fn new(target: &Target, signature: &Signature, formula: &Pointwise) -> Result<Self, Refusal> {
        let mut touches = touches(signature, formula);
        let (mut axes, mut row_axes) = (formula.axes.clone(), formula.row_axes);
        let (width, packs) = (formula.width(), matches!(formula.outputs[0], Output::Pack { .. }));
        let has_rows = packs || formula.terms.iter().any(Term::is_statistic);
        let run_axes = match axes[..] {
            _ if has_rows && !width.is_multiple_of(RUN) => 0,
            [first, ..] if first.is_multiple_of(RUN) => 1,
            [2, second, ..] if second.is_multiple_of(2) => 2,
            _ => 0,
        };
        if run_axes > 0 {
            let (axis, inner) = (run_axes - 1, RUN / run_axes);
            axes.splice(axis..=axis, [inner, axes[axis] / inner]);
            for touch in touches.iter_mut().flatten() {
                touch.strides.insert(axis + 1, touch.strides[axis] * inner);
            }
            row_axes += 1;
        } else if has_rows {
            return Err(Refusal::Layout { operand: "the rows of a formula", required: "in runs of four" });
        }
        check_limits([("the width of a formula's rows", if has_rows { width } else { 0 }, MAX_WIDTH)])?;

        let outer = axes.split_off(if has_rows { row_axes } else { run_axes });
        let mut layout =
            Self { inner: axes, run_axes, outer, touches, lanes: 1, runs: 1, threads: THREADS, blocks: 4 };
        if has_rows {
            layout.deal(width, packs, target.caps().wave_size as usize);
            layout.blocks =
                (REGISTERS / (layout.threads * (BASE_REGISTERS + RUN * layout.runs.max(8)))).clamp(1, 16);
        }
        layout.order_outer(has_rows && !packs);
        Ok(layout)
    }

    pub fn run(&self) -> usize {
        self.inner[..self.run_axes].iter().product()
    }

    fn deal(&mut self, width: usize, packs: bool, wave: usize) {
        let span_threads = width.div_ceil(RUN * SPAN_RUNS);
        if span_threads <= SPAN_LANES {
            self.lanes = if packs { SPAN_LANES } else { span_threads.next_power_of_two() };
            self.runs = if packs { SPAN_RUNS } else { width.div_ceil(RUN * self.lanes) };
            return;
        }
        let spans = span_threads.div_ceil(PREFERRED_LANES).min(4);
        self.lanes = span_threads.div_ceil(spans).next_multiple_of(wave);
        (self.runs, self.threads) = (spans * SPAN_RUNS, self.lanes);
    }

    /// Where the order of rows is free, those that read the same table follow each other, and find it in the cache.
    fn order_outer(&mut self, is_free: bool) {
        let first = self.inner.len();
        let mut order: Vec<usize> = (0..self.outer.len()).filter(|&axis| self.outer[axis] > 1).collect();
        if is_free {
            order.sort_by_key(|axis| {
                self.touches.iter().flatten().filter(|it| it.strides[first + axis] != 0).count()
            });
        }
        self.outer = order.iter().map(|&axis| self.outer[axis]).collect();
        for touch in self.touches.iter_mut().flatten() {
            let strides = touch.strides.split_off(first);
            touch.strides.extend(order.iter().map(|&axis| strides[axis]));
            touch.strides.resize(first + order.len().max(1), 0);
        }
        self.outer.resize(order.len().max(1), 1);
    }
}

fn touches(signature: &Signature, formula: &Pointwise) -> Vec<Option<Touch>> {
    let touch = |input: Option<usize>, walk: &Indexer| Touch {
        input,
        desc: input.map_or(*signature.output(), |input| signature.inputs()[input]),
        offset: walk.offset,
        strides: walk.strides[..formula.axes.len()].to_vec(),
    };
    let loads = formula.terms.iter().map(|term| match term {
        Term::Load { input, walk } => Some(touch(Some(*input), walk)),
        _ => None,
    });
    let written = (signature.inputs().len() - signature.extra_results()..).map(Some);
    let stores =
        formula.outputs.iter().zip([None].into_iter().chain(written)).map(|(sink, input)| match sink {
            Output::Store { walk, .. } => Some(touch(input, walk)),
            Output::Pack { .. } => None,
        });
    loads.chain(stores).collect()
}
