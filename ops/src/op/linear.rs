//! A linear layer fused with the norm before it and its epilogue, as a transformer block has them.

use super::reference::Rows;
use super::*;

/// What a [`Linear`] does after its matmuls, which also says how many matrices it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Epilogue {
    /// One matrix, giving `[N, M]`.
    Single,
    /// One matrix, to whose result an F32 `[N, M]` with contiguous rows is added. The output may be that input.
    Residual,
    /// Two matrices of one shape, gate then up, giving `f(gate) * up` as `[N, M]`.
    Gated(Unary),
    /// Two or three matrices. The output is flat: each result is a contiguous `[Ni, M]` after the one before.
    Stacked(u8),
}

/// The parameters of a [`Function::ClampedSwiGlu`] that takes the place of a layer's plain SwiGLU.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs, reason = "that function describes them")]
pub struct Clamp {
    pub sharpness: f32,
    pub limit: f32,
    pub offset: f32,
}

/// One to three matmuls of the same F32 activations `[K, M]`, each with weights `[K, Ni]` of its own type.
///
/// It means what its parts mean, one after another: the RMS norm, multiplying by the norm's weights,
/// each [matmul](Self::matmul), adding the bias, and the [`Epilogue`]. [`Inputs`] has the operands in order.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Linear {
    /// The epsilon of an RMS norm that the activations get first. F32 weights `[K]` then multiply them.
    pub norm: Option<f32>,
    /// Whether every matrix has F32 biases `[Ni]`, or with experts `[N, E]` as [`Op::AddRows`] takes them.
    pub bias: bool,
    /// What follows the matmuls.
    #[serde(rename = "join")]
    pub epilogue: Epilogue,
    /// Needs an epilogue gated by SiLU, and no ConvRot.
    pub clamp: Option<Clamp>,
    /// Whether the matmuls are those of [`Op::MatMulId`]: weights `[K, N, E]`, activations `[K, I, T]` and ids
    /// `[U, T]` give `[N, U, T]`. The epilogue is then single or gated, and ConvRot has no biases.
    pub experts: bool,
    /// The rotation, if the matmuls are those of INT8 ConvRot. Every matrix is then I8, and has scales.
    pub convrot: Option<Group>,
}

/// The operands of a [`Linear`] by name, in the order in which it takes them.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a, T> {
    /// One for each matrix.
    pub weights: &'a [T],
    /// What all the matrices multiply.
    pub activations: &'a T,
    /// With a norm.
    pub norm_weights: Option<&'a T>,
    /// One for each matrix, or none.
    pub biases: &'a [T],
    /// With [`Epilogue::Residual`].
    pub residual: Option<&'a T>,
    /// In the expert form.
    pub expert_ids: Option<&'a T>,
    /// With ConvRot, one for each matrix.
    pub scales: &'a [T],
}

impl Linear {
    /// The most matrices that a layer has.
    pub const MAX_MATRICES: usize = 3;
    /// The layer that is [`Op::MatMul`] of one matrix, with the same inputs.
    pub const PLAIN: Self = Self {
        norm: None,
        bias: false,
        epilogue: Epilogue::Single,
        clamp: None,
        experts: false,
        convrot: None,
    };

    /// The layer that is the matmul `op` alone, if a layer can have that op. It has the same inputs, but for the
    /// optional bias of [`Op::MatMulInt8`].
    pub fn of_matmul(op: Op) -> Option<Self> {
        let (experts, convrot) = match op {
            Op::MatMul => (false, None),
            Op::MatMulId => (true, None),
            Op::MatMulInt8 { group: Some(group) } => (false, Some(group)),
            Op::MatMulIdInt8 { group } => (true, Some(group)),
            _ => return None,
        };
        Some(Self { experts, convrot, ..Self::PLAIN })
    }

    /// How many matrices it has.
    pub fn matrices(&self) -> usize {
        match self.epilogue {
            Epilogue::Single | Epilogue::Residual => 1,
            Epilogue::Gated(_) => 2,
            Epilogue::Stacked(count) => count.into(),
        }
    }

