//! Runs a [`Elementwise`] in pieces that stay in the first-level cache.
//!
//! A piece lies along the first axis of every operand. Operands that are dense F32 are used where they are, and
//! others are gathered and converted in scratch.

use std::iter;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use gyre_graph::Error;
use gyre_ops::Function;
use gyre_ops::elementwise::{Access, Element, Elementwise, Lookup, MAX_AXES};

use crate::formats::convert;
use crate::ops::elementwise;
use crate::simd::Tier;
use crate::threads::parallel::Workers;
use crate::threads::shared::Shared;

/// The most values in a piece. It holds whole blocks.
const PIECE: usize = 1024;
const BLOCK: usize = 32;
const SHORTEST_RUN: usize = 16;
const PIECE_BYTES: usize = PIECE * size_of::<f32>();

/// The size of the job, as [`Workers`] count it.
pub(crate) fn work(sweep: &Elementwise) -> usize {
    if moves_singly(sweep) {
        return elementwise::work(sweep.count).saturating_mul(8);
    }
    let is_activation = matches!(
        sweep.function,
        Function::Unary(_) | Function::Gated(_) | Function::ClampedSwiGlu { .. } | Function::Situ { .. }
    );
    elementwise::work(sweep.count)
        .saturating_mul(1 + usize::from(is_activation && sweep.function != Function::IDENTITY))
}

/// Whether it only moves F32 values, in runs so short that finding each run would take longer than moving it. The
/// windows that recurrent models keep are such.
fn moves_singly(Elementwise { function, x, target, lookup, count, .. }: &Elementwise) -> bool {
    let is_move = *function == Function::IDENTITY && lookup.is_none();
    let shortest = x.axes()[0].size.min(target.axes()[0].size);
    is_move && [x.element, target.element] == [Element::F32; 2] && shortest < SHORTEST_RUN.min(*count)
}

/// The offsets of an operand's items, from number `index` on.
fn offsets(access: &Access, mut index: usize) -> impl Iterator<Item = usize> {
    let (mut offset, mut digits) = (access.locate(index).0, [0; MAX_AXES]);
    let axes = access.axes();
    for (digit, axis) in digits.iter_mut().zip(axes) {
        (*digit, index) = (index % axis.size, index / axis.size);
    }
    iter::repeat_with(move || {
        let here = offset;
        for (digit, axis) in digits.iter_mut().zip(axes) {
            if *digit + 1 < axis.size {
                (*digit, offset) = (*digit + 1, offset + axis.stride);
                break;
            }
            (*digit, offset) = (0, offset - *digit * axis.stride);
        }
        here
    })
}

pub(crate) fn run(
    tier: Tier,
    workers: &mut Workers,
    sweep: &Elementwise,
    memory: &Shared,
) -> Result<(), Error> {
    let (work, task) = (work(sweep), Task { tier, sweep, memory, owner: 0, owners: 1 });
    if task.scatters().is_some() {
        // Two numbers may name one row. So each thread reads them all, and writes the rows that it owns.
        let owners = workers.threads(work);
        workers.for_each(work, 4 * PIECE_BYTES, 0..owners, |owner, scratch| {
            Task { owner, owners, ..task }.run(0..sweep.count, scratch);
        })
    } else {
        let ranges = workers.ranges(work, sweep.count, PIECE);
        workers.for_each(work, 4 * PIECE_BYTES, ranges, |range, scratch| task.run(range, scratch))
    }
}

/// Some of an operand's items along its first axis.
#[derive(Clone, Copy)]
struct Run {
    offset: usize,
    step: usize,
    element: Element,
    items: usize,
}

impl Run {
    fn new(access: &Access, offset: usize, values: usize) -> Self {
        let element = access.element;
        Run { offset, step: access.axes()[0].stride, element, items: values / element.values() }
    }

    fn is_dense(self) -> bool {
        self.step == self.element.bytes() || self.items == 1
    }

    /// Its bytes, without the gaps.
    fn bytes(self) -> usize {
        self.items * self.element.bytes()
    }

    fn dense_range(self) -> Range<usize> {
        self.offset..self.offset + self.bytes()
    }
}

/// Evaluates `$body` with `$size` as a constant where it is a scalar's, which makes copies of it plain moves.
macro_rules! for_item_size {
    ($bytes:expr, |$size:ident| $body:expr) => {
        match $bytes {
            $size @ 2 => $body,
            $size @ 4 => $body,
            $size => $body,
        }
    };
}

