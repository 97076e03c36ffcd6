//! The list of ops. Each has a module that holds its [`Definition`], and imports what all of them share from here.

// What all ops share.
mod cost;
mod definition;
pub mod elementwise;
mod params;
pub mod reference;
mod signature;
mod window;

// The ops.
mod add_rows;
mod argmax;
mod argsort;
pub mod attention;
mod attention_int8;
mod col2im;
mod concat;
pub mod convolution;
pub mod convrot;
mod copy;
mod count_equal;
mod depthwise;
pub mod four_bit;
pub mod fused_convolution;
mod get_rows;
mod group_norm;
pub mod hyper_connection;
mod im2col;
pub mod int8_epilogue;
mod int8_glu;
mod lightning_indexer;
pub mod linear;
mod map;
pub mod matmul;
mod matmul_id_int8;
mod matmul_int8;
mod moe_top_k;
mod out_prod;
pub mod pointwise;
pub mod recurrent;
mod reduce;
mod repeat;
mod resize;
mod rope;
pub mod rope_cache;
mod set_rows;
mod solve_triangular;
mod timesteps;
mod top_k_mask;
pub mod w4a8;

pub use self::argsort::sort_key;
pub use self::attention::Attention;
pub use self::convolution::{Convolution, Space, Window};
pub use self::convrot::Group;
use self::convrot::Scales;
pub use self::cost::Cost;
use self::definition::{
    Definition, F32_ACCUMULATION, FEW_ROUNDINGS, Layout, Properties, exactly, with_optional,
};
pub use self::depthwise::Pooling;
pub use self::fused_convolution::FusedConvolution;
pub use self::group_norm::GroupNorm;
pub use self::im2col::Unfold;
pub use self::int8_epilogue::Int8Epilogue;
pub use self::int8_glu::Int8Glu;
pub use self::linear::Linear;
pub use self::map::{Function, Unary};
pub use self::moe_top_k::MoeTopK;
pub use self::params::Params;
use self::params::{Constructor, Parsed};
pub use self::pointwise::Pointwise;
pub use self::recurrent::{Recurrence, SsmConv, UpdateRule};
pub use self::reduce::{Reduction, SoftMax};
use self::reference::Reference;
pub use self::resize::{Resize, Sampling};
pub use self::rope::{Rope, RopeMode, Yarn};
pub use self::rope_cache::RopeCache;
pub use self::signature::Signature;
pub use self::timesteps::Timesteps;
pub use self::top_k_mask::TopKMask;
pub use self::w4a8::W4a8;
use crate::formats::DType;
use crate::tensor::{Refusal, Tensor, TensorDesc};

