//! The tensors beside a quantized weight: which of them its converted form replaces, and which forbid converting it.

use std::collections::{BTreeMap, BTreeSet};

use super::*;
use crate::descriptor::TENSOR_PART;
use crate::values::chunks;

/// The scales of activations, which an INT8 layer finds as it runs.
pub const INPUT_SCALES: [&str; 2] = ["input_scale", "scale_input"];
/// The scales of results and of caches, which say nothing of the weight.
const OUTPUT_SCALES: [&str; 5] = ["output_scale", "q_scale", "k_scale", "v_scale", "kv_scale"];
/// Symmetric layers of compressed-tensors may have it, filled with zeros.
const ZERO_POINT: &str = "weight_zero_point";
/// The last part of the name of a tensor by which ComfyUI knows its earlier FP8 files. Its values are not set.
const FP8_MARKER: &str = "scaled_fp8";

/// Words that mark a scale as a parameter of the model, as in `scale_shift_table` and `logit_scale`. A name that is
/// not known stays in doubt, since to ignore a quantizer's scale would spoil the weight without a word.
const MODEL_WORDS: [&str; 14] = [
    "shift",
    "table",
    "layer",
    "layerscale",
    "logit",
    "residual",
    "skip",
    "gate",
    "attn",
    "norm",
    "emb",
    "embed",
    "lora",
    "dora",
];

/// Whether a `tensor` beside `weight` may change what it means.
fn may_be_quantization_parameter(weight: &Tensor, tensor: &Tensor) -> bool {
    let part = tensor.last_part();
    let is_of_activations =
        part.starts_with("input_") || INPUT_SCALES.contains(&part) || OUTPUT_SCALES.contains(&part);
    // A `scale` in the weight's own FP8 was cast with the whole model. A quantizer's has another type.
    let was_cast = part == "scale" && tensor.is_fp8() && tensor.dtype == weight.dtype;
    let is_of_model =
        was_cast || !part.contains("weight") && part.split('_').any(|word| MODEL_WORDS.contains(&word));
    ["scale", "zero", "g_idx"].iter().any(|word| part.contains(word)) && !is_of_activations && !is_of_model
}

impl<'a> Storage<'a> {
    /// The tensors that turn its quants into weights.
    fn factors(&self) -> Vec<Floats<'a>> {
        match self {
            Self::Scaled(scaled) => scaled.factors.iter().map(|scales| scales.values).collect(),
            Self::Integer(Integer { scales, packing: Packing::Grouped(grouped), .. }) => {
                let Grouped { group_scales, codebook, .. } = *grouped;
                [*scales, group_scales].into_iter().chain(codebook).collect()
            }
            Self::Integer(Integer { scales, .. }) => vec![*scales],
        }
    }
}

impl Reader<'_> {
    /// Refuses a layer with a scale or a zero point that `storage` does not apply.
    pub fn check_nothing_is_ignored(&self, storage: &Storage<'_>) -> Result<(), String> {
        let factors = storage.factors();
        for tensor in self.checkpoint.quantization_parameters(self.name, self.weight) {
            let part = tensor.last_part();
            let is_applied = factors.iter().any(|it| it.tensor.name == tensor.name);
            if !(is_applied || part == ZERO_POINT && is_zero(tensor).map_err(|error| error.to_string())?) {
                return Err(format!(
                    "{} has no place in its format, and ignoring it could change the weight",
                    tensor.name
                ));
            }
        }
        Ok(())
    }
}

fn is_zero(tensor: &Tensor) -> Result<bool, Error> {
    chunks(tensor.bytes(), 1)
        .try_fold(true, |all, range| Ok(all && tensor.read(range)?.iter().all(|&byte| byte == 0)))
}

impl Checkpoint {
    /// The tensors `LAYER.PART` that may change what the layer's `weight` means.
    pub(crate) fn quantization_parameters(
        &self,
        layer: &str,
        weight: &Tensor,
    ) -> impl Iterator<Item = &Tensor> {
        let parts = self.parts(layer).filter(|part| !part.contains('.'));
        parts
            .filter_map(move |part| self.part(layer, part))
            .filter(move |tensor| may_be_quantization_parameter(weight, tensor))
    }

    /// The names of the tensors that have no use once `layers` are converted.
    pub(crate) fn replaced(&self, layers: &[Layer<'_>]) -> BTreeSet<&str> {
        let of_layer = |layer: &Layer<'_>| {
            let parts = [TENSOR_PART, ZERO_POINT].into_iter().chain(INPUT_SCALES);
            let factors = layer.storage.factors().into_iter().filter_map(|it| self.tensor(&it.tensor.name));
            Vec::from_iter(parts.filter_map(|part| self.part(layer.name, part)).chain(factors))
        };
        let markers = self.tensors().filter(|tensor| tensor.last_part() == FP8_MARKER);
        layers.iter().flat_map(of_layer).chain(markers).map(|tensor| tensor.name.as_str()).collect()
    }

    /// A fault for each tensor that holds NaN or a forbidden infinity, where the sound layers are `layers`. It reads every
    /// floating-point value, on the current rayon pool.
    pub fn check_values(&self, layers: &[Layer<'_>]) -> Vec<Error> {
        let replaced = self.replaced(layers);
        let plain =
            self.tensors().filter(|tensor| !replaced.contains(tensor.name.as_str())).filter_map(Floats::of);
        let quants = layers.iter().filter_map(|layer| match &layer.storage {
            Storage::Scaled(scaled) if scaled.quants != Dtype::F4 => {
                Floats::or_bytes(layer.weight, scaled.quants)
            }
            _ => None,
        });
        let all = plain.chain(quants).chain(layers.iter().flat_map(|layer| layer.storage.factors()));
        let by_name: BTreeMap<_, _> = all.map(|floats| (&floats.tensor.name, floats)).collect();
        let fault =
            |floats: Floats<'_>| chunks(floats.tensor.count(), 1).find_map(|it| floats.checked(it).err());
        by_name.into_values().filter_map(fault).collect()
    }
}
