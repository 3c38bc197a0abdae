//! The real actors on one thread, in virtual time, under faults.
//!
//! A [`Scenario`] is a short text that drives them, while every [`Check`] is made after each step. With a [`Rig`] it
//! runs a source or sink of your own.
//!
//! ```
//! use tidemill::testkit::Scenario;
//!
//! let text = "feed shop tables=orders \n load orders rate=100 \n fault kill n1 for=2s \n run 3s";
//! assert!(Scenario::parse(text)?.run()?.changes >= 300);
//! Scenario::random(7).run()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Simulation`] is the world beneath, for a test that drives the runtime itself.
//!
//! ```
//! use tidemill::testkit::Simulation;
//! use tidemill::{Changefeed, Column, Runtime, Type, Value};
//!
//! let run = || {
//!     Simulation::run(7, async |simulation| {
//!         simulation.record();
//!         let shop = simulation.memory_source();
//!         let orders = shop.create_table("shop", "orders", [Column::key("id", Type::Int64)])?;
//!         let runtime = simulation.start(Runtime::builder().source("memory", shop.clone())).await?;
//!         runtime.create(Changefeed::new("orders", "memory://").sink("blackhole://")).await?;
//!         shop.transaction().insert(&orders, [Value::Int(1)]).commit()?;
//!         runtime.caught_up("orders").await?;
//!         runtime.shutdown().await.map(|()| simulation.trace())
//!     })
//! };
//! assert_eq!(run()?, run()?);
//! # Ok::<(), tidemill::Error>(())
//! ```

mod command;
pub mod conformance;
mod database;
mod delivery;
mod fault;
mod journal;
mod monitor;
mod random;
mod runner;
mod scenario;
mod simulation;
mod spy;
mod summary;
mod violation;
mod words;

pub use database::{Database, Edit, MemoryDatabase};
pub use runner::Rig;
pub use scenario::{Cause, Failure, Outcome, Scenario};
pub use simulation::Simulation;
pub use summary::Scene;
pub use violation::{Check, Violation};

pub use crate::actor::{Fate, Sent};
