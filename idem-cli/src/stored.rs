//! Describes a stored response or checkpoint, whatever type the application gave it.

use crate::terminal::escape;
use axum::{body::to_bytes, response::IntoResponse};
use idem_core::{BoxError, Bytes, Error, Response};
use idem_http::{IDEMPOTENT_REPLAYED, StoredResponse, http::HeaderMap};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

/// A response of any type, in that type's encoding.
#[derive(Clone, PartialEq)]
pub struct Encoded(pub Bytes);

impl Response for Encoded {
    fn encode(&self, out: &mut Vec<u8>) -> Result<(), BoxError> {
        out.extend_from_slice(&self.0);
        Ok(())
    }

    fn decode(bytes: Bytes) -> Result<Self, BoxError> {
        Ok(Self(bytes))
    }
}

/// What a retry would get, or `None` if only the status was kept.
pub fn replay(stored: StoredResponse) -> Option<axum::response::Response> {
    let mut response = stored.into_response();
    response.headers_mut().remove(IDEMPOTENT_REPLAYED).map(|_| response)
}

pub struct Stored {
    format: &'static str,
    status: Option<u16>,
    headers: HeaderMap,
    /// `None` if it was too large to store.
    body: Option<Bytes>,
}

impl Stored {
    pub async fn decode(stored: Bytes) -> Result<Self, Error> {
        let plain = |format, body| Self { format, status: None, headers: HeaderMap::new(), body };
        let Encoded(bytes) = match idem_core::decode_stored(stored) {
            Err(Error::NotReplayable) => return Ok(plain("unknown", None)),
            decoded => decoded?,
        };
        let Ok(response) = StoredResponse::decode(bytes.clone()) else {
            let is_json = serde_json::from_slice::<IgnoredAny>(&bytes).is_ok();
            return Ok(plain(if is_json { "json" } else { "unknown" }, Some(bytes)));
        };
        let mut http = Self { status: Some(response.status().as_u16()), ..plain("http", None) };
        if let Some((head, body)) = replay(response).map(|response| response.into_parts()) {
            (http.headers, http.body) = (head.headers, to_bytes(body, usize::MAX).await.ok());
        }
        Ok(http)
    }

    pub fn json(&self, with_body: bool) -> Value {
        let bytes = self.body.as_ref().map(Bytes::len);
        let mut json = json!({ "format": self.format, "bytes": bytes });
        if let Some(status) = self.status {
            json["status"] = status.into();
            if with_body {
                let pairs = self.headers.iter().map(|(name, value)| {
                    json!([name.as_str(), String::from_utf8_lossy(value.as_bytes())])
                });
                json["headers"] = pairs.collect();
            }
        }
        if let Some(body) = self.body.as_ref().filter(|_| with_body) {
            match str::from_utf8(body) {
                Ok(text) => json["body"] = text.into(),
                Err(_) => json["body_hex"] = hex::encode(body).into(),
            }
        }
        json
    }

    pub fn rows(&self, label: &str, with_body: bool) -> Vec<(String, String)> {
        let status = self.status.map(|status| format!(" {status}")).unwrap_or_default();
        let size =
            self.body.as_ref().map_or("not stored".into(), |it| format!("{} bytes", it.len()));
        let mut rows = vec![(label.into(), format!("{}{status}, {size}", self.format))];
        if with_body {
            rows.extend(self.headers.iter().map(|(name, value)| {
                ("header".into(), format!("{name}: {}", escape(value.as_bytes())))
            }));
            rows.extend(self.body.iter().map(|body| ("body".into(), escape(body))));
        }
        rows
    }
}
