//! Draws the benchmark's ratios, each as a bar beside the mark of its target.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

const ROW: usize = 20;
const LEFT: f64 = 590.0;
/// Every target's mark is this far along its bar, so that all of them line up.
const MARK: f64 = 110.0;

#[derive(clap::Args)]
pub struct Options {
    /// What `ortet bench --json` wrote. The SVG goes to standard output
    json: PathBuf,
}

pub fn run(options: &Options) -> Result<()> {
    let report: Value = serde_json::from_slice(&std::fs::read(&options.json)?)?;
    let targets = report["targets"].as_array().context("it has no targets")?;
    let text = |value: &Value| {
        value.as_str().unwrap_or_default().replace('&', "&amp;").replace('<', "&lt;")
    };
    let (height, mark) = ((targets.len() + 2) * ROW, LEFT + MARK);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 1080 {height}' font-family='sans-serif' \
         font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='16' font-weight='bold'>{} on {}. The line is each row's target.</text>\n",
        text(&report["setting"]["vmm"]),
        text(&report["setting"]["host"]),
    );
    for (row, target) in targets.iter().enumerate() {
        let (relation, bound) =
            target["bound"].as_object().and_then(|it| it.iter().next()).context("no bound")?;
        let [value, bound] = [&target["value"], bound].map(|it| it.as_f64().unwrap_or(0.0));
        let (y, length) = ((row + 2) * ROW, (value / bound).clamp(0.0, 2.0) * MARK);
        let (colour, missed) =
            if target["met"] == true { ("#4878a8", "") } else { ("#d9822b", ", missed") };
        writeln!(
            svg,
            "<text x='{}' y='{y}' text-anchor='end'>{}</text>\
             <rect x='{LEFT}' y='{}' width='{length:.0}' height='13' fill='{colour}'/>\
             <text x='{}' y='{y}'>{value:.2} ({} {bound}{missed})</text>",
            LEFT - 8.0,
            text(&target["name"]),
            y - 11,
            mark + MARK + 8.0,
            relation.replace('_', " "),
        )?;
    }
    println!("{svg}<path d='M{mark} {ROW}V{height}' stroke='black'/>\n</svg>");
    Ok(())
}
