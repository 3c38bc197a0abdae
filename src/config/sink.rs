//! The `[sink]` settings that the built-in sinks read themselves. They are stored with the changefeed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SinkOptions {}
