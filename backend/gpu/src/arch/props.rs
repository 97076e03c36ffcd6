//! What planners know about a card.

use crate::arch::Target;
use crate::arch::route::{self, Int8Preference, Int8Route};
use crate::arch::tuned::Tuned;

/// All that a planner may know, so that a plan is a pure function of this and a signature.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceProps {
    /// The instruction set.
    pub target: Target,
    /// How many SMs, compute units or workgroup processors the card has.
    pub sm_count: u32,
    /// The peak rate of its memory, or 0 if that is not known.
    pub bytes_per_microsecond: u32,
    /// The size of its L2 cache, or 0 if that is not known.
    pub l2_bytes: u32,
    /// What runs INT8 GEMMs.
    pub int8_route: Int8Route,
    /// What runs them when the BLAS declines. Never [`Int8Route::Blas`].
    pub own_route: Int8Route,
    /// What `gyre tune` has measured on the card.
    pub tuned: Tuned,
}

impl DeviceProps {
    /// A card on its own kernels, of which nothing more is known.
    pub(crate) fn untuned(target: Target, sm_count: u32) -> Self {
        let own_route = route::choose(&target, &[], Int8Preference::Auto).own_route;
        Self {
            target,
            sm_count,
            bytes_per_microsecond: 0,
            l2_bytes: 0,
            int8_route: own_route,
            own_route,
            tuned: Tuned::default(),
        }
    }
}
