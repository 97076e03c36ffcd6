//! A chain of light ops as one expression, which is evaluated at each point of a grid.
//!
//! Layout ops leave no trace in it: each load and store has a stride of its own along every axis of the grid.

use crate::convrot::{self, Packed};
use crate::{DType, Function, Group, Refusal, TensorDesc};

/// The most axes that a grid has.
pub const MAX_AXES: usize = 8;

/// Where each point of a grid finds its value in an operand, in bytes from the operand's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Indexer {
    /// At the first point.
    pub offset: usize,
    /// Along each axis.
    pub strides: [usize; MAX_AXES],
}

impl Indexer {
    /// The walk that numbers the points of a grid in order, in steps of `step`.
    pub fn in_order(axes: &[usize], mut step: usize) -> Self {
        let mut walk = Self::default();
        for (stride, size) in walk.strides.iter_mut().zip(axes) {
            *stride = step;
            step *= size;
        }
        walk
    }

    /// The place of point number `point`.
    pub fn at(&self, axes: &[usize], mut point: usize) -> usize {
        axes.iter().zip(self.strides).fold(self.offset, |place, (size, stride)| {
            let coordinate = point % size;
            point /= size;
            place + coordinate * stride
        })
    }

    /// The place of the last point, unless it overflows.
    pub fn last(&self, axes: &[usize]) -> Option<usize> {
        let mut steps = axes.iter().zip(self.strides);
        steps
            .try_fold(self.offset, |place, (size, stride)| place.checked_add((size - 1).checked_mul(stride)?))
    }

    /// Whether the points take every place from 0 on in steps of `step`, each once.
    pub fn covers_densely(&self, axes: &[usize], step: usize) -> bool {
        let mut steps = self.by_stride(axes).into_iter();
        self.offset == 0
            && steps.try_fold(step, |next, (stride, size)| (stride == next).then(|| next * size)).is_some()
    }

    fn is_distinct(&self, axes: &[usize], bytes: usize) -> bool {
        let nest = |covered, (stride, size)| (stride >= covered).then(|| covered + (size - 1) * stride);
        self.by_stride(axes).into_iter().try_fold(bytes, nest).is_some()
    }

    fn by_stride(&self, axes: &[usize]) -> Vec<(usize, usize)> {
        let steps = self.strides.into_iter().zip(axes.iter().copied());
        let mut steps: Vec<_> = steps.filter(|&(_, size)| size > 1).collect();
        steps.sort_unstable();
        steps
    }
}

/// An F32 value at each point. `x` and `y` are the numbers of earlier terms.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Term {
    /// A value of the F32, F16 or BF16 input number `input`.
    Load { input: usize, walk: Indexer },
    /// As [`crate::Op::Map`] computes it. A function of one value has `y` equal to `x`.
    Map { function: Function, x: usize, y: usize },
    /// `x` as F16 or BF16 would hold it.
    Round { to: DType, x: usize },
    /// The mean of `x` over the point's row.
    Mean { x: usize },
    /// `1 / sqrt(mean(x^2) + epsilon)` over the point's row.
    InverseRms { x: usize, epsilon: f32 },
}

impl Term {
    /// The terms that it is made of.
    pub fn arguments(&self) -> impl Iterator<Item = usize> + use<> {
        let both = match *self {
            Self::Load { .. } => None,
            Self::Map { x, y, .. } => Some([x, y]),
            Self::Round { x, .. } | Self::Mean { x } | Self::InverseRms { x, .. } => Some([x, x]),
        };
        both.into_iter().flatten()
    }

    /// Whether it has one value for a whole row.
    pub fn is_statistic(&self) -> bool {
        matches!(self, Self::Mean { .. } | Self::InverseRms { .. })
    }
}

/// How the values of term number `term` become a result.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Output {
    /// In the result's type, which is F32, F16 or BF16. No two points share a byte.
    Store { term: usize, walk: Indexer },
    /// As [`crate::Op::QuantizeConvRot`] packs the grid's rows, in order.
    Pack { term: usize, group: Group },
}

impl Output {
    /// The term that it takes.
    pub fn term(&self) -> usize {
        let (Self::Store { term, .. } | Self::Pack { term, .. }) = *self;
        term
    }
}

