//! Keeps stored text from acting on a terminal, and passwords off it.

use std::{
    env,
    io::{self, Write},
};

/// One line that shows every byte. A backslash stays as it is, so that JSON can be copied.
pub fn escape(bytes: &[u8]) -> String {
    let mut line = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '"' | '\'' | '\\' => line.push(c),
                _ => line.extend(c.escape_debug()),
            }
        }
        line.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    line
}

/// JSON leaves most control characters bare, so all that is not plain ASCII is escaped.
pub fn ascii_json(value: &serde_json::Value) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    value.to_string().encode_utf16().map(escape).collect()
}

/// Writes to standard error. A message can quote an argument, and that can be a misplaced URL.
pub fn complain(message: &str) {
    let arguments = env::args_os().skip(1).chain(env::var_os("IDEM_TABLE"));
    let mut message = message.to_owned();
    for argument in arguments {
        let argument = argument.to_string_lossy();
        let option = argument.split_once('=').filter(|_| argument.starts_with('-'));
        let value = option.map_or(&*argument, |(_, value)| value);
        if value.contains(':') && value.contains('@') || value.contains("password=") {
            message = message.replace(value, "…").replace(&format!("{value:?}"), "…");
        }
    }
    for line in message.lines() {
        let _ = writeln!(io::stderr(), "{}", escape(line.as_bytes()));
    }
}
