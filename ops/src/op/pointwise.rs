//! Fused pointwise ops: a chain of memory-bound ops as one expression, evaluated at each point of a grid.
//!
//! Layout ops disappear in it, because each load and store has its own stride along every axis of the grid.

use super::convrot::Packed;
use super::*;
use crate::formats::encode_values;
use crate::tensor::{by_stride, is_non_overlapping};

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
    /// The indexer that numbers the points of a grid in order, in steps of `step`.
    pub fn in_order(axes: &[usize], mut step: usize) -> Self {
        let mut indexer = Self::default();
        for (stride, size) in indexer.strides.iter_mut().zip(axes) {
            *stride = step;
            step *= size;
        }
        indexer
    }

    /// The offset of point number `point`.
    pub fn at(&self, axes: &[usize], mut point: usize) -> usize {
        axes.iter().zip(self.strides).fold(self.offset, |offset, (size, stride)| {
            let coordinate = point % size;
            point /= size;
            offset + coordinate * stride
        })
    }

    /// The offset of the last point, unless it overflows.
    pub fn last(&self, axes: &[usize]) -> Option<usize> {
        let mut steps = axes.iter().zip(self.strides);
        steps.try_fold(self.offset, |offset, (size, stride)| {
            offset.checked_add((size - 1).checked_mul(stride)?)
        })
    }

    /// Whether the points take every offset from 0 on in steps of `step`, each once.
    pub fn covers_densely(&self, axes: &[usize], step: usize) -> bool {
        let mut steps = by_stride(axes, self.strides);
        self.offset == 0
            && steps.try_fold(step, |next, (stride, size)| (stride == next).then(|| next * size)).is_some()
    }
}

/// An F32 value at each point. `x` and `y` are the numbers of earlier terms.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Term {
    /// A value of the F32, F16 or BF16 input number `input`.
    Load { input: usize, indexer: Indexer },
    /// As [`Op::Map`] computes it. A function of one value has `y` equal to `x`.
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

/// How the values of term number `term` become an output.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Output {
    /// In the output's type, which is F32, F16 or BF16. No two points share a byte.
    Store { term: usize, indexer: Indexer },
    /// As [`Op::QuantizeConvRot`] packs the grid's rows, in order.
    Pack { term: usize, group: Group },
}

impl Output {
    /// The term that it takes.
    pub fn term(&self) -> usize {
        let (Self::Store { term, .. } | Self::Pack { term, .. }) = *self;
        term
    }
}

