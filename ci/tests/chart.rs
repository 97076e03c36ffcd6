//! The README's chart, `docs/reference/speed.svg`, is drawn from the table of models in `docs/reference/performance.md`,
//! which is the first that `cargo xtask bench matrix` prints.

use std::path::Path;
use std::{env, fs};

use regex::Regex;

const SECTION: &str = "## llama.cpp on a GPU";
const HEAD: &str = "| Model | Prefill 512 | Decode | Worst cell | Best cell |";
const WIDTH: f64 = 760.0;
/// Where a ratio of 0 is, and how far from there the largest is.
const LEFT: f64 = 150.0;
const LONGEST: f64 = 550.0;
const TOP: f64 = 70.0;
const ROW_HEIGHT: f64 = 42.0;
const PREFILL: &str = "#2b6cb0";
const DECODE: &str = "#dd8a2c";
const RANGE: &str = "#cbd5e0";

/// A ratio, and the row and test that it is of.
struct Cell {
    ratio: f64,
    name: String,
}

struct Model {
    name: String,
    prefill: f64,
    decode: f64,
    worst: Cell,
    best: Cell,
}

/// The GPU that the section names before the table, and the table's rows.
fn read(page: &str) -> (String, Vec<Model>) {
    let section = page.split_once(SECTION).expect("the page has the section").1;
    let (text, table) = section.split_once(HEAD).expect("the section has the benchmark's table of models");
    let gpu =
        Regex::new(r"\ban? ([A-Z]+ ?\d{3,})").unwrap().captures(text).expect("the section names its GPU");
    let model = |line: &str| {
        let cells: Vec<_> = line.split('|').map(|cell| cell.trim().replace('`', "")).collect();
        let cell = |column: usize| {
            let (ratio, name) = cells[column].split_once(' ').unwrap_or((&cells[column], ""));
            Cell { ratio: ratio.parse().expect(line), name: name.trim_matches(['(', ')']).into() }
        };
        let (prefill, decode, worst, best) = (cell(2).ratio, cell(3).ratio, cell(4), cell(5));
        let is_ordered = worst.ratio <= prefill.min(decode) && prefill.max(decode) <= best.ratio;
        assert!(is_ordered, "the worst or the best cell is wrong: {line}");
        Model { name: cells[1].clone(), prefill, decode, worst, best }
    };
    (gpu[0].into(), table.lines().skip(2).take_while(|line| line.starts_with('|')).map(model).collect())
}

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    format!(r#"<text x="{x:.0}" y="{y}"{style}>{words}</text>"#)
}

fn dot(x: f64, y: f64, colour: &str) -> String {
    format!(r#"<circle cx="{x:.0}" cy="{y}" r="6" fill="{colour}"/>"#)
}

fn band(left: f64, right: f64, y: f64) -> String {
    format!(r#"<path d="M{left:.0} {y} H{right:.0}" stroke="{RANGE}" stroke-width="14"/>"#)
}

fn draw(gpu: &str, models: &[Model]) -> String {
    let scale = LONGEST / models.iter().map(|model| model.best.ratio).fold(1.0, f64::max);
    let x = |ratio: f64| LEFT + scale * ratio;
    let bottom = TOP + ROW_HEIGHT * models.len() as f64;
    let height = bottom + 28.0;
    let title = format!("llama.cpp on {gpu}: gyre's speed relative to ggml-cuda");
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        text(12.0, 24.0, r#" font-size="15" font-weight="bold""#, &title),
        band(12.0, 42.0, 46.0),
        text(48.0, 50.0, "", "From the worst case to the best"),
        dot(290.0, 46.0, PREFILL),
        text(302.0, 50.0, "", "Prefill 512"),
        dot(400.0, 46.0, DECODE),
        text(412.0, 50.0, "", "Decode"),
        format!(r#"<path d="M{:.0} {TOP} V{bottom}" stroke="gray" stroke-dasharray="4 3"/>"#, x(1.0)),
        text(x(1.0), bottom + 16.0, r#" text-anchor="middle""#, "ggml-cuda"),
    ];
    for (row, Model { name, prefill, decode, worst, best }) in models.iter().enumerate() {
        let y = TOP + ROW_HEIGHT * row as f64 + 12.0;
        let cases = format!("Worst: {}. Best: {}.", worst.name, best.name);
        lines.extend([
            text(12.0, y + 4.0, "", name),
            // The dashed line would cross a ratio that is little above 1.
            format!(
                r#"<rect x="{:.0}" y="{}" width="48" height="16" fill="white"/>"#,
                x(worst.ratio) - 54.0,
                y - 8.0
            ),
            band(x(worst.ratio), x(best.ratio), y),
            dot(x(*prefill), y, PREFILL),
            dot(x(*decode), y, DECODE),
            text(x(worst.ratio) - 10.0, y + 4.0, r#" text-anchor="end""#, &format!("{:.2}×", worst.ratio)),
            text(x(best.ratio) + 10.0, y + 4.0, "", &format!("{:.2}×", best.ratio)),
            text(x(1.0) + 8.0, y + 20.0, r#" font-size="10" fill="dimgray""#, &cases),
        ]);
    }
    lines.join("\n") + "\n</svg>\n"
}

#[test]
fn the_chart_shows_the_table() {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/reference");
    let (gpu, models) = read(&fs::read_to_string(docs.join("performance.md")).unwrap());
    assert!(!models.is_empty());
    let (chart, drawn) = (docs.join("speed.svg"), draw(&gpu, &models));
    if env::var_os("GYRE_TEST_REWRITE").is_some() {
        fs::write(&chart, &drawn).unwrap();
    }
    assert!(
        fs::read_to_string(&chart).unwrap() == drawn,
        "docs/reference/speed.svg is outdated: run `GYRE_TEST_REWRITE=1 cargo test -p xtask --test chart`"
    );
}
