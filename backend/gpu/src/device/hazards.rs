//! Which inputs a kernel may read before the kernels ahead of it have ended.
//!
//! With programmatic dependent launch (PDL), a kernel may let the next one start while it still waits for its own
//! inputs, so any number of them can be running. A step with a read-after-write hazard on one of its PDL inputs waits
//! first, and so ends such a chain.

use std::collections::BTreeMap;
use std::ops::Range;

use super::*;

/// What the kernels that may still be running write.
#[derive(Default)]
pub(crate) struct Hazards {
    /// None until a step has waited, since nothing is known of the work that came before this list.
    written: Option<Ranges>,
}

/// The end of each range by its start. None touch, so a long list of steps costs no more for each than a short one.
#[derive(Default)]
struct Ranges(BTreeMap<usize, usize>);

impl Ranges {
    fn overlaps(&self, range: &Range<usize>) -> bool {
        self.0.range(..range.end).next_back().is_some_and(|(_, &end)| end > range.start)
    }

    fn add(&mut self, Range { mut start, mut end }: Range<usize>) {
        while let Some((&first, &last)) = self.0.range(..=end).next_back().filter(|&(_, &last)| last >= start)
        {
            self.0.remove(&first);
            (start, end) = (start.min(first), end.max(last));
        }
        self.0.insert(start, end);
    }
}

impl Hazards {
    /// Notes that `step` is launched next, and returns whether its inputs with the indices `pdl_inputs` are free of hazards.
    pub fn admit(&mut self, step: &Step, pdl_inputs: &[usize]) -> bool {
        let signature = step.plan().signature();
        let read = pdl_inputs.iter().map(|&index| {
            let start = step.inputs()[index].address();
            start..start + signature.inputs()[index].span()
        });
        self.admit_ranges(read, step.written())
    }

    fn admit_ranges(
        &mut self,
        mut read: impl Iterator<Item = Range<usize>>,
        writes: impl Iterator<Item = Range<usize>>,
    ) -> bool {
        let is_hazard_free =
            read.all(|read| self.written.as_ref().is_some_and(|written| !written.overlaps(&read)));
        if !is_hazard_free {
            self.written = Some(Ranges::default());
        }
        if let Some(written) = &mut self.written {
            writes.for_each(|range| written.add(range));
        }
        is_hazard_free
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_not_hidden_by_those_within_or_beside_it() {
        let mut ranges = Ranges::default();
        [10..50, 20..30, 70..80, 60..70, 90..95, 85..99].into_iter().for_each(|range| ranges.add(range));
        let met: Vec<_> = (0..110).filter(|&byte| ranges.overlaps(&(byte..byte + 1))).collect();
        assert_eq!(met, (10..50).chain(60..80).chain(85..99).collect::<Vec<_>>());
        assert!(ranges.overlaps(&(0..110)) && !ranges.overlaps(&(50..60)));
    }

    #[test]
    fn an_input_is_hazard_free_once_a_step_has_waited_since_it_was_written() {
        let mut hazards = Hazards::default();
        let mut admit = |read: Option<Range<usize>>, written: Range<usize>| {
            hazards.admit_ranges(read.into_iter(), std::iter::once(written))
        };
        let (weights, ids, cache) = (0..100, 100..104, 200..300);
        admit(None, 400..410);
        assert!(!admit(Some(weights.clone()), 410..420), "an earlier list may still be writing");
        admit(None, 250..260);
        assert!(admit(Some(weights), 420..430));
        assert!(!admit(Some(cache.clone()), 430..440), "a step that did not wait hides no write");
        admit(None, ids.clone());
        assert!(!admit(Some(ids.clone()), cache.clone()));
        assert!(admit(Some(ids), 440..450));
        assert!(!admit(Some(cache), 450..460), "the step that waited may itself still be writing");
    }
}
