//! The ops by name. A new one is a row here and a row in `docs/c-api.md`; the header does not change.

use std::num::NonZeroUsize;

use gyre::{
    Attention, Convolution, DType, Function, GroupNorm, Op, Reduction, Resize, Rope, RopeMode, Sampling,
    SoftMax, Space, Timesteps, Unary, Unfold, W4a8, Window, Yarn,
};

use super::params::Params;
use super::status::{Outcome, invalid};

type Reader<T> = fn(&mut Params) -> Outcome<T>;

const OPS: &[(&str, Reader<Op>)] = &[
    ("quantize_convrot", |p| Ok(Op::QuantizeConvRot { group: p.required("group")? })),
    ("matmul_int8", |p| Ok(Op::MatMulInt8 { group: p.optional("group")? })),
    ("matmul", |_| Ok(Op::MatMul)),
    ("matmul_id", |_| Ok(Op::MatMulId)),
    ("w4a8", w4a8),
    ("attention", attention),
    ("rms_norm", |p| Ok(Op::Reduce(Reduction::RmsNorm { epsilon: p.required("epsilon")? }))),
    ("layer_norm", |p| Ok(Op::Reduce(Reduction::LayerNorm { epsilon: p.required("epsilon")? }))),
    ("sum_rows", |_| Ok(Op::Reduce(Reduction::Sum))),
    ("softmax", softmax),
    ("rope_adjacent", |p| rope(RopeMode::Adjacent, p)),
    ("rope_halves", |p| rope(RopeMode::Halves, p)),
    ("rope_sections", |p| rope(RopeMode::Sections(p.list("sections", 0)?), p)),
    ("rope_interleaved", |p| rope(RopeMode::Interleaved(p.list("sections", 0)?), p)),
    ("rope_vision", |p| rope(RopeMode::Vision(p.list("sections", 0)?), p)),
    ("argsort", |p| Ok(Op::ArgSort { descending: p.flag("descending")?, count: p.required("count")? })),
    ("get_rows", |_| Ok(Op::GetRows)),
    ("add_rows", |_| Ok(Op::AddRows)),
    ("set_rows", |_| Ok(Op::SetRows)),
    ("copy", |p| Ok(Op::Copy { to: p.required("to")? })),
    ("repeat", |p| Ok(Op::Repeat { shape: p.list("shape", 1)? })),
    ("concat", |p| Ok(Op::Concat { axis: p.required("axis")? })),
    ("convolution", |p| Ok(Op::Convolution(Convolution { window: window(p)?, bias: p.flag("bias")? }))),
    ("unfold_line", |p| unfold(Space::Line, p)),
    ("unfold_plane", |p| unfold(Space::Plane, p)),
    ("unfold_volume", |p| unfold(Space::Volume { channels: p.required("channels")? }, p)),
    ("pad", |p| resize(Sampling::Padded(p.list("start", 0)?), p)),
    ("pad_wrapped", |p| resize(Sampling::Wrapped(p.list("start", 0)?), p)),
    ("upscale", |p| resize(Sampling::Nearest, p)),
    ("group_norm", |p| {
        Ok(Op::GroupNorm(GroupNorm { groups: p.required("groups")?, epsilon: p.required("epsilon")? }))
    }),
    ("timesteps", |p| {
        Ok(Op::Timesteps(Timesteps { width: p.required("width")?, max_period: p.required("max_period")? }))
    }),
];

/// The functions of [`Op::Map`], but for those that [`unary`] names.
const FUNCTIONS: &[(&str, Reader<Function>)] = &[
    ("scale", |p| Ok(Function::Scale { factor: p.required("factor")?, offset: p.or("offset", 0.0)? })),
    ("clamp", |p| Ok(Function::Clamp { low: p.required("low")?, high: p.required("high")? })),
    ("fill", |p| Ok(Function::Fill(p.required("value")?))),
    ("add", |_| Ok(Function::Add)),
    ("sub", |_| Ok(Function::Sub)),
    ("mul", |_| Ok(Function::Mul)),
    ("div", |_| Ok(Function::Div)),
    ("clamped_swiglu", |p| {
        let (sharpness, limit) = (p.required("sharpness")?, p.required("limit")?);
        Ok(Function::ClampedSwiGlu { sharpness, limit, offset: p.or("offset", 0.0)? })
    }),
    ("situ", |p| Ok(Function::Situ { gate_cap: p.required("gate_cap")?, cap: p.required("cap")? })),
];

/// The op of this name, which must use all of `params`.
pub(super) fn named(name: &str, mut params: Params) -> Outcome<Op> {
    let op = match find(OPS, name) {
        Some(read) => read(&mut params)?,
        None => map(function(name, &mut params)?, &mut params)?,
    };
    params.finish().map(|()| op)
}

fn find<T>(table: &[(&str, Reader<T>)], name: &str) -> Option<Reader<T>> {
    table.iter().find(|(known, _)| *known == name).map(|&(_, read)| read)
}

fn function(name: &str, params: &mut Params) -> Outcome<Function> {
    if let Some(read) = find(FUNCTIONS, name) {
        return read(params);
    }
    let function = match name.strip_prefix("gated_") {
        Some(gate) => unary(gate).map(Function::Gated),
        None => unary(name).map(Function::Unary),
    };
    function.ok_or_else(|| invalid(format!("there is no such op; there are {}", names().join(", "))))
}

