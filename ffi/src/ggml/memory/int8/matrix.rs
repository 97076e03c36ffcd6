//! One matrix of weights, or those of a layer's experts, and the ways to and from its INT8 form.
//!
//! That form lies in the matrix's own memory: the rows of quants, and then one F32 scale for each.

use gyre_ops::convrot::{self, Packed};
use gyre_ops::formats::encode_values;

use super::*;

/// About this many values are converted at a time. As F32 and as quants, they fit a large card's cache.
const CHUNK_VALUES: usize = 4 << 20;
/// Chunks of a multiple of this many rows keep the alignment of any type.
const CHUNK_GRANULE: usize = 16;
const SCALE_BYTES: usize = size_of::<f32>();

#[derive(Clone)]
pub struct Matrix {
    pub at: Operand,
    /// As the host knows it.
    pub desc: TensorDesc,
    pub group: Group,
}

impl Matrix {
    /// None unless its rows follow each other, with room for its INT8 form.
    pub fn new(at: Operand, desc: TensorDesc, group: Group) -> Option<Self> {
        let is_dense =
            TensorDesc::contiguous(desc.dtype(), &desc.shape()[..3]) == Ok(desc) && !desc.is_empty();
        (is_dense && desc.row_bytes() >= desc.width() + SCALE_BYTES).then_some(Self { at, desc, group })
    }

    pub fn addresses(&self) -> Range<usize> {
        self.at.address()..self.at.address() + self.desc.span()
    }

    pub fn scales(&self) -> Operand {
        self.at.after(self.desc.values())
    }

    fn chunk_rows(&self) -> usize {
        (CHUNK_VALUES / self.desc.width()).max(1).next_multiple_of(CHUNK_GRANULE).min(self.desc.rows())
    }

    fn chunks(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let (end, step) = (rows.end, self.chunk_rows());
        rows.step_by(step).map(move |start| start..end.min(start + step))
    }

    /// Where [`Self::conversion`] keeps a chunk as F32, that chunk packed, and all the scales; and where they end.
    fn scratch_offsets(&self) -> [usize; 4] {
        let (k, rows) = (self.desc.width(), self.chunk_rows());
        let packed_bytes = Packed { depth: k, rows }.scales_offset() + SCALE_BYTES * rows + k;
        let mut end = 0;
        [0, size_of::<f32>() * k * rows, packed_bytes, SCALE_BYTES * self.desc.rows()].map(|bytes| {
            end += bytes.next_multiple_of(BUFFER_ALIGNMENT);
            end
        })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch_offsets()[3]
    }

    /// Steps that convert it in place. Quants are smaller than their source, so a chunk overwrites only what has
    /// been read, and the scales come last.
    pub fn conversion(&self, device: &dyn Device, scratch: &Operand) -> Result<Vec<Step>, Error> {
        let step = |op: Op, dtype, shape: &[usize], from, to| {
            let signature = Signature::with_outputs(op, vec![TensorDesc::contiguous(dtype, shape)?], &[])?;
            Step::new(device.plan(&signature)?, vec![from], to)
        };
        let copy =
            |bytes: usize, from, to| step(Op::Copy { to: DType::I32 }, DType::I32, &[bytes / 4], from, to);
        let [floats, packed, scales, _] = self.scratch_offsets().map(|offset| scratch.after(offset));
        let (k, mut steps) = (self.desc.width(), Vec::new());
        for chunk in self.chunks(0..self.desc.rows()) {
            let (rows, source) = (chunk.len(), self.at.after(chunk.start * self.desc.row_bytes()));
            let quantize = Op::QuantizeConvRot { group: self.group };
            let new_scales = packed.after(Packed { depth: k, rows }.scales_offset());
            steps.extend([
                step(Op::Copy { to: DType::F32 }, self.desc.dtype(), &[k, rows], source, floats.clone())?,
                step(quantize, DType::F32, &[k, rows], floats.clone(), packed.clone())?,
                copy(k * rows, packed.clone(), self.at.after(chunk.start * k))?,
                copy(SCALE_BYTES * rows, new_scales, scales.after(SCALE_BYTES * chunk.start))?,
            ]);
        }
        steps.push(copy(SCALE_BYTES * self.desc.rows(), scales, self.scales())?);
        Ok(steps)
    }

