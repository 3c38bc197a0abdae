//! A node's EventStore, as a state machine: what is undelivered stays in memory within a budget, then goes to
//! segment files up to a cap. At the cap the laggard is detached, and the others carry on.
//!
//! It is only a cache. The source keeps all above the stored checkpoint, so whatever is lost here is read again.

mod intake;
mod queue;
mod segments;
mod subscription;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use intake::{Intake, Room};
pub(crate) use segments::{Disk, Location, Medium};
use subscription::Subscription;

use crate::actor::{Address, Budget, Permit};
use crate::change::{SpanId, Version};
use crate::protocol::{
    LEASE_TICKS, NodeId, NodeStatus, Progress, REPEAT_TICKS, Round, Share, ShareId, ToDispatcher, ToManager, ToReader,
    ToStore,
};

/// How long the disk is left alone after a write has failed.
const DISK_REST_TICKS: u32 = 50;

/// What the store asks of its actor.
pub(crate) enum Effect {
    Reader(Address<ToReader>, ToReader),
    Manager(Address<ToManager>, ToManager),
    Dispatcher(Address<ToDispatcher>, ToDispatcher),
    Load(NodeStatus),
    /// Answered by [`Store::written`].
    Write(Vec<(Bytes, Permit)>),
    /// Answered by [`Store::loaded`].
    Read {
        round: Round,
        location: Location,
    },
}

/// A record on its way to disk.
struct Spill {
    share: ShareId,
    span: SpanId,
    end: Version,
    bytes: Bytes,
}

pub(crate) struct Store {
    node: NodeId,
    memory: Budget,
    disk: Disk,
    /// The credit of each subscription, and also the backlog that it may always have.
    window: usize,
    subscriptions: BTreeMap<ShareId, Subscription>,
    /// The backlog at which each detached subscription is attached again.
    detached: BTreeMap<ShareId, usize>,
    spilling: Vec<Spill>,
    /// Ticks until the disk is worth another try, after it was full or failed.
    disk_rest: u32,
    ticks: u32,
}

impl Store {
    pub fn new(node: NodeId, memory_budget: usize, disk: Disk) -> Self {
        Self {
            node,
            memory: Budget::new(memory_budget),
            disk,
            window: (memory_budget / 8).clamp(16 << 10, 2 << 20),
            subscriptions: BTreeMap::new(),
            detached: BTreeMap::new(),
            spilling: Vec::new(),
            disk_rest: 0,
            ticks: 0,
        }
    }

    /// `fresh` gives a number above all earlier ones.
    pub fn handle(&mut self, mail: ToStore, fresh: impl FnOnce() -> u64, out: &mut Vec<Effect>) {
        match mail {
            ToStore::Hold { share, draining } => self.hold(share, draining, fresh, out),
            ToStore::Release { share } => self.release(share, out),
            ToStore::Append { link, count, block } => self.update(link.share, out, |subscription, out| {
                if let Some(before) = subscription.intake.accept(link, count, &block, out) {
                    subscription.append(block, &before);
                }
            }),
            ToStore::Standing { link, count, catching_up, fault } => {
                self.update(link.share, out, |subscription, out| {
                    subscription.intake.standing(link, count, catching_up, fault, out);
                })
            }
            ToStore::Lost { link } => {
                self.update(link.share, out, |subscription, out| subscription.intake.lost(link, out))
            }
            ToStore::Open { round, dispatcher, replay } => {
                self.update(round.share, out, |subscription, _| subscription.open(round, dispatcher, replay));
            }
            ToStore::Close { round } => self.update(round.share, out, |subscription, _| subscription.close(round)),
            ToStore::Ack { round, through } => {
                self.update(round.share, out, |subscription, _| subscription.ack(round, through))
            }
        }
    }

    pub fn tick(&mut self, out: &mut Vec<Effect>) {
        let repeat = self.ticks.is_multiple_of(REPEAT_TICKS);
        self.ticks = self.ticks.wrapping_add(1);
        self.disk_rest = self.disk_rest.saturating_sub(1);
        self.spill(out);
        for share in self.shares() {
            let Some(subscription) = self.subscriptions.get_mut(&share) else { continue };
            subscription.silent_ticks += 1;
            if subscription.silent_ticks > LEASE_TICKS {
                self.release(share, out);
            } else {
                subscription.hand_out(out);
                self.grant(share, repeat, out);
            }
        }
        if repeat {
            out.push(Effect::Load(self.status()));
        }
    }

