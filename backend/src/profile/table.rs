//! The profile as text.

use super::*;

/// Rows that together take less than this share of the time are summed up in one line.
const MIN_SHARE: f64 = 0.001;
const MAX_SHAPES: usize = 200;

pub fn render(record: &Record) -> String {
    let mut text = String::new();
    for (device, (hardware, roofline)) in &record.devices {
        let rows: Vec<_> = record.by_time().into_iter().filter(|row| row.device == *device).collect();
        let (total, calls) = (seconds(&rows), calls(&rows));
        text += &format!("\n{device} ({hardware}): {calls} steps in {:.3} ms\n", total * 1e3);
        text += &format!("Ceilings of the roofline: {}\n", describe(roofline));
        text += &columns(4, ["share", "ms", "calls", "us each", "op"], by_op(&rows, total));
        let headings =
            ["share", "ms", "calls", "us each", "GB/s", "TOPS", "of roofline", "op and shape", "kernels"];
        let mut left = total;
        let matters = |row: &&&Row| {
            left -= row.seconds();
            left + row.seconds() >= MIN_SHARE * total
        };
        let (shown, rest) = rows.split_at(rows.iter().take(MAX_SHAPES).take_while(matters).count());
        text += &columns(7, headings, shown.iter().map(|row| shape(row, total, roofline)));
        if !rest.is_empty() {
            text += &format!("and {} more shapes, {:.3} ms in all\n", rest.len(), seconds(rest) * 1e3);
        }
    }
    if !record.refusals.is_empty() {
        let refusals = record.refusals.iter().map(|((device, op, why), (count, node))| {
            [count.to_string(), device.clone(), op.clone(), why.clone(), node.clone()]
        });
        text += "\nRefused nodes";
        text += &columns(1, ["times", "device", "op", "reason", "first node"], refusals);
    }
    text
}

fn seconds(rows: &[&Row]) -> f64 {
    rows.iter().map(|row| row.seconds()).sum()
}

fn calls(rows: &[&Row]) -> u64 {
    rows.iter().map(|row| row.calls).sum()
}

fn describe(roofline: &Roofline) -> String {
    let rates = [
        (roofline.bytes, 1e9, "GB/s"),
        (roofline.integer_operations, 1e12, "INT8 TOPS"),
        (roofline.float_operations, 1e12, "BF16 TFLOPS"),
    ];
    rates.map(|(rate, unit, name)| format!("{} {name}", figure(rate.unwrap_or(0.0) / unit))).join(", ")
}

/// Three digits or more, and a dash for nothing.
fn figure(value: f64) -> String {
    match value {
        100.0..f64::INFINITY => format!("{value:.0}"),
        10.0..100.0 => format!("{value:.1}"),
        1.0..10.0 => format!("{value:.2}"),
        f64::MIN_POSITIVE..1.0 => format!("{value:.3}"),
        _ => "-".into(),
    }
}

fn times(rows: &[&Row], total: f64) -> [String; 4] {
    let (seconds, calls) = (seconds(rows), calls(rows));
    let share = format!("{:.1}%", 100.0 * seconds / total);
    [share, format!("{:.3}", seconds * 1e3), calls.to_string(), figure(seconds * 1e6 / calls as f64)]
}

fn by_op(rows: &[&Row], total: f64) -> impl Iterator<Item = [String; 5]> {
    let mut ops: BTreeMap<_, Vec<&Row>> = BTreeMap::new();
    for row in rows {
        ops.entry(row.signature.op().name()).or_default().push(row);
    }
    let mut ops: Vec<_> = ops.into_iter().collect();
    ops.sort_by(|a, b| seconds(&b.1).total_cmp(&seconds(&a.1)));
    ops.into_iter().map(move |(op, rows)| {
        let [share, ms, calls, each] = times(&rows, total);
        [share, ms, calls, each, op.into()]
    })
}

fn shape(row: &Row, total: f64, roofline: &Roofline) -> [String; 9] {
    let (cost, seconds) = (Cost::of(&row.signature), row.seconds_each());
    let [share, ms, calls, each] = times(&[row], total);
    let [bandwidth, rate] = [cost.bytes / 1e9, cost.operations / 1e12].map(|work| figure(work / seconds));
    let of_roofline = roofline.share(cost, seconds);
    [share, ms, calls, each, bandwidth, rate, of_roofline, row.signature.to_string(), row.kernels.clone()]
}

/// A table after an empty line. Its first `figures` columns are right-aligned.
fn columns<const N: usize>(
    figures: usize,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    // A longer cell pushes the rest of its own line, and no other.
    const WIDEST: usize = 80;
    let lines: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| lines.iter().map(|line| line[at].len()).fold(0, usize::max));
    let mut text = "\n".to_owned();
    for line in &lines {
        let cells = line.iter().zip(widths).enumerate().map(|(at, (cell, width))| match at < figures {
            true => format!("{cell:>width$}"),
            false => format!("{cell:0$}", width.min(WIDEST)),
        });
        text += cells.collect::<Vec<_>>().join("  ").trim_end();
        text.push('\n');
    }
    text
}
