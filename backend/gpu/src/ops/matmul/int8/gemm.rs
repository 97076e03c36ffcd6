//! Launching one INT8 matmul with our own kernels.

use std::fmt;

use super::tiling::WGMMA_K;
use super::*;
use crate::arch::{Int8Kernel, Int8Tiling};
use crate::ops::args::{Int8Matrix, Int8Params, Int8WgmmaParams, NextWeights};
use crate::ops::dispatch::TmaLayout;

/// The K of a split is a multiple of this, which every kernel's K tile divides.
pub(super) const SPLIT_GRANULE: usize = 128;
pub(super) const EPILOGUE: Kernel = Kernel::new("int8_epilogue", Vec::new());
/// Up to this many rows, the tiles that share weights read them at about the same time.
const MAX_CONCURRENT_ROWS: usize = 512;
const EPILOGUE_THREADS: u32 = 256;
const EPILOGUE_ROWS: u32 = 8;

/// The sizes of a matmul.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are a GEMM's usual names")]
pub struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Int8Params {
    /// The same matmul for `m` rows, from row `first` on.
    pub(super) fn rows(self, first: usize, m: usize) -> Self {
        let skipped = |matrix: &Int8Matrix| 4 * first * matrix.n as usize;
        Self {
            matrices: self.matrices.map(|it| Int8Matrix { results: after(it.results, skipped(&it)), ..it }),
            quants: after(self.quants, first * self.k as usize),
            row_scales: after(self.row_scales, 4 * first),
            residual: if self.residual == 0 { 0 } else { after(self.residual, skipped(&self.matrices[0])) },
            m: count(m),
            ..self
        }
    }
}

pub(super) fn split_k(k: usize, splits: usize) -> usize {
    k.div_ceil(splits).next_multiple_of(SPLIT_GRANULE)
}

/// Turns the partials into results.
pub(super) fn launch_epilogue(stream: &mut dyn Dispatch, params: Int8Params) -> Result<(), Error> {
    let tiles = params.m.div_ceil(EPILOGUE_ROWS) as usize * params.n.div_ceil(EPILOGUE_THREADS) as usize;
    stream.launch(&EPILOGUE, blocks(tiles, EPILOGUE_THREADS), &params)
}

/// A tiling with its split-K, which keeps the card busy on a skinny shape. The partials are integers, so splitting
/// changes no bit of the result.
pub struct Gemm {
    tiling: Int8Tiling,
    /// The kernel.
    pub kernel: Kernel,
    splits: usize,
}

impl Gemm {
    /// Takes fewer than `splits` where the last ones would get none of `k`.
    pub fn new(tiling: Int8Tiling, k: usize, splits: usize) -> Self {
        Self { tiling, kernel: tiling.configured(), splits: k.div_ceil(split_k(k, splits)) }
    }

    pub(super) fn is_gemv(&self) -> bool {
        matches!(self.tiling.kernel, Int8Kernel::Gemv { .. })
    }

    pub(super) fn is_wgmma(&self) -> bool {
        matches!(self.tiling.kernel, Int8Kernel::Wgmma { .. })
    }

    pub(super) fn tile_rows(&self) -> u32 {
        self.tiling.m
    }

    pub(super) fn kernels(&self) -> Vec<Kernel> {
        [self.kernel.clone()].into_iter().chain((self.splits > 1).then_some(EPILOGUE)).collect()
    }

    /// The scratch for the partials.
    pub(super) fn partial_bytes(&self, m: usize, n: usize) -> usize {
        if self.splits > 1 { 4 * self.splits * m * n } else { 0 }
    }

    /// `sort` is that of a layer with experts.
    pub(super) fn launch(
        &self,
        stream: &mut dyn Dispatch,
        params: Int8Params,
        wave_size: u32,
        sort: Option<ExpertSort>,
        is_hazard_free: bool,
        next_weights: NextWeights,
    ) -> Result<(), Error> {
        let &Self { tiling, splits, .. } = self;
        let [m, n, k] = [params.m, params.n, params.k].map(|size| size as usize);
        let has_pairs = |matrix: &Int8Matrix| matrix.n.is_multiple_of(2) && matrix.results.is_multiple_of(8);
        let gemm = Int8Params {
            splits: count(splits),
            split_k: count(split_k(k, splits)),
            strip: tiling.strip(),
            stores_pairs: params.matrices.iter().all(has_pairs).into(),
            ..params
        };
        let rows = sort.map_or(m, |sort| (sort.max_tiles(params.m) * tiling.m) as usize);
        let tiles = tiling.tiles(Shape { m: rows, n, k }) * splits;
        let geometry =
            Geometry { shared_bytes: tiling.shared_bytes(), ..blocks(tiles, tiling.threads(wave_size)) };
        if let Int8Kernel::Wgmma { cluster, .. } = tiling.kernel {
            let positions = sort.map_or(params.m, |sort| sort.max_positions(params.m));
            let params = Int8WgmmaParams {
                reads_weights_once: (m <= MAX_CONCURRENT_ROWS).into(),
                tiles: count(tiles),
                is_hazard_free: is_hazard_free.into(),
                next_weights,
                ..self.with_maps(stream, gemm, positions, cluster)?
            };
            let clusters = stream.resident_clusters(&self.kernel, geometry, cluster)?.min(params.tiles);
            stream.launch(
                &self.kernel,
                Geometry { grid: [clusters * cluster, 1, 1], ..geometry },
                &params,
            )?;
        } else {
            stream.launch(&self.kernel, geometry, &gemm)?;
        }
        if splits > 1 { launch_epilogue(stream, gemm) } else { Ok(()) }
    }

    /// Describes the weights to TMA, and the quants, of which there are `rows` rows.
    fn with_maps(
        &self,
        stream: &mut dyn Dispatch,
        gemm: Int8Params,
        rows: u32,
        cluster: u32,
    ) -> Result<Int8WgmmaParams, Error> {
        let mut map = |address, rows: u32, box_rows| {
            let (extents, box_extents) = (&[gemm.k.into(), rows.into()], &[WGMMA_K, box_rows]);
            stream.encode_map(&TmaLayout {
                address,
                extents,
                strides: &extents[..1],
                box_extents,
                is_swizzled: true,
                has_wide_promotion: true,
            })
        };
        // A tile of several matrices is put together from strips.
        let has_strips = gemm.matrices[1].n > 0;
        let box_rows = if has_strips { gemm.strip } else { self.tiling.n / cluster };
        let mut params = Int8WgmmaParams {
            quants: map(gemm.quants, rows, self.tiling.m)?,
            gemm,
            has_strips: has_strips.into(),
            ..Zeroable::zeroed()
        };
        for (weights, matrix) in params.weights.iter_mut().zip(gemm.matrices).filter(|(_, it)| it.n > 0) {
            *weights = map(matrix.weights, matrix.n * gemm.experts, box_rows)?;
        }
        Ok(params)
    }
}

impl fmt::Display for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kernel.name())?;
        if self.splits > 1 { write!(f, " in {} splits", self.splits) } else { Ok(()) }
    }
}
