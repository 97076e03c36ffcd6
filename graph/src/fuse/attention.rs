//! Fuses matmul, scale, mask, softmax and matmul into attention.

use super::*;

/// Writing and reading this many scores takes about as long as the launches that downcasting to F16 adds.
const MIN_SCORES_TO_DOWNCAST: usize = 1 << 20;
/// The magnitudes of a downcast head sum to this, so none overflows F16.
const DOWNCAST_SUM: f32 = 32768.0;
/// Up to this many values in a head, their mean magnitude is then a normal number in F16.
const MAX_DOWNCAST_VALUES: usize = 1 << 27;

/// The nodes and operands of unfused attention.
struct Unfused {
    parts: Vec<NodeId>,
    op: Attention,
    queries: Access,
    keys: Access,
    /// `[width, keys, ...]`, with any strides.
    values: Access,
    mask: Option<Access>,
    sinks: Option<Access>,
    /// The last part's result as `[width, heads, queries, sequences]`, with any strides.
    result: Access,
}

pub fn fuse(flow: &mut Flow, softmax: NodeId) -> Option<()> {
    let unfused = recognize(flow, softmax)?;
    let Unfused { queries, keys, values, .. } = &unfused;
    let scores = flow[softmax].output().desc.values();
    // Transposing the values costs more than the scores of a few queries do.
    if !values.desc.has_contiguous_rows() && scores < values.desc.values() {
        return None;
    }
    let can_downcast = |cache: &Access| {
        cache.desc.dtype() == DType::F32 && cache.desc.width() * cache.desc.shape()[1] <= MAX_DOWNCAST_VALUES
    };
    let is_worthwhile =
        scores >= MIN_SCORES_TO_DOWNCAST.max(2 * (queries.desc.values() + keys.desc.values()));
    replace(flow, &unfused, false).or_else(|| {
        (can_downcast(keys) && can_downcast(values) && is_worthwhile)
            .then(|| replace(flow, &unfused, true))?
    })
}

fn recognize(flow: &Flow, softmax: NodeId) -> Option<Unfused> {
    let Op::Reduce(reduction @ Reduction::SoftMax(options)) = flow[softmax].op() else { return None };
    let [mut mask, sinks] = reduction.optional_inputs().map(|index| Some(flow[softmax].inputs[index?]));
    let max_bias = if options.mask { options.max_bias.max(0.0) } else { 0.0 };
    let mut op = Attention { max_bias, sinks: options.sinks, ..Attention::new(options.scale) };

    let shape = flow[softmax].output().desc.shape();
    let feeds = |node: NodeId, reader: NodeId, input: usize| {
        let (output, read) = (&flow[node].output(), &flow[reader].inputs[input]);
        let is_read_once = flow[output.value].readers.len() == 1 && flow.sole_reader(node) == Some(reader);
        is_read_once && output.is_like(read) && [output, read].iter().all(|it| it.desc.shape() == shape)
    };
    let before =
        |node: NodeId| flow.producer_of(&flow[node].inputs[0]).filter(|&producer| feeds(producer, node, 0));
    let (mut parts, mut node) = (vec![softmax], before(softmax)?);
    if flow[node].op() == Op::Map(Function::Add) && mask.is_none() && op.scale == 1.0 {
        mask = Some(flow[node].inputs[1]);
        parts.push(node);
        node = before(node)?;
    }
    if let Op::Map(Function::Scale { factor, offset: 0.0 }) = flow[node].op() {
        op.scale *= factor;
        parts.push(node);
        node = before(node)?;
    }
    let value_matmul = flow
        .sole_reader(softmax)
        .filter(|&value_matmul| flow[value_matmul].op() == Op::MatMul && feeds(softmax, value_matmul, 1))?;
    let [keys, queries] = Some(&flow[node]).filter(|node| node.op() == Op::MatMul)?.inputs[..] else {
        return None;
    };
    parts.extend([node, value_matmul]);
    op.mask = mask.is_some();

    let mut transposed = flow[value_matmul].inputs[0];
    if let Some(copy) = flow.producer_of(&transposed)
        && let (Op::Copy { to }, [source]) = (flow[copy].op(), &flow[copy].inputs[..])
        && (source.desc.dtype(), source.desc.shape()) == (to, transposed.desc.shape())
    {
        transposed = *source;
        parts.push(copy);
    }
    let mut result = flow[value_matmul].output().permuted([0, 2, 1, 3]);
    if let Some(copy) = flow.copy_of(value_matmul, &result) {
        result = flow[copy].output().reshaped(&result.desc.shape())?;
        parts.push(copy);
    }
    let values = Some(transposed).filter(|it| !it.desc.dtype().is_block())?.permuted([1, 0, 2, 3]);
    Some(Unfused { parts, op, queries, keys, values, mask, sinks, result })
}

