//! The names under which hosts load a model, where a checkpoint has those of diffusers or llama.cpp.

mod families;

use self::families::{FAMILIES, SWAPPED};
use crate::{Checkpoint, Tensor};

/// Whose names a checkpoint has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Diffusers,
    /// For one of these values of `general.architecture`. The names alone do not show whether rows were permuted.
    LlamaCpp(&'static [&'static str]),
}

/// The start of a name, in whole parts, and what replaces it. Layers joined by `+` become the rows of one.
type Rule = (&'static str, &'static str);

/// The layout of one model.
#[derive(Debug)]
struct Family {
    model: &'static str,
    origin: Origin,
    /// Tensors that only this layout has together.
    marks: &'static [&'static str],
    outside_blocks: &'static [Rule],
    /// What precedes a block's number, and the rules for what follows it.
    blocks: &'static [(Rule, &'static [&'static [Rule]])],
}

/// Where a tensor goes in the output.
#[derive(Debug)]
pub struct Target {
    pub name: String,
    /// Which of how many tensors it is whose rows follow each other under this name.
    pub part: [usize; 2],
    /// Whether the halves of its rows change places.
    pub is_swapped: bool,
}

impl Target {
    pub fn unchanged(name: &str) -> Self {
        Self { name: name.into(), part: [0, 1], is_swapped: false }
    }
}

/// A model in a checkpoint whose names are not the original ones.
#[derive(Debug)]
pub struct Renaming<'a> {
    family: &'static Family,
    /// Such as `model.diffusion_model.`, which stays.
    prefix: &'a str,
    /// A tensor by which it was known.
    pub mark: &'a Tensor,
}

impl<'a> Renaming<'a> {
    pub fn of(checkpoint: &'a Checkpoint) -> Option<Self> {
        let architecture = checkpoint.metadata.get("general.architecture").map_or("", String::as_str);
        let may_apply = |family: &&Family| match family.origin {
            Origin::Diffusers => true,
            Origin::LlamaCpp(architectures) => architectures.contains(&architecture),
        };
        FAMILIES.iter().filter(may_apply).find_map(|family| {
            checkpoint.tensors().find_map(|mark| {
                let prefix = mark.name.strip_suffix(family.marks[0])?;
                let has = |name: &&str| checkpoint.tensor(&format!("{prefix}{name}")).is_some();
                ((prefix.is_empty() || prefix.ends_with('.')) && family.marks.iter().all(has))
                    .then_some(Self { family, prefix, mark })
            })
        })
    }

    pub fn is_from_diffusers(&self) -> bool {
        self.family.origin == Origin::Diffusers
    }

    /// Such as `diffusers' names for Wan`.
    pub fn description(&self) -> String {
        let whose = if self.is_from_diffusers() { "diffusers'" } else { "llama.cpp's" };
        format!("{whose} names for {}", self.family.model)
    }

    /// Nothing, for a name that is the same in both layouts or belongs to another model.
    pub fn target(&self, name: &str) -> Option<Target> {
        let (prefix, name) = (self.prefix, name.strip_prefix(self.prefix)?);
        let in_block = self.family.blocks.iter().find_map(|&((from, to), rules)| {
            let (number, rest) = name.strip_prefix(from)?.strip_prefix('.')?.split_once('.')?;
            let target = rules.iter().find_map(|rules| apply(rules, rest));
            let target = target.unwrap_or_else(|| Target::unchanged(rest));
            Some(Target { name: format!("{to}.{number}.{}", target.name), ..target })
        });
        let target = in_block.or_else(|| apply(self.family.outside_blocks, name))?;
        Some(Target { name: format!("{prefix}{}", target.name), ..target })
    }
}

fn apply(rules: &[Rule], name: &str) -> Option<Target> {
    rules.iter().find_map(|&rule @ (from, to)| {
        from.split('+').enumerate().find_map(|(index, start)| {
            let rest = name.strip_prefix(start).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
            let part = [index, from.split('+').count()];
            Some(Target { name: format!("{to}{rest}"), part, is_swapped: rule == SWAPPED })
        })
    })
}
