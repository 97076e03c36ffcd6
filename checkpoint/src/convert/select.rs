//! Which layers stay in floating point.

use glob::Pattern;

use crate::Error;
use crate::descriptor::bare;

/// Why a layer is left alone, and patterns for any one part of its name, between dots and in lower case.
const SENSITIVE: [(&str, &str); 7] = [
    ("an embedding", "*embed* *embd* emb *_emb emb_* *_emb_* shared wte wpe relative_attention_bias"),
    ("an input projection", "*_in *patch*_proj *_projection first tmlp tproj txtmlp"),
    ("an output layer", "final_* *head last norm_out video_out audio_out audio_proj_out"),
    ("a norm or a modulation", "*norm* *adaln* *modulation* mod *_mod"),
    ("a router", "router shared_expert_gate"),
    ("an adapter", "*lora* dora* lokr* loha* hada_* lycoris* oft_* ip_* *_ip *adapter*"),
    ("a vision tower or a VAE", "visual vision_* vae first_stage_model"),
];

/// More outputs than this make a `gate` the gate of a feed-forward block, and not a router.
const MAX_EXPERTS: usize = 512;

/// The layers that converters leave alone: they are small or see few rows, and their errors reach everything.
pub struct Sensitive(Vec<(&'static str, Pattern)>);

impl Sensitive {
    pub fn new() -> Self {
        let patterns = SENSITIVE.iter().flat_map(|&(reason, patterns)| {
            patterns.split(' ').map(move |text| (reason, Pattern::new(text).expect("the table is valid")))
        });
        Self(patterns.collect())
    }

    /// What kind of sensitive layer this is, if any.
    pub fn kind(&self, layer: &str, [outputs, inputs]: [usize; 2]) -> Option<&'static str> {
        let name = bare(layer).to_lowercase();
        let parts: Vec<_> = name.split('.').collect();
        match parts[..] {
            [.., "gate"] if outputs <= MAX_EXPERTS && outputs < inputs => Some("a router"),
            // In these blocks it is the largest layer, and not the model's last.
            [.., "single_transformer_blocks", _, "proj_out"] => None,
            [.., "proj_out"] | ["output"] => Some("an output layer"),
            ["encoder" | "decoder", "mid" | "mid_block", ..] => Some("a vision tower or a VAE"),
            _ => self
                .0
                .iter()
                .find(|(_, pattern)| parts.iter().any(|part| pattern.matches(part)))
                .map(|it| it.0),
        }
    }
}

/// A user's patterns, each of which may match anywhere in a tensor's name.
pub struct Patterns(Vec<Pattern>);

impl Patterns {
    /// A pattern that matches none of `names` is taken for a mistake.
    pub fn new(texts: &[String], names: &[&str]) -> Result<Self, Error> {
        let compile = |text: &String| {
            let pieces: Vec<_> = text.split('*').filter(|piece| !piece.is_empty()).collect();
            let pattern = Pattern::new(&["", &pieces.join("*"), ""].join("*").replace("**", "*"))
                .map_err(|error| Error::Options(format!("the pattern `{text}` is wrong: {}", error.msg)))?;
            if text.is_empty() || !names.iter().any(|name| pattern.matches(name)) {
                let help = "a pattern is part of a name, with *, ? and [0-9] as wildcards";
                return Err(Error::Options(format!("`{text}` matches no weight; {help}")));
            }
            Ok(pattern)
        };
        texts.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    pub fn match_name(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(name))
    }
}
