//! The extension ops for which a device has registered a kernel.
//!
//! The host asks a device about an extension's node only through a kernel that is registered for that very op, and
//! it has no list of its ops. So they are learnt from the sources of the ordinary nodes that it does ask about. That
//! is early enough: the host measures a copy of each new graph before it places the graph itself.

use std::collections::HashMap;

use crate::ggml::host::{ExtensionOp, Tensor, ggml};
use crate::sync::Mutex;

/// How many extension nodes are looked at above one ordinary node. A layer is two.
const MAX_NODES_ABOVE: usize = 64;

/// The ops that one device has seen, and whether the host accepted its kernel for each.
#[derive(Default)]
pub struct ExtensionOps(Mutex<HashMap<ExtensionOp, bool>>);

impl ExtensionOps {
    /// Calls `register` once for the op of each extension node that `node` reads, directly or through others.
    /// Ops that gyre lacks get one too, so that they can use host fallback.
    pub fn learn(&self, node: Tensor, register: impl Fn(Tensor, ExtensionOp) -> bool) {
        if ggml().extensions.is_none() {
            return;
        }
        let mut found: Vec<_> = extension_sources(node).collect();
        for index in 0..MAX_NODES_ABOVE {
            let Some(&(source, op)) = found.get(index) else { break };
            self.0.lock().entry(op).or_insert_with(|| register(source, op));
            found.extend(extension_sources(source));
        }
    }

    /// Whether the host lets the device answer for `node`.
    pub fn covers(&self, node: Tensor) -> bool {
        node.extension().is_none_or(|op| self.0.lock().get(&op) == Some(&true))
    }
}

fn extension_sources(node: Tensor<'_>) -> impl Iterator<Item = (Tensor<'_>, ExtensionOp)> {
    node.sources().map(Tensor::owner).filter_map(|source| Some((source, source.extension()?)))
}
