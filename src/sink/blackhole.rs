//! `blackhole://`.
