//! The one way that actors talk. Every message is a serde value sent to a name.
//!
//! Between nodes a message may be lost, repeated, late or out of order, and each protocol is written for that.
//! Among the actors of one node it arrives in order, unless its receiver restarts.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use actix::Recipient;
use dashmap::DashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What one kind of actor receives.
pub(crate) trait Mail: Serialize + DeserializeOwned + Send + 'static {
    /// Whether this message stays within a node.
    fn is_local(&self) -> bool {
        false
    }
}

/// The name of an actor that receives `M`. It outlives restarts.
#[derive(Serialize, Deserialize)]
#[serde(transparent, bound = "")]
pub(crate) struct Address<M> {
    name: Arc<str>,
    #[serde(skip)]
    mail: PhantomData<fn(M)>,
}

impl<M> Address<M> {
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self { name: name.into(), mail: PhantomData }
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl<M> Clone for Address<M> {
    fn clone(&self) -> Self {
        Self::new(self.name.clone())
    }
}

impl<M> fmt::Debug for Address<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// A message in a mailbox.
pub(super) enum Letter<M> {
    Mail(M),
    #[cfg(feature = "testkit")]
    Panic,
}

impl<M> actix::Message for Letter<M> {
    type Result = ();
}

/// A name's holder, and its `Recipient<Letter<M>>`.
type Mailbox = (u64, Box<dyn Any + Send + Sync>);

/// Finds actors by name. A message to a name that nobody has is lost.
#[derive(Default)]
pub(crate) struct Transport {
    mailboxes: Arc<DashMap<Arc<str>, Mailbox>>,
    #[cfg(feature = "testkit")]
    tap: Option<Tap>,
}

impl Transport {
    pub(super) fn register<M: Mail>(&self, address: &Address<M>, holder: u64, mailbox: Recipient<Letter<M>>) {
        self.mailboxes.insert(address.name.clone(), (holder, Box::new(mailbox)));
    }

    pub(super) fn unregister<M>(&self, address: &Address<M>, holder: u64) {
        self.mailboxes.remove_if(&address.name, |_, (current, _)| *current == holder);
    }

    pub fn send<M: Mail>(&self, from: &str, to: &Address<M>, mail: M) {
        tracing::trace!(from, to = to.name(), local = mail.is_local(), "message");
        #[cfg(feature = "testkit")]
        if let Some(tap) = &self.tap {
            return self.send_through(tap, from, to, mail);
        }
        self.post(to, Letter::Mail(mail));
    }

    fn post<M: Mail>(&self, to: &Address<M>, letter: Letter<M>) {
        if let Some(entry) = self.mailboxes.get(&to.name)
            && let Some(mailbox) = entry.1.downcast_ref::<Recipient<Letter<M>>>()
        {
            // Mailboxes bound nothing. Blocks are bounded by credits, and other messages by their senders' ticks.
            mailbox.do_send(letter);
        }
    }
}

#[cfg(feature = "testkit")]
use tap::Tap;
#[cfg(feature = "testkit")]
pub use tap::{Fate, Sent};

#[cfg(feature = "testkit")]
mod tap {
    use std::time::Duration;

    use super::{Address, Letter, Mail, Transport};

    pub(super) type Tap = Box<dyn Fn(&Sent<'_>) -> Fate + Send + Sync>;

    /// A message on its way.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Sent<'a> {
        /// The sender's name, such as `maintainer/orders/3`.
        pub from: &'a str,
        /// The receiver's name.
        pub to: &'a str,
        /// The message.
        pub json: &'a str,
        /// Whether it stays within a node. Such a message cannot be dropped, delayed or repeated.
        pub local: bool,
    }

    /// What becomes of a message.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub enum Fate {
        /// It arrives.
        Deliver,
        /// It is lost.
        Drop,
        /// It arrives this much later, so others may overtake it.
        Delay(Duration),
        /// It arrives now, and again this much later.
        Repeat(Duration),
        /// Its receiver panics on it.
        Panic,
    }

    impl Transport {
        /// A transport that asks `tap` about every message.
        pub fn tapped(tap: impl Fn(&Sent<'_>) -> Fate + Send + Sync + 'static) -> Self {
            Self { tap: Some(Box::new(tap)), ..Self::default() }
        }

        /// What crosses between nodes is rebuilt from its JSON, as a network would.
        pub(super) fn send_through<M: Mail>(&self, tap: &Tap, from: &str, to: &Address<M>, mail: M) {
            let (json, local) = (serde_json::to_string(&mail).unwrap_or_default(), mail.is_local());
            let delays = match tap(&Sent { from, to: to.name(), json: &json, local }) {
                Fate::Panic => return self.post(to, Letter::Panic),
                _ if local => return self.post(to, Letter::Mail(mail)),
                Fate::Deliver => vec![Duration::ZERO],
                Fate::Drop => vec![],
                Fate::Delay(delay) => vec![delay],
                Fate::Repeat(delay) => vec![Duration::ZERO, delay],
            };
            for delay in delays {
                let letter = serde_json::from_str(&json).map_or(Letter::Panic, Letter::Mail);
                if delay.is_zero() {
                    self.post(to, letter);
                    continue;
                }
                let (wire, to) = (Self { mailboxes: self.mailboxes.clone(), tap: None }, to.clone());
                tokio::spawn(async move {
                    tokio::time::sleep(delay).await;
                    wire.post(&to, letter);
                });
            }
        }
    }
}
