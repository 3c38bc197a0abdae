//! A stored changefeed, as read from a data directory that another process may be using.

use std::path::Path;

use super::catalog::Intent;
use super::copies::Copies;
use super::data_dir::DataDir;
use super::ledger::read_catalog;
use crate::actor::Time;
use crate::change::Position;
use crate::config::Definition;
use crate::error::Result;

pub(crate) struct Glimpse {
    pub definition: Definition,
    pub checkpoint: Position,
    pub is_copying: bool,
    should_run: bool,
}

impl Glimpse {
    pub fn take(data_dir: &Path, id: &str) -> Result<Self> {
        let catalog = read_catalog(&DataDir::visit(data_dir)?)?;
        let record = catalog.changefeed(id)?;
        Ok(Self {
            definition: record.definition.clone(),
            checkpoint: catalog.checkpoint(&record).position,
            is_copying: !Copies::load(&catalog, &record, Time::ZERO).0.unfinished.is_empty(),
            should_run: record.intent == Intent::Run,
        })
    }

    pub fn is_running(&self, data_dir: &Path) -> bool {
        self.should_run && DataDir::is_in_use(data_dir)
    }
}
