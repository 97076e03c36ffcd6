//! Writes the source of a fused pointwise kernel, in terms of `ops/pointwise/fused.cuh`.

use gyre_ops::elementwise::Element;
use gyre_ops::pointwise::{Output, Pointwise, Term};
use gyre_ops::{DType, Function};

use super::layout::{Access, Layout};

/// If a thread has at most this many spans of row-dependent loads, all are issued before the first barrier.
const MAX_EARLY_LOADS: usize = 2;

/// An operand's offset, and those of its strides that are kernel arguments instead of constants in the source.
#[derive(PartialEq)]
pub struct Operand {
    pub tensor: usize,
    pub offset: usize,
    pub strides: Vec<usize>,
}

pub struct Source {
    pub text: String,
    pub operands: Vec<Operand>,
    pub constants: Vec<f32>,
}

/// The address expressions for one vector of a load or store.
struct VectorAddresses {
    /// The C type of an item.
    item: &'static str,
    /// For each point, its address, or else the address of the aligned `Vec4` that holds it and its position there.
    points: Vec<(String, Option<usize>)>,
}

struct Writer<'a> {
    layout: &'a Layout,
    pointwise: &'a Pointwise,
    lines: Vec<String>,
    is_computed: Vec<bool>,
    operands: Vec<Operand>,
    constants: Vec<f32>,
}

pub fn write(layout: &Layout, pointwise: &Pointwise) -> Source {
    let (terms, is_computed) = (&pointwise.terms, vec![false; pointwise.terms.len()]);
    let mut writer = Writer {
        layout,
        pointwise,
        lines: Vec::new(),
        is_computed,
        operands: Vec::new(),
        constants: Vec::new(),
    };
    let varies_by_row = |&term: &usize| {
        layout.accesses[term]
            .as_ref()
            .is_some_and(|access| !access.strides[layout.inner.len()..].contains(&0))
    };
    let early: Vec<usize> = (0..terms.len()).filter(varies_by_row).collect();
    if early.len() * layout.vectors <= MAX_EARLY_LOADS * 4 {
        writer.evaluate(&early);
    }
    let statistics = (0..terms.len()).filter(|&term| terms[term].is_statistic());
    let mut unwritten: Vec<usize> = (0..pointwise.outputs.len()).rev().collect();
    for statistic in statistics {
        writer.evaluate(&terms[statistic].arguments().collect::<Vec<_>>());
        let ready: Vec<_> = unwritten
            .extract_if(.., |output| writer.is_computed[pointwise.outputs[*output].term()])
            .collect();
        ready.into_iter().for_each(|output| writer.store(output));
        writer.statistic(statistic);
    }
    writer.evaluate(&pointwise.outputs.iter().map(Output::term).collect::<Vec<_>>());
    unwritten.into_iter().for_each(|output| writer.store(output));

    let Layout { lanes, vectors, threads, blocks, .. } = layout;
    let (width, vector_size, outer) =
        (layout.inner.iter().product::<usize>(), layout.vector_size(), layout.outer.len());
    let text = format!(
        "constexpr int WIDTH = {width}, LANES = {lanes}, VECTORS = {vectors}, VECTOR_SIZE = {vector_size}, THREADS = {threads}, OUTER_AXES = {outer};\n\
         #include \"ops/pointwise/fused.cuh\"\n\
         GYRE_KERNEL(THREADS, {blocks}) gyre_pointwise(const PointwiseParams p) {{\nconst Row row(p);\nbegin_kernel();\n{}\n}}\n",
        writer.lines.join("\n")
    );
    Source { text, operands: writer.operands, constants: writer.constants }
}

