//! The exact INT8 matmul of ConvRot.

use std::borrow::Cow;

use super::convrot::{MAX_DEPTH, Packed, dequantize, quantized};
use super::four_bit::{self, Codebook, WeightFormat};
use super::*;

/// Which scales an INT8 layer takes as inputs. They follow its activations, in this order.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Scales {
    /// One for each row of activations, which are then plain I8 rows.
    pub rows: bool,
    /// One for each output. Without them, the weights count as they are.
    pub weights: bool,
    /// That of the weights, which may have a [`Codebook`] with relative scales.
    #[serde(default)]
    pub format: WeightFormat,
}

impl Default for Scales {
    fn default() -> Self {
        Self::USUAL
    }
}

impl Scales {
    /// Those of [`Op::MatMulInt8`].
    pub const USUAL: Self = Self { rows: false, weights: true, format: WeightFormat::Int8 };

    /// Those of an INT8 layer of any kind.
    pub fn of(op: Op) -> Self {
        match op {
            Op::MatMulInt8With { scales, .. } | Op::Int8Epilogue(Int8Epilogue { scales, .. }) => scales,
            _ => Self::USUAL,
        }
    }

    /// The INT8 layer that has them.
    pub fn op(self, group: Option<Group>) -> Op {
        if self == Self::USUAL {
            Op::MatMulInt8 { group }
        } else {
            Op::MatMulInt8With { group, scales: self }
        }
    }

    /// Names descriptions, addresses or data. This succeeds for the inputs of any [`Signature`] of the op.
    pub fn inputs<T: Copy>(self, inputs: &[T]) -> Result<MatMulInputs<T>, Refusal> {
        let has_codebook = self.format == WeightFormat::Codebook;
        let count = usize::from(self.rows) + usize::from(self.weights) + 2 * usize::from(has_codebook);
        if !(count + 2..=count + 3).contains(&inputs.len()) {
            return Err(Refusal::InputCount {
                expected: ["2 or 3", "3 or 4", "4 or 5", "5 or 6", "6 or 7"][count],
                found: inputs.len(),
            });
        }
        let mut rest = inputs[2..].iter().copied();
        let [row_scales, weight_scales, entries, relative_scales, bias] =
            [self.rows, self.weights, has_codebook, has_codebook, true]
                .map(|has| has.then(|| rest.next())?);
        let codebook = entries
            .zip(relative_scales)
            .map(|(entries, relative_scales)| Codebook { entries, relative_scales });
        Ok(MatMulInputs {
            weights: inputs[0],
            activations: inputs[1],
            row_scales,
            weight_scales,
            codebook,
            bias,
        })
    }
}

/// The inputs of an INT8 layer by name.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the ops document them")]
pub struct MatMulInputs<T> {
    pub weights: T,
    pub activations: T,
    pub row_scales: Option<T>,
    pub weight_scales: Option<T>,
    pub codebook: Option<Codebook<T>>,
    pub bias: Option<T>,
}

// | `matmul_int8` | weights, activations, weight scales, optionally a bias | `group`, the rotation group for F32 activations: 4, 16, 64 or 256. Omit it or pass 1 for no rotation |
pub(super) const CONSTRUCTORS: &[Constructor] =
    &[("matmul_int8", |p| Ok(Op::MatMulInt8 { group: p.optional("group")? }))];

/// Matrix `matrix` of `weights` times one row of activations. No matrix gives zeros.
pub(super) fn matvec(
    weights: Tensor<'_>,
    weight_scales: Option<Tensor<'_>>,
    matrix: Option<usize>,
    quants: &[i8],
    row_scale: f32,
) -> Vec<f32> {
    let n = weights.desc.shape()[1];
    let value = |row| {
        let pairs = weights.row_bytes(row).iter().zip(quants);
        // The limit on K rules out overflow. Wrapping arithmetic lets builds with overflow checks vectorize.
        let sum = pairs.fold(0_i32, |sum, (&w, &q)| sum.wrapping_add(i32::from(w as i8) * i32::from(q)));
        dequantize(sum, row_scale, weight_scales.map_or(1.0, |scales| scales.at(row)), None)
    };
    (0..n).map(|column| matrix.map_or(0.0, |matrix| value(matrix * n + column))).collect()
}

pub(super) struct MatMulInt8 {
    pub group: Option<Group>,
    pub scales: Scales,
}

