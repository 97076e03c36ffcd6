//! A card's plans, and the queue that runs them.

use gyre_graph::{Operand, Timings};

use super::*;
use crate::device::hazards::Hazards;
use crate::device::replay::{GraphCache, MIN_GRAPH_STEPS, Part, Stage};
use crate::ops::{Addresses, Neighbours};
use crate::runtime::graph::GraphExec;
use crate::runtime::peers;
use crate::vendor::driver::GraphApi;

pub(crate) struct GpuPlan {
    context: Arc<Context>,
    signature: Signature,
    /// None when the output is empty.
    launcher: Option<Box<dyn Launcher>>,
    /// Whether the card has its kernels, so that a repeated run does not list them again.
    loaded: AtomicBool,
}

impl GpuPlan {
    pub fn new(context: Arc<Context>, signature: Signature, launcher: Option<Box<dyn Launcher>>) -> Self {
        Self { context, signature, launcher, loaded: AtomicBool::new(false) }
    }

    /// Loads the kernels of `steps` on the card, compiling in parallel those that need it.
    pub fn load(steps: &[Step], context: &Arc<Context>, functions: &Functions) -> Result<(), Error> {
        let mut kernels = Vec::new();
        for step in steps {
            kernels.extend(Self::of(step, context)?.launcher.iter().flat_map(|launcher| launcher.kernels()));
        }
        functions.get(&kernels.iter().collect::<Vec<_>>()).map(drop)
    }

    fn of<'a>(step: &'a Step, context: &Arc<Context>) -> Result<&'a Self, Error> {
        let plan = (step.plan() as &dyn Any).downcast_ref::<Self>();
        plan.filter(|plan| Arc::ptr_eq(&plan.context, context)).ok_or_else(|| context.wrong_device())
    }
}

impl Plan for GpuPlan {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn route(&self) -> String {
        self.launcher.as_ref().map_or_else(|| "empty".into(), |launcher| launcher.route())
    }

    fn precision(&self) -> gyre_ops::DType {
        self.launcher.as_ref().map_or(gyre_ops::DType::F32, |launcher| launcher.precision())
    }

    fn is_slower_than_its_parts(&self) -> bool {
        self.launcher.as_ref().is_some_and(|launcher| launcher.is_slower_than_its_parts())
    }
}

pub(crate) struct GpuQueue {
    context: Arc<Context>,
    /// None if repeated steps are launched one by one.
    graphs: Option<GraphApi>,
    /// Before the stream, so that graphs are dropped before the kernels that they launch.
    graph_cache: GraphCache,
    stream: GpuStream,
    /// As large as the largest that any step has needed. Steps run in order, so they share it.
    scratch: Option<Allocation>,
    /// Likewise, for [`Launcher::zeroed_bytes`].
    zeroed: Option<Allocation>,
}

impl GpuQueue {
    pub fn new(context: Arc<Context>, stream: GpuStream, uses_graphs: bool) -> Self {
        let graphs = context.driver.graphs.filter(|_| uses_graphs);
        Self { context, graphs, graph_cache: GraphCache::default(), stream, scratch: None, zeroed: None }
    }

