//! Rotary position embedding.

use std::f32::consts::TAU;

use super::*;
use crate::ggml::abi::{
    GGML_ROPE_TYPE_IMROPE, GGML_ROPE_TYPE_MROPE, GGML_ROPE_TYPE_NEOX, GGML_ROPE_TYPE_NORMAL,
    GGML_ROPE_TYPE_VISION,
};

pub const OPS: Ops = &[("ROPE", rope), ("ROPE_BACK", rope)];

fn rope(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the input", "the positions"])?;
    node.optional_input(2);
    let (dimensions, mode) = (node.integer(1).cast_unsigned(), mode(node)?);
    let pairs = match mode {
        RopeMode::Vision(_) => dimensions,
        _ if dimensions.is_multiple_of(2) => dimensions / 2,
        _ => return Err(Refusal::parameter("the number of rotated values", "even", dimensions)),
    };
    let keeps_fractions = node.flag(3, "the rounding of YaRN's range")?;
    let context = node.integer(4) as f32;
    let [base, frequency_scale, share, mut magnitude, fast, slow] =
        [5, 6, 7, 8, 9, 10].map(|index| node.float(index));

    let yarn = (share != 0.0).then(|| {
        magnitude *= 1.0 + 0.1 * frequency_scale.recip().ln();
        // The pair that makes so many turns over the context that the model was trained on.
        let pair = |turns: f32| dimensions as f32 * (context / (turns * TAU)).ln() / (2.0 * base.ln());
        let (start, end) = (pair(fast), pair(slow));
        let (start, end) = if keeps_fractions { (start, end) } else { (start.floor(), end.ceil()) };
        Yarn { share, start: start.max(0.0), end: end.min(dimensions as f32 - 1.0) }
    });
    let first = node.integer(15).cast_unsigned();
    if pairs == 0 {
        // llama.cpp asks about such a node to place the frequency factors, and a refusal would leave them on the
        // CPU, to be copied in every layer. It changes no value, and nor does one pair that stands still.
        return Ok(Op::Rope(Rope { frequency_scale: 0.0, ..Rope::new(mode, 1, 1.0) }));
    }
    let frequency_scale = if node.result().op() == "ROPE_BACK" { -frequency_scale } else { frequency_scale };
    Ok(Op::Rope(Rope { mode, first, pairs, base, frequency_scale, magnitude, yarn }))
}

fn mode(node: &mut Node) -> Result<RopeMode, Refusal> {
    Ok(match node.integer(2) {
        GGML_ROPE_TYPE_NORMAL => RopeMode::Adjacent,
        GGML_ROPE_TYPE_NEOX => RopeMode::Halves,
        GGML_ROPE_TYPE_MROPE => RopeMode::Sections(sections(node)?),
        GGML_ROPE_TYPE_IMROPE => RopeMode::Interleaved(sections(node)?),
        GGML_ROPE_TYPE_VISION => match sections(node)? {
            // ggml does not restart the frequencies in a section that follows an empty one.
            sections if sections.is_sorted_by_key(|&pairs| pairs == 0) => RopeMode::Vision(sections),
            sections => {
                return Err(Refusal::parameter("empty sections", "the last ones", format!("{sections:?}")));
            }
        },
        other => return Err(Refusal::parameter("the RoPE mode", "one that gyre knows", other)),
    })
}

fn sections(node: &mut Node) -> Result<[u16; 4], Refusal> {
    let mut sections = [0; 4];
    for (index, section) in (11..).zip(&mut sections) {
        let pairs = node.integer(index);
        *section =
            pairs.try_into().map_err(|_| Refusal::parameter("a section", "from 0 to 65535 pairs", pairs))?;
    }
    Ok(sections)
}