/// No two tasks touch the same bytes of the output: its values share no memory, an input that is the output has
/// its layout, and tasks have either their own ranges of values or their own rows of the table.
#[derive(Clone, Copy)]
struct Task<'a> {
    tier: Tier,
    sweep: &'a Elementwise,
    memory: &'a Shared<'a>,
    owner: usize,
    owners: usize,
}

impl<'a> Task<'a> {
    /// The lookup, if it moves the target.
    fn scatters(self) -> Option<&'a Lookup> {
        self.sweep.lookup.as_ref().filter(|_| self.sweep.y.is_none())
    }

    fn run(self, Range { mut start, end }: Range<usize>, scratch: &mut [u8]) {
        if let Some(input) = self.sweep.x.input.filter(|_| moves_singly(self.sweep)) {
            for (from, to) in
                offsets(&self.sweep.x, start).zip(offsets(&self.sweep.target, start)).take(end - start)
            {
                // SAFETY: see the type. The value is read before its place is written.
                unsafe {
                    let value: [u8; 4] = pod_read_unaligned(self.memory.read(input, from..from + 4));
                    self.memory.write(to..to + 4).copy_from_slice(&value);
                }
            }
            return;
        }
        while start < end {
            start += self.piece(start, PIECE.min(end - start), scratch);
        }
    }

    /// Does up to `values` values from `index` on, and returns how many.
    fn piece(self, index: usize, mut values: usize, scratch: &mut [u8]) -> usize {
        let Elementwise { function, x, y, target, lookup, .. } = self.sweep;
        let mut locate = |access: &Access| {
            let (offset, run) = access.locate(index);
            values = values.min(run);
            offset
        };
        let (x_offset, target_offset) = (locate(x), locate(target));
        let y_offset = y.as_ref().map_or(0, &mut locate);
        let number_offset = lookup.as_ref().map_or(0, |lookup| locate(&lookup.numbers));
        // Rows of one value, as in a transposed cache, have a number for each item.
        let number_step = lookup.as_ref().map_or(0, |lookup| lookup.numbers.axes()[0].stride);
        if number_step != 0 && y.is_some() {
            values = 1;
        }
        if x.element.values() > 1 || target.element.values() > 1 {
            values -= values % BLOCK;
            if values == 0 {
                self.convert_ragged_block(index, scratch);
                return BLOCK;
            }
        }
        let (x_run, mut target_run) =
            (Run::new(x, x_offset, values), Run::new(target, target_offset, values));
        let [packed, x_room, y_room, results] = &mut scratch.as_chunks_mut::<PIECE_BYTES>().0[..4] else {
            unreachable!("four pieces were taken")
        };
        let [x_room, y_room, results] =
            [x_room, y_room, results].map(|room| &mut cast_slice_mut(room)[..values]);

        if let Some(lookup) = self.scatters() {
            if number_step != 0 {
                let items = self.converted(x_run, target_run, packed, x_room, cast_slice_mut(results));
                self.scatter_by_numbers(lookup, number_offset, items, target_run);
                return values;
            }
            let Some(row) = self.owned_row(lookup, number_offset) else { return values };
            target_run.offset += row;
        }
        if *function == Function::IDENTITY && x.element == target.element {
            self.store(self.fetch(x, x_run, packed), target_run);
            return values;
        }

        let x = self.load(x, x_run, packed, x_room);
        if *function == Function::IDENTITY {
            self.encode(x, target_run, packed);
            return values;
        }
        let row = lookup.as_ref().map_or(Some(0), |lookup| self.row(lookup, number_offset));
        let y = match (y, row) {
            (Some(y), Some(row)) => self.load(y, Run::new(y, y_offset + row, values), packed, y_room),
            (Some(_), None) => &[0.0; PIECE],
            (None, _) => &[],
        };
        if target.element == Element::F32 && target_run.is_dense() {
            // SAFETY: see the type. `load` copied any input that is the output.
            let results = cast_slice_mut(unsafe { self.memory.write(target_run.dense_range()) });
            elementwise::apply(self.tier, *function, x, y, results);
        } else {
            elementwise::apply(self.tier, *function, x, y, results);
            self.encode(results, target_run, packed);
        }
        values
    }

    /// Converts to or from a block whose values, on the scalar side, do not lie along one axis.
    fn convert_ragged_block(self, index: usize, packed: &mut [u8]) {
        let Elementwise { x, target, .. } = self.sweep;
        let item = |access: &Access, at: usize| {
            Run::new(access, access.locate(index + at).0, access.element.values())
        };
        let (mut values, mut room) = ([0.0; BLOCK], [0.0; BLOCK]);
        for (at, part) in values.chunks_mut(x.element.values()).enumerate() {
            part.copy_from_slice(self.load(x, item(x, at), packed, &mut room[..part.len()]));
        }
        for (at, part) in values.chunks(target.element.values()).enumerate() {
            self.encode(part, item(target, at), packed);
        }
    }

    /// The offset of the row that the number at `offset` names.
    #[inline(always)]
    fn row(self, lookup: &Lookup, offset: usize) -> Option<usize> {
        let bytes = &self.memory.input(lookup.numbers.input?)[offset..];
        let number: i64 = match lookup.numbers.element {
            Element::I64 => pod_read_unaligned(&bytes[..8]),
            _ => pod_read_unaligned::<i32>(&bytes[..4]).into(),
        };
        usize::try_from(number).ok().filter(|&row| row < lookup.rows).map(|row| row * lookup.stride)
    }

    /// The same, if this task owns the row. Rows that start in one page have one owner, which a hash picks.
    #[inline(always)]
    fn owned_row(self, lookup: &Lookup, offset: usize) -> Option<usize> {
        let hash = |row: usize| u64::from(((row >> 12) as u32).wrapping_mul(0x9e37_79b1));
        self.row(lookup, offset).filter(|&row| (hash(row) * self.owners as u64) >> 32 == self.owner as u64)
    }

    fn scatter_by_numbers(self, lookup: &Lookup, first_number: usize, items: &[u8], run: Run) {
        let number_step = lookup.numbers.axes()[0].stride;
        for_item_size!(run.element.bytes(), |size| {
            for (at, item) in items.chunks_exact(size).enumerate() {
                if let Some(row) = self.owned_row(lookup, first_number + at * number_step) {
                    let start = run.offset + at * run.step + row;
                    // SAFETY: see the type.
                    unsafe { self.memory.write(start..start + size) }.copy_from_slice(item);
                }
            }
        });
    }

    /// The items of `x`'s `run`, as elements of `target`.
    fn converted<'b>(
        self,
        run: Run,
        target: Run,
        packed: &'b mut [u8],
        values: &mut [f32],
        room: &'b mut [u8],
    ) -> &'b [u8]
    where
        'a: 'b,
    {
        if run.element == target.element {
            return self.fetch(&self.sweep.x, run, packed);
        }
        let items = &mut room[..target.bytes()];
        convert::encode(self.tier, target.element, self.load(&self.sweep.x, run, packed, values), items);
        items
    }

    /// The items of `run`, without gaps and apart from the output.
    fn fetch<'b>(self, access: &Access, run: Run, room: &'b mut [u8]) -> &'b [u8]
    where
        'a: 'b,
    {
        let input = access.input.expect("only inputs are read");
        if run.is_dense() && !self.memory.is_output(input) {
            return &self.memory.input(input)[run.dense_range()];
        }
        let room = &mut room[..run.bytes()];
        if run.is_dense() {
            // SAFETY: see the type.
            room.copy_from_slice(unsafe { self.memory.read(input, run.dense_range()) });
            return room;
        }
        for_item_size!(run.element.bytes(), |size| {
            for (at, item) in room.chunks_exact_mut(size).enumerate() {
                let start = run.offset + at * run.step;
                // SAFETY: see the type.
                item.copy_from_slice(unsafe { self.memory.read(input, start..start + size) });
            }
        });
        room
    }

    /// The values of `run`, apart from the output.
    fn load<'b>(self, access: &Access, run: Run, packed: &mut [u8], room: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        if run.element == Element::F32 {
            return cast_slice(self.fetch(access, run, cast_slice_mut(room)));
        }
        convert::decode(self.tier, run.element, self.fetch(access, run, packed), room);
        room
    }

    fn encode(self, values: &[f32], run: Run, packed: &mut [u8]) {
        if run.is_dense() {
            // SAFETY: see the type.
            convert::encode(self.tier, run.element, values, unsafe { self.memory.write(run.dense_range()) });
        } else {
            convert::encode(self.tier, run.element, values, &mut packed[..run.bytes()]);
            self.store(&packed[..run.bytes()], run);
        }
    }

    fn store(self, items: &[u8], run: Run) {
        for_item_size!(if run.is_dense() { items.len() } else { run.element.bytes() }, |size| {
            for (at, item) in items.chunks_exact(size).enumerate() {
                let start = run.offset + at * run.step;
                // SAFETY: see the type.
                unsafe { self.memory.write(start..start + size) }.copy_from_slice(item);
            }
        });
    }
}
