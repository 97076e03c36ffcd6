//! Fused pointwise ops. The expression is evaluated term by term over a chunk of the grid, while that is in the cache.

mod access;

use std::{array, mem};

use gyre_ops::Group;
use gyre_ops::convrot::Packed;
use gyre_ops::pointwise::{Output, Pointwise, Term};

use self::access::{Access, Chunks};
use super::elementwise::functions;
use super::*;
use crate::buffer::{MAX_EXTRA_OUTPUTS, MAX_INPUTS};
use crate::simd::math::sum;

/// A chunk may have to hold a whole row, so these two limits bound a thread's scratch.
const MAX_WIDTH: usize = 1 << 16;
const MAX_SLOTS: usize = 16;

/// Where a term's values for a chunk are kept.
#[derive(Clone, Copy, PartialEq)]
enum Location {
    /// In a slot of the thread's scratch, until their last use.
    Slot(usize),
    /// The term loads contiguous F32 values, which are used in place.
    Input,
    /// The term is computed straight into this output, which is its only use.
    Output(usize),
}

pub(super) fn plan(signature: &Signature) -> Result<Kernel, Refusal> {
    let expression = expression_of(signature);
    let schedule = Schedule::new(expression, signature)?;
    let cost = memory_cost(expression.width() * expression.rows())
        .saturating_mul(expression.terms.len().div_ceil(3));
    Ok(Kernel::new(cost, move |call| schedule.run(call)))
}

fn expression_of(signature: &Signature) -> &Pointwise {
    signature.pointwise().expect("a fused pointwise op has an expression")
}

/// How to evaluate an expression.
struct Schedule {
    chunks: Chunks,
    /// For each term, with its access if it is a load.
    terms: Vec<(Location, Option<Access>)>,
    /// For each output, its access unless it is quantized.
    stores: Vec<Option<Access>>,
    slots: usize,
}

impl Schedule {
    fn new(expression: &Pointwise, signature: &Signature) -> Result<Self, Refusal> {
        let needs_rows = expression.terms.iter().any(Term::is_statistic)
            || expression.outputs.iter().any(|output| matches!(output, Output::Pack { .. }));
        let whole_axes = if needs_rows { expression.row_axes } else { 0 };
        let width = expression.axes[..whole_axes].iter().product();
        Refusal::check_limit("the row of a fused pointwise op", width, MAX_WIDTH)?;
        Refusal::check_limit("the number of pointwise operands", signature.inputs().len(), MAX_INPUTS)?;
        Refusal::check_limit(
            "the number of pointwise outputs",
            expression.outputs.len(),
            1 + MAX_EXTRA_OUTPUTS,
        )?;
        let chunks = Chunks::new(&expression.axes, whole_axes);
        let stores = expression.outputs.iter().zip(signature.outputs()).map(|(output, desc)| match output {
            Output::Store { indexer, .. } => {
                Some(Access::new(&expression.axes, chunks, *indexer, desc.dtype()))
            }
            Output::Pack { .. } => None,
        });
        let stores: Vec<_> = stores.collect();

        let outputs_of =
            |term| (0..stores.len()).filter(move |&output| expression.outputs[output].term() == term);
        let is_read_after = |term, index: usize| {
            expression.terms[index + 1..].iter().flat_map(Term::arguments).any(|x| x == term)
        };
        let (mut terms, mut slot_terms) = (Vec::new(), Vec::new());
        for (index, term) in expression.terms.iter().enumerate() {
            let load = match *term {
                Term::Load { input, indexer } => {
                    Some(Access::new(&expression.axes, chunks, indexer, signature.inputs()[input].dtype()))
                }
                _ => None,
            };
            let is_dense_f32 = |access: &Option<Access>| access.as_ref().is_some_and(Access::is_dense_f32);
            let location = match outputs_of(index).collect::<Vec<_>>()[..] {
                _ if is_dense_f32(&load) => Location::Input,
                [output] if is_dense_f32(&stores[output]) && !is_read_after(index, index) => {
                    Location::Output(output)
                }
                _ => {
                    let is_dead =
                        |&term: &usize| outputs_of(term).count() == 0 && !is_read_after(term, index - 1);
                    let slot = slot_terms.iter().position(is_dead).unwrap_or(slot_terms.len());
                    slot_terms.resize(slot_terms.len().max(slot + 1), index);
                    slot_terms[slot] = index;
                    Location::Slot(slot)
                }
            };
            terms.push((location, load));
        }
        Refusal::check_limit("the number of live pointwise values", slot_terms.len(), MAX_SLOTS)?;
        Ok(Schedule { chunks, terms, stores, slots: slot_terms.len() })
    }

