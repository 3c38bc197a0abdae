//! Tidemill.

mod actor;
mod change;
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

pub use async_trait::async_trait;
pub use change::*;
pub use config::{Changefeed, Ordering, Snapshot, Uri};
pub use control::{State, Status};
pub use error::{Class, Error, ErrorKind, Result};
pub use protocol::{BlockedBy, NodeId, NodeStatus, Stage};
pub use runtime::{Batches, Builder, Runtime};
pub use sink::{Batch, Lease, Sink, SinkContext, SinkFactory};
#[cfg(feature = "postgres")]
pub use source::postgres;
pub use source::{
    Capture, ChangeStream, Chunk, ChunkRequest, Event, Finding, MemorySource, MemoryTransaction, ReadRequest, Source,
    SourceContext, SourceFactory, TableInfo,
};
