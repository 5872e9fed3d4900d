//! What a command has to say, for people and for scripts.

use crate::{failure::Exit, terminal};
use serde_json::Value;
use std::io::Write;
use tabwriter::TabWriter;

pub struct Report {
    /// Stored text in it is escaped already.
    pub text: String,
    pub json: Value,
    pub exit: Exit,
}

impl Report {
    pub fn new(text: impl Into<String>, json: Value) -> Self {
        Self { text: text.into(), json, exit: Exit::Done }
    }

    pub fn render(&self, json: bool) -> String {
        let output = if json { &terminal::ascii_json(&self.json) } else { &self.text };
        format!("{}\n", output.trim_end_matches('\n'))
    }
}

/// Aligns cells that are escaped already, and so hold no tab.
pub fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [String; COLUMNS]>) -> String {
    // Writing to a `Vec` cannot fail.
    let mut writer = TabWriter::new(Vec::new());
    for row in rows {
        let _ = writeln!(writer, "{}", row.join("\t"));
    }
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into()
}
