//! Writes a set of nodes as one fused pointwise expression.

use gyre_ops::pointwise::Pointwise;

use super::grid::{Digit, Grid, Obstacle, digits, merged};
use super::*;

/// Each way in which a node is read makes terms of its own, which a graph could compound without end.
const MAX_TERMS: usize = 96;

/// The node that does the work of `members`, of which the first runs last.
pub fn fused_node(flow: &Flow, members: &[NodeId]) -> Option<NewNode> {
    let root = &flow[members[0]];
    let packs = matches!(root.op(), Op::QuantizeConvRot { .. });
    let shaping = if packs { root.inputs[0] } else { root.output() };
    let mut grid = Grid::new(shaping.desc.values(), packs);
    loop {
        let builder = Builder {
            flow,
            members,
            grid: &grid,
            terms: Vec::new(),
            inputs: Vec::new(),
            results: Vec::new(),
        };
        match builder.build() {
            Ok(node) => return node,
            Err(obstacle) => grid.adapt(obstacle).then_some(())?,
        }
    }
}

struct Builder<'a> {
    flow: &'a Flow<'a>,
    members: &'a [NodeId],
    grid: &'a Grid,
    terms: Vec<Term>,
    inputs: Vec<Access>,
    /// Which of a member's results each point has, and the term that they are.
    results: Vec<(NodeId, Indexer, usize)>,
}

