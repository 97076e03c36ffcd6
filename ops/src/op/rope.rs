//! Rotary position embedding (RoPE).

use std::f64::consts::TAU;

use super::*;

/// Rotates pairs of values in each head of `[width, heads, tokens, batches]` by angles that grow with the token's
/// position. The other inputs are I32 positions, and optionally an F32 divisor for each pair's frequency.
///
/// Angles are reduced in F64, so a large position is as accurate as a small one.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Rope {
    /// Which values pair up, and which position each pair follows.
    pub mode: RopeMode,
    /// The first value that rotates. Those outside the pairs are copied.
    pub first: u32,
    /// How many pairs rotate.
    pub pairs: u32,
    /// Pair `i` rotates by `base^(-i / pairs)` radians a position.
    pub base: f32,
    /// Multiplies every frequency. A negative one gives the inverse of the rotation that its magnitude gives.
    pub frequency_scale: f32,
    /// Multiplies the values that rotate.
    pub magnitude: f32,
    /// Undoes `frequency_scale`, but for its sign, for the fast pairs.
    pub yarn: Option<Yarn>,
}

/// The layouts of [`Rope`]. Those with sections take four positions for each token, as four lists of `tokens`
/// values, and a section counts the pairs that follow one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum RopeMode {
    /// Neighbours pair up.
    Adjacent,
    /// Value `i` pairs with value `i + pairs`, as in GPT-NeoX and in all the modes below.
    Halves,
    /// The sections follow each other.
    Sections([u16; 4]),
    /// The first three sections alternate, and the pairs that they leave follow the fourth position.
    Interleaved([u16; 4]),
    /// The sections follow each other. Frequencies fall twice as fast, and start again in each section.
    Vision([u16; 4]),
}

/// YaRN's blend of scaled and unscaled frequencies.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Yarn {
    /// The weight of the unscaled frequency in the pairs up to `start`.
    pub share: f32,
    /// The pair at which that weight starts to fall.
    pub start: f32,
    /// The pair at which it reaches zero.
    pub end: f32,
}

impl Yarn {
    /// The slope of YaRN's ramp: the fraction of the weight that is lost with each pair.
    #[doc(hidden)]
    pub fn fall(self) -> f64 {
        1.0 / f64::from((self.end - self.start).max(0.001))
    }
}

impl RopeMode {
    /// The sections, in a mode that has them.
    #[doc(hidden)]
    pub fn sections(self) -> Option<[u16; 4]> {
        match self {
            Self::Adjacent | Self::Halves => None,
            Self::Sections(sections) | Self::Interleaved(sections) | Self::Vision(sections) => Some(sections),
        }
    }

    /// Which of a token's positions `pair` follows, and the power of [`Rope::ratio`] in its frequency.
    #[doc(hidden)]
    #[inline]
    pub fn place(self, pair: usize) -> (usize, usize) {
        let Some(sections) = self.sections() else { return (0, pair) };
        let sections = sections.map(usize::from);
        let mut rest = pair % sections.iter().sum::<usize>();
        if let Self::Interleaved(_) = self {
            return (if rest / 3 < sections[rest % 3] { rest % 3 } else { 3 }, pair);
        }
        let mut section = 0;
        while rest >= sections[section] {
            rest -= sections[section];
            section += 1;
        }
        (section, if let Self::Vision(_) = self { rest } else { pair })
    }
}

impl Rope {
    /// The plain rotation of the first `2 * pairs` values.
    pub fn new(mode: RopeMode, pairs: u32, base: f32) -> Self {
        Self { mode, first: 0, pairs, base, frequency_scale: 1.0, magnitude: 1.0, yarn: None }
    }

    /// The ratio of one pair's frequency to that of the pair before it.
    #[doc(hidden)]
    pub fn ratio(&self) -> f64 {
        let fall = if let RopeMode::Vision(_) = self.mode { -2.0 } else { -1.0 };
        f64::from(self.base).powf(fall / f64::from(self.pairs))
    }

