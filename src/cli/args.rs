//! Arguments that need more than clap's own parsing. URIs stay plain strings there, since clap quotes a bad value.

use std::path::{Path, PathBuf};

use tidemill::{Error, ErrorKind, Result, Uri};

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
        uri("--source-uri", &self.source_uri, self.source_password_file.as_deref(), "TIDEMILL_SOURCE_PASSWORD")
    }
}

/// The URI with its password: from the file if one is given, else its own, else from the environment.
pub fn uri(flag: &str, text: &str, password_file: Option<&Path>, variable: &str) -> Result<Uri> {
    let uri: Uri = text
        .parse()
        .map_err(|error: Error| Error::new(error.kind(), format!("{flag}: {}", error.cause()), error.remedy()))?;
    let has_own = uri.password().or(uri.param("sasl-password")).is_some();
    let password = match password_file {
        Some(file) => Some(read(file)?.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()),
        None => std::env::var(variable).ok().filter(|password| !password.is_empty() && !has_own),
    };
    Ok(match password {
        Some(password) => uri.with_password(password),
        None => uri,
    })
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
