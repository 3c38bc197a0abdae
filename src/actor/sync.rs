//! The one door to shared memory for the cells. The loom models compile the same cells against loom's twins.

pub(super) use std::sync::{Arc, atomic};

pub(super) use parking_lot::Mutex;
