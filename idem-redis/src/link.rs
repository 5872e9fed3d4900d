//! Takes a command to the master that holds its key, whatever the topology.

use crate::{
    batch::{Batcher, Master},
    confirm::Confirmation,
    connection::Source,
    error::{driver_error, reply_error, unavailable},
    node::Node,
    risk::{Info, Requirements},
};
use idem_store::StoreError;
use redis::{
    Cmd, Pipeline, RedisError, Value,
    cluster_async::ClusterConnection,
    cluster_routing::{
        MultipleNodeRoutingInfo::AllMasters, Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr,
    },
};
use std::time::Duration;

pub(crate) enum Link {
    Single(Batcher),
    Cluster { cluster: ClusterConnection, confirmation: Confirmation, timeout: Duration },
}

impl Link {
    pub(crate) fn new(
        source: Source,
        requirements: &Requirements,
        confirmation: Confirmation,
        timeout: Duration,
    ) -> Self {
        let master = match source {
            Source::Cluster(cluster) => return Self::Cluster { cluster, confirmation, timeout },
            Source::Dialer(dialer) => {
                Master::Own(Node::spawn(dialer, requirements.clone(), timeout))
            }
            Source::Manager(manager) => Master::Shared(manager),
        };
        Self::Single(Batcher::spawn(master, confirmation, timeout))
    }

    /// The server's refusal of the command is a reply, not an error.
    pub(crate) async fn send(
        &self,
        key: &str,
        command: Cmd,
        confirm: bool,
    ) -> Result<Value, StoreError> {
        let (mut cluster, confirmation, timeout) = match self {
            Self::Single(batcher) => return batcher.send(command, confirm).await,
            Self::Cluster { cluster, confirmation, timeout } => {
                (cluster.clone(), *confirmation, *timeout)
            }
        };
        // Named outright, because the application's connection may prefer replicas.
        let master = SingleNodeRoutingInfo::SpecificNode(Route::with_key(key, SlotAddr::Master));
        if !confirm {
            let reply = cluster.route_command(command, RoutingInfo::SingleNode(master));
            return reply.await.map_err(|error| cluster_error(cluster, key, error));
        }
        let mut pipeline = Pipeline::new();
        pipeline.add_command(command).add_command(confirmation.command(timeout));
        let replies = cluster.route_pipeline(pipeline, 0, 2, master).await;
        let replies = replies.map_err(|error| cluster_error(cluster, key, error))?;
        match <[Value; 2]>::try_from(replies) {
            Ok([refusal @ Value::ServerError(_), _]) => Ok(refusal),
            Ok([reply, waited]) => confirmation.check(waited).map(|()| reply),
            Err(replies) => Err(reply_error(Value::Array(replies))),
        }
    }

    /// Every master, or an error. The driver passes over one that it has no connection to.
    pub(crate) async fn masters(&self) -> Result<Vec<Info>, StoreError> {
        let masters = self.reachable_masters().await?;
        if let Self::Cluster { cluster, .. } = self {
            let ranges: Vec<Vec<Value>> = (redis::cmd("CLUSTER").arg("SLOTS"))
                .query_async(&mut cluster.clone())
                .await
                .map_err(driver_error)?;
            // A range is its first slot, its last slot, its master and its replicas.
            let mut owners = Vec::new();
            for owner in ranges.iter().filter_map(|range| range.get(2)) {
                if !owners.contains(&owner) {
                    owners.push(owner);
                }
            }
            let (reached, all) = (masters.len(), owners.len());
            if reached < all {
                return Err(unavailable(format!("only {reached} of {all} Redis masters answer")));
            }
        }
        Ok(masters)
    }

    /// In the order of their addresses.
    pub(crate) async fn reachable_masters(&self) -> Result<Vec<Info>, StoreError> {
        let info = redis::cmd("INFO");
        let mut cluster = match self {
            Self::Single(batcher) => {
                return Ok(vec![Info::new(None, batcher.send(info, false).await?)?]);
            }
            Self::Cluster { cluster, .. } => cluster.clone(),
        };
        let replies = cluster.route_command(info, RoutingInfo::MultiNode((AllMasters, None))).await;
        let mut masters = Vec::new();
        for (address, reply) in
            replies.map_err(driver_error)?.into_map_iter().map_err(reply_error)?
        {
            let Value::BulkString(address) = address else { return Err(reply_error(address)) };
            masters.push(Info::new(Some(String::from_utf8_lossy(&address).into()), reply)?);
        }
        masters.sort_by(|a, b| a.node.cmp(&b.node));
        Ok(masters)
    }

    /// Sends a command that has no key to one of [`masters`](Self::masters).
    pub(crate) async fn send_to(&self, master: &Info, command: Cmd) -> Result<Value, StoreError> {
        let mut cluster = match self {
            Self::Single(batcher) => return batcher.send(command, false).await,
            Self::Cluster { cluster, .. } => cluster.clone(),
        };
        let address = master.node.as_deref().and_then(|node| {
            let (host, port) = node.rsplit_once(':')?;
            let host = host.trim_matches(['[', ']']).to_owned();
            Some(SingleNodeRoutingInfo::ByAddress { host, port: port.parse().ok()? })
        });
        let address = address.ok_or_else(|| unavailable("a Redis master has no usable address"))?;
        cluster.route_command(command, RoutingInfo::SingleNode(address)).await.map_err(driver_error)
    }
}

/// The driver learns of a failover from a closed connection or a redirect, and a master that has
/// lost power gives neither. After a timeout, any node is asked about the key, for its redirect.
fn cluster_error(mut cluster: ClusterConnection, key: &str, error: RedisError) -> StoreError {
    if error.is_timeout() {
        let (probe, anywhere) = (Cmd::pttl(key), SingleNodeRoutingInfo::Random);
        tokio::spawn(async move {
            cluster.route_command(probe, RoutingInfo::SingleNode(anywhere)).await
        });
    }
    driver_error(error)
}
