//! The control plane: the Coordinator and what it stores, the Scheduler, and each changefeed's Maintainer.

mod admission;
mod catalog;
mod checkpoints;
mod coordinator;
mod data_dir;
mod ledger;
mod maintainer;
mod ownership;
mod requests;
mod runs;
mod scheduler;
mod sources;
mod status;

pub(crate) use coordinator::{Authority, Coordinator, Hub, Services};
pub(crate) use data_dir::{DataDir, Lock};
pub(crate) use ledger::{Metadata, VolatileMetadata};
pub(crate) use scheduler::Scheduler;
pub(crate) use status::Board;
pub use status::{State, Status};
