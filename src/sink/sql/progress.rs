//! The tables in a target that say who may write each range of rows, and how far it has come. They are a released format.
//!
//! A writer advances its rows there before anything else in a transaction. So it holds their locks until it commits,
//! and a successor, which must change those rows, either sees its outcome or ends it.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::session::{Engine, Expectation, Failure, Reason, Script, Session};
use crate::change::{Epoch, Held, Position, Span, TableId, TableName, Version, overlaps};
use crate::config::list;
use crate::error::{Error, ErrorKind, Result};
use crate::sink::{Lease, SinkContext, Takeover};

const FORMAT: &str = "1";
/// How long a takeover goes on while locks keep it waiting.
const TAKEOVER_LIMIT: Duration = Duration::from_secs(15);

pub(super) struct Progress {
    changefeed: String,
    incarnation: String,
}

/// The right to write a span.
pub(super) struct Claim {
    span: Arc<Span>,
    epoch: Epoch,
    /// How many rows each table has in the progress table.
    rows: HashMap<TableId, u64>,
}

impl Claim {
    pub fn overlaps(&self, span: &Span) -> bool {
        overlaps(&self.span.hashes, &span.hashes) && span.tables.iter().any(|(table, _)| self.rows.contains_key(table))
    }
}

/// A row of the progress table.
#[derive(Clone, Debug, PartialEq)]
struct Entry {
    held: Held,
    epoch: Epoch,
    /// False once its writer has lost any part of its span.
    is_open: bool,
}

pub(super) fn fenced() -> Error {
    Error::new(ErrorKind::Interrupted, "another writer has taken a span over", "none is needed")
}

/// Text that sorts as versions do.
fn encode(Version { position, ordinal }: Version) -> String {
    format!("{:016x}{:016x}{ordinal:08x}", position.generation(), position.offset())
}

pub(super) fn decode_version(text: &str) -> Option<Version> {
    let part = |digits| u64::from_str_radix(text.get(digits)?, 16).ok();
    Some(Version { position: Position::new(part(0..16)?, part(16..32)?), ordinal: part(32..40)? as u32 })
}

fn decode(row: &[String]) -> Option<Entry> {
    let [table, start, end, epoch, version] = row else { return None };
    let through = decode_version(version)?;
    let (table, hashes) =
        (TableId(table.parse::<i64>().ok()?.cast_unsigned()), start.parse().ok()?..=end.parse().ok()?);
    Some(Entry { held: Held { table, hashes, through }, epoch: Epoch(epoch.parse().ok()?), is_open: true })
}

fn ids(tables: impl Iterator<Item = TableId>) -> String {
    Vec::from_iter(tables.map(|table| table.0.cast_signed().to_string())).join(",")
}

impl Progress {
    pub fn new(context: &SinkContext) -> Self {
        Self { changefeed: context.changefeed.clone(), incarnation: context.incarnation.clone() }
    }

    fn ours(&self, engine: Engine) -> String {
        format!("incarnation = {}", engine.literal(&self.incarnation))
    }

    pub async fn is_installed(session: &mut dyn Session) -> Result<bool> {
        Ok(session.describe(&TableName::new("tidemill", "statements")).await?.is_some())
    }

    /// Makes the tables, unless they are there. A user who may not make them can have that done beforehand.
    pub async fn install(&self, session: &mut dyn Session) -> Result<()> {
        if Self::is_installed(session).await? {
            return Ok(());
        }
        let (begin, bytewise, options) = match session.engine() {
            // Two that make the same table at once would collide.
            Engine::Postgres => ("BEGIN; SELECT pg_advisory_xact_lock(hashtext('tidemill'))", "COLLATE \"C\"", ""),
            Engine::MySql | Engine::MariaDb => ("BEGIN", "CHARACTER SET ascii COLLATE ascii_bin", "ENGINE = InnoDB"),
        };
        let statements = format!(
            "{begin}; CREATE SCHEMA IF NOT EXISTS tidemill;
             CREATE TABLE IF NOT EXISTS tidemill.changefeeds (incarnation varchar(64) {bytewise} PRIMARY KEY,
                 changefeed varchar(128) NOT NULL, format int NOT NULL) {options};
             CREATE TABLE IF NOT EXISTS tidemill.progress (incarnation varchar(64) {bytewise}, table_id bigint,
                 hash_start bigint, hash_end bigint NOT NULL, epoch bigint NOT NULL, is_open boolean NOT NULL,
                 version char(40) {bytewise} NOT NULL, writer bigint NOT NULL,
                 PRIMARY KEY (incarnation, table_id, hash_start)) {options};
             CREATE TABLE IF NOT EXISTS tidemill.copies (incarnation varchar(64) {bytewise}, table_id bigint,
                 shadow varchar(64) {bytewise} NOT NULL, PRIMARY KEY (incarnation, table_id)) {options};
             CREATE TABLE IF NOT EXISTS tidemill.repairs (incarnation varchar(64) {bytewise}, table_id bigint,
                 version char(40) {bytewise} NOT NULL, PRIMARY KEY (incarnation, table_id)) {options};
             CREATE TABLE IF NOT EXISTS tidemill.statements (incarnation varchar(64) {bytewise}, table_id bigint,
                 version char(40) {bytewise} NOT NULL, fingerprint bigint NOT NULL, is_done boolean NOT NULL,
                 PRIMARY KEY (incarnation, table_id)) {options};
             COMMIT"
        );
        session.query(&statements).await.map(drop).map_err(|error| error.about("cannot make the schema tidemill"))
    }