/// An operation with its parameters. Shapes are innermost first: a matmul has M rows of activations, N outputs
/// and K inputs.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Op {
    /// Rotates F32 rows `[K, ...]` and quantizes each with one scale, into the form that
    /// [`convrot::Packed`] describes.
    QuantizeConvRot {
        /// The size of the rotation.
        group: Group,
    },
    /// The exact INT8 linear layer. Its inputs are I8 weights `[K, N]`, already rotated; activations, either
    /// F32 `[K, ...]` or packed; N F32 weight scales; and optionally N F32 biases. The result is F32 `[N, ...]`.
    MatMulInt8 {
        /// The rotation to give F32 activations before they are quantized. Packed ones already have theirs.
        group: Option<Group>,
    },
    /// [`Op::MatMulInt8`] with other scales as inputs, or with four-bit weights. Only the ggml plugin makes it.
    #[doc(hidden)]
    MatMulInt8With {
        /// The rotation to give F32 activations.
        group: Option<Group>,
        /// Which follow the activations. The bias is still last, and optional.
        scales: Scales,
    },
    /// Float or block weights `[K, N, a, b]` times activations `[K, M, c, d]`, giving F32 `[N, M, c, d]`.
    /// Each weight matrix serves `c / a` and `d / b` consecutive batches.
    ///
    /// The activations are F32, or F16 or BF16 beside float weights. Devices may round them to the type of float
    /// weights, or to F16 or BF16 for FP8, and for block weights may quantize each 32 of them to 8 bits with an F32 scale.
    MatMul,
    /// [`Op::MatMul`] for a mixture of experts. Weights `[K, N, E]`, F32 activations `[K, I, T]` and I32 ids `[U, T]` give F32
    /// `[N, U, T]`, whose row `(u, t)` is the expert with id `(u, t)` times the activations `(u % I, t)`.
    /// An id that names no expert gives zeros.
    MatMulId,
    /// [`Op::MatMulId`] with the arithmetic of [`Op::MatMulInt8`]. Its inputs are I8 weights `[K, N, E]`, contiguous
    /// activations, ids, and an F32 scale for each row of weights. Only the ggml plugin makes it.
    #[doc(hidden)]
    MatMulIdInt8 {
        /// The rotation to give the activations.
        group: Group,
    },
    /// Matmuls fused with the norm before them and with their epilogue. Only the fusion passes make it.
    #[doc(hidden)]
    Linear(Linear),
    /// The INT8 layer fused with its epilogue. Only the fusion passes make it.
    #[doc(hidden)]
    Int8Epilogue(Int8Epilogue),
    /// Two INT8 layers with the same packed activations, fused with their GLU. Only the fusion passes make it.
    #[doc(hidden)]
    Int8Glu(Int8Glu),
    /// RoPE fused with the writes to a KV cache. Only the fusion passes make it.
    #[doc(hidden)]
    RopeCache(RopeCache),
    /// MoE top-k: the ops that select and weigh experts, fused. Only the fusion passes make it.
    #[doc(hidden)]
    #[serde(rename = "Routing")]
    MoeTopK(MoeTopK),
    /// Fused pointwise ops, whose expression [`Signature::pointwise`] holds. Only the fusion passes make it.
    #[doc(hidden)]
    #[serde(rename = "Formula")]
    Pointwise,
    /// Picks rows of a float, block or I32 table `[K, H, a, b]` by I32 indices `[M, a, b]`, giving `[K, M, a, b]`
    /// in F32, or in I32 from I32. An index that names no row gives zeros.
    GetRows,
    /// A linear or expert layer with grouped 4-bit weights.
    W4a8(W4a8),
    /// Attention over a plain or a paged cache, giving F32 `[value width, heads, queries, sequences]`.
    Attention(Attention),
    /// [`Op::Attention`] with no option but its scale, for which a device may round the queries, keys, softmax weights
    /// and values to eight bits. Only the ggml plugin makes it, in INT8 mode.
    #[doc(hidden)]
    AttentionInt8 {
        /// Multiplies each dot product of a query and a key.
        scale: f32,
    },
    /// A function of one or two F32, F16 or BF16 inputs with any strides. The result has the first one's type
    /// and shape, and the second is broadcast to that shape.
    Map(Function),
    /// [`Op::Map`] of the two halves of each row of one input, as in a split GLU. The last value of an odd row is unused.
    MapHalves {
        /// A function of two values.
        function: Function,
        /// Whether its first argument is the second half.
        swapped: bool,
    },
    /// Adds to each row of `[K, U, T, b]` the row of a table `[K, E]` that I32 ids `[U, T]` name, as expert
    /// biases need (ggml's `ADD_ID`). An id that names no row adds zeros.
    AddRows,
    /// A norm, the sum or the softmax of each F32 row.
    Reduce(Reduction),
    /// Rotary position embedding.
    Rope(Rope),
    /// The columns of each F32 row in the order of their values, as I32. Equal values keep their order.
    ArgSort {
        /// Whether the largest comes first.
        descending: bool,
        /// How many columns to give.
        count: usize,
    },
    /// A 2-D convolution.
    Convolution(Convolution),
    /// The patches of images as rows, also known as im2col.
    Unfold(Unfold),
    /// Padding, or nearest-neighbour upscaling.
    Resize(Resize),
    /// Layer norm over groups of channels.
    GroupNorm(GroupNorm),
    /// The sinusoidal embedding of a diffusion model's timesteps.
    Timesteps(Timesteps),
    /// Copies values in order. A stated result may have any shape that holds as many.
    ///
    /// Any type is copied to itself bit for bit. I32 and the [cache types](crate::attention::CACHE_TYPES) convert
    /// to each other through F32; I32 is rounded toward zero, and blocks are those of ggml's CPU backend on x86.
    /// FP8 converts to any of them.
    Copy {
        /// The result's type.
        to: DType,
    },
    /// Writes rows `[K, M, a, b]` at I32 or I64 row indices `[M, c, d]` of a table `[K, H, a, b]`, converting as
    /// [`Op::Copy`] does. The table is the third input, and is itself the result.
    ///
    /// The indices are broadcast over `a` and `b`. One that names no row writes nothing, and a row that is named
    /// twice gets the last of its rows.
    SetRows,
    /// Row indices, with -1 in place of each that is negative or comes again later in its list. Only the fusion
    /// passes make it.
    #[doc(hidden)]
    LastRows,
    /// [`Op::SetRows`] by indices that name no row twice. Only the fusion passes make it.
    #[doc(hidden)]
    SetDistinctRows,
    /// Repeats a tensor along each axis.
    Repeat {
        /// The result's shape.
        shape: [usize; 4],
    },
    /// Joins two tensors of one type.
    Concat {
        /// The only axis on which their sizes may differ.
        axis: usize,
    },
    /// The column of the largest value in each row of F32 `[K, a, b, c]`, as I32 `[a, b, c]`. The last of equal values
    /// wins, as on ggml's CPU backend. NaNs are ignored, where ggml restarts its search after each, and a row with no
    /// other value gives 0.
    ArgMax,
    /// A linear recurrence over the tokens, such as gated delta net or Mamba's scan. Its second result is the new states.
    Recurrence(Recurrence),
    /// The short causal convolution of a recurrent layer.
    SsmConv(SsmConv),
    /// Scores keys for sparse attention. F32 queries `[K, H, T, S]`, keys `[K, 1, N, S]`, F32 head weights
    /// `[H, T, 1, S]` and an F16 mask `[N, T, 1, s]`, which is broadcast, give F32 `[N, T, 1, S]`.
    ///
    /// A score is the mask plus the weighted sum over the heads of `max(query · key, 0)`. Where the mask is negative
    /// infinity, so is the score, whatever the key holds. The keys are floats, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1 or IQ4_NL.
    /// Unless they are F32 or BF16, devices may round both factors to the precision of F16.
    LightningIndexer,
    /// Hides the keys that sparse attention did not pick.
    TopKMask(TopKMask),
    /// The first step of a hyper-connection. Sums F32 residual streams `[K, S, T]` by F32 weights `[S, T]`, giving `[K, T]`.
    HcPre {
        /// Multiplies the result.
        scale: f32,
        /// Whether the weights are instead the sigmoids of gates `[K, S, T]`.
        gated: bool,
    },
    /// Makes the mixing matrices of a hyper-connection with four streams, as F32 `[4, 4, T]`.
    ///
    /// Its F32 inputs are logits `[24, T]`, at least three scales, and 24 biases. It takes the last 16 logits times the
    /// third scale, plus their biases, through a softmax of each row and then Sinkhorn's iteration.
    HcComb {
        /// Is added to the softmax, and to each sum that is divided by.
        epsilon: f32,
        /// How often the rows and then the columns are normalized. The softmax counts as the first time for the rows.
        iterations: u16,
    },
    /// The last step of a hyper-connection. Adds a layer's output `[K, T]` to each of the residual streams `[K, S, T]`,
    /// times its weight in `[S, T]`. All are F32.
    ///
    /// Optional matrices `[S, S, T]` mix the streams first. A row says what one stream gives to each.
    HcPost,
    /// [`Op::Convolution`] in three dimensions. Weights `[width, height, depth, channels * outputs]` slide over volumes
    /// `[width, height, depth, channels * images]`, giving `[width, height, depth, outputs * images]`.
    Convolution3d {
        /// Its size is the weights'.
        window: Window,
        /// How many of the last axis belong to one image.
        channels: u32,
        /// Whether a third input holds an F32 bias for each output.
        bias: bool,
    },
    /// A convolution fused with the ops around it. Only the fusion passes make it.
    #[doc(hidden)]
    FusedConvolution(FusedConvolution),
    /// The transpose of a convolution without padding: each value of the F32 images adds a multiple of the weights to
    /// the result. The F32 or F16 weights are `[width, outputs, channels]` for a line, and `[width, height, outputs,
    /// channels]` for a plane. Devices may round the images to the weights' type.
    TransposedConvolution {
        /// A line or a plane.
        space: Space,
        /// The steps in the result between neighbouring inputs. The second is 1 for a line.
        stride: [u32; 2],
    },
    /// Convolves each channel of F32 images `[width, height, channels, images]` with its own F32 or F16 weights, from
    /// `[width, height, 1, channels]`. A stated result may be channels-last in memory.
    DepthwiseConvolution {
        /// Its size is the weights', and one tap deep.
        window: Window,
    },
    /// Pools each channel of F32 images `[width, height, channels, images]`.
    Pool {
        /// One tap deep, and without dilation.
        window: Window,
        /// What it makes of the values.
        pooling: Pooling,
    },
    /// col2im along a line. Adds up overlapping float patches `[taps * channels, places]`, giving `[length, channels]`
    /// of their type.
    FoldLine {
        /// How many a patch has, each with its taps together.
        channels: usize,
        /// The step between patches.
        stride: usize,
        /// How much is cut from each end.
        padding: usize,
    },
    /// Sums the outer products of the rows of F32 `[N, K, a, b]` and `[M, K, c, d]`, giving `[N, M, c, d]`. Batches are
    /// shared as in [`Op::MatMul`].
    OutProd,
    /// Solves `A X = B` for lower triangular F32 matrices `[N, N, a, b]` and right-hand sides `[K, N, a, b]`. What lies
    /// above the diagonal is ignored.
    SolveTriangular,
    /// How many values of two I32 tensors of one shape are equal, as one I64.
    CountEqual,
}

