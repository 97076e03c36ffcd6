//! The [`Function`]s whose result depends on a value's position: ranges, triangles and updates of a view.

use std::ops::RangeInclusive;

use super::*;
use crate::tensor::TensorMut;

impl Function {
    /// Whether it depends only on the values that it is given, and not on their position.
    #[doc(hidden)]
    pub fn is_pointwise(self) -> bool {
        !matches!(self, Self::Arange { .. } | Self::Set { .. } | Self::Acc { .. }) && self.band().is_none()
    }

    /// If it zeroes a matrix outside a band, the values of `column - row` within that band.
    #[doc(hidden)]
    pub fn band(self) -> Option<RangeInclusive<i32>> {
        match self {
            Self::Triangle { upper: true, diagonal } => Some(i32::from(!diagonal)..=i32::MAX),
            Self::Triangle { upper: false, diagonal } => Some(-i32::MAX..=-i32::from(!diagonal)),
            Self::Diagonal => Some(0..=0),
            _ => None,
        }
    }

    /// If it updates a view of its first input, that view and its offset.
    pub(in crate::op) fn view(self, inputs: &[TensorDesc]) -> Result<Option<(TensorDesc, usize)>, Refusal> {
        let (Self::Set { offset, strides } | Self::Acc { offset, strides }) = self else { return Ok(None) };
        let ([x, y], [row, plane, volume]) = (exactly(inputs)?, strides);
        let view =
            TensorDesc::strided(x.dtype(), y.shape(), [x.dtype().block_bytes(), row, plane, volume], offset)?;
        view.operand("the view").distinct()?;
        Refusal::check_layout(
            offset.saturating_add(view.span()) <= x.span(),
            "the view",
            "within its tensor",
        )?;
        Ok(Some((view, offset)))
    }
}

pub(super) fn properties(function: Function) -> Properties {
    let in_place = if matches!(function, Function::Arange { .. } | Function::Diagonal) { 0..0 } else { 0..1 };
    Properties::new(function.name()).in_place(in_place)
}

pub(super) fn output(function: Function, inputs: &[TensorDesc]) -> Result<TensorDesc, Refusal> {
    if let Function::Arange { count, .. } = function {
        let [] = exactly(inputs)?;
        return TensorDesc::contiguous(DType::F32, &[count]);
    }
    if function.band().is_some() {
        let [x] = exactly(inputs)?;
        let [width, _, planes, volumes] = x.shape();
        let rows = if function == Function::Diagonal { 1 } else { width };
        x.operand("the input").typed(DType::FLOATS)?.shaped([width, rows, planes, volumes])?;
        Refusal::check_limit("the width", width, i32::MAX as usize)?;
        return TensorDesc::contiguous(x.dtype(), &[width, width, planes, volumes]);
    }
    let [x, y] = exactly(inputs)?;
    let is_moved = matches!(function, Function::Set { .. }) && x.dtype() == DType::I32;
    x.operand("the input").typed(if is_moved { &[DType::I32] } else { DType::FLOATS })?.contiguous()?;
    y.operand("the update").typed(&[x.dtype()])?;
    function.view(inputs)?;
    TensorDesc::contiguous(x.dtype(), &x.shape())
}

pub(super) fn reference<'a>(
    function: Function,
    inputs: &'a [Tensor<'a>],
    output: TensorDesc,
) -> Reference<'a> {
    if let Function::Arange { start, step, count } = function {
        return Reference::rows(output, 1, move |_| (0..count).map(|at| at as f32 * step + start).collect());
    }
    let x = inputs[0];
    if let Some(band) = function.band() {
        return Reference::rows(output, Reference::MEMORY_BOUND, move |row| {
            let coordinates = output.coordinates(row);
            let values = (-(coordinates[0] as i32)..).zip(x.row(x.desc.broadcast_row(coordinates)));
            values.map(|(distance, value)| if band.contains(&distance) { value } else { 0.0 }).collect()
        });
    }
    let y = inputs[1];
    let (view, offset) = function.view(&[*x.desc, *y.desc]).ok().flatten().expect("the signature is valid");
    Reference::whole(move |outputs| {
        outputs[0].bytes[..output.span()].copy_from_slice(&x.bytes[..output.span()]);
        let old = Tensor { desc: &view, bytes: &x.bytes[offset..] };
        let mut new = TensorMut { desc: &view, bytes: &mut outputs[0].bytes[offset..] };
        for row in (0..view.rows()).filter(|_| !view.is_empty()) {
            match function {
                Function::Set { .. } => new.scatter(row, &y.gather(row)),
                _ => new.set_row(row, &Function::Add.apply_to_rows(&old.row(row), &y.row(row))),
            }
        }
    })
}
