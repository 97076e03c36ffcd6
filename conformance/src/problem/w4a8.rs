//! Random problems for grouped W4A8.

use gyre_ops::w4a8::{Inputs, MAX_ZERO_POINT};

use super::*;

/// A grouped W4A8 layer.
#[derive(Clone, Copy, Debug)]
pub struct W4a8Layer {
    /// M or tokens, K and N.
    pub shape: [usize; 3],
    /// Inputs that share a scale.
    pub group: usize,
    /// Whether there are zero points.
    pub zero_points: bool,
    /// Whether there is a bias.
    pub bias: bool,
    /// F16 or F32.
    pub scale_type: DType,
    /// None for a dense layer.
    pub experts: Option<Experts>,
}

impl W4a8Layer {
    /// Dense, with zero points and F16 scales, as a GPTQ or AWQ checkpoint has it.
    pub fn new(shape: [usize; 3], group: usize) -> Self {
        Self { shape, group, zero_points: true, bias: false, scale_type: DType::F16, experts: None }
    }

    /// With random data, in which a quarter of the scales are negative. Expert ids are the last input.
    pub fn problem(self, rng: &mut Rng) -> Result<Problem, Refusal> {
        let Self { shape: [rows, k, n], group, zero_points, bias, experts, .. } = self;
        let matrices = experts.map_or(1, |experts| experts.count);
        let per_group = [k / group, n, matrices];
        let scale = || (0.005 + 0.01 * rng.f32()) * if rng.u8(..4) == 0 { -1.0 } else { 1.0 };
        let scales = random::values(per_group.iter().product(), scale);
        let inputs = Inputs {
            scales: input(self.scale_type, &per_group, |_| encode_values(self.scale_type, &scales))?,
            codes: input(DType::U8, &[k / 2, n, matrices], |count| random::values(count, || rng.u8(..)))?,
            activations: floats(rng, &Experts::activations(experts, rows, k))?,
            zero_points: zero_points
                .then(|| {
                    input(DType::U8, &per_group, |count| {
                        random::values(count, || rng.u8(..=MAX_ZERO_POINT + 1))
                    })
                })
                .transpose()?,
            bias: bias.then(|| floats(rng, &[n, matrices])).transpose()?,
            expert_ids: experts.map(|experts| indices(rng, matrices, &[experts.used, rows])).transpose()?,
        };
        Problem::new(
            Op::W4a8(W4a8 { group, zero_points, bias, experts: experts.is_some() }),
            inputs.into_vec(),
            None,
        )
    }
}
