//! The MySQL source against real servers. The tests name the faults from the field that they stand for.

mod connecting;
mod history;
mod transactions;
pub mod types;

use tidemill::mysql::MySql;
use tidemill::{Error, Event, ReadRequest, Source, SourceContext, Watermark};

use crate::postgres::reader::{chunks, lines};
use crate::support::PATIENCE;

pub const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v int)";

pub fn source(uri: &str) -> MySql {
    tidemill::mysql::source(&SourceContext::new(uri.parse().unwrap(), "0123456789ab", true)).unwrap()
}

/// A place in a server's log. Each look at what follows is a new read, as after a restart.
pub struct Tap {
    pub source: MySql,
    pub at: Watermark,
}

impl Tap {
    pub async fn new(uri: &str) -> Self {
        let source = source(uri);
        Self { at: source.head().await.unwrap(), source }
    }

    pub async fn events(&mut self) -> Result<Vec<Event>, Error> {
        let (head, mut events) = (self.source.head().await?, Vec::new());
        let mut stream = self.source.read(ReadRequest { after: self.at.clone(), catch_up: false }).await?;
        while self.at.position < head.position {
            events.push(tokio::time::timeout(PATIENCE, stream.next()).await.expect("the stream reaches the head")?);
            if let Some(Event::Block(block)) = events.last() {
                self.at = block.watermark().clone();
            }
        }
        Ok(events)
    }

    pub async fn lines(&mut self) -> Vec<String> {
        lines(&self.events().await.unwrap())
    }

    /// A table's rows as `SELECT` gives them, in the form of inserts.
    pub async fn selected(&self, table: &str) -> Vec<String> {
        let tables = self.source.tables().await.unwrap();
        let chunks =
            chunks(&self.source, tables.iter().find(|it| it.name.table == table).unwrap().id, None).await.unwrap();
        chunks.into_iter().flat_map(|(rows, _)| rows).map(|row| row.replacen("read", "insert", 1)).collect()
    }
}
