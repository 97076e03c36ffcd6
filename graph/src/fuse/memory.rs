//! From a [`Flow`] back to steps: an address for each value that is not pinned.
//!
//! The values go where the unfused steps had their intermediate results, so fusing takes no memory as a rule.

use super::*;
use crate::{BUFFER_ALIGNMENT, Buffer, Error};

/// With a queue's usual scratch, this stays under a gigabyte.
const MAX_WORKSPACE_BYTES: usize = 640 << 20;
/// Stands for the workspace while its size is unknown. No buffer has such addresses.
const WORKSPACE: Range<usize> = 1 << (usize::BITS - 1)..3 << (usize::BITS - 2);

/// Memory for the values that find no room among those of the unfused steps.
#[derive(Default)]
pub struct Workspace {
    /// The largest is last. Only steps keep a buffer alive, so it goes with the last graph that uses it.
    buffers: Vec<Weak<dyn Buffer>>,
}

impl Workspace {
    fn at_least(&mut self, bytes: usize, device: &dyn Device) -> Result<Arc<dyn Buffer>, Error> {
        let live: Vec<_> = self.buffers.iter().filter_map(Weak::upgrade).collect();
        if let Some(buffer) = live.last().filter(|buffer| buffer.size() >= bytes) {
            return Ok(Arc::clone(buffer));
        }
        let room = MAX_WORKSPACE_BYTES.saturating_sub(live.iter().map(|buffer| buffer.size()).sum());
        if bytes > room {
            return Err(Error::OutOfMemory { device: device.info().name.clone(), bytes });
        }
        // Doubling bounds what the outgrown buffers add up to.
        let size = live.last().map_or(0, |buffer| 2 * buffer.size()).clamp(bytes, room);
        let buffer = device
            .allocate(size)
            .or_else(|error| if size > bytes { device.allocate(bytes) } else { Err(error) })?;
        log::debug!("{} takes {} bytes for fused steps", device.info().name, buffer.size());
        self.buffers = live.iter().chain([&buffer]).map(Arc::downgrade).collect();
        Ok(buffer)
    }
}

/// The memory of the unfused steps' intermediate results, in disjoint regions by address.
pub struct Pool(Vec<(Range<usize>, Operand)>);

impl Pool {
    /// `flow` is as it was lifted.
    pub fn of(flow: &Flow) -> Self {
        let free = flow.values.iter().filter(|value| !value.is_pinned);
        let mut origins: Vec<_> =
            free.filter_map(|value| Some((value.origin.as_ref()?, value.desc.span()))).collect();
        origins.sort_unstable_by_key(|(origin, bytes)| (origin.address(), std::cmp::Reverse(*bytes)));
        let mut regions: Vec<(Range<usize>, Operand)> = Vec::new();
        for (origin, bytes) in origins {
            let range = origin.addresses(bytes);
            match regions.last_mut() {
                Some((region, first))
                    if range.start <= region.end && Arc::ptr_eq(&first.buffer, &origin.buffer) =>
                {
                    region.end = region.end.max(range.end);
                }
                Some((region, _)) if range.start < region.end => {}
                _ => regions.push((range, origin.clone())),
            }
        }
        Self(regions)
    }

    fn touches(&self, range: &Range<usize>) -> bool {
        let next = self.0.partition_point(|(region, _)| region.end <= range.start);
        self.0.get(next).is_some_and(|(region, _)| overlap(region, range))
    }

    /// The start of the smallest gap between `taken` that holds `bytes`, in the pool or else in the workspace.
    fn find(&self, bytes: usize, mut taken: Vec<Range<usize>>) -> usize {
        taken.sort_unstable_by_key(|range| range.start);
        let mut best = (usize::MAX, WORKSPACE.end);
        for region in
            self.0.iter().map(|(region, _)| region).chain([&WORKSPACE]).filter(|region| region.len() >= bytes)
        {
            let mut free = region.start;
            for next in taken.iter().filter(|range| overlap(range, region)).chain([&(region.end..region.end)])
            {
                let start = free.next_multiple_of(BUFFER_ALIGNMENT);
                let room = next.start.saturating_sub(start);
                if room >= bytes {
                    best = best.min((room, start));
                }
                free = free.max(next.end);
            }
        }
        best.1
    }

    fn operand(&self, address: usize) -> Operand {
        let (region, first) = &self.0[self.0.partition_point(|(region, _)| region.end <= address)];
        first.after(address - region.start)
    }
}

/// Memory that a value holds, and passes on to results that are made in place.
struct Slot {
    bytes: usize,
    /// Its live range, in step numbers.
    live_range: Range<usize>,
}

/// Pinned memory within the pool, and the steps during which it is in use.
fn reservations(flow: &Flow, nodes: &[&Node], pool: &Pool) -> Vec<(Range<usize>, Range<usize>)> {
    let mut reserved: Vec<(Range<usize>, Range<usize>)> = Vec::new();
    for (time, node) in nodes.iter().enumerate() {
        let reads = node.inputs.iter().filter(|read| !flow.defines(read)).map(|read| (read, 0..time + 1));
        let writes =
            node.outputs.iter().map(|write| (write, if flow.defines(write) { time } else { 0 }..nodes.len()));
        for (access, times) in reads.chain(writes) {
            reserved.extend(
                flow.pinned_range(access).filter(|range| pool.touches(range)).map(|range| (range, times)),
            );
        }
    }
    // Every layer reads the same mask and positions, and each slot is checked against this whole list.
    reserved.sort_unstable_by_key(|(range, times)| (range.start, range.end, times.start));
    reserved.dedup_by(|(range, times), (kept_range, kept_times)| {
        let continues = range == kept_range && times.start <= kept_times.end;
        if continues {
            kept_times.end = kept_times.end.max(times.end);
        }
        continues
    });
    reserved
}

