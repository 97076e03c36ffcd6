//! Random graphs in which tensors are shared, viewed, overwritten in place and updated in part.

use gyre::{DType, Function, Group, Op, Reduction, Unary, Value};

use super::Sample;

const NODES: usize = 24;

/// Fusion may sum a norm or a float matmul in another order, and rounding to F16 or INT8 then makes a step of
/// that last bit. A graph with no such sums must keep every bit.
#[derive(Clone, Copy, PartialEq)]
enum Flavour {
    Exact,
    Smooth,
    Coarse,
}

struct Generator {
    sample: Sample,
    flavour: Flavour,
    /// Each with the index of the memory that it lies in.
    values: Vec<(Value, usize)>,
}

pub fn sample(seed: u64) -> Sample {
    let (flavour, tolerance) =
        [(Flavour::Exact, 0.0), (Flavour::Smooth, 2e-4), (Flavour::Coarse, 4e-2)][seed as usize % 3];
    let mut sample = Sample::new(seed, tolerance);
    let width = sample.rng.choice([4, 6, 16, 48, 64, 320]).unwrap();
    let shape = [width, sample.rng.usize(1..5), sample.rng.usize(1..4)];
    let values = (0..2).map(|memory| (sample.floats(&shape), memory)).collect();
    let mut generator = Generator { sample, flavour, values };
    while generator.sample.graph.nodes().len() < NODES {
        generator.grow();
    }
    let Generator { mut sample, values, .. } = generator;
    let last = sample.graph.nodes()[NODES - 1].output;
    for (value, _) in values {
        if value == last
            || value.index() > 1
                && sample.graph.nodes().iter().any(|node| node.output == value)
                && sample.rng.u8(..8) == 0
        {
            sample.output(value);
        }
    }
    sample
}

impl Generator {
    fn pick(&mut self) -> (Value, usize) {
        let reach = self.sample.rng.choice([1, 1, 1, 2, 4, 100]).unwrap();
        self.values[self.sample.rng.usize(self.values.len().saturating_sub(reach)..self.values.len())]
    }

    /// An older tensor that broadcasts to `shape`, or a new one.
    fn partner(&mut self, shape: [usize; 4]) -> (Value, usize) {
        for _ in 0..3 {
            let found = self.pick();
            if shape.iter().zip(self.sample.desc(found.0).shape()).all(|(whole, part)| whole % part == 0) {
                return found;
            }
        }
        let part = shape.map(|size| self.divisor(size));
        let part = self.sample.rng.choice([part, [shape[0], 1, 1, 1]]).unwrap();
        (self.sample.floats(&part), usize::MAX)
    }

    fn divisor(&mut self, size: usize) -> usize {
        let divisors: Vec<usize> = (1..=size).filter(|&part| size.is_multiple_of(part)).collect();
        self.sample.rng.choice(divisors).unwrap()
    }

    fn grow(&mut self) {
        let (x, memory) = self.pick();
        if let Some(view) = self.view(x) {
            return self.values.push((view, memory));
        }
        let desc = self.sample.desc(x);
        let has_float_rows = desc.dtype() == DType::F32 && desc.has_contiguous_rows();
        let (rounds, sums) = (self.flavour != Flavour::Smooth, self.flavour != Flavour::Exact);
        let made = match self.sample.rng.u8(..16) {
            0..7 => return self.map(x, memory),
            7 => self.sample.copy(x),
            8 if rounds => {
                let to = self.sample.rng.choice([DType::F32, DType::F32, DType::F16, DType::BF16]).unwrap();
                self.sample.apply(Op::Copy { to }, &[x])
            }
            9 if desc.values() < 2000 => {
                let mut shape = desc.shape();
                shape[self.sample.rng.usize(..4)] *= 2;
                self.sample.apply(Op::Repeat { shape }, &[x])
            }
            10 if desc.width() > 1 => {
                let op =
                    Op::MapHalves { function: Function::Gated(Unary::Tanh), swapped: self.sample.rng.bool() };
                self.sample.apply(op, &[x])
            }
            11 | 12 if sums && has_float_rows => {
                let norms = [
                    Reduction::RmsNorm { epsilon: 0.1 },
                    Reduction::LayerNorm { epsilon: 0.1 },
                    Reduction::L2Norm { epsilon: 2.0 },
                ];
                let norm = self.sample.rng.choice(norms).unwrap();
                self.sample.apply(Op::Reduce(norm), &[x])
            }
            13 if has_float_rows && desc.is_contiguous() && desc.width() <= 320 => return self.matmuls(x),
            14 if has_float_rows => return self.update(x, memory),
            _ => return,
        };
        self.values.push((made, made.index()));
    }

