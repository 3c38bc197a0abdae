//! `stdout://`.