/// What an [`Op::Pointwise`] computes. No output overlaps another operand.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pointwise {
    /// The size of each axis, innermost first. None is empty.
    pub axes: Vec<usize>,
    /// How many of the first axes make a row. It may be 0 where no term or output works on rows.
    pub row_axes: usize,
    /// In an order in which they can be evaluated.
    pub terms: Vec<Term>,
    /// One for each output tensor. Only the first may pack.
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

    /// Every indexer, for a change of axes.
    fn indexers_mut(&mut self) -> impl Iterator<Item = &mut Indexer> {
        let loads = self.terms.iter_mut().filter_map(|term| match term {
            Term::Load { indexer, .. } => Some(indexer),
            _ => None,
        });
        loads.chain(self.outputs.iter_mut().filter_map(|output| match output {
            Output::Store { indexer, .. } => Some(indexer),
            Output::Pack { .. } => None,
        }))
    }

    /// Merges neighbouring axes that are contiguous in every indexer.
    pub fn merge_axes(&mut self) {
        for outer in (1..self.axes.len()).rev() {
            let size = self.axes[outer - 1];
            let follows = |indexer: &mut Indexer| indexer.strides[outer] == indexer.strides[outer - 1] * size;
            if outer != self.row_axes && self.indexers_mut().all(follows) {
                self.axes[outer - 1] *= self.axes.remove(outer);
                self.row_axes -= usize::from(outer < self.row_axes);
                for indexer in self.indexers_mut() {
                    indexer.strides.copy_within(outer + 1.., outer);
                    indexer.strides[MAX_AXES - 1] = 0;
                }
            }
        }
    }

    /// Proves that evaluating it stays within the operands.
    pub(super) fn check(&self, inputs: &[TensorDesc], outputs: &[TensorDesc]) -> Result<(), Refusal> {
        let require = |holds, required| Refusal::check_layout(holds, "a pointwise expression", required);
        let points = self.axes.iter().try_fold(1_usize, |points, &size| points.checked_mul(size));
        let is_grid = points.is_some_and(|points| points > 0) && self.axes.len() <= MAX_AXES;
        require(is_grid && self.row_axes <= self.axes.len(), "over a grid")?;
        require(
            !outputs.is_empty() && outputs.len() == self.outputs.len(),
            "given a tensor for each output",
        )?;
        let stays_within = |indexer: &Indexer, desc: &TensorDesc| {
            let bytes =
                desc.operand("an operand").typed(DType::FLOATS).map(|_| desc.dtype().block_bytes())?;
            let is_aligned =
                indexer.strides.iter().chain([&indexer.offset]).all(|step| step.is_multiple_of(bytes));
            require(
                is_aligned && indexer.last(&self.axes).is_some_and(|last| last < desc.span()),
                "in bounds",
            )
        };
        for (number, term) in self.terms.iter().enumerate() {
            require(term.arguments().all(|argument| argument < number), "in order")?;
            if let Term::Map { function, .. } = term {
                require(function.is_pointwise(), "made of pointwise functions")?;
            }
            if let Term::Load { input, indexer } = term {
                require(*input < inputs.len(), "given each input")?;
                stays_within(indexer, &inputs[*input])?;
            }
        }
        for (number, (output, desc)) in self.outputs.iter().zip(outputs).enumerate() {
            require(output.term() < self.terms.len(), "in order")?;
            match output {
                Output::Store { indexer, .. } => {
                    stays_within(indexer, desc)?;
                    require(
                        is_non_overlapping(&self.axes, indexer.strides, desc.dtype().block_bytes()),
                        "free of shared stores",
                    )?;
                }
                Output::Pack { group, .. } => {
                    require(number == 0, "packed into its first output alone")?;
                    Refusal::check_width(self.width(), group.size())?;
                    let packed = Packed { depth: self.width(), rows: self.rows() }.desc()?;
                    desc.operand("the result").typed(&[DType::I8])?.shaped(packed.shape())?.contiguous()?;
                }
            }
        }
        Ok(())
    }

    /// The values of every term along row `row`.
    fn evaluate(&self, inputs: &[Tensor<'_>], row: usize) -> Vec<Vec<f32>> {
        let width = self.width();
        let decode = |dtype: DType, bytes: &[u8]| {
            let mut value = [0.0];
            dtype.decode(bytes, &mut value);
            value[0]
        };
        let mut terms: Vec<Vec<f32>> = Vec::new();
        for term in &self.terms {
            terms.push(match *term {
                Term::Load { input, indexer } => {
                    let offsets = (row * width..(row + 1) * width).map(|point| indexer.at(&self.axes, point));
                    offsets.map(|at| decode(inputs[input].desc.dtype(), &inputs[input].bytes[at..])).collect()
                }
                Term::Map { function, x, y } => function.apply_to_rows(&terms[x], &terms[y]),
                Term::Round { to, x } => {
                    terms[x].iter().map(|&x| decode(to, &encode_values(to, &[x]))).collect()
                }
                Term::Mean { x } => vec![reduce::mean(&terms[x]) as f32; width],
                Term::InverseRms { x, epsilon } => {
                    vec![reduce::deviation(&terms[x], 0.0, epsilon).recip() as f32; width]
                }
            });
        }
        terms
    }

    /// The tolerances of the inexact terms that `term` depends on add up.
    fn tolerance_of(&self, term: usize) -> Option<f32> {
        let mut is_needed: Vec<bool> = (0..=term).map(|other| other == term).collect();
        let mut total = None;
        for (number, term) in self.terms[..=term].iter().enumerate().rev() {
            if is_needed[number] {
                term.arguments().for_each(|argument| is_needed[argument] = true);
                let own = if let Term::Map { function, .. } = term {
                    function.tolerance()
                } else {
                    term.is_statistic().then_some(FEW_ROUNDINGS)
                };
                total = own.map(|own| own + total.unwrap_or(0.0)).or(total);
            }
        }
        total
    }
}

impl Definition for Pointwise {
    fn properties(&self) -> Properties {
        Properties::new("formula")
    }

    fn output(&self, _: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        // Its outputs cannot be inferred. `Signature::of_expression` checks them.
        Err(Refusal::Op { name: self.properties().name.into() })
    }

    fn cost(&self, signature: &Signature) -> Cost {
        // An operand may be a whole tensor of which the expression touches only a part.
        let points = self.width() * self.rows();
        let touched = |desc: &TensorDesc| Cost::bytes(desc).min((points * desc.dtype().block_bytes()) as f64);
        let others = signature.inputs().iter().chain(&signature.outputs()[1..]);
        Cost::memory_bound(others.map(touched).sum::<f64>() + Cost::bytes(signature.output()))
    }

    fn tolerance(&self, output: usize) -> Option<f32> {
        self.tolerance_of(self.outputs[output].term())
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], _: TensorDesc) -> Reference<'a> {
        let (width, rows) = (self.width(), self.rows());
        Reference::whole(move |tensors| {
            for row in 0..rows {
                let terms = self.evaluate(inputs, row);
                for (kind, tensor) in self.outputs.iter().zip(&mut *tensors) {
                    let (values, dtype) = (&terms[kind.term()], tensor.desc.dtype());
                    match *kind {
                        Output::Store { indexer, .. } => {
                            for (column, item) in
                                encode_values(dtype, values).chunks(dtype.block_bytes()).enumerate()
                            {
                                let offset = indexer.at(&self.axes, row * width + column);
                                tensor.bytes[offset..][..item.len()].copy_from_slice(item);
                            }
                        }
                        Output::Pack { group, .. } => {
                            Packed { depth: width, rows }.write_row(tensor.bytes, row, values.clone(), group)
                        }
                    }
                }
            }
        })
    }
}
