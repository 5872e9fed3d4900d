//! Results, as rows of a Markdown table and as JSON.

use serde::Serialize;
use std::fmt;

pub const HEADING: &str =
    "| name | unit | idem | baseline | its name | ratio |\n|---|---|--:|--:|---|--:|";

/// What one side measured in each round.
#[derive(Clone)]
pub struct Samples {
    pub name: &'static str,
    pub values: Vec<f64>,
}

impl Samples {
    pub fn one(name: &'static str, value: f64) -> Self {
        Self { name, values: vec![value] }
    }

    pub fn median(&self) -> f64 {
        quantile(&self.values, 0.5)
    }

    /// Half the distance between the quartiles, as a share of the median.
    fn spread(&self) -> f64 {
        (quantile(&self.values, 0.75) - quantile(&self.values, 0.25)) / 2.0 / self.median()
    }
}

pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len().saturating_sub(1) as f64 * share).round();
    sorted.get(rank as usize).copied().unwrap_or(f64::NAN)
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(into = "&str")]
pub enum Unit {
    PerSecond,
    Millis,
    Bytes,
    Mebibytes,
}

impl From<Unit> for &str {
    fn from(unit: Unit) -> Self {
        match unit {
            Unit::PerSecond => "per s",
            Unit::Millis => "ms",
            Unit::Bytes => "bytes",
            Unit::Mebibytes => "MiB",
        }
    }
}

#[derive(Serialize)]
pub struct Row {
    pub name: String,
    ours: f64,
    baseline: f64,
    pub baseline_name: &'static str,
    /// Above 1, idem is better.
    pub ratio: f64,
    unit: Unit,
    ours_spread: f64,
    baseline_spread: f64,
}

impl Row {
    /// Compares the first side with the best of the others.
    pub fn new(name: impl Into<String>, unit: Unit, sides: &[Samples]) -> Self {
        let ours = &sides[0];
        let ratio = |other: &Samples| match unit {
            Unit::PerSecond => ours.median() / other.median(),
            _ => other.median() / ours.median(),
        };
        let best = sides[1..].iter().min_by(|a, b| ratio(a).total_cmp(&ratio(b))).unwrap_or(ours);
        Self {
            name: name.into(),
            ours: ours.median(),
            baseline: best.median(),
            baseline_name: best.name,
            ratio: ratio(best),
            unit,
            ours_spread: ours.spread(),
            baseline_spread: best.spread(),
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figure = |median: f64, spread: f64| {
            let decimals = if median < 100.0 { 2 } else { 0 };
            let spread =
                if spread > 0.0 { format!(" ±{:.0}%", spread * 100.0) } else { "".into() };
            format!("{median:.decimals$}{spread}")
        };
        let Self { name, baseline_name, ratio, .. } = self;
        let ours = figure(self.ours, self.ours_spread);
        let (baseline, unit) =
            (figure(self.baseline, self.baseline_spread), <&str>::from(self.unit));
        write!(f, "| `{name}` | {unit} | {ours} | {baseline} | {baseline_name} | {ratio:.2} |")
    }
}
