//! Strided elementwise ops: maps, copies, casts, repeats, concatenations and row updates, in chunks that stay in L1.
//!
//! A chunk lies along the first axis of every operand. Contiguous F32 operands are used in place, and others are
//! gathered and converted in scratch.

pub(super) mod functions;

use std::iter;

use bytemuck::pod_read_unaligned;
use gyre_ops::Function;
use gyre_ops::elementwise::{Access, Elementwise, Lookup, MAX_AXES};

use super::*;

/// The most values in a chunk. It holds whole quantized blocks.
const CHUNK: usize = 1024;
const BLOCK: usize = 32;
const MIN_SLICE: usize = 16;
const CHUNK_BYTES: usize = CHUNK * size_of::<f32>();

pub(super) fn plan(signature: &Signature) -> Kernel {
    // A concatenation or an update of a view has one for each input.
    let ops = Elementwise::all(signature);
    Kernel::new(ops.iter().map(cost).max().unwrap_or(0), move |Call { level, operands, threads, .. }| {
        let memory = SharedOperands::new(operands.inputs, operands.output);
        ops.iter().try_for_each(|op| run(level, threads, op, &memory))
    })
}

fn cost(op: &Elementwise) -> usize {
    if copies_by_element(op) {
        return memory_cost(op.count).saturating_mul(8);
    }
    let is_activation = op.function.is_activation() && op.function != Function::IDENTITY;
    memory_cost(op.count).saturating_mul(1 + usize::from(is_activation))
}

/// Whether it only copies F32 values, in slices so short that locating each would take longer than copying it. The
/// convolution states of recurrent models are like that.
fn copies_by_element(Elementwise { function, x, target, lookup, count, .. }: &Elementwise) -> bool {
    let is_move = *function == Function::IDENTITY && lookup.is_none();
    let shortest = x.axes()[0].size.min(target.axes()[0].size);
    is_move && [x.element, target.element] == [Element::F32; 2] && shortest < MIN_SLICE.min(*count)
}

/// The byte offsets of an operand's items, from `index` on.
fn offsets(access: &Access, mut index: usize) -> impl Iterator<Item = usize> {
    let (mut offset, mut coordinates) = (access.locate(index).0, [0; MAX_AXES]);
    let axes = access.axes();
    for (coordinate, axis) in coordinates.iter_mut().zip(axes) {
        (*coordinate, index) = (index % axis.size, index / axis.size);
    }
    iter::repeat_with(move || {
        let here = offset;
        for (coordinate, axis) in coordinates.iter_mut().zip(axes) {
            if *coordinate + 1 < axis.size {
                (*coordinate, offset) = (*coordinate + 1, offset + axis.stride);
                break;
            }
            (*coordinate, offset) = (0, offset - *coordinate * axis.stride);
        }
        here
    })
}

fn run(
    level: IsaLevel,
    threads: &mut Threads,
    op: &Elementwise,
    memory: &SharedOperands,
) -> Result<(), Error> {
    let (cost, task) = (cost(op), Task { level, op, memory, owner: 0, owners: 1 });
    if task.scatters().is_some() {
        // Two indices may name one row. So each thread reads all of them, and writes only the rows that it owns.
        let owners = threads.thread_count(cost);
        threads.for_each(cost, 4 * CHUNK_BYTES, 0..owners, |owner, scratch| {
            Task { owner, owners, ..task }.run(0..op.count, scratch);
        })
    } else {
        let ranges = threads.ranges(cost, op.count, CHUNK);
        threads.for_each(cost, 4 * CHUNK_BYTES, ranges, |range, scratch| task.run(range, scratch))
    }
}

/// Consecutive items along an operand's first axis. An item is a scalar or a quantized block.
#[derive(Clone, Copy)]
struct Slice {
    offset: usize,
    stride: usize,
    element: Element,
    items: usize,
}

impl Slice {
    fn new(access: &Access, offset: usize, values: usize) -> Self {
        let element = access.element;
        Slice { offset, stride: access.axes()[0].stride, element, items: values / element.values() }
    }

    fn is_dense(self) -> bool {
        self.stride == self.element.bytes() || self.items == 1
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
    level: IsaLevel,
    op: &'a Elementwise,
    memory: &'a SharedOperands<'a>,
    owner: usize,
    owners: usize,
}

impl<'a> Task<'a> {
    /// The row indices, if they apply to the output.
    fn scatters(self) -> Option<&'a Lookup> {
        self.op.lookup.as_ref().filter(|_| self.op.y.is_none())
    }

