//! The driver's objects that a store can be built on.

use crate::node::Dialer;
use redis::{
    Client, aio::ConnectionManager, cluster_async::ClusterConnection, sentinel::SentinelClient,
};
use std::fmt;

/// The application's own client or connection, for
/// [`connect_with`](crate::RedisStoreBuilder::connect_with).
///
/// From a [`Client`], or a [`SentinelClient`] for a master, the store opens a connection of its
/// own, and checks each server before it sends a command there. A [`ConnectionManager`] or a
/// [`ClusterConnection`] is shared with the application and keeps its own timeouts, of which the
/// manager's default is a short 500 ms.
pub struct RedisConnection(pub(crate) Source);

pub(crate) enum Source {
    Dialer(Dialer),
    Manager(ConnectionManager),
    Cluster(ClusterConnection),
}

impl From<Client> for RedisConnection {
    fn from(client: Client) -> Self {
        Self(Source::Dialer(Dialer::Direct(Box::new(client))))
    }
}

impl From<SentinelClient> for RedisConnection {
    fn from(client: SentinelClient) -> Self {
        Self(Source::Dialer(Dialer::Sentinel(Box::new(client))))
    }
}

impl From<ConnectionManager> for RedisConnection {
    fn from(manager: ConnectionManager) -> Self {
        Self(Source::Manager(manager))
    }
}

impl From<ClusterConnection> for RedisConnection {
    fn from(cluster: ClusterConnection) -> Self {
        Self(Source::Cluster(cluster))
    }
}

impl fmt::Debug for RedisConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisConnection").finish_non_exhaustive()
    }
}
