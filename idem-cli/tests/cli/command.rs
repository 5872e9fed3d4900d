//! Runs the binary.

use serde_json::Value;
use std::process::Stdio;
use tokio::{io::AsyncWriteExt, process::Command};

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

/// Also checks every output for passwords, which all say "secret", and for control characters.
pub async fn run(store: &str, arguments: &[&str], input: &[u8]) -> Ran {
    let mut child = Command::new(env!("CARGO_BIN_EXE_idem"))
        .env_remove("IDEM_TABLE")
        .env_remove("IDEM_PREFIX")
        .env("IDEM_STORE", store)
        .args(["--timeout", "2m"])
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input).await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let ran = Ran { code: output.status.code().unwrap(), out, err };
    for text in [&ran.out, &ran.err] {
        assert!(!text.contains("secret"), "{ran:?}");
        assert!(
            !text.contains(|c: char| c != '\n' && c.is_control() || c == '\u{202e}'),
            "{ran:?}"
        );
    }
    ran
}

impl Ran {
    #[track_caller]
    pub fn text(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.out
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    pub fn fails(self, code: i32, cause: &str) {
        assert!(self.code == code && self.err.contains(cause) && self.out.is_empty(), "{self:?}");
    }
}