/// With `downcasts`, each head's keys and values become F16 under a scale of their own. The keys' scale moves to the
/// queries, and that of the values to the result.
fn replace(flow: &mut Flow, unfused: &Unfused, downcasts: bool) -> Option<()> {
    let Unfused { op, mut queries, mut keys, mut values, sinks, result, .. } = *unfused;
    let mut new = Builder { flow, new_nodes: Vec::new() };
    let mut value_scales = None;
    if downcasts {
        let [_, _, heads, sequences] = queries.desc.shape();
        let (f16_keys, key_scales) = new.downcast(keys)?;
        let key_scales = new.for_each_head(key_scales, heads, sequences)?;
        (keys, queries) = (f16_keys, new.apply(Op::Map(Function::Mul), &[queries, key_scales])?);
        let (f16_values, scales) = new.downcast(values)?;
        let scales = new.for_each_head(scales, heads, sequences)?.reshaped(&[1, heads, 1, sequences])?;
        (values, value_scales) = (f16_values, Some(scales));
    } else if !values.desc.has_contiguous_rows() {
        values = new.apply(Op::Copy { to: values.desc.dtype() }, &[values])?;
    }
    let mut inputs = vec![queries, keys, values];
    if let Some(mask) = unfused.mask {
        inputs.push(for_each_query(mask, queries.desc.shape()[1])?);
    }
    inputs.extend(sinks);

    let op = Op::Attention(op);
    if !downcasts && result.desc.is_contiguous() {
        new.new_nodes.push(NewNode::new(op, inputs, result)?);
    } else {
        let attended = new.apply(op, &inputs)?;
        // A value is written in its own order, so the order changes where it is read.
        let order = if result.desc.is_contiguous() { [0, 1, 2, 3] } else { [0, 2, 1, 3] };
        let inputs = [attended].into_iter().chain(value_scales).map(|it| it.permuted(order)).collect();
        let op = if downcasts { Op::Map(Function::Mul) } else { Op::Copy { to: DType::F32 } };
        new.new_nodes.push(NewNode::new(op, inputs, result.permuted(order))?);
    }
    let (new_nodes, parts) = (new.new_nodes, unfused.parts.clone());
    flow.rewrite(Rewrite { at: flow.last_of(&parts), parts, new_nodes, moves: Vec::new() })
}

/// The mask with a row for each query. One with a plane for each head holds biases, which a GPU would have to add
/// without its tensor cores.
fn for_each_query(mask: Access, queries: usize) -> Option<Access> {
    let (mut shape, mut strides) = (mask.desc.shape(), mask.desc.strides());
    if shape[1] == 1 {
        (shape[1], strides[1]) = (queries, 0);
    }
    let desc = TensorDesc::strided(mask.desc.dtype(), shape, strides, mask.desc.alignment()).ok()?;
    (shape[2] == 1 || desc.dtype() == DType::F16).then_some(Access { desc, ..mask })
}

struct Builder<'a, 'b> {
    flow: &'a mut Flow<'b>,
    new_nodes: Vec<NewNode>,
}

impl Builder<'_, '_> {
    fn apply(&mut self, op: Op, inputs: &[Access]) -> Option<Access> {
        let descs: Vec<_> = inputs.iter().map(|input| input.desc).collect();
        let output = self.flow.temporary(op.output(&descs, None).ok()?);
        self.new_nodes.push(NewNode::new(op, inputs.to_vec(), output)?);
        Some(output)
    }

    /// An F16 cache, and for each of its heads the scale that it was divided by.
    fn downcast(&mut self, cache: Access) -> Option<(Access, Access)> {
        let [_, rows, heads, caches] = cache.desc.shape();
        let magnitudes = self.apply(Op::Map(Function::Unary(Unary::Abs)), &[cache])?;
        let by_row = self.apply(Op::Reduce(Reduction::Sum), &[magnitudes])?;
        let sums = self.apply(Op::Reduce(Reduction::Sum), &[by_row.reshaped(&[rows, 1, heads, caches])?])?;
        let scale = Function::Scale { factor: DOWNCAST_SUM.recip(), offset: f32::MIN_POSITIVE };
        let scales = self.apply(Op::Map(scale), &[sums])?;
        let divided = self.apply(Op::Map(Function::Div), &[cache, scales])?;
        Some((self.apply(Op::Copy { to: DType::F16 }, &[divided])?, scales))
    }

    /// Repeats the scale of each cache head for the heads and the sequences that share it.
    fn for_each_head(&mut self, scales: Access, heads: usize, sequences: usize) -> Option<Access> {
        let [_, _, cache_heads, caches] = scales.desc.shape();
        if [cache_heads, caches] == [heads, sequences] {
            return Some(scales);
        }
        let shape = [heads / cache_heads, cache_heads, sequences / caches, caches];
        let repeated = self.apply(Op::Repeat { shape }, &[scales.reshaped(&[1, cache_heads, 1, caches])?])?;
        repeated.reshaped(&[1, 1, heads, sequences])
    }
}
