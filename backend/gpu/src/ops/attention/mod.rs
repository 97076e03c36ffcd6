//! Flash attention. One of four main kernels does the work. Where they pay, a mask block map comes before it, and a
//! split-KV merge after it.

mod decode;
mod float;
mod float_mask;
mod heads;
pub(super) mod int8;
mod mask_map;
mod merge;
mod mma;
mod problem;
mod wgmma;

use gyre_ops::Attention;
use gyre_ops::attention::{Inputs, Sizes};

use self::float_mask::FloatMask;
use self::heads::Heads;
use self::mask_map::MaskMapPass;
use self::problem::Problem;
use super::args::{AttentionMergeParams, AttentionParams, KeyPrefetch, MaskMap};
use super::candidate::Candidate;
use super::*;

/// AMD counts a grid's threads in 32 bits.
const MAX_BLOCKS: usize = 1 << 23;
const MAX_SPLITS: usize = 128;
const MAX_CLUSTER: usize = 8;

type AttentionCandidate = Candidate<Problem, MainPlan>;

const CANDIDATES: [AttentionCandidate; 4] =
    [decode::CANDIDATE, wgmma::CANDIDATE, mma::CANDIDATE, float::CANDIDATE];

/// A candidate's plan: its kernel, and what it needs of the launches around it.
struct MainPlan {
    kernel: Kernel,
    /// As [`Launcher::precision`].
    precision: DType,
    /// The problem as the kernel sees it, which may be with the mask downcast to F16.
    problem: Problem,
    tile_rows: usize,
    /// If it needs a mask block map, what the kernel that builds that should prefetch.
    mask_map: Option<KeyPrefetch>,
    /// The KV splits that it leaves to the merge kernel. With one, there is no merge.
    splits: usize,
    /// If only some rows are split, how many. The kernel then records the output row of each.
    split_rows: Option<usize>,
    launch: Box<MainLaunch>,
}

/// Launches the main kernel. It runs only after [`plan`] has bounded the number of tiles.
type MainLaunch =
    dyn Fn(&mut dyn Dispatch, &Kernel, AttentionParams, Workspace) -> Result<(), Error> + Send + Sync;

/// Workspace pointers of the main kernel. Those that are not used are 0.
#[derive(Clone, Copy, Zeroable)]
struct Workspace {
    mask_map: MaskMap,
    /// The output row of each split row.
    targets: u64,
    /// A byte for each row of the mask. If given, the F32 kernel runs only the tiles of marked rows.
    marks: u64,
    mark_strides: [u64; 3],
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    let reads_f16_masks = (mma::CANDIDATE.requires)(&target.caps());
    let for_masks = if reads_f16_masks { vec![mask_map::KERNEL, float_mask::KERNEL] } else { vec![] };
    [candidate::kernels(&CANDIDATES, target), for_masks, vec![merge::KERNEL], int8::catalog(target)].concat()
}

struct FlashAttention {
    /// Complete but for its addresses.
    params: AttentionParams,
    float_mask: Option<FloatMask>,
    mask_map: Option<MaskMapPass>,
    main: MainPlan,
    merge: Option<AttentionMergeParams>,
    scratch: Scratch,
    /// Its position among the inputs.
    page_table: Option<usize>,
}

pub(super) fn plan(props: &DeviceProps, signature: &Signature, op: Attention) -> PlanResult {
    let given = Problem::new(signature, op)?;
    let main = candidate::select(&CANDIDATES, props, &given)?.expect("the F32 kernel takes every problem");
    let MainPlan { problem, tile_rows, .. } = main;
    check_limits([
        ("the number of tiles of queries", problem.tiles(tile_rows), MAX_BLOCKS),
        ("the number of rows that share a cache head", problem.rows(), 1 << 30),
    ])?;
    let mut scratch = Scratch::default();
    let downcasts_mask = given.has_float_mask() && !problem.has_float_mask();
    let float_mask = downcasts_mask.then(|| FloatMask::plan(props, &given, &mut scratch)).transpose()?;
    let mask_map = main.mask_map.map(|key_prefetch| MaskMapPass::plan(&main, key_prefetch, &mut scratch));
    let merge = (main.splits > 1).then(|| AttentionMergeParams::plan(&main, &mut scratch));
    let params = AttentionParams::new(&problem, tile_rows)?;
    let page_table = op.inputs(&Vec::from_iter(0..signature.inputs().len()))?.page_table;
    Ok(Box::new(FlashAttention { params, float_mask, mask_map, main, merge, scratch, page_table }))
}

impl Launcher for FlashAttention {
    fn kernels(&self) -> Vec<Kernel> {
        let (mask_map, merge) = (self.mask_map.map(|_| mask_map::KERNEL), self.merge.map(|_| merge::KERNEL));
        let [downcast, fixup] =
            self.float_mask.as_ref().map_or([None, None], |mask| mask.kernels().map(Some));
        [downcast, mask_map, Some(self.main.kernel.clone()), merge, fixup].into_iter().flatten().collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    /// The addresses of the keys depend on it, and decode computes those while the previous kernel runs.
    fn pdl_inputs(&self) -> &[usize] {
        self.page_table.as_slice()
    }

    /// Without tensor cores, it is slower than separate BLAS matmuls.
    fn is_slower_than_its_parts(&self) -> bool {
        self.main.precision == DType::F32
    }

    fn precision(&self) -> DType {
        self.main.precision
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let inputs = self.main.problem.op.inputs(at.inputs)?;
        let mask = match (&self.float_mask, inputs.mask) {
            (Some(float_mask), Some(mask)) => Some(float_mask.downcast(stream, mask, at.scratch)?),
            (_, mask) => mask,
        };
        let mut params = self.params.at(Inputs { mask, ..inputs }, at.outputs[0]);
        params.is_table_ready = at.neighbours.is_hazard_free.into();
        let mut workspace = Workspace::zeroed();
        if let Some(pass) = self.mask_map {
            workspace.mask_map = pass.launch(stream, params, at.scratch)?;
        }
        let merge = self.merge.map(|merge| merge.at(at.scratch, at.outputs[0]));
        if let Some(merge) = merge {
            (params.split_acc, params.statistics, workspace.targets) =
                (merge.acc, merge.statistics, merge.targets);
        }
        (self.main.launch)(stream, &self.main.kernel, params, workspace)?;
        merge.map_or(Ok(()), |merge| merge.launch(stream))?;
        self.float_mask.as_ref().map_or(Ok(()), |mask| mask.fix_up(stream, inputs, at.outputs[0], at.scratch))
    }
}
