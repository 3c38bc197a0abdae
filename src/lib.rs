//! A change-data-capture runtime to embed: it carries a database's changes to Kafka, standard output, a sink of your
//! own, or your own code.
//!
//! | To | Start at |
//! |---|---|
//! | Run changefeeds | [`Runtime`], [`Changefeed`] |
//! | Read changes | [`Batches`], [`Batch`], [`Change`] |
//! | Compare two databases | [`Verification`] |
//! | Serve the HTTP API, metrics and dashboard | `api`, with the `http` feature |
//! | Write a sink | [`Sink`] |
//! | Write a source | [`Source`], [`BlockBuilder`] |
//!
//! ```
//! use tidemill::{Changefeed, Column, MemorySource, Runtime, Snapshot, Type, Value};
//!
//! # #[tokio::main]
//! # async fn main() -> tidemill::Result<()> {
//! let shop = MemorySource::new();
//! let orders = shop.create_table("shop", "orders", [Column::key("id", Type::Int64)])?;
//! let runtime = Runtime::builder().ephemeral().source("memory", shop.clone()).start().await?;
//! let mut batches = runtime.subscribe(Changefeed::new("orders", "memory://").snapshot(Snapshot::Never)).await?;
//!
//! shop.transaction().insert(&orders, [Value::Int(7)]).commit()?;
//! let batch = batches.next().await?.expect("the changefeed is running");
//! let ids = batch.changes().map(|change| change.key_as()).collect::<Result<Vec<i64>, _>>()?;
//! assert_eq!(ids, [7]);
//! batch.ack();
//! runtime.shutdown().await
//! # }
//! ```
#![forbid(unsafe_code)]

mod actor;
mod advice;
#[cfg(feature = "http")]
pub mod api;
mod change;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod client;
mod codec;
mod config;
mod control;
mod error;
mod node;
mod protocol;
mod runtime;
mod sink;
mod source;
mod store;
#[cfg(feature = "testkit")]
pub mod testkit;
mod units;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod verify;

pub use advice::{Advice, Severity};
pub use async_trait::async_trait;
pub use change::*;
pub use config::{Changefeed, ExistingRows, Ordering, Snapshot, Uri};
pub use control::{
    ControlEvent, ControlEventKind, ControlEvents, CopyProgress, Description, Explanation, Fault, Response, Sample,
    Skip, SpanStatus, State, Status,
};
pub use error::{Class, Error, ErrorKind, Result};
pub use protocol::{
    Attempt, BlockedBy, CatchUp, CatchUpStage, MoveId, MoveKind, MoveOutcome, MoveStatus, MoveStep, NodeStatus, Stage,
    SubscriptionStatus,
};
pub use runtime::{Batches, Builder, Destination, Runtime};
#[cfg(any(feature = "postgres", feature = "mysql"))]
pub use sink::sql;
pub use sink::{Batch, Expected, Lease, Sink, SinkContext, SinkFactory, Takeover};
#[cfg(feature = "mysql")]
pub use source::mysql;
#[cfg(feature = "postgres")]
pub use source::postgres;
pub use source::{
    Capture, ChangeStream, Chunks, CopyRequest, Event, Finding, Intention, MemorySource, MemoryTransaction,
    ReadRequest, SchemaChanges, Source, SourceContext, SourceFactory, TableCopy, TableInfo,
};
#[cfg(any(feature = "postgres", feature = "mysql"))]
pub use verify::{Difference, DifferenceKind, Verdict, Verification};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
