//! Tables whose rows appear as they are measured.

/// Prints the title and the headings with its first row, so a suite with no shapes prints nothing.
pub struct Table {
    title: Option<String>,
    headings: Vec<String>,
}

const FIRST_WIDTH: usize = 22;
const LEAST_WIDTH: usize = 9;

impl Table {
    /// `headings` leaves out the first column, which names the row.
    pub fn new(title: impl Into<String>, headings: &[impl ToString]) -> Self {
        Self { title: Some(title.into()), headings: headings.iter().map(ToString::to_string).collect() }
    }

    pub fn row(&mut self, name: &str, cells: &[String]) {
        if let Some(title) = self.title.take() {
            println!("\n{title}");
            self.print("", &self.headings);
        }
        self.print(name, cells);
    }

    fn print(&self, name: &str, cells: &[String]) {
        let padded = cells
            .iter()
            .zip(&self.headings)
            .map(|(cell, heading)| format!("  {cell:>0$}", heading.len().max(LEAST_WIDTH)));
        println!("{name:<FIRST_WIDTH$}{}", padded.collect::<String>());
    }
}
