//! Outages between real PostgreSQL and a real broker, under load. Each test prints what it measured.
//!
//! ```text
//! Load ─► PostgreSQL ─► Meter ─► Tidemill ─► Network ─► Broker ─► Watcher
//! ```
//!
//! The tests take turns on one broker, so that none disturbs another's timing.

mod brokers;
mod exactly_once;
mod isolation;
mod load;
mod meter;
mod network;
mod nodes;
mod rig;
mod watcher;
mod wire;
