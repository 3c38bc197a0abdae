//! The PostgreSQL source against real servers.

mod reader;
mod streaming;
