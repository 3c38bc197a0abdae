//! A small PostgreSQL client, which also speaks the replication protocol.

pub mod connect;
pub mod fault;
pub mod settings;
mod tls;
pub mod wire;