/// The names by which the C API builds ops. Those of [`Op::Map`] come from its functions.
const CONSTRUCTORS: &[&[Constructor]] = &[
    convrot::CONSTRUCTORS,
    matmul_int8::CONSTRUCTORS,
    matmul::CONSTRUCTORS,
    w4a8::CONSTRUCTORS,
    attention::CONSTRUCTORS,
    reduce::CONSTRUCTORS,
    rope::CONSTRUCTORS,
    recurrent::CONSTRUCTORS,
    argmax::CONSTRUCTORS,
    argsort::CONSTRUCTORS,
    get_rows::CONSTRUCTORS,
    add_rows::CONSTRUCTORS,
    set_rows::CONSTRUCTORS,
    copy::CONSTRUCTORS,
    repeat::CONSTRUCTORS,
    concat::CONSTRUCTORS,
    convolution::CONSTRUCTORS,
    depthwise::CONSTRUCTORS,
    im2col::CONSTRUCTORS,
    col2im::CONSTRUCTORS,
    resize::CONSTRUCTORS,
    group_norm::CONSTRUCTORS,
    timesteps::CONSTRUCTORS,
    lightning_indexer::CONSTRUCTORS,
    top_k_mask::CONSTRUCTORS,
    hyper_connection::CONSTRUCTORS,
    out_prod::CONSTRUCTORS,
    solve_triangular::CONSTRUCTORS,
    count_equal::CONSTRUCTORS,
];