    /// Takes a power of [`Self::ratio`] to the revolutions that `pair` makes for each position.
    #[doc(hidden)]
    #[inline]
    pub fn turn_scale(&self, pair: usize) -> f64 {
        let unscaled = self.yarn.map_or(0.0, |yarn| {
            let fallen = (pair as f64 - f64::from(yarn.start)) * yarn.fall();
            f64::from(yarn.share) * (1.0 - fallen.clamp(0.0, 1.0))
        });
        let direction = if self.frequency_scale < 0.0 { -1.0 } else { 1.0 };
        (f64::from(self.frequency_scale) * (1.0 - unscaled) + direction * unscaled) * (1.0 / TAU)
    }

    /// The reference for one head `x` of token `token`.
    pub(super) fn rotate(
        &self,
        mut x: Vec<f32>,
        positions: Tensor<'_>,
        divisors: Option<Tensor<'_>>,
        token: usize,
    ) -> Vec<f32> {
        let pairs = self.pairs as usize;
        let tokens = positions.desc.values() / if self.mode.sections().is_some() { 4 } else { 1 };
        let rotated = &mut x[self.first as usize..];
        for pair in 0..pairs {
            let (section, power) = self.mode.place(pair);
            let position = f64::from(positions.at::<i32>(section * tokens + token));
            let divisor = divisors.map_or(1.0, |divisors| f64::from(divisors.at::<f32>(pair)));
            let turns = position * self.ratio().powf(power as f64) * self.turn_scale(pair) / divisor;
            let (sine, cosine) = (TAU * turns).sin_cos();
            let at =
                if self.mode == RopeMode::Adjacent { [2 * pair, 2 * pair + 1] } else { [pair, pair + pairs] };
            let [a, b] = at.map(|at| f64::from(rotated[at]) * f64::from(self.magnitude));
            rotated[at[0]] = (a * cosine - b * sine) as f32;
            rotated[at[1]] = (a * sine + b * cosine) as f32;
        }
        x
    }
}

// | `rope_adjacent`, `rope_halves` (NeoX) | x, positions, optionally frequency divisors | **`pairs`**, **`base`**, `first`, `frequency_scale` = 1, `magnitude` = 1; `yarn_share` with `yarn_start` and `yarn_end` |
// | `rope_sections`, `rope_interleaved`, `rope_vision` | the same | the same, and the list **`sections`** |
pub(super) const CONSTRUCTORS: &[Constructor] = &[
    ("rope_adjacent", |p| rope(RopeMode::Adjacent, p)),
    ("rope_halves", |p| rope(RopeMode::Halves, p)),
    ("rope_sections", |p| rope(RopeMode::Sections(p.list("sections", 0)?), p)),
    ("rope_interleaved", |p| rope(RopeMode::Interleaved(p.list("sections", 0)?), p)),
    ("rope_vision", |p| rope(RopeMode::Vision(p.list("sections", 0)?), p)),
];

fn rope(mode: RopeMode, params: &mut Params) -> Parsed<Op> {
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

impl Definition for Rope {
    fn properties(&self) -> Properties {
        Properties::new("rope").layout(Layout::ContiguousRows).in_place(0..1).tolerance(FEW_ROUNDINGS)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let ([x, positions] | [x, positions, _]) = inputs else {
            return Err(Refusal::InputCount { expected: "2 or 3", found: inputs.len() });
        };
        x.operand("the input").typed(DType::FLOATS)?.contiguous_rows()?;
        let pairs = self.pairs as usize;
        let end = self.first as usize + 2 * pairs;
        Refusal::check_limit("the end of the rotated values", end, x.width())?;
        let sections = self.mode.sections();
        Refusal::check_parameter(pairs > 0 && sections != Some([0; 4]), "the rotated pairs", "some", 0)?;
        let count = x.shape()[2].saturating_mul(if sections.is_some() { 4 } else { 1 });
        positions.operand("the positions").typed(&[DType::I32])?.counting(count)?.contiguous()?;
        if let Some(divisors) = inputs.get(2) {
            let count = divisors.values().max(pairs);
            divisors.operand("the frequency factors").f32_vector(count)?;
        }
        x.compacted()
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        Reference::rows(output, Reference::MEMORY_BOUND, move |row| {
            self.rotate(inputs[0].row(row), inputs[1], inputs.get(2).copied(), output.coordinates(row)[1])
        })
    }
}