    /// Does all that can fail before the first launch: checks the steps, loads their kernels and finds their
    /// scratch and zeroed memory, whose addresses it returns.
    fn prepare(&mut self, steps: &[Step]) -> Result<[u64; 2], Error> {
        let (mut new_plans, mut kernels, mut scratch_bytes, mut zeroed_bytes) =
            (Vec::new(), Vec::new(), 0, 0);
        for step in steps {
            let plan = GpuPlan::of(step, &self.context)?;
            for operand in step.inputs().iter().chain(step.outputs()) {
                Allocation::of(&*operand.buffer, &self.context)?;
            }
            let Some(launcher) = &plan.launcher else { continue };
            scratch_bytes = launcher.scratch_bytes().max(scratch_bytes);
            zeroed_bytes = launcher.zeroed_bytes().max(zeroed_bytes);
            if !plan.loaded.load(Ordering::Relaxed) {
                kernels.extend(launcher.kernels());
                new_plans.push(plan);
            }
        }
        if !kernels.is_empty() && self.stream.exceeds_kernel_limit() {
            self.graph_cache.invalidate();
            self.stream.release_generated();
        }
        self.stream.prepare(&kernels)?;
        for plan in new_plans {
            plan.loaded.store(true, Ordering::Relaxed);
        }
        if scratch_bytes > self.scratch.as_ref().map_or(0, Buffer::size) {
            self.graph_cache.invalidate();
            // The old one goes first, so that both need not fit.
            self.scratch = None;
            self.scratch = Some(Allocation::new(&self.context, scratch_bytes)?);
        }
        if zeroed_bytes > self.zeroed.as_ref().map_or(0, Buffer::size) {
            self.graph_cache.invalidate();
            let zeroed = Allocation::new(&self.context, zeroed_bytes)?;
            zeroed.fill(0, zeroed_bytes, 0)?;
            self.zeroed = Some(zeroed);
        }
        Ok(self.scratch_addresses())
    }

    fn scratch_addresses(&self) -> [u64; 2] {
        [&self.scratch, &self.zeroed].map(|memory| memory.as_ref().map_or(0, |memory| memory.address))
    }
}

/// For each step, the weights that the next step to stream any will read.
fn next_weights(context: &Arc<Context>, steps: &[Step]) -> Result<Vec<[u64; 2]>, Error> {
    let (mut all, mut next) = (vec![[0; 2]; steps.len()], [0; 2]);
    for (step, weights) in steps.iter().zip(&mut all).rev() {
        *weights = next;
        let plan = GpuPlan::of(step, context)?;
        if let Some(index) = plan.launcher.as_ref().and_then(|launcher| launcher.streamed_input()) {
            next =
                [step.inputs()[index].address(), plan.signature.inputs()[index].span()].map(|it| it as u64);
        }
    }
    Ok(all)
}

fn launch(
    context: &Arc<Context>,
    stream: &mut GpuStream,
    steps: &[Step],
    scratch: [u64; 2],
) -> Result<(), Error> {
    for_each_step(context, steps, scratch, |launch| launch(stream))
}

/// Gives `start` the launch of each step in turn.
fn for_each_step(
    context: &Arc<Context>,
    steps: &[Step],
    [scratch, zeroed]: [u64; 2],
    mut start: impl FnMut(&dyn Fn(&mut GpuStream) -> Result<(), Error>) -> Result<(), Error>,
) -> Result<(), Error> {
    let address = |operand: &Operand| operand.address() as u64;
    let (mut addresses, mut hazards) = (Vec::new(), Hazards::default());
    for (step, next_weights) in steps.iter().zip(next_weights(context, steps)?) {
        let Some(launcher) = &GpuPlan::of(step, context)?.launcher else {
            start(&|_| Ok(()))?;
            continue;
        };
        addresses.clear();
        addresses.extend(step.inputs().iter().chain(step.outputs()).map(address));
        let (inputs, outputs) = addresses.split_at(step.inputs().len());
        let neighbours =
            Neighbours { is_hazard_free: hazards.admit(step, launcher.pdl_inputs()), next_weights };
        let at = Addresses { inputs, outputs, scratch, zeroed, neighbours };
        start(&|stream| launcher.launch(stream, &at))?;
    }
    Ok(())
}

impl Queue for GpuQueue {
    fn run(&mut self, steps: &[Step]) -> Result<(), Error> {
        let scratch = self.prepare(steps)?;
        launch(&self.context, &mut self.stream, steps, scratch)
    }

