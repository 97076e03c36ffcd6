//! The copies that a scheduler makes of a split's inputs from other backends.
//!
//! It copies each view by itself, also when many show the same bytes. Newer stable-diffusion.cpp has a view of its RoPE
//! table for each query and key of each block: for Z-Image, 4 MB some sixty times a step. Only the first need cross the bus.

use super::*;

/// A buffer, and an address and a length in it. Some backends number every buffer from the same address.
type Source = [usize; 3];

/// The copies made for the graph that is about to start. Nothing changes a source or a copy until it does.
#[derive(Default)]
pub struct InputCopies(Vec<(Source, Operand)>);

impl InputCopies {
    /// Another place that holds the bytes of `from`. If there is none, the caller has them copied to `to`.
    pub fn find_or_add(&mut self, from: Tensor, to: &Operand) -> Option<Operand> {
        let source = [from.buffer()?.addr().get(), from.data().addr(), from.span()];
        // Every known scheduler starts the graph after its copies. One that gave up instead shows it by starting over.
        if self.0.iter().any(|(_, place)| place.address() == to.address()) {
            self.clear();
        }
        let found = self.0.iter().find(|(known, _)| *known == source).map(|(_, place)| place.clone());
        if found.is_none() {
            self.0.push((source, to.clone()));
        }
        found
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
