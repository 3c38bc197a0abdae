//! Arguments that need more than clap's own parsing. URIs stay plain strings there, since clap quotes a bad value.

use std::path::{Path, PathBuf};

use tidemill::{Builder, Changefeed, Error, ErrorKind, ExistingRows, Position, Result, Runtime, Snapshot, Uri};

pub const DATA_DIR: &str = "./tidemill-data";

#[derive(clap::Args)]
pub struct SourceArgs {
    /// The database: postgres://user:password@host:port/database or mysql://user:password@host:port/
    #[arg(long, value_name = "URI")]
    source_uri: String,
    /// A file that holds the source's password. TIDEMILL_SOURCE_PASSWORD may hold it instead.
    #[arg(long, value_name = "FILE")]
    source_password_file: Option<PathBuf>,
}

impl SourceArgs {
    pub fn uri(&self) -> Result<Uri> {
        source_uri(&self.source_uri, self.source_password_file.as_deref())
    }
}

/// What says which rows go where.
#[derive(clap::Args)]
pub struct FeedArgs {
    /// A file that holds the sink's password. TIDEMILL_SINK_PASSWORD may hold it instead.
    #[arg(long, value_name = "FILE")]
    sink_password_file: Option<PathBuf>,
    /// schema.table globs; ! excludes [default: all user tables]
    #[arg(long, value_name = "GLOB,...")]
    tables: Vec<String>,
    /// Changefeed settings in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl FeedArgs {
    pub fn sink(&self, uri_text: &str) -> Result<Uri> {
        uri("--sink-uri", uri_text, self.sink_password_file.as_deref(), "TIDEMILL_SINK_PASSWORD")
    }

    pub fn sink_if_given(&self, uri_text: Option<&str>) -> Result<Option<Uri>> {
        if uri_text.is_none() && self.sink_password_file.is_some() {
            return Err(Error::new(
                ErrorKind::Config,
                "--sink-password-file is given without --sink-uri",
                "give that too",
            ));
        }
        uri_text.map(|text| self.sink(text)).transpose()
    }

    pub fn tables(&self) -> Vec<&str> {
        self.tables.iter().flat_map(|list| table_rules(list)).collect()
    }

    pub fn settings(&self) -> Result<Option<String>> {
        self.config.as_deref().map(read).transpose()
    }

    pub fn changefeed(&self, id: &str, source: &Uri, sink: &Uri) -> Result<Changefeed> {
        let changefeed = Changefeed::new(id, source.with_secrets()).sink(sink.with_secrets()).tables(self.tables());
        Ok(given(changefeed, self.settings()?, Changefeed::settings))
    }
}

#[derive(clap::Args)]
pub struct BoundArgs {
    /// Start after this position in retained history; implies --snapshot never
    #[arg(long, value_name = "POSITION")]
    pub start_position: Option<Position>,
    /// Finish at this position
    #[arg(long, value_name = "POSITION")]
    pub target_position: Option<Position>,
}

/// Where a runtime keeps its metadata, and its size.
#[derive(clap::Args)]
pub struct NodeArgs {
    /// Keep changefeeds and checkpoints in this postgres:// database. One process is active, and the others stand by
    #[arg(long, value_name = "URI")]
    metadata_uri: Option<String>,
    /// A file that holds its password. TIDEMILL_METADATA_PASSWORD may hold it instead
    #[arg(long, value_name = "FILE", requires = "metadata_uri")]
    metadata_password_file: Option<PathBuf>,
    /// Tells apart the groups of processes that share that database [default: default]
    #[arg(long, value_name = "NAME", requires = "metadata_uri")]
    cluster_name: Option<String>,
    /// Nodes in this process [default: 2]
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// Undelivered changes that each node keeps in memory [default: 16MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_budget: Option<usize>,
    /// Undelivered changes that each node keeps on disk [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    disk_cap: Option<usize>,
}

impl NodeArgs {
    pub fn has_replicas(&self) -> bool {
        self.metadata_uri.is_some()
    }

