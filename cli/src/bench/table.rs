//! Tables whose rows appear as they are measured.

/// Prints the title and the headings with its first row, so a suite with no shapes prints nothing.
pub struct Table {
    title: Option<String>,
    headings: Vec<String>,
}

const FIRST_WIDTH: usize = 22;
const MIN_WIDTH: usize = 9;

impl Table {
    /// `headings` leaves out the first column, which names the row.
    pub fn new(title: impl Into<String>, headings: &[impl ToString]) -> Self {
        Self { title: Some(title.into()), headings: headings.iter().map(ToString::to_string).collect() }
    }

    pub fn row(&mut self, name: &str, cells: &[String]) {
        if let Some(title) = self.title.take() {
            println!();
            println!("{title}");
            self.print("", &self.headings);
        }
        self.print(name, cells);
    }

    fn print(&self, name: &str, cells: &[String]) {
        let padded = cells
            .iter()
            .zip(&self.headings)
            .map(|(cell, heading)| format!("  {cell:>0$}", heading.len().max(MIN_WIDTH)));
        println!("{name:<FIRST_WIDTH$}{}", padded.collect::<String>());
    }
}

/// The row of a [`streaming_table`] for `bytes` in `seconds`, on a card that reads `bandwidth` bytes a second.
pub fn streaming_cells(seconds: f64, bytes: usize, bandwidth: f64) -> Vec<String> {
    let rate = bytes as f64 / seconds;
    let mut row = vec![format!("{:.1}", seconds * 1e6)];
    row.extend(cells(&[rate, bandwidth], 0, |rate| rate / 1e9));
    row.push(format!("{:.0}%", 100.0 * rate / bandwidth));
    row
}

pub fn streaming_table(title: &str) -> Table {
    Table::new(title, &["us", "GB/s", "peak GB/s", "share"])
}

/// What was not measured is NaN, and shows as a dash.
pub fn cells(values: &[f64], decimals: usize, figure: impl Fn(f64) -> f64) -> Vec<String> {
    let cell = |figure: f64| if figure.is_nan() { "-".into() } else { format!("{figure:.decimals$}") };
    values.iter().map(|&value| cell(figure(value))).collect()
}
