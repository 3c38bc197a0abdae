//! Finds the source for a URI, by its scheme.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Source, SourceContext, SourceFactory};
use crate::config::{Uri, unknown};
use crate::error::Result;

pub(crate) struct Sources {
    pub factories: BTreeMap<String, Arc<dyn SourceFactory>>,
    /// The data directory's id.
    pub owner: String,
    pub durable: bool,
    pub term: u32,
}

impl Sources {
    pub fn make(&self, uri: &Uri) -> Result<Arc<dyn Source>> {
        match self.factories.get(uri.scheme()) {
            Some(factory) => factory.source(&SourceContext {
                term: self.term,
                ..SourceContext::new(uri.clone(), &self.owner, self.durable)
            }),
            None => {
                Err(unknown("source scheme", uri.scheme(), &Vec::from_iter(self.factories.keys().map(String::as_str))))
            }
        }
    }
}
