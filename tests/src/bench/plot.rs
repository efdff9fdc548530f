//! Each figure that has a ratio as its target, as a bar on a logarithmic scale.

use super::report::{Report, Target};

const LABELS: f64 = 400.0;
const PER_DOUBLING: f64 = 55.0;
const ROW: f64 = 24.0;
const TICKS: [f64; 7] = [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0];

fn x(ratio: f64) -> f64 {
    (LABELS + PER_DOUBLING * (ratio.clamp(0.13, 16.0) / 0.125).log2()).round()
}

pub fn draw(report: &Report) -> String {
    let mut shapes = Vec::new();
    let mut y = 40.0;
    for section in &report.sections {
        let bars = section.figures.iter().filter_map(|figure| match figure.target {
            Target::Times(limit) => Some((figure, figure.ratio()?, limit)),
            _ => None,
        });
        for (index, (figure, ratio, limit)) in bars.enumerate() {
            if index == 0 {
                y += ROW * 1.25;
                shapes.push(format!(r#"<text x="10" y="{y}" font-weight="bold">{}</text>"#, section.title));
            }
            y += ROW;
            let colour = if figure.is_met() == Some(true) { "#3b7dc4" } else { "#d9772b" };
            let top = y - 12.0;
            let width = x(ratio) - LABELS;
            let target = x(limit);
            let after = x(ratio.max(limit)) + 8.0;
            shapes.extend([
                format!(r#"<text x="10" y="{y}">{}</text>"#, figure.name),
                format!(r#"<rect x="{LABELS}" y="{top}" width="{width}" height="15" fill="{colour}"/>"#),
                format!(r#"<path d="M{target} {top}m0 -3v21" stroke="black" stroke-width="2"/>"#),
                format!(r#"<text x="{after}" y="{y}">{ratio:.2} ×</text>"#),
            ]);
        }
    }
    let grid = TICKS.map(|tick| {
        let x = x(tick);
        let bottom = y + 10.0;
        format!(r##"<path d="M{x} 50V{bottom}" stroke="#ddd"/><text x="{x}" y="44" text-anchor="middle">{tick} ×</text>"##)
    });
    let width = x(16.0) + 70.0;
    let height = y + 20.0;
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="10" y="20">spokesync as a multiple of its reference. Shorter is better; the black mark is the target.</text>
{}
{}
</svg>
"#,
        grid.join("\n"),
        shapes.join("\n")
    )
}