    fn replay(&mut self, steps: &Arc<[Step]>) -> Result<(), Error> {
        let Some(api) = self.graphs.filter(|_| steps.len() >= MIN_GRAPH_STEPS) else {
            return self.run(steps);
        };
        let scratch = self.scratch_addresses();
        match self.graph_cache.find(steps) {
            Some(Stage::Instantiated(parts)) => {
                return parts.iter().try_for_each(|part| match part {
                    Part::Graph(graph) => graph.launch(&self.stream),
                    Part::Launched(range) => {
                        launch(&self.context, &mut self.stream, &steps[range.clone()], scratch)
                    }
                });
            }
            Some(Stage::Failed) => return self.run(steps),
            Some(Stage::Seen) => {}
            None => {
                self.graph_cache.add(steps);
                return self.run(steps);
            }
        }
        // The card works on these launches while the CPU builds the graph for the next time.
        let (scratch, context) = (self.prepare(steps)?, &self.context);
        let mut logs = Vec::with_capacity(steps.len());
        for_each_step(context, steps, scratch, |launch| {
            self.stream.logged(launch).map(|log| logs.push(log))
        })?;
        let built = replay::parts(logs, |launches| GraphExec::of(context, api, launches));
        match &built {
            Ok(_) => log::debug!("{} records a graph of {} steps", context.name, steps.len()),
            Err(error) => log::info!("{error}, so {} repeated steps are launched one by one", steps.len()),
        }
        *self.graph_cache.find(steps).expect("the list was found above") =
            built.map_or(Stage::Failed, Stage::Instantiated);
        Ok(())
    }

    fn synchronize(&mut self) -> Result<(), Error> {
        self.stream.synchronize()
    }

    fn time(&mut self, steps: &[Step]) -> Result<Duration, Error> {
        let scratch = self.prepare(steps)?;
        self.stream.time(|stream| launch(&self.context, stream, steps, scratch))
    }

    fn run_timed(&mut self, steps: &[Step]) -> Result<Timings, Error> {
        let (scratch, context) = (self.prepare(steps)?, &self.context);
        timing::start(context, &mut self.stream, steps, |stream, step| launch(context, stream, step, scratch))
    }

    fn copy(&mut self, from: &Operand, to: &Operand, bytes: usize) -> Result<(), Error> {
        let on_card = |operand: &Operand| {
            check_range(operand.offset, bytes, Allocation::of(&*operand.buffer, &self.context)?.size())?;
            Ok::<_, Error>(operand.address() as u64)
        };
        let on_host = |operand: &Operand| {
            HostMemory::of(&*operand.buffer).map(|it| it.at(operand.offset, bytes)).transpose()
        };
        match (on_host(from)?, on_host(to)?) {
            _ if bytes == 0 => Ok(()),
            (Some(from), _) => {
                let to = on_card(to)?;
                self.stream.begin_work()?;
                let _current = self.context.enter()?;
                // SAFETY: both ranges are checked, and neither is freed before the card is idle.
                unsafe { self.context.upload(self.stream.handle.0, to, from.cast(), bytes) }
            }
            (None, Some(to)) => {
                let from = on_card(from)?;
                // SAFETY: as above.
                self.stream.call("copying from the card", |api, stream| unsafe {
                    (api.copy_to_host)(to, from, bytes, stream)
                })
            }
            (None, None) => {
                let target = Allocation::of_any_card(&*to.buffer, &self.context)?;
                check_range(to.offset, bytes, target.size())?;
                let (from, to) = (on_card(from)?, to.address() as u64);
                if !Arc::ptr_eq(&target.context, &self.context) {
                    return peers::copy(&self.stream, (&self.context, from), (&target.context, to), bytes);
                }
                // SAFETY: as above.
                self.stream.call("copying on the card", |api, stream| unsafe {
                    (api.copy_on_device)(to, from, bytes, stream)
                })
            }
        }
    }

    fn record(&mut self, event: &dyn Event) -> Result<(), Error> {
        self.stream.record(GpuEvent::of(event, &self.context)?)
    }

    fn wait(&mut self, event: &dyn Event) -> Result<(), Error> {
        let event = GpuEvent::of_any_card(event, &self.context)?.handle.0;
        // SAFETY: the event and the stream are live.
        self.stream.call("waiting for an event", |api, stream| unsafe { (api.stream_wait)(stream, event, 0) })
    }
}
