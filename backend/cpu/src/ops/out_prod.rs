//! A sum of outer products, as a GEMM. The first factor's rows already have a result's column in each lane.

use gyre_ops::matmul::batch_matrix;

use super::matmul::driver::{Layout, Matmul, Tile, run};
use super::matmul::float::{K_TILE_WORDS, packed_row_bytes};
use super::matmul::gemm::{MicroTile, PanelSource, Panels, SUBTILE_WORDS, dot_panel, vectors, write_back};
use super::*;

pub(super) fn plan(signature: &Signature) -> Kernel {
    let cost = memory_cost(signature.output().values()).saturating_mul(signature.inputs()[0].shape()[1]);
    Kernel::new(cost, |call: Call| {
        let (signature, data) = (call.signature, array(|index| cast_slice(call.operands.inputs[index])));
        with_simd!(call.level, |simd| run(&OutProd { simd: simd.floats(), signature, data }, call))
    })
}

struct OutProd<'a, S> {
    simd: S,
    signature: &'a Signature,
    data: [&'a [f32]; 2],
}

impl<S: Simd> Matmul for OutProd<'_, S> {
    fn layout(&self) -> Layout {
        let [n, k, ..] = self.signature.inputs()[0].shape();
        Layout {
            k,
            n,
            packed_row_bytes: packed_row_bytes(k),
            pack_scratch_bytes: 0,
            max_gemv_rows: 0,
            panels: Panels::of_words::<S>(k, SUBTILE_WORDS, K_TILE_WORDS),
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        Some(batch_matrix(&self.signature.inputs()[0], self.signature.output(), row))
    }

    fn pack_activations(&self, row: usize, packed: &mut [u8], _scratch: &mut [u8]) {
        let desc = &self.signature.inputs()[1];
        let ([m, k, ..], [across, down, ..]) = (desc.shape(), desc.strides().map(|stride| stride / 4));
        let column = &self.data[1][desc.row_offset(row / m * k) / 4 + row % m * across..];
        let (values, padding) = cast_slice_mut::<_, f32>(packed).split_at_mut(k);
        values.iter_mut().enumerate().for_each(|(at, value)| *value = column[at * down]);
        padding.fill(0.0);
    }

    fn gemv(&self, _tile: &mut Tile) {
        unreachable!("`max_gemv_rows` is zero");
    }

    fn weight_bytes(&self, _matrix: usize, _column: usize) -> &[u8] {
        &[]
    }

    fn pack_weights(&self, PanelSource { matrix, column, k_tile, .. }: PanelSource, panel: &mut [u8]) {
        let (simd, desc) = (self.simd, &self.signature.inputs()[0]);
        let ([n, k, ..], stride) = (desc.shape(), desc.strides()[1] / 4);
        let values = &self.data[0][desc.row_offset(matrix * k) / 4..];
        let lines = cast_slice_mut::<_, S::Vector>(panel).chunks_exact_mut(vectors::<S>());
        vectorized!(simd, {
            for (row, line) in (k_tile.start * SUBTILE_WORDS..).zip(lines) {
                let values = if row < k { &values[row * stride..][column..n] } else { &[] };
                for (at, vector) in line.iter_mut().enumerate() {
                    *vector = simd.load(values.get(at * S::LANES..).unwrap_or(&[]));
                }
            }
        });
    }

    fn microkernel(&self, tile: &mut Tile, micro: &MicroTile) {
        let acc = dot_panel::<S, f32>(self.simd, tile, micro, micro.k_tile.start * SUBTILE_WORDS);
        write_back(self.simd, tile, micro, None, &acc, vectors::<S>());
    }
}
