//! Random problems for activation packing and the INT8 ConvRot matmul.

use gyre_ops::convrot::{Packed, Scales};
use gyre_ops::four_bit::{GROUP, WeightFormat};

use super::*;

impl Problem {
    /// Packs `rows` rows of `k` values.
    pub fn quantize(rng: &mut Rng, rows: usize, k: usize, group: usize) -> Result<Self, Refusal> {
        Self::new(Op::QuantizeConvRot { group: Group::new(group)? }, vec![floats(rng, &[k, rows])?], None)
    }
}

/// An INT8 ConvRot linear layer.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    /// M, K and N.
    pub shape: [usize; 3],
    /// The rotation; 0 for none.
    pub group: usize,
    /// Whether the activations come packed.
    pub packed: bool,
    /// Whether there is a bias.
    pub bias: bool,
    /// Which scales are inputs. With those of the rows, the activations are I8.
    pub scales: Scales,
}

impl Linear {
    /// The positions of its inputs, with the usual scales.
    pub const WEIGHTS: usize = 0;
    /// See [`Self::WEIGHTS`].
    pub const ACTIVATIONS: usize = 1;
    /// See [`Self::WEIGHTS`].
    pub const SCALES: usize = 2;
    /// See [`Self::WEIGHTS`].
    pub const BIAS: usize = 3;

    /// From F32 to F32, with a bias.
    pub fn new(shape: [usize; 3], group: usize) -> Self {
        Self { shape, group, packed: false, bias: true, scales: Scales::USUAL }
    }

    /// The same with weights of that format.
    #[must_use]
    pub fn with_format(self, format: WeightFormat) -> Self {
        Self { scales: Scales { format, ..self.scales }, ..self }
    }

    /// With random data.
    pub fn problem(self, rng: &mut Rng) -> Result<Problem, Refusal> {
        let [rows, k, n] = self.shape;
        let x = if self.packed {
            let packed = Packed { depth: k, rows };
            input(DType::I8, &packed.desc()?.shape(), |bytes| {
                let mut data: Vec<i8> =
                    random::quants(rng, rows * k).iter().map(|&quant| quant.max(-127)).collect();
                data.resize(packed.scales_offset(), 0);
                data.extend(bytemuck::cast_slice(&random::scales(rng, rows)));
                data.resize(bytes, 0);
                data
            })?
        } else if self.scales.rows {
            input(DType::I8, &[k, rows], |count| random::quants(rng, count))?
        } else {
            floats(rng, &[k, rows])?
        };
        let weights = match self.scales.format {
            WeightFormat::Int8 => input(DType::I8, &[k, n], |count| random::quants(rng, count))?,
            _ => input(DType::I8, &[k / 2, n], |count| random::values(count, || rng.u8(..)))?,
        };
        let mut inputs = vec![weights, x];
        for (_, count) in [(self.scales.rows, rows), (self.scales.weights, n)].into_iter().filter(|it| it.0) {
            inputs.push(input(DType::F32, &[count], |count| random::scales(rng, count))?);
        }
        if self.scales.format == WeightFormat::Codebook {
            // As in a checkpoint, the entries lie between -1 and 1, and the relative scales go from 32 to 128.
            let entry = |at| (at as f32 - 8.0 + rng.f32()) / 8.0;
            inputs.push(input(DType::F32, &[16], |count| (0..count).map(entry).collect::<Vec<_>>())?);
            inputs.push(input(DType::F8_E4M3, &[k / GROUP, n], |count| {
                random::values(count, || rng.u8(0x60..=0x70))
            })?);
        }
        if self.bias {
            inputs.push(floats(rng, &[n])?);
        }
        let group = (self.group != 0).then(|| Group::new(self.group)).transpose()?;
        Problem::new(self.scales.op(group), inputs, Some([k, rows, 1, 1]))
    }
}
