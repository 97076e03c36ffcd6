//! Group norm.

use std::ops::Range;

use super::*;

/// Layer norm over each group of channels of contiguous F32 `[width, height, channels, images]`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct GroupNorm {
    /// Each takes the channels divided by this, rounded up, so the last may be short or missing.
    pub groups: usize,
    /// Is added to the variance.
    pub epsilon: f32,
}

impl GroupNorm {
    /// Values in a whole group of `x`, and in an image.
    #[doc(hidden)]
    pub fn sizes(&self, x: &TensorDesc) -> [usize; 2] {
        let [width, height, channels, _] = x.shape();
        [channels.div_ceil(self.groups), channels].map(|channels| width * height * channels)
    }

    /// The values of the group that holds value `index`.
    #[doc(hidden)]
    pub fn group_of(&self, x: &TensorDesc, index: usize) -> Range<usize> {
        let [group, image] = self.sizes(x);
        let start = index - index % image % group;
        start..(start + group).min((index / image + 1) * image)
    }
}

// | `group_norm` | images | **`groups`**, **`epsilon`** |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("group_norm", |p| {
    Ok(Op::GroupNorm(GroupNorm { groups: p.required("groups")?, epsilon: p.required("epsilon")? }))
})];

impl Definition for GroupNorm {
    fn properties(&self) -> Properties {
        Properties::new("group_norm").in_place(0..1).tolerance(FEW_ROUNDINGS)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [x] = exactly(inputs)?;
        Refusal::check_parameter(self.groups > 0, "the groups", "at least one", 0)?;
        x.operand("the input").typed(&[DType::F32])?.contiguous()?;
        x.compacted()
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        // Each group is measured anew for each row.
        Reference::rows(output, 4 * self.sizes(&output)[0] / output.width(), move |row| {
            let group: Vec<f32> =
                self.group_of(&output, row * output.width()).map(|index| inputs[0].at(index)).collect();
            reduce::normalize(&inputs[0].row(row), &group, reduce::mean(&group), self.epsilon)
        })
    }
}
