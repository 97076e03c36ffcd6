//! A node with its data, and the makers of random ones.

use bytemuck::Pod;
use fastrand::Rng;
use gyre_ops::convrot::{Packed, Scales};
use gyre_ops::w4a8::{Inputs, MAX_ZERO_POINT};
use gyre_ops::{DType, Group, Op, Refusal, Signature, TensorDesc, W4a8};
use half::f16;

use crate::random;

/// A signature, and the bytes of each input.
#[derive(Clone)]
pub struct Problem {
    /// What to compute.
    pub signature: Signature,
    /// In the signature's order.
    pub inputs: Vec<Vec<u8>>,
}

/// An input's description and bytes.
pub(crate) type Input = (TensorDesc, Vec<u8>);

pub(crate) fn input<T: Pod>(
    dtype: DType,
    shape: &[usize],
    data: impl FnOnce(usize) -> Vec<T>,
) -> Result<Input, Refusal> {
    let desc = TensorDesc::contiguous(dtype, shape)?;
    Ok((desc, bytemuck::cast_slice(&data(desc.span() / size_of::<T>())).to_vec()))
}

fn activations(rng: &mut Rng, shape: &[usize]) -> Result<Input, Refusal> {
    input(DType::F32, shape, |count| random::activations(rng, count))
}

impl Problem {
    pub(crate) fn new(op: Op, inputs: Vec<Input>, unpacked: Option<[usize; 4]>) -> Result<Self, Refusal> {
        let (descs, inputs): (Vec<_>, _) = inputs.into_iter().unzip();
        let output = op.output(&descs, unpacked)?;
        Ok(Self { signature: Signature::new(op, descs, output)?, inputs })
    }

    /// Packs `rows` rows of `depth` values.
    pub fn quantize(rng: &mut Rng, rows: usize, depth: usize, group: usize) -> Result<Self, Refusal> {
        Self::new(
            Op::QuantizeConvRot { group: Group::new(group)? },
            vec![activations(rng, &[depth, rows])?],
            None,
        )
    }

    /// Input `index` as values.
    pub fn values<T: Pod>(&self, index: usize) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.inputs[index])
    }

    /// Changes the values of input `index`.
    pub fn edited<T: Pod>(mut self, index: usize, edit: impl FnOnce(&mut [T])) -> Self {
        let mut values = self.values(index);
        edit(&mut values);
        self.inputs[index].copy_from_slice(bytemuck::cast_slice(&values));
        self
    }

    /// Moves an operand `offset` bytes off its alignment. The output counts as the one after the last input.
    pub fn misaligned(self, operand: usize, offset: usize) -> Result<Self, Refusal> {
        let mut descs = [self.signature.inputs(), &[*self.signature.output()]].concat();
        let moved = descs[operand];
        descs[operand] = TensorDesc::strided(moved.dtype(), moved.shape(), moved.strides(), offset)?;
        let output = descs.pop().expect("the output was added");
        Ok(Self { signature: Signature::new(self.signature.op(), descs, output)?, ..self })
    }

    /// The inputs, as the reference takes them.
    pub fn input_slices(&self) -> Vec<&[u8]> {
        self.inputs.iter().map(Vec::as_slice).collect()
    }
}

/// An INT8 ConvRot linear layer.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    /// Rows, inputs and outputs.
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
    pub const BIAS: usize = 3;

    /// From F32 to F32, with a bias.
    pub fn new(shape: [usize; 3], group: usize) -> Self {
        Self { shape, group, packed: false, bias: true, scales: Scales::USUAL }
    }

    /// With random data.
    pub fn problem(self, rng: &mut Rng) -> Result<Problem, Refusal> {
        let [rows, depth, columns] = self.shape;
        let x = if self.packed {
            let packed = Packed { depth, rows };
            input(DType::I8, &packed.desc()?.shape(), |bytes| {
                let mut data: Vec<i8> =
                    random::codes(rng, rows * depth).iter().map(|&code| code.max(-127)).collect();
                data.resize(packed.scales_offset(), 0);
                data.extend(bytemuck::cast_slice(&random::scales(rng, rows)));
                data.resize(bytes, 0);
                data
            })?
        } else if self.scales.rows {
            input(DType::I8, &[depth, rows], |count| random::codes(rng, count))?
        } else {
            activations(rng, &[depth, rows])?
        };
        let weights = input(DType::I8, &[depth, columns], |count| random::codes(rng, count))?;
        let mut inputs = vec![weights, x];
        for (_, count) in
            [(self.scales.rows, rows), (self.scales.weights, columns)].into_iter().filter(|it| it.0)
        {
            inputs.push(input(DType::F32, &[count], |count| random::scales(rng, count))?);
        }
        if self.bias {
            inputs.push(activations(rng, &[columns])?);
        }
        let group = (self.group != 0).then(|| Group::new(self.group)).transpose()?;
        Problem::new(self.scales.op(group), inputs, Some([depth, rows, 1, 1]))
    }
}

/// How the tokens of a W4A8 layer choose experts.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    /// How many there are.
    pub count: usize,
    /// How many each token uses.
    pub used: usize,
    /// Whether a token's experts all read one row.
    pub share_input: bool,
}

/// A grouped W4A8 layer.
#[derive(Clone, Copy, Debug)]
pub struct W4a8Layer {
    /// Rows or tokens, inputs and outputs.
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
        let Self { shape: [rows, depth, columns], group, zero_points, bias, experts, .. } = self;
        let matrices = experts.map_or(1, |experts| experts.count);
        let per_group = [depth / group, columns, matrices];
        let mut scale = || (0.005 + 0.01 * rng.f32()) * if rng.u8(..4) == 0 { -1.0 } else { 1.0 };
        let inputs = Inputs {
            scales: match self.scale_type {
                DType::F16 => {
                    input(DType::F16, &per_group, |count| random::values(count, || f16::from_f32(scale())))?
                }
                other => input(other, &per_group, |count| random::values(count, scale))?,
            },
            codes: input(DType::U8, &[depth / 2, columns, matrices], |count| {
                random::values(count, || rng.u8(..))
            })?,
            activations: match experts {
                Some(experts) => {
                    activations(rng, &[depth, if experts.share_input { 1 } else { experts.used }, rows])?
                }
                None => activations(rng, &[depth, rows])?,
            },
            zero_points: zero_points
                .then(|| {
                    input(DType::U8, &per_group, |count| {
                        random::values(count, || rng.u8(..=MAX_ZERO_POINT + 1))
                    })
                })
                .transpose()?,
            bias: bias.then(|| activations(rng, &[columns, matrices])).transpose()?,
            expert_ids: experts
                .map(|experts| {
                    input(DType::I32, &[experts.used, rows], |count| {
                        random::values(count, || rng.u32(..matrices as u32))
                    })
                })
                .transpose()?,
        };
        Problem::new(
            Op::W4a8(W4a8 { group, zero_points, bias, experts: experts.is_some() }),
            inputs.into_vec(),
            None,
        )
    }
}