    pub fn written(&mut self, locations: io::Result<Vec<Location>>, out: &mut Vec<Effect>) {
        let locations = locations.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot write a segment; lagging changefeeds will read from the source instead");
            self.disk_rest = DISK_REST_TICKS;
            Vec::new()
        });
        let mut locations = locations.into_iter();
        for Spill { share, span, end, bytes } in std::mem::take(&mut self.spilling) {
            let location = locations.next();
            if let Some((queue, _)) =
                self.subscriptions.get_mut(&share).and_then(|subscription| subscription.queue(span))
            {
                queue.written(end, &bytes, location);
            }
        }
        self.spill(out);
        self.shares().into_iter().for_each(|share| self.grant(share, false, out));
    }

    pub fn loaded(&mut self, round: Round, bytes: io::Result<Bytes>, out: &mut Vec<Effect>) {
        let bytes =
            bytes.inspect_err(|error| tracing::warn!(%error, "cannot read a segment; refilling from the source"));
        self.update(round.share, out, |subscription, out| subscription.loaded(round, bytes.ok(), out));
    }

    pub fn status(&self) -> NodeStatus {
        let detached = self.detached.keys().filter_map(|share| self.subscriptions.get(share));
        NodeStatus {
            id: self.node,
            spans: self.subscriptions.values().map(|subscription| subscription.share.spans.len()).sum(),
            memory_bytes: self.memory.used(),
            disk_bytes: self.disk.bytes().used(),
            detached: detached.map(|subscription| subscription.share.plan.run.changefeed.to_string()).collect(),
        }
    }

    fn shares(&self) -> Vec<ShareId> {
        self.subscriptions.keys().copied().collect()
    }

    fn hold(&mut self, share: Share, draining: bool, fresh: impl FnOnce() -> u64, out: &mut Vec<Effect>) {
        // Only a late assignment can have made one that is behind the Maintainer, perhaps in released history.
        if self.subscriptions.get(&share.id).is_some_and(|held| held.checkpoint().position < share.start.position) {
            self.release(share.id, out);
        }
        let subscription = self.subscriptions.entry(share.id).or_insert_with(|| {
            let number = fresh();
            let intake = Intake::new(self.node, &share, number << 32, self.window, out);
            Subscription::new(number, share.clone(), intake, self.memory.clone())
        });
        subscription.share.epoch = share.epoch;
        subscription.silent_ticks = 0;
        subscription.draining |= draining;
        out.push(progress(self.node, subscription));
    }

    fn release(&mut self, share: ShareId, out: &mut Vec<Effect>) {
        self.detached.remove(&share);
        if let Some(subscription) = self.subscriptions.remove(&share) {
            subscription.intake.unsubscribe(out);
        }
    }

    /// Applies a change to a subscription, then does whatever has become possible.
    fn update(
        &mut self,
        share: ShareId,
        out: &mut Vec<Effect>,
        change: impl FnOnce(&mut Subscription, &mut Vec<Effect>),
    ) {
        let Some(subscription) = self.subscriptions.get_mut(&share) else { return };
        change(subscription, out);
        subscription.hand_out(out);
        if subscription.is_drained() {
            out.push(progress(self.node, subscription));
        }
        self.spill(out);
        self.grant(share, false, out);
    }

    fn grant(&mut self, share: ShareId, probe: bool, out: &mut Vec<Effect>) {
        let Some(backlog) = self.subscriptions.get(&share).map(backlog) else { return };
        let room = self.room(share, backlog);
        let Some(subscription) = self.subscriptions.get_mut(&share) else { return };
        if room != Room::Detached {
            self.detached.remove(&share);
        } else if subscription.intake.room() != Room::Detached {
            let changefeed = &*subscription.share.plan.run.changefeed;
            tracing::info!(changefeed, backlog, "the store is full: detaching until the sink has caught up");
            self.detached.insert(share, backlog / 2);
        }
        subscription.intake.grant(room, probe, out);
    }

    fn room(&self, share: ShareId, bytes: usize) -> Room {
        if bytes < self.window {
            return Room::Free;
        }
        let memory_full = self.memory.used() >= self.memory.limit();
        // Those above the average stop short of the cap, which leaves the others room for a hiccup.
        let crowded = self.disk.bytes().used() > self.disk.bytes().limit() / 8 * 7;
        let lags = || bytes * self.subscriptions.len() >= self.subscriptions.values().map(backlog).sum();
        if self.detached.get(&share).is_some_and(|&until| bytes > until)
            || crowded && lags()
            || memory_full && self.disk_rest > 0
        {
            Room::Detached
        } else if memory_full {
            Room::Soon
        } else {
            Room::Free
        }
    }

    /// Once memory is three quarters full, sends the largest queues to disk.
    fn spill(&mut self, out: &mut Vec<Effect>) {
        if !self.spilling.is_empty() || self.disk_rest > 0 || self.memory.used() <= self.memory.limit() / 4 * 3 {
            return;
        }
        let mut queues = Vec::new();
        for (share, subscription) in &self.subscriptions {
            queues.extend(
                subscription.busy_queues().map(|(span, queue)| (Reverse(queue.spillable_bytes()), *share, span)),
            );
        }
        queues.sort_unstable();
        let (mut records, mut wanted) = (Vec::new(), self.memory.limit() / 4 + 1);
        for (_, share, span) in queues {
            let Some((queue, accounts)) = self.subscriptions.get_mut(&share).and_then(|s| s.queue(span)) else {
                continue;
            };
            queue.spill(accounts, |end, bytes| {
                let Some(permit) = self.disk.reserve(bytes) else {
                    self.disk_rest = 1;
                    return false;
                };
                wanted = wanted.saturating_sub(bytes.len());
                records.push((bytes.clone(), permit));
                self.spilling.push(Spill { share, span, end, bytes: bytes.clone() });
                true
            });
            if wanted == 0 || self.disk_rest > 0 {
                break;
            }
        }
        if !records.is_empty() {
            out.push(Effect::Write(records));
        }
    }
}

fn backlog(subscription: &Subscription) -> usize {
    subscription.accounts.waiting.used()
}

fn progress(node: NodeId, subscription: &mut Subscription) -> Effect {
    let progress = Progress { subscription: subscription.number, heartbeat: subscription.heartbeat() };
    Effect::Manager(node.manager(&subscription.share.plan.run, subscription.share.epoch), ToManager::Progress(progress))
}
