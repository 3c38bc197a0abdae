//! How blocks get from a Reader through a store to a Dispatcher, on credit.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Assignment, Barriers, CopyState, Heartbeat, NodeId, Roll, Ruling, Wait};
use crate::actor::{Address, Mail, Permit};
use crate::change::{Block, Epoch, Held, Position, SpanId, TableId, Version, Watermark};
use crate::error::Error;

/// One attempt to feed some of a run's spans on one node. After any gap the store makes a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub node: NodeId,
    /// The run's number.
    pub run: u64,
    /// No two intakes have the same, on any node.
    pub intake: u64,
    pub attempt: u64,
}

/// Where the Reader is on a link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Count {
    /// A late copy of a `Subscribe` can make a restarted Reader serve the same link from its start again, with other
    /// blocks. This number tells the two apart.
    pub serving: u64,
    /// The blocks sent before this message.
    pub blocks: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToReader {
    /// Asks for the changes above `cursor`. `resume` is the last watermark at or below it.
    Subscribe {
        link: Link,
        tables: Arc<[TableId]>,
        roll: Arc<Roll>,
        /// Tables that were copied at these positions, so that no earlier break matters.
        mended: Arc<[(TableId, Position)]>,
        cursor: Version,
        resume: Watermark,
        limit: u64,
        /// None of its spans is being written, so nobody should wait for it.
        standby: bool,
    },
    /// Of the link's tables, only these are still wanted. They are in order.
    Narrow {
        link: Link,
        tables: Arc<[TableId]>,
    },
    /// Blocks may be sent until `limit` bytes have been, in all. If `detached`, more credit is far off.
    /// With `probe` it also renews the link and asks for a `Standing`.
    Credit {
        link: Link,
        limit: u64,
        detached: bool,
        standby: bool,
        probe: bool,
    },
    Unsubscribe {
        link: Link,
    },
}

/// How the Reader serves a link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Standing {
    /// From the live stream, from a catch-up stream, or from none.
    pub live: Option<bool>,
    /// Where the live stream is.
    pub head: Watermark,
    /// After one that halts, the Reader sends no more.
    pub fault: Option<Error>,
    /// It sends no more, since the log goes on with a new table that the run must have.
    pub is_at_horizon: bool,
}

/// One store's answer to another's `Borrow`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Loan {
    pub link: Link,
    pub after: Version,
    /// The lender has delivered all up to here, and has only what follows.
    pub delivered: Watermark,
    pub block: Option<Block>,
    /// With that block the borrower has all up to here.
    pub through: Watermark,
    /// Whether it is worth asking again.
    pub more: bool,
}

impl Loan {
    pub fn refused(link: Link, after: Version) -> Self {
        Self { link, after, delivered: Watermark::default(), block: None, through: Watermark::default(), more: false }
    }
}

/// One unbroken run of deliveries to a span's Dispatcher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Round {
    pub run: u64,
    pub span: SpanId,
    pub epoch: Epoch,
    pub number: u64,
}

/// Where a round starts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Replay {
    /// The same sink carries on: after the last acknowledged batch.
    Unacknowledged,
    /// The span was opened anew: after the last transaction acknowledged in full, or after what the target holds.
    Transactions { held: Vec<Held> },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToStore {
    Append {
        link: Link,
        count: Count,
        block: Block,
    },
    Standing {
        link: Link,
        count: Count,
        standing: Standing,
    },
    /// The Reader does not know the link.
    Lost {
        link: Link,
    },
    /// From another node's store: asks for a span's changes after `after`.
    Borrow {
        link: Link,
        span: SpanId,
        after: Version,
    },
    Lent(Loan),
    /// Makes, changes or renews a run's subscription, and asks for its `Progress`. `reached` is the last checkpoint
    /// that the store gave, with its version, in case the store has lost it.
    Hold {
        assignment: Assignment,
        reached: Option<(Epoch, Watermark)>,
        sink_failing: bool,
    },
    Release {
        run: u64,
    },
    Open {
        round: Round,
        dispatcher: Address<ToDispatcher>,
        replay: Replay,
        /// Asks for a `Reached` at or beyond this.
        awaited: Option<Position>,
    },
    /// The sink has opened the span, and is to get so many bytes of a copy. It is answered once there is room for them.
    Copy {
        round: Round,
        dispatcher: Address<ToDispatcher>,
        bytes: usize,
    },
    /// The span stands at a schema change, and takes no more blocks. It is answered when the change may be written.
    Suspend {
        round: Round,
        number: u64,
        wait: Wait,
    },
    /// The sink has taken the schema change.
    Resume {
        round: Round,
    },
    Barriers {
        run: u64,
        barriers: Barriers,
    },
    Ack {
        round: Round,
        through: Version,
    },
    Close {
        round: Round,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Changes when the store has lost the run and subscribed anew, which ends every round.
    pub subscription: u64,
    pub heartbeat: Heartbeat,
    /// The longest that a span has waited for the sink without any acknowledgement.
    pub stalled: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub(crate) enum ToManager {
    /// From the Agent: it has a newer assignment.
    Reassigned,
    Progress(Progress),
    /// From a Dispatcher: its sink has failed, or with no error works again. It retries an error of that class itself.
    Fault {
        span: SpanId,
        epoch: Epoch,
        error: Option<Error>,
    },
    /// From the Maintainer: tell the sink of this stored checkpoint.
    Stored(Watermark),
    /// From the Maintainer, for the store.
    Barriers(Barriers),
    /// From the Maintainer, for the spans' Dispatchers.
    Due(Vec<(SpanId, TableId)>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToDispatcher {
    Deliver {
        round: u64,
        block: Block,
        /// What to acknowledge for it.
        end: Version,
        #[serde(skip)]
        permit: Permit,
    },
    /// What was delivered so far is exactly the span's transactions up to here.
    Reached { round: u64, position: Position },
    /// The table has a schema change that no change will bring to light.
    Due(TableId),
    /// To the call with this number.
    Answer { number: u64, answer: Answer },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// From the node's store.
    Go,
    States(Vec<(TableId, CopyState)>),
    Ruling(Ruling),
}

impl Mail for ToReader {}

impl Mail for ToStore {
    fn is_local(&self) -> bool {
        !matches!(
            self,
            Self::Append { .. } | Self::Standing { .. } | Self::Lost { .. } | Self::Borrow { .. } | Self::Lent(_)
        )
    }
}

impl Mail for ToManager {
    fn is_local(&self) -> bool {
        !matches!(self, Self::Stored(_) | Self::Barriers(_) | Self::Due(_))
    }
}

impl Mail for ToDispatcher {
    fn is_local(&self) -> bool {
        !matches!(self, Self::Answer { answer: Answer::States(_) | Answer::Ruling(_), .. })
    }
}
