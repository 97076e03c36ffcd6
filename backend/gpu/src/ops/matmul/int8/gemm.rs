//! Launching one INT8 matmul with our own kernels.

use std::fmt;

use super::tiling::WGMMA_K;
use super::*;
use crate::arch::{Int8Kernel, Int8Tiling};
use crate::ops::args::{Int8Params, Int8WgmmaParams};
use crate::ops::dispatch::TmaLayout;

/// The K of a split is a multiple of this, which every kernel's K tile divides.
pub(super) const SPLIT_GRANULE: usize = 128;
pub(super) const EPILOGUE: Kernel = Kernel::new("int8_epilogue", Vec::new());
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
        let skipped = 4 * first * self.n as usize;
        Self {
            quants: after(self.quants, first * self.k as usize),
            row_scales: after(self.row_scales, 4 * first),
            results: after(self.results, skipped),
            residual: if self.residual == 0 { 0 } else { after(self.residual, skipped) },
            m: count(m),
            ..self
        }
    }

    fn split(self, splits: usize) -> Self {
        let stores_pairs = (self.n.is_multiple_of(2) && self.results.is_multiple_of(8)).into();
        Self { splits: count(splits), split_k: count(split_k(self.k as usize, splits)), stores_pairs, ..self }
    }
}

pub(super) fn split_k(k: usize, splits: usize) -> usize {
    k.div_ceil(splits).next_multiple_of(SPLIT_GRANULE)
}

/// Turns `splits` sets of accumulators into results.
pub(super) fn launch_epilogue(
    stream: &mut dyn Dispatch,
    params: Int8Params,
    splits: usize,
) -> Result<(), Error> {
    let tiles = params.m.div_ceil(EPILOGUE_ROWS) as usize * params.n.div_ceil(EPILOGUE_THREADS) as usize;
    stream.launch(&EPILOGUE, blocks(tiles, EPILOGUE_THREADS), &params.split(splits))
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

    pub(super) fn kernels(&self) -> Vec<Kernel> {
        [self.kernel.clone()].into_iter().chain((self.splits > 1).then_some(EPILOGUE)).collect()
    }

    /// The scratch for the partials.
    pub(super) fn partial_bytes(&self, m: usize, n: usize) -> usize {
        if self.splits > 1 { 4 * self.splits * m * n } else { 0 }
    }

    pub(super) fn launch(&self, stream: &mut dyn Dispatch, params: Int8Params) -> Result<(), Error> {
        let Self { tiling, kernel, splits } = self;
        let (gemm, [m, n, k]) =
            (params.split(*splits), [params.m, params.n, params.k].map(|size| size as usize));
        let tiles = tiling.tiles(Shape { m, n, k }) * splits;
        let geometry = Geometry { shared_bytes: tiling.shared_bytes(), ..blocks(tiles, tiling.threads()) };
        if let Int8Kernel::Wgmma { cluster, .. } = tiling.kernel {
            let mut map = |address, rows: usize, box_rows| {
                let (extents, box_extents) = (&[k as u64, rows as u64], &[WGMMA_K, box_rows]);
                stream.encode_map(&TmaLayout {
                    address,
                    extents,
                    strides: &extents[..1],
                    box_extents,
                    is_swizzled: true,
                })
            };
            let (quants, weights) =
                (map(gemm.quants, m, tiling.m)?, map(gemm.weights, n, tiling.n / cluster)?);
            let params = Int8WgmmaParams { quants, weights, gemm, tiles: count(tiles), ..Zeroable::zeroed() };
            let clusters = stream.resident_clusters(kernel, geometry, cluster)?.min(params.tiles);
            stream.launch(kernel, Geometry { grid: [clusters * cluster, 1, 1], ..geometry }, &params)?;
        } else {
            stream.launch(kernel, geometry, &gemm)?;
        }
        if *splits > 1 { launch_epilogue(stream, params, *splits) } else { Ok(()) }
    }
}

impl fmt::Display for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kernel.name())?;
        if self.splits > 1 { write!(f, " in {} splits", self.splits) } else { Ok(()) }
    }
}
