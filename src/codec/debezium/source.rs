//! The `source` block of an envelope. What a transaction's changes share is rendered once.

use crate::change::{Change, Op, TableName, Watermark};
use crate::codec::scalar::{Put, fragment};
use crate::codec::{Origin, TransactionKey, commit_ts, transaction_key};

const BEFORE_OP: &str = r#","transaction":null,"op":""#;

/// The block in the pieces that lie around what a change has of its own: its ordinal, and its table's two names.
#[derive(Default)]
pub(super) struct Source {
    pub is_mysql: bool,
    connector: Box<[u8]>,
    database: Box<[u8]>,
    has_commit_ts: bool,
    /// The transaction that the pieces are for, and whether it is a copy.
    rendered: Option<(TransactionKey, bool)>,
    pieces: [Vec<u8>; 4],
}

impl Source {
    pub fn new(origin: Origin<'_>, has_commit_ts: bool) -> Self {
        let connector = fragment(|out| {
            out.raw(r#","source":{"version":"#).string(env!("CARGO_PKG_VERSION")).raw(r#","connector":"#);
            out.string(if origin.scheme == "postgres" { "postgresql" } else { origin.scheme });
            out.raw(r#","name":"#).string(origin.name).raw(r#","ts_ms":"#)
        });
        let (database, is_mysql) = (fragment(|out| out.string(origin.database)), origin.scheme == "mysql");
        Self { is_mysql, connector, database, has_commit_ts, ..Self::default() }
    }

    /// A table's parts of the block.
    pub fn names(name: &TableName) -> [Box<[u8]>; 2] {
        [&name.schema, &name.table].map(|name| fragment(|out| out.string(name)))
    }

    /// From the end of the rows to the start of the operation's letter.
    #[inline]
    pub fn write(&mut self, change: Change<'_>, names: &[Box<[u8]>; 2], out: &mut Vec<u8>) {
        self.write_at((transaction_key(change), change.op() == Op::Read), change.version().ordinal, names, out);
    }

    /// The block with nothing after it.
    pub fn write_alone(&mut self, change: Change<'_>, out: &mut Vec<u8>) {
        self.write(change, &Self::names(&change.table().name), out);
        out.truncate(out.len() - BEFORE_OP.len());
    }

    /// In MySQL, that is the schema.
    pub fn write_database<'o>(&self, schema: &str, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        if self.is_mysql { out.string(schema) } else { out.raw(&self.database) }
    }

    /// The same for a watermark, which belongs to no table and no transaction.
    pub fn write_watermark(&mut self, watermark: &Watermark, out: &mut Vec<u8>) {
        let names = Self::names(&TableName::new("", ""));
        self.write_at(((watermark.position, watermark.time_micros, 0), false), watermark.end().ordinal, &names, out);
    }

    #[inline]
    fn write_at(
        &mut self,
        wanted: (TransactionKey, bool),
        ordinal: u32,
        [schema, table]: &[Box<[u8]>; 2],
        out: &mut Vec<u8>,
    ) {
        if self.rendered != Some(wanted) {
            self.rendered = Some(wanted);
            self.render(wanted.0, wanted.1);
        }
        let [first, second, third, last] = &self.pieces;
        if self.is_mysql {
            out.raw(first)
                .raw(schema)
                .raw(second)
                .raw(table)
                .raw(third)
                .int(ordinal.min(i32::MAX.cast_unsigned()))
                .raw(last);
        } else {
            out.raw(first).int(ordinal).raw(second).raw(schema).raw(third).raw(table).raw(last);
        }
    }

    fn render(&mut self, (position, micros, id): TransactionKey, is_copy: bool) {
        self.pieces.iter_mut().for_each(Vec::clear);
        let ([first, second, third, last], offset) = (&mut self.pieces, position.offset());
        first.raw(&self.connector).int(micros.div_euclid(1000)).raw(r#","snapshot":""#);
        first.raw(if is_copy { "true" } else { "false" }).raw(r#"","db":"#);
        second.raw(if self.is_mysql { r#","sequence":null"# } else { r#"\"]""# });
        second.raw(r#","ts_us":"#).int(micros).raw(r#","ts_ns":"#).int(i128::from(micros) * 1000);
        if self.is_mysql {
            second.raw(r#","table":"#);
            third
                .raw(r#","server_id":0,"gtid":null,"file":""#)
                .int(position.generation())
                .raw(r#"","pos":"#)
                .int(offset)
                .raw(r#","row":"#);
            last.raw(r#","thread":null,"query":null"#);
        } else {
            first.raw(&self.database).raw(r#","sequence":"[\""#).int(offset).raw(r#"\",\""#);
            second.raw(r#","schema":"#);
            third.raw(r#","table":"#);
            last.raw(r#","txId":"#)
                .int(id)
                .raw(r#","lsn":"#)
                .int(offset)
                .raw(r#","xmin":null,"origin":null,"origin_lsn":null"#);
        }
        if self.has_commit_ts {
            last.raw(r#","commit_ts":"#).int(commit_ts(position));
        }
        last.raw("}").raw(BEFORE_OP);
    }
}