impl Op {
    /// The only dispatch over the ops.
    fn definition<T>(&self, then: impl FnOnce(&dyn Definition) -> T) -> T {
        match *self {
            Self::QuantizeConvRot { group } => then(&convrot::Quantize { group }),
            Self::MatMulInt8 { group } => then(&matmul_int8::MatMulInt8 { group, scales: Scales::USUAL }),
            Self::MatMulInt8With { group, scales } => then(&matmul_int8::MatMulInt8 { group, scales }),
            Self::MatMul => then(&matmul::MatMul),
            Self::MatMulId => then(&matmul::MatMulId),
            Self::MatMulIdInt8 { group } => then(&matmul_id_int8::MatMulIdInt8 { group }),
            Self::Linear(op) => then(&op),
            Self::Int8Epilogue(op) => then(&op),
            Self::Int8Glu(op) => then(&op),
            Self::RopeCache(op) => then(&op),
            Self::MoeTopK(op) => then(&op),
            Self::Pointwise => then(&Pointwise::default()),
            Self::GetRows => then(&get_rows::GetRows),
            Self::W4a8(op) => then(&op),
            Self::Attention(op) => then(&op),
            Self::AttentionInt8 { scale } => then(&attention_int8::AttentionInt8(Attention::new(scale))),
            Self::Map(function) => then(&map::Map(function)),
            Self::MapHalves { function, swapped } => then(&map::MapHalves { function, swapped }),
            Self::AddRows => then(&add_rows::AddRows),
            Self::Reduce(op) => then(&op),
            Self::Rope(op) => then(&op),
            Self::Recurrence(op) => then(&op),
            Self::SsmConv(op) => then(&op),
            Self::ArgMax => then(&argmax::ArgMax),
            Self::ArgSort { descending, count } => then(&argsort::ArgSort { descending, count }),
            Self::Convolution(Convolution { window, bias }) => {
                then(&convolution::Direct { window, space: Space::Plane, bias })
            }
            Self::Convolution3d { window, channels, bias } => {
                then(&convolution::Direct { window, space: Space::Volume { channels }, bias })
            }
            Self::FusedConvolution(op) => then(&op),
            Self::TransposedConvolution { space, stride } => then(&convolution::Transposed { space, stride }),
            Self::DepthwiseConvolution { window } => then(&depthwise::Depthwise(window)),
            Self::Pool { window, pooling } => then(&depthwise::Pool { window, pooling }),
            Self::FoldLine { channels, stride, padding } => {
                then(&col2im::FoldLine { channels, stride, padding })
            }
            Self::Unfold(op) => then(&op),
            Self::Resize(op) => then(&op),
            Self::GroupNorm(op) => then(&op),
            Self::Timesteps(op) => then(&op),
            Self::Copy { to } => then(&copy::CopyTo(to)),
            Self::SetRows | Self::SetDistinctRows => then(&set_rows::SetRows),
            Self::LastRows => then(&set_rows::LastRows),
            Self::Repeat { shape } => then(&repeat::Repeat { shape }),
            Self::Concat { axis } => then(&concat::Concat { axis }),
            Self::LightningIndexer => then(&lightning_indexer::LightningIndexer),
            Self::TopKMask(op) => then(&op),
            Self::HcPre { scale, gated } => then(&hyper_connection::Pre { scale, gated }),
            Self::HcComb { epsilon, iterations } => then(&hyper_connection::Comb { epsilon, iterations }),
            Self::HcPost => then(&hyper_connection::Post),
            Self::OutProd => then(&out_prod::OutProd),
            Self::SolveTriangular => then(&solve_triangular::SolveTriangular),
            Self::CountEqual => then(&count_equal::CountEqual),
        }
    }

