//! The index algebra of fused pointwise expressions.
//!
//! An indexer in units of values says which result of a node each point of the grid needs. Composing it with that
//! node's layout gives an indexer over each of the node's inputs. The composition is affine only while no axis of the
//! grid crosses a dimension of the node, so axes are split on demand.

use super::*;

/// Why an expression cannot be built on the grid as it is.
pub enum Obstacle {
    /// It can once this axis is two, the inner one of this size.
    Split(usize, usize),
    /// It can once the first of these axes has moved inwards, to the place of the second.
    Move(usize, usize),
    /// It can once rows have this width.
    Rows(usize),
    Final,
}

/// One mixed-radix digit of the linear index of a node's result: its radix, and its stride in an operand in bytes.
pub type Digit = (usize, usize);

/// The digits of a tensor that is broadcast to `shape`.
pub fn digits(desc: &TensorDesc, shape: [usize; 4]) -> Vec<Digit> {
    let axes = desc.shape().into_iter().zip(desc.strides()).zip(shape);
    merged(axes.flat_map(|((size, stride), whole)| [(size, stride), (whole / size, 0)]))
}

/// The same mapping with contiguous digits merged.
pub fn merged(digits: impl IntoIterator<Item = Digit>) -> Vec<Digit> {
    let mut merged: Vec<Digit> = Vec::new();
    for (size, stride) in digits.into_iter().filter(|&(size, _)| size > 1) {
        match merged.last_mut() {
            Some((inner, step)) if *inner * *step == stride => *inner *= size,
            _ => merged.push((size, stride)),
        }
    }
    merged
}

pub struct Grid {
    pub axes: Vec<usize>,
    /// Along each axis, the step in the number of the last node's result.
    steps: Vec<usize>,
    /// Whether the points must stay in the order of those results.
    is_ordered: bool,
    /// The width of the rows that norms and packing work on.
    pub width: Option<usize>,
}

impl Grid {
    pub fn new(points: usize, is_ordered: bool) -> Self {
        Self { axes: vec![points], steps: vec![1], is_ordered, width: None }
    }

    /// Whether the obstacle could be removed.
    pub fn adapt(&mut self, obstacle: Obstacle) -> bool {
        match obstacle {
            Obstacle::Split(axis, inner) if self.axes.len() < MAX_AXES => {
                self.axes[axis] /= inner;
                self.axes.insert(axis, inner);
                self.steps.insert(axis + 1, self.steps[axis] * inner);
            }
            // Once rows are fixed, moves could undo each other.
            Obstacle::Move(from, to) if !self.is_ordered && self.width.is_none() => {
                self.axes[to..=from].rotate_right(1);
                self.steps[to..=from].rotate_right(1);
            }
            Obstacle::Rows(width) if self.width.is_none() => self.width = Some(width),
            _ => return false,
        }
        true
    }

    /// Which of the last node's results each point has.
    pub fn points(&self) -> Indexer {
        let mut points = Indexer::default();
        points.strides[..self.steps.len()].copy_from_slice(&self.steps);
        points
    }

    /// The indexer over an operand whose `digits` say where it has what each result needs.
    pub fn follow(&self, results: &Indexer, digits: &[Digit]) -> Result<Indexer, Obstacle> {
        let (mut indexer, mut unit) = (Indexer::default(), 1);
        for &(size, bytes) in digits {
            let digit = |number: usize| number / unit % size;
            let mut highest = digit(results.offset);
            indexer.offset += highest * bytes;
            for (axis, (&count, stride)) in self.axes.iter().zip(results.strides).enumerate() {
                let step = digit(stride);
                if step * (count - 1) >= size {
                    let splits = size.is_multiple_of(step) && count.is_multiple_of(size / step);
                    return Err(if splits { Obstacle::Split(axis, size / step) } else { Obstacle::Final });
                }
                highest += step * (count - 1);
                indexer.strides[axis] += step * bytes;
            }
            if highest >= size {
                return Err(Obstacle::Final);
            }
            unit *= size;
        }
        Ok(indexer)
    }

    /// How many axes make a row of `width` points.
    pub fn row_axes(&self, width: usize) -> Result<usize, Obstacle> {
        if self.width != Some(width) {
            return Err(Obstacle::Rows(width));
        }
        let mut covered = 1;
        for (axis, &size) in self.axes.iter().enumerate() {
            if covered == width {
                return Ok(axis);
            }
            if covered * size > width {
                let splits = width.is_multiple_of(covered) && size.is_multiple_of(width / covered);
                return Err(if splits { Obstacle::Split(axis, width / covered) } else { Obstacle::Final });
            }
            covered *= size;
        }
        if covered == width { Ok(self.axes.len()) } else { Err(Obstacle::Final) }
    }

    /// The indexer along the whole of the row that `results` is in, if each of the grid's rows stays in one.
    pub fn whole_row(&self, results: &Indexer, width: usize) -> Result<Indexer, Obstacle> {
        // A norm over all heads may come before a permutation that parts them. The innermost axis stays, so that
        // stores stay contiguous.
        let strides = &results.strides[..self.axes.len()];
        if let Some(outer @ 1..) = strides.iter().position(|&stride| stride >= width)
            && let Some(stray) = (outer..strides.len()).find(|&axis| (1..width).contains(&strides[axis]))
        {
            return Err(Obstacle::Move(stray, outer));
        }
        let row_axes = self.row_axes(width)?;
        let last_in_row = results.last(&self.axes[..row_axes]).ok_or(Obstacle::Final)?;
        let moves_by_rows = results.strides[row_axes..].iter().all(|stride| stride.is_multiple_of(width));
        if !moves_by_rows || last_in_row / width != results.offset / width {
            return Err(Obstacle::Final);
        }
        let mut indexer = Indexer { offset: results.offset / width * width, ..*results };
        indexer.strides[..row_axes].copy_from_slice(&Indexer::in_order(&self.axes, 1).strides[..row_axes]);
        Ok(indexer)
    }
}
