//! Writes the source of a formula's kernel, in terms of `ops/pointwise/fused.cuh`.

use gyre_ops::elementwise::Element;
use gyre_ops::pointwise::{Output, Pointwise, Term};
use gyre_ops::{DType, Function};

use super::layout::{Layout, Touch};

/// With no more than this many, the loads that differ from row to row all start before the first barrier.
const MAX_EARLY_LOADS: usize = 2;

/// Where a walk starts, and those of its strides that the source does not hold.
#[derive(PartialEq)]
pub struct Stream {
    pub input: Option<usize>,
    pub offset: usize,
    pub strides: Vec<usize>,
}

pub struct Source {
    pub text: String,
    pub streams: Vec<Stream>,
    pub constants: Vec<f32>,
}

/// How one run of a load or a store is reached.
struct Reach {
    /// The C type of an item.
    item: &'static str,
    /// The address of each point, or of the four aligned items that hold it, with its place among them.
    points: Vec<(String, Option<usize>)>,
}

struct Writer<'a> {
    layout: &'a Layout,
    formula: &'a Pointwise,
    lines: Vec<String>,
    is_known: Vec<bool>,
    streams: Vec<Stream>,
    constants: Vec<f32>,
}

pub fn write(layout: &Layout, formula: &Pointwise) -> Source {
    let (terms, is_known) = (&formula.terms, vec![false; formula.terms.len()]);
    let mut writer =
        Writer { layout, formula, lines: Vec::new(), is_known, streams: Vec::new(), constants: Vec::new() };
    let varies_by_row = |&term: &usize| {
        layout.touches[term].as_ref().is_some_and(|touch| !touch.strides[layout.inner.len()..].contains(&0))
    };
    let early: Vec<usize> = (0..terms.len()).filter(varies_by_row).collect();
    if early.len() * layout.runs <= MAX_EARLY_LOADS * 4 {
        writer.evaluate(&early);
    }
    let statistics = (0..terms.len()).filter(|&term| terms[term].is_statistic());
    let mut unwritten: Vec<usize> = (0..formula.outputs.len()).rev().collect();
    for statistic in statistics {
        writer.evaluate(&terms[statistic].arguments().collect::<Vec<_>>());
        let ready: Vec<_> =
            unwritten.extract_if(.., |sink| writer.is_known[formula.outputs[*sink].term()]).collect();
        ready.into_iter().for_each(|sink| writer.sink(sink));
        writer.statistic(statistic);
    }
    writer.evaluate(&formula.outputs.iter().map(Output::term).collect::<Vec<_>>());
    unwritten.into_iter().for_each(|sink| writer.sink(sink));

    let Layout { lanes, runs, threads, blocks, .. } = layout;
    let (width, run, outer) = (layout.inner.iter().product::<usize>(), layout.run(), layout.outer.len());
    let text = format!(
        "constexpr int WIDTH = {width}, LANES = {lanes}, RUNS = {runs}, RUN = {run}, THREADS = {threads}, OUTER_AXES = {outer};\n\
         #include \"ops/pointwise/fused.cuh\"\n\
         GYRE_KERNEL(THREADS, {blocks}) gyre_pointwise(const PointwiseParams p) {{\nconst Row row(p);\nbegin_kernel();\n{}\n}}\n",
        writer.lines.join("\n")
    );
    Source { text, streams: writer.streams, constants: writer.constants }
}

