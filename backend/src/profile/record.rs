//! What has been measured so far.

use super::*;

/// About 20 MB of trace. The table goes on counting.
const MAX_SLICES: usize = 200_000;

#[derive(Default)]
pub struct Record {
    /// The hardware and its roofline, by the device's name.
    pub devices: BTreeMap<String, (String, Roofline)>,
    pub rows: Vec<Row>,
    /// By device, kernels and op as text, and operands.
    row_numbers: HashMap<(String, Vec<TensorDesc>), usize>,
    pub tracks: Vec<Track>,
    pub slices: Vec<Slice>,
    /// How often, and the first such node, by device, op and reason.
    pub refusals: BTreeMap<(String, String, String), (usize, String)>,
}

/// One signature on one device.
pub struct Row {
    pub device: String,
    pub signature: Signature,
    pub kernels: String,
    pub calls: u64,
    first: Duration,
    later: Duration,
}

/// One queue.
pub struct Track {
    pub device: String,
    busy_until: Duration,
}

/// One run of one step.
pub struct Slice {
    pub track: usize,
    pub row: usize,
    pub start: Duration,
    pub time: Duration,
}

impl Row {
    /// The mean time of a call. The first may have started a library or touched new pages, so it counts only alone.
    pub fn seconds_each(&self) -> f64 {
        match self.calls {
            0 | 1 => self.first.as_secs_f64(),
            calls => self.later.as_secs_f64() / (calls - 1) as f64,
        }
    }

    pub fn seconds(&self) -> f64 {
        self.seconds_each() * self.calls as f64
    }
}

impl Record {
    pub fn add_track(&mut self, device: &str) -> usize {
        self.tracks.push(Track { device: device.to_owned(), busy_until: Duration::ZERO });
        self.tracks.len() - 1
    }

    /// The number of the row for `plan`.
    pub fn row(&mut self, device: &str, plan: &dyn Plan) -> usize {
        let (signature, kernels) = (plan.signature(), plan.route());
        let operands = [signature.inputs(), signature.outputs()].concat();
        let key = (format!("{device} {kernels} {:?}", signature.op()), operands);
        *self.row_numbers.entry(key).or_insert_with(|| {
            let (device, signature, zero) = (device.to_owned(), signature.clone(), Duration::ZERO);
            self.rows.push(Row { device, signature, kernels, calls: 0, first: zero, later: zero });
            self.rows.len() - 1
        })
    }

    /// Lays the steps of a run end to end, from when it was `started` or its queue came free.
    pub fn add_run(
        &mut self,
        track: usize,
        started: Duration,
        steps: impl Iterator<Item = (usize, Duration)>,
    ) {
        let clock = &mut self.tracks[track].busy_until;
        *clock = started.max(*clock);
        for (row, time) in steps {
            let Row { calls, first, later, .. } = &mut self.rows[row];
            *if *calls == 0 { first } else { later } += time;
            *calls += 1;
            if self.slices.len() < MAX_SLICES {
                self.slices.push(Slice { track, row, start: *clock, time });
            }
            *clock += time;
        }
    }

    /// The rows that have run, the one that took longest first.
    pub fn by_time(&self) -> Vec<&Row> {
        let mut rows: Vec<_> = self.rows.iter().filter(|row| row.calls > 0).collect();
        rows.sort_by(|a, b| b.seconds().total_cmp(&a.seconds()));
        rows
    }
}
