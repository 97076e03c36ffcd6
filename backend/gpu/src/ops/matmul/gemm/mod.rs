//! Small batches and prefill: the fused GEMMs of GGUF weights, which dequantize them to F16 or multiply them as INT8.
//!
//! A pass has up to three launches. With experts, `moe_sort` sorts the rows. `gemm_prologue` normalizes and packs the
//! activations. One GEMM then covers all the layer's matrices, and applies its epilogue. For a small
//! batch without experts, the GEMM may do all of that in one launch.

mod int8;
mod mainloop;
mod prologue;
pub(super) mod skinny;
mod stream_k;
mod tma;
pub(super) mod w4a8;

use std::mem;

use gyre_ops::linear::Epilogue;

use self::mainloop::Mainloop;
use self::prologue::{K_TILE, Prologue};
pub(super) use self::skinny::CANDIDATE as SKINNY;
use self::stream_k::{Schedule, Tiling};
use self::tma::RowGroup;
use super::problem::{Layout, Pass, address, as_linear, boxed, is_decode, tuned_kernel};
use super::streaming::suits_int8_gemm;
use super::*;
use crate::arch::Caps;
use crate::arch::tuned::GgufKernel;
use crate::ops::args::{
    GemmInt8Params, GemmMatrix, GemmParams, GemmWgmmaParams, Glu, GroupTensors, NextWeights, Packing,
    Partials,
};
use crate::ops::formats::check_alignment;

pub(super) const WGMMA: MatmulCandidate = MatmulCandidate {
    requires: |caps| caps.wgmma && caps.tma,
    kernels: |target| Mainloop::F16Wgmma.catalog(target),
    plan: |props, signature| boxed(Gemm::plan(props, signature, Mainloop::F16Wgmma)?),
};

pub(super) const INT8: MatmulCandidate = MatmulCandidate {
    requires: |caps| caps.stream_k && !caps.wgmma,
    kernels: |target| {
        let cards = [target.clone(), target.without_tensor_cores()];
        cards.iter().flat_map(|card| int8_mainloop(card).catalog(card)).collect()
    },
    plan: |props, signature| boxed(Gemm::plan(props, signature, int8_mainloop(&props.target))?),
};

pub(super) const MMA: MatmulCandidate = MatmulCandidate {
    requires: Caps::has_exact_f16_mma,
    kernels: |target| Mainloop::F16Mma.catalog(target),
    plan: |props, signature| boxed(Gemm::plan(props, signature, Mainloop::F16Mma)?),
};

fn int8_mainloop(target: &Target) -> Mainloop {
    Mainloop::Int8 { uses_mma: target.caps().mma.is_some() }
}

fn k_tile_bytes(dtype: DType) -> usize {
    K_TILE / dtype.block_values() * dtype.block_bytes()
}

/// Whether the rows of all experts are evenly spaced, and few enough to number in 32 bits.
fn is_one_matrix(weights: &TensorDesc) -> bool {
    let ([_, n, experts, _], [_, row_stride, expert_stride, _]) = (weights.shape(), weights.strides());
    (experts == 1 || expert_stride == n * row_stride) && (1..=i32::MAX as usize / 2).contains(&weights.rows())
}

/// Whether a later candidate is faster.
fn is_outrun(props: &DeviceProps, inputs: &Inputs<'_, TensorDesc>, mainloop: Mainloop) -> bool {
    let (caps, weights) = (props.target.caps(), &inputs.weights[0]);
    let rows = inputs.activations.rows().div_ceil(weights.shape()[2].max(1));
    // The F16 GEMM on the atom has no short tiles.
    let prefers_f16 =
        |rows| rows > 32 && caps.has_exact_f16_mma() && !int8::beats_f16(&caps, weights.dtype());
    match tuned_kernel(props, inputs) {
        Some(GgufKernel::GemmInt8) if mainloop.is_int8() => false,
        Some(GgufKernel::GemmF16) => mainloop.is_int8() && caps.has_exact_f16_mma(),
        Some(GgufKernel::Simt) => true,
        _ if !mainloop.is_int8() => is_decode(caps, inputs),
        _ if let Some(ids) = inputs.expert_ids => {
            is_decode(caps, inputs)
                || !caps.has_mma_sync() && prefers_f16(ids.values() / weights.shape()[2].max(1))
        }
        // The GEMV on DP4A reads the weights anew for each four rows.
        _ => rows <= if caps.has_mma_sync() { 1 } else { 4 } || prefers_f16(rows),
    }
}

