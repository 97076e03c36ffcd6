//! The strided elementwise loop, as which devices run maps, copies, casts, repeats, concatenations and row updates.
//!
//! For each linear index, the loop reads up to two values, applies a function and writes one. Each operand maps the
//! index to an address by its own axes, so strides, broadcasts and reshapes need no special cases.

use super::*;

impl Op {
    /// Whether the op is run as [`Elementwise`] loops.
    #[doc(hidden)]
    pub fn is_elementwise(&self) -> bool {
        self.is_move() || matches!(self, Self::Map(_) | Self::MapHalves { .. } | Self::AddRows)
    }

    /// Whether the op only moves or converts values.
    #[doc(hidden)]
    pub fn is_move(&self) -> bool {
        matches!(
            self,
            Self::Copy { .. }
                | Self::SetRows
                | Self::SetDistinctRows
                | Self::Repeat { .. }
                | Self::Concat { .. }
        )
    }
}

/// One for the words of a block, and two for each dimension that is broadcast.
pub const MAX_AXES: usize = 9;

/// How the loop reads or writes a value. Data that is only moved goes as words: `F32`, `U16` or `U8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, non_camel_case_types, reason = "they are named for the types")]
pub enum Element {
    F32,
    F16,
    BF16,
    I32,
    I64,
    U16,
    U8,
    F8_E4M3,
    F8_E5M2,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    IQ4_NL,
}

impl Element {
    /// The element that holds the numbers of `dtype`.
    ///
    /// # Panics
    ///
    /// If the shape rules let no op convert that type.
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::F32,
            DType::F16 => Self::F16,
            DType::BF16 => Self::BF16,
            DType::I32 => Self::I32,
            DType::I64 => Self::I64,
            DType::F8_E4M3 => Self::F8_E4M3,
            DType::F8_E5M2 => Self::F8_E5M2,
            DType::Q8_0 => Self::Q8_0,
            DType::Q4_0 => Self::Q4_0,
            DType::Q4_1 => Self::Q4_1,
            DType::Q5_0 => Self::Q5_0,
            DType::Q5_1 => Self::Q5_1,
            DType::IQ4_NL => Self::IQ4_NL,
            other => unreachable!("no op converts {other}"),
        }
    }

    /// Values in one item, which is a block or a scalar.
    #[inline]
    pub fn values(self) -> usize {
        if matches!(self, Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::IQ4_NL) {
            32
        } else {
            1
        }
    }

    /// Bytes in one item.
    #[inline]
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::F8_E4M3 | Self::F8_E5M2 => 1,
            Self::F16 | Self::BF16 | Self::U16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
            Self::Q8_0 => DType::Q8_0.block_bytes(),
            Self::Q4_0 => DType::Q4_0.block_bytes(),
            Self::Q4_1 => DType::Q4_1.block_bytes(),
            Self::Q5_0 => DType::Q5_0.block_bytes(),
            Self::Q5_1 => DType::Q5_1.block_bytes(),
            Self::IQ4_NL => DType::IQ4_NL.block_bytes(),
        }
    }
}

/// One axis of an operand. An item's index is split into a coordinate along each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// Items along the axis.
    pub size: usize,
    /// Bytes between neighbours. Zero broadcasts the data.
    pub stride: usize,
}

/// Where the loop finds one operand's items.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// The position among the inputs; `None` for the output.
    pub input: Option<usize>,
    /// Bytes from that tensor's start to the first item.
    pub offset: usize,
    /// What an item is.
    pub element: Element,
    axes: [Axis; MAX_AXES],
    rank: usize,
}

impl Access {
    fn new(input: Option<usize>, element: Element) -> Self {
        Self {
            input,
            offset: 0,
            element,
            axes: [Axis { size: 1, stride: element.bytes() }; MAX_AXES],
            rank: 1,
        }
    }

