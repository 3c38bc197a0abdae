//! The one integration-test binary. Tests that need a server are ignored unless `tests/run` starts them.

mod balancing;
mod cli;
mod conformance;
mod copying;
mod crash;
mod debezium;
mod examples;
mod formats;
mod kafka;
mod moves;
mod mysql;
mod operating;
mod outages;
mod postgres;
mod recovery;
mod replicas;
mod runtime;
mod scenarios;
mod schemas;
mod shaping;
mod simulation;
mod sql;
mod support;
