//! Finds the sink for a changefeed: by its URI's scheme, or the host's own subscription.

use std::collections::BTreeMap;
use std::sync::Arc;

use dashmap::DashMap;

use super::stream::{self, StreamSink};
use super::{Fences, Sink, SinkContext, SinkFactory};
use crate::actor::Tenure;
use crate::config::unknown;
use crate::error::{Error, Result};

pub(crate) struct Sinks {
    factories: BTreeMap<String, Arc<dyn SinkFactory>>,
    /// By changefeed id.
    pub streams: DashMap<String, Arc<StreamSink>>,
    /// By changefeed incarnation.
    pub fences: DashMap<String, Arc<Fences>>,
    tenure: Tenure,
}

impl Sinks {
    pub fn new(factories: BTreeMap<String, Arc<dyn SinkFactory>>, tenure: Tenure) -> Self {
        Self { factories, streams: DashMap::new(), fences: DashMap::new(), tenure }
    }

    pub fn fences(&self, context: &SinkContext) -> Arc<Fences> {
        self.fences
            .entry(context.incarnation.clone())
            .or_insert_with(|| Arc::new(Fences::new(self.tenure.clone())))
            .clone()
    }

    pub fn make(&self, context: &SinkContext) -> Result<Arc<dyn Sink>> {
        let scheme = context.uri.scheme();
        if context.uri == stream::uri() {
            let stream =
                self.streams.get(&context.changefeed).filter(|stream| !stream.has_ended()).ok_or_else(|| {
                    Error::config(
                        format!("changefeed {} has no subscriber", context.changefeed),
                        "call Runtime::subscribe",
                    )
                })?;
            return Ok(stream.clone());
        }
        match self.factories.get(scheme) {
            Some(factory) => factory.sink(context),
            None => Err(unknown("sink scheme", scheme, &self.factories.keys().map(String::as_str).collect::<Vec<_>>())),
        }
    }
}
