//! The conformance suite, on each topology and each way of connecting.

use crate::calls::{isolated, variable};
use idem_redis::{
    RedisStore, RedisStoreBuilder,
    redis::{Client, aio::ConnectionManagerConfig},
};
use idem_testkit::store_suite;

async fn by_url(builder: RedisStoreBuilder, name: &str) -> (RedisStore, RedisStore) {
    let url = variable(name);
    (builder.clone().connect(&url).await.unwrap(), builder.connect(&url).await.unwrap())
}

/// One handle on the application's manager, the other on its client, both speaking RESP3.
async fn on_the_applications_connection() -> (RedisStore, RedisStore) {
    let url = variable("IDEM_REDIS_URL");
    let joint = if url.contains('?') { '&' } else { '?' };
    let client = Client::open(format!("{url}{joint}protocol=resp3")).unwrap();
    let patient =
        ConnectionManagerConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let manager = client.get_connection_manager_with_config(patient).await.unwrap();
    let builder = isolated();
    (
        builder.clone().connect_with(manager).await.unwrap(),
        builder.connect_with(client).await.unwrap(),
    )
}

store_suite!(
    #[ignore = "needs IDEM_REDIS_URL"]
    single_node,
    by_url(isolated(), "IDEM_REDIS_URL")
);

store_suite!(
    #[ignore = "needs IDEM_REDIS_URL"]
    own_connection,
    on_the_applications_connection()
);

store_suite!(
    #[ignore = "needs IDEM_REDIS_CLUSTER_URL"]
    cluster,
    by_url(isolated(), "IDEM_REDIS_CLUSTER_URL")
);

store_suite!(
    #[ignore = "needs IDEM_REDIS_SENTINEL_URL"]
    sentinel_waiting_for_a_replica,
    by_url(isolated().wait_for_replicas(1), "IDEM_REDIS_SENTINEL_URL")
);