    fn read_scales(&self, rows: &Range<usize>) -> Result<Vec<f32>, Error> {
        let mut scales = vec![0.0; rows.len()];
        let offset = self.scales().offset + SCALE_BYTES * rows.start;
        self.at.buffer.read(offset, bytemuck::cast_slice_mut(&mut scales)).map(|()| scales)
    }

    /// What the quants of `rows` and their `scales` stand for, in the host's type.
    fn dequantize(&self, rows: &Range<usize>, scales: &[f32]) -> Result<Vec<u8>, Error> {
        let k = self.desc.width();
        let mut quants = vec![0_i8; k * rows.len()];
        self.at.buffer.read(self.at.offset + k * rows.start, bytemuck::cast_slice_mut(&mut quants))?;
        let mut values = Vec::with_capacity(quants.len());
        for (row, scale) in quants.chunks(k).zip(scales) {
            values.extend(row.iter().map(|&quant| f32::from(quant) * scale));
        }
        convrot::rotate(&mut values, self.group);
        Ok(encode_values(self.desc.dtype(), &values))
    }

    /// Fills the part of `data`, which stands for the memory from `address` on, that lies in the converted matrix.
    pub fn read(&self, address: usize, data: &mut [u8]) -> Result<(), Error> {
        let (own, row_bytes) = (self.addresses(), self.desc.row_bytes());
        let wanted = address.max(own.start) - own.start..(address + data.len()).min(own.end) - own.start;
        for chunk in self.chunks(wanted.start / row_bytes..wanted.end.div_ceil(row_bytes)) {
            let (bytes, first) =
                (self.dequantize(&chunk, &self.read_scales(&chunk)?)?, chunk.start * row_bytes);
            let part = wanted.start.max(first)..wanted.end.min(first + bytes.len());
            data[own.start + part.start - address..][..part.len()]
                .copy_from_slice(&bytes[part.start - first..][..part.len()]);
        }
        Ok(())
    }

    /// Puts the converted matrix back in the host's type. The last chunk goes first, as each grows.
    pub fn restore(&self) -> Result<(), Error> {
        let rows = 0..self.desc.rows();
        let (scales, chunks) = (self.read_scales(&rows)?, self.chunks(rows).collect::<Vec<_>>());
        chunks.into_iter().rev().try_for_each(|chunk| {
            let bytes = self.dequantize(&chunk, &scales[chunk.clone()])?;
            self.at.buffer.write(self.at.offset + chunk.start * self.desc.row_bytes(), &bytes)
        })
    }
}

/// The plan that takes the place of `matmul`, whose weights are at `matrix`, once that is converted.
pub fn plan_matmul(
    matrix: &Matrix,
    matmul: &Signature,
    device: &dyn Device,
) -> Result<Arc<dyn Plan>, Refusal> {
    let op = match matmul.op() {
        Op::MatMul => Op::MatMulInt8 { group: Some(matrix.group) },
        Op::MatMulId => Op::MatMulIdInt8 { group: matrix.group },
        op => return Err(Refusal::Op { name: op.name().into() }),
    };
    let mut inputs = matmul.inputs().to_vec();
    let (weights, activations) = (inputs[0], inputs[1]);
    let is_whole = weights == matrix.desc && activations.dtype() == DType::F32;
    Refusal::check_layout(is_whole, "converted weights", "multiplied whole by F32")?;
    inputs[0] = TensorDesc::contiguous(DType::I8, &weights.shape())?;
    inputs.push(TensorDesc::contiguous(DType::F32, &[weights.rows()])?);
    device.plan(&Signature::new(op, inputs, *matmul.output())?)
}
