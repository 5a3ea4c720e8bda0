//! Prints medians and ratios as a Markdown table, and draws them.

use std::fmt::Write;

pub fn median(samples: impl Iterator<Item = f64>) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

#[derive(Default)]
pub struct Report {
    /// Each row's name, and the peer's figure over ours.
    ratios: Vec<(String, f64)>,
}

pub fn three_digits(figure: f64) -> String {
    let decimals = (2.0 - figure.max(0.001).log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{figure:.decimals$}")
}

impl Report {
    pub fn begin() -> Self {
        println!("| Workload | Ours | Peer | Peer / ours |\n|---|--:|--:|--:|");
        Self::default()
    }

    /// Less is better in every row. A peer that has no such figure gives NaN.
    pub fn row(&mut self, name: String, unit: &str, [ours, peer]: [f64; 2]) {
        if peer.is_nan() {
            return println!("| {name} | {} {unit} | | |", three_digits(ours));
        }
        // Memory is counted in pages, so a growth of none is only known to be under one.
        let ratio = peer / ours.max(if unit == "MiB" { 1.0 / 256.0 } else { 0.0 });
        let [ours, peer, shown] = [ours, peer, ratio].map(three_digits);
        // The two sides' totals are for different loads.
        let is_total = name.ends_with(" in all");
        let shown = if is_total { String::new() } else { shown + "x" };
        println!("| {name} | {ours} {unit} | {peer} {unit} | {shown} |");
        if !name.ends_with(": wall") && !is_total {
            self.ratios.push((name.replace('`', ""), ratio));
        }
    }

    /// Bars on a logarithmic scale, to the right where we are ahead.
    pub fn chart(&self) -> String {
        let x = |ratio: f64| 660.0 + 110.0 * ratio.clamp(0.1, 1000.0).log10();
        let bottom = 50 + 22 * self.ratios.len();
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 1050 {}' font-family='sans-serif' font-size='13'>\n\
             <rect width='100%' height='100%' fill='white'/>\n\
             <text x='10' y='20' font-weight='bold'>The peer's cost as a multiple of rankstore's</text>\n",
            bottom + 10
        );
        for ratio in [0.1, 1.0, 10.0, 100.0, 1000.0] {
            let x = x(ratio);
            let _ = writeln!(
                svg,
                "<path d='M{x} 44V{bottom}' stroke='#ccc'/><text x='{x}' y='38' text-anchor='middle'>{ratio}x</text>"
            );
        }
        for (row, (name, ratio)) in self.ratios.iter().enumerate() {
            let (y, left, right) = (64 + 22 * row, x(ratio.min(1.0)), x(ratio.max(1.0)));
            let colour = if *ratio >= 1.0 { "#2b6cb0" } else { "#c05621" };
            let _ = writeln!(
                svg,
                "<text x='540' y='{y}' text-anchor='end'>{name}</text>\
                 <rect x='{left:.0}' y='{}' width='{:.0}' height='15' fill='{colour}'/><text x='{:.0}' y='{y}'>{}x</text>",
                y - 12,
                right - left,
                right + 5.0,
                three_digits(*ratio)
            );
        }
        svg + "</svg>\n"
    }
}