    fn view(&mut self, x: Value) -> Option<Value> {
        let desc = self.sample.desc(x);
        Some(match self.sample.rng.u8(..14) {
            0 => {
                let mut from = [0, 1, 2, 3];
                let first = self.sample.rng.usize(..2);
                self.sample.rng.shuffle(&mut from[first..]);
                self.sample.permute(x, from)
            }
            1 if desc.is_contiguous() => {
                let width = self.divisor(desc.values());
                let rows = self.divisor(desc.values() / width);
                self.sample.reshape(x, &[width, rows, desc.values() / width / rows])
            }
            2 => {
                let axis = self.sample.rng.usize(..3);
                let count = self.divisor(desc.shape()[axis]);
                let first = self.sample.rng.usize(..=desc.shape()[axis] - count);
                self.sample.slice(x, axis, first, count)
            }
            _ => return None,
        })
    }

    fn map(&mut self, x: Value, memory: usize) {
        use Function::{Add, Clamp, Gated, Mul, Scale, Sub};
        let scale = Scale { factor: 0.7, offset: self.sample.rng.choice([0.0, 0.25]).unwrap() };
        let functions = [
            Add,
            Add,
            Sub,
            Mul,
            Gated(Unary::Sigmoid),
            Function::Situ { gate_cap: 0.5, cap: 2.0 },
            scale,
            Clamp { low: -1.0, high: 1.5 },
            Function::Unary(Unary::Tanh),
        ];
        let function = self.sample.rng.choice(functions).unwrap();
        let (y, other_memory) =
            if function.arity() == 2 { self.partner(self.sample.desc(x).shape()) } else { (x, usize::MAX) };
        let inputs = &[x, y][..function.arity()];
        if other_memory != memory && self.sample.rng.u8(..4) == 0 {
            let updated = self.sample.graph.apply_over(Op::Map(function), inputs, x).unwrap();
            return self.values.push((updated, memory));
        }
        let made = self.sample.map(function, inputs);
        self.values.push((made, made.index()));
    }

    /// Up to three layers on one input.
    fn matmuls(&mut self, x: Value) {
        let k = self.sample.desc(x).width();
        let n = self.sample.rng.choice([k, 16]).unwrap();
        let groups = Group::ALL.into_iter().chain([Group::ONE]);
        let groups: Vec<_> = groups.filter(|group| k.is_multiple_of(group.size())).collect();
        for _ in 0..self.sample.rng.usize(1..4) {
            let made = if self.flavour == Flavour::Smooth {
                let weights = self.sample.noise(DType::F32, &[k, n], (k as f32).sqrt().recip());
                self.sample.apply(Op::MatMul, &[weights, x])
            } else {
                let weights = self.sample.noise(DType::I8, &[k, n], 1.0);
                let scales = self.sample.noise(DType::F32, &[n], 0.01 / (k as f32).sqrt());
                let group = self.sample.rng.choice(&groups).copied();
                self.sample.apply(Op::MatMulInt8 { group }, &[weights, x, scales])
            };
            self.values.push((made, made.index()));
        }
    }

    /// Writes a row of `x` over one of another tensor.
    fn update(&mut self, x: Value, memory: usize) {
        let (table, table_memory) = self.pick();
        let ([width, height, planes, volumes], from) = (self.sample.desc(table).shape(), self.sample.desc(x));
        if table_memory == memory || from.shape()[0] != width || from.shape()[2..] != [planes, volumes] {
            return;
        }
        let index = self.sample.rng.usize(..height);
        let (row, indices) = (
            self.sample.slice(x, 1, 0, 1),
            self.sample.given(DType::I32, &[1], &(index as i32).to_ne_bytes()),
        );
        if self.sample.desc(table).dtype() == DType::F32 {
            let updated = self.sample.apply(Op::SetRows, &[row, indices, table]);
            self.values.push((updated, table_memory));
        }
    }
}
