//! From a graph to a program: routing, memory, the copies between devices, and fusion.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Placement, Port, Program, Segment, Transfer};
use crate::router::{MemoryPlan, plan_memory, route};
use crate::{Device, Error, Graph, Operand, Value, Workspace, fuse, observer};

impl Program {
    /// Gives each node to the first of `devices` that accepts it, so list the best device first.
    pub fn compile(graph: &Graph, devices: &[Arc<dyn Device>]) -> Result<Self, Error> {
        let routed = graph.nodes().iter().map(|node| route(node, devices)).collect::<Result<Vec<_>, _>>()?;
        let memory = plan_memory(graph, &routed, devices)?;
        let (mut buffers, mut queues) = (HashMap::new(), HashMap::new());
        for (index, device) in devices.iter().enumerate() {
            if routed.iter().any(|run| run.device == index) {
                buffers.insert(index, device.allocate(memory.sizes[index])?);
                queues.insert(index, observer::open_queue(device)?);
            }
        }
        let place = |(value, device): (Value, usize)| {
            let location = graph.location(value);
            if let Some(external) =
                graph.external(location.owner).filter(|external| external.is_on(&devices[device]))
            {
                return external.operand.after(location.offset);
            }
            let offset = memory.offsets[&(location.owner, device)] + location.offset;
            Operand { buffer: Arc::clone(&buffers[&device]), offset }
        };

        let mut inputs = HashMap::new();
        let mut outputs = HashMap::new();
        let (mut copies_in, mut copies_out) = (Vec::new(), Vec::new());
        for value in graph.values() {
            let desc = graph.desc(value)?;
            if graph.is_input(value) {
                let sites = (0..devices.len()).map(|device| (value, device));
                let mut copies: Vec<_> =
                    sites.filter(|site| memory.offsets.contains_key(site)).map(place).collect();
                if let Some(external) = graph.external(value) {
                    let transfer = |from, to| Transfer { from, to, bytes: desc.span() };
                    copies_in.extend(copies.drain(..).map(|copy| transfer(external.operand.clone(), copy)));
                    let away =
                        memory.last_writers.get(&value).filter(|&&last| !external.is_on(&devices[last]));
                    copies_out
                        .extend(away.map(|&last| transfer(place((value, last)), external.operand.clone())));
                    copies.push(external.operand.clone());
                }
                inputs.insert(value, Port { desc, copies });
            }
            if let Some(&device) =
                memory.last_writers.get(&graph.location(value).owner).filter(|_| graph.is_output(value))
            {
                outputs.insert(value, Port { desc, copies: vec![place((value, device))] });
            }
        }

        let mut segments: Vec<Segment> = Vec::new();
        for ((node, run), fetches) in graph.nodes().iter().zip(&routed).zip(&memory.fetches) {
            let mut transfers = Vec::new();
            for &(value, source) in fetches {
                let (from, to) = (place((value, source)), place((value, run.device)));
                transfers.push(Transfer { from, to, bytes: graph.desc(value)?.span() });
            }
            let step = node.step(Arc::clone(&run.plan), |value| place((value, run.device)))?;
            match segments.last_mut() {
                Some(last) if last.device == run.device && transfers.is_empty() => last.unfused.push(step),
                _ => segments.push(Segment {
                    transfers,
                    device: run.device,
                    unfused: vec![step],
                    steps: Arc::new([]),
                }),
            }
        }

        fuse_segments(&mut segments, graph, &memory, devices);
        let placements = routed
            .iter()
            .map(|run| Placement { device: devices[run.device].info().name.clone(), route: run.plan.route() })
            .collect();
        let needed = inputs.iter().filter(|(_, port)| !port.copies.is_empty() && !port.desc.is_empty());
        let unwritten =
            needed.map(|(&value, _)| value).filter(|&value| graph.external(value).is_none()).collect();
        Ok(Self {
            queues,
            copies_in,
            segments,
            copies_out,
            placements,
            inputs,
            outputs,
            unwritten,
            has_results: false,
        })
    }
}

/// Gives each segment its fused steps, which keep what is read after it.
fn fuse_segments(segments: &mut [Segment], graph: &Graph, memory: &MemoryPlan, devices: &[Arc<dyn Device>]) {
    let mut workspaces: Vec<Workspace> = devices.iter().map(|_| Workspace::default()).collect();
    let mut end = 0;
    for Segment { device, unfused, steps, .. } in segments {
        let nodes = &graph.nodes()[end..][..unfused.len()];
        end += nodes.len();
        let is_live_out = |value: Value| {
            memory.last_uses.get(&(graph.location(value).owner, *device)).is_none_or(|&last| last >= end)
        };
        let outputs =
            nodes.iter().zip(&*unfused).flat_map(|(node, step)| node.outputs.iter().zip(step.written()));
        let kept: Vec<_> =
            outputs.filter_map(|(&value, addresses)| is_live_out(value).then_some(addresses)).collect();
        *steps = fuse(unfused.clone(), &kept, &*devices[*device], &mut workspaces[*device]).into();
    }
}
