//! Steps through a statement's tokens, and notes the places in its text that a replay may change.

use std::ops::Range;

use crate::change::{Piece, TableName};
use crate::config::lexer::Token;

pub type Placed<'a> = (Token<'a>, Range<usize>);

#[derive(Clone, Copy)]
pub struct Words<'a> {
    pub rest: &'a [Placed<'a>],
}

impl<'a> Words<'a> {
    pub fn peek(&self) -> Option<&'a Token<'a>> {
        self.rest.first().map(|(token, _)| token)
    }

    pub fn next(&mut self) -> Option<&'a Token<'a>> {
        self.rest.split_off_first().map(|(token, _)| token)
    }

    /// Takes these words, which have spaces between them, if they come next.
    pub fn take(&mut self, words: &str) -> bool {
        let mut ahead = *self;
        let is_there = words.split(' ').all(|word| ahead.next().is_some_and(|token| token.is(word)));
        self.rest = if is_there { ahead.rest } else { self.rest };
        is_there
    }

    pub fn take_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|words| self.take(words))
    }

    pub fn name(&mut self) -> Option<String> {
        self.next()?.name().map(str::to_owned)
    }

    /// A table's name. Without a schema it is in `default`.
    pub fn table(&mut self, default: &str) -> Option<TableName> {
        let first = self.name()?;
        Some(if self.take(".") { TableName::new(first, self.name()?) } else { TableName::new(default, first) })
    }

    /// What stands in the brackets that come next.
    pub fn group(&mut self) -> Option<Self> {
        let mut ahead = *self;
        let inside = ahead.take("(").then(|| ahead.until(")"))?;
        self.rest = ahead.rest;
        Some(inside)
    }

    /// All before the next `symbol` that is in no brackets, or else the rest.
    fn until(&mut self, symbol: &str) -> Self {
        let mut depth = 0_usize;
        let ends = |(token, _): &Placed<'_>| {
            let is_end = depth == 0 && token.is(symbol);
            depth = (depth + usize::from(token.is("("))).saturating_sub(token.is(")").into());
            is_end
        };
        let (before, after) = self.rest.split_at(self.rest.iter().position(ends).unwrap_or(self.rest.len()));
        self.rest = after.get(1..).unwrap_or_default();
        Self { rest: before }
    }

    /// The parts between its commas.
    pub fn list(mut self) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || self.peek().is_some().then(|| self.until(",")))
    }

    /// Passes over a word, or over brackets with all that is in them.
    pub fn skip(&mut self) {
        if self.group().is_none() {
            self.next();
        }
    }

    /// What follows these words, if they are anywhere outside brackets.
    pub fn after(mut self, words: &str) -> Option<Self> {
        while !self.take(words) {
            self.peek()?;
            self.skip();
        }
        Some(self)
    }

    /// The text from its start to where `later` starts.
    pub fn up_to(&self, later: &Self) -> Range<usize> {
        let taken = &self.rest[..self.rest.len().saturating_sub(later.rest.len())];
        taken.first().zip(taken.last()).map_or(0..0, |(first, last)| first.1.start..last.1.end)
    }

    pub fn range(&self) -> Range<usize> {
        self.up_to(&Self { rest: &[] })
    }
}

/// The text, with each of these ranges as its piece. One that overlaps an earlier one is left as it is.
pub fn pieces(text: &str, start: usize, mut marks: Vec<(Range<usize>, Piece)>) -> Vec<Piece> {
    marks.sort_by_key(|(range, _)| range.start);
    let (mut pieces, mut at) = (Vec::new(), start);
    for (range, piece) in marks {
        if let Some(between) = text.get(at..range.start) {
            pieces.extend([Piece::Text(between.to_owned()), piece]);
            at = range.end;
        }
    }
    pieces.push(Piece::Text(text[at..].trim_end().trim_end_matches(';').to_owned()));
    pieces
}
