//! The instruction set that kernels are compiled for.

use std::fmt;
use std::str::FromStr;

use super::caps::{self, Caps};

/// Maxwell, the oldest that CUDA 12 serves.
const OLDEST_SM_LEVEL: u32 = 50;
const TURING: u32 = 75;

/// Who makes a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Vendor {
    /// Driven through CUDA.
    Nvidia,
    /// Driven through HIP.
    Amd,
}

/// An architecture as its compiler names it, such as `sm_90a` or `gfx1030`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target(Architecture);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Architecture {
    /// `level` is `capability` unless the card is held to another. `specific` is the `a` in `sm_90a`.
    Sm { capability: u32, specific: bool, level: u32, lacks_tensor_cores: bool },
    /// The last two digits of the name are hexadecimal, as in `gfx90a`.
    Gfx { major: u32, minor: u32, stepping: u32, has_only_vector_kernels: bool },
}

/// A name that is no target of ours.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "`{0}` is not a supported GPU architecture: expected sm_50 or later (such as sm_90a), or an AMD name (such as gfx1030)"
)]
pub struct UnknownTarget(String);

impl Target {
    /// The target that gets the most out of an NVIDIA card of this compute capability.
    pub fn of_compute_capability(major: i32, minor: i32) -> Result<Self, UnknownTarget> {
        let suffix = if (major, minor) == (9, 0) { "a" } else { "" };
        format!("sm_{major}{minor}{suffix}").parse()
    }

    /// The target of the card that the driver calls `name`. TU116 and TU117 report sm_75 but have no tensor cores, and
    /// run MMA instructions slowly on their F16 units. No device attribute tells them from the other Turing chips.
    #[must_use]
    pub fn named(mut self, name: &str) -> Self {
        if let Architecture::Sm { capability: TURING, lacks_tensor_cores, .. } = &mut self.0 {
            *lacks_tensor_cores = name.split([' ', '-']).any(is_tu116_or_tu117);
        }
        self
    }

    /// The Turing cards that lack them, which share this target's bundle. Any other target is returned as it is.
    #[must_use]
    pub fn without_tensor_cores(&self) -> Self {
        self.clone().named("GTX")
    }

    /// Whether it is a Turing card with no tensor cores.
    pub fn lacks_tensor_cores(&self) -> bool {
        matches!(self.0, Architecture::Sm { lacks_tensor_cores: true, .. })
    }

    /// An AMD card without the kernels that need a first-use check, which shares this target's bundle and cache. Any
    /// other target is returned as it is.
    #[must_use]
    pub fn with_vector_kernels(&self) -> Self {
        let mut target = self.clone();
        if let Architecture::Gfx { has_only_vector_kernels, .. } = &mut target.0 {
            *has_only_vector_kernels = true;
        }
        target
    }

    /// The same card, held to the features, the limits and the tuning of level `cap`, unless it lacks one of those
    /// features. AMD targets have no levels.
    #[must_use]
    pub fn capped(mut self, cap: Option<u32>) -> Self {
        let own = self.compiled_caps();
        if let (Architecture::Sm { level, .. }, Some(cap)) = (&mut self.0, cap)
            && own.has_features_of(&caps::nvidia(cap, false))
        {
            *level = cap.max(OLDEST_SM_LEVEL);
        }
        self
    }

    /// Who makes the card.
    pub fn vendor(&self) -> Vendor {
        match self.0 {
            Architecture::Sm { .. } => Vendor::Nvidia,
            Architecture::Gfx { .. } => Vendor::Amd,
        }
    }

    /// What planners may use.
    pub fn caps(&self) -> Caps {
        let caps = self.compiled_caps();
        if let Architecture::Gfx { has_only_vector_kernels: true, .. } = self.0 {
            return Caps { mma: None, dot2: false, stream_k: false, ..caps };
        }
        Caps { mma: caps.mma.filter(|_| !self.lacks_tensor_cores()), ..caps }
    }

    /// The capabilities that kernels are compiled for. A card with no tensor cores runs a subset of sm_75's kernels
    /// unchanged, so it shares that target's bundle and cache.
    pub(crate) fn compiled_caps(&self) -> Caps {
        match self.0 {
            Architecture::Sm { capability, specific, level, .. } => {
                let (own, held) = (caps::nvidia(capability, specific), caps::nvidia(level, false));
                let shared_bytes = own.shared_bytes.min(held.shared_bytes);
                if level == capability { own } else { Caps { shared_bytes, ..held } }
            }
            Architecture::Gfx { major, minor, stepping, .. } => caps::amd((major, minor, stepping)),
        }
    }

    /// The NVIDIA level whose instructions kernels may use, such as 75. It is 0 on AMD.
    pub fn compiled_level(&self) -> u32 {
        match self.0 {
            Architecture::Sm { capability, level, .. } => level.min(capability),
            Architecture::Gfx { .. } => 0,
        }
    }

    /// The level that a cap holds the card to, if it is not its own.
    pub fn held_level(&self) -> Option<u32> {
        match self.0 {
            Architecture::Sm { capability, level, .. } => (level != capability).then_some(level),
            Architecture::Gfx { .. } => None,
        }
    }

    /// The percentage of an SM's shared memory that the level it is held to has, if that is less.
    pub(crate) fn shared_carveout(&self) -> Option<u32> {
        let (own, held) =
            (caps::nvidia(self.compute_capability()?, false).shared_bytes, self.caps().shared_bytes);
        (held < own).then(|| (100 * held / own) as u32)
    }