    fn run(self, Range { mut start, end }: Range<usize>, scratch: &mut [u8]) {
        if let Some(input) = self.op.x.input.filter(|_| copies_by_element(self.op)) {
            for (from, to) in
                offsets(&self.op.x, start).zip(offsets(&self.op.target, start)).take(end - start)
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
            start += self.chunk(start, CHUNK.min(end - start), scratch);
        }
    }

    /// Processes up to `values` values from `index` on, and returns how many.
    fn chunk(self, index: usize, mut values: usize, scratch: &mut [u8]) -> usize {
        let Elementwise { function, x, y, target, lookup, .. } = self.op;
        let mut locate = |access: &Access| {
            let (offset, remaining) = access.locate(index);
            values = values.min(remaining);
            offset
        };
        let (x_offset, target_offset) = (locate(x), locate(target));
        let y_offset = y.as_ref().map_or(0, &mut locate);
        let index_offset = lookup.as_ref().map_or(0, |lookup| locate(&lookup.indices));
        // Rows of one value, as in a transposed KV cache, have an index for each item.
        let index_stride = lookup.as_ref().map_or(0, |lookup| lookup.indices.axes()[0].stride);
        if index_stride != 0 && y.is_some() {
            values = 1;
        }
        if x.element.values() > 1 || target.element.values() > 1 {
            values -= values % BLOCK;
            if values == 0 {
                self.convert_split_block(index, scratch);
                return BLOCK;
            }
        }
        let (x_slice, mut target_slice) =
            (Slice::new(x, x_offset, values), Slice::new(target, target_offset, values));
        let [packed, x_buffer, y_buffer, results] = &mut scratch.as_chunks_mut::<CHUNK_BYTES>().0[..4] else {
            unreachable!("four chunks were taken")
        };
        let [x_buffer, y_buffer, results] =
            [x_buffer, y_buffer, results].map(|buffer| &mut cast_slice_mut(buffer)[..values]);

        if let Some(lookup) = self.scatters() {
            if index_stride != 0 {
                let items = self.converted(x_slice, target_slice, packed, x_buffer, cast_slice_mut(results));
                self.scatter_by_index(lookup, index_offset, items, target_slice);
                return values;
            }
            let Some(row) = self.owned_row(lookup, index_offset) else { return values };
            target_slice.offset += row;
        }
        if *function == Function::IDENTITY && x.element == target.element {
            self.store(self.fetch(x, x_slice, packed), target_slice);
            return values;
        }

        let x = if function.arity() == 0 { &[] } else { self.load(x, x_slice, packed, x_buffer) };
        if *function == Function::IDENTITY {
            self.encode(x, target_slice, packed);
            return values;
        }
        let row = lookup.as_ref().map_or(Some(0), |lookup| self.row(lookup, index_offset));
        let y = match (y, row) {
            (Some(y), Some(row)) => self.load(y, Slice::new(y, y_offset + row, values), packed, y_buffer),
            (Some(_), None) => &[0.0; CHUNK],
            (None, _) => &[],
        };
        if target.element == Element::F32 && target_slice.is_dense() {
            // SAFETY: see the type. `load` copied any input that is the output.
            let results = cast_slice_mut(unsafe { self.memory.write(target_slice.dense_range()) });
            functions::apply_at(self.level, self.op, index, x, y, results);
        } else {
            functions::apply_at(self.level, self.op, index, x, y, results);
            self.encode(results, target_slice, packed);
        }
        values
    }

    /// Converts to or from a block whose values, on the scalar side, do not lie along one axis.
    fn convert_split_block(self, index: usize, packed: &mut [u8]) {
        let Elementwise { x, target, .. } = self.op;
        let item = |access: &Access, at: usize| {
            Slice::new(access, access.locate(index + at).0, access.element.values())
        };
        let (mut values, mut buffer) = ([0.0; BLOCK], [0.0; BLOCK]);
        for (at, part) in values.chunks_mut(x.element.values()).enumerate() {
            part.copy_from_slice(self.load(x, item(x, at), packed, &mut buffer[..part.len()]));
        }
        for (at, part) in values.chunks(target.element.values()).enumerate() {
            self.encode(part, item(target, at), packed);
        }
    }

