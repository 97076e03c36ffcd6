//! Attention: one of four main kernels, with a survey of the mask before it and a merge of split keys after it
//! where they pay.

mod decode;
mod float;
mod float_mask;
mod mask_map;
mod merge;
mod mma;
mod problem;
mod wgmma;

use gyre_graph::Error;
use gyre_ops::attention::Inputs;
use gyre_ops::{Attention, DType, Refusal, Signature, TensorDesc};

use self::float_mask::FloatMask;
use self::mask_map::Survey;
use self::merge::Merge;
use self::problem::{Layer, Work};
use super::formats::has_aligned_rows;
use super::{Addresses, Launcher, Scratch, is_fully_aligned};
use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;

/// AMD counts a grid's threads in 32 bits.
const MAX_BLOCKS: usize = 1 << 23;
const MAX_SPLITS: usize = 128;
const MAX_CLUSTER: usize = 8;

/// A main kernel, with its share of the work.
trait Engine: Send + Sync {
    fn kernel(&self) -> Kernel;

    fn needs(&self) -> Needs;

    fn launch(&self, stream: &mut dyn Dispatch, layer: Layer, aids: Aids) -> Result<(), Error>;
}

/// What a main kernel asks of the launches around it.
#[derive(Clone, Copy, Default)]
struct Needs {
    tile_rows: usize,
    has_survey: bool,
    /// The parts that it leaves to merge. With one, nothing is left.
    splits: usize,
    /// If only some rows are split, how many. The kernel then says where each belongs.
    split_rows: Option<usize>,
}

/// Addresses in scratch, or 0 for what is not used.
#[derive(Clone, Copy)]
struct Aids {
    survey: [u64; 2],
    targets: u64,
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    let for_masks = target.caps().mma.is_some().then(|| [mask_map::kernel(), float_mask::KERNEL]);
    let aids = for_masks.into_iter().flatten().chain([merge::kernel()]).collect();
    [float::catalog(), mma::catalog(target), wgmma::catalog(target), decode::catalog(target), aids].concat()
}

/// Whether the matrix cores' kernels can move the operands, 16 bytes of the cache at a time.
fn suits_matrix_cores(work: &Work) -> bool {
    let Work { inputs, sizes, output, .. } = work;
    let suits = |cache: &TensorDesc| {
        cache.width().is_multiple_of(8) && has_aligned_rows(cache, 16) && cache.strides()[1] < 1 << 31
    };
    matches!(
        (inputs.keys.dtype(), inputs.values.dtype()),
        (DType::F16, DType::F16) | (DType::BF16, DType::BF16)
    ) && sizes.rows.min(sizes.positions) > 0
        && suits(&inputs.keys)
        && suits(&inputs.values)
        && has_aligned_rows(&inputs.queries, 8)
        && is_fully_aligned(output)
}

fn on_matrix_cores(props: &DeviceProps, work: &Work) -> Option<Box<dyn Engine>> {
    if !suits_matrix_cores(work) {
        None
    } else if let Some(engine) = decode::Step::plan(props, work) {
        Some(Box::new(engine))
    } else if let Some(engine) = wgmma::Warpgroups::plan(props, work) {
        Some(Box::new(engine))
    } else {
        Some(Box::new(mma::Warps::plan(props, work)?))
    }
}

/// The main kernel, and the work as that sees it.
fn choose(props: &DeviceProps, work: &Work) -> (Box<dyn Engine>, Work, DType) {
    let narrowed = if work.has_float_mask() { float_mask::narrowed(work) } else { Some(*work) };
    let fast =
        narrowed.and_then(|work| Some((on_matrix_cores(props, &work)?, work, work.inputs.keys.dtype())));
    fast.unwrap_or_else(|| (Box::new(float::Floats::plan(props, work)), *work, DType::F32))
}

pub(super) struct Flash {
    op: Attention,
    precision: DType,
    layer: Layer,
    float_mask: Option<FloatMask>,
    survey: Option<Survey>,
    engine: Box<dyn Engine>,
    merge: Option<Merge>,
    scratch: Scratch,
}

impl Flash {
    pub fn plan(props: &DeviceProps, signature: &Signature, op: Attention) -> Result<Self, Refusal> {
        let inputs = op.inputs(signature.inputs())?;
        let given = Work { op, inputs, output: *signature.output(), sizes: op.sizes(&inputs) };
        let (engine, work, precision) = choose(props, &given);
        let needs = engine.needs();
        let tiles = work.tiles(needs.tile_rows);
        for (what, found, limit) in [
            ("the number of tiles of queries", tiles, MAX_BLOCKS),
            ("the number of rows that share a cache head", work.rows(), 1 << 30),
        ] {
            if found > limit {
                return Err(Refusal::TooLarge { what, found, limit });
            }
        }
        let mut scratch = Scratch::default();
        let is_narrowed = given.has_float_mask() && !work.has_float_mask();
        let float_mask = is_narrowed.then(|| FloatMask::plan(props, &given, &mut scratch)).transpose()?;
        let survey = needs.has_survey.then(|| Survey::plan(&work, needs.tile_rows, &mut scratch));
        let merge = (needs.splits > 1).then(|| Merge::plan(&work, needs, &mut scratch));
        Ok(Self {
            op,
            precision,
            layer: Layer::new(&work, needs.tile_rows)?,
            float_mask,
            survey,
            engine,
            merge,
            scratch,
        })
    }
}

impl Launcher for Flash {
    fn kernels(&self) -> Vec<Kernel> {
        let (survey, merge) = (self.survey.map(|_| mask_map::kernel()), self.merge.map(|_| merge::kernel()));
        let [narrow, repair] = self.float_mask.as_ref().map_or([None, None], |mask| mask.kernels().map(Some));
        [narrow, survey, Some(self.engine.kernel()), merge, repair].into_iter().flatten().collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    /// Without the matrix cores, it loses to the BLAS's products.
    fn is_slower_than_its_parts(&self) -> bool {
        self.precision == DType::F32
    }

    fn precision(&self) -> DType {
        self.precision
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let inputs = self.op.inputs(at.inputs)?;
        let mask = match (&self.float_mask, inputs.mask) {
            (Some(float_mask), Some(mask)) => Some(float_mask.narrow(stream, mask, at.scratch)?),
            (_, mask) => mask,
        };
        let mut layer = self.layer.at(Inputs { mask, ..inputs }, at.outputs[0]);
        let mut aids = Aids { survey: [0; 2], targets: 0 };
        if let Some(survey) = self.survey {
            aids.survey = survey.launch(stream, layer, at.scratch)?;
        }
        let merge = self.merge.map(|merge| merge.at(at.scratch, at.outputs[0]));
        if let Some(merge) = merge {
            (layer.split_sums, layer.statistics, aids.targets) =
                (merge.sums, merge.statistics, merge.targets);
        }
        self.engine.launch(stream, layer, aids)?;
        merge.map_or(Ok(()), |merge| merge.launch(stream))?;
        self.float_mask.as_ref().map_or(Ok(()), |mask| mask.repair(stream, inputs, at.outputs[0], at.scratch))
    }
}
