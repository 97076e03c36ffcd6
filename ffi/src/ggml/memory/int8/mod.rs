//! `GYRE_PRECISION=int8`: linear weights become ConvRot INT8, in place, when a graph first multiplies by them.
//!
//! Only a graph shows what a tensor is for, and by then it has arrived whole, however the host sent it. The host
//! goes on seeing its own type: it reads the weights back dequantized, and whatever else touches them finds them
//! converted back first.

pub mod attention;
mod choice;
mod matrix;

use matrix::Matrix;

use super::*;
use crate::ggml::translate::translate;

/// After the first conversion, a warning needs this many matrices, which suggests another model.
const MIN_MODEL_MATRICES: usize = 16;

/// What one device has done to the weights in its buffers.
pub struct Int8Weights {
    device: Arc<dyn Device>,
    plans: Arc<PlanCache>,
    /// By the address of their buffer and offset. No two overlap.
    records: Mutex<Records>,
    has_logged: AtomicBool,
}

type Records = BTreeMap<usize, Record>;

struct Record {
    matrix: Matrix,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// As it was written, and not yet used by a graph.
    New,
    Converted,
    /// In the host's type, since something reads it that has no INT8 form.
    Kept,
}

/// What one graph does with a matrix.
struct Uses<'a> {
    tensor: Tensor<'a>,
    is_multiplied: bool,
    is_read: bool,
    is_written: bool,
}

/// The records that share a byte with `range`, the last first.
fn overlapping<'a>(records: &'a Records, range: &Range<usize>) -> impl Iterator<Item = &'a Record> {
    let before_its_end = records.range(..range.end).rev().map(|(_, record)| record);
    before_its_end.take_while(|record| !range.is_empty() && record.matrix.addresses().end > range.start)
}

fn addresses(start: usize, bytes: usize) -> Range<usize> {
    start..start.saturating_add(bytes)
}

impl Int8Weights {
    /// Any change of a matrix's form drops the `plans` that use its buffer.
    pub fn new(device: Arc<dyn Device>, plans: Arc<PlanCache>) -> Self {
        Self { device, plans, records: Mutex::default(), has_logged: AtomicBool::new(false) }
    }

    /// Puts each matrix that `nodes` touch in the form that they need, before they are translated.
    pub fn prepare(&self, nodes: &[Tensor], memory: &Memory, queue: &mut dyn Queue) -> Result<(), Error> {
        let mut records = self.records.lock();
        let mut wanted = Vec::new();
        for (address, uses) in self.find_uses(nodes, memory, &mut records) {
            let record = records.get_mut(&address).expect("only recorded matrices have uses");
            if !uses.is_read && !uses.is_written {
                wanted.extend((record.state == State::New).then(|| (record.matrix.clone(), uses.tensor)));
                continue;
            }
            if record.state == State::Converted {
                if !uses.is_written {
                    log::warn!(
                        "`{}` is converted back from INT8, as an op needs its own type",
                        uses.tensor.name()
                    );
                }
                self.plans.forget(&record.matrix.at.buffer);
                queue.synchronize()?;
                record.matrix.restore().inspect_err(|_| memory.mark_corrupt(uses.tensor))?;
            }
            // A graph that merges a LoRA leaves new weights, which the next graph may convert.
            record.state = if uses.is_written && !uses.is_multiplied { State::New } else { State::Kept };
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let (matrices, tensors): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
        let steps = self.conversion(&matrices)?;
        matrices.iter().for_each(|matrix| self.plans.forget(&matrix.at.buffer));
        // With PDL, a kernel loads its weights before the previous one ends, so the conversion must finish first.
        let time =
            queue.time(&steps).inspect_err(|_| tensors.iter().for_each(|&it| memory.mark_corrupt(it)))?;
        self.report(&matrices, time.as_secs_f64());
        records.extend(
            matrices
                .into_iter()
                .map(|matrix| (matrix.at.address(), Record { matrix, state: State::Converted })),
        );
        Ok(())
    }

    /// Records the matrices that are new, and finds what `nodes` do with each that has a record.
    fn find_uses<'a>(
        &self,
        nodes: &[Tensor<'a>],
        memory: &Memory,
        records: &mut Records,
    ) -> BTreeMap<usize, Uses<'a>> {
        let mut found = BTreeMap::new();
        for operation in nodes.iter().filter_map(|&node| translate(node).ok().flatten()) {
            for (index, &tensor) in operation.inputs.iter().chain([&operation.output]).enumerate() {
                if let Some(matrix) = choice::candidate(tensor.owner(), memory)
                    && overlapping(records, &matrix.addresses()).next().is_none()
                {
                    records.insert(matrix.at.address(), Record { matrix, state: State::New });
                }
                for Record { matrix, .. } in overlapping(records, &tensor.addresses()) {
                    let unused = Uses { tensor, is_multiplied: false, is_read: false, is_written: false };
                    let uses = found.entry(matrix.at.address()).or_insert(unused);
                    match index {
                        _ if tensor == operation.output => uses.is_written = true,
                        0 if choice::can_take(&operation, matrix, &*self.device) => uses.is_multiplied = true,
                        _ => uses.is_read = true,
                    }
                }
            }
        }
        found
    }

