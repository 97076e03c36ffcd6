//! Which weights in host memory the scheduler will upload next, from the splits that it shows before it runs them.

use std::collections::HashMap;

use super::*;

/// A smaller matrix uploads in about the time that a split takes to launch.
const MIN_WEIGHT_BYTES: usize = 1 << 20;

struct Split {
    /// The addresses of its part of the graph's list of nodes.
    nodes: Range<usize>,
    /// The original of the matrix that the scheduler copies for it.
    weight: Option<*const abi::Tensor>,
}

/// One backend's splits of the graph that was scheduled last, in order.
#[derive(Default)]
pub struct Schedule {
    graph: usize,
    splits: Vec<Split>,
    /// The graph's large leaves by name, which is all that ties a scheduler's copy to its original.
    leaves: Option<HashMap<String, *const abi::Tensor>>,
    largest_weight: usize,
    /// The mappings that its weights lie in, each with whether it is writable. Asking the system is slow.
    mappings: Vec<(Range<usize>, bool)>,
}

impl Schedule {
    /// Adds the split whose `nodes` are listed at `list`, for the backend of this name.
    pub fn add(
        &mut self,
        list: Range<usize>,
        nodes: &[Tensor],
        graph: UseCounts,
        backend: &str,
        takes_writable: bool,
    ) {
        let starts_over = self.splits.last().is_some_and(|last| list.start < last.nodes.end);
        if starts_over || self.graph != graph.identity() {
            *self = Self { graph: graph.identity(), ..Self::default() };
        }
        // The scheduler starts a split at each node whose weights it must copy.
        let first = nodes.iter().find(|node| !node.is_leaf_or_view());
        let copy =
            first.filter(|node| matches!(node.op(), "MUL_MAT" | "MUL_MAT_ID")).and_then(|it| it.source(0));
        let copy = copy.filter(|copy| copy.is_copy_for(backend) && is_large_leaf(*copy));
        let weight = copy.and_then(|copy| {
            let leaves = self.leaves.get_or_insert_with(|| {
                let leaves = graph.tensors().filter(|&tensor| is_large_leaf(tensor));
                leaves.map(|leaf| (leaf.name().into_owned(), leaf.as_ptr().cast_const())).collect()
            });
            graph.find(*leaves.get(copy.name().split('#').nth(1)?)?)
        });
        let weight = weight
            .filter(|&weight| weight.is_in_host_memory() && (takes_writable || self.is_read_only(weight)));
        self.largest_weight = self.largest_weight.max(weight.map_or(0, Tensor::span));
        self.splits.push(Split { nodes: list, weight: weight.map(|weight| weight.as_ptr().cast_const()) });
    }

    fn is_read_only(&mut self, weight: Tensor) -> bool {
        let start = weight.data().addr();
        if !self.mappings.iter().any(|(range, _)| range.contains(&start)) {
            self.mappings.extend(region::query(weight.data()).map(|it| (it.as_range(), it.is_writable())));
        }
        let holds = |range: &Range<usize>| range.contains(&start) && start + weight.span() <= range.end;
        self.mappings.iter().any(|(range, is_writable)| holds(range) && !is_writable)
    }

    /// The weights of the nearest split after the one at `list` to have any, unless another backend runs in between.
    pub fn next_weight<'a>(&self, list: &Range<usize>, graph: UseCounts<'a>) -> Option<Tensor<'a>> {
        let later = self.splits[self.position(list)?..].windows(2);
        let weight =
            later.take_while(|pair| pair[0].nodes.end == pair[1].nodes.start).find_map(|it| it[1].weight);
        graph.find(weight?).filter(|weight| weight.is_in_host_memory())
    }

    /// The size of the largest weights that the graph uploads, if it has the split at `list` and uploads any.
    pub fn largest_weight(&self, list: &Range<usize>) -> Option<usize> {
        (self.largest_weight > 0 && self.position(list).is_some()).then_some(self.largest_weight)
    }

    fn position(&self, list: &Range<usize>) -> Option<usize> {
        let index = self.splits.binary_search_by_key(&list.start, |split| split.nodes.start).ok()?;
        (self.splits[index].nodes == *list).then_some(index)
    }
}

fn is_large_leaf(tensor: Tensor) -> bool {
    tensor.op_number() == abi::GGML_OP_NONE && tensor.span() >= MIN_WEIGHT_BYTES
}