    pub async fn remove(&self, session: &mut dyn Session) -> Result<()> {
        self.install(session).await?;
        let ours = self.ours(session.engine());
        self.drop_shadows(session, None, "").await?;
        let tables = ["statements", "repairs", "copies", "progress", "changefeeds"]
            .map(|it| format!("DELETE FROM tidemill.{it} WHERE {ours}"));
        session.run(&Script::of(tables)).await.map_err(|failure| failure.error)
    }

    /// None unless the table is being copied to. Then the shadow that takes the rows, if it has one.
    pub async fn shadow(&self, session: &mut dyn Session, table: TableId) -> Result<Option<Option<TableName>>> {
        let (ours, table) = (self.ours(session.engine()), table.0.cast_signed());
        let row =
            session.query(&format!("SELECT shadow FROM tidemill.copies WHERE {ours} AND table_id = {table}")).await?;
        Ok(row.concat().pop().map(|name| (!name.is_empty()).then(|| TableName::new("tidemill", name))))
    }

    /// Records what [`shadow`](Self::shadow) is to give.
    pub fn set_shadow(&self, script: &mut Script, engine: Engine, table: TableId, state: Option<Option<&TableName>>) {
        let (incarnation, table) = (engine.literal(&self.incarnation), table.0.cast_signed());
        script.add(format_args!("DELETE FROM tidemill.copies WHERE {} AND table_id = {table}", self.ours(engine)));
        if let Some(shadow) = state.map(|shadow| engine.literal(shadow.map_or("", |name| &name.table))) {
            script.add(format_args!("INSERT INTO tidemill.copies VALUES ({incarnation}, {table}, {shadow})"));
        }
    }

    /// The table has gone, perhaps in mid-copy.
    pub async fn forget_copy(&self, session: &mut dyn Session, table: TableId) -> Result<()> {
        if self.shadow(session, table).await?.is_none() {
            return Ok(());
        }
        let mut script = Script::default();
        self.set_shadow(&mut script, session.engine(), table, None);
        session.run(&script).await.map_err(|failure| failure.error)?;
        self.drop_shadows(session, Some(table), "").await
    }

    /// If a writer has set out to run this change's statement: the fingerprint that it found, and whether it is known to
    /// have run.
    pub async fn statement(
        &self,
        session: &mut dyn Session,
        table: TableId,
        version: Version,
    ) -> Result<Option<(u32, bool)>> {
        let (ours, table, version) = (self.ours(session.engine()), table.0.cast_signed(), encode(version));
        let query = format!(
            "SELECT fingerprint, is_done FROM tidemill.statements WHERE {ours} AND table_id = {table} AND version = '{version}'"
        );
        let row = session.query(&query).await?.concat();
        Ok(row.first().and_then(|it| it.parse().ok()).zip(row.get(1).map(|it| it == "1")))
    }

    /// MySQL's statements that say that it is about to run, that it has, and that it has not.
    pub fn statement_notes(&self, engine: Engine, table: TableId, version: Version, fingerprint: u32) -> [String; 3] {
        let (incarnation, table, version) = (engine.literal(&self.incarnation), table.0.cast_signed(), encode(version));
        let its = format!("{} AND table_id = {table}", self.ours(engine));
        [
            format!(
                "REPLACE INTO tidemill.statements VALUES ({incarnation}, {table}, '{version}', {fingerprint}, false)"
            ),
            format!("UPDATE tidemill.statements SET is_done = true WHERE {its}"),
            format!("DELETE FROM tidemill.statements WHERE {its}"),
        ]
    }