/// What an [`crate::Op::Pointwise`] computes. No result overlaps another operand.
#[derive(Clone, Debug, PartialEq)]
pub struct Pointwise {
    /// The size of each axis, innermost first. None is empty.
    pub axes: Vec<usize>,
    /// How many of the first axes make a row. It may be 0 where no term or sink works on rows.
    pub row_axes: usize,
    /// In an order in which they can be evaluated.
    pub terms: Vec<Term>,
    /// The first makes the output. The others write the last inputs, in order, and do not pack.
    pub outputs: Vec<Output>,
}

impl Pointwise {
    /// Points in a row.
    pub fn width(&self) -> usize {
        self.axes[..self.row_axes].iter().product()
    }

    /// Rows in the grid.
    pub fn rows(&self) -> usize {
        self.axes[self.row_axes..].iter().product()
    }

    /// Every walk, for a change of axes.
    pub(crate) fn walks_mut(&mut self) -> impl Iterator<Item = &mut Indexer> {
        let loads = self.terms.iter_mut().filter_map(|term| match term {
            Term::Load { walk, .. } => Some(walk),
            _ => None,
        });
        loads.chain(self.outputs.iter_mut().filter_map(|sink| match sink {
            Output::Store { walk, .. } => Some(walk),
            Output::Pack { .. } => None,
        }))
    }

    /// Joins neighbouring axes that every walk crosses as one.
    pub fn merge_axes(&mut self) {
        for outer in (1..self.axes.len()).rev() {
            let size = self.axes[outer - 1];
            let follows = |walk: &mut Indexer| walk.strides[outer] == walk.strides[outer - 1] * size;
            if outer != self.row_axes && self.walks_mut().all(follows) {
                self.axes[outer - 1] *= self.axes.remove(outer);
                self.row_axes -= usize::from(outer < self.row_axes);
                for walk in self.walks_mut() {
                    walk.strides.copy_within(outer + 1.., outer);
                    walk.strides[MAX_AXES - 1] = 0;
                }
            }
        }
    }

    /// Proves that evaluating it stays within the operands.
    pub(crate) fn check(&self, inputs: &[TensorDesc], output: &TensorDesc) -> Result<(), Refusal> {
        let require = |holds: bool, required| match holds {
            true => Ok(()),
            false => Err(Refusal::Layout { operand: "a formula", required }),
        };
        let points = self.axes.iter().try_fold(1_usize, |points, &size| points.checked_mul(size));
        let is_grid = points.is_some_and(|points| points > 0) && self.axes.len() <= MAX_AXES;
        require(is_grid && self.row_axes <= self.axes.len(), "over a grid")?;
        require((1..=inputs.len() + 1).contains(&self.outputs.len()), "given an operand for each result")?;
        let (read, written) = inputs.split_at(inputs.len() + 1 - self.outputs.len());
        let stays_within = |walk: &Indexer, desc: &TensorDesc| {
            let bytes =
                desc.operand("an operand").typed(DType::FLOATS).map(|_| desc.dtype().block_bytes())?;
            let is_aligned = walk.strides.iter().chain([&walk.offset]).all(|step| step.is_multiple_of(bytes));
            require(is_aligned && walk.last(&self.axes).is_some_and(|last| last < desc.span()), "in bounds")
        };
        for (number, term) in self.terms.iter().enumerate() {
            require(term.arguments().all(|argument| argument < number), "in order")?;
            if let Term::Load { input, walk } = term {
                require(*input < read.len(), "given each input")?;
                stays_within(walk, &read[*input])?;
            }
        }
        for (number, (sink, desc)) in self.outputs.iter().zip([output].into_iter().chain(written)).enumerate()
        {
            require(sink.term() < self.terms.len(), "in order")?;
            match sink {
                Output::Store { walk, .. } => {
                    stays_within(walk, desc)?;
                    require(
                        walk.is_distinct(&self.axes, desc.dtype().block_bytes()),
                        "free of shared stores",
                    )?;
                }
                Output::Pack { group, .. } => {
                    require(number == 0, "packed into its output alone")?;
                    convrot::check_group(self.width(), *group)?;
                    let packed = Packed { depth: self.width(), rows: self.rows() }.desc()?;
                    desc.operand("the result").typed(&[DType::I8])?.shaped(packed.shape())?.contiguous()?;
                }
            }
        }
        Ok(())
    }
}
