//! What gyre knows about cards: their targets, capabilities and tuning.

mod props;
pub mod route;
mod target;

pub use props::DeviceProps;
pub use target::{Target, UnknownTarget, Vendor};
