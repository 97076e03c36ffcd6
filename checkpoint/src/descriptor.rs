//! ComfyUI's description of a quantized layer, from a tensor or from the file's header.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::format::SCALE_GROUP;
use crate::{Format, Rotation, Tensor, json};

/// The last part of a descriptor tensor's name.
pub const TENSOR_PART: &str = "comfy_quant";
/// The entry of a header's metadata that holds descriptors.
pub const HEADER_KEY: &str = "_quantization_metadata";
/// The inputs of a W4A4 layer are a multiple of this, for ComfyUI's INT4 matmul.
pub const W4A4_DEPTH: usize = 64;
/// Whether ComfyUI gives a W4A4 layer activations of four bits, as it does by default, or of eight.
const ACTIVATIONS: &str = "linear_dtype";
const FULL_PRECISION: &str = "full_precision_matrix_mult";
/// stable-diffusion.cpp's limit too.
const MAX_BYTES: usize = 64 << 10;
/// What a layer's name may or may not start with, longest first.
const PREFIXES: [&str; 4] = ["model.diffusion_model.", "diffusion_model.", "model.", "net."];

/// A JSON object. Keys that nobody asks for are ignored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Descriptor(pub Map<String, Value>);

impl Descriptor {
    pub fn read(tensor: &Tensor) -> Result<Self, String> {
        let parsed = check_size(tensor.bytes())
            .and_then(|()| tensor.read(0..tensor.bytes()).map_err(|error| format!("cannot be read: {error}")))
            .and_then(|text| Self::parse(&text));
        parsed.map_err(|why| format!("{} {why}", tensor.name))
    }

    fn parse(text: &[u8]) -> Result<Self, String> {
        check_size(text.len())?;
        match json::parse(text)? {
            Value::Object(keys) => Ok(Self(keys)),
            Value::String(format) => Ok(Self(Map::from_iter([("format".into(), format.into())]))),
            _ => Err("is not a JSON object".into()),
        }
    }

    /// The portable descriptor of a layer, which keeps what else this one says about running it.
    pub fn portable(&self, format: Format, rotation: Rotation) -> Vec<u8> {
        let mut keys = json!({ "format": format.name(), "convrot": rotation != Rotation::None });
        if let Rotation::Group(group) = rotation {
            keys["convrot_groupsize"] = group.into();
        }
        match format {
            Format::Int8 => {}
            Format::W4A8 => keys["group_size"] = SCALE_GROUP.into(),
            Format::W4A4 => {
                keys["quant_group_size"] = W4A4_DEPTH.into();
                if let Some(activations) = self.get(ACTIVATIONS) {
                    keys[ACTIVATIONS] = activations.clone();
                }
            }
        }
        if self.flag(FULL_PRECISION) == Ok(true) {
            keys[FULL_PRECISION] = true.into();
        }
        keys.to_string().into_bytes()
    }

    fn get(&self, key: &str) -> Option<&Value> {
        let nested = self.0.get("params").and_then(|params| params.get(key));
        [self.0.get(key), nested].into_iter().flatten().find(|value| !value.is_null())
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        kind: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let wrong = |value| format!("its descriptor's {key} is {value}, and must be {kind}");
        self.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub fn format(&self) -> Result<Option<&str>, String> {
        self.typed("format", "a name", Value::as_str)
    }

    pub fn flag(&self, key: &str) -> Result<bool, String> {
        let read = |value: &Value| value.as_bool().or(value.as_u64().filter(|&it| it < 2).map(|it| it == 1));
        Ok(self.typed(key, "true or false", read)?.unwrap_or(false))
    }

    pub fn size(&self, key: &str, default: usize) -> Result<usize, String> {
        Ok(self.stated_size(key)?.unwrap_or(default))
    }

    pub fn stated_size(&self, key: &str) -> Result<Option<usize>, String> {
        let is_size = |number: &f64| number.fract() == 0.0 && (1.0..=f64::from(u32::MAX)).contains(number);
        let size = self.typed(key, "a positive whole number", |value| value.as_f64().filter(is_size))?;
        Ok(size.map(|size| size as usize))
    }
}

fn check_size(bytes: usize) -> Result<(), String> {
    if bytes > MAX_BYTES { Err(format!("is past the limit of {MAX_BYTES} bytes")) } else { Ok(()) }
}

/// The descriptors in a checkpoint's headers, as text, by the layer's bare name and then its name as given.
#[derive(Debug, Default)]
pub struct HeaderDescriptors(BTreeMap<String, BTreeMap<String, Box<RawValue>>>);

#[derive(Deserialize)]
struct Listed {
    #[serde(default)]
    layers: BTreeMap<String, Box<RawValue>>,
}

impl HeaderDescriptors {
    pub fn add(&mut self, text: &str) -> Result<(), String> {
        let listed: Listed = json::parse(text.as_bytes()).map_err(|why| format!("its {HEADER_KEY} {why}"))?;
        for (layer, descriptor) in listed.layers {
            self.0.entry(bare(&layer).to_owned()).or_default().insert(layer, descriptor);
        }
        Ok(())
    }

    /// The descriptor under this very name; or else, if `any_prefix`, under the name with another prefix.
    pub fn find(&self, layer: &str, any_prefix: bool) -> Result<Option<Descriptor>, String> {
        let Some(named) = self.0.get(bare(layer)) else { return Ok(None) };
        let parse = |text: &RawValue| {
            Descriptor::parse(text.get().as_bytes())
                .map_err(|why| format!("its descriptor in the header {why}"))
        };
        if named.contains_key(layer) || !any_prefix {
            return named.get(layer).map(|text| parse(text)).transpose();
        }
        let mut found = named.values().map(|text| parse(text)).collect::<Result<Vec<_>, _>>()?;
        found.dedup();
        if found.len() > 1 {
            let names: Vec<_> = named.keys().map(String::as_str).collect();
            return Err(format!(
                "the header's descriptors for {} differ, and each may mean it",
                names.join(" and ")
            ));
        }
        Ok(found.pop())
    }
}

/// A layer's name without its model's prefix.
pub fn bare(layer: &str) -> &str {
    PREFIXES.iter().find_map(|prefix| layer.strip_prefix(prefix)).unwrap_or(layer)
}
