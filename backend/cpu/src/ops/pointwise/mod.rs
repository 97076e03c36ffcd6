//! Fused chains of light ops. A piece of the grid goes through one term after another while it is in the cache.

mod access;

use std::mem;

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_graph::Error;
use gyre_ops::convrot::Packed;
use gyre_ops::elementwise::Element;
use gyre_ops::pointwise::{Output, Pointwise, Term};
use gyre_ops::{Group, Refusal, Signature};

use self::access::{Access, Pieces};
use crate::buffer::{MAX_FURTHER_RESULTS, MAX_INPUTS};
use crate::formats::convert;
use crate::ops::convrot;
use crate::ops::elementwise;
use crate::ops::rows::sum;
use crate::simd::{MAX_LANES, Simd, Tier, vectorized, with_simd};
use crate::threads::parallel::Workers;
use crate::threads::shared::Shared;

/// A piece holds whole rows, and so these two bound a thread's scratch.
const MAX_WIDTH: usize = 1 << 16;
const MAX_SLOTS: usize = 16;

/// Where a term has its values for a piece.
#[derive(Clone, Copy, PartialEq)]
enum Home {
    /// In a piece of scratch, until its last use.
    Slot(usize),
    /// It loads dense F32, which are used where they lie.
    Input,
    /// It is computed straight into the result of this sink, its only use.
    Result(usize),
}

/// How to evaluate a formula.
pub(crate) struct Evaluation {
    pieces: Pieces,
    /// For each term, with its access if it is a load.
    terms: Vec<(Home, Option<Access>)>,
    /// For each sink, its access unless it packs.
    stores: Vec<Option<Access>>,
    slots: usize,
}

impl Evaluation {
    pub(crate) fn new(formula: &Pointwise, signature: &Signature) -> Result<Self, Refusal> {
        let needs_rows = formula.terms.iter().any(Term::is_statistic)
            || formula.outputs.iter().any(|sink| matches!(sink, Output::Pack { .. }));
        let whole_axes = if needs_rows { formula.row_axes } else { 0 };
        Refusal::check_limit("the row of a formula", formula.axes[..whole_axes].iter().product(), MAX_WIDTH)?;
        Refusal::check_limit("the number of a formula's operands", signature.inputs().len(), MAX_INPUTS)?;
        Refusal::check_limit(
            "the number of a formula's results",
            formula.outputs.len(),
            1 + MAX_FURTHER_RESULTS,
        )?;
        let pieces = Pieces::new(&formula.axes, whole_axes);
        let stores = formula.outputs.iter().zip(signature.results()).map(|(sink, desc)| match sink {
            Output::Store { walk, .. } => Some(Access::new(&formula.axes, pieces, *walk, desc.dtype())),
            Output::Pack { .. } => None,
        });
        let stores: Vec<_> = stores.collect();

        let sinks_of = |term| (0..stores.len()).filter(move |&sink| formula.outputs[sink].term() == term);
        let is_read_after = |term, number: usize| {
            formula.terms[number + 1..].iter().flat_map(Term::arguments).any(|x| x == term)
        };
        let (mut terms, mut holders) = (Vec::new(), Vec::new());
        for (number, term) in formula.terms.iter().enumerate() {
            let load = match *term {
                Term::Load { input, walk } => {
                    Some(Access::new(&formula.axes, pieces, walk, signature.inputs()[input].dtype()))
                }
                _ => None,
            };
            let is_plain = |access: &Option<Access>| access.as_ref().is_some_and(Access::is_plain);
            let home = match sinks_of(number).collect::<Vec<_>>()[..] {
                _ if is_plain(&load) => Home::Input,
                [sink] if is_plain(&stores[sink]) && !is_read_after(number, number) => Home::Result(sink),
                _ => {
                    let is_spent =
                        |&term: &usize| sinks_of(term).count() == 0 && !is_read_after(term, number - 1);
                    let slot = holders.iter().position(is_spent).unwrap_or(holders.len());
                    holders.resize(holders.len().max(slot + 1), number);
                    holders[slot] = number;
                    Home::Slot(slot)
                }
            };
            terms.push((home, load));
        }
        Refusal::check_limit("the number of values that a formula holds at once", holders.len(), MAX_SLOTS)?;
        Ok(Evaluation { pieces, terms, stores, slots: holders.len() })
    }

    /// The size of the job, as [`Workers`] count it.
    pub(crate) fn work(&self, formula: &Pointwise) -> usize {
        elementwise::work(formula.width() * formula.rows()).saturating_mul(self.terms.len().div_ceil(3))
    }

    /// `results` has the output first.
    pub(crate) fn run(
        &self,
        tier: Tier,
        workers: &mut Workers,
        formula: &Pointwise,
        inputs: &[&[u8]],
        results: &[Shared],
    ) -> Result<(), Error> {
        if let Output::Pack { .. } = formula.outputs[0] {
            let packed = Packed { depth: formula.width(), rows: formula.rows() };
            // SAFETY: no other thread is at work yet.
            unsafe { results[0].write(packed.depth * packed.rows..packed.scales_offset()) }.fill(0);
        }
        let (work, points) = (self.work(formula), self.pieces.points().next_multiple_of(4 * MAX_LANES));
        let scratch_bytes = (self.slots + 1) * points * size_of::<f32>();
        workers.for_each(
            work,
            scratch_bytes,
            workers.ranges(work, self.pieces.count(), 1),
            |pieces, scratch| {
                let (spare, slots) = scratch[..scratch_bytes].split_at_mut(points * size_of::<f32>());
                for piece in pieces {
                    let (first, count) = self.pieces.place(piece);
                    let mut slots =
                        cast_slice_mut(slots).chunks_exact_mut(points).map(|slot| &mut slot[..count]);
                    let slots = std::array::from_fn(|_| slots.next().unwrap_or_default());
                    Piece { plan: self, tier, formula, inputs, results, first, count, slots }.evaluate(spare);
                }
            },
        )
    }
}