impl Builder<'_> {
    fn build(mut self) -> Result<Option<NewNode>, Obstacle> {
        let (flow, grid, root) = (self.flow, self.grid, self.members[0]);
        let (output, points) = (flow[root].output().desc, grid.points());
        let mut outputs = vec![match flow[root].op() {
            Op::QuantizeConvRot { group } => {
                let x = &flow[root].inputs[0];
                grid.row_axes(x.desc.width())?;
                Output::Pack { term: self.whole(x, &points)?, group }
            }
            _ => {
                let indexer = grid.follow(&points, &digits(&output, output.shape()))?;
                Output::Store { term: self.result(root, &points)?, indexer }
            }
        }];

        let mut tensors = vec![flow[root].output()];

        // What others need of a member is stored too, which takes a point for each of its values.
        for &member in &self.members[1..] {
            let (access, value) = (flow[member].output(), &flow[flow[member].output().value]);
            if value.is_pinned || !value.readers.iter().all(|reader| self.members.contains(reader)) {
                let is_whole = access.desc.values() == grid.axes.iter().product();
                let mut evaluations = self.results.iter().filter(|(node, ..)| *node == member && is_whole);
                let dense = evaluations.find(|(_, indexer, _)| indexer.covers_densely(&grid.axes, 1));
                let &(_, indexer, term) = dense.ok_or(Obstacle::Final)?;
                outputs.push(Output::Store {
                    term,
                    indexer: grid.follow(&indexer, &digits(&access.desc, access.desc.shape()))?,
                });
                tensors.push(access);
            }
        }
        let row_axes = grid.width.map_or(Ok(0), |width| grid.row_axes(width))?;
        let mut expression = Pointwise { axes: grid.axes.clone(), row_axes, terms: self.terms, outputs };
        expression.merge_axes();
        Ok(NewNode::of_expression(expression, self.inputs, tensors))
    }

    fn term(&mut self, term: Term) -> Result<usize, Obstacle> {
        if let Some(known) = self.terms.iter().position(|other| *other == term) {
            return Ok(known);
        }
        self.terms.push(term);
        if self.terms.len() > MAX_TERMS { Err(Obstacle::Final) } else { Ok(self.terms.len() - 1) }
    }

    fn map(&mut self, function: Function, x: usize, y: usize) -> Result<usize, Obstacle> {
        self.term(Term::Map { function, x, y })
    }

    /// The results of `node` that `results` numbers.
    fn result(&mut self, node: NodeId, results: &Indexer) -> Result<usize, Obstacle> {
        if let Some(&(.., term)) =
            self.results.iter().find(|(other, indexer, _)| *other == node && indexer == results)
        {
            return Ok(term);
        }
        if self.results.len() > 2 * MAX_TERMS {
            return Err(Obstacle::Final);
        }
        let (inputs, output) = (&self.flow[node].inputs, self.flow[node].output().desc);
        let x = &inputs[0];
        let exact = match self.flow[node].op() {
            Op::Map(function) => {
                let y = &inputs[inputs.len() - 1];
                let (x, y) =
                    (self.whole(x, results)?, self.read(y, 0, &digits(&y.desc, output.shape()), results)?);
                self.map(function, x, y)?
            }
            Op::MapHalves { function, swapped } => {
                let half = merged(output.shape().into_iter().zip(x.desc.strides()));
                let second = output.width() * x.desc.strides()[0];
                let [x_start, y_start] = if swapped { [second, 0] } else { [0, second] };
                let (x, y) = (self.read(x, x_start, &half, results)?, self.read(x, y_start, &half, results)?);
                self.map(function, x, y)?
            }
            Op::Copy { .. } => self.whole(x, results)?,
            Op::Repeat { shape } => self.read(x, 0, &digits(&x.desc, shape), results)?,
            Op::Reduce(reduction) => self.norm(reduction, x, results)?,
            _ => return Err(Obstacle::Final),
        };
        let is_exact = output.dtype() == DType::F32
            || self.flow[node].op().is_move() && x.desc.dtype() == output.dtype();
        let term = if is_exact { exact } else { self.term(Term::Round { to: output.dtype(), x: exact })? };
        self.results.push((node, *results, term));
        Ok(term)
    }

    fn norm(&mut self, reduction: Reduction, x: &Access, results: &Indexer) -> Result<usize, Obstacle> {
        let row = self.grid.whole_row(results, x.desc.width())?;
        let (mut row, mut wanted) = (self.whole(x, &row)?, self.whole(x, results)?);
        let epsilon = match reduction {
            Reduction::RmsNorm { epsilon } => epsilon,
            Reduction::LayerNorm { epsilon } => {
                let mean = self.term(Term::Mean { x: row })?;
                (row, wanted) = (self.map(Function::Sub, row, mean)?, self.map(Function::Sub, wanted, mean)?);
                epsilon
            }
            // A row's length is its root mean square times the root of its width.
            Reduction::L2Norm { epsilon } => {
                let scale = Function::Scale { factor: (x.desc.width() as f32).sqrt().recip(), offset: 0.0 };
                let high = if epsilon > 0.0 { epsilon.recip() } else { f32::INFINITY };
                let mut factor = self.term(Term::InverseRms { x: row, epsilon: 0.0 })?;
                for function in [scale, Function::Clamp { low: 0.0, high }] {
                    factor = self.map(function, factor, factor)?;
                }
                return self.map(Function::Mul, wanted, factor);
            }
            _ => return Err(Obstacle::Final),
        };
        let factor = self.term(Term::InverseRms { x: row, epsilon })?;
        self.map(Function::Mul, wanted, factor)
    }

    /// An input with one value for each result.
    fn whole(&mut self, input: &Access, results: &Indexer) -> Result<usize, Obstacle> {
        self.read(input, 0, &digits(&input.desc, input.desc.shape()), results)
    }

    /// What `results` need of `input`, from byte `start` of it on.
    fn read(
        &mut self,
        input: &Access,
        start: usize,
        digits: &[Digit],
        results: &Indexer,
    ) -> Result<usize, Obstacle> {
        let mut indexer = self.grid.follow(results, digits)?;
        indexer.offset += start;
        let (value, bytes) = (&self.flow[input.value], input.desc.dtype().block_bytes());
        let is_as_written = value.desc.dtype() == input.desc.dtype() && input.offset.is_multiple_of(bytes);
        if let Some(member) = value.producer.filter(|producer| self.members.contains(producer)) {
            let results = Indexer {
                offset: (indexer.offset + input.offset) / bytes,
                strides: indexer.strides.map(|it| it / bytes),
            };
            return if is_as_written { self.result(member, &results) } else { Err(Obstacle::Final) };
        }
        // Views of one value become one operand, whose loads a kernel can then share.
        let mut operand = *input;
        if is_as_written && !value.is_pinned {
            indexer.offset += input.offset;
            operand = Access { value: input.value, offset: 0, desc: value.desc };
        }
        let known = self.inputs.iter().position(|other| *other == operand);
        let input = known.unwrap_or_else(|| {
            self.inputs.push(operand);
            self.inputs.len() - 1
        });
        self.term(Term::Load { input, indexer })
    }
}
