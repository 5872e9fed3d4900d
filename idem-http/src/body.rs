//! Reads a body into memory as far as its limits allow, and loses nothing past them.

use crate::headers::media_type_is;
use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use std::{
    future::poll_fn,
    mem,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};
use tokio::{task::coop::consume_budget, time::timeout};

pub(crate) const DEFAULT_MAX_BYTES: usize = 4 << 20;
pub(crate) const DEFAULT_MAX_TIME: Duration = Duration::from_secs(5);

/// A body that gives what was read of it, and then the rest.
pub(crate) struct Buffered<B> {
    data: Bytes,
    /// The data that went past the limit, which is not worth a copy.
    overflow: Bytes,
    trailers: Option<HeaderMap>,
    rest: Option<B>,
}

impl<B: Body<Data = Bytes> + Unpin> Buffered<B> {
    pub(crate) fn whole(data: Bytes, trailers: Option<HeaderMap>) -> Self {
        Self { data, overflow: Bytes::new(), trailers, rest: None }
    }

    /// Reads until the body ends, has more than `max_bytes`, or has taken `max_time`.
    pub(crate) async fn read(
        mut body: B,
        max_bytes: usize,
        max_time: Option<Duration>,
    ) -> Result<Self, B::Error> {
        let mut read = Self::whole(Bytes::new(), None);
        let filling = read.fill(&mut body, max_bytes);
        let ended = match max_time {
            Some(max_time) => timeout(max_time, filling).await.unwrap_or(Ok(false))?,
            None => filling.await?,
        };
        read.rest = (!ended).then_some(body);
        Ok(read)
    }

    /// As [`read`](Self::read), except that events are never held back.
    pub(crate) async fn read_response(
        headers: &HeaderMap,
        body: B,
        max_bytes: usize,
        max_time: Duration,
    ) -> Result<Self, B::Error> {
        let is_events = media_type_is(headers, |media_type| media_type == b"text/event-stream");
        if is_events && body.size_hint().exact().is_none() {
            return Ok(Self { rest: Some(body), ..Self::whole(Bytes::new(), None) });
        }
        Self::read(body, max_bytes, Some(max_time)).await
    }

    /// Returns whether the body ended.
    async fn fill(&mut self, body: &mut B, max_bytes: usize) -> Result<bool, B::Error> {
        if body.size_hint().lower() > max_bytes as u64 {
            return Ok(false);
        }
        while let Some(frame) = poll_fn(|cx| Pin::new(&mut *body).poll_frame(cx)).await {
            match frame?.into_data() {
                Ok(data) if data.len() > max_bytes - self.data.len() => {
                    self.overflow = data;
                    return Ok(false);
                }
                Ok(data) if self.data.is_empty() => self.data = data,
                Ok(data) => {
                    // Only the first of these conversions can copy; after it the buffer is ours.
                    let mut all = BytesMut::from(mem::take(&mut self.data));
                    all.extend_from_slice(&data);
                    self.data = all.freeze();
                }
                Err(frame) => {
                    self.trailers = frame.into_trailers().ok();
                    break;
                }
            }
            if body.is_end_stream() {
                break;
            }
            // A body that is always ready would otherwise never let the time limit strike.
            consume_budget().await;
        }
        Ok(true)
    }

    /// The data and trailers, if the body was read to its end.
    pub(crate) fn as_whole(&self) -> Option<(&Bytes, Option<&HeaderMap>)> {
        self.rest.is_none().then_some((&self.data, self.trailers.as_ref()))
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Buffered<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let Self { data, overflow, trailers, rest } = self.get_mut();
        if let Some(data) = [data, overflow].into_iter().find(|data| !data.is_empty()) {
            return Poll::Ready(Some(Ok(Frame::data(mem::take(data)))));
        }
        match rest {
            Some(rest) => Pin::new(rest).poll_frame(cx),
            None => Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(trailers)))),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty()
            && self.overflow.is_empty()
            && self.trailers.is_none()
            && self.rest.as_ref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        let all =
            rest.and_then(|rest| rest.checked_add((self.data.len() + self.overflow.len()) as u64));
        // HTTP/1.1 sends trailers only after a body whose length it does not know.
        all.filter(|_| self.trailers.is_none()).map(SizeHint::with_exact).unwrap_or_default()
    }
}
