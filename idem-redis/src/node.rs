//! A connection to one master, which is found and checked anew after each failure.
//!
//! The driver's `ConnectionManager` neither follows sentinels nor leaves a master that has gone
//! silent or become a replica.

use crate::{
    error::{driver_error, server_code, timed_out},
    risk::{Info, Requirements},
    watch::every_second,
};
use idem_store::StoreError;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, Pipeline, RedisResult, Value,
    aio::MultiplexedConnection, io::tcp::TcpSettings, sentinel::SentinelClient,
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
    async fn find_master(&mut self) -> RedisResult<ConnectionInfo> {
        Ok(match self {
            Self::Direct(client) => client.get_connection_info().clone(),
            Self::Sentinel(client) => {
                client.async_get_client().await?.get_connection_info().clone()
            }
        })
    }

    async fn dial(&mut self) -> RedisResult<Open> {
        let master = self.find_master().await?;
        let address = Arc::new(master.addr().clone());
        let tcp = master.tcp_settings().clone().set_nodelay(true);
        // One timeout around the whole exchange replaces the driver's.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let client = Client::open(master.set_tcp_settings(tcp))?;
        let connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(Open { connection, address, failed: Arc::default() })
    }
}

pub(crate) struct Node {
    /// Locked apart, so that a slow sentinel holds up no request.
    dialer: Mutex<Dialer>,
    current: Mutex<Option<Open>>,
    requirements: Requirements,
    timeout: Duration,
}

#[derive(Clone)]
struct Open {
    connection: MultiplexedConnection,
    address: Arc<ConnectionAddr>,
    failed: Arc<AtomicBool>,
}

impl Node {
    pub(crate) fn spawn(
        dialer: Dialer,
        requirements: Requirements,
        timeout: Duration,
    ) -> Arc<Self> {
        let has_sentinels = matches!(dialer, Dialer::Sentinel(_));
        let (dialer, current) = (Mutex::new(dialer), Mutex::new(None));
        let node = Arc::new(Self { dialer, current, requirements, timeout });
        if has_sentinels {
            every_second(&node, Self::leave_a_replaced_master);
        }
        node
    }

    /// A replaced master takes writes, all of which will be lost, until a sentinel demotes it:
    /// some ten seconds after `SENTINEL FAILOVER`, and never while the two are cut off.
    async fn leave_a_replaced_master(self: Arc<Self>) {
        let Some(open) = self.current.lock().await.clone() else { return };
        let asking = async { self.dialer.lock().await.find_master().await };
        if let Ok(Ok(master)) = timeout(self.timeout, asking).await
            && *master.addr() != *open.address
        {
            open.failed.store(true, Relaxed);
        }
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
        let mut current = self.current.lock().await;
        if let Some(open) = current.as_ref().filter(|open| !open.failed.load(Relaxed)) {
            return Ok(open.clone());
        }
        *current = None;
        // Boxed, because dialling is rare and its future is large.
        let mut open = Box::pin(self.dialer.lock().await.dial()).await.map_err(driver_error)?;
        let info = open.connection.send_packed_command(&redis::cmd("INFO")).await;
        self.requirements.check(&Info::new(None, info.map_err(driver_error)?)?)?;
        Ok(current.insert(open).clone())
    }
}
