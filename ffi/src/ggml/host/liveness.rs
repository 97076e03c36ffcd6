//! Liveness: which results of a split the host may still read after it has run. Fusion may skip the others.

use std::collections::{HashMap, HashSet};
use std::iter::successors;
use std::slice;

use super::*;

/// How often each tensor is a source in the host's whole graph, of which a device may see only a part.
#[derive(Clone, Copy)]
pub struct UseCounts<'a>(Option<&'a abi::Cgraph>);

impl<'a> UseCounts<'a> {
    /// # Safety
    /// `graph` is null, or valid and unchanged for as long as this is used.
    pub unsafe fn new(graph: *const abi::Cgraph) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { graph.as_ref() })
    }

    /// An address that all parts of one graph share.
    pub fn identity(self) -> usize {
        self.0.map_or(0, |graph| graph.visited_hash_set.keys.addr())
    }

    /// The nodes and the leaves of the whole graph, in no order.
    pub fn tensors(self) -> impl Iterator<Item = Tensor<'a>> {
        let set = self
            .0
            .map(|graph| &graph.visited_hash_set)
            .filter(|set| !set.used.is_null() && !set.keys.is_null());
        set.into_iter().flat_map(|set| {
            // SAFETY: the bits cover `size` slots.
            let words = unsafe { slice::from_raw_parts(set.used, set.size.div_ceil(32)) };
            let slots = words.iter().enumerate().flat_map(|(index, &word)| {
                let rests = successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)))
                    .take_while(|&rest| rest != 0);
                rests.map(move |rest| 32 * index + rest.trailing_zeros() as usize)
            });
            // SAFETY: the key of a slot in use is a tensor of the graph.
            slots.filter_map(|slot| unsafe { Tensor::new(*set.keys.add(slot)) })
        })
    }

    /// None if the host has not counted them.
    pub fn of(self, tensor: Tensor) -> Option<usize> {
        let (slot, counts) = (self.slot(tensor.identity())?, NonNull::new(self.0?.use_counts)?);
        // SAFETY: there is a count for each slot of the set.
        usize::try_from(unsafe { counts.add(slot).read() }).ok()
    }

    /// The tensor at `pointer`, if the graph has one there. The pointer may dangle.
    pub fn find(self, pointer: *const abi::Tensor) -> Option<Tensor<'a>> {
        let slot = self.slot(pointer.addr())?;
        // SAFETY: the key of a slot in use is a tensor of the graph.
        unsafe { Tensor::new(*self.0?.visited_hash_set.keys.add(slot)) }
    }

    fn slot(self, identity: usize) -> Option<usize> {
        let set = Some(&self.0?.visited_hash_set).filter(|set| !set.used.is_null() && !set.keys.is_null())?;
        // The set is open-addressed, from a slot that the tensor's address gives.
        let first = (identity >> 4).checked_rem(set.size)?;
        // SAFETY: the bits and the keys cover `size` slots, and a slot in use has a key.
        unsafe {
            let is_used = |slot: &usize| *set.used.add(slot / 32) >> (slot % 32) & 1 != 0;
            let mut slots = (first..set.size).chain(0..first).take_while(is_used);
            slots.find(|&slot| (*set.keys.add(slot)).addr() == identity)
        }
    }
}

/// The tensors that must end up as `nodes`, run one by one, would leave them. None if that is all of them.
pub fn live_tensors<'a>(nodes: &[Tensor<'a>], uses: UseCounts) -> Option<Vec<Tensor<'a>>> {
    // A caller that gives every result memory of its own may read any of them, marked as an output or not.
    let mut starts = HashSet::new();
    if nodes
        .iter()
        .filter(|node| node.owner() == **node && !node.is_empty())
        .all(|node| starts.insert(node.data()))
    {
        return None;
    }

    let mut uses_here: HashMap<Tensor, usize> = nodes.iter().map(|&node| (node, 0)).collect();
    for source in nodes.iter().flat_map(|node| node.sources()) {
        uses_here.entry(source).and_modify(|count| *count += 1);
    }
    // A cast is a source of itself.
    let is_unread =
        |node: Tensor| uses_here[&node] == node.sources().filter(|&source| source == node).count();
    let is_live = |&node: &Tensor| {
        let is_in_older_memory = !uses_here.contains_key(&node.owner());
        node.is_output() || is_unread(node) || is_in_older_memory || uses.of(node) != Some(uses_here[&node])
    };
    // An eval callback may read the last node's inputs. Older llama.cpp reads the input of its output head as the
    // embeddings, without marking it, also where a bias, a soft cap or a LoRA then ends the graph in the head's memory.
    let last = *nodes.last()?;
    let ending = successors((uses.of(last) == Some(0)).then_some(last), |&node| {
        node.sources()
            .find(|&source| source != node && source.data() == node.data() && uses_here.contains_key(&source))
    });
    let last_inputs =
        ending.filter(|node| node.op() == "MUL_MAT").chain([last]).flat_map(|node| node.sources());
    Some(nodes.iter().copied().filter(is_live).chain(last_inputs).collect())
}

/// `nodes` without the gathers that nothing needs, given the `live` tensors. For several sequences, llama.cpp gathers
/// Mamba's states for the sake of a copy that is usually empty.
pub fn without_idle_gathers<'a>(nodes: &[Tensor<'a>], live: &[Tensor<'a>]) -> Vec<Tensor<'a>> {
    let read = nodes
        .iter()
        .filter(|node| !node.is_leaf_or_view() && !node.is_empty())
        .flat_map(|node| node.sources());
    let needed: HashSet<_> =
        read.chain(live.iter().copied()).filter(|it| !it.is_empty()).map(Tensor::owner).collect();
    nodes.iter().copied().filter(|node| node.op() != "GET_ROWS" || needed.contains(node)).collect()
}
