//! Rows as serde types.
