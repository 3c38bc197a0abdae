//! Reads the binary log's integers and counted strings. Running out of bytes gives none, never a panic.

#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    #[inline]
    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// Little-endian, of up to 8 bytes.
    #[inline]
    pub fn le(&mut self, count: usize) -> Option<u64> {
        Some(self.take(count)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Big-endian, of up to 8 bytes.
    #[inline]
    pub fn be(&mut self, count: usize) -> Option<u64> {
        Some(self.take(count)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// The protocol's integer of variable length.
    #[inline]
    pub fn packed(&mut self) -> Option<usize> {
        let number = match self.byte()? {
            0xfc => self.le(2)?,
            0xfd => self.le(3)?,
            0xfe => self.le(8)?,
            small => small.into(),
        };
        number.try_into().ok()
    }

    /// Bytes behind their length, which takes `width` bytes.
    #[inline]
    pub fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.le(width)?;
        self.take(length.try_into().ok()?)
    }

    /// Bytes behind their packed length.
    pub fn packed_bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.packed()?;
        self.take(length)
    }

    /// MariaDB's compressed bytes: a header, the length in as many bytes as that says, and zlib's data.
    pub fn inflate(mut self) -> Option<Vec<u8>> {
        use std::io::Read;
        const BARE: u8 = 8;
        let header = self.byte()?;
        let (length, mut bytes) = (self.be(usize::from(header & 7).min(4))?, Vec::new());
        let read = match header & BARE {
            0 => flate2::read::ZlibDecoder::new(self.0).take(length).read_to_end(&mut bytes),
            _ => flate2::read::DeflateDecoder::new(self.0).take(length).read_to_end(&mut bytes),
        };
        (header >> 4 == 8 && read.ok()? as u64 == length).then_some(bytes)
    }
}

/// Whether a bit is set, counting from the lowest of the first byte.
#[inline]
pub fn bit(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}
