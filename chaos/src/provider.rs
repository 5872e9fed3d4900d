//! A payment provider that honours idempotency keys. Its callbacks come early, twice, late or never.

use crate::{
    clients::Clients,
    effects::{Effect, Step},
    protocol::{Callback, Charge, HAND_OFF, Nonce, Order, millis, nonce},
};
use axum::{Json, Router, extract::State, routing::post};
use parking_lot::Mutex;
use std::{collections::HashMap, io, net::Ipv4Addr, sync::Arc, time::Duration};
use tokio::{net::TcpListener, time::sleep};

pub struct Provider {
    /// A real provider refuses a known key with another order. Here that is a second charge, so
    /// that the audit sees it.
    charges: Mutex<HashMap<(String, Order), Nonce>>,
    clients: Arc<Clients>,
}

impl Provider {
    /// The provider, and its port.
    pub async fn start(clients: Arc<Clients>) -> io::Result<(Arc<Self>, u16)> {
        let provider = Arc::new(Self { charges: Mutex::default(), clients });
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port();
        let routes = Router::new().route("/charges", post(charge)).with_state(provider.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok((provider, port))
    }

    pub fn effects(&self) -> Vec<Effect> {
        let effect = |((_, order), &nonce): (&(_, Order), _)| Effect {
            key: order.key,
            step: Step::CHARGE,
            nonce,
        };
        self.charges.lock().iter().map(effect).collect()
    }
}

async fn charge(State(provider): State<Arc<Provider>>, Json(asked): Json<Charge>) -> Json<Nonce> {
    let Charge { provider_key, order, ticket } = asked;
    let charge = *provider.charges.lock().entry((provider_key, order)).or_insert_with(nonce);
    if let Some(ticket) = ticket {
        let callback = Callback { ticket, order, charge };
        let call_back = |delay| provider.clients.call_back(callback.clone(), delay);
        match rand::random_range(0..20) {
            0 => {}
            1 => call_back(HAND_OFF + millis(0..3000)),
            2 | 3 => {
                call_back(Duration::ZERO);
                sleep(millis(0..50)).await;
            }
            4 | 5 => [millis(0..50); 2].into_iter().for_each(call_back),
            _ => call_back(millis(0..50)),
        }
    }
    Json(charge)
}