    /// An NVIDIA card's own level, whatever the cap.
    pub fn compute_capability(&self) -> Option<u32> {
        match self.0 {
            Architecture::Sm { capability, .. } => Some(capability),
            Architecture::Gfx { .. } => None,
        }
    }

    /// Whether AMD uses this target for integrated GPUs alone.
    pub(crate) fn is_apu(&self) -> bool {
        matches!(
            self.gfx_version(),
            Some((9, 0, 0x2 | 0x9 | 0xc) | (10, 1, 3) | (10, 3, 3 | 5 | 6) | (11, 0, 3) | (11, 5, _))
        )
    }

    /// An AMD card's major, minor and stepping numbers.
    pub fn gfx_version(&self) -> Option<(u32, u32, u32)> {
        match self.0 {
            Architecture::Sm { .. } => None,
            Architecture::Gfx { major, minor, stepping, .. } => Some((major, minor, stepping)),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Architecture::Sm { capability, specific, .. } => {
                write!(f, "sm_{capability}{}", if specific { "a" } else { "" })
            }
            Architecture::Gfx { major, minor, stepping, .. } => write!(f, "gfx{major}{minor:x}{stepping:x}"),
        }
    }
}

impl FromStr for Target {
    type Err = UnknownTarget;

    /// Features after a colon, as in `gfx942:sramecc+:xnack-`, are cut: code that names none runs with any.
    fn from_str(text: &str) -> Result<Self, UnknownTarget> {
        let name = text.split(':').next().unwrap_or_default();
        name.strip_prefix("sm_")
            .and_then(parse_sm)
            .or_else(|| name.strip_prefix("gfx").and_then(parse_gfx))
            .map(Self)
            // Rules out the signs, capitals and leading zeros that the number parsers let through.
            .filter(|target| target.to_string() == name)
            .ok_or_else(|| UnknownTarget(text.to_owned()))
    }
}

/// Whether a word of a Turing card's name marks GTX 16, MX450 or MX550, CMP 30HX, or T400 to T2000. Tesla T4, T10
/// and T40 have tensor cores.
fn is_tu116_or_tu117(word: &str) -> bool {
    let model = word
        .strip_prefix('T')
        .and_then(|rest| rest.trim_end_matches(char::is_alphabetic).parse::<u32>().ok());
    word.starts_with("GTX")
        || word.starts_with("MX")
        || word == "30HX"
        || model.is_some_and(|model| model >= 400)
}

fn parse_sm(version: &str) -> Option<Architecture> {
    let digits = version.strip_suffix('a').unwrap_or(version);
    let capability = digits.parse().ok().filter(|level| (OLDEST_SM_LEVEL..1000).contains(level))?;
    Some(Architecture::Sm {
        capability,
        specific: digits != version,
        level: capability,
        lacks_tensor_cores: false,
    })
}

fn parse_gfx(version: &str) -> Option<Architecture> {
    let (major, rest) = version.split_at_checked(version.len().checked_sub(2)?)?;
    let rest = u32::from_str_radix(rest, 16).ok()?;
    Some(Architecture::Gfx {
        major: major.parse().ok()?,
        minor: rest >> 4,
        stepping: rest & 15,
        has_only_vector_kernels: false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_give_their_features() {
        for (text, name, wave, level, wgmma) in [
            ("sm_61", "sm_61", 32, 61, false),
            ("sm_90", "sm_90", 32, 90, false),
            ("sm_90a", "sm_90a", 32, 90, true),
            ("sm_120a", "sm_120a", 32, 120, false),
            ("gfx90a", "gfx90a", 64, 0, false),
            ("gfx942:sramecc+:xnack-", "gfx942", 64, 0, false),
            ("gfx1030", "gfx1030", 32, 0, false),
            ("gfx1201", "gfx1201", 32, 0, false),
        ] {
            let target: Target = text.parse().unwrap();
            assert_eq!(target.to_string(), name);
            assert_eq!(
                (target.caps().wave_size, target.compiled_level(), target.caps().wgmma),
                (wave, level, wgmma)
            );
        }
    }

    #[test]
    fn other_names_are_refused() {
        for text in
            ["", "sm_", "sm_37", "sm_+90", "sm_090", "gfx", "gfx90", "gfx90A", "gfx10-3-generic", "gfx9é"]
        {
            assert_eq!(text.parse::<Target>(), Err(UnknownTarget(text.to_owned())));
        }
    }

    #[test]
    fn a_cap_lowers_the_features_and_keeps_the_architecture() {
        let hopper = Target::of_compute_capability(9, 0).unwrap();
        let capped = hopper.clone().capped(Some(75));
        assert_eq!(
            (capped.to_string().as_str(), capped.compiled_level(), capped.caps().wgmma),
            ("sm_90a", 75, false)
        );
        assert_eq!(capped.caps().shared_bytes, 64 << 10);
    }

    #[test]
    fn a_card_is_held_to_a_later_level_only_if_it_has_its_features() {
        let held = |card: &str, cap| card.parse::<Target>().unwrap().capped(Some(cap));
        let (hopper, caps) = (held("sm_90a", 120), held("sm_90a", 120).caps());
        assert_eq!((hopper.held_level(), hopper.compiled_level()), (Some(120), 90));
        assert_eq!((caps.tma, caps.pdl, caps.wgmma, caps.shared_bytes), (true, true, false, 99 << 10));
        assert_eq!(held("sm_89", 120).held_level(), None);
        assert_eq!(held("sm_75", 86).held_level(), None);
        assert_eq!(held("sm_86", 80).caps().shared_bytes, 99 << 10);
    }
}
