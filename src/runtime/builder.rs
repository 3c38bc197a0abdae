//! A runtime's settings, and the sources and sinks that it knows.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::hooks::Hooks;
use super::{Runtime, threads};
use crate::config::{Uri, check_name};
use crate::control::MAX_NODES;
use crate::error::{Error, Result};
use crate::protocol::TICK;
use crate::sink::{self, SinkFactory};
use crate::source::SourceFactory;

const MIN_MEMORY_BUDGET: usize = 64 << 10;

#[derive(Clone, Debug)]
pub(super) enum Home {
    Folder(PathBuf),
    Ephemeral,
}

/// Describes a [`Runtime`]. It needs [`data_dir`](Self::data_dir), [`metadata_uri`](Self::metadata_uri) or
/// [`ephemeral`](Self::ephemeral).
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pub(super) home: Option<Home>,
    metadata_uri: Option<String>,
    pub(super) cluster_name: String,
    pub(super) nodes: u32,
    pub(super) memory_budget: usize,
    pub(super) disk_cap: usize,
    pub(super) sample_interval: Duration,
    pub(super) pause_retention: Duration,
    pub(crate) hooks: Hooks,
    pub(super) resume_stored: bool,
    pub(super) sources: BTreeMap<String, Arc<dyn SourceFactory>>,
    pub(super) sinks: BTreeMap<String, Arc<dyn SinkFactory>>,
}

impl Default for Builder {
    fn default() -> Self {
        let builder = Self {
            home: None,
            metadata_uri: None,
            cluster_name: "default".to_owned(),
            nodes: 2,
            memory_budget: 16 << 20,
            disk_cap: 2 << 30,
            sample_interval: Duration::from_secs(5),
            pause_retention: Duration::from_secs(300),
            hooks: Hooks::default(),
            resume_stored: true,
            sources: BTreeMap::new(),
            sinks: BTreeMap::new(),
        };
        #[cfg(feature = "postgres")]
        let builder = builder.source("postgres", crate::postgres::source).source("postgresql", crate::postgres::source);
        #[cfg(feature = "postgres")]
        let builder = builder.sink("postgres", sink::sql::postgres).sink("postgresql", sink::sql::postgres);
        #[cfg(feature = "mysql")]
        let builder = builder.source("mysql", crate::mysql::source).sink("mysql", sink::sql::mysql);
        #[cfg(feature = "kafka")]
        let builder = builder.sink("kafka", sink::kafka::sink);
        builder.sink("stdout", sink::stdout::sink).sink("blackhole", sink::blackhole::sink)
    }
}