    /// A later writer's sorts after it, so that an earlier one can tell it from its own.
    pub fn shadow_name(&self, table: TableId, claim: &Claim) -> TableName {
        TableName::new("tidemill", format!("{}{:016x}", self.shadow_prefix(Some(table)), claim.epoch.0))
    }

    fn shadow_prefix(&self, table: Option<TableId>) -> String {
        let table = table.map(|table| format!("{:x}_", table.0)).unwrap_or_default();
        format!("copy_{}_{table}", self.incarnation.replace('-', ""))
    }

    /// Drops a table's shadows whose names sort before `below`, or with neither all of the changefeed's.
    pub async fn drop_shadows(&self, session: &mut dyn Session, table: Option<TableId>, below: &str) -> Result<()> {
        let (engine, prefix) = (session.engine(), self.shadow_prefix(table));
        let names =
            session.query("SELECT table_name FROM information_schema.tables WHERE table_schema = 'tidemill'").await?;
        let ours = names
            .concat()
            .into_iter()
            .filter(|name| name.starts_with(&prefix) && (below.is_empty() || **name < *below));
        let script = Script::of(ours.map(|name| format!("DROP TABLE IF EXISTS tidemill.{}", engine.quote(&name))));
        session.run(&script).await.map_err(|failure| failure.error)
    }

    /// Tells every changefeed of the table that some of its rows may have the changes up to `position` already.
    pub fn note_repair(script: &mut Script, table: TableId, position: Position) {
        let (table, version) = (table.0.cast_signed(), encode(Version { position, ordinal: u32::MAX }));
        script.add(format_args!("DELETE FROM tidemill.repairs WHERE table_id = {table}"));
        script.add(format_args!(
            "INSERT INTO tidemill.repairs SELECT DISTINCT incarnation, table_id, '{version}' FROM tidemill.progress WHERE table_id = {table}"
        ));
    }

    /// What [`note_repair`](Self::note_repair) has last said of the table.
    pub async fn repaired(&self, session: &mut dyn Session, table: TableId) -> Result<Option<Version>> {
        let (ours, table) = (self.ours(session.engine()), table.0.cast_signed());
        let row =
            session.query(&format!("SELECT version FROM tidemill.repairs WHERE {ours} AND table_id = {table}")).await?;
        Ok(row.concat().pop().and_then(|version| decode_version(&version)))
    }

    pub async fn has_written(&self, session: &mut dyn Session, table: TableId) -> Result<bool> {
        let (ours, table, none) = (self.ours(session.engine()), ids([table].into_iter()), encode(Version::default()));
        let query =
            format!("SELECT 1 FROM tidemill.progress WHERE {ours} AND table_id = {table} AND version > '{none}'");
        Ok(!session.query(&query).await?.is_empty())
    }

    /// Says that the `tables` hold all of the span's changes up to `through`. It fails if the claim is no longer good.
    pub fn advance(
        &self,
        script: &mut Script,
        engine: Engine,
        claim: &Claim,
        tables: &BTreeSet<TableId>,
        through: Version,
    ) {
        let (hashes, epoch) = (&claim.span.hashes, claim.epoch.0);
        let writer = if engine == Engine::Postgres { "pg_backend_pid()" } else { "CONNECTION_ID()" };
        // A part of a merged span may be further than the whole.
        script.write(format_args!(
            "UPDATE tidemill.progress SET version = GREATEST(version, '{}'), writer = {writer} WHERE {} AND table_id IN ({}) \
             AND hash_start BETWEEN {} AND {} AND epoch = {epoch} AND is_open",
            encode(through),
            self.ours(engine),
            ids(tables.iter().copied()),
            hashes.start(),
            hashes.end()
        ));
        script.end_expecting(Expectation::Claim, tables.iter().map(|table| claim.rows.get(table).unwrap_or(&1)).sum());
    }