    /// Reads a block of `dtype` as numbers, or else as words.
    fn of_block(input: Option<usize>, dtype: DType, as_words: bool) -> Self {
        if !as_words {
            return Self::new(input, Element::of(dtype));
        }
        let word = match dtype.alignment() {
            1 => Element::U8,
            2 => Element::U16,
            _ => Element::F32,
        };
        Self::new(input, word).then(dtype.block_bytes() / word.bytes(), word.bytes())
    }

    /// Adds an outer axis, or extends the last one where that comes to the same.
    fn then(mut self, size: usize, stride: usize) -> Self {
        let last = &mut self.axes[self.rank - 1];
        if size == 1 || last.size.checked_mul(last.stride) == Some(stride) {
            last.size *= size;
        } else if last.size == 1 {
            *last = Axis { size, stride };
        } else {
            self.axes[self.rank] = Axis { size, stride };
            self.rank += 1;
        }
        self
    }

    /// Adds the axes that fill `shape` with `desc`: repeated where it is smaller, and cut where it is larger.
    fn over(self, desc: &TensorDesc, shape: [usize; 4]) -> Self {
        (0..4).fold(self, |access, axis| {
            let size = desc.shape()[axis].min(shape[axis]);
            let blocks = if axis == 0 { size / desc.dtype().block_values() } else { size };
            access.then(blocks, desc.strides()[axis]).then(shape[axis] / size, 0)
        })
    }

    fn skipping(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// Innermost first. There is at least one.
    #[inline]
    pub fn axes(&self) -> &[Axis] {
        &self.axes[..self.rank]
    }

    /// The offset of the item that holds value `index`, and how many values from there on lie along the first
    /// axis. `index` is the first of its item.
    #[inline]
    pub fn locate(&self, index: usize) -> (usize, usize) {
        let values = self.element.values();
        let (mut rest, mut offset, mut remaining) = (index >> values.trailing_zeros(), self.offset, 0);
        for (level, axis) in self.axes().iter().enumerate() {
            let coordinate;
            (rest, coordinate) =
                if rest < axis.size { (0, rest) } else { (rest / axis.size, rest % axis.size) };
            offset += coordinate * axis.stride;
            if level == 0 {
                remaining = (axis.size - coordinate) * values;
            }
        }
        (offset, remaining)
    }
}

/// Row indices that offset one operand's address. An index outside the table reads zero and writes nothing.
#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    /// The I32 or I64 index for each value.
    pub indices: Access,
    /// Rows in the table.
    pub rows: usize,
    /// Bytes between them.
    pub stride: usize,
}

/// One strided elementwise loop.
#[derive(Clone, Copy, Debug)]
pub struct Elementwise {
    /// How many values there are; never zero.
    pub count: usize,
    /// The identity whenever an element is no floating-point type.
    pub function: Function,
    /// Values in a row of the result, for a function that has a [band](Function::band).
    pub width: usize,
    /// The function's first argument. If it has none, this is the target, and must not be read.
    pub x: Access,
    /// Its second.
    pub y: Option<Access>,
    /// Where results go.
    pub target: Access,
    /// Applies to `y` if there is one, and else to the target.
    pub lookup: Option<Lookup>,
}

impl Elementwise {
    /// The loops that compute `signature`, in order. There are none if nothing is written, or if the op is of another kind.
    pub fn all(signature: &Signature) -> Vec<Self> {
        let (inputs, result) = (signature.inputs(), signature.output());
        let parts = match signature.op() {
            op if !op.is_elementwise() || result.is_empty() => 0,
            Op::Map(function @ Function::Arange { .. }) => {
                let target = Access::new(None, Element::F32).over(result, result.shape());
                return vec![Self { function, ..Self::copy(target, target) }];
            }
            Op::Concat { .. } | Op::Map(Function::Set { .. } | Function::Acc { .. }) => 2,
            _ => 1,
        };
        (0..parts)
            .filter(|&part| !inputs[part].is_empty())
            .map(|part| Self::of_input(signature, part))
            .collect()
    }

    fn copy(x: Access, target: Access) -> Self {
        let count = x.axes().iter().map(|axis| axis.size).product::<usize>() * x.element.values();
        Self { count, function: Function::IDENTITY, width: 1, x, y: None, target, lookup: None }
    }