    /// Names descriptions, addresses or anything else that there is one of for each input.
    pub fn inputs<'a, T>(&self, inputs: &'a [T]) -> Result<Inputs<'a, T>, Refusal> {
        let miscounted =
            || Refusal::InputCount { expected: "as many as the layer has parts", found: inputs.len() };
        let mut rest = inputs;
        let mut take = |count: usize| rest.split_off(..count).ok_or_else(miscounted);
        let named = Inputs {
            weights: take(self.matrices())?,
            activations: &take(1)?[0],
            norm_weights: take(self.norm.is_some().into())?.first(),
            biases: take(if self.bias { self.matrices() } else { 0 })?,
            residual: take((self.epilogue == Epilogue::Residual).into())?.first(),
            expert_ids: take(self.experts.into())?.first(),
            scales: take(if self.convrot.is_some() { self.matrices() } else { 0 })?,
        };
        if rest.is_empty() { Ok(named) } else { Err(miscounted()) }
    }

    /// The matmul of matrix `matrix` alone.
    pub fn matmul(&self, inputs: &[TensorDesc], matrix: usize) -> Result<Signature, Refusal> {
        let Inputs { weights, activations, expert_ids, scales, .. } = self.inputs(inputs)?;
        let op = match (self.experts, self.convrot) {
            (false, None) => Op::MatMul,
            (true, None) => Op::MatMulId,
            (false, group) => Op::MatMulInt8 { group },
            (true, Some(group)) => Op::MatMulIdInt8 { group },
        };
        let operands = [Some(&weights[matrix]), Some(activations), expert_ids, scales.get(matrix)];
        Signature::with_outputs(op, operands.into_iter().flatten().copied().collect(), &[])
    }

    /// Row `row` of the matmul with matrix `matrix`, after the norm and with the bias.
    fn matmul_row(&self, inputs: &Inputs<'_, Tensor<'_>>, matrix: usize, row: usize) -> Vec<f32> {
        let (weights, activations) = (inputs.weights[matrix], inputs.activations);
        let (expert, source) = inputs.expert_ids.map_or((Some(0), row), |ids| {
            let expert = matmul::index_below(weights.desc.shape()[2], ids.desc, ids.bytes, row);
            (expert, matmul::expert_input(activations.desc, ids.desc, row))
        });
        let x =
            reduce::weighted_rms_norm(activations.row(source), self.norm.zip(inputs.norm_weights.copied()));
        let y = if self.convrot.is_some() {
            let (quants, scale) = convrot::quantized(x, self.convrot);
            matmul_int8::matvec(weights, Some(inputs.scales[matrix]), expert, &quants, scale)
        } else {
            matmul::matvec(weights, expert, &x)
        };
        match inputs.biases.get(matrix).zip(expert) {
            Some((bias, expert)) => Function::Add.apply_to_rows(&y, &bias.row(expert)),
            None => y,
        }
    }
}

