//! One bar for each ratio.

use crate::report::Row;

const LEFT: f64 = 190.0;
const PIXELS_PER_UNIT: f64 = 70.0;
/// A longer bar is cut off here, and keeps its figure.
const LONGEST: f64 = 6.0;

pub fn svg(rows: &[Row]) -> String {
    let (bottom, level) = (rows.len() * 26 + 10, LEFT + PIXELS_PER_UNIT);
    let bar = |(index, row): (usize, &Row)| {
        let Row { name, baseline_name, ratio, .. } = row;
        let (top, width) = (index * 26 + 10, ratio.min(LONGEST) * PIXELS_PER_UNIT);
        let (line, label, figure) = (top + 14, LEFT - 8.0, (LEFT + width).max(level) + 8.0);
        format!(
            r##"<text x="{label}" y="{line}" text-anchor="end">{name}</text>
<rect x="{LEFT}" y="{top}" width="{width:.0}" height="18" fill="#2f6fb0"/>
<text x="{figure:.0}" y="{line}">{ratio:.1}× {baseline_name}</text>
"##
        )
    };
    let bars: String = rows.iter().enumerate().map(bar).collect();
    let (caption, height) = (bottom + 16, bottom + 26);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="820" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
{bars}<path d="M{level} 4V{bottom}" stroke="black" stroke-dasharray="3"/>
<text x="{level}" y="{caption}" text-anchor="middle">level with the baseline</text>
</svg>
"##
    )
}
