//! `blackhole://`: encodes each change's key and message, and drops them. It measures everything but a target.

use async_trait::async_trait;
use parking_lot::Mutex;

use super::stdout::local_encoder;
use super::{Batch, Sink, SinkContext};
use crate::codec::Encoder;
use crate::config::Ordering;
use crate::error::Result;

pub(crate) fn sink(context: &SinkContext) -> Result<impl Sink + use<>> {
    Ok(Blackhole(Mutex::new((local_encoder(context)?, Vec::new()))))
}

struct Blackhole(Mutex<(Encoder, Vec<u8>)>);

#[async_trait]
impl Sink for Blackhole {
    async fn write(&self, batch: Batch) -> Result<()> {
        let (encoder, buffer) = &mut *self.0.lock();
        encoder.start_batch();
        for change in batch.changes() {
            encoder.key(change, false, buffer);
            encoder.value(change, buffer);
            Encoder::recycle(std::hint::black_box(buffer));
        }
        batch.ack();
        Ok(())
    }

    fn ordering(&self) -> Ordering {
        Ordering::Table
    }
}