/// The sets of formats whose kernels together cover `weights`, with tiles of `m` rows. Only the INT8 GEMM has several.
fn format_sets(
    caps: &Caps,
    mainloop: Mainloop,
    m: u32,
    weights: &[TensorDesc],
) -> Option<Vec<&'static [DType]>> {
    let sets = mainloop.format_sets(caps, m);
    if let Mainloop::W4a8 { .. } = mainloop {
        return Some(sets);
    }
    let set_for = |weights| formats::set_for(sets.iter().copied(), weights);
    set_for(weights).map(|set| vec![set]).or_else(|| {
        let mut each = weights.chunks(1).map(set_for).collect::<Option<Vec<_>>>()?;
        each.sort_by_key(|set| set[0].id());
        each.dedup();
        mainloop.is_int8().then_some(each)
    })
}

/// A GEMM kernel, which takes those of the layer's matrices that have its formats.
struct Launch {
    kernel: Kernel,
    shared_bytes: usize,
    /// Where each matrix's tiles start along N, and where the last one's end.
    first_tiles: [u32; 4],
}

struct Gemm {
    layer: Linear,
    layout: Layout,
    prologue: Prologue,
    tiling: Tiling,
    launches: Vec<Launch>,
    /// For each matrix, if the kernel uses TMA.
    row_groups: Option<Vec<RowGroup>>,
    /// The sizes, with offsets in place of the addresses in scratch and in the output.
    params: GemmParams,
    scratch: Scratch,
    zeroed: Scratch,
    /// The offset in zeroed memory of the counts of packed and claimed rows.
    counter: u64,
    pdl_inputs: Vec<usize>,
    next_weights: NextWeights,
}

impl Gemm {
    fn plan(props: &DeviceProps, signature: &Signature, mainloop: Mainloop) -> Result<Option<Self>, Refusal> {
        let (layer, is_wgmma) = (as_linear(signature), mainloop == Mainloop::F16Wgmma);
        let inputs @ Inputs { weights, activations, norm_weights, .. } = layer.inputs(signature.inputs())?;
        let has_glu = matches!(layer.epilogue, Epilogue::Gated(_));
        let suits = activations.dtype() == DType::F32
            && activations.width() > 0
            && norm_weights.into_iter().chain([activations]).all(|desc| has_aligned_rows(desc, 16))
            && (!has_glu || weights[0].dtype() == weights[1].dtype())
            && weights.iter().all(is_one_matrix);
        if !suits {
            return Ok(None);
        }
        let matmul = layer.matmul(signature.inputs(), 0)?;
        let (m, caps) = (matmul.output().rows(), props.target.caps());
        let shares_stride = !has_glu || weights[0].strides()[1] == weights[1].strides()[1];
        let row_groups = weights
            .iter()
            .map(RowGroup::of)
            .collect::<Option<Vec<_>>>()
            .filter(|_| is_wgmma && shares_stride);
        let can_load = match mainloop {
            Mainloop::F16Wgmma => row_groups.is_some(),
            Mainloop::F16Mma => true,
            _ => shares_stride && weights.iter().all(suits_int8_gemm),
        };
        let has_kernels = |&m: &u32| format_sets(&caps, mainloop, m, weights).is_some();
        let sizes: Vec<_> = mainloop.tile_sizes(&caps).iter().copied().filter(has_kernels).collect();
        if !can_load || sizes.is_empty() || is_outrun(props, &inputs, mainloop) {
            return Ok(None);
        }
        let row_bytes = mainloop.row_bytes(activations);
        let layout = Layout::of(matmul.inputs(), row_bytes * m.div_ceil(activations.rows()))?;
        let planes = weights[0].shape()[2];
        if (!layer.experts && layout.groups != planes)
            || weights.iter().any(|other| other.shape()[2] != planes)
        {
            return Ok(None);
        }
        let gemm = Self::new(props, layer, signature.inputs(), layout, m, mainloop, &sizes)?;
        Ok(gemm.map(|gemm| Self { row_groups, ..gemm }))
    }

