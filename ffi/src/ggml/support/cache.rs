//! The signatures that a device has accepted lately.
//!
//! A host asks about every node each time that it builds a graph, while the card is idle, and a model's blocks repeat a
//! few dozen signatures. Planning each node anew would take a twentieth of a diffusion step on a fast card.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use gyre_ops::{Refusal, Signature, TensorDesc};

use crate::sync::Mutex;

/// The models of a diffusion pipeline have a few hundred between them. A language model's change with each batch.
const MAX_SIGNATURES: usize = 1024;

#[derive(Default)]
pub struct SupportCache(Mutex<Accepted>);

#[derive(Default)]
struct Accepted {
    /// An op's parameters have floats, and so no hash.
    by_output: HashMap<TensorDesc, Vec<Signature>>,
    /// The output of each signature, oldest first.
    outputs: VecDeque<TensorDesc>,
}

impl Accepted {
    fn insert(&mut self, signature: Signature) {
        if self.outputs.len() == MAX_SIGNATURES {
            self.forget_oldest();
        }
        self.outputs.push_back(*signature.output());
        self.by_output.entry(*signature.output()).or_default().push(signature);
    }

    fn forget_oldest(&mut self) {
        match self.outputs.pop_front().map(|output| self.by_output.entry(output)) {
            Some(Entry::Occupied(mut known)) if known.get().len() > 1 => drop(known.get_mut().remove(0)),
            Some(Entry::Occupied(known)) => drop(known.remove()),
            _ => {}
        }
    }
}

impl SupportCache {
    /// Calls `plan` on `signature`, unless it is known to accept it.
    pub fn check(
        &self,
        signature: Signature,
        plan: impl FnOnce(&Signature) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let is_among = |known: &Vec<Signature>| known.iter().rev().any(|it| *it == signature);
        if self.0.lock().by_output.get(signature.output()).is_some_and(is_among) {
            return Ok(());
        }
        plan(&signature).map(|()| self.0.lock().insert(signature))
    }
}

#[cfg(test)]
mod tests {
    use gyre_ops::{DType, Function, Op};

    use super::*;

    /// Whether the planner is asked about a scaling of four values, which it accepts unless `factor` is negative.
    fn asks(cache: &SupportCache, factor: f32) -> bool {
        let desc = TensorDesc::contiguous(DType::F32, &[4]).unwrap();
        let signature = Signature::new(Op::Map(Function::Scale { factor, offset: 0.0 }), vec![desc], desc);
        let mut is_asked = false;
        let verdict = cache.check(signature.unwrap(), |_| {
            is_asked = true;
            if factor < 0.0 { Err(Refusal::Op { name: "it".into() }) } else { Ok(()) }
        });
        assert_eq!(verdict.is_err(), factor < 0.0);
        is_asked
    }

    #[test]
    fn only_the_very_same_signature_is_accepted_without_planning() {
        let cache = SupportCache::default();
        let asked = [1.0, 2.0, 1.0, -1.0, -1.0].map(|factor| asks(&cache, factor));
        assert_eq!(asked, [true, true, false, true, true]);
    }

    #[test]
    fn the_oldest_signature_is_evicted() {
        let cache = SupportCache::default();
        assert!((0..=MAX_SIGNATURES).all(|factor| asks(&cache, factor as f32)));
        assert_eq!([MAX_SIGNATURES, 1, 0].map(|factor| asks(&cache, factor as f32)), [false, false, true]);
    }
}
