//! The nodes that a device has accepted lately.
//!
//! A host asks about every node each time that it builds a graph, while the card is idle, and a model's blocks repeat a
//! few dozen kinds. Translating and planning each anew would take a twentieth of a diffusion step on a fast card.

use std::collections::VecDeque;
use std::sync::Arc;

use gyre_ops::Refusal;
use rustc_hash::FxHashSet;

use crate::ggml::abi::GGML_MAX_SRC;
use crate::ggml::host::Tensor;
use crate::sync::Mutex;

/// The models of a diffusion pipeline have a few hundred between them. A language model's change with each batch.
const MAX_KEYS: usize = 1024;

/// Appends all that the support check reads of `node`. Of addresses, that is their alignment and their overlap.
pub fn write_key(node: Tensor, key: &mut Vec<usize>) {
    key.push(node.op_number() as usize);
    node.write_parameters(key);
    node.describe(key);
    for (index, source) in (0..GGML_MAX_SRC).filter_map(|index| Some((index, node.source(index)?))) {
        key.push(2 * index + usize::from(source.overlaps(node)));
        source.describe(key);
    }
}

#[derive(Default)]
pub struct SupportCache(Mutex<Accepted>);

#[derive(Default)]
struct Accepted {
    keys: FxHashSet<Arc<[usize]>>,
    oldest_first: VecDeque<Arc<[usize]>>,
    /// The last key asked for, kept for its capacity.
    wanted: Vec<usize>,
}

impl Accepted {
    fn insert(&mut self, key: Arc<[usize]>) {
        if let Some(oldest) = self.oldest_first.front().filter(|_| self.oldest_first.len() == MAX_KEYS) {
            self.keys.remove(oldest);
            self.oldest_first.pop_front();
        }
        self.keys.insert(key.clone());
        self.oldest_first.push_back(key);
    }
}

impl SupportCache {
    /// Calls `check`, unless it has accepted a node with the same key.
    pub fn check(
        &self,
        write_key: impl FnOnce(&mut Vec<usize>),
        check: impl FnOnce() -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let key = {
            let Accepted { keys, wanted, .. } = &mut *self.0.lock();
            wanted.clear();
            write_key(wanted);
            if keys.contains(&wanted[..]) {
                return Ok(());
            }
            Arc::from(&wanted[..])
        };
        check().map(|()| self.0.lock().insert(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the check is made for a key of one word. It refuses the largest.
    fn asks(cache: &SupportCache, word: usize) -> bool {
        let mut is_asked = false;
        let check = || {
            is_asked = true;
            if word == usize::MAX { Err(Refusal::Op { name: "it".into() }) } else { Ok(()) }
        };
        assert_eq!(cache.check(|key| key.push(word), check).is_err(), word == usize::MAX);
        is_asked
    }

    #[test]
    fn only_the_very_same_key_is_accepted_without_a_check() {
        let cache = SupportCache::default();
        let asked = [1, 2, 1, usize::MAX, usize::MAX].map(|word| asks(&cache, word));
        assert_eq!(asked, [true, true, false, true, true]);
    }

    #[test]
    fn the_oldest_key_is_evicted() {
        let cache = SupportCache::default();
        assert!((0..=MAX_KEYS).all(|word| asks(&cache, word)));
        assert_eq!([MAX_KEYS, 1, 0].map(|word| asks(&cache, word)), [false, false, true]);
    }
}