    fn conversion(&self, matrices: &[Matrix]) -> Result<Vec<Step>, Error> {
        let bytes = matrices.iter().map(Matrix::scratch_bytes).fold(0, usize::max);
        let scratch = Operand { buffer: self.device.allocate(bytes)?, offset: 0 };
        let steps = matrices.iter().map(|matrix| matrix.conversion(&*self.device, &scratch));
        Ok(steps.collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn report(&self, matrices: &[Matrix], seconds: f64) {
        let mut kinds = BTreeMap::new();
        for matrix in matrices {
            *kinds.entry((matrix.desc.dtype().name(), matrix.group.size())).or_insert(0) += 1;
        }
        let kinds: Vec<_> = kinds
            .iter()
            .map(|((dtype, group), count)| format!("{count} {dtype} in groups of {group}"))
            .collect();
        let should_warn =
            !self.has_logged.swap(true, Ordering::Relaxed) || matrices.len() >= MIN_MODEL_MATRICES;
        log::log!(
            if should_warn { log::Level::Warn } else { log::Level::Info },
            "{} converted {} linear layers to INT8 ConvRot in {seconds:.2} s, as GYRE_PRECISION asks: {}",
            self.device.info().name,
            matrices.len(),
            kinds.join(", ")
        );
    }

    /// Turns each matmul by converted weights into the INT8 layer. The steps are those of prepared nodes.
    pub fn substitute(&self, steps: Vec<Step>) -> Result<Vec<Step>, Error> {
        let records = self.records.lock();
        let substitute = |step: Step| {
            let weights = step.inputs().first().and_then(|weights| records.get(&weights.address()));
            let Some(Record { matrix, state: State::Converted }) = weights else { return Ok(step) };
            let plan = matrix::plan_matmul(matrix, step.plan().signature(), &*self.device)?;
            Step::new(plan, [step.inputs(), &[matrix.scales()]].concat(), step.output().clone())
        };
        steps.into_iter().map(substitute).collect()
    }

    /// Whether a transfer of `bytes` bytes at `at` overlaps weights that have a record.
    pub fn overlaps(&self, at: &Operand, bytes: usize) -> bool {
        overlapping(&self.records.lock(), &addresses(at.address(), bytes)).next().is_some()
    }

    /// Reads the memory at `at` as the host knows it. No queue may be writing it.
    pub fn read(&self, at: &Operand, data: &mut [u8]) -> Result<(), Error> {
        let (records, range) = (self.records.lock(), addresses(at.address(), data.len()));
        at.buffer.read(at.offset, data)?;
        let mut converted = overlapping(&records, &range).filter(|record| record.state == State::Converted);
        converted.try_for_each(|record| record.matrix.read(range.start, data))
    }

    /// Makes way for a write of `bytes` bytes at `at`, or for freeing them. No queue may be using them.
    pub fn release(&self, at: &Operand, bytes: usize) -> Result<(), Error> {
        let (mut records, range) = (self.records.lock(), addresses(at.address(), bytes));
        let met: Vec<_> = overlapping(&records, &range).map(|record| record.matrix.at.address()).collect();
        for Record { matrix, state } in met.iter().filter_map(|address| records.remove(address)) {
            self.plans.forget(&matrix.at.buffer);
            let own = matrix.addresses();
            if state == State::Converted && (own.start < range.start || range.end < own.end) {
                matrix.restore()?;
            }
        }
        Ok(())
    }
}
