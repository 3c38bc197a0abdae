//! Append-only segment files, shared by all spans of a node. Nothing in them outlives the process.
//!
//! A record is a block's bytes, then their CRC-32. The index is the [`Location`]s that the queues hold, and a
//! file is deleted when the last one that points into it is dropped.

use std::fs::{self, File};
use std::io::{self, Cursor, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::actor::{Blocking, Budget, Permit};

const CRC_BYTES: usize = 4;

/// Where segments are kept.
#[derive(Clone, Debug)]
pub(crate) enum Medium {
    /// Named files in a folder.
    Folder(PathBuf),
    /// Files with no name, which vanish even if the process is killed.
    Unnamed(PathBuf),
    /// No files, for a simulation.
    #[cfg_attr(not(feature = "testkit"), allow(dead_code))]
    Memory,
}

trait Storage: Read + Write + Seek + Send {}
impl<T: Read + Write + Seek + Send> Storage for T {}

/// A node's disk: the medium, the thread that works it, and the cap on its bytes. It outlives a store's restart,
/// so that files which are still being deleted count against the cap.
#[derive(Clone)]
pub(crate) struct Disk {
    medium: Medium,
    io: Blocking,
    bytes: Budget,
    /// The segment that is appended to, and the number of the last one made.
    current: Arc<Mutex<(Weak<Segment>, u64)>>,
    fails: Arc<dyn Fn() -> bool + Send + Sync>,
}

struct Segment {
    io: Blocking,
    /// Taken when the segment is dropped.
    file: Mutex<Option<SegmentFile>>,
}

struct SegmentFile {
    storage: Box<dyn Storage>,
    path: Option<PathBuf>,
    length: usize,
    permit: Permit,
}

/// Where a record is.
#[derive(Clone)]
pub(crate) struct Location {
    segment: Arc<Segment>,
    offset: usize,
    length: usize,
}

impl Disk {
    pub fn new(medium: Medium, io: Blocking, cap: usize) -> Self {
        Self { medium, io, bytes: Budget::new(cap), current: Arc::default(), fails: Arc::new(|| false) }
    }

    /// Makes every read and write fail while `fails` says so.
    pub fn failing_while(self, fails: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { fails: Arc::new(fails), ..self }
    }

    fn condition(&self) -> io::Result<()> {
        if (self.fails)() { Err(io::Error::other("the disk was made to fail")) } else { Ok(()) }
    }

    pub fn bytes(&self) -> &Budget {
        &self.bytes
    }

    /// Claims room for a record.
    pub fn reserve(&self, record: &Bytes) -> Option<Permit> {
        self.bytes.try_take(record.len() + CRC_BYTES)
    }

    /// Writes records for which room was reserved.
    pub fn write(&self, records: Vec<(Bytes, Permit)>) -> impl Future<Output = io::Result<Vec<Location>>> + use<> {
        let disk = self.clone();
        self.io.run(move || records.into_iter().map(|(record, permit)| disk.append(&record, permit)).collect())
    }

    pub fn read(&self, location: Location) -> impl Future<Output = io::Result<Bytes>> + use<> {
        let condition = self.condition();
        self.io.run(move || {
            condition?;
            let mut record = vec![0; location.length + CRC_BYTES];
            location.segment.with_file(|file| {
                file.storage.seek(SeekFrom::Start(location.offset as u64))?;
                file.storage.read_exact(&mut record)
            })?;
            let (bytes, crc) = record.split_at(location.length);
            if crc != crc32fast::hash(bytes).to_le_bytes() {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "a record fails its checksum"));
            }
            record.truncate(location.length);
            Ok(record.into())
        })
    }

    fn append(&self, record: &[u8], permit: Permit) -> io::Result<Location> {
        self.condition()?;
        // Small enough that whole-file deletion frees the cap in fine steps.
        let segment_bytes = (self.bytes.limit() / 16).min(64 << 20);
        let mut current = self.current.lock();
        let segment = match current.0.upgrade() {
            Some(segment) => segment,
            None => {
                current.1 += 1;
                Arc::new(Segment { io: self.io.clone(), file: Mutex::new(Some(self.create(current.1)?)) })
            }
        };
        // A segment that is full, or on which a write fails, is not appended to again.
        current.0 = Weak::new();
        let offset = segment.with_file(|file| {
            let offset = file.length;
            file.permit.absorb(permit);
            file.storage.seek(SeekFrom::Start(offset as u64))?;
            file.storage.write_all(record)?;
            file.storage.write_all(&crc32fast::hash(record).to_le_bytes())?;
            file.length += record.len() + CRC_BYTES;
            Ok(offset)
        })?;
        if offset + record.len() < segment_bytes {
            current.0 = Arc::downgrade(&segment);
        }
        Ok(Location { segment, offset, length: record.len() })
    }

    fn create(&self, number: u64) -> io::Result<SegmentFile> {
        let (storage, path): (Box<dyn Storage>, _) = match &self.medium {
            Medium::Folder(folder) => {
                fs::create_dir_all(folder)?;
                let path = folder.join(format!("{number:010}.segment"));
                (Box::new(File::create_new(&path)?), Some(path))
            }
            Medium::Unnamed(folder) => (Box::new(tempfile::tempfile_in(folder)?), None),
            Medium::Memory => (Box::new(Cursor::new(Vec::new())), None),
        };
        Ok(SegmentFile { storage, path, length: 0, permit: Permit::default() })
    }
}

impl Segment {
    fn with_file<T>(&self, work: impl FnOnce(&mut SegmentFile) -> io::Result<T>) -> io::Result<T> {
        work(self.file.lock().as_mut().ok_or(io::ErrorKind::NotFound)?)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let file = self.file.get_mut().take();
        // Deleting a large file can take long. A file that stays behind is removed at the next start.
        drop(self.io.run(move || file.as_ref().and_then(|file| file.path.as_ref()).map_or(Ok(()), fs::remove_file)));
    }
}
