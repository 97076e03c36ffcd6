//! The steps of graphs that a device has run, so that a repeated graph is not translated again.
//!
//! Hosts rebuild graphs in the same memory and edit them in place, so no address tells that one is unchanged. The
//! key is everything that translation reads, and is compared whole. A tensor's contents are no part of it, as no
//! step depends on them, and nor is where the graph itself lies. Newer hosts' schedulers also give graphs a `uid`,
//! which finds an entry sooner.

use super::*;
use crate::ggml::abi::GGML_MAX_SRC;
use crate::ggml::abi::extensions::{FOUR_BIT_LINEAR, FOUR_BIT_PADDING_WORD, PADDING_WORD};
use crate::ggml::host::UseCounts;

/// A model whose experts stay on the CPU is a few splits for each layer.
const MAX_GRAPHS: usize = 1024;
/// 16 MiB of keys: some 40,000 nodes, or a few dozen large models' graphs.
const MAX_KEY_WORDS: usize = 2 << 20;

/// Makes `key` the key of a graph on one backend, whose workspace its steps may use.
pub fn write_key(backend: usize, nodes: &[Tensor], uses: UseCounts, key: &mut Vec<usize>) {
    key.clear();
    key.push(backend);
    let origin = nodes.first().map_or(0, |first| first.identity());
    for node in nodes {
        node.identify(origin, key);
        key.extend([
            node.owner().place_in_graph(origin),
            uses.of(*node).map_or(0, |count| 2 + 2 * count) | usize::from(node.is_output()),
        ]);
        let mut parameters = *node.parameters();
        if node.extension().is_some() {
            parameters[PADDING_WORD] = 0;
            if node.variant() == FOUR_BIT_LINEAR {
                parameters[FOUR_BIT_PADDING_WORD] = 0;
            }
        }
        let pairs = parameters.as_chunks().0.iter();
        key.extend(pairs.map(|&[low, high]| (high as usize) << 32 | low.cast_unsigned() as usize));
        // Which sources follow, so that two graphs cannot give the same words.
        let present = key.len();
        key.push(0);
        for index in 0..GGML_MAX_SRC {
            if let Some(source) = node.source(index) {
                key[present] |= 1 << index;
                source.identify(origin, key);
            }
        }
    }
}

/// A graph that has been translated.
pub struct Entry {
    key: Box<[usize]>,
    pub steps: Arc<[Step]>,
    /// The `uid` of the graph that last had this key, or zero.
    uid: AtomicU64,
}

impl Entry {
    pub fn has_key(&self, key: &[usize]) -> bool {
        *self.key == *key
    }

    pub fn set_uid(&self, uid: u64) {
        self.uid.store(uid, Ordering::Relaxed);
    }

    fn uses(&self, buffer: &Arc<dyn Buffer>) -> bool {
        let mut operands = self.steps.iter().flat_map(|step| step.inputs().iter().chain(step.outputs()));
        // By address, since steps may borrow host memory piece by piece.
        let addresses = buffer.address()..=buffer.address() + buffer.size();
        operands.any(|operand| addresses.contains(&operand.address()))
    }
}

/// One device's graphs. The most recently used comes first, and the last is evicted.
#[derive(Default)]
pub struct PlanCache(Mutex<VecDeque<Arc<Entry>>>);

impl PlanCache {
    fn find(&self, is_wanted: impl Fn(&Arc<Entry>) -> bool) -> Option<Arc<Entry>> {
        let mut entries = self.0.lock();
        let position = entries.iter().position(is_wanted)?;
        let entry = entries.remove(position)?;
        entries.push_front(entry.clone());
        Some(entry)
    }

    pub fn get(&self, key: &[usize]) -> Option<Arc<Entry>> {
        self.find(|entry| entry.has_key(key))
    }

    /// The graph that last came to `backend` with this `uid`, unless that is zero. A graph keeps its `uid` when
    /// the host gives it to another backend.
    pub fn get_by_uid(&self, backend: usize, uid: u64) -> Option<Arc<Entry>> {
        let is_it = |entry: &Arc<Entry>| entry.uid.load(Ordering::Relaxed) == uid && entry.key[0] == backend;
        (uid != 0).then(|| self.find(is_it))?
    }

    /// The newest graph is kept whatever its size.
    pub fn insert(&self, key: &[usize], steps: Arc<[Step]>) -> Arc<Entry> {
        let mut entries = self.0.lock();
        let mut words = key.len();
        let fits = |entry: &&Arc<Entry>| {
            words += entry.key.len();
            words <= MAX_KEY_WORDS
        };
        let kept = entries.iter().take(MAX_GRAPHS - 1).take_while(fits).count();
        entries.truncate(kept);
        entries.push_front(Arc::new(Entry { key: key.into(), steps, uid: AtomicU64::new(0) }));
        entries[0].clone()
    }

    /// Drops the graphs that use `buffer`. Steps keep their buffers alive, so this must follow whenever the host
    /// frees one.
    pub fn forget(&self, buffer: &Arc<dyn Buffer>) {
        self.0.lock().retain(|entry| !entry.uses(buffer));
    }

    /// Drops the graphs of a backend that is being freed, and with them its workspace.
    pub fn forget_backend(&self, backend: usize) {
        self.0.lock().retain(|entry| entry.key.first() != Some(&backend));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_graph_is_evicted() {
        let cache = PlanCache::default();
        for graph in 0..MAX_GRAPHS {
            cache.insert(&[graph], Arc::new([]));
        }
        assert!(cache.get(&[0]).is_some());
        cache.insert(&[MAX_GRAPHS], Arc::new([]));
        assert_eq!(
            [0, 1, 2, MAX_GRAPHS].map(|graph| cache.get(&[graph]).is_some()),
            [true, false, true, true]
        );
    }

    #[test]
    fn a_uid_finds_only_the_steps_of_its_own_backend() {
        let cache = PlanCache::default();
        cache.insert(&[1, 99], Arc::new([])).set_uid(7);
        assert_eq!([1, 2].map(|backend| cache.get_by_uid(backend, 7).is_some()), [true, false]);
    }

    #[test]
    fn a_freed_backend_takes_only_its_own_graphs_along() {
        let cache = PlanCache::default();
        let keys = [[1, 2], [2, 1], [1, 3]];
        keys.iter().for_each(|key| _ = cache.insert(key, Arc::new([])));
        cache.forget_backend(1);
        assert_eq!(keys.map(|key| cache.get(&key).is_some()), [false, true, false]);
    }

    #[test]
    fn large_graphs_are_bounded_by_their_size() {
        let cache = PlanCache::default();
        let key = |graph| vec![graph; MAX_KEY_WORDS / 2];
        for graph in 0..3 {
            cache.insert(&key(graph), Arc::new([]));
        }
        assert_eq!([0, 1, 2].map(|graph| cache.get(&key(graph)).is_some()), [false, true, true]);
    }
}
