//! The PostgreSQL source against real servers.

mod changefeeds;
mod connecting;
mod history;
mod objects;
mod partitions;
mod publishing;
pub mod reader;
mod streaming;
mod types;
