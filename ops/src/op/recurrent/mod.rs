//! The ops of recurrent layers, which carry a state of fixed size from token to token.
//!
//! All data is F32, for N sequences of T tokens each.

mod conv;
mod recurrence;
mod reference;
mod state;

pub use self::conv::{ConvInputs, SsmConv};
pub use self::recurrence::{Inputs, KeyNorm, Recurrence, Sizes, TokenRows, UpdateRule};
pub use self::state::{StateCache, States};
use super::*;

// | `gated_delta_net` | q, k, v, g, beta, states | `snapshots` = 1 |
// | `ssm_scan` | C, B, x, dt, A, states, rows | `snapshots` = 1 |
// | `gated_linear_attention` | q, k, v, decay, states | `scale` = 1, `snapshots` = 1 |
// | `rwkv6` | r, k, v, decay, bonus, states | `snapshots` = 1 |
// | `rwkv7` | r, k, v, decay, a, b, states | `snapshots` = 1 |
// | `ssm_conv` | x, weights | |
pub(super) const CONSTRUCTORS: &[Constructor] = &[
    ("gated_delta_net", |params| named(UpdateRule::GatedDelta, params)),
    ("ssm_scan", |params| named(UpdateRule::Mamba, params)),
    ("gated_linear_attention", |params| {
        named(UpdateRule::GatedLinear { scale: params.or("scale", 1.0)? }, params)
    }),
    ("rwkv6", |params| named(UpdateRule::Rwkv6, params)),
    ("rwkv7", |params| named(UpdateRule::Rwkv7, params)),
    ("ssm_conv", |_| Ok(Op::SsmConv(SsmConv::default()))),
];

fn named(rule: UpdateRule, params: &mut Params) -> Parsed<Op> {
    Ok(Op::Recurrence(Recurrence::new(rule, params.or("snapshots", 1)?)))
}