/// The input whose memory the first output of `node` can take over, if this is its last reader.
fn in_place_input(flow: &Flow, node: &Node, is_last_use: impl Fn(ValueId) -> bool) -> Option<ValueId> {
    let is_whole = |access: &Access| {
        access.offset == 0
            && access.desc.has_layout_of(&node.output().desc)
            && access.desc.span() == flow[access.value].desc.span()
            && access.desc.span() == flow[node.output().value].desc.span()
    };
    node.inputs.iter().map(|input| input.value).find(|&value| {
        let mut reads = node.inputs.iter().enumerate().filter(|(_, input)| input.value == value);
        is_last_use(value) && reads.all(|(index, input)| node.op().may_overwrite(index) && is_whole(input))
    })
}

/// The slots, and the index of the slot of each unpinned value.
fn slots(flow: &Flow, nodes: &[&Node]) -> (Vec<Slot>, Vec<Option<usize>>) {
    let mut last_use = vec![0; flow.values.len()];
    for (time, node) in nodes.iter().enumerate() {
        node.inputs.iter().chain(&node.outputs).for_each(|access| last_use[access.value.0] = time);
    }
    let (mut slots, mut slot_of) = (Vec::new(), vec![None; flow.values.len()]);
    for (time, node) in nodes.iter().enumerate() {
        for value in node.outputs.iter().map(|write| write.value).filter(|&value| !flow[value].is_pinned) {
            let is_last_use = |old: ValueId| {
                value == node.output().value && !flow[old].is_pinned && last_use[old.0] == time
            };
            let slot =
                in_place_input(flow, node, is_last_use).and_then(|old| slot_of[old.0]).unwrap_or_else(|| {
                    slots.push(Slot { bytes: flow[value].desc.span(), live_range: time..time });
                    slots.len() - 1
                });
            slots[slot].live_range.end = last_use[value.0] + 1;
            slot_of[value.0] = Some(slot);
        }
    }
    (slots, slot_of)
}

/// The largest slots are placed first, because the small ones fit between them.
fn addresses(
    slots: &[Slot],
    steps: usize,
    pool: &Pool,
    reserved: &[(Range<usize>, Range<usize>)],
) -> Vec<usize> {
    let mut order: Vec<usize> = (0..slots.len()).collect();
    order.sort_by_key(|&slot| std::cmp::Reverse(slots[slot].bytes));
    let mut addresses = vec![0; slots.len()];
    // For each step, the memory of the placed slots that begin there, and of those that last from earlier.
    let (mut beginning, mut lasting) = (vec![Vec::new(); steps], vec![Vec::new(); steps]);
    for number in order {
        let Slot { bytes, live_range } = &slots[number];
        let blocked = reserved.iter().filter(|(_, times)| overlap(times, live_range)).map(|(range, _)| range);
        let taken =
            beginning[live_range.clone()].iter().flatten().chain(&lasting[live_range.start]).chain(blocked);
        addresses[number] = pool.find(*bytes, taken.cloned().collect());
        let range = addresses[number]..addresses[number].saturating_add(*bytes);
        lasting[live_range.start + 1..live_range.end]
            .iter_mut()
            .for_each(|ranges| ranges.push(range.clone()));
        beginning[live_range.start].push(range);
    }
    addresses
}

pub fn place(flow: &Flow, pool: Pool, workspace: &mut Workspace) -> Result<Vec<Step>, Error> {
    let nodes: Vec<&Node> = flow.live.values().map(|&node| &flow[node]).collect();
    let (slots, slot_of) = slots(flow, &nodes);
    let addresses = addresses(&slots, nodes.len(), &pool, &reservations(flow, &nodes, &pool));
    let ends = addresses
        .iter()
        .zip(&slots)
        .filter_map(|(at, slot)| Some(at.checked_sub(WORKSPACE.start)? + slot.bytes));
    let spare = ends.max().map(|bytes| workspace.at_least(bytes, flow.device)).transpose()?;

    let operand = |access: &Access| {
        let start = match slot_of[access.value.0].map(|slot| addresses[slot]) {
            Some(address) if address < WORKSPACE.start => Some(pool.operand(address)),
            Some(address) => {
                spare.clone().map(|buffer| Operand { buffer, offset: address - WORKSPACE.start })
            }
            None => flow[access.value].origin.clone(),
        };
        start.expect("a value is pinned, or made before it is read").after(access.offset)
    };
    let step = |node: &&Node| {
        let [inputs, outputs] =
            [&node.inputs, &node.outputs].map(|accesses| accesses.iter().map(operand).collect());
        Step::with_outputs(Arc::clone(&node.plan), inputs, outputs)
    };
    nodes.iter().map(step).collect()
}
