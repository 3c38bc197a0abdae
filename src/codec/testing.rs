//! Changes and batches for the tests of protocols and sinks.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use super::{Encoder, Format, Origin};
use crate::actor::{AckedPrefix, Outcome, Permit};
use crate::change::*;
use crate::sink::{Batch, Lease, SinkContext};

/// 2027-01-01T08:00:00.123456Z.
pub const COMMIT_MICROS: i64 = 1_798_790_400_123_456;

/// An operation with its old and its new row.
pub type Step = (Op, Option<RowBuf>, Option<RowBuf>);

pub fn table(columns: impl IntoIterator<Item = Column>) -> Arc<Table> {
    Arc::new(Table::new(TableId(1), TableName::new("public", "orders"), columns))
}

/// `public.orders (id, notes)`.
pub fn orders() -> Arc<Table> {
    table([Column::key("id", Type::Int64), Column::new("notes", Type::Text)])
}

pub fn order(id: i64, notes: Value<'_>) -> Option<RowBuf> {
    Some(RowBuf::from_iter([Value::Int(id), notes]))
}

/// The blocks of one transaction.
pub fn transaction(offset: u64, table: &Arc<Table>, steps: impl IntoIterator<Item = Step>) -> Vec<Block> {
    let (mut builder, position) = (BlockBuilder::new(Watermark::default()), Position::at(offset));
    builder.begin(Transaction { position, commit_micros: COMMIT_MICROS, id: 771 }).unwrap();
    for (op, before, after) in steps {
        builder.push(op, table, before.as_ref(), after.as_ref()).unwrap();
    }
    builder.commit(Watermark::at(position)).unwrap();
    std::iter::from_fn(|| builder.flush()).collect()
}

pub fn context(uri: &str) -> SinkContext {
    SinkContext {
        source_scheme: "postgres".into(),
        source_database: "shop".into(),
        ..SinkContext::new(uri.parse().unwrap(), "cdc")
    }
}

/// The encoder for these URI parameters.
pub fn encoder(params: &str) -> Encoder {
    let uri = format!("stdout://?{params}").parse().unwrap();
    Encoder::new(Format::of(&uri, None).unwrap(), Origin::new(&uri, "cdc", "postgres", "shop"))
}

/// The key and the message of each event that has a message. A missing key is empty.
pub fn encode(params: &str, qualified: bool, blocks: &[Block]) -> Vec<(String, String)> {
    let mut encoder = encoder(params);
    let events = blocks.iter().flat_map(Block::changes).flat_map(Change::events);
    let message = |event| {
        let (mut key, mut value) = (Vec::new(), Vec::new());
        assert_eq!(encoder.key(event, qualified, &mut key), !key.is_empty());
        encoder.value(event, &mut value).then(|| [key, value].map(|bytes| String::from_utf8(bytes).unwrap()).into())
    };
    events.filter_map(message).collect()
}

/// Appends an array whose elements `fill` pushes.
pub fn array(row: &mut RowBuf, lower_bound: i32, fill: impl FnOnce(&mut RowBuf)) {
    let fill = |array: &mut RowBuf| {
        fill(array);
        Ok::<_, ()>(())
    };
    row.push_array(lower_bound, fill).unwrap();
}

/// Appends a record of one field, whose value `fill` pushes.
pub fn record(row: &mut RowBuf, name: &str, fill: impl FnOnce(&mut RowBuf)) {
    let fill = |record: &mut RowBuf| {
        record.push(Value::Text(name));
        fill(record);
        Ok::<_, ()>(())
    };
    row.push_record(fill).unwrap();
}

/// The dispatcher's side of a sink.
pub struct Feeder {
    pub prefix: AckedPrefix,
    /// How many batches it has made. Each is the transaction at its own number.
    pub issued: u64,
    /// How many of them are acknowledged without a break.
    pub acked: u64,
}

impl Feeder {
    pub fn new() -> Self {
        Self { prefix: AckedPrefix::new(), issued: 0, acked: 0 }
    }

    /// A batch that inserts these orders.
    pub fn batch(&mut self, ids: impl IntoIterator<Item = i64>, notes: &str) -> Batch {
        self.issued += 1;
        let inserts = ids.into_iter().map(|id| (Op::Insert, None, order(id, Value::Text(notes))));
        let lease = Arc::new(Lease::new(Arc::new(Span::whole(SpanId(1), Vec::new())), Epoch(1)));
        let ticket = self.prefix.issue(Version::end_of(Position::at(self.issued)));
        Batch::new(
            lease,
            Arc::default(),
            transaction(self.issued, &orders(), inserts),
            Version::default(),
            Permit::default(),
            ticket,
        )
    }

    /// Waits until the acknowledged prefix can grow no more. Gives the error that ended it, if one did.
    pub async fn settle(&mut self) -> Option<crate::Error> {
        let mut failure = None;
        while self.acked < self.issued {
            let news = tokio::time::timeout(Duration::from_secs(60), poll_fn(|cx| self.prefix.poll(cx)));
            let Outcome { acked, error, ended } = news.await.expect("the sink neither acknowledged nor failed");
            self.acked = acked.map_or(self.acked, |version| version.position.offset());
            failure = failure.or(error);
            if ended {
                break;
            }
        }
        failure
    }
}
