//! Picking rows of a table.

use bytemuck::Zeroable;
use gyre_graph::Error;
use gyre_ops::{Refusal, Signature};

use crate::jit::Kernel;
pub(crate) use crate::ops::args::GetRowsParams;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::{RowFormat, check_rows, outer_strides};
use crate::ops::{Addresses, Launcher, check_width, count};
use crate::runtime::stream::Geometry;

const THREADS: u32 = 128;
const THREAD_VALUES: u32 = 4;
/// Blocks loop over the rows past this.
const MAX_GRID_ROWS: u32 = 65535;

pub(crate) fn kernel() -> Kernel {
    Kernel::new("get_rows", Vec::new())
}

impl GetRowsParams {
    pub fn plan(signature: &Signature) -> Result<Self, Refusal> {
        let (table, ids, output) = (&signature.inputs()[0], &signature.inputs()[1], signature.output());
        let ([width, rows, planes, _], [id_plane, id_volume, _]) = (output.shape(), outer_strides(ids));
        check_width("the width of a row", width)?;
        check_rows(output)?;
        Ok(Self {
            values: RowFormat::of("the table", table)?,
            strides: outer_strides(table),
            id_strides: [id_plane, id_volume],
            table_rows: table.shape()[1] as u64,
            count: count(output.rows()),
            rows: count(rows),
            planes: count(planes),
            width: count(width),
            ..Self::zeroed()
        })
    }
}

impl Launcher for GetRowsParams {
    fn kernels(&self) -> Vec<Kernel> {
        vec![kernel()]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let params = Self { table: at.inputs[0], ids: at.inputs[1], results: at.outputs[0], ..*self };
        let grid = [self.width.div_ceil(THREADS * THREAD_VALUES), self.count.min(MAX_GRID_ROWS), 1];
        stream.launch(&kernel(), Geometry { grid, block: THREADS, shared_bytes: 0 }, &params)
    }
}
