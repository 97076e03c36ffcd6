//! Which rows of a product meet which weights, and the passes that keep its scratch and its grids bounded.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use gyre_ops::{Refusal, TensorDesc};

use crate::ops::formats::{check_rows, outer_strides};
use crate::ops::{ACTIVATION_BYTES, MAX_PASS_ROWS, after, check_width, count, pass_rows, passes};

/// The sort counts each expert's rows in shared memory.
pub(super) const MAX_EXPERTS: usize = 4096;
/// A grid's third axis ends here.
const MAX_PASS_GROUPS: usize = 65535;

/// As in `ops/matmul/problem.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct MoeTopK {
    ids: u64,
    token_stride: u64,
    pub slots: u32,
    pub inputs: u32,
}

impl MoeTopK {
    /// Each token has `slots` ids, `token_stride` bytes after the last token's, and `inputs` rows of activations.
    pub fn new(slots: usize, token_stride: usize, inputs: usize) -> Result<Self, Refusal> {
        check_experts("the number of experts in use", slots)?;
        Ok(Self { ids: 0, token_stride: token_stride as u64, slots: count(slots), inputs: count(inputs) })
    }

    /// With the ids at `ids`.
    pub fn at(self, ids: u64) -> Self {
        Self { ids, ..self }
    }
}

fn check_experts(what: &'static str, found: usize) -> Result<(), Refusal> {
    if found <= MAX_EXPERTS { Ok(()) } else { Err(Refusal::TooLarge { what, found, limit: MAX_EXPERTS }) }
}

/// As in `ops/matmul/problem.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Product {
    pub weights: u64,
    pub strides: [u64; 3],
    pub results: u64,
    pub routing: MoeTopK,
    pub tile_experts: u64,
    pub tile_rows: u64,
    pub rows: u32,
    pub columns: u32,
    pub depth: u32,
    pub first_group: u32,
    pub planes: u32,
    pub volume_repeat: u32,
}

/// The part of a product that one launch computes.
pub(super) struct Pass {
    pub product: Product,
    pub groups: u32,
    /// Its rows of activations, counted over all outer axes.
    pub inputs: Range<usize>,
}

impl Pass {
    /// The address of the weights of the pass's group `group`.
    pub fn matrix(&self, group: u32) -> u64 {
        let Product { weights, strides, first_group, planes, volume_repeat, .. } = self.product;
        let group = first_group + group;
        weights
            + u64::from(group % planes) * strides[1]
            + u64::from(group / planes / volume_repeat) * strides[2]
    }
}

/// A product as groups of tokens. Without experts a token is one row, and a group shares a matrix of weights.
pub(super) struct Layout {
    /// The sizes, with the rows of the tallest pass.
    pub product: Product,
    pub has_experts: bool,
    pub groups: usize,
    /// In a group.
    tokens: usize,
    pass_groups: usize,
    pass_tokens: usize,
}

impl Layout {
    /// For the inputs of `MatMul` and `MatMulId`, where a row of activations needs `row_bytes` of scratch.
    pub fn of(operands: &[TensorDesc], row_bytes: usize) -> Result<Self, Refusal> {
        let (weights, activations) = (&operands[0], &operands[1]);
        let routing = |ids: &TensorDesc| MoeTopK::new(ids.width(), ids.strides()[1], activations.shape()[1]);
        Self::new(weights, activations, operands.get(2).map(routing).transpose()?, row_bytes)
    }

    pub fn new(
        weights: &TensorDesc,
        activations: &TensorDesc,
        routing: Option<MoeTopK>,
        row_bytes: usize,
    ) -> Result<Self, Refusal> {
        let (depth, [_, columns, planes, volumes]) = (activations.width(), weights.shape());
        let has_experts = routing.is_some();
        let routing = routing.unwrap_or(MoeTopK { slots: 1, inputs: 1, ..MoeTopK::zeroed() });
        let (slots, inputs) = (routing.slots as usize, routing.inputs as usize);
        check_width("the number of a token's inputs", inputs * depth)?;
        check_width("the number of outputs", columns)?;
        check_rows(activations)?;
        let batches = activations.shape()[3];
        let (groups, volume_repeat) = if has_experts {
            check_experts("the number of experts", planes)?;
            (1, 1)
        } else {
            (planes * batches, batches / volumes)
        };
        let tokens = activations.rows() / inputs / groups;
        let pass_tokens = pass_rows(tokens, inputs * row_bytes).min(MAX_PASS_ROWS / slots);
        let fitting_groups = (ACTIVATION_BYTES / row_bytes.max(1)).min(MAX_PASS_ROWS) / tokens;
        let product = Product {
            strides: outer_strides(weights),
            routing,
            rows: count(pass_tokens * slots),
            columns: count(columns),
            depth: count(depth),
            planes: count(planes),
            volume_repeat: count(volume_repeat),
            ..Product::zeroed()
        };
        let pass_groups = fitting_groups.clamp(1, groups.min(MAX_PASS_GROUPS));
        Ok(Self { product, has_experts, groups, tokens, pass_groups, pass_tokens })
    }

    /// The most rows of activations in a pass.
    pub fn pass_inputs(&self) -> usize {
        self.pass_groups * self.pass_tokens * self.product.routing.inputs as usize
    }

    /// A pass has several groups only if it has all of their rows, so that its rows follow each other.
    pub fn passes(&self, weights: u64, ids: Option<u64>, results: u64) -> impl Iterator<Item = Pass> {
        let MoeTopK { token_stride, slots, inputs, .. } = self.product.routing;
        let (slots, inputs) = (slots as usize, inputs as usize);
        passes(self.groups, self.pass_groups).flat_map(move |groups| {
            passes(self.tokens, self.pass_tokens).map(move |tokens| {
                let first = groups.start * self.tokens + tokens.start;
                let ids = ids.map_or(0, |ids| ids + first as u64 * token_stride);
                let product = Product {
                    weights,
                    results: after(results, 4 * first * slots * self.product.columns as usize),
                    routing: MoeTopK { ids, ..self.product.routing },
                    rows: count(tokens.len() * slots),
                    first_group: count(groups.start),
                    ..self.product
                };
                let end = first + groups.len() * tokens.len();
                Pass { product, groups: count(groups.len()), inputs: first * inputs..end * inputs }
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use gyre_ops::DType;

    use super::*;

    #[test]
    fn passes_take_whole_groups_or_parts_of_one() {
        let passes = |rows: usize, fitting_rows: usize| {
            let weights = TensorDesc::contiguous(DType::F32, &[4, 5, 3]).unwrap();
            let activations = TensorDesc::contiguous(DType::F32, &[4, rows, 6]).unwrap();
            let layout = Layout::new(&weights, &activations, None, ACTIVATION_BYTES / fitting_rows).unwrap();
            let describe = |Pass { product, groups, inputs }| {
                assert_eq!(product.results as usize, 4 * 5 * inputs.start);
                (product.first_group, groups, inputs)
            };
            layout.passes(0, None, 0).map(describe).collect::<Vec<_>>()
        };
        assert_eq!(passes(2, 9), [(0, 2, 0..8), (2, 1, 8..12)]);
        assert_eq!(passes(3, 4)[..3], [(0, 1, 0..3), (0, 1, 3..6), (1, 1, 6..9)]);
    }
}
