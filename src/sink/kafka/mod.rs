//! `kafka://`.
