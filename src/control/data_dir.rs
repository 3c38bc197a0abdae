//! The data directory: a format version, an id, a lock, the stored records, and the stores' segment files.
//!
//! ```text
//! format.json      the format version and the id
//! lock             locked by the process that uses the directory
//! metadata/*.json  one record each, readable by the owner alone
//! store/n1/        a node's segments, emptied at every start
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::ledger::Metadata;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::NodeId;

const FORMAT: u64 = 1;
const FORMAT_FILE: &str = "format.json";
const METADATA: &str = "metadata";
const STORE: &str = "store";

#[derive(Serialize, Deserialize)]
struct Format {
    format: u64,
    /// A later format need not have one, and must still be recognized.
    #[serde(default)]
    id: String,
}

pub(crate) struct DataDir {
    path: PathBuf,
    id: String,
}

/// Keeps other runtimes out until it is dropped, or the process ends.
pub(crate) struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not be enough while a child that the host is just starting has the descriptor too.
        let _ = self.0.unlock();
    }
}

impl DataDir {
    /// Opens and locks the directory. If it is new, it gets `new_id`.
    pub fn open(path: &Path, new_id: String) -> Result<(Self, Lock)> {
        let refuse = |what: &str, remedy: &str| {
            Error::new(ErrorKind::DataDir, format!("the data directory {} {what}", path.display()), remedy)
        };
        let unusable =
            |error: io::Error| refuse(&format!("cannot be used: {error}"), "check the path and its permissions");
        let path = std::path::absolute(path).map_err(unusable)?;
        fs::create_dir_all(&path).map_err(unusable)?;
        let lock = File::options().create(true).append(true).open(path.join("lock")).map_err(unusable)?;
        let lock = match lock.try_lock() {
            Ok(()) => Lock(lock),
            Err(TryLockError::WouldBlock) => {
                return Err(refuse("is in use by another Tidemill", "stop that one, or use another directory"));
            }
            Err(TryLockError::Error(error)) => return Err(unusable(error)),
        };
        let id = match fs::read(path.join(FORMAT_FILE)) {
            Ok(bytes) => match serde_json::from_slice(&bytes) {
                Ok(Format { format, .. }) if format > FORMAT => {
                    let what = format!("has the newer format {format}, and this Tidemill knows only up to {FORMAT}");
                    return Err(refuse(&what, "upgrade Tidemill, or use another directory"));
                }
                Ok(Format { id, .. })
                    if id.len() == new_id.len() && id.bytes().all(|byte| byte.is_ascii_hexdigit()) =>
                {
                    id
                }
                _ => return Err(refuse(&format!("has a damaged {FORMAT_FILE}"), "restore it from a backup")),
            },
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(unusable(error)),
            // The store is about to be emptied, so it had better be ours.
            Err(_) if path.join(STORE).exists() || path.join(METADATA).exists() => {
                return Err(refuse(&format!("has other files, and no {FORMAT_FILE}"), "use an empty directory"));
            }
            Err(_) => {
                let format =
                    serde_json::to_vec(&Format { format: FORMAT, id: new_id.clone() }).map_err(io::Error::from);
                format.and_then(|format| replace(&path, FORMAT_FILE, Some(&format))).map_err(unusable)?;
                new_id
            }
        };
        let prepare = || {
            fs::create_dir_all(path.join(METADATA))?;
            // Left by a crash in mid-write. It may hold a password.
            for entry in fs::read_dir(path.join(METADATA))? {
                let entry = entry?;
                if entry.file_name().to_string_lossy().starts_with(UNFINISHED) {
                    fs::remove_file(entry.path())?;
                }
            }
            fs::create_dir_all(path.join(STORE))?;
            fs::remove_dir_all(path.join(STORE))?;
            path.ancestors().take(2).try_for_each(sync_folder)
        };
        prepare().map_err(unusable)?;
        Ok((Self { path, id }, lock))
    }

    /// Prepares a folder for nothing but unnamed segment files.
    #[cfg(feature = "postgres")]
    pub fn for_segments(path: &Path) -> Result<PathBuf> {
        let refuse = |what: &str, remedy| {
            Error::new(ErrorKind::DataDir, format!("the data directory {} {what}", path.display()), remedy)
        };
        let is_changefeed = |entry: fs::DirEntry| entry.file_name().to_string_lossy().starts_with("changefeed-");
        if fs::read_dir(path.join(METADATA)).into_iter().flatten().flatten().any(is_changefeed) {
            let what = "has changefeeds of its own, which would stay behind and hold their sources' logs";
            return Err(refuse(
                what,
                "remove them with `tidemill changefeed remove --data-dir`, or leave the metadata URI out",
            ));
        }
        let prepared =
            fs::create_dir_all(path).and_then(|()| tempfile::tempfile_in(path)).and_then(|_| std::path::absolute(path));
        prepared.map_err(|error| refuse(&format!("cannot be used: {error}"), "check the path and its permissions"))
    }

    /// For reading only, beside whoever has it open.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub fn visit(path: &Path) -> Result<Self> {
        let format = fs::read(path.join(FORMAT_FILE)).ok().and_then(|it| serde_json::from_slice::<Format>(&it).ok());
        let id = format.filter(|format| format.format <= FORMAT).map(|format| format.id).ok_or_else(|| {
            let cause = format!("{} is no data directory that this Tidemill can read", path.display());
            Error::new(ErrorKind::DataDir, cause, "check the path and its permissions")
        })?;
        Ok(Self { path: path.to_owned(), id })
    }

    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub fn is_in_use(path: &Path) -> bool {
        File::open(path.join("lock"))
            .is_ok_and(|lock| matches!(lock.try_lock_shared().map(|()| Lock(lock)), Err(TryLockError::WouldBlock)))
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn store_folder(&self, node: NodeId) -> PathBuf {
        self.path.join(STORE).join(node.to_string())
    }
}

impl Metadata for DataDir {
    fn place(&self) -> String {
        self.path.join(METADATA).display().to_string()
    }

    fn load(&self) -> io::Result<Vec<(String, Vec<u8>)>> {
        let mut documents = Vec::new();
        for entry in fs::read_dir(self.path.join(METADATA))? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.ends_with(".json") && !name.starts_with('.') {
                documents.push((name, fs::read(entry.path())?));
            }
        }
        Ok(documents)
    }

    fn store(&self, key: &str, document: Option<&[u8]>) -> io::Result<()> {
        replace(&self.path.join(METADATA), &format!("{key}.json"), document)
    }
}

const UNFINISHED: &str = ".unfinished-";

/// Replaces or deletes a file, atomically and durably. Only its owner can read the new one.
fn replace(folder: &Path, name: &str, content: Option<&[u8]>) -> io::Result<()> {
    match content {
        Some(content) => {
            let mut file = tempfile::NamedTempFile::with_prefix_in(UNFINISHED, folder)?;
            file.write_all(content)?;
            file.as_file().sync_all()?;
            file.persist(folder.join(name))?;
        }
        None => fs::remove_file(folder.join(name))?,
    }
    sync_folder(folder)
}

/// A folder that we may not list is not ours to flush, and Windows cannot open one at all.
fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        folder => folder?.sync_all(),
    }
}
