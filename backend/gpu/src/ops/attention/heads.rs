//! The head sizes that the tensor-core kernels are compiled for.

use super::*;

/// A kernel's tiles are divided into runs of this many columns.
const TILE_COLUMNS: usize = 64;

/// The widest keys and values that a kernel takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Heads {
    pub key: usize,
    pub value: usize,
    /// Whether the values are columns of the keys, as in MLA, so that one tile serves both.
    pub shares_kv: bool,
}

impl Heads {
    const WIDEST: Self = Self { key: 576, value: 512, shares_kv: false };
    const SHARED: Self = Self { shares_kv: true, ..Self::WIDEST };
    /// Widest first.
    pub const ALL: [Self; 5] =
        [Self::SHARED, Self::WIDEST, Self::equal(256), Self::equal(128), Self::equal(64)];

    const fn equal(width: usize) -> Self {
        Self { key: width, value: width, shares_kv: false }
    }

    /// The smallest that take `problem`. Only the addresses tell whether its values are a view of its keys, so that is a
    /// guess from their layout, which [`Self::at`] corrects.
    pub fn of(problem: &Problem) -> Option<Self> {
        let Sizes { key_width, value_width, .. } = problem.sizes;
        let heads = Self::ALL.into_iter().rfind(|it| it.key >= key_width && it.value >= value_width)?;
        let is_view = heads.is_wide() && have_one_layout(problem) && value_width < key_width;
        Some(if is_view { Self::SHARED } else { heads })
    }

    /// The heads for these addresses, and the column of the keys at which shared values start.
    pub fn at(self, problem: &Problem, params: &AttentionParams) -> (Self, usize) {
        if !self.is_wide() {
            return (self, 0);
        }
        let (dtype, Sizes { key_width, value_width, .. }) = (problem.inputs.keys.dtype(), problem.sizes);
        let is_start = |&column: &usize| {
            let offset = column / dtype.block_values() * dtype.block_bytes();
            params.values.data == after(params.keys.data, offset) && column + value_width <= key_width
        };
        let column = (0..=self.key - self.value).step_by(TILE_COLUMNS).find(is_start);
        column.filter(|_| have_one_layout(problem)).map_or((Self::WIDEST, 0), |column| (Self::SHARED, column))
    }

    /// Whether one warp cannot hold the accumulators of even half a row.
    pub fn is_wide(self) -> bool {
        self.value > 256
    }

    /// The widths of the tiles that a kernel loads.
    pub fn tiles(self) -> impl Iterator<Item = usize> {
        [self.key, self.value].into_iter().take(if self.shares_kv { 1 } else { 2 })
    }

    pub fn defines(self) -> Vec<(&'static str, u32)> {
        vec![
            ("KEY_HEAD", count(self.key)),
            ("VALUE_HEAD", count(self.value)),
            ("SHARES_KV", self.shares_kv.into()),
        ]
    }
}

fn have_one_layout(problem: &Problem) -> bool {
    let Inputs { keys, values, .. } = problem.inputs;
    let has_one_stride =
        |axis: usize| keys.shape()[axis] == 1 || keys.strides()[axis] == values.strides()[axis];
    keys.dtype() == values.dtype() && (1..4).all(has_one_stride)
}
