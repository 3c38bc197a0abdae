//! The one integration-test binary. Tests that need a server are ignored unless `tests/run` starts them.

mod cli;
mod crash;
mod examples;
mod formats;
mod kafka;
mod postgres;
mod runtime;
mod simulation;
mod support;