impl Definition for Linear {
    fn properties(&self) -> Properties {
        let residual = 2 + usize::from(self.norm.is_some()) + usize::from(self.bias);
        let tolerance = match self.epilogue {
            // The errors of gate and up meet in one value.
            Epilogue::Gated(_) => Some(2.0 * F32_ACCUMULATION),
            _ if self.convrot.is_some() && self.norm.is_none() => None,
            _ => Some(F32_ACCUMULATION),
        };
        Properties::new("linear")
            .in_place(residual..residual + usize::from(self.epilogue == Epilogue::Residual))
            .tolerance(tolerance)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let stacked = matches!(self.epilogue, Epilogue::Stacked(_));
        let has_count = !stacked || (2..=Self::MAX_MATRICES).contains(&self.matrices());
        Refusal::check_layout(has_count, "stacked weights", "two or three matrices")?;
        let is_int8 = self.convrot.is_some();
        let needs_dense = stacked || self.bias && is_int8 || self.epilogue == Epilogue::Residual;
        Refusal::check_layout(
            !(self.experts && needs_dense),
            "experts",
            "single or gated, and if INT8 without biases",
        )?;
        let may_clamp = self.epilogue == Epilogue::Gated(Unary::Silu) && !is_int8;
        Refusal::check_layout(
            may_clamp || self.clamp.is_none(),
            "clamped layers",
            "gated by SiLU, and not INT8",
        )?;
        let Inputs { weights, activations, norm_weights, biases, residual, .. } = self.inputs(inputs)?;
        let [k, m, ..] = activations.shape();
        let table = |desc: &TensorDesc, name, width, rows| {
            desc.operand(name).typed(&[DType::F32])?.contiguous()?.shaped([width, rows, 1, 1]).map(drop)
        };
        norm_weights.map(|desc| table(desc, "the norm's weights", k, 1)).transpose()?;
        let matmul = |(matrix, weights): (usize, &TensorDesc)| {
            if !self.experts {
                activations.operand("the activations").typed(&[DType::F32])?.shaped([k, m, 1, 1])?;
                weights.operand("the weights").shaped([k, weights.shape()[1], 1, 1])?;
            }
            self.matmul(inputs, matrix).map(|matmul| *matmul.output())
        };
        let results = weights.iter().enumerate().map(matmul).collect::<Result<Vec<_>, _>>()?;
        for (bias, weights) in biases.iter().zip(weights) {
            table(bias, "the biases", weights.shape()[1], weights.shape()[2])?;
        }
        if let Some(residual) = residual {
            let rule = residual.operand("the residual").typed(&[DType::F32])?.contiguous_rows()?;
            rule.shaped(results[0].shape())?;
        }
        if let Epilogue::Gated(_) = self.epilogue {
            weights[1].operand("the second weights").shaped(weights[0].shape())?;
        }
        if !stacked {
            return Ok(results[0]);
        }
        // Each result's bytes fit an `isize`, so the number of values in three of them fits too.
        TensorDesc::contiguous(DType::F32, &[results.iter().map(TensorDesc::values).sum()])
    }

    fn cost(&self, signature: &Signature) -> Cost {
        let (weights, rest) = signature.inputs().split_at(self.matrices());
        let m = if self.experts { signature.output().rows() } else { rest[0].rows() };
        let n: usize = weights.iter().map(|it| it.shape()[1]).sum();
        let dense = Cost::matmul(signature, m * n, weights[0].width());
        if self.experts { dense.without_idle_experts(weights, m) } else { dense }
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let inputs = self.inputs(inputs).expect("the signature is valid");
        let [k, m, ..] = inputs.activations.desc.shape();
        let matmul = move |matrix, row| self.matmul_row(&inputs, matrix, row);
        if let Epilogue::Stacked(_) = self.epilogue {
            let mut offset = 0;
            let parts = inputs.weights.iter().enumerate().map(|(matrix, weights)| {
                let desc = TensorDesc::contiguous(DType::F32, &[weights.desc.rows(), m])
                    .expect("it is a part of the output");
                let work = weights.desc.values() * self.matrices();
                let part = Rows { desc, offset, work, row: Box::new(move |row| matmul(matrix, row)) };
                offset += desc.span();
                part
            });
            return Reference::Rows(parts.filter(|part| !part.desc.is_empty()).collect());
        }
        Reference::rows(output, k, move |row| match (self.epilogue, inputs.residual) {
            (Epilogue::Gated(function), _) => {
                let clamped =
                    |Clamp { sharpness, limit, offset }| Function::ClampedSwiGlu { sharpness, limit, offset };
                self.clamp
                    .map_or(Function::Gated(function), clamped)
                    .apply_to_rows(&matmul(0, row), &matmul(1, row))
            }
            (_, Some(residual)) => Function::Add.apply_to_rows(&matmul(0, row), &residual.row(row)),
            (_, None) => matmul(0, row),
        })
    }
}
