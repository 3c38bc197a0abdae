//! Where the testkit sees every message and decides its fate, and where it strikes actors.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use tokio::sync::oneshot;

use super::transport::{Address, Letter, Mail, Mailboxes, Transport};

pub(super) struct Tap {
    judge: Box<dyn Fn(&Sent<'_>) -> Fate + Send + Sync>,
    /// Whether what crosses between nodes is rebuilt from its JSON, as a network would.
    rebuilds: bool,
}

trait Message: Any {
    fn write_json(&self, out: &mut dyn io::Write);
}

impl<M: Mail> Message for M {
    fn write_json(&self, out: &mut dyn io::Write) {
        let _ = serde_json::to_writer(out, self);
    }
}

/// A message on its way.
pub struct Sent<'a> {
    /// The sender's name, such as `maintainer/orders/3`.
    pub from: &'a str,
    /// The receiver's name.
    pub to: &'a str,
    /// Whether it stays within a node. Such a message cannot be dropped, delayed or repeated.
    pub local: bool,
    mail: &'a dyn Message,
}

impl Sent<'_> {
    /// What kind of message it is, such as `Heartbeat`.
    pub fn kind(&self) -> String {
        // The JSON begins with the variant's name, and writing ends when the buffer is full.
        let mut head = [0; 24];
        self.mail.write_json(&mut &mut head[..]);
        String::from_utf8_lossy(head.split(|byte| *byte == b'"').nth(1).unwrap_or_default()).into_owned()
    }

    /// The whole message.
    pub fn json(&self) -> String {
        let mut json = Vec::new();
        self.mail.write_json(&mut json);
        String::from_utf8(json).unwrap_or_default()
    }

    pub(crate) fn mail<M: Mail>(&self) -> Option<&M> {
        (self.mail as &dyn Any).downcast_ref()
    }
}

impl fmt::Debug for Sent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} > {} {}", self.from, self.to, self.kind())
    }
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

/// What can be done to an actor. One that lasts ends when the channel's sender is dropped.
pub(crate) enum Blow {
    Panic,
    /// It handles no mail, tick or task, and keeps its state.
    Freeze(oneshot::Receiver<()>),
    /// It loses its state and its mail, and starts anew at the end.
    Kill(oneshot::Receiver<()>),
}

/// The actors on a tapped transport.
#[derive(Clone, Default)]
pub(crate) struct Actors(Mailboxes);

impl Actors {
    /// The names that `wanted` accepts, in order, each with a number that tells its holder from others.
    pub fn find(&self, wanted: impl Fn(&str) -> bool) -> Vec<(Arc<str>, u64)> {
        let found = self.0.iter().filter(|entry| wanted(entry.key()));
        let mut found: Vec<_> = found.map(|entry| (entry.key().clone(), entry.0)).collect();
        found.sort();
        found
    }

    pub fn strike(&self, name: &str, blow: Blow) {
        if let Some(entry) = self.0.get(name) {
            entry.1.strike(blow);
        }
    }

    /// A transport between them that asks `judge` about every message.
    pub fn tapped(&self, rebuilds: bool, judge: impl Fn(&Sent<'_>) -> Fate + Send + Sync + 'static) -> Transport {
        Transport { mailboxes: self.0.clone(), tap: Some(Tap { judge: Box::new(judge), rebuilds }) }
    }
}

/// The message as it would come out of a network. One that does not survive that shows as its receiver's panic.
fn rebuilt<M: Mail>(mail: &M) -> Letter<M> {
    let copy = serde_json::to_vec(mail).and_then(|json| serde_json::from_slice(&json));
    copy.map_or(Letter::Blow(Blow::Panic), Letter::Mail)
}

impl Transport {
    pub(super) fn send_through<M: Mail>(&self, tap: &Tap, from: &str, to: &Address<M>, mail: M) {
        let local = mail.is_local();
        let fate = (tap.judge)(&Sent { from, to: to.name(), local, mail: &mail });
        let letter = |mail| if tap.rebuilds { rebuilt(&mail) } else { Letter::Mail(mail) };
        match fate {
            Fate::Panic => self.post(to, Letter::Blow(Blow::Panic)),
            _ if local => self.post(to, Letter::Mail(mail)),
            Fate::Deliver => self.post(to, letter(mail)),
            Fate::Drop => {}
            Fate::Delay(delay) => self.post_after(delay, to, letter(mail)),
            Fate::Repeat(delay) => {
                self.post_after(delay, to, rebuilt(&mail));
                self.post(to, letter(mail));
            }
        }
    }

    fn post_after<M: Mail>(&self, delay: Duration, to: &Address<M>, letter: Letter<M>) {
        // A role that is dropped with its thread may still send.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (wire, to) = (Self { mailboxes: self.mailboxes.clone(), tap: None }, to.clone());
        runtime.spawn(async move {
            tokio::time::sleep(delay).await;
            wire.post(&to, letter);
        });
    }
}
