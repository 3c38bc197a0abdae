//! What a sink does when it is no node's writer: checking the brokers, and removing a changefeed's progress.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::admin::Admin;
use super::claims;
use super::cluster::Cluster;
use super::producer::Producer;
use crate::config::Oversized;
use crate::error::{ErrorKind, Result};

/// How long topics are checked. A fault in a later one shows when it is first written to.
const CHECK_BUDGET: Duration = Duration::from_secs(3);

/// Fails as a writer's connecting would, but fences no writer and creates no topic.
pub(super) fn check(cluster: &Arc<Cluster>) -> Result<()> {
    let settings = &cluster.settings;
    if let Oversized::ClaimCheck { folder, .. } = &settings.context.options.oversized {
        claims::check(folder)?;
    }
    let id = settings.is_exactly_once.then(|| settings.transactional_id(None));
    let producer = Producer::connect(cluster, id, Producer::REQUEST_BYTES)?;
    producer.claim()?;
    let (admin, deadline, mut seen) = (Admin::new(cluster)?, Instant::now() + CHECK_BUDGET, HashSet::new());
    let progress = settings.is_exactly_once.then(|| settings.progress_topic());
    let names = progress.into_iter().chain(settings.topics()).filter(|name| seen.insert(name.clone()));
    names.take_while(|_| Instant::now() < deadline).try_for_each(|name| admin.check(&producer, &name))
}

pub(super) fn remove(cluster: &Arc<Cluster>) -> Result<()> {
    let producer = Producer::connect(cluster, None, Producer::REQUEST_BYTES)?;
    let (admin, topic) = (Admin::new(cluster)?, cluster.settings.progress_topic());
    match admin.find(&producer, &topic, false) {
        // It has one only if it used to deliver exactly once, and otherwise needs no right to it.
        Err(error) if error.kind() == ErrorKind::Denied && !cluster.settings.is_exactly_once => Ok(()),
        found => found?.map_or(Ok(()), |_| admin.delete(&topic)),
    }
}