    /// The loop over input `part`.
    fn of_input(signature: &Signature, part: usize) -> Self {
        let (op, inputs, result) = (signature.op(), signature.inputs(), signature.output());
        let (source, shape) = (&inputs[part], result.shape());
        let is_move = op.is_move() || matches!(op, Op::Map(Function::Set { .. }));
        let as_words = is_move && source.dtype() == result.dtype();
        let read = |index: usize| Access::of_block(Some(index), inputs[index].dtype(), as_words);
        let write = Access::of_block(None, result.dtype(), as_words);
        let copy = Self::copy;
        let plain = || copy(read(0).over(source, shape), write.over(result, shape));
        let whole_source = read(part).over(source, source.shape());
        let [width, rows, planes, volumes] = source.shape();

        match op {
            Op::Map(Function::Set { .. } | Function::Acc { .. }) if part == 0 => plain(),
            Op::Map(function @ (Function::Set { .. } | Function::Acc { .. })) => {
                let (view, offset) = function.view(inputs).ok().flatten().expect("the signature is valid");
                let [old, new] =
                    [read(0), write].map(|whole| whole.over(&view, view.shape()).skipping(offset));
                match function {
                    Function::Set { .. } => copy(whole_source, new),
                    _ => Self { function: Function::Add, y: Some(whole_source), ..copy(old, new) },
                }
            }
            Op::Map(function) => {
                Self { function, width, y: inputs.get(1).map(|y| read(1).over(y, shape)), ..plain() }
            }
            Op::MapHalves { function, swapped } => {
                let (first, second) = (plain(), shape[0] * source.strides()[0]);
                let [x, y] =
                    if swapped { [second, 0] } else { [0, second] }.map(|skip| first.x.skipping(skip));
                Self { function, x, y: Some(y), ..first }
            }
            Op::AddRows => {
                let (table, [row_step, plane_step, ..]) = (&inputs[1], inputs[2].strides());
                let indices =
                    read(2).then(width, 0).then(rows, row_step).then(planes, plane_step).then(volumes, 0);
                Self {
                    function: Function::Add,
                    y: Some(read(1).then(width, table.strides()[0]).then(source.rows(), 0)),
                    lookup: Some(Lookup { indices, rows: table.shape()[1], stride: table.strides()[1] }),
                    ..plain()
                }
            }
            Op::Repeat { .. } => plain(),
            Op::Concat { axis } => {
                let before = part * inputs[0].shape()[axis]
                    / if axis == 0 { result.dtype().block_values() } else { 1 };
                copy(
                    whole_source,
                    write.over(result, source.shape()).skipping(before * result.strides()[axis]),
                )
            }
            Op::SetRows | Op::SetDistinctRows => {
                let (list, strides) = (&inputs[1], result.strides());
                let row = write.then(width / result.dtype().block_values(), strides[0]);
                let elementwise =
                    copy(whole_source, row.then(rows, 0).then(planes, strides[2]).then(volumes, strides[3]));
                let indices = Access::of_block(Some(1), list.dtype(), false)
                    .then(elementwise.count / source.rows(), 0)
                    .over(list, [rows, planes, volumes, 1]);
                Self { lookup: Some(Lookup { indices, rows: shape[1], stride: strides[1] }), ..elementwise }
            }
            _ => copy(whole_source, write.over(result, shape)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contiguous_operands_have_one_axis_and_a_repeated_row_has_two() {
        let [x, y] = [&[8, 3, 2][..], &[8]].map(|shape| TensorDesc::contiguous(DType::F32, shape).unwrap());
        let elementwise =
            Elementwise::all(&Signature::new(Op::Map(Function::Mul), vec![x, y], x).unwrap())[0];
        assert_eq!(elementwise.x.axes(), [Axis { size: 48, stride: 4 }]);
        assert_eq!(elementwise.y.unwrap().axes(), [Axis { size: 8, stride: 4 }, Axis { size: 6, stride: 0 }]);
        assert_eq!(elementwise.y.unwrap().locate(19), (12, 5));
    }
}
