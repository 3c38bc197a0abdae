//! Drives the source as the runtime does, and shows what it gives as short lines of text.

use std::time::Duration;

use tidemill::postgres::Postgres;
use tidemill::{
    Block, Capture, Change, ChangeStream, CopyRequest, Error, ErrorKind, Event, Finding, ReadRequest, Row, Source,
    SourceContext, TableId, Value, Watermark,
};

use crate::support::PATIENCE;
use crate::support::postgres::Database;

pub const OWNER: &str = "00000000abcd";
pub const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v int)";

pub fn source(uri: &str) -> Postgres {
    source_of(uri, OWNER, true)
}

pub fn source_of(uri: &str, owner: &str, durable: bool) -> Postgres {
    tidemill::postgres::source(&SourceContext::new(uri.parse().unwrap(), owner, durable)).unwrap()
}

/// A database on the shared server, after these statements.
pub async fn database(setup: &str) -> Database {
    let database = Database::create().await;
    database.execute(setup).await;
    database
}

pub async fn table_id(source: &Postgres, name: &str) -> TableId {
    source.tables().await.unwrap().iter().find(|table| table.name.table == name).expect(name).id
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &[&str]) {
    let text = error.to_string();
    assert!(error.kind() == kind && words.iter().all(|word| text.contains(word)), "{error:?}");
    assert!(!text.contains(Database::PASSWORD), "{text}");
}

/// A source with its captures and its live stream.
pub struct Feed {
    pub source: Postgres,
    pub captures: Vec<Capture>,
    pub start: Watermark,
    pub live: Option<Reader>,
}

impl Feed {
    pub async fn start(database: &Database, tables: &[&str]) -> Self {
        Self::start_on(source(&database.uri()), tables).await
    }

    /// The live stream opens with the first read.
    pub async fn start_on(source: Postgres, tables: &[&str]) -> Self {
        let mut feed = Self { source, captures: Vec::new(), start: Watermark::default(), live: None };
        feed.add(tables).await;
        feed.start = feed.source.first_start().await.unwrap();
        assert!(feed.captures.iter().all(|capture| capture.since <= feed.start.position));
        feed
    }

    pub async fn add(&mut self, tables: &[&str]) {
        let mut ids = Vec::new();
        for name in tables {
            ids.push(table_id(&self.source, name).await);
        }
        self.captures.extend(self.source.capture(&ids).await.unwrap());
    }

    /// A new process with the same stored state.
    pub async fn restart(&mut self, uri: &str) {
        self.live = None;
        self.source.close().await;
        self.source = source(uri);
    }

    pub async fn open(&self, after: &Watermark, catch_up: bool) -> Result<Reader, Error> {
        let stream = self.source.read(ReadRequest { after: after.clone(), catch_up }).await?;
        Ok(Reader { stream, watermark: after.clone() })
    }

    pub async fn live(&mut self) -> &mut Reader {
        if self.live.is_none() {
            self.live = Some(self.open(&self.start, false).await.unwrap());
        }
        self.live.as_mut().unwrap()
    }

    /// All that was committed since the last call.
    pub async fn events(&mut self) -> Vec<Event> {
        let head = self.source.head().await.unwrap();
        self.live().await.until(&head).await
    }

    pub async fn lines(&mut self) -> Vec<String> {
        lines(&self.events().await)
    }

    /// Audits, keeps the new stamps, forgets the broken captures and gives their errors.
    pub async fn audit(&mut self) -> Vec<Error> {
        let mut errors = Vec::new();
        for finding in self.source.audit(&self.captures).await.unwrap() {
            match finding {
                Finding::Restamped(table, stamp) => {
                    self.captures.iter_mut().find(|capture| capture.table == table).unwrap().stamp = stamp;
                }
                Finding::Broken(table, error) => {
                    self.captures.retain(|capture| capture.table != table);
                    errors.push(error);
                }
            }
        }
        errors
    }

    pub async fn assert_broken(&mut self, kind: ErrorKind, words: &[&str]) {
        let errors = self.audit().await;
        assert_eq!(errors.len(), 1, "{words:?}: {errors:?}");
        assert_error(&errors[0], kind, words);
    }
}

pub struct Reader {
    pub stream: Box<dyn ChangeStream>,
    pub watermark: Watermark,
}

impl Reader {
    pub async fn next(&mut self) -> Result<Event, Error> {
        let event = tokio::time::timeout(PATIENCE, self.stream.next()).await.expect("the stream says something")?;
        if let Event::Block(block) = &event {
            assert!(block.changes().all(|change| change.position() > self.watermark.position));
            assert!(block.watermark().position >= self.watermark.position);
            self.watermark = block.watermark().clone();
        }
        Ok(event)
    }

