//! Events whose fate is not known yet: those of a prepared XA transaction, and those after a savepoint.

use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};

use tempfile::SpooledTempFile;

use crate::error::{Error, ErrorKind, Result};

/// Beyond this they go to a file without a name.
const MEMORY_BYTES: usize = 256 << 10;

pub struct Spool {
    file: SpooledTempFile,
    length: u64,
    /// Each with the length at that time, oldest first.
    savepoints: Vec<(String, u64)>,
}

/// The events of a spool, in order.
pub struct Replay(BufReader<io::Take<SpooledTempFile>>);

fn failed(error: io::Error) -> Error {
    let cause = format!("cannot keep an undecided transaction in a temporary file: {error}");
    Error::new(ErrorKind::Unavailable, cause, "make room in TMPDIR")
}

impl Spool {
    pub fn new() -> Self {
        Self { file: SpooledTempFile::new(MEMORY_BYTES), length: 0, savepoints: Vec::new() }
    }

    pub fn push(&mut self, kind: u8, data: &[u8]) -> Result<()> {
        let [a, b, c, d] = (data.len() as u32).to_le_bytes();
        self.length += 5 + data.len() as u64;
        self.file.write_all(&[kind, a, b, c, d]).and_then(|()| self.file.write_all(data)).map_err(failed)
    }

    pub fn mark(&mut self, name: &str) {
        self.savepoints.push((name.to_lowercase(), self.length));
    }

    /// False if there is no such savepoint.
    pub fn roll_back(&mut self, name: &str) -> Result<bool> {
        let Some(index) = self.savepoints.iter().rposition(|(known, _)| *known == name.to_lowercase()) else {
            return Ok(false);
        };
        self.savepoints.truncate(index + 1);
        self.length = self.savepoints[index].1;
        self.file.seek(SeekFrom::Start(self.length)).map(|_| true).map_err(failed)
    }

    pub fn replay(mut self) -> Result<Replay> {
        self.file.rewind().map_err(failed)?;
        Ok(Replay(BufReader::new(self.file.take(self.length))))
    }
}

impl Replay {
    /// An event's type and data.
    pub fn next(&mut self) -> Result<Option<(u8, Vec<u8>)>> {
        let mut header = [0; 5];
        if self.0.read(&mut header[..1]).map_err(failed)? == 0 {
            return Ok(None);
        }
        self.0.read_exact(&mut header[1..]).map_err(failed)?;
        let [kind, length @ ..] = header;
        let mut data = vec![0; u32::from_le_bytes(length) as usize];
        self.0.read_exact(&mut data).map_err(failed)?;
        Ok(Some((kind, data)))
    }
}
