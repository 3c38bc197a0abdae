//! How blocks get from a Reader through a store to a Dispatcher, on credit.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Heartbeat, NodeId, RunId, Share, ShareId};
use crate::actor::{Address, Mail, Permit};
use crate::change::{Block, SpanId, TableId, Version, Watermark};
use crate::error::Error;

/// One attempt to feed a share from its Reader. After any gap the store makes a new one, with a higher number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub node: NodeId,
    pub share: ShareId,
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
        run: RunId,
        tables: Arc<[TableId]>,
        cursor: Version,
        resume: Watermark,
        limit: u64,
    },
    /// Blocks may be sent until `limit` bytes have been, in all. If `detached`, more credit is far off.
    /// With `probe` it also renews the link and asks for a `Standing`.
    Credit {
        link: Link,
        limit: u64,
        detached: bool,
        probe: bool,
    },
    Unsubscribe {
        link: Link,
    },
}

/// One unbroken run of deliveries to a span's Dispatcher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Round {
    pub share: ShareId,
    pub span: SpanId,
    pub number: u64,
}

/// Where a round starts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Replay {
    /// The same sink carries on: after the last acknowledged batch.
    Unacknowledged,
    /// The span was opened anew: after the last transaction acknowledged in full, or after what the target holds.
    Transactions { held: Option<Version> },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToStore {
    Append {
        link: Link,
        count: Count,
        block: Block,
    },
    /// After a fault that halts, the Reader sends no more.
    Standing {
        link: Link,
        count: Count,
        catching_up: bool,
        fault: Option<Error>,
    },
    /// The Reader does not know the link.
    Lost {
        link: Link,
    },
    /// Makes or renews a share's subscription, and asks for its `Progress`. While `draining`, only what completes a
    /// transaction is handed out.
    Hold {
        share: Share,
        draining: bool,
    },
    Release {
        share: ShareId,
    },
    Open {
        round: Round,
        dispatcher: Address<ToDispatcher>,
        replay: Replay,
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
    /// Changes when the store has lost the share and made it anew, which ends every round.
    pub subscription: u64,
    pub heartbeat: Heartbeat,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToManager {
    Progress(Progress),
    Fault {
        span: SpanId,
        error: Error,
    },
    /// From the Maintainer: finish what is in flight, and start nothing new.
    Drain,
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
}

impl Mail for ToReader {}

impl Mail for ToStore {
    fn is_local(&self) -> bool {
        !matches!(self, Self::Append { .. } | Self::Standing { .. } | Self::Lost { .. })
    }
}

impl Mail for ToManager {
    fn is_local(&self) -> bool {
        !matches!(self, Self::Drain)
    }
}

impl Mail for ToDispatcher {
    fn is_local(&self) -> bool {
        true
    }
}
