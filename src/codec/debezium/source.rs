//! The `source` block of an envelope. What a transaction's changes share is rendered once.

use crate::change::{Change, Op, TableName, Watermark};
use crate::codec::scalar::{Put, fragment};
use crate::codec::{Origin, TransactionKey, commit_ts, transaction_key};

/// The block in the pieces that lie around a change's ordinal and its table's names.
#[derive(Default)]
pub(super) struct Source {
    connector: Box<[u8]>,
    database: Box<[u8]>,
    has_commit_ts: bool,
    /// The transaction that the pieces are for, and whether it is a copy.
    rendered: Option<(TransactionKey, bool)>,
    before_ordinal: Vec<u8>,
    before_names: Vec<u8>,
    after_names: Vec<u8>,
}

impl Source {
    pub fn new(origin: Origin<'_>, has_commit_ts: bool) -> Self {
        let connector = fragment(|out| {
            out.raw(r#","source":{"version":"#).string(env!("CARGO_PKG_VERSION")).raw(r#","connector":"#);
            out.string(if origin.scheme == "postgres" { "postgresql" } else { origin.scheme });
            out.raw(r#","name":"#).string(origin.name).raw(r#","ts_ms":"#)
        });
        let database = fragment(|out| out.raw(r#"","db":"#).string(origin.database).raw(r#","sequence":"[\""#));
        Self { connector, database, has_commit_ts, ..Self::default() }
    }

    /// A table's part of the block.
    pub fn names(name: &TableName) -> Box<[u8]> {
        fragment(|out| out.string(&name.schema).raw(r#","table":"#).string(&name.table))
    }

    /// From the end of the rows to the start of the operation's letter.
    #[inline]
    pub fn write(&mut self, change: Change<'_>, names: &[u8], out: &mut Vec<u8>) {
        self.write_at((transaction_key(change), change.op() == Op::Read), change.version().ordinal, names, out);
    }

    /// The same for a watermark, which belongs to no table and no transaction.
    pub fn write_watermark(&mut self, watermark: &Watermark, out: &mut Vec<u8>) {
        let names = Self::names(&TableName::new("", ""));
        self.write_at(((watermark.position, watermark.time_micros, 0), false), watermark.end().ordinal, &names, out);
    }

    #[inline]
    fn write_at(&mut self, wanted: (TransactionKey, bool), ordinal: u32, names: &[u8], out: &mut Vec<u8>) {
        if self.rendered != Some(wanted) {
            self.rendered = Some(wanted);
            self.render(wanted.0, wanted.1);
        }
        out.raw(&self.before_ordinal).int(ordinal).raw(&self.before_names).raw(names).raw(&self.after_names);
    }

    fn render(&mut self, (position, micros, id): TransactionKey, is_copy: bool) {
        let lsn = position.offset();
        let out = &mut self.before_ordinal;
        out.clear();
        out.raw(&self.connector).int(micros.div_euclid(1000)).raw(r#","snapshot":""#);
        out.raw(if is_copy { "true" } else { "false" }).raw(&self.database).int(lsn).raw(r#"\",\""#);
        let out = &mut self.before_names;
        out.clear();
        out.raw(r#"\"]","ts_us":"#).int(micros).raw(r#","ts_ns":"#).int(i128::from(micros) * 1000).raw(r#","schema":"#);
        let out = &mut self.after_names;
        out.clear();
        out.raw(r#","txId":"#)
            .int(id)
            .raw(r#","lsn":"#)
            .int(lsn)
            .raw(r#","xmin":null,"origin":null,"origin_lsn":null"#);
        if self.has_commit_ts {
            out.raw(r#","commit_ts":"#).int(commit_ts(position));
        }
        out.raw(r#"},"transaction":null,"op":""#);
    }
}
