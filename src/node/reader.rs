//! The Reader actor: it owns a source's streams, and reads them when its [`Fanout`] says so.
//!
//! After a restart it knows nobody. The stores' next probes find that out, and they subscribe again from their cursors.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::fanout::{Effect, Fanout, StreamId};
use crate::actor::{Cx, Env, Role, Task, contain, within};
use crate::change::Watermark;
use crate::protocol::{CALL_LIMIT, TICK, ToReader};
use crate::source::{self, ChangeStream, ReadRequest, Source};

pub(crate) struct Reader {
    source: Arc<dyn Source>,
    identity: Arc<str>,
    fanout: Fanout,
    streams: BTreeMap<StreamId, Connection>,
    effects: Vec<Effect>,
}

enum Connection {
    Idle(Box<dyn ChangeStream>),
    Pulling { _task: Task },
}

impl Reader {
    pub fn new(env: &Env, source: Arc<dyn Source>, identity: Arc<str>, tail_bytes: usize) -> Self {
        let fanout = Fanout::new(tail_bytes, env.random());
        Self { source, identity, fanout, streams: BTreeMap::new(), effects: Vec::new() }
    }

    fn carry_out(&mut self, cx: &mut Cx<'_, Self>) {
        let mut effects = std::mem::take(&mut self.effects);
        for effect in effects.drain(..) {
            match effect {
                Effect::Send(store, mail) => cx.send(&store, mail),
                Effect::Pull(id, after) => self.pull(id, after, cx),
                Effect::Close(id) => drop(self.streams.remove(&id)),
            }
        }
        self.effects = effects;
    }

    fn pull(&mut self, id: StreamId, after: Watermark, cx: &mut Cx<'_, Self>) {
        let (connection, source, identity) = (self.streams.remove(&id), self.source.clone(), self.identity.clone());
        let next = async move {
            // A stream that is always ready must not keep the thread to itself.
            tokio::task::consume_budget().await;
            let mut stream = match connection {
                Some(Connection::Idle(stream)) => stream,
                _ => {
                    let open = async {
                        source::verify(&*source, &identity).await?;
                        source.read(ReadRequest { after, catch_up: id != StreamId::Live }).await
                    };
                    within(CALL_LIMIT, "source", Box::pin(open)).await?
                }
            };
            Ok((stream.next().await?, stream))
        };
        let task = cx.spawn(contain("source", next), move |this, pulled, cx| {
            this.streams.remove(&id);
            let event = pulled.map(|(event, stream)| {
                this.streams.insert(id, Connection::Idle(stream));
                event
            });
            this.fanout.pulled(id, event, cx.now(), &mut this.effects);
            this.carry_out(cx);
        });
        self.streams.insert(id, Connection::Pulling { _task: task });
    }
}

impl Role for Reader {
    type Mail = ToReader;

    const TICK: Option<Duration> = Some(TICK);

    fn handle(&mut self, mail: ToReader, cx: &mut Cx<'_, Self>) {
        self.fanout.handle(mail, cx.now(), &mut self.effects);
        self.carry_out(cx);
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        self.fanout.tick(cx.now(), &mut self.effects);
        self.carry_out(cx);
    }
}
