//! The README's chart, `docs/reference/speed.svg`, is drawn from the table of llama.cpp's speeds in `docs/reference/performance.md`.

use std::path::Path;
use std::{env, fs};

const SECTION: &str = "## llama.cpp on a GPU";
const WIDTH: f64 = 760.0;
/// Where the bars start, and how long the longest is.
const LEFT: f64 = 370.0;
const LONGEST: f64 = 330.0;
const TOP: f64 = 44.0;
const ROW_HEIGHT: f64 = 22.0;

struct Bar {
    model: String,
    test: String,
    ratio: f64,
}

/// The rows of the section's first table: a model, which may be left to the row above, a test, two speeds and their ratio.
fn bars(page: &str) -> Vec<Bar> {
    let section = page.split_once(SECTION).expect("the page has the section").1;
    let table = section.lines().skip_while(|line| !line.starts_with('|'));
    let mut model = String::new();
    let bar = |line: &str| {
        let cells: Vec<_> = line.split('|').map(|cell| cell.trim().replace('`', "")).collect();
        let number = |column: usize| -> f64 { cells[column].replace(',', "").parse().expect(line) };
        let ratio = number(5);
        assert!((number(4) / number(3) / ratio - 1.0).abs() < 0.01, "the ratio is wrong: {line}");
        if !cells[1].is_empty() {
            model = cells[1].clone();
        }
        Bar { model: model.clone(), test: cells[2].clone(), ratio }
    };
    table.take_while(|line| line.starts_with('|')).skip(2).map(bar).collect()
}

fn draw(bars: &[Bar]) -> String {
    let scale = LONGEST / bars.iter().map(|bar| bar.ratio).fold(1.0, f64::max);
    let bottom = TOP + ROW_HEIGHT * bars.len() as f64;
    let height = bottom + 28.0;
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        r#"<text x="12" y="24" font-size="15" font-weight="bold">llama.cpp on an H100: gyre's speed relative to ggml-cuda</text>"#.to_owned(),
    ];
    for (row, Bar { model, test, ratio }) in bars.iter().enumerate() {
        let (top, length) = (TOP + ROW_HEIGHT * row as f64, scale * ratio);
        let baseline = top + 13.0;
        if row == 0 || bars[row - 1].model != *model {
            lines.push(format!(r#"<text x="12" y="{baseline}">{model}</text>"#));
        }
        let colour = if test.starts_with("Prefill") { "#2b6cb0" } else { "#dd8a2c" };
        lines.extend([
            format!(r#"<text x="{}" y="{baseline}" text-anchor="end">{test}</text>"#, LEFT - 8.0),
            format!(r#"<rect x="{LEFT}" y="{top}" width="{length:.0}" height="17" fill="{colour}"/>"#),
            format!(r#"<text x="{:.0}" y="{baseline}">{ratio:.2}×</text>"#, LEFT + length + 6.0),
        ]);
    }
    let peer = LEFT + scale;
    lines.extend([
        format!(r#"<path d="M{peer:.0} {} V{bottom}" stroke="black" stroke-dasharray="4 3"/>"#, TOP - 6.0),
        format!(r#"<text x="{peer:.0}" y="{}" text-anchor="middle">ggml-cuda</text>"#, bottom + 16.0),
        "</svg>\n".to_owned(),
    ]);
    lines.join("\n")
}

#[test]
fn the_chart_shows_the_table() {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/reference");
    let bars = bars(&fs::read_to_string(docs.join("performance.md")).unwrap());
    assert!(!bars.is_empty());
    let (chart, drawn) = (docs.join("speed.svg"), draw(&bars));
    if env::var_os("GYRE_TEST_REWRITE").is_some() {
        fs::write(&chart, &drawn).unwrap();
    }
    assert!(
        fs::read_to_string(&chart).unwrap() == drawn,
        "docs/reference/speed.svg is outdated: run `GYRE_TEST_REWRITE=1 cargo test -p xtask --test chart`"
    );
}
