//! The thread that finds out what Kafka holds of a span whose last writer did not end cleanly.
//!
//! It is not the enqueuer's, so that other spans go on meanwhile. One fence and one read serve all who were waiting.

use std::collections::BTreeSet;
use std::sync::Arc;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use tokio::sync::oneshot;

use super::cluster::{Cluster, LINGER};
use super::producer::Producer;
use super::progress::{Facts, Isolation, Reader};
use crate::change::{Held, NodeId, Span};
use crate::error::Result;

pub(super) struct Request {
    pub span: Arc<Span>,
    /// Those whose writes may still be on their way.
    pub nodes: Vec<NodeId>,
    pub answer: oneshot::Sender<Result<Vec<Held>>>,
}

struct Readers {
    /// Only tells where the topic ends.
    uncommitted: Reader,
    committed: Reader,
}

/// Works until the sink is closed or dropped.
pub(super) fn run(cluster: &Arc<Cluster>, requests: &Receiver<Request>) {
    let mut readers = None;
    loop {
        let next = match readers {
            Some(_) => requests.recv_timeout(LINGER),
            None => requests.recv().map_err(RecvTimeoutError::from),
        };
        let waiting: Vec<_> = match next {
            Ok(first) => std::iter::once(first).chain(requests.try_iter()).collect(),
            Err(RecvTimeoutError::Timeout) => {
                readers = None;
                continue;
            }
            Err(RecvTimeoutError::Disconnected) => return,
        };
        // An open that was given up may have been overtaken, and the node that it names may be writing again.
        let nodes = waiting.iter().filter(|it| !it.answer.is_closed()).flat_map(|it| it.nodes.iter().copied());
        let facts = fence(cluster, nodes.collect()).and_then(|()| read(cluster, &mut readers));
        for Request { span, answer, .. } in waiting {
            let _ = answer.send(facts.as_ref().map(|facts| facts.held(&span)).map_err(Clone::clone));
        }
        if facts.is_err() {
            // They may have passed a record that they could not read.
            readers = None;
        }
    }
}

/// Takes the nodes' transactional ids from them. This node's own was taken when the sink connected.
fn fence(cluster: &Arc<Cluster>, nodes: BTreeSet<NodeId>) -> Result<()> {
    let settings = &cluster.settings;
    let connect = |node| {
        cluster.check()?;
        tracing::info!(%node, "fencing a node's Kafka producer");
        Producer::connect(cluster, Some(settings.transactional_id(Some(node))), Producer::REQUEST_BYTES)
    };
    // All set out before any is waited for.
    let others = nodes.into_iter().filter(|node| Some(*node) != settings.context.node);
    others.map(connect).collect::<Result<Vec<_>>>()?.iter().try_for_each(Producer::claim)
}

fn read<'a>(cluster: &Arc<Cluster>, readers: &'a mut Option<Readers>) -> Result<&'a Facts> {
    let Readers { uncommitted, committed } = match readers {
        Some(readers) => readers,
        None => readers.insert(Readers {
            uncommitted: Reader::new(cluster, Isolation::Uncommitted)?,
            committed: Reader::new(cluster, Isolation::Committed)?,
        }),
    };
    committed.read_to(uncommitted.bounds()?)
}
