//! A linear layer fused with what surrounds it in a transformer block.

use crate::{DType, Op, Refusal, Signature, TensorDesc, Unary, matmul};

/// What becomes of the products of a [`Linear`], which also says how many matrices it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Epilogue {
    /// One matrix, giving `[N, R]`.
    Single,
    /// One matrix, to whose product an F32 `[N, R]` with contiguous rows is added. The output may be that input.
    Residual,
    /// Two matrices of one shape, gate then up, giving `f(gate) * up` as `[N, R]`.
    Gated(Unary),
    /// Two or three matrices. The output is flat: each product is a contiguous `[Ni, R]` after the one before.
    Stacked(u8),
}

/// One to three products of the same F32 activations `[K, R]`, each with weights `[K, Ni]` of its own type.
///
/// It means what its parts mean, one after another: the RMS norm, the product with the norm's weights,
/// [`Op::MatMul`] or [`Op::MatMulId`], the sum with the bias, and the [`Epilogue`]. [`Inputs`] has the operands in order.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Linear {
    /// The epsilon of an RMS norm that the activations get first. F32 weights `[K]` then multiply them.
    pub norm: Option<f32>,
    /// Whether every matrix has F32 biases `[Ni]`.
    pub bias: bool,
    /// What becomes of the products.
    #[serde(rename = "join")]
    pub epilogue: Epilogue,
    /// Whether the products are those of [`Op::MatMulId`]: weights `[K, N, E]`, activations `[K, I, T]` and ids
    /// `[U, T]` give `[N, U, T]`. The join is then single or gated, and there are no biases.
    pub experts: bool,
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
}

impl Linear {
    /// The most matrices that a layer has.
    pub const MAX_MATRICES: usize = 3;
    /// The layer that is [`Op::MatMul`] of one matrix, with the same inputs.
    pub const PLAIN: Self = Self { norm: None, bias: false, epilogue: Epilogue::Single, experts: false };

    /// How many matrices it has.
    pub fn matrices(&self) -> usize {
        match self.epilogue {
            Epilogue::Single | Epilogue::Residual => 1,
            Epilogue::Gated(_) => 2,
            Epilogue::Stacked(count) => count.into(),
        }
    }

    /// Where the residual is among the inputs.
    pub(crate) fn residual_index(&self) -> Option<usize> {
        (self.epilogue == Epilogue::Residual)
            .then(|| 2 + usize::from(self.norm.is_some()) + usize::from(self.bias))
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
        };
        if rest.is_empty() { Ok(named) } else { Err(miscounted()) }
    }

    /// The [`Op::MatMul`] or [`Op::MatMulId`] of matrix `matrix` alone.
    pub fn product(&self, inputs: &[TensorDesc], matrix: usize) -> Result<Signature, Refusal> {
        let Inputs { weights, activations, expert_ids, .. } = self.inputs(inputs)?;
        let op = if self.experts { Op::MatMulId } else { Op::MatMul };
        let operands: Vec<_> =
            [&weights[matrix], activations].into_iter().chain(expert_ids).copied().collect();
        let output = op.output(&operands, None)?;
        Signature::new(op, operands, output)
    }

    pub(crate) fn output(&self, inputs: &[TensorDesc]) -> Result<TensorDesc, Refusal> {
        let stacked = matches!(self.epilogue, Epilogue::Stacked(_));
        if stacked && !(2..=Self::MAX_MATRICES).contains(&self.matrices()) {
            return Err(Refusal::Layout { operand: "stacked weights", required: "two or three matrices" });
        }
        if self.experts && (stacked || self.bias || self.epilogue == Epilogue::Residual) {
            return Err(Refusal::Layout { operand: "experts", required: "single or gated, without biases" });
        }
        let Inputs { weights, activations, norm_weights, biases, residual, expert_ids } =
            self.inputs(inputs)?;
        let [depth, rows, ..] = activations.shape();
        let vector = |desc: &TensorDesc, name, width| {
            desc.operand(name).typed(&[DType::F32])?.contiguous()?.shaped([width, 1, 1, 1]).map(drop)
        };
        norm_weights.map(|desc| vector(desc, "the norm's weights", depth)).transpose()?;
        let product = |&weights: &TensorDesc| match expert_ids {
            Some(&ids) => matmul::experts_output(&[weights, *activations, ids]),
            None => {
                activations.operand("the activations").typed(&[DType::F32])?.shaped([depth, rows, 1, 1])?;
                weights.operand("the weights").shaped([depth, weights.shape()[1], 1, 1])?;
                matmul::output(&[weights, *activations])
            }
        };
        let products = weights.iter().map(product).collect::<Result<Vec<_>, _>>()?;
        for (bias, product) in biases.iter().zip(&products) {
            vector(bias, "the biases", product.width())?;
        }
        if let Some(residual) = residual {
            let rule = residual.operand("the residual").typed(&[DType::F32])?.contiguous_rows()?;
            rule.shaped(products[0].shape())?;
        }
        if let Epilogue::Gated(_) = self.epilogue {
            weights[1].operand("the second weights").shaped(weights[0].shape())?;
        }
        if !stacked {
            return Ok(products[0]);
        }
        // Each product's bytes fit an `isize`, so the count of three products' values fits too.
        TensorDesc::contiguous(DType::F32, &[products.iter().map(TensorDesc::values).sum()])
    }
}
