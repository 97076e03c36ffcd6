//! Random problems for fused linear layers.

use gyre_ops::linear::{Clamp, Epilogue};
use gyre_ops::{Linear, convrot};

use super::matmul::{activations, may_dequantize};
use super::*;

/// Large enough to change every result.
const EPSILON: f32 = 0.01;

/// One use of [`Op::Linear`].
#[derive(Clone, Debug)]
pub struct FusedLayer {
    /// Rows of activations, or tokens with experts.
    pub m: usize,
    /// The width of the activations.
    pub k: usize,
    /// The type and N of each matrix. I8 stands for ConvRot with the largest group, and mixes with no other type.
    pub matrices: Vec<(DType, usize)>,
    /// What follows the matmuls.
    pub epilogue: Epilogue,
    /// Whether its SwiGLU is clamped, so that some values of gate and of up are cut and most are not.
    pub is_clamped: bool,
    /// Whether there is a norm.
    pub norm: bool,
    /// Whether there are biases.
    pub bias: bool,
    /// None for a dense layer.
    pub experts: Option<Experts>,
}

impl FusedLayer {
    /// As a transformer has it: without biases, and with a norm if there are several matrices.
    pub fn new(m: usize, k: usize, matrices: &[(DType, usize)], epilogue: Epilogue) -> Self {
        let norm = matrices.len() > 1;
        Self {
            m,
            k,
            matrices: matrices.to_vec(),
            epilogue,
            is_clamped: false,
            norm,
            bias: false,
            experts: None,
        }
    }

    /// The matmuls of one of Llama-3-8B's layers. Its values and its last matmul have the `finer` type.
    pub fn llama(tokens: usize, dtype: DType, finer: DType) -> Vec<Self> {
        vec![
            Self::new(tokens, 4096, &[(dtype, 4096), (dtype, 1024), (finer, 1024)], Epilogue::Stacked(3)),
            Self::new(tokens, 4096, &[(dtype, 4096)], Epilogue::Residual),
            Self::new(tokens, 4096, &[(dtype, 14336); 2], Epilogue::Gated(Unary::Silu)),
            Self::new(tokens, 14336, &[(finer, 4096)], Epilogue::Residual),
        ]
    }

    /// The same with a norm.
    pub fn with_norm(self) -> Self {
        Self { norm: true, ..self }
    }

    /// With random data, whose activations lose nothing to a device's rounding, whether before the norm or after.
    pub fn problem(&self, rng: &mut Rng) -> Result<Problem, Refusal> {
        let &Self { m, k, epilogue, bias, experts, .. } = self;
        let (count, used) = experts.map_or((1, 1), |experts| (experts.count, experts.used));
        let group = Group::largest_dividing(k).filter(|_| self.matrices[0].0 == DType::I8);
        let matrix = |&(dtype, n)| match group {
            Some(_) => input(dtype, &[k, n, count], |count| random::quants(rng, count)),
            None => weights(rng, dtype, &[k, n, count], may_dequantize(dtype, m, experts.is_some())),
        };
        let mut inputs = self.matrices.iter().map(matrix).collect::<Result<Vec<_>, _>>()?;
        let shape = Experts::activations(experts, m, k);
        // Activations that suit 16-bit weights suit every GGUF type.
        let (desc, bytes) = if group.is_some() {
            floats(rng, &shape)?
        } else {
            activations(rng, DType::F32, DType::F16, &shape)?
        };
        let mut x: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes);
        let factors = self.norm.then(|| match group {
            Some(group) => prepare_for_rotated_norm(rng, &mut x, k, group),
            None => prepare_for_norm(rng, &mut x, k),
        });
        inputs.push((desc, bytemuck::cast_slice(&x).to_vec()));
        inputs.extend(factors.map(|factors| input(DType::F32, &[k], |_| factors)).transpose()?);
        for &(_, n) in self.matrices.iter().filter(|_| bias) {
            inputs.push(floats(rng, &[n, count])?);
        }
        if epilogue == Epilogue::Residual {
            inputs.push(floats(rng, &[self.matrices[0].1, m])?);
        }
        inputs.extend(experts.map(|_| indices(rng, count, &[used, m])).transpose()?);
        for &(_, n) in self.matrices.iter().filter(|_| group.is_some()) {
            // Results near 1 reach the curved part of a GLU, and do not hide a bias or a residual.
            let scale = |scale: f32| 3.0 * scale / (k as f32).sqrt();
            inputs.push(input(DType::F32, &[n, count], |all| {
                random::scales(rng, all).into_iter().map(scale).collect()
            })?);
        }
        let norm = self.norm.then_some(EPSILON);
        let layer = Linear { norm, bias, epilogue, clamp: None, experts: experts.is_some(), convrot: group };
        // Fusion leaves such a layer as the matmul that it is.
        let unfused =
            group.map(|group| Op::MatMulIdInt8 { group }).filter(|&op| Linear::of_matmul(op) == Some(layer));
        if !self.is_clamped {
            return Problem::new(unfused.unwrap_or(Op::Linear(layer)), inputs, None);
        }
        let plain = Problem::new(Op::Linear(layer), inputs.clone(), None)?;
        let products = gyre_ops::reference::row(&plain.signature, &plain.input_slices(), 0);
        let limit = 0.5 * products.into_iter().map(f32::abs).fold(0.0, f32::max).sqrt();
        let clamp = Some(Clamp { sharpness: 1.702, limit, offset: 1.0 });
        Problem::new(Op::Linear(Linear { clamp, ..layer }), inputs, None)
    }
}

/// Returns a norm's weights, and changes `x` so that after the norm and the rotation each row is close to its quants
/// times a scale. The last bits of the norm then move no quant.
fn prepare_for_rotated_norm(rng: &mut Rng, x: &mut [f32], k: usize, group: Group) -> Vec<f32> {
    let (factors, mut quants) = (random::values(k, || [0.5, 1.0, 2.0, -1.0][rng.usize(..4)]), vec![0; k]);
    for row in x.chunks_exact_mut(k) {
        let scale = convrot::quantize(row, &mut quants);
        row.iter_mut().zip(&quants).for_each(|(value, &quant)| *value = f32::from(quant) * scale);
        convrot::rotate(row, group);
        row.iter_mut().zip(&factors).for_each(|(value, factor)| *value /= factor);
    }
    factors
}

/// Returns a norm's weights, and changes `x` so that the norm gives its old rows times powers of two. The first
/// weight is zero, which frees the first value of each row to bring its mean square to a power of four.
fn prepare_for_norm(rng: &mut Rng, x: &mut [f32], k: usize) -> Vec<f32> {
    let mut factors = random::values(k, || [0.5, 1.0, 2.0, -1.0][rng.usize(..4)]);
    for row in x.chunks_exact_mut(k) {
        // The first block must still reach its largest quant.
        row[1] = row[..32.min(k)].iter().fold(0.0, |largest, value| value.abs().max(largest));
        row.iter_mut().zip(&factors).for_each(|(value, factor)| *value /= factor);
        let squares: f64 = row[1..].iter().map(|&value| f64::from(value).powi(2)).sum();
        let mean = squares / k as f64 + f64::from(EPSILON);
        let wanted = 4.0_f64.powf(mean.log(4.0).ceil() + f64::from(rng.u8(..3)));
        row[0] = ((wanted - mean) * k as f64).sqrt() as f32;
    }
    factors[0] = 0.0;
    factors
}
