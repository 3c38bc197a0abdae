//! The newest blocks of one stream from the source.
//!
//! Whoever has a cursor inside the tail can be served from it. That is how a catch-up joins the live stream with
//! no gap or overlap, and how a lost message or a restarted store costs no second read.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use crate::change::{Block, Position, TableId, Version, Watermark};
use crate::error::Error;
use crate::source::Event;

pub(super) struct Tail {
    capacity: usize,
    blocks: VecDeque<Block>,
    bytes: usize,
    /// It has every change above `start`, up to `end`.
    start: Version,
    end: Version,
    watermark: Watermark,
    breaks: Vec<(RangeInclusive<TableId>, Position, Error)>,
}

impl Tail {
    pub fn new(after: Watermark, capacity: usize) -> Self {
        let (start, blocks) = (after.end(), VecDeque::new());
        Self { capacity, blocks, bytes: 0, start, end: start, watermark: after, breaks: Vec::new() }
    }

    pub fn start(&self) -> Version {
        self.start
    }

    pub fn end(&self) -> Version {
        self.end
    }

    /// Where the stream resumes after a fault.
    pub fn watermark(&self) -> &Watermark {
        &self.watermark
    }

    pub fn push(&mut self, event: Event) {
        match event {
            Event::Broken { tables, position, error } => self.breaks.push((tables, position, error)),
            Event::Block(block) => {
                self.watermark.advance(block.watermark());
                let end = block.outline().end();
                // A stream that reconnected in mid-transaction repeats the start of it.
                if end > self.end && !block.is_empty() {
                    self.bytes += block.weight();
                    self.blocks.push_back(block);
                }
                self.end = self.end.max(end);
            }
        }
    }

    pub fn after(&self, cursor: Version) -> impl Iterator<Item = &Block> {
        self.blocks.range(self.blocks.partition_point(|block| block.outline().end() <= cursor)..)
    }

    /// Where a reader at `cursor` must stop and why, if one of its tables is broken ahead of it.
    pub fn break_ahead(
        &self,
        cursor: Version,
        wants: impl Fn(&RangeInclusive<TableId>, Position) -> bool,
    ) -> Option<(Position, &Error)> {
        let ahead = self
            .breaks
            .iter()
            .find(|(tables, position, _)| cursor < Version::end_of(*position) && wants(tables, *position));
        ahead.map(|(_, position, error)| (*position, error))
    }

    /// Drops old blocks beyond its capacity, but none above `slowest`.
    pub fn trim(&mut self, slowest: Version) {
        while self.needed().is_some_and(|needed| needed <= slowest)
            && let Some(block) = self.blocks.pop_front()
        {
            self.bytes -= block.weight();
            self.start = block.outline().end();
        }
        self.breaks.retain(|(_, position, _)| self.start < Version::end_of(*position));
    }

    /// If it is over capacity, the cursor that every reader must reach before it can take more.
    pub fn needed(&self) -> Option<Version> {
        self.blocks.front().filter(|_| self.bytes > self.capacity).map(|block| block.outline().end())
    }
}