    /// The offset of the row that the index at `offset` names.
    #[inline(always)]
    fn row(self, lookup: &Lookup, offset: usize) -> Option<usize> {
        let bytes = &self.memory.input(lookup.indices.input?)[offset..];
        let index: i64 = match lookup.indices.element {
            Element::I64 => pod_read_unaligned(&bytes[..8]),
            _ => pod_read_unaligned::<i32>(&bytes[..4]).into(),
        };
        usize::try_from(index).ok().filter(|&row| row < lookup.rows).map(|row| row * lookup.stride)
    }

    /// The same, if this task owns the row. Rows that start in one page have one owner, which a hash picks.
    #[inline(always)]
    fn owned_row(self, lookup: &Lookup, offset: usize) -> Option<usize> {
        let hash = |row: usize| u64::from(((row >> 12) as u32).wrapping_mul(0x9e37_79b1));
        self.row(lookup, offset).filter(|&row| (hash(row) * self.owners as u64) >> 32 == self.owner as u64)
    }

    fn scatter_by_index(self, lookup: &Lookup, first_index: usize, items: &[u8], slice: Slice) {
        let index_stride = lookup.indices.axes()[0].stride;
        for_item_size!(slice.element.bytes(), |size| {
            for (at, item) in items.chunks_exact(size).enumerate() {
                if let Some(row) = self.owned_row(lookup, first_index + at * index_stride) {
                    let start = slice.offset + at * slice.stride + row;
                    // SAFETY: see the type.
                    unsafe { self.memory.write(start..start + size) }.copy_from_slice(item);
                }
            }
        });
    }

    /// The items of `x`'s `slice`, as elements of `target`.
    fn converted<'b>(
        self,
        slice: Slice,
        target: Slice,
        packed: &'b mut [u8],
        values: &mut [f32],
        buffer: &'b mut [u8],
    ) -> &'b [u8]
    where
        'a: 'b,
    {
        if slice.element == target.element {
            return self.fetch(&self.op.x, slice, packed);
        }
        let items = &mut buffer[..target.bytes()];
        convert::encode(self.level, target.element, self.load(&self.op.x, slice, packed, values), items);
        items
    }

    /// The items of `slice`, without gaps and apart from the output.
    fn fetch<'b>(self, access: &Access, slice: Slice, buffer: &'b mut [u8]) -> &'b [u8]
    where
        'a: 'b,
    {
        let input = access.input.expect("only inputs are read");
        if slice.is_dense() && !self.memory.is_output(input) {
            return &self.memory.input(input)[slice.dense_range()];
        }
        let buffer = &mut buffer[..slice.bytes()];
        if slice.is_dense() {
            // SAFETY: see the type.
            buffer.copy_from_slice(unsafe { self.memory.read(input, slice.dense_range()) });
            return buffer;
        }
        for_item_size!(slice.element.bytes(), |size| {
            for (at, item) in buffer.chunks_exact_mut(size).enumerate() {
                let start = slice.offset + at * slice.stride;
                // SAFETY: see the type.
                item.copy_from_slice(unsafe { self.memory.read(input, start..start + size) });
            }
        });
        buffer
    }

    /// The values of `slice`, apart from the output.
    fn load<'b>(self, access: &Access, slice: Slice, packed: &mut [u8], buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        if slice.element == Element::F32 {
            return cast_slice(self.fetch(access, slice, cast_slice_mut(buffer)));
        }
        convert::decode(self.level, slice.element, self.fetch(access, slice, packed), buffer);
        buffer
    }

    fn encode(self, values: &[f32], slice: Slice, packed: &mut [u8]) {
        if slice.is_dense() {
            // SAFETY: see the type.
            convert::encode(self.level, slice.element, values, unsafe {
                self.memory.write(slice.dense_range())
            });
        } else {
            convert::encode(self.level, slice.element, values, &mut packed[..slice.bytes()]);
            self.store(&packed[..slice.bytes()], slice);
        }
    }

    fn store(self, items: &[u8], slice: Slice) {
        for_item_size!(if slice.is_dense() { items.len() } else { slice.element.bytes() }, |size| {
            for (at, item) in items.chunks_exact(size).enumerate() {
                let start = slice.offset + at * slice.stride;
                // SAFETY: see the type.
                unsafe { self.memory.write(start..start + size) }.copy_from_slice(item);
            }
        });
    }
}