    fn run(&self, Call { level, signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
        let (expression, inputs) = (expression_of(signature), operands.inputs);
        let mut outputs = [operands.output].into_iter().chain(operands.extra_outputs);
        let outputs: &[_; 1 + MAX_EXTRA_OUTPUTS] =
            &array::from_fn(|_| SharedOperands::new(&[], outputs.next().unwrap_or_default()));
        if let Output::Pack { .. } = expression.outputs[0] {
            let packed = Packed { depth: expression.width(), rows: expression.rows() };
            // SAFETY: no other thread is at work yet.
            unsafe { outputs[0].write(packed.depth * packed.rows..packed.scales_offset()) }.fill(0);
        }
        let points = self.chunks.points().next_multiple_of(4 * MAX_LANES);
        let scratch_bytes = (self.slots + 1) * points * size_of::<f32>();
        let tasks = threads.ranges(cost, self.chunks.count(), 1);
        threads.for_each(cost, scratch_bytes, tasks, |chunks, scratch| {
            let (buffer, slots) = scratch[..scratch_bytes].split_at_mut(points * size_of::<f32>());
            for chunk in chunks {
                let (first, count) = self.chunks.locate(chunk);
                let mut slots = cast_slice_mut(slots).chunks_exact_mut(points).map(|slot| &mut slot[..count]);
                let slots = array::from_fn(|_| slots.next().unwrap_or_default());
                Chunk { schedule: self, level, expression, inputs, outputs, first, count, slots }
                    .evaluate(buffer);
            }
        })
    }
}

/// `count` points from index `first` on. No two points store to the same bytes, and each is in one chunk.
struct Chunk<'a> {
    schedule: &'a Schedule,
    level: IsaLevel,
    expression: &'a Pointwise,
    inputs: &'a [&'a [u8]],
    outputs: &'a [SharedOperands<'a>],
    first: usize,
    count: usize,
    slots: [&'a mut [f32]; MAX_SLOTS],
}

impl Chunk<'_> {
    fn evaluate(mut self, buffer: &mut [u8]) {
        for (index, &(location, _)) in self.schedule.terms.iter().enumerate() {
            match location {
                Location::Input => {}
                Location::Slot(slot) => {
                    let values = mem::take(&mut self.slots[slot]);
                    self.compute(index, values, buffer);
                    self.slots[slot] = values;
                }
                Location::Output(output) => {
                    let start = self.start(&self.schedule.stores[output]);
                    // SAFETY: see the type.
                    let bytes =
                        unsafe { self.outputs[output].write(start..start + self.count * size_of::<f32>()) };
                    self.compute(index, cast_slice_mut(bytes), buffer);
                }
            }
        }
        for ((output, store), memory) in
            self.expression.outputs.iter().zip(&self.schedule.stores).zip(self.outputs)
        {
            match (*output, store) {
                (output, _) if matches!(self.schedule.terms[output.term()].0, Location::Output(_)) => {}
                (Output::Pack { term, group }, _) => self.pack(self.values(term), group, buffer),
                (Output::Store { term, .. }, Some(access)) => {
                    // SAFETY: see the type.
                    unsafe { access.store(self.level, self.values(term), memory, self.start(store), buffer) };
                }
                (Output::Store { .. }, None) => unreachable!("every store has an access"),
            }
        }
    }

    fn start(&self, access: &Option<Access>) -> usize {
        access
            .as_ref()
            .expect("loads and stores have an access")
            .indexer
            .at(&self.expression.axes, self.first)
    }

    fn values(&self, term: usize) -> &[f32] {
        match (&self.schedule.terms[term], self.expression.terms[term]) {
            (&(Location::Slot(slot), _), _) => self.slots[slot],
            ((Location::Input, load), Term::Load { input, .. }) => {
                cast_slice(&self.inputs[input][self.start(load)..][..self.count * size_of::<f32>()])
            }
            _ => unreachable!("a term that is computed into an output has no other use"),
        }
    }

    fn compute(&self, index: usize, values: &mut [f32], buffer: &mut [u8]) {
        let (level, width) = (self.level, self.expression.width());
        let mut by_rows = |x, statistic: &dyn Fn(&[f32]) -> f32| {
            for (x, values) in self.values(x).chunks(width).zip(values.chunks_mut(width)) {
                let statistic = statistic(x);
                vectorized!(level, values.fill(statistic));
            }
        };
        match (self.expression.terms[index], &self.schedule.terms[index].1) {
            (Term::Load { input, .. }, load @ Some(access)) => {
                access.load(level, &self.inputs[input][self.start(load)..], values, buffer);
            }
            (Term::Load { .. }, None) => unreachable!("every load has an access"),
            (Term::Map { function, x, y }, _) => {
                functions::apply(level, function, self.values(x), self.values(y), values);
            }
            (Term::Round { to, x }, _) => {
                let encoded = &mut buffer[..self.count * to.block_bytes()];
                convert::encode(level, Element::of(to), self.values(x), encoded);
                convert::decode(level, Element::of(to), encoded, values);
            }
            (Term::Mean { x }, _) => by_rows(x, &|x| vectorized!(level, sum(x, |x| x)) / width as f32),
            (Term::InverseRms { x, epsilon }, _) => {
                by_rows(x, &|x| {
                    1.0 / (vectorized!(level, sum(x, |x| x * x)) / width as f32 + epsilon).sqrt()
                });
            }
        }
    }

    fn pack(&self, values: &[f32], group: Group, buffer: &mut [u8]) {
        let (width, output) = (self.expression.width(), &self.outputs[0]);
        let scales = Packed { depth: width, rows: self.expression.rows() }.scales_offset();
        for (row, values) in (self.first / width..).zip(values.chunks(width)) {
            // SAFETY: the row, with its quants and its scale, belongs to this chunk.
            let (quants, scale) = unsafe {
                (
                    output.write(row * width..(row + 1) * width),
                    output.write(scales + 4 * row..scales + 4 * row + 4),
                )
            };
            let quants = cast_slice_mut(quants);
            let found = with_simd!(self.level, |simd| convrot::quantize_row(
                simd.floats(),
                values,
                Some(group),
                quants,
                buffer
            ));
            scale.copy_from_slice(&found.to_ne_bytes());
        }
    }
}
