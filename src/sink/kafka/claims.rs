//! Claim checks: the files that hold the messages which are too large for their topic.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::faults;
use crate::config::Uri;
use crate::error::Result;

/// Fails if files cannot be made in the folder.
pub(super) fn check(folder: &Path) -> Result<()> {
    tempfile::tempfile_in(folder).map(drop).map_err(|error| faults::no_claim_check(folder, &error))
}

/// TiCDC's form of a message in a file.
pub(super) fn envelope(key: Option<&[u8]>, value: &[u8]) -> Vec<u8> {
    let [key, value] = [key, Some(value)].map(|bytes| bytes.map(|bytes| BASE64_STANDARD.encode(bytes)));
    serde_json::json!({"key": key, "value": value}).to_string().into_bytes()
}

/// Writes a file whole and durably, over any of its name, and gives its location.
pub(super) fn store(folder: &Path, name: &str, contents: &[u8]) -> Result<String> {
    // An old writer of the span may be at the same row.
    let (path, draft) = (folder.join(name), folder.join(format!(".{name}.{:08x}", fastrand::u32(..))));
    let write = || -> io::Result<()> {
        let mut file = File::create_new(&draft)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&draft, &path)?;
        File::open(folder)?.sync_all()
    };
    write().map_err(|error| {
        let _ = fs::remove_file(&draft);
        faults::no_claim_check(folder, &error)
    })?;
    Ok(Uri::file(&path).to_string())
}
