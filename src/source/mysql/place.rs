//! Places in the binary log: positions, resume tokens, and finding out whether the server still has what follows one.
//!
//! With GTIDs a position is the number of transactions so far, which a promoted replica agrees on. Without them it is
//! the file's number and an offset.

use serde::{Deserialize, Serialize};

use super::dump::Dump;
use super::gtid::Gtids;
use super::server::{Facts, Server, garbled};
use crate::change::{Position, Watermark};
use crate::client::gap;
use crate::client::mysql::fault::Outcome;
use crate::client::mysql::{Connection, literal};
use crate::error::Result;

/// Where a file's first event is.
pub const FILE_START: u64 = 4;

/// A point between transactions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub file: String,
    pub offset: u64,
    /// All that lies before it, if positions count GTIDs.
    pub gtids: Option<Gtids>,
}

/// A released format, as JSON. `P` is a [`Place`], or a reference to one.
#[derive(Serialize, Deserialize)]
pub struct Token<P> {
    pub server: String,
    /// When the file was begun, which tells it from another of its name.
    pub born: u32,
    pub at: P,
    /// Where the oldest XA transaction was prepared that had no outcome yet. A read starts there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prepared: Option<P>,
}

pub fn file_number(file: &str) -> u64 {
    file.rsplit('.').next().and_then(|number| number.parse().ok()).unwrap_or(0)
}

impl Place {
    pub fn position(&self) -> Position {
        self.gtids
            .as_ref()
            .map_or(Position::new(file_number(&self.file), self.offset), |gtids| Position::at(gtids.size()))
    }
}

impl Token<&Place> {
    pub fn watermark(&self, time_micros: i64) -> Watermark {
        Watermark { position: self.at.position(), time_micros, token: serde_json::to_string(self).ok().map(Into::into) }
    }
}

/// The end of the log, with the databases that it is limited to and those that it leaves out.
pub async fn status(server: &Server, facts: &Facts) -> Result<(Place, [String; 2])> {
    facts.check()?;
    server.with_sql(async |sql| status_through(sql, facts).await).await
}

pub async fn status_through(sql: &mut Connection, facts: &Facts) -> Outcome<(Place, [String; 2])> {
    let is_renamed = !facts.is_mariadb && facts.version >= (8, 2, 0);
    let row = sql.one(if is_renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" }).await?;
    let gtids = match (facts.by_gtid, facts.is_mariadb) {
        (false, _) => None,
        (true, false) => Some(gtids(row.text(4))?),
        (true, true) => Some(gtids(sql.one("SELECT @@GLOBAL.gtid_binlog_pos").await?.text(0))?),
    };
    let place = Place { file: row.text(0).to_owned(), offset: row.number(1).unwrap_or(FILE_START), gtids };
    Ok((place, [2, 3].map(|index| row.text(index).to_owned())))
}

fn gtids(text: &str) -> Result<Gtids> {
    Gtids::parse(text).ok_or_else(|| garbled(format_args!("GTIDs that cannot be read: {text}")))
}

pub async fn head(server: &Server) -> Result<Watermark> {
    let facts = server.facts().await?;
    let (at, _) = status(server, &facts).await?;
    let born = Dump::birth_of(server, &at.file).await?;
    let clock = server.one("SELECT FLOOR(UNIX_TIMESTAMP(NOW(6)) * 1000000)").await?.number(0).unwrap_or(0);
    Ok(Token { server: facts.id, born, at: &at, prepared: None }.watermark(clock))
}

/// The files that the server has, oldest first.
pub async fn files(server: &Server) -> Result<Vec<String>> {
    Ok(server.rows("SHOW BINARY LOGS").await?.iter().map(|row| row.text(0).to_owned()).collect())
}

/// Where to read from, so as to get every transaction after the watermark.
pub async fn start(server: &Server, facts: &Facts, after: &Watermark) -> Result<Place> {
    let ((end, _), files) = (status(server, facts).await?, files(server).await?);
    let (wanted, newest) = (after.position, end.position());
    if wanted > newest {
        return Err(gap(format!(
            "the binary log ends at {newest}, before {wanted}: it was reset, or the server has lost transactions"
        )));
    }
    let purged =
        |what: &dyn std::fmt::Display| gap(format!("{what} has been purged from the binary log, and is still needed"));
    let Some(token) = &after.token else {
        if !facts.by_gtid {
            let file = files.into_iter().find(|file| file_number(file) == wanted.generation());
            return file.map(|file| Place { file, offset: FILE_START, gtids: None }).ok_or_else(|| purged(&wanted));
        }
        let file = files.into_iter().next().unwrap_or_default();
        let before = match facts.is_mariadb {
            true => format!("SELECT BINLOG_GTID_POS({}, {FILE_START})", literal(&file)),
            false => "SELECT @@GLOBAL.gtid_purged".to_owned(),
        };
        let oldest = Place { file, offset: FILE_START, gtids: Some(gtids(server.one(&before).await?.text(0))?) };
        return if oldest.position() <= wanted { Ok(oldest) } else { Err(purged(&wanted)) };
    };

    let Token::<Place> { server: writer, born, at, prepared } =
        serde_json::from_str(token).map_err(|why| gap(format!("the stored resume token cannot be read: {why}")))?;
    let is_replaced = match files.contains(&at.file) {
        _ if writer != facts.id => false,
        true => Dump::birth_of(server, &at.file).await? != born,
        false => file_number(&at.file) > file_number(&end.file),
    };
    if is_replaced {
        return Err(gap(format!(
            "{} is not the file that was read up to {wanted}: the log was reset, or this is another server",
            at.file
        )));
    }
    if let Some(delivered) = at.gtids.as_ref().filter(|_| !facts.is_mariadb) {
        let lacking = format!("SELECT GTID_SUBTRACT({}, @@GLOBAL.gtid_executed)", literal(&delivered.to_string()));
        let lacking = server.one(&lacking).await?;
        if !lacking.text(0).is_empty() {
            return Err(gap(format!("the server lacks transactions that were delivered: {}", lacking.text(0))));
        }
    }
    let mut start = prepared.unwrap_or(at);
    if start.gtids.is_none() && !files.contains(&start.file) {
        return Err(purged(&start.file));
    }
    // A request has only 32 bits for it.
    if start.offset > u32::MAX.into() {
        start.offset = FILE_START;
    }
    Ok(start)
}
