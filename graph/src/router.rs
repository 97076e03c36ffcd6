//! Gives each node to a device, and each tensor a place on the devices that need it.

use std::collections::HashMap;
use std::sync::Arc;

use crate::arena::Arena;
use crate::{Device, Error, Graph, Node, Plan, Value};

/// A value's copy on one device, by the device's position in the list.
pub type Site = (Value, usize);

/// A node with the device that accepted it.
pub struct Routed {
    pub device: usize,
    pub plan: Arc<dyn Plan>,
}

/// Gives `node` to the first of `devices` whose gate accepts it.
pub fn route(node: &Node, devices: &[Arc<dyn Device>]) -> Result<Routed, Error> {
    let mut refusals = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        match device.plan(&node.signature) {
            Ok(plan) => return Ok(Routed { device: index, plan }),
            Err(why) => {
                log::debug!("{} refuses {}: {why}", device.info().name, node.signature);
                refusals.push((device.info().name.clone(), why));
            }
        }
    }
    Err(Error::NoDevice { node: node.signature.to_string(), refusals })
}

/// Where every copy of every value lives.
pub struct MemoryPlan {
    /// The offset of each site in its device's buffer.
    pub offsets: HashMap<Site, usize>,
    /// The size of each device's buffer.
    pub sizes: Vec<usize>,
}

/// Places the tensors of `graph`, whose nodes run as `routed` says.
///
/// Inputs and outputs keep their memory for good. Any other site holds it from the node that makes or first
/// reads it there to the last node that needs it; a copy to another device is made just before that reader.
pub fn plan_memory(graph: &Graph, routed: &[Routed], devices: usize) -> Result<MemoryPlan, Error> {
    let mut last_use: HashMap<Site, usize> = HashMap::new();
    let mut births: Vec<Vec<Site>> = vec![Vec::new(); routed.len()];
    let mut inputs = Vec::new();
    for (position, (node, run)) in graph.nodes().iter().zip(routed).enumerate() {
        for &value in node.inputs.iter().chain([&node.output]) {
            let site = (value, run.device);
            if last_use.insert(site, position).is_some() {
                continue;
            }
            match graph.producer(value) {
                None => inputs.push(site),
                Some(producer) => {
                    births[position].push(site);
                    last_use.insert((value, routed[producer].device), position);
                }
            }
        }
    }

    let mut arenas: Vec<Arena> = (0..devices).map(|_| Arena::default()).collect();
    let mut offsets = HashMap::new();
    for (value, device) in inputs {
        offsets.insert((value, device), arenas[device].take(graph.desc(value)?.span()));
    }
    let mut deaths: Vec<Vec<Site>> = vec![Vec::new(); routed.len()];
    for (position, born) in births.into_iter().enumerate() {
        for site @ (value, device) in born {
            offsets.insert(site, arenas[device].take(graph.desc(value)?.span()));
            if !graph.is_output(value) {
                deaths[last_use[&site]].push(site);
            }
        }
        for &site @ (value, device) in &deaths[position] {
            arenas[device].release(offsets[&site], graph.desc(value)?.span());
        }
    }
    Ok(MemoryPlan { offsets, sizes: arenas.iter().map(Arena::size).collect() })
}