fn unary(name: &str) -> Option<Unary> {
    Unary::ALL.into_iter().find(|&function| unary_name(function) == name)
}

/// `gelu_quick` for [`Unary::GeluQuick`].
fn unary_name(function: Unary) -> String {
    let marked = |letter: char| letter.is_uppercase().then_some('_').into_iter().chain(letter.to_lowercase());
    format!("{function:?}").chars().flat_map(marked).skip(1).collect()
}

/// Every name, but for the gated functions.
fn names() -> Vec<String> {
    let listed = OPS.iter().map(|&(name, _)| name).chain(FUNCTIONS.iter().map(|&(name, _)| name));
    listed.map(String::from).chain(Unary::ALL.map(unary_name)).collect()
}

fn map(function: Function, params: &mut Params) -> Outcome<Op> {
    if function.arity() == 2 && params.flag("halves")? {
        return Ok(Op::MapHalves { function, swapped: params.flag("swapped")? });
    }
    Ok(Op::Map(function))
}

fn w4a8(params: &mut Params) -> Outcome<Op> {
    Ok(Op::W4a8(W4a8 {
        group: params.required("group")?,
        zero_points: params.flag("zero_points")?,
        bias: params.flag("bias")?,
        experts: params.flag("experts")?,
    }))
}

fn attention(params: &mut Params) -> Outcome<Op> {
    Ok(Op::Attention(Attention {
        scale: params.required("scale")?,
        softcap: params.or("softcap", 0.0)?,
        max_bias: params.or("max_bias", 0.0)?,
        causal: params.flag("causal")?,
        window: params.optional("window")?.and_then(NonZeroUsize::new),
        page_size: params.optional("page_size")?.and_then(NonZeroUsize::new),
        mask: params.flag("mask")?,
        sinks: params.flag("sinks")?,
        key_counts: params.flag("key_counts")?,
    }))
}

fn softmax(params: &mut Params) -> Outcome<Op> {
    Ok(Op::Reduce(Reduction::SoftMax(SoftMax {
        scale: params.or("scale", 1.0)?,
        max_bias: params.or("max_bias", 0.0)?,
        mask: params.flag("mask")?,
        sinks: params.flag("sinks")?,
    })))
}

fn rope(mode: RopeMode, params: &mut Params) -> Outcome<Op> {
    let yarn = match params.optional("yarn_share")? {
        Some(share) => {
            Some(Yarn { share, start: params.required("yarn_start")?, end: params.required("yarn_end")? })
        }
        None => None,
    };
    Ok(Op::Rope(Rope {
        mode,
        first: params.or("first", 0)?,
        pairs: params.required("pairs")?,
        base: params.required("base")?,
        frequency_scale: params.or("frequency_scale", 1.0)?,
        magnitude: params.or("magnitude", 1.0)?,
        yarn,
    }))
}

fn window(params: &mut Params) -> Outcome<Window> {
    Ok(Window {
        size: params.list("size", 1)?,
        stride: params.list("stride", 1)?,
        padding: params.list("padding", 0)?,
        dilation: params.list("dilation", 1)?,
    })
}

fn unfold(space: Space, params: &mut Params) -> Outcome<Op> {
    Ok(Op::Unfold(Unfold { window: window(params)?, space, to: params.or("to", DType::F32)? }))
}

fn resize(sampling: Sampling, params: &mut Params) -> Outcome<Op> {
    Ok(Op::Resize(Resize { shape: params.list("shape", 1)?, sampling }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, params: &[(&str, f64)]) -> Result<Op, String> {
        named(name, Params::new(params.to_vec())).map_err(|failure| failure.message)
    }

    #[test]
    fn functions_are_named_plain_gated_and_over_halves() {
        assert_eq!(read("gelu_quick", &[]), Ok(Op::Map(Function::Unary(Unary::GeluQuick))));
        assert_eq!(read("gated_silu", &[]), Ok(Op::Map(Function::SWIGLU)));
        let halves = Op::MapHalves { function: Function::SWIGLU, swapped: true };
        assert_eq!(read("gated_silu", &[("swapped", 1.0), ("halves", 1.0)]), Ok(halves));
        assert_eq!(
            read("silu", &[("halves", 1.0)]).unwrap_err(),
            "there is no parameter `halves`; the op has none"
        );
    }

    #[test]
    fn numbers_are_never_rounded_wrapped_or_dropped() {
        assert_eq!(read("repeat", &[("shape", 6.0), ("shape", 2.0)]), Ok(Op::Repeat { shape: [6, 2, 1, 1] }));
        for axis in [-1.0, 0.5, 1e30, f64::NAN, f64::INFINITY] {
            assert!(
                read("concat", &[("axis", axis)]).unwrap_err().contains("must be a whole number"),
                "{axis}"
            );
        }
        assert!(read("concat", &[("axis", 0.0); 2]).unwrap_err().contains("given 2 times"));
        assert!(read("rope_vision", &[("sections", 65536.0)]).unwrap_err().contains("from 0 to 65535"));
        assert!(read("argsort", &[("descending", 2.0)]).unwrap_err().contains("must be 0 or 1"));
    }
}
