//! What every actor stands on: its environment, supervision, the transport, and the few cells that threads share.

mod backoff;
mod blocking;
mod budget;
mod clock;
mod env;
mod fence;
mod meter;
#[cfg(test)]
mod models;
mod prefix;
mod supervisor;
mod sync;
#[cfg(feature = "testkit")]
mod tap;
mod tenure;
mod transport;

pub(crate) use backoff::Backoff;
pub(crate) use blocking::Blocking;
pub(crate) use budget::{Budget, Permit};
pub(crate) use clock::{Clock, Time};
pub(crate) use env::Env;
pub(crate) use fence::Fence;
pub(crate) use prefix::{AckedPrefix, Outcome, Ticket};
pub(crate) use supervisor::{Caller, Child, Cx, Role, Task, contain, guard, within};
#[cfg(feature = "testkit")]
pub(crate) use tap::{Actors, Blow};
#[cfg(feature = "testkit")]
pub use tap::{Fate, Sent};
pub(crate) use tenure::Tenure;
pub(crate) use transport::{Address, Mail, Transport};