    /// Without a data directory of the user's choice, a replica needs none.
    pub fn builder(&self, data_dir: Option<&Path>) -> Result<Builder> {
        let metadata =
            |text| uri("--metadata-uri", text, self.metadata_password_file.as_deref(), "TIDEMILL_METADATA_PASSWORD");
        let metadata = self.metadata_uri.as_deref().map(metadata).transpose()?;
        let data_dir = data_dir.or(Some(Path::new(DATA_DIR)).filter(|it| metadata.is_none() || it.exists()));
        let mut builder = given(Runtime::builder(), data_dir, Builder::data_dir);
        builder = given(builder, metadata.map(|uri| uri.with_secrets()), Builder::metadata_uri);
        builder = given(builder, self.cluster_name.as_deref(), Builder::cluster_name);
        builder = given(builder, self.nodes, Builder::nodes);
        Ok(given(given(builder, self.memory_budget, Builder::memory_budget), self.disk_cap, Builder::disk_cap))
    }
}

#[derive(clap::Args)]
pub struct CopyArgs {
    /// What becomes of existing rows [default: initial; for an ephemeral run, never]
    #[arg(long)]
    pub snapshot: Option<Snapshot>,
    /// What becomes of the rows that a target's table has already
    #[arg(long, value_name = "CHOICE", default_value = "refuse")]
    pub on_existing_rows: ExistingRows,
    /// The most bytes a second for a copy or a catch-up, such as 20MiB [default: what live traffic leaves]
    #[arg(long, value_name = "RATE", value_parser = rate)]
    pub catch_up_rate: Option<u64>,
}

impl CopyArgs {
    pub fn apply(&self, changefeed: Changefeed) -> Changefeed {
        let changefeed = given(changefeed.on_existing_rows(self.on_existing_rows), self.snapshot, Changefeed::snapshot);
        given(changefeed, self.catch_up_rate, Changefeed::catch_up_rate)
    }
}

/// Calls `set` if there is a value.
pub fn given<T, V>(target: T, value: Option<V>, set: fn(T, V) -> T) -> T {
    value.into_iter().fold(target, set)
}

/// The URI with its password: from the file if one is given, else its own, else from the environment.
fn uri(flag: &str, text: &str, password_file: Option<&Path>, variable: &str) -> Result<Uri> {
    let uri: Uri = text
        .parse()
        .map_err(|error: Error| Error::new(error.kind(), format!("{flag}: {}", error.cause()), error.remedy()))?;
    let has_own = uri.password().or(uri.param("sasl-password")).is_some();
    let password = secret(password_file, variable)?.filter(|_| password_file.is_some() || !has_own);
    Ok(given(uri, password, Uri::with_password))
}

pub fn source_uri(text: &str, password_file: Option<&Path>) -> Result<Uri> {
    uri("--source-uri", text, password_file, "TIDEMILL_SOURCE_PASSWORD")
}

/// From the file if one is given, else from the environment.
fn secret(file: Option<&Path>, variable: &str) -> Result<Option<String>> {
    Ok(match file {
        Some(file) => Some(read(file)?.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()),
        None => std::env::var(variable).ok().filter(|secret| !secret.is_empty()),
    })
}

pub fn token(file: Option<&Path>) -> Result<Option<String>> {
    Ok(secret(file, "TIDEMILL_TOKEN")?.map(|token| token.trim().to_owned()))
}

pub fn read(file: &Path) -> Result<String> {
    std::fs::read_to_string(file).map_err(|error| {
        Error::new(
            ErrorKind::Config,
            format!("cannot read {}: {error}", file.display()),
            "check the path, and save it as UTF-8",
        )
    })
}

/// Splits at the commas that are outside double quotes.
pub fn table_rules(list: &str) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    list.split(move |c| {
        quoted ^= c == '"';
        c == ',' && !quoted
    })
}

pub fn size(text: &str) -> Result<usize, String> {
    let bytes = text.parse::<bytesize::ByteSize>().ok().and_then(|size| usize::try_from(size.as_u64()).ok());
    bytes.ok_or_else(|| "write a number of bytes, or a size such as 64MiB".to_owned())
}

pub fn rate(text: &str) -> Result<u64, String> {
    size(text.strip_suffix("/s").unwrap_or(text)).map(|bytes| bytes as u64)
}