    /// Marks a transaction that will advance the progress only at its end, so that a successor can find and end it. Gives
    /// the statement that takes the mark back, which is never committed. PostgreSQL would not show it, and ends an
    /// abandoned transaction by its timeouts.
    pub fn enlist(&self, script: &mut Script, engine: Engine, claim: &Claim) -> Option<String> {
        if engine == Engine::Postgres {
            return None;
        }
        let (table, start) = (ids(claim.rows.keys().copied().min().into_iter()), "-CAST(CONNECTION_ID() AS SIGNED)");
        script.add(format_args!(
            "INSERT INTO tidemill.progress VALUES ({}, {table}, {start}, {}, {}, false, '', CONNECTION_ID())",
            engine.literal(&self.incarnation),
            claim.span.hashes.end(),
            claim.epoch.0
        ));
        let ours = self.ours(engine);
        Some(format!("DELETE FROM tidemill.progress WHERE {ours} AND table_id = {table} AND hash_start = {start}"))
    }

    /// Takes the span from all earlier writers, and gives what they have committed.
    pub async fn take(&self, session: &mut dyn Session, lease: &Lease) -> Result<(Claim, Vec<Held>)> {
        let (span, deadline) = (&lease.span, Instant::now() + TAKEOVER_LIMIT);
        let tables = ids(span.tables.iter().map(|(table, _)| *table));
        let tables = format!("{} AND table_id IN ({tables})", self.ours(session.engine()));
        let (first, last) = (span.hashes.start(), span.hashes.end());
        let overlapping = format!("{tables} AND hash_start BETWEEN 0 AND {last} AND hash_end >= {first}");
        let earlier = format!("{overlapping} AND epoch <= {}", lease.epoch.0);
        if session.engine() != Engine::Postgres && lease.takeover != Takeover::Clean {
            let marks = format!("{tables} AND hash_start < 0 AND hash_end BETWEEN {first} AND {last}");
            session.evict(&format!("{marks} AND epoch <= {}", lease.epoch.0)).await?;
        }
        let entries = loop {
            match self.replace(session, lease, &overlapping).await {
                Err(failure) if failure.reason == Reason::Locked && Instant::now() < deadline => {
                    session.query("ROLLBACK").await?;
                    session.evict(&earlier).await?;
                }
                outcome => break outcome.map_err(|failure| failure.error)?,
            }
        };
        let (mut rows, mut held) = (HashMap::new(), Vec::new());
        for entry in entries.into_iter().filter(|entry| entry.is_open) {
            *rows.entry(entry.held.table).or_default() += 1;
            held.extend(Some(entry.held).filter(|held| held.through > Version::default()));
        }
        Ok((Claim { span: span.clone(), epoch: lease.epoch, rows }, held))
    }

    async fn replace(
        &self,
        session: &mut dyn Session,
        lease: &Lease,
        overlapping: &str,
    ) -> Result<Vec<Entry>, Failure> {
        let (engine, ours) = (session.engine(), self.ours(session.engine()));
        let (incarnation, changefeed) = (engine.literal(&self.incarnation), engine.literal(&self.changefeed));
        let (hurry, relax, or_lock) = match engine {
            Engine::Postgres => (
                "SET LOCAL lock_timeout = '500ms'",
                None,
                "ON CONFLICT (incarnation) DO UPDATE SET changefeed = excluded.changefeed",
            ),
            Engine::MySql | Engine::MariaDb => (
                "SET innodb_lock_wait_timeout = 1",
                Some("SET innodb_lock_wait_timeout = 10"),
                "ON DUPLICATE KEY UPDATE format = format",
            ),
        };
        // The changefeed's row keeps other takeovers out. Unlike a locking read, MySQL's UPDATE waits only for the rows
        // that match.
        let lock = Script::of([
            "BEGIN",
            hurry,
            &format!("INSERT INTO tidemill.changefeeds VALUES ({incarnation}, {changefeed}, {FORMAT}) {or_lock}"),
            &format!("UPDATE tidemill.progress SET is_open = false WHERE {overlapping}"),
        ]);
        session.run(&lock).await?;
        let format = session.query(&format!("SELECT format FROM tidemill.changefeeds WHERE {ours}")).await?.concat();
        let query = format!(
            "SELECT table_id, hash_start, hash_end, epoch, version FROM tidemill.progress WHERE {overlapping} ORDER BY 1, 2"
        );
        let old: Option<Vec<_>> = session.query(&query).await?.iter().map(|row| decode(row)).collect();
        let Some(old) = old.filter(|_| format == [FORMAT]) else {
            let cause = format!("tidemill.progress has rows that cannot be read, of format {}", list(format.iter()));
            return Err(Error::new(ErrorKind::Prerequisite, cause, "upgrade Tidemill").into());
        };
        if old.iter().any(|entry| entry.epoch > lease.epoch) {
            return Err(fenced().into());
        }

        let new = divide(&old, lease);
        let mut script = Script::of(old.iter().map(|Entry { held, .. }| {
            let (table, start) = (held.table.0.cast_signed(), held.hashes.start());
            format!("DELETE FROM tidemill.progress WHERE {ours} AND table_id = {table} AND hash_start = {start}")
        }));
        for entries in new.chunks(1000) {
            let row = |Entry { held: Held { table, hashes, through }, epoch, is_open }: &Entry| {
                let (table, start, end, version) =
                    (table.0.cast_signed(), hashes.start(), hashes.end(), encode(*through));
                format!("({incarnation}, {table}, {start}, {end}, {}, {is_open}, '{version}', 0)", epoch.0)
            };
            script.add(format_args!(
                "INSERT INTO tidemill.progress VALUES {}",
                Vec::from_iter(entries.iter().map(row)).join(",")
            ));
        }
        relax.into_iter().for_each(|statement| script.add(statement));
        session.run(&script).await?;
        session.run(&Script::of(["COMMIT"])).await?;
        Ok(new)
    }
}

