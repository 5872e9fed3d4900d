//! A small payment provider that honours idempotency keys. It settles and calls back when told to.

use crate::process::ShopProcess;
use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, HeaderValue, StatusCode, header::AUTHORIZATION},
    routing::post,
};
use idem_core::{BoxError, Ticket};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use tokio::{net::TcpListener, sync::RwLock};
use uuid::Uuid;

#[derive(Deserialize, Serialize)]
pub struct NewCharge {
    pub cents: i64,
    /// The provider sends it back unread.
    pub reference: Ticket,
}

/// The answer to a [`NewCharge`], and the body of a callback.
#[derive(Clone, Deserialize, Serialize)]
pub struct Charge {
    pub id: String,
    pub cents: i64,
    pub reference: Ticket,
    pub settled: bool,
}

pub struct Provider {
    pub url: String,
    pub secret: String,
    /// While this is locked for writing, charges are made but not answered.
    pub answering: RwLock<()>,
    /// With their idempotency keys.
    charges: Mutex<Vec<(HeaderValue, Charge)>>,
}

impl Provider {
    pub async fn start() -> Result<Arc<Self>, BoxError> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (url, secret) = (format!("http://{}", listener.local_addr()?), Uuid::new_v4().into());
        let (answering, charges) = Default::default();
        let provider = Arc::new(Self { url, secret, answering, charges });
        let routes = Router::new().route("/charges", post(charge)).with_state(provider.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(provider)
    }

    pub fn charges(&self) -> Vec<Charge> {
        self.charges.lock().iter().map(|(_, charge)| charge.clone()).collect()
    }

    /// Settles the latest charge, if there is one.
    pub fn settle(&self) -> Option<Charge> {
        let mut charges = self.charges.lock();
        let (_, charge) = charges.last_mut()?;
        charge.settled = true;
        Some(charge.clone())
    }

    /// Settles the latest charge, and tells the shop.
    pub async fn call_back(&self, shop: &ShopProcess) -> Result<StatusCode, BoxError> {
        let charge = self.settle().ok_or("nothing was charged")?;
        let request = shop.post("/callback").header(AUTHORIZATION, &self.secret).json(&charge);
        Ok(request.send().await?.status())
    }

    fn find_or_charge(&self, key: &HeaderValue, new: NewCharge) -> Result<Charge, StatusCode> {
        let NewCharge { cents, reference } = new;
        let mut charges = self.charges.lock();
        match charges.iter().find(|(known, _)| known == key) {
            Some((_, it)) if (it.cents, &it.reference) == (cents, &reference) => Ok(it.clone()),
            Some(_) => Err(StatusCode::UNPROCESSABLE_ENTITY),
            None => {
                let id = format!("ch_{}", charges.len() + 1);
                let charge = Charge { id, cents, reference, settled: false };
                charges.push((key.clone(), charge.clone()));
                Ok(charge)
            }
        }
    }
}

async fn charge(
    State(provider): State<Arc<Provider>>,
    headers: HeaderMap,
    Json(new): Json<NewCharge>,
) -> Result<Json<Charge>, StatusCode> {
    let key = headers.get("Idempotency-Key").ok_or(StatusCode::BAD_REQUEST)?;
    let charge = provider.find_or_charge(key, new)?;
    drop(provider.answering.read().await);
    Ok(Json(charge))
}
