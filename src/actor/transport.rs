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

#[cfg(feature = "testkit")]
use super::tap::{Blow, Tap};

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
    Blow(Blow),
}

impl<M> actix::Message for Letter<M> {
    type Result = ();
}

/// A `Recipient<Letter<M>>`, for any `M`.
pub(super) trait Mailbox: Any + Send + Sync {
    #[cfg(feature = "testkit")]
    fn strike(&self, blow: Blow);
}

impl<M: Mail> Mailbox for Recipient<Letter<M>> {
    #[cfg(feature = "testkit")]
    fn strike(&self, blow: Blow) {
        self.do_send(Letter::Blow(blow));
    }
}

/// Each name's holder, and its mailbox.
pub(super) type Mailboxes = Arc<DashMap<Arc<str>, (u64, Box<dyn Mailbox>)>>;

/// Finds actors by name. A message to a name that nobody has is lost.
#[derive(Default)]
pub(crate) struct Transport {
    pub(super) mailboxes: Mailboxes,
    #[cfg(feature = "testkit")]
    pub(super) tap: Option<Tap>,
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

    pub(super) fn post<M: Mail>(&self, to: &Address<M>, letter: Letter<M>) {
        if let Some(entry) = self.mailboxes.get(&to.name)
            && let Some(mailbox) = (&*entry.1 as &dyn Any).downcast_ref::<Recipient<Letter<M>>>()
        {
            // Mailboxes bound nothing. Blocks are bounded by credits, and other messages by their senders' ticks.
            mailbox.do_send(letter);
        }
    }
}