/// The entries that take the place of the `old` ones, which are in order. Those within the span cover all of it.
fn divide(old: &[Entry], lease: &Lease) -> Vec<Entry> {
    let (first, last) = (u64::from(*lease.span.hashes.start()), u64::from(*lease.span.hashes.end()));
    let by_table: HashMap<_, _> =
        old.chunk_by(|a, b| a.held.table == b.held.table).map(|it| (it[0].held.table, it)).collect();
    let mut new = Vec::<Entry>::new();
    for &(table, _) in &lease.span.tables {
        let mut add = |hashes: std::ops::Range<u64>, through, epoch, is_open| {
            if hashes.is_empty() {
                return;
            }
            let mut hashes: RangeInclusive<u32> = hashes.start as u32..=(hashes.end - 1) as u32;
            let is_alike =
                |it: &mut Entry| it.is_open && is_open && (it.held.table, it.held.through) == (table, through);
            if let Some(before) = new.pop_if(is_alike) {
                hashes = *before.held.hashes.start()..=*hashes.end();
            }
            new.push(Entry { held: Held { table, hashes, through }, epoch, is_open });
        };
        let mut next = first;
        for Entry { held, epoch, .. } in by_table.get(&table).copied().unwrap_or_default() {
            let (start, end) = (u64::from(*held.hashes.start()), u64::from(*held.hashes.end()) + 1);
            add(start..first, held.through, *epoch, false);
            add(next..start, Version::default(), lease.epoch, true);
            next = end.min(last + 1);
            add(start.max(first)..next, held.through, lease.epoch, true);
            add(last + 1..end, held.through, *epoch, false);
        }
        add(next..last + 1, Version::default(), lease.epoch, true);
    }
    new
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::SpanId;

    #[test]
    fn a_takeover_keeps_what_each_hash_holds_and_closes_the_rest_of_a_span_that_it_cuts() {
        let (table, mut random) = (TableId(1), fastrand::Rng::with_seed(1));
        let (mut entries, mut expected) = (Vec::<Entry>::new(), [Version::default(); 16]);
        for epoch in (1..500).map(Epoch) {
            let start = random.u32(..16);
            let hashes = start..=random.u32(start..16);
            let span = Span { id: SpanId(1), tables: vec![(table, TableName::new("s", "t"))], hashes: hashes.clone() };
            let (old, rest): (Vec<_>, _) = entries.into_iter().partition(|it| overlaps(&it.held.hashes, &hashes));
            let new = divide(&old, &Lease::new(Arc::new(span), epoch));
            let open = new.iter().filter(|it| it.is_open).inspect(|it| assert_eq!(it.epoch, epoch));
            assert!(open.flat_map(|it| it.held.hashes.clone()).eq(hashes.clone()));

            entries = [new, rest].concat();
            entries.sort_by_key(|it| *it.held.hashes.start());
            for (hash, version) in (0..).zip(&expected) {
                let mut found = entries.iter().filter(|it| it.held.hashes.contains(&hash)).map(|it| it.held.through);
                assert_eq!((found.next().unwrap_or_default(), found.next()), (*version, None));
            }
            let through = Version { position: Position::at(random.u64(..epoch.0)), ordinal: 0 };
            let ours = entries.iter_mut().filter(|it| it.is_open && it.epoch == epoch);
            ours.for_each(|it| it.held.through = it.held.through.max(through));
            hashes.for_each(|hash| expected[hash as usize] = expected[hash as usize].max(through));
        }
    }
}
