//! What flows from a source to a sink: positions, tables, values, changes and the blocks that carry them.

mod block;
mod builder;
mod chunk;
mod de;
mod hash;
mod name;
mod position;
mod record;
mod row;
mod schema;
mod span;
mod table;
mod time;
mod transition;
mod value;

pub use block::Block;
pub(crate) use block::{Outline, Packer};
pub use builder::{BlockBuilder, Transaction};
pub use chunk::{Chunk, View};
pub use de::Field;
pub(crate) use de::{Shape, non_finite};
pub use name::ChangeName;
pub use position::{Position, Version, Watermark};
pub use record::{Change, Op};
pub use row::{Row, RowBuf};
pub(crate) use schema::Piece;
pub use schema::{
    ColumnChange, Constant, Edition, Handling, Imprint, Numbered, RowEffect, SchemaChange, SchemaChangeKind, Statement,
};
pub use span::{Epoch, Held, NodeId, Span, SpanId};
pub(crate) use span::{covers, overlaps};
pub use table::{Cascade, Column, Declared, Index, Reaction, Table, TableId, TableName, Type};
pub(crate) use time::Iso;
pub use time::{Date, Interval, Time, Timestamp};
pub use value::{Array, Record, Value};
