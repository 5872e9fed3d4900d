//! A checkout that commits its order, calls a payment provider and finishes when the provider
//! calls back. [`shop`] shows all that idem asks of it.

pub mod database;
pub mod process;
pub mod provider;
pub mod shop;