    /// For `m` rows of results, and weights that `mainloop` can load. `sizes` are the choices for a tile's M.
    fn new(
        props: &DeviceProps,
        layer: Linear,
        inputs: &[TensorDesc],
        layout: Layout,
        m: usize,
        mainloop: Mainloop,
        sizes: &[u32],
    ) -> Result<Option<Self>, Refusal> {
        let Inputs { weights, activations, residual, .. } = layer.inputs(inputs)?;
        let (caps, has_glu) = (props.target.caps(), matches!(layer.epilogue, Epilogue::Gated(_)));
        let Some((glu, clamp)) = Glu::clamped(layer) else { return Ok(None) };
        // The matrices that have results of their own.
        let stored = &weights[..if has_glu { 1 } else { weights.len() }];
        let tiling =
            Tiling::choose(props, &layout, stored, has_glu, mainloop, sizes).expect("there are sizes");
        let k_tiles = count(activations.width().div_ceil(K_TILE));
        let partial_bytes = if layer.experts { 0 } else { tiling.partial_bytes() };
        let (mut scratch, mut zeroed) = (Scratch::default(), Scratch::default());
        let counter = zeroed.reserve(size_of::<[u32; 2]>());
        let mut params = GemmParams {
            residual_stride: residual.map_or(0, |residual| residual.strides()[1] as u64 / 4),
            partials: Partials {
                values: if tiling.has_zeroed_partials() { &mut zeroed } else { &mut scratch }
                    .reserve(partial_bytes),
                flags: zeroed.reserve(tiling.flag_bytes()),
            },
            promoted: scratch.reserve(if k_tiles > mainloop.promotion_interval(&caps) {
                tiling.accumulator_bytes()
            } else {
                0
            }),
            glu,
            clamp,
            has_glu: has_glu.into(),
            sub_blocks: count(activations.width() / 32),
            k_tiles,
            experts: layout.matmul.planes,
            ..Zeroable::zeroed()
        };
        let mut result_values = 0;
        for (matrix, weights) in params.matrices.iter_mut().zip(weights) {
            let n = weights.shape()[1];
            check_width("the number of outputs", n)?;
            check_alignment("the weights", weights)?;
            *matrix = GemmMatrix {
                results: 4 * result_values as u64,
                row_stride: weights.strides()[1] as u64,
                columns: count(n),
                format: weights.dtype().id(),
                k_tile_bytes: count(weights.row_bytes() * K_TILE / activations.width()),
                ..*matrix
            };
            result_values += m * n;
        }
        let prologue = Prologue::new(&layout, activations, layer.norm, tiling, &mut scratch)?;
        // The kernels find quantized rows by offsets of 32 bits.
        if mainloop.is_int8() && u32::try_from(scratch.bytes).is_err() {
            return Ok(None);
        }
        let launch = |formats: &'static [DType]| {
            let (kernel, shared_bytes) = mainloop.kernel(&caps, tiling.m, formats);
            let first_tiles = [0, 1, 2, 3].map(|index| {
                let before = stored
                    .chunks(1)
                    .take(index)
                    .filter(|it| formats.is_empty() || formats.contains(&it[0].dtype()));
                count(before.map(|it| tiling.column_tiles(it)).sum())
            });
            Launch { kernel, shared_bytes, first_tiles }
        };
        let launches =
            format_sets(&caps, mainloop, tiling.m, weights).into_iter().flatten().map(launch).collect();
        // With experts, the weights to load are known only after the sort.
        let pdl_inputs =
            (0..if mainloop != Mainloop::F16Mma && !layer.experts { weights.len() } else { 0 }).collect();
        // Taller tiles take longer to multiply than to load.
        let next_weights = if mainloop == Mainloop::F16Wgmma && tiling.m <= 64 {
            NextWeights::plan(props, props.sm_count as usize)
        } else {
            Zeroable::zeroed()
        };
        Ok(Some(Self {
            layer,
            layout,
            prologue,
            tiling,
            launches,
            row_groups: None,
            params,
            scratch,
            zeroed,
            counter,
            pdl_inputs,
            next_weights,
        }))
    }

    /// `group_tensors` are for W4A8.
    fn launch_passes(
        &self,
        stream: &mut dyn Dispatch,
        at: &Addresses<'_>,
        group_tensors: GroupTensors,
    ) -> Result<(), Error> {
        let ids = self.layer.inputs(at.inputs)?.expert_ids.copied();
        let mut first_row = 0;
        for pass in self.layout.passes(0, ids, 0) {
            self.launch_pass(stream, at, &pass, first_row, group_tensors)?;
            first_row += (pass.groups * pass.matmul.m) as usize;
        }
        Ok(())
    }

    fn launch_pass(
        &self,
        stream: &mut dyn Dispatch,
        at: &Addresses<'_>,
        pass: &Pass,
        first_row: usize,
        group_tensors: GroupTensors,
    ) -> Result<(), Error> {
        let (inputs, planned, m) = (self.layer.inputs(at.inputs)?, &self.params, pass.matmul.m);
        let residual_offset = 4 * first_row * planned.residual_stride as usize;
        let mut params = GemmParams {
            residual: inputs.residual.map_or(0, |&residual| after(residual, residual_offset)),
            partials: Partials {
                values: if self.tiling.has_zeroed_partials() { at.zeroed } else { at.scratch }
                    + planned.partials.values,
                flags: at.zeroed + planned.partials.flags,
            },
            promoted: at.scratch + planned.promoted,
            m,
            groups: pass.groups,
            experts: if self.layer.experts { planned.experts } else { pass.groups },
            ..*planned
        };
        let is_hazard_free = !self.pdl_inputs.is_empty() && at.neighbours.is_hazard_free;
        let memory = [at.scratch, at.zeroed + self.counter];
        let mut packing = self.prologue.launch(stream, pass, &inputs, memory, is_hazard_free, &mut params)?;
        for (index, (matrix, &weights)) in params.matrices.iter_mut().zip(inputs.weights).enumerate() {
            (matrix.weights, matrix.bias) = (weights + pass.matrix(0), address(inputs.biases.get(index)));
            matrix.results += after(at.outputs[0], 4 * first_row * matrix.columns as usize);
        }
        self.launches.iter().try_for_each(|launch| {
            let next_weights = self.next_weights.at(at.neighbours);
            self.launch_kernel(
                stream,
                launch,
                params,
                mem::replace(&mut packing, Zeroable::zeroed()),
                next_weights,
                group_tensors,
            )
        })
    }

    fn launch_kernel(
        &self,
        stream: &mut dyn Dispatch,
        Launch { kernel, shared_bytes, first_tiles }: &Launch,
        mut gemm: GemmParams,
        packing: Packing,
        next_weights: NextWeights,
        group_tensors: GroupTensors,
    ) -> Result<(), Error> {
        for (matrix, &first_tile) in gemm.matrices.iter_mut().zip(first_tiles) {
            matrix.first_tile = first_tile;
        }
        let column_tiles = first_tiles[3];
        let Schedule { ctas, stream_k_tiles, stream_k_share } = if self.layer.experts {
            self.tiling.persistent()
        } else {
            self.tiling.schedule(gemm.groups * gemm.m.div_ceil(self.tiling.m) * column_tiles, gemm.k_tiles)
        };
        let gemm = GemmParams { column_tiles, stream_k_tiles, stream_k_share, ..gemm };
        let ctas = ctas.max(packing.rows.min(self.tiling.persistent().ctas));
        let geometry =
            Geometry { shared_bytes: count(*shared_bytes), ..blocks(ctas as usize, self.tiling.threads()) };
        match &self.row_groups {
            Some(groups) => {
                let params = GemmWgmmaParams { gemm, next_weights, packing, ..Zeroable::zeroed() };
                tma::launch(stream, kernel, geometry, self.tiling, groups, params)
            }
            None if self.tiling.mainloop.is_int8() => {
                stream.launch(kernel, geometry, &GemmInt8Params { gemm, packing, group_tensors })
            }
            None => stream.launch(kernel, geometry, &gemm),
        }
    }
}

impl Launcher for Gemm {
    fn kernels(&self) -> Vec<Kernel> {
        self.prologue.kernels().chain(self.launches.iter().map(|launch| launch.kernel.clone())).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn zeroed_bytes(&self) -> usize {
        self.zeroed.bytes
    }

    fn pdl_inputs(&self) -> &[usize] {
        &self.pdl_inputs
    }

    fn streamed_input(&self) -> Option<usize> {
        (self.next_weights.bytes > 0 && !self.layer.experts).then_some(0)
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        self.launch_passes(stream, at, GroupTensors::zeroed())
    }
}
