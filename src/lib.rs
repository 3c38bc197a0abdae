//! Tidemill.

mod actor;
mod change;
mod codec;
mod config;
mod error;
mod sink;
mod source;

pub use async_trait::async_trait;
pub use change::*;
pub use config::{Ordering, Uri};
pub use error::{Class, Error, ErrorKind, Result};
pub use sink::{Batch, Lease, Sink, SinkContext, SinkFactory};
#[cfg(feature = "postgres")]
pub use source::postgres;
pub use source::{
    Capture, ChangeStream, Chunk, ChunkRequest, Event, Finding, ReadRequest, Source, SourceContext, SourceFactory,
    TableInfo,
};
