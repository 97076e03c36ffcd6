//! The tensors of quantizers that gyre does not read. Copied, they would make a file that looks converted and that
//! no host reads correctly.

use super::*;

/// How the name ends of the one tensor that marks such a layer, and whose it is.
const MARKS: [(&str, &str); 6] = [
    (".qweight", "GPTQ, AWQ or SVDQuant"),
    (".weight_packed", "compressed-tensors"),
    (".weight._data._data", "optimum-quanto"),
    (".weight._data", "optimum-quanto"),
    (".weight.absmax", "bitsandbytes"),
    (".W_q", "HQQ"),
];

/// What is wrong with `tensor`, if it holds quantized values that belong to no `.weight`.
pub fn refusal(checkpoint: &Checkpoint, tensor: &Tensor) -> Option<Error> {
    let Tensor { name, dtype, shape, .. } = tensor;
    if let Some((layer, end, maker)) =
        MARKS.iter().find_map(|(end, by)| Some((name.strip_suffix(end)?, end, by)))
    {
        let problem =
            format!("{layer}{end} belongs to {maker}, which cannot be converted; convert the original");
        return Some(Error::layer(layer, problem));
    }
    let has = |start: &str, end: &str| checkpoint.tensor(&format!("{start}{end}")).is_some();
    // Whatever belongs to a layer is checked with it.
    let is_part_of_layer = |(layer, _)| has(layer, ".weight") || MARKS.iter().any(|(end, _)| has(layer, end));
    let is_quantized = match dtype {
        Dtype::I8 | Dtype::U8 => !tensor.is_mask(),
        _ if dtype.bitsize() < 8 => true,
        _ => tensor.is_fp8() && ["_scale", "_scale_inv"].iter().any(|end| has(name, end)),
    };
    (shape.len() > 1 && is_quantized && !name.rsplit_once('.').is_some_and(is_part_of_layer)).then(|| {
        let problem = format!(
            "{name} is {dtype} {shape:?}, quantized in a format that is unknown; convert the original"
        );
        Error::file(&tensor.source.path, problem)
    })
}