/// `count` points from number `first` on. No two points store to the same bytes, and each is in one piece.
struct Piece<'a> {
    plan: &'a Evaluation,
    tier: Tier,
    formula: &'a Pointwise,
    inputs: &'a [&'a [u8]],
    results: &'a [Shared<'a>],
    first: usize,
    count: usize,
    slots: [&'a mut [f32]; MAX_SLOTS],
}

impl Piece<'_> {
    fn evaluate(mut self, spare: &mut [u8]) {
        for (number, &(home, _)) in self.plan.terms.iter().enumerate() {
            match home {
                Home::Input => {}
                Home::Slot(slot) => {
                    let values = mem::take(&mut self.slots[slot]);
                    self.compute(number, values, spare);
                    self.slots[slot] = values;
                }
                Home::Result(sink) => {
                    let start = self.start(&self.plan.stores[sink]);
                    // SAFETY: see the type.
                    let bytes =
                        unsafe { self.results[sink].write(start..start + self.count * size_of::<f32>()) };
                    self.compute(number, cast_slice_mut(bytes), spare);
                }
            }
        }
        for ((sink, store), result) in self.formula.outputs.iter().zip(&self.plan.stores).zip(self.results) {
            match (*sink, store) {
                (sink, _) if matches!(self.plan.terms[sink.term()].0, Home::Result(_)) => {}
                (Output::Pack { term, group }, _) => self.pack(self.values(term), group, spare),
                (Output::Store { term, .. }, Some(access)) => {
                    // SAFETY: see the type.
                    unsafe { access.store(self.tier, self.values(term), result, self.start(store), spare) };
                }
                (Output::Store { .. }, None) => unreachable!("every store has an access"),
            }
        }
    }

    fn start(&self, access: &Option<Access>) -> usize {
        access.as_ref().expect("the term or sink has a walk").walk.at(&self.formula.axes, self.first)
    }

    fn values(&self, term: usize) -> &[f32] {
        match (&self.plan.terms[term], self.formula.terms[term]) {
            (&(Home::Slot(slot), _), _) => self.slots[slot],
            ((Home::Input, load), Term::Load { input, .. }) => {
                cast_slice(&self.inputs[input][self.start(load)..][..self.count * size_of::<f32>()])
            }
            _ => unreachable!("a term that lives in a result has no other use"),
        }
    }

    fn compute(&self, number: usize, values: &mut [f32], spare: &mut [u8]) {
        let (tier, width) = (self.tier, self.formula.width());
        let mut by_rows = |x, statistic: &dyn Fn(&[f32]) -> f32| {
            for (x, values) in self.values(x).chunks(width).zip(values.chunks_mut(width)) {
                let statistic = statistic(x);
                vectorized!(tier, values.fill(statistic));
            }
        };
        match (self.formula.terms[number], &self.plan.terms[number].1) {
            (Term::Load { input, .. }, load @ Some(access)) => {
                access.load(tier, &self.inputs[input][self.start(load)..], values, spare);
            }
            (Term::Load { .. }, None) => unreachable!("every load has an access"),
            (Term::Map { function, x, y }, _) => {
                elementwise::apply(tier, function, self.values(x), self.values(y), values);
            }
            (Term::Round { to, x }, _) => {
                let narrow = &mut spare[..self.count * to.block_bytes()];
                convert::encode(tier, Element::of(to), self.values(x), narrow);
                convert::decode(tier, Element::of(to), narrow, values);
            }
            (Term::Mean { x }, _) => by_rows(x, &|x| vectorized!(tier, sum(x, |x| x)) / width as f32),
            (Term::InverseRms { x, epsilon }, _) => {
                by_rows(x, &|x| 1.0 / (vectorized!(tier, sum(x, |x| x * x)) / width as f32 + epsilon).sqrt());
            }
        }
    }

    fn pack(&self, values: &[f32], group: Group, spare: &mut [u8]) {
        let (width, output) = (self.formula.width(), &self.results[0]);
        let scales = Packed { depth: width, rows: self.formula.rows() }.scales_offset();
        for (row, values) in (self.first / width..).zip(values.chunks(width)) {
            // SAFETY: the row, with its codes and its scale, is this piece's.
            let (codes, scale) = unsafe {
                (
                    output.write(row * width..(row + 1) * width),
                    output.write(scales + 4 * row..scales + 4 * row + 4),
                )
            };
            let codes = cast_slice_mut(codes);
            let found = with_simd!(self.tier, |simd| convrot::quantize_row(
                simd.floats(),
                values,
                Some(group),
                codes,
                spare
            ));
            scale.copy_from_slice(&found.to_ne_bytes());
        }
    }
}
