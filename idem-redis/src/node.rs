//! A connection to one master, which is found and checked anew after each failure.
//!
//! The driver's `ConnectionManager` neither follows sentinels nor leaves a master that has gone
//! silent or become a replica.

use crate::{
    error::{driver_error, server_code, timed_out},
    risk::{Info, Requirements},
};
use idem_store::StoreError;
use redis::{
    AsyncConnectionConfig, Client, Pipeline, RedisResult, Value, aio::MultiplexedConnection,
    io::tcp::TcpSettings, sentinel::SentinelClient,
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{sync::Mutex, time::timeout};

/// With Nagle's algorithm, which the driver leaves on, a batch waits for the previous one's reply.
pub(crate) fn tcp_settings() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

pub(crate) enum Dialer {
    Direct(Box<Client>),
    Sentinel(Box<SentinelClient>),
}

impl Dialer {
    async fn dial(&mut self) -> RedisResult<MultiplexedConnection> {
        let master = match self {
            Self::Direct(client) => client.get_connection_info().clone(),
            Self::Sentinel(client) => {
                client.async_get_client().await?.get_connection_info().clone()
            }
        };
        let tcp = master.tcp_settings().clone().set_nodelay(true);
        // One timeout around the whole exchange replaces the driver's.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let client = Client::open(master.set_tcp_settings(tcp))?;
        client.get_multiplexed_async_connection_with_config(&config).await
    }
}

pub(crate) struct Node {
    state: Mutex<(Dialer, Option<Open>)>,
    requirements: Requirements,
    timeout: Duration,
}

#[derive(Clone)]
struct Open {
    connection: MultiplexedConnection,
    failed: Arc<AtomicBool>,
}

impl Node {
    pub(crate) fn new(dialer: Dialer, requirements: Requirements, timeout: Duration) -> Self {
        Self { state: Mutex::new((dialer, None)), requirements, timeout }
    }

    pub(crate) async fn exchange(&self, pipeline: &Pipeline) -> Result<Vec<Value>, StoreError> {
        let mut used = None;
        let exchange = async {
            let open = used.insert(self.open().await?);
            let replies = open.connection.send_packed_commands(pipeline, 0, pipeline.len());
            replies.await.map_err(driver_error)
        };
        let replies = timeout(self.timeout, exchange).await.unwrap_or_else(|_| Err(timed_out()));
        let demoted = |reply| matches!(server_code(reply), Some("READONLY" | "MASTERDOWN"));
        if let Some(open) = used
            && replies.as_ref().map_or(true, |replies| replies.iter().any(demoted))
        {
            open.failed.store(true, Relaxed);
        }
        replies
    }

    async fn open(&self) -> Result<Open, StoreError> {
        let (dialer, current) = &mut *self.state.lock().await;
        if let Some(open) = current.as_ref().filter(|open| !open.failed.load(Relaxed)) {
            return Ok(open.clone());
        }
        *current = None;
        // Boxed, because dialling is rare and its future is large.
        let mut connection = Box::pin(dialer.dial()).await.map_err(driver_error)?;
        let info = connection.send_packed_command(&redis::cmd("INFO")).await;
        self.requirements.check(&Info::new(None, info.map_err(driver_error)?)?)?;
        Ok(current.insert(Open { connection, failed: Arc::default() }).clone())
    }
}
