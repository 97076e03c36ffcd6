//! Fusion: passes that turn a list of steps into fewer steps with the same results.
//!
//! Steps are lifted into a dataflow graph, the [`Flow`], in which every intermediate result is a value with no
//! address. The passes rewrite that graph, and memory is then assigned again to the values that are left. So the
//! original allocator's reuse of memory, which assumed that nodes run one by one, neither breaks nor prevents a fusion.

mod attention;
mod convolution;
mod convolution_ends;
mod copies;
mod epilogue;
mod flow;
mod glu;
mod hyper_connection;
mod lift;
mod linear;
mod memory;
mod moe_top_k;
mod packing;
mod pointwise;
mod recurrent;
mod rewrite;
mod rope_cache;
mod row_indices;

use std::collections::{BTreeMap, HashMap};
use std::ops::{Bound, Index, Range};
use std::sync::{Arc, Weak};

use gyre_ops::pointwise::{Indexer, MAX_AXES, Output, Term};
use gyre_ops::{
    Attention, DType, Function, Int8Epilogue, Linear, MoeTopK, Op, Pointwise, Reduction, RopeCache,
    Signature, SoftMax, Space, TensorDesc, Unary, Unfold,
};

use self::flow::{Access, Flow, Node, NodeId, ValueId};
pub use self::memory::Workspace;
use self::rewrite::{NewNode, Rewrite};
use crate::device::overlap;
use crate::{Device, Operand, Step};

/// In order. Each looks at one node, and may rewrite the nodes around it.
const PASSES: &[fn(&mut Flow, flow::NodeId) -> Option<()>] = &[
    copies::elide,
    convolution::fuse,
    convolution_ends::fuse_inputs,
    convolution_ends::fuse_epilogue,
    attention::fuse,
    copies::elide_before_attention,
    recurrent::fuse,
    linear::fuse,
    packing::share,
    glu::fuse,
    epilogue::fuse,
    row_indices::share,
    rope_cache::fuse,
    moe_top_k::fuse,
    hyper_connection::fuse,
];

/// Fuses `steps` for `device`. The new steps leave the same values at the addresses `kept`, and in any result that
/// no step reads.
///
/// Whatever else `steps` write is scratch, and so is `workspace`: the new steps must not run at the same time as
/// others that were made with it. Where fusing gains nothing, or lacks memory or a kernel, the steps stay as they are.
pub fn fuse(
    steps: Vec<Step>,
    kept: &[Range<usize>],
    device: &dyn Device,
    workspace: &mut Workspace,
) -> Vec<Step> {
    if !device.fuses() || steps.len() < 2 {
        return steps;
    }
    let mut flow = lift::lift(&steps, kept, device);
    let pool = memory::Pool::of(&flow);
    for pass in PASSES {
        for node in flow.order() {
            if flow.is_live(node) {
                pass(&mut flow, node);
            }
        }
    }
    // A fused pointwise expression grows from its last node towards its inputs.
    for node in flow.order().into_iter().rev() {
        if flow.is_live(node) {
            pointwise::fuse(&mut flow, node);
        }
    }
    if !flow.is_rewritten {
        return steps;
    }
    let fused = memory::place(&flow, pool, workspace).and_then(|fused| device.load(&fused).map(|()| fused));
    fused.unwrap_or_else(|why| {
        log::warn!("{} runs a graph of {} nodes unfused: {why}", device.info().name, steps.len());
        steps
    })
}