    pub async fn until(&mut self, end: &Watermark) -> Vec<Event> {
        let (mut events, deadline) = (Vec::new(), std::time::Instant::now() + PATIENCE);
        while self.watermark.position < end.position {
            assert!(std::time::Instant::now() < deadline, "{:?} does not reach {end:?}", self.watermark);
            events.push(self.next().await.unwrap());
        }
        events
    }

    pub async fn error(&mut self) -> Error {
        let failure = async {
            loop {
                if let Err(error) = self.next().await {
                    return error;
                }
            }
        };
        tokio::time::timeout(Duration::from_secs(60), failure).await.expect("the stream fails")
    }
}

pub fn changes(events: &[Event]) -> impl Iterator<Item = Change<'_>> {
    let blocks = events.iter().filter_map(|event| if let Event::Block(block) = event { Some(block) } else { None });
    blocks.flat_map(Block::changes)
}

pub fn lines(events: &[Event]) -> Vec<String> {
    let show = |event: &Event| match event {
        Event::Block(block) => block.changes().map(line).collect(),
        Event::Broken { error, .. } => vec![format!("{:?}: {}", error.kind(), error.cause())],
    };
    events.iter().flat_map(show).collect()
}

/// `update t (*id=1 v=Absent) (*id=2 v=7)`, where a star marks the key.
pub fn line(change: Change<'_>) -> String {
    let cell = |(column, value): (&tidemill::Column, Value<'_>)| {
        format!("{}{}={}", if column.key { "*" } else { "" }, column.name, show(value))
    };
    let row = |row: Row<'_>| format!(" ({})", row.iter().map(cell).collect::<Vec<_>>().join(" "));
    let rows: String = change.before().into_iter().chain(change.after()).map(row).collect();
    format!("{} {}{rows}", change.op().as_str(), change.table().name.table)
}

pub fn show(value: Value<'_>) -> String {
    let day = |date: tidemill::Date| format!("{}-{}-{}", date.year, date.month, date.day);
    match value {
        Value::Int(number) => number.to_string(),
        Value::Text(text) if text.len() > 1000 => format!("<{} bytes>", text.len()),
        Value::Text(text) => format!("'{text}'"),
        Value::Decimal(text) => format!("Decimal({text})"),
        Value::Json(text) => format!("Json({text})"),
        Value::Date(date) => format!("Date({})", day(date)),
        Value::Time(time) => format!("Time({})", time.micros),
        Value::TimeTz(time, offset) => format!("TimeTz({} {offset})", time.micros),
        Value::Timestamp(at) => format!("Timestamp({} {})", day(at.date), at.time.micros),
        Value::TimestampTz(at) => format!("TimestampTz({} {})", day(at.date), at.time.micros),
        Value::Interval(span) => format!("Interval({} {} {})", span.months, span.days, span.micros),
        Value::Array(array) => {
            let from = Some(array.lower_bound()).filter(|bound| *bound != 1).map(|bound| format!("{bound}:"));
            format!("{}[{}]", from.unwrap_or_default(), array.iter().map(show).collect::<Vec<_>>().join(","))
        }
        Value::Record(record) => {
            let fields: Vec<_> = record.iter().map(|(name, value)| format!("{name}:{}", show(value))).collect();
            format!("{{{}}}", fields.join(","))
        }
        other => format!("{other:?}"),
    }
}

/// A table's rows, as a copy gives them.
pub async fn copy(source: &Postgres, table: &str) -> Vec<String> {
    chunks(source, table_id(source, table).await, None).await.unwrap().into_iter().flat_map(|(rows, _)| rows).collect()
}

/// Each chunk's rows and bookmark.
pub async fn chunks(
    source: &dyn Source,
    table: TableId,
    after: Option<&str>,
) -> tidemill::Result<Vec<(Vec<String>, Option<String>)>> {
    let mut copy = source.copy(CopyRequest { tables: vec![table], after: after.map(str::to_owned) }).await?;
    let mut chunks = Vec::new();
    while let Some(mut chunk) = copy.chunks.next().await? {
        let bookmark = chunk.bookmark.take();
        chunks.push((chunk.into_block().changes().map(line).collect(), bookmark));
    }
    Ok(chunks)
}

/// Where the database's permanent slot stands.
pub async fn confirmed(database: &Database) -> tidemill::Position {
    let query =
        "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE database = current_database() AND NOT temporary";
    database.column(query).await.concat().parse().unwrap()
}
