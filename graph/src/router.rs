//! Gives each node to a device, and each tensor a place on the devices that need it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::arena::Arena;
use crate::{Device, Error, Graph, Node, Operand, Plan, Step, Value};

/// The copy on one device of a value that owns memory, by the device's position in the list.
pub type Site = (Value, usize);

/// A node with the device that accepted it.
pub struct Routed {
    pub device: usize,
    pub plan: Arc<dyn Plan>,
}

/// Gives `node` to the first of `devices` whose planner accepts it.
pub fn route(node: &Node, devices: &[Arc<dyn Device>]) -> Result<Routed, Error> {
    let mut refusals = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        match device.plan(&node.signature) {
            Ok(plan) => return Ok(Routed { device: index, plan }),
            Err(why) => {
                log::debug!("{} refuses {}: {why}", device.info().name, node.signature);
                if let Some(observer) = crate::observer::get() {
                    observer.refused(&device.info().name, node.signature.op().name(), &node.signature, &why);
                }
                refusals.push((device.info().name.clone(), why));
            }
        }
    }
    Err(Error::NoDevice { node: node.signature.to_string(), refusals })
}

/// Plans every node on `device`, for a caller that has placed the tensors itself, as a ggml host does.
pub fn lower(
    graph: &Graph,
    device: &dyn Device,
    place: impl Fn(Value) -> Operand,
) -> Result<Vec<Step>, Error> {
    let steps = graph.nodes().iter().map(|node| {
        let plan = device.plan(&node.signature).map_err(|why| Error::NoDevice {
            node: node.signature.to_string(),
            refusals: vec![(device.info().name.clone(), why)],
        })?;
        node.step(plan, &place)
    });
    steps.collect()
}

/// Where every copy of every value lives, and when it is brought up to date.
#[derive(Default)]
pub struct MemoryPlan {
    /// The offset of each site in its device's buffer.
    pub offsets: HashMap<Site, usize>,
    /// The size of each device's buffer.
    pub sizes: Vec<usize>,
    /// For each node, the sites to copy to its device before it runs.
    pub fetches: Vec<Vec<Site>>,
    /// The device of the last node that writes each owner's memory.
    pub last_writers: HashMap<Value, usize>,
    /// The last node that needs each site whose memory is then reused.
    pub last_uses: HashMap<Site, usize>,
}

/// Finds the copies between devices. A write leaves the other devices' copies stale, in the next run too.
fn plan_fetches(graph: &Graph, routed: &[Routed], plan: &mut MemoryPlan) {
    let owner = |value| graph.location(value).owner;
    let nodes = || graph.nodes().iter().zip(routed);
    plan.last_writers = nodes()
        .flat_map(|(node, run)| node.outputs.iter().map(|&output| (owner(output), run.device)))
        .collect();
    // The devices on which a value is current. An input that no node writes is so everywhere.
    let mut current: HashMap<Value, Vec<usize>> =
        plan.last_writers.iter().map(|(&value, &device)| (value, vec![device])).collect();
    for (node, run) in nodes() {
        let mut fetches = Vec::new();
        // A node that writes over older memory may leave a part of it as it was.
        let kept = node.outputs.iter().filter(|&&output| owner(output) != output);
        for value in node.inputs.iter().chain(kept).copied().map(owner) {
            if let Some(devices) = current.get_mut(&value).filter(|devices| !devices.contains(&run.device)) {
                fetches.push((value, devices[0]));
                devices.push(run.device);
            }
        }
        current.extend(node.outputs.iter().map(|&output| (owner(output), vec![run.device])));
        plan.fetches.push(fetches);
    }
}

/// Places the tensors of `graph`, whose nodes run as `routed` says.
///
/// Inputs and outputs keep their memory for good. Any other site holds it from the node that makes or first
/// reads it there to the last node that needs it; a copy to another device is made just before that reader.
/// A site in the caller's memory gets no offset.
pub fn plan_memory(
    graph: &Graph,
    routed: &[Routed],
    devices: &[Arc<dyn Device>],
) -> Result<MemoryPlan, Error> {
    let mut plan = MemoryPlan::default();
    plan_fetches(graph, routed, &mut plan);
    let mut last_use: HashMap<Site, usize> = HashMap::new();
    let mut first_used: Vec<Vec<Site>> = vec![Vec::new(); routed.len()];
    let mut inputs = Vec::new();
    for (position, (node, run)) in graph.nodes().iter().zip(routed).enumerate() {
        let operands =
            node.inputs.iter().chain(&node.outputs).map(|&value| (graph.location(value).owner, run.device));
        for site in operands.chain(plan.fetches[position].iter().copied()) {
            if last_use.insert(site, position).is_none() {
                if graph.is_input(site.0) { &mut inputs } else { &mut first_used[position] }.push(site);
            }
        }
    }

    let outputs = graph.values().filter(|&value| graph.is_output(value));
    let kept: HashSet<Value> = outputs.map(|value| graph.location(value).owner).collect();
    let mut arenas: Vec<Arena> = devices.iter().map(|_| Arena::default()).collect();
    for (value, device) in inputs {
        if !graph.external(value).is_some_and(|external| external.is_on(&devices[device])) {
            plan.offsets.insert((value, device), arenas[device].take(graph.desc(value)?.span()));
        }
    }
    let mut released: Vec<Vec<Site>> = vec![Vec::new(); routed.len()];
    for (position, sites) in first_used.into_iter().enumerate() {
        for site @ (value, device) in sites {
            plan.offsets.insert(site, arenas[device].take(graph.desc(value)?.span()));
            if !kept.contains(&value) {
                released[last_use[&site]].push(site);
                plan.last_uses.insert(site, last_use[&site]);
            }
        }
        for &site @ (value, device) in &released[position] {
            arenas[device].release(plan.offsets[&site], graph.desc(value)?.span());
        }
    }
    plan.sizes = arenas.iter().map(Arena::size).collect();
    Ok(plan)
}