    /// A name for logs and reports.
    pub fn name(&self) -> &'static str {
        self.definition(|op| op.properties().name)
    }

    /// Whether output `output` may be the very memory of input `input`, if both have the same type and layout.
    #[doc(hidden)]
    pub fn may_alias(&self, input: usize, output: usize) -> bool {
        output == 0 && self.definition(|op| op.properties().in_place.contains(&input))
            || self.input_updated_by(output) == Some(input)
    }

    fn input_updated_by(&self, output: usize) -> Option<usize> {
        let (first_input, first_output) = self.definition(|op| op.properties().state)?;
        Some(first_input + output.checked_sub(first_output)?)
    }

    /// Whether the first output may be the very memory of input `index`, if that has the same type and layout.
    pub fn may_overwrite(&self, index: usize) -> bool {
        self.may_alias(index, 0)
    }

    /// The input that the first output must be, because the op writes only a part of it.
    pub fn updated_input(&self) -> Option<usize> {
        self.input_updated_by(0)
    }

    /// Checks `inputs`, and describes the first output, which for most ops is the only one.
    ///
    /// Packed activations hide their rows, so `unpacked` is the shape that they were made from. A copy takes
    /// it as the shape of its result, if that holds as many values.
    pub fn output(&self, inputs: &[TensorDesc], unpacked: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        self.definition(|op| op.output(inputs, unpacked))
    }

    /// As [`Self::output`], for every output.
    pub fn outputs(
        &self,
        inputs: &[TensorDesc],
        unpacked: Option<[usize; 4]>,
    ) -> Result<Vec<TensorDesc>, Refusal> {
        let first = self.output(inputs, unpacked)?;
        Ok([first].into_iter().chain(self.definition(|op| op.other_outputs(inputs, &first))?).collect())
    }
}
