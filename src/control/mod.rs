//! The control plane: the Coordinator and what it stores, the Scheduler, and each changefeed's Maintainer and Moves.

mod admission;
mod births;
mod board;
mod catalog;
mod checkpoints;
mod choice;
mod coordinator;
mod copies;
mod data_dir;
mod description;
mod editions;
#[cfg(feature = "postgres")]
mod election;
mod events;
mod explanation;
mod fit;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod glimpse;
mod history;
mod ledger;
mod maintainer;
#[cfg(feature = "postgres")]
mod mandate;
mod members;
mod mover;
mod ownership;
mod parking;
mod preflight;
mod publishing;
mod recovery;
mod requests;
mod retention;
mod roster;
mod runs;
mod scheduler;
mod schemas;
mod skips;
mod sources;
mod status;
mod survey;
mod tending;
mod transfer;
mod transfers;
mod wishes;

pub(crate) use board::Board;
pub use board::SpanStatus;
pub(crate) use coordinator::{Authority, Coordinator, Hub, Services};
pub(crate) use data_dir::{DataDir, Lock};
pub use description::Description;
#[cfg(feature = "postgres")]
pub(crate) use election::{Election, Standing};
pub use events::{ControlEvent, ControlEventKind, ControlEvents};
pub use explanation::Explanation;
#[cfg(any(feature = "postgres", feature = "mysql"))]
pub(crate) use glimpse::Glimpse;
pub use history::Sample;
pub(crate) use ledger::{Metadata, VolatileMetadata};
#[cfg(feature = "postgres")]
pub(crate) use mandate::Mandate;
pub(crate) use members::MAX_NODES;
#[cfg(feature = "testkit")]
pub(crate) use scheduler::overload;
pub(crate) use scheduler::{Gate, Scheduler};
pub use skips::Skip;
pub use status::{CopyProgress, Fault, Response, State, Status};
pub(crate) use wishes::{Subject, Wish};
