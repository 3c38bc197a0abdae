//! What every actor stands on: supervision, the transport, and the few cells that threads share.

mod budget;
mod prefix;
mod sync;

pub(crate) use budget::{Budget, Permit};
pub(crate) use prefix::{AckedPrefix, Outcome, Ticket};