impl Writer<'_> {
    /// One loop over a thread's runs, for `goals` and what they still need.
    fn evaluate(&mut self, goals: &[usize]) {
        let terms = &self.formula.terms;
        let mut is_needed: Vec<bool> = (0..terms.len()).map(|term| goals.contains(&term)).collect();
        for term in (0..terms.len()).rev() {
            is_needed[term] &= !self.is_known[term];
            if is_needed[term] {
                terms[term].arguments().for_each(|argument| is_needed[argument] = true);
            }
        }
        let mut body = Vec::new();
        for term in (0..terms.len()).filter(|&term| is_needed[term]) {
            self.is_known[term] = true;
            self.lines.push(format!("Values t{term};"));
            body.push(match terms[term] {
                Term::Load { .. } => self.load(term),
                _ => format!("FOR_EACH_POINT t{term}[run][i] = {};", self.expression(term)),
            });
        }
        if !body.is_empty() {
            self.lines.push(format!("FOR_EACH_RUN {{\n    {}\n}}", body.join("\n    ")));
        }
    }

    fn value(&self, term: usize) -> String {
        if self.formula.terms[term].is_statistic() { format!("t{term}") } else { format!("t{term}[run][i]") }
    }

    fn constant(&mut self, value: f32) -> String {
        self.constants.push(value);
        format!("p.constants[{}]", self.constants.len() - 1)
    }

    fn expression(&mut self, term: usize) -> String {
        let (function, x, y) = match self.formula.terms[term] {
            Term::Map { function, x, y } => (function, self.value(x), self.value(y)),
            Term::Round { to, x } => return widened(to, &narrowed(to, &self.value(x))),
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
        }
    }

    fn statistic(&mut self, term: usize) {
        let value = match self.formula.terms[term] {
            Term::Mean { x } => format!("row.mean<false, {term}>(t{x})"),
            Term::InverseRms { x, epsilon } => {
                format!("1.0f / sqrtf(row.mean<true, {term}>(t{x}) + {})", self.constant(epsilon))
            }
            _ => unreachable!("the term is a statistic"),
        };
        self.lines.push(format!("const float t{term} = {value};"));
        self.is_known[term] = true;
    }

    fn load(&mut self, term: usize) -> String {
        let touch = self.layout.touches[term].as_ref().expect("a load touches memory");
        let Reach { item, points } = self.reach(touch, false);
        let mut fours: Vec<&String> =
            points.iter().filter(|(_, place)| place.is_some()).map(|(at, _)| at).collect();
        fours.sort_unstable();
        fours.dedup();
        let mut line = String::from("{ ");
        for (number, at) in fours.iter().enumerate() {
            line += &format!("const auto four{number} = *(const Four<{item}>*)({at}); ");
        }
        for (point, (at, place)) in points.iter().enumerate() {
            let bits = match (place, fours.binary_search(&at)) {
                (Some(place), Ok(number)) => format!("four{number}.at[{place}]"),
                _ => format!("*(const {item}*)({at})"),
            };
            line += &format!("t{term}[run][{point}] = {}; ", widened(touch.desc.dtype(), &bits));
        }
        line + "}"
    }

    fn sink(&mut self, number: usize) {
        let term = self.formula.outputs[number].term();
        if let Output::Pack { group, .. } = self.formula.outputs[number] {
            return self.lines.push(format!(
                "row.pack<{}>(p, t{term}, {:?}f);",
                group.size(),
                group.normalizer()
            ));
        }
        let touch =
            self.layout.touches[self.formula.terms.len() + number].as_ref().expect("a store touches memory");
        let Reach { item, points } = self.reach(touch, true);
        let values =
            (0..points.len()).map(|point| narrowed(touch.desc.dtype(), &format!("t{term}[run][{point}]")));
        let stores = match &points[0] {
            (at, Some(_)) => {
                format!("*(Four<{item}>*)({at}) = {{{{{}}}}};", values.collect::<Vec<_>>().join(", "))
            }
            _ => points
                .iter()
                .zip(values)
                .map(|((at, _), value)| format!("*({item}*)({at}) = {value}; "))
                .collect(),
        };
        self.lines.push(format!("FOR_EACH_RUN if (row.is_real && row.holds(run)) {{ {stores} }}"));
    }

    fn reach(&mut self, touch: &Touch, is_store: bool) -> Reach {
        let Layout { inner, run_axes, outer, .. } = self.layout;
        let (bytes, run) = (touch.desc.dtype().block_bytes(), self.layout.run());
        let units: Vec<usize> = (0..inner.len()).map(|axis| inner[..axis].iter().product()).collect();
        // Any other stride may hold a size that changes from call to call.
        let is_fixed = |axis: usize| {
            [0, 1, 2, 4, 8].contains(&(touch.strides[axis] / units[axis]))
                && touch.strides[axis].is_multiple_of(units[axis])
        };
        let units = &units;
        let within_run =
            |point: usize| (0..*run_axes).map(move |axis| (axis, point / units[axis] % inner[axis]));

        let four = 4 * bytes;
        let places: Vec<usize> = (0..run)
            .map(|point| {
                touch.offset % four
                    + within_run(point).map(|(axis, at)| at * touch.strides[axis]).sum::<usize>()
            })
            .collect();
        let sizes = inner.iter().chain(outer).zip(&touch.strides).skip(*run_axes);
        let last_start =
            touch.offset / four * four + sizes.map(|(size, stride)| (size - 1) * stride).sum::<usize>();
        let distinct = |step: usize| {
            (0..run).filter(|&at| !places[..at].iter().any(|it| it / step == places[at] / step)).count()
        };
        let pays = if is_store {
            places.iter().copied().eq((0..four).step_by(bytes))
        } else {
            2 * distinct(four) <= distinct(1)
        };
        let by_fours = pays
            && (0..*run_axes).all(is_fixed)
            && touch.desc.alignment() >= four
            && touch.strides[*run_axes..].iter().all(|stride| stride.is_multiple_of(four))
            && places.iter().all(|place| last_start + place / four * four + four <= touch.desc.span());

        let variable = (0..inner.len()).map(|axis| if is_fixed(axis) { 0 } else { touch.strides[axis] });
        let stream = Stream {
            input: touch.input,
            offset: if by_fours { touch.offset / four * four } else { touch.offset },
            strides: touch.strides[inner.len()..].iter().copied().chain(variable).collect(),
        };
        let number = self.streams.iter().position(|other| *other == stream).unwrap_or_else(|| {
            self.lines.push(format!("u8* const s{0} = row.start(p.streams[{0}]);", self.streams.len()));
            self.streams.push(stream);
            self.streams.len() - 1
        });
        let stride = |axis: usize| match is_fixed(axis) {
            true => touch.strides[axis].to_string(),
            false => format!("p.streams[{number}].strides[{}]", outer.len() + axis),
        };
        let mut start = format!("s{number}");
        for axis in (*run_axes..inner.len()).filter(|&axis| touch.strides[axis] != 0 && inner[axis] > 1) {
            let wrap = if axis + 1 < inner.len() { format!(" % {}", inner[axis]) } else { String::new() };
            start += &format!(" + row.point(run) / {}{wrap} * {}", units[axis], stride(axis));
        }
        let point = |(point, place): (usize, &usize)| match by_fours {
            true => (format!("{start} + {}", place / four * four), Some(place % four / bytes)),
            false => (
                within_run(point)
                    .fold(start.clone(), |sum, (axis, at)| format!("{sum} + {at} * {}", stride(axis))),
                None,
            ),
        };
        Reach {
            item: if bytes == 4 { "float" } else { "u16" },
            points: places.iter().enumerate().map(point).collect(),
        }
    }
}

fn widened(from: DType, bits: &str) -> String {
    if from == DType::F32 {
        bits.into()
    } else {
        format!("element::widen({}, {bits})", Element::of(from) as u32)
    }
}

fn narrowed(to: DType, value: &str) -> String {
    if to == DType::F32 {
        value.into()
    } else {
        format!("element::narrow({}, {value})", Element::of(to) as u32)
    }
}