impl Writer<'_> {
    /// Emits one loop over a thread's vectors, which computes `goals` and the terms that they still need.
    fn evaluate(&mut self, goals: &[usize]) {
        let terms = &self.pointwise.terms;
        let mut is_needed: Vec<bool> = (0..terms.len()).map(|term| goals.contains(&term)).collect();
        for term in (0..terms.len()).rev() {
            is_needed[term] &= !self.is_computed[term];
            if is_needed[term] {
                terms[term].arguments().for_each(|argument| is_needed[argument] = true);
            }
        }
        let mut body = Vec::new();
        for term in (0..terms.len()).filter(|&term| is_needed[term]) {
            self.is_computed[term] = true;
            self.lines.push(format!("Values t{term};"));
            body.push(match terms[term] {
                Term::Load { .. } => self.load(term),
                _ => format!("FOR_EACH_POINT t{term}[vector][i] = {};", self.expression(term)),
            });
        }
        if !body.is_empty() {
            self.lines.push(format!("FOR_EACH_VECTOR {{\n    {}\n}}", body.join("\n    ")));
        }
    }

    fn value(&self, term: usize) -> String {
        if self.pointwise.terms[term].is_statistic() {
            format!("t{term}")
        } else {
            format!("t{term}[vector][i]")
        }
    }

    fn constant(&mut self, value: f32) -> String {
        self.constants.push(value);
        format!("p.constants[{}]", self.constants.len() - 1)
    }

    fn expression(&mut self, term: usize) -> String {
        let (function, x, y) = match self.pointwise.terms[term] {
            Term::Map { function, x, y } => (function, self.value(x), self.value(y)),
            Term::Round { to, x } => return upcast(to, &downcast(to, &self.value(x))),
            _ => unreachable!("loads and statistics are no expressions of a point"),
        };
        let mut constant = |value| self.constant(value);
        match function {
            Function::Unary(unary) => format!("activate({}, {x})", unary as u32),
            Function::Scale { factor, offset } => {
                format!("{x} * {} + {}", constant(factor), constant(offset))
            }
            Function::Clamp { low, high } => {
                format!("fmaxf(fminf({x}, {}), {})", constant(high), constant(low))
            }
            Function::Fill(value) => constant(value),
            Function::Add => format!("{x} + {y}"),
            Function::Sub => format!("{x} - {y}"),
            Function::Mul => format!("{x} * {y}"),
            Function::Div => format!("{x} / {y}"),
            Function::Gated(unary) => format!("activate({}, {x}) * {y}", unary as u32),
            Function::ClampedSwiGlu { sharpness, limit, offset } => {
                format!("clamped_swiglu({x}, {y}, {})", [sharpness, limit, offset].map(constant).join(", "))
            }
            Function::Situ { gate_cap, cap } => {
                format!("situ({x}, {y}, {}, {})", constant(gate_cap), constant(cap))
            }
            Function::LeakyRelu { slope } => format!("leaky_relu({x}, {})", constant(slope)),
            Function::Xielu { alpha_n, alpha_p, beta, epsilon } => {
                format!("xielu({x}, {})", [alpha_n, alpha_p, beta, epsilon].map(constant).join(", "))
            }
            _ => unreachable!("an expression has only pointwise functions"),
        }
    }

    fn statistic(&mut self, term: usize) {
        let value = match self.pointwise.terms[term] {
            Term::Mean { x } => format!("row.mean<false, {term}>(t{x})"),
            Term::InverseRms { x, epsilon } => {
                format!("1.0f / sqrtf(row.mean<true, {term}>(t{x}) + {})", self.constant(epsilon))
            }
            _ => unreachable!("the term is a statistic"),
        };
        self.lines.push(format!("const float t{term} = {value};"));
        self.is_computed[term] = true;
    }

    fn load(&mut self, term: usize) -> String {
        let access = self.layout.accesses[term].as_ref().expect("a load has an access");
        let VectorAddresses { item, points } = self.addresses(access, false);
        let mut vec4s: Vec<&String> =
            points.iter().filter(|(_, position)| position.is_some()).map(|(at, _)| at).collect();
        vec4s.sort_unstable();
        vec4s.dedup();
        let mut line = String::from("{ ");
        for (number, at) in vec4s.iter().enumerate() {
            line += &format!("const auto vec{number} = *(const Vec4<{item}>*)({at}); ");
        }
        for (point, (at, position)) in points.iter().enumerate() {
            let bits = match (position, vec4s.binary_search(&at)) {
                (Some(position), Ok(number)) => format!("vec{number}.at[{position}]"),
                _ => format!("*(const {item}*)({at})"),
            };
            line += &format!("t{term}[vector][{point}] = {}; ", upcast(access.desc.dtype(), &bits));
        }
        line + "}"
    }

    fn store(&mut self, number: usize) {
        let term = self.pointwise.outputs[number].term();
        if let Output::Pack { group, .. } = self.pointwise.outputs[number] {
            return self.lines.push(format!(
                "row.pack<{}>(p, t{term}, {:?}f);",
                group.size(),
                group.normalizer()
            ));
        }
        let access = self.layout.accesses[self.pointwise.terms.len() + number]
            .as_ref()
            .expect("a store has an access");
        let VectorAddresses { item, points } = self.addresses(access, true);
        let values = (0..points.len())
            .map(|point| downcast(access.desc.dtype(), &format!("t{term}[vector][{point}]")));
        let stores = match &points[0] {
            (at, Some(_)) => {
                format!("*(Vec4<{item}>*)({at}) = {{{{{}}}}};", values.collect::<Vec<_>>().join(", "))
            }
            _ => points
                .iter()
                .zip(values)
                .map(|((at, _), value)| format!("*({item}*)({at}) = {value}; "))
                .collect(),
        };
        self.lines
            .push(format!("FOR_EACH_VECTOR if (row.in_bounds && row.has_vector(vector)) {{ {stores} }}"));
    }

    fn addresses(&mut self, access: &Access, is_store: bool) -> VectorAddresses {
        let Layout { inner, vector_axes, outer, .. } = self.layout;
        let (bytes, vector_size) = (access.desc.dtype().block_bytes(), self.layout.vector_size());
        let point_strides: Vec<usize> = (0..inner.len()).map(|axis| inner[..axis].iter().product()).collect();
        // Any other stride may depend on a size that changes between calls, so it is an argument.
        let is_constant = |axis: usize| {
            [0, 1, 2, 4, 8].contains(&(access.strides[axis] / point_strides[axis]))
                && access.strides[axis].is_multiple_of(point_strides[axis])
        };
        let point_strides = &point_strides;
        let within_vector = |point: usize| {
            (0..*vector_axes).map(move |axis| (axis, point / point_strides[axis] % inner[axis]))
        };

        let vec4_bytes = 4 * bytes;
        let offsets: Vec<usize> = (0..vector_size)
            .map(|point| {
                access.offset % vec4_bytes
                    + within_vector(point).map(|(axis, at)| at * access.strides[axis]).sum::<usize>()
            })
            .collect();
        let sizes = inner.iter().chain(outer).zip(&access.strides).skip(*vector_axes);
        let last_start = access.offset / vec4_bytes * vec4_bytes
            + sizes.map(|(size, stride)| (size - 1) * stride).sum::<usize>();
        let distinct = |step: usize| {
            (0..vector_size)
                .filter(|&at| !offsets[..at].iter().any(|it| it / step == offsets[at] / step))
                .count()
        };
        let saves_accesses = if is_store {
            offsets.iter().copied().eq((0..vec4_bytes).step_by(bytes))
        } else {
            2 * distinct(vec4_bytes) <= distinct(1)
        };
        let is_vectorized = saves_accesses
            && (0..*vector_axes).all(is_constant)
            && access.desc.alignment() >= vec4_bytes
            && access.strides[*vector_axes..].iter().all(|stride| stride.is_multiple_of(vec4_bytes))
            && offsets.iter().all(|position| {
                last_start + position / vec4_bytes * vec4_bytes + vec4_bytes <= access.desc.span()
            });

        let variable = (0..inner.len()).map(|axis| if is_constant(axis) { 0 } else { access.strides[axis] });
        let operand = Operand {
            tensor: access.tensor,
            offset: if is_vectorized { access.offset / vec4_bytes * vec4_bytes } else { access.offset },
            strides: access.strides[inner.len()..].iter().copied().chain(variable).collect(),
        };
        let number = self.operands.iter().position(|other| *other == operand).unwrap_or_else(|| {
            self.lines.push(format!("u8* const s{0} = row.start(p.operands[{0}]);", self.operands.len()));
            self.operands.push(operand);
            self.operands.len() - 1
        });
        let stride = |axis: usize| match is_constant(axis) {
            true => access.strides[axis].to_string(),
            false => format!("p.operands[{number}].strides[{}]", outer.len() + axis),
        };
        let mut start = format!("s{number}");
        for axis in (*vector_axes..inner.len()).filter(|&axis| access.strides[axis] != 0 && inner[axis] > 1) {
            let wrap = if axis + 1 < inner.len() { format!(" % {}", inner[axis]) } else { String::new() };
            start += &format!(" + row.point(vector) / {}{wrap} * {}", point_strides[axis], stride(axis));
        }
        let point = |(point, position): (usize, &usize)| match is_vectorized {
            true => (
                format!("{start} + {}", position / vec4_bytes * vec4_bytes),
                Some(position % vec4_bytes / bytes),
            ),
            false => (
                within_vector(point)
                    .fold(start.clone(), |sum, (axis, at)| format!("{sum} + {at} * {}", stride(axis))),
                None,
            ),
        };
        VectorAddresses {
            item: if bytes == 4 { "float" } else { "u16" },
            points: offsets.iter().enumerate().map(point).collect(),
        }
    }
}

fn upcast(from: DType, bits: &str) -> String {
    if from == DType::F32 {
        bits.into()
    } else {
        format!("element::upcast({}, {bits})", Element::of(from) as u32)
    }
}

fn downcast(to: DType, value: &str) -> String {
    if to == DType::F32 {
        value.into()
    } else {
        format!("element::downcast({}, {value})", Element::of(to) as u32)
    }
}