impl MatMulInt8 {
    /// What gives each of the `m` rows of the output.
    pub fn reference_rows<'a>(
        &self,
        inputs: &[Tensor<'a>],
        m: usize,
    ) -> impl Fn(usize) -> Vec<f32> + use<'a> {
        let (group, inputs) = (self.group, self.scales.inputs(inputs).expect("the signature is valid"));
        let shape = [inputs.activations.desc.width(), inputs.weights.desc.rows()];
        let desc = TensorDesc::contiguous(DType::I8, &shape).expect("K is limited");
        let bytes = match self.scales.format {
            WeightFormat::Int8 => Cow::Borrowed(inputs.weights.bytes),
            _ => Cow::Owned(four_bit::expand(inputs.weights, inputs.codebook)),
        };
        move |row| {
            Self::reference_row(
                group,
                MatMulInputs { weights: Tensor { desc: &desc, bytes: &bytes }, ..inputs },
                m,
                row,
            )
        }
    }

    fn reference_row(
        group: Option<Group>,
        inputs: MatMulInputs<Tensor<'_>>,
        m: usize,
        row: usize,
    ) -> Vec<f32> {
        let MatMulInputs { weights, activations, row_scales, weight_scales, bias, .. } = inputs;
        let (quants, row_scale) = if activations.desc.dtype() == DType::I8 {
            let packed = Packed { depth: weights.desc.width(), rows: m };
            let scales = row_scales.unwrap_or_else(|| Tensor {
                bytes: &activations.bytes[packed.scales_offset()..],
                ..activations
            });
            (bytemuck::cast_slice(activations.row_bytes(row)).to_vec(), scales.at(row))
        } else {
            quantized(activations.row(row), group)
        };
        let biased = |(column, y): (usize, f32)| bias.map_or(y, |bias| y + bias.at::<f32>(column));
        matvec(weights, weight_scales, Some(0), &quants, row_scale)
            .into_iter()
            .enumerate()
            .map(biased)
            .collect()
    }
}

impl Definition for MatMulInt8 {
    fn properties(&self) -> Properties {
        Properties::new(if self.scales.format == WeightFormat::Int8 { "matmul_int8" } else { "matmul_int4" })
    }

    fn output(&self, inputs: &[TensorDesc], stated: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let MatMulInputs { weights, activations, row_scales, weight_scales, codebook, bias } =
            self.scales.inputs(inputs)?;
        let [row_bytes, n, ..] = weights.shape();
        weights
            .operand("the weights")
            .typed(&[DType::I8])?
            .shaped([row_bytes, n, 1, 1])?
            .contiguous()?
            .wide()?;
        let k = row_bytes.saturating_mul(self.scales.format.per_byte());
        Refusal::check_limit("the width of an INT8 row", k, MAX_DEPTH)?;
        self.scales.format.check(k, n, codebook)?;
        for (desc, name, count) in [
            (row_scales, "the row scales", activations.rows()),
            (weight_scales, "the weight scales", n),
            (bias, "the bias", n),
        ] {
            if let Some(desc) = desc {
                desc.operand(name).f32_vector(count)?;
            }
        }

        let types: &[_] = if self.scales.rows { &[DType::I8] } else { &[DType::F32, DType::I8] };
        let rule = activations.operand("the activations").typed(types)?.contiguous()?;
        let is_packed = activations.dtype() == DType::I8 && !self.scales.rows;
        let hidden_rows =
            Refusal::Layout { operand: "packed activations", required: "given with their row count" };
        let [_, rows, planes, volumes] =
            if is_packed { stated.ok_or(hidden_rows)? } else { activations.shape() };
        let output = TensorDesc::contiguous(DType::F32, &[n, rows, planes, volumes])?;
        if is_packed {
            rule.shaped(Packed { depth: k, rows: output.rows() }.desc()?.shape())?;
        } else {
            rule.shaped([k, rows, planes, volumes])?;
            self.group.map_or(Ok(()), |group| Refusal::check_width(k, group.size()))?;
        }
        Ok(output)
    }

    fn cost(&self, signature: &Signature) -> Cost {
        Cost::matmul(signature, signature.output().values(), signature.inputs()[1].width())
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        Reference::rows(output, inputs[1].desc.width(), self.reference_rows(inputs, output.rows()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_matmul_refuses_operands_that_do_not_fit() {
        let desc = |dtype, shape: &[usize]| TensorDesc::contiguous(dtype, shape).unwrap();
        let check = |group: usize, k: usize, activations: TensorDesc, scales: usize| {
            let inputs = vec![desc(DType::I8, &[k, 5]), activations, desc(DType::F32, &[1, scales])];
            let op = Op::MatMulInt8 { group: Group::new(group).ok() };
            Signature::new(op, inputs, desc(DType::F32, &[5, 3])).map(drop).map_err(|why| why.to_string())
        };
        assert_eq!(check(16, 48, desc(DType::F32, &[48, 3]), 5), Ok(()));
        assert_eq!(check(256, 48, desc(DType::I8, &[48, 5]), 5), Ok(()));
        for (refused, cause) in [
            (check(64, 48, desc(DType::F32, &[48, 3]), 5), "no multiple of the group size 64"),
            (
                check(16, 48, desc(DType::I8, &[48, 4]), 5),
                "the activations must have the shape [48, 5, 1, 1]",
            ),
            (check(16, 48, desc(DType::F16, &[48, 3]), 5), "cannot have the type f16"),
            (check(16, 48, desc(DType::F32, &[48, 4]), 5), "the result must have the shape"),
            (check(16, 48, desc(DType::F32, &[48, 3]), 1), "the weight scales"),
            (check(16, 1 << 17, desc(DType::F32, &[1 << 17, 3]), 5), "the limit is 131071"),
        ] {
            assert!(refused.as_ref().is_err_and(|why| why.contains(cause)), "{refused:?} lacks {cause}");
        }
    }
}
