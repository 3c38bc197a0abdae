//! Schema changes. The tests name the faults from the field that they stand for.

mod barrier;
mod events;
mod mysql;
mod postgres;
mod targets;

use std::path::Path;

use tidemill::{Changefeed, Runtime};
use tokio::process::Command;

use crate::sql::{Db, Engine, FEED, at_once, changefeed, start, try_catch_up};
use crate::support::process::{Process, tidemill};

/// A changefeed between two databases.
struct Pair {
    source: Db,
    target: Db,
    runtime: Runtime,
}

impl Pair {
    /// The source has run `setup`, and the target has a copy of that.
    async fn new(from: Engine, to: Engine, setup: &str) -> Self {
        Self::with(from, to, setup, |feed| feed).await
    }

    async fn with(from: Engine, to: Engine, setup: &str, adjust: impl FnOnce(Changefeed) -> Changefeed) -> Self {
        let (source, target) = Db::pair(from, to).await;
        source.execute(setup).await;
        let runtime = start(adjust(changefeed(&source, &target.uri()).snapshot(tidemill::Snapshot::Initial))).await;
        try_catch_up(&runtime).await.unwrap();
        Self { source, target, runtime }
    }

    /// Runs statements on the source, and waits for the changefeed.
    async fn run(&self, sql: &str) {
        self.source.execute(sql).await;
        try_catch_up(&self.runtime).await.unwrap_or_else(|error| panic!("after {sql}: {error}"));
    }

    /// The same, but the changefeed sees the source only as it is after all of them.
    async fn run_unseen(&self, sql: &str) {
        at_once(&self.runtime, &self.source, sql).await.unwrap_or_else(|error| panic!("after {sql}: {error}"));
    }

    async fn assert_mirrored(&self, after: &str) {
        assert_eq!(self.target.contents().await, self.source.contents().await, "after {after}");
    }

    /// Gives the target a row of its own, which a copy would remove.
    async fn mark(&self, table: &str) {
        self.target.execute(&format!("INSERT INTO {table} (id) VALUES (-1)")).await;
    }

    async fn was_copied(&self, table: &str) -> bool {
        let mark = self.target.lines(&format!("SELECT id FROM {table} WHERE id = -1")).await;
        self.target.execute(&format!("DELETE FROM {table} WHERE id = -1")).await;
        mark.is_empty()
    }

    /// Checks that the statements bring about the same in the target, with a new copy of `t` alone or without.
    async fn expect(&self, sql: &str, is_unseen: bool, is_copied: bool) {
        self.mark("t").await;
        self.mark("other").await;
        if is_unseen {
            self.run_unseen(sql).await
        } else {
            self.run(sql).await
        };
        let copied = (self.was_copied("t").await, self.was_copied("other").await);
        assert_eq!(copied, (is_copied, false), "what was copied after {sql}");
        self.assert_mirrored(sql).await;
    }

    async fn finish(self) {
        assert_eq!(self.runtime.faults(FEED), []);
        self.runtime.shutdown().await.unwrap();
    }
}

/// `tidemill run` between the two, on a data directory in `folder`.
fn command(source: &Db, target: &Db, folder: &Path) -> Command {
    tidemill(folder, &["run", "--source-uri", &source.uri(), "--sink-uri", &target.uri(), "--data-dir", "data"])
}

async fn run_until_caught_up(source: &Db, target: &Db, folder: &Path) {
    let mut command = command(source, target, folder);
    command.arg("--until-caught-up");
    Process::run(command).await.succeeded();
}

/// Makes a test of an async function for each pair of engines that matters to it.
macro_rules! on_pairs {
    ($name:ident: $($case:ident($from:ident, $to:ident)),* $(,)?) => {
        mod $name {
            $crate::sql::cases!(super::$name: $($case($from, $to)),*);
        }
    };
}
use on_pairs;
