//! The GEMM's tile size, and its hybrid stream-K schedule.

use super::prologue::K_TILE;
use super::*;
use crate::arch::GemmCosts;
use crate::ops::args::Matmul;
use crate::ops::matmul::problem::Layout;
use crate::ops::matmul::streaming::HALF_N;

const WARPGROUP: u32 = 128;
/// Warpgroups that multiply.
const CONSUMERS: u32 = 2;

/// How a launch's CTAs share its tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Schedule {
    pub ctas: u32,
    /// The tiles at the end that are split along K.
    pub stream_k_tiles: u32,
    /// How many of their K tiles each CTA gets.
    pub stream_k_share: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub mainloop: Mainloop,
    pub m: u32,
    has_glu: bool,
    blocks_wait: bool,
    /// That the card runs at once.
    ctas: u32,
    costs: &'static GemmCosts,
    /// Of the weights, for each CTA, that just keep the memory busy.
    pub bytes_in_flight: u32,
}

impl Tiling {
    /// `matrices` are those with results of their own. `sizes` are the choices for M, in rising order.
    pub fn choose(
        props: &DeviceProps,
        layout: &Layout,
        matrices: &[TensorDesc],
        has_glu: bool,
        mainloop: Mainloop,
        sizes: &[u32],
    ) -> Option<Self> {
        let (Matmul { m, k, planes: experts, .. }, tuning) = (layout.matmul, props.target.caps().tuning);
        let (ctas, k_tiles) = (props.sm_count * mainloop.ctas_per_sm(tuning), k.div_ceil(count(K_TILE)));
        let cost = |tiling: &Self| {
            if layout.has_experts {
                // An expert's last tile is partly empty.
                let tiles = m / tiling.m + m.min(experts) * 2 / 3;
                return u64::from(tiles) * u64::from((tiling.costs.k_tile)(tiling.m));
            }
            let tiles =
                count(layout.pass_groups) * m.div_ceil(tiling.m) * count(tiling.column_tiles(matrices));
            tiling.nanoseconds(tiling.schedule(tiles, k_tiles), tiles, k_tiles)
        };
        let bytes_in_flight =
            count(props.bytes_per_microsecond as usize * tuning.loaded_latency_ns / 1000) / ctas;
        // Some experts get several times the mean number of rows.
        let least = if layout.has_experts { (4 * m / experts).min(64).min(*sizes.last()?) } else { 0 };
        let tilings = sizes.iter().filter(|&&m| m >= least).map(|&m| Self {
            mainloop,
            m,
            has_glu,
            blocks_wait: props.target.caps().blocks_wait,
            ctas,
            costs: mainloop.costs(tuning),
            bytes_in_flight,
        });
        tilings.min_by_key(cost)
    }

    /// As `IS_SHORT` in the kernels.
    fn is_short(self) -> bool {
        self.m <= 32
    }

    /// Whether its partials show by themselves that they have arrived.
    pub fn has_zeroed_partials(self) -> bool {
        self.is_short() && self.blocks_wait
    }

    /// The most rows that the kernel can pack itself. See `MAY_PACK` in its source.
    pub fn packed_rows(self) -> u32 {
        match self.mainloop {
            // Its first CTAs wait for each other, so of two queues that share the card, one must always have room for all
            // of its own.
            Mainloop::F16Wgmma if self.m <= 64 => (self.ctas / 2).min(64),
            Mainloop::Int8 { .. } | Mainloop::W4a8 { .. } if self.is_short() && self.blocks_wait => 32,
            _ => 0,
        }
    }

    pub fn threads(self) -> u32 {
        (CONSUMERS + u32::from(self.mainloop == Mainloop::F16Wgmma)) * WARPGROUP
    }

    pub fn column_tiles(self, matrices: &[TensorDesc]) -> usize {
        let n = HALF_N * if self.has_glu { 1 } else { 2 };
        matrices.iter().map(|weights| weights.shape()[1].div_ceil(n as usize)).sum()
    }

    /// A word for each consumer warp.
    pub fn flag_bytes(self) -> usize {
        (4 * self.ctas * CONSUMERS * WARPGROUP / WARP) as usize
    }

    /// A tile of accumulators for each CTA.
    pub fn accumulator_bytes(self) -> usize {
        (4 * self.ctas * 2 * HALF_N * self.m) as usize
    }

    /// Where no CTA may wait, each stores the start of its last tile too.
    pub fn partial_bytes(self) -> usize {
        self.accumulator_bytes() * if self.blocks_wait { 1 } else { 2 }
    }

    /// For a number of tiles that only the card knows.
    pub fn persistent(self) -> Schedule {
        Schedule { ctas: self.ctas, stream_k_tiles: 0, stream_k_share: 0 }
    }

    /// The quickest way to run `tiles` tiles of `k_tiles` each.
    pub fn schedule(self, tiles: u32, k_tiles: u32) -> Schedule {
        let data_parallel = Schedule { ctas: self.ctas.min(tiles), ..self.persistent() };
        let left = tiles % self.ctas;
        let least = (left * k_tiles).div_ceil(self.ctas).max(1);
        let hybrids = (least..k_tiles.min(4 * least + 4)).filter(|_| left > 0).map(|share| Schedule {
            ctas: if left < tiles { self.ctas } else { (left * k_tiles).div_ceil(share) },
            stream_k_tiles: left,
            stream_k_share: share,
        });
        let all = [data_parallel].into_iter().chain(hybrids);
        all.min_by_key(|&schedule| self.nanoseconds(schedule, tiles, k_tiles)).unwrap_or(data_parallel)
    }

    fn nanoseconds(
        self,
        Schedule { stream_k_tiles, stream_k_share, .. }: Schedule,
        tiles: u32,
        k_tiles: u32,
    ) -> u64 {
        let GemmCosts { k_tile, epilogue, partial } = self.costs;
        let [k_tile, epilogue, partial] = [k_tile, epilogue, partial].map(|time| time(self.m));
        let waves = (tiles - stream_k_tiles).div_ceil(self.ctas);
        let data_parallel = u64::from(waves) * u64::from(k_tiles * k_tile + epilogue);
        if stream_k_tiles == 0 {
            return data_parallel;
        }
        let peers = (k_tiles - 1) / stream_k_share;
        data_parallel + u64::from(stream_k_share * k_tile + epilogue + (peers + 2) * partial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::Target;

    #[test]
    fn only_tiles_that_leave_many_ctas_idle_are_split() {
        let mainloop = Mainloop::F16Wgmma;
        let costs = mainloop.costs("sm_90a".parse::<Target>().unwrap().caps().tuning);
        let schedule = |m, tiles, k_tiles| {
            let it = Tiling {
                mainloop,
                m,
                has_glu: false,
                blocks_wait: true,
                ctas: 132,
                costs,
                bytes_in_flight: 0,
            }
            .schedule(tiles, k_tiles);
            [it.ctas, it.stream_k_tiles, it.stream_k_share]
        };
        assert_eq!(schedule(128, 128, 16), [128, 0, 0]);
        assert_eq!(schedule(256, 264, 16), [132, 0, 0]);
        assert_eq!(schedule(256, 64, 56), [128, 64, 28]);
        assert_eq!(schedule(256, 448, 16), [132, 52, 8]);
    }
}