impl Builder {
    /// Keeps changefeeds and checkpoints in this folder, which is made if need be. One runtime at a time may use it.
    pub fn data_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { home: Some(Home::Folder(path.into())), ..self }
    }

    /// Keeps nothing: no file, and nothing that holds a source's history once the process is gone.
    /// What is committed while it does not run is never delivered.
    pub fn ephemeral(self) -> Self {
        Self { home: Some(Home::Ephemeral), ..self }
    }

    /// Keeps changefeeds and checkpoints in this `postgres://` database, and needs no lasting disk. Of the replicas that
    /// name the same one, one is active; the others stand by, and take over within seconds of its end.
    /// A [`data_dir`](Self::data_dir) then only takes the changes that do not fit in memory.
    pub fn metadata_uri(self, uri: impl Into<String>) -> Self {
        Self { metadata_uri: Some(uri.into()), ..self }
    }

    /// Tells apart the groups of replicas that share a [metadata database](Self::metadata_uri). The default is `default`.
    pub fn cluster_name(self, name: impl Into<String>) -> Self {
        Self { cluster_name: name.into(), ..self }
    }

    /// The number of nodes, each with a thread, a store and its own sink connections. The default is 2.
    pub fn nodes(self, nodes: u32) -> Self {
        Self { nodes, ..self }
    }

    /// The bytes of undelivered changes that each node keeps in memory. The default is 16 MiB.
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { memory_budget: bytes, ..self }
    }

    /// The bytes of undelivered changes that each node keeps on disk. Beyond them the changes wait in the source.
    /// The default is 2 GiB.
    pub fn disk_cap(self, bytes: usize) -> Self {
        Self { disk_cap: bytes, ..self }
    }

    /// How often each span's traffic is sampled for balancing. The default is 5 seconds.
    pub fn sample_interval(self, interval: Duration) -> Self {
        Self { sample_interval: interval, ..self }
    }

    /// For how long the stores go on keeping a paused changefeed's changes, so that a resume need not read them from
    /// the source. The default is 5 minutes.
    pub fn pause_retention(self, retention: Duration) -> Self {
        Self { pause_retention: retention, ..self }
    }

    /// Whether stored changefeeds that have a sink start by themselves, which is the default. If not, each waits
    /// for `create` or `resume`.
    pub fn resume_stored(self, resume: bool) -> Self {
        Self { resume_stored: resume, ..self }
    }

    /// Registers a source under a URI scheme. Register it at every start, so that stored changefeeds find it.
    pub fn source(mut self, scheme: &str, factory: impl SourceFactory) -> Self {
        self.sources.insert(scheme.to_ascii_lowercase(), Arc::new(factory));
        self
    }

    /// Registers a sink under a URI scheme. Register it at every start, so that stored changefeeds find it.
    pub fn sink(mut self, scheme: &str, factory: impl SinkFactory) -> Self {
        self.sinks.insert(scheme.to_ascii_lowercase(), Arc::new(factory));
        self
    }

    /// Opens the data directory and starts the actors. A replica that finds another one active returns too, and stands by.
    pub async fn start(self) -> Result<Runtime> {
        self.check()?;
        let metadata =
            self.metadata_uri.as_deref().map(str::parse::<Uri>).transpose().map_err(|error| error.about("metadata"))?;
        let folder = if let Some(Home::Folder(folder)) = &self.home { Some(folder.clone()) } else { None };
        let started = match (metadata, &self.home) {
            (None, None) => {
                let remedy = "call .data_dir(…) to resume after a restart, or .ephemeral() to keep nothing";
                Err(Error::config("the runtime has nowhere to keep its checkpoints", remedy))
            }
            (None, Some(_)) => {
                threads::launch(move |started| threads::run_alone(self, folder.as_deref(), started)).await
            }
            (Some(_), Some(Home::Ephemeral)) => {
                Err(Error::config("an ephemeral runtime has no metadata to keep", "choose one of the two"))
            }
            #[cfg(feature = "postgres")]
            (Some(uri), _) if matches!(uri.scheme(), "postgres" | "postgresql") => {
                threads::launch(move |started| super::replica::run(self, &uri, folder, started)).await
            }
            (Some(uri), _) => {
                let cause = format!("metadata cannot be kept in {}://", uri.scheme());
                Err(Error::config(cause, "give a postgres:// URI, in a build with the postgres feature"))
            }
        };
        started?.ready().await
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_name("cluster name", &self.cluster_name)?;
        if !(1..=MAX_NODES).contains(&self.nodes) {
            return Err(Error::config(
                format!("a process cannot have {} nodes", self.nodes),
                format!("give 1 to {MAX_NODES}"),
            ));
        }
        if self.sample_interval < TICK {
            let cause = format!("a sample interval of {:?} is too short", self.sample_interval);
            return Err(Error::config(cause, format!("give at least {TICK:?}")));
        }
        if self.memory_budget < MIN_MEMORY_BUDGET {
            let cause = format!("a memory budget of {} bytes is too small", self.memory_budget);
            return Err(Error::config(cause, format!("give at least {MIN_MEMORY_BUDGET}")));
        }
        Ok(())
    }
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").field("home", &self.home).field("nodes", &self.nodes).finish_non_exhaustive()
    }
}
