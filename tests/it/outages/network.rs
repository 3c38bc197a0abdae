//! The network between the nodes and the broker: a proxy that tells the nodes apart by their `client.id`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tidemill::NodeId;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::wire::{self, PRODUCE, Request};
use crate::support::broker::Broker;
use crate::support::proxy::Proxy;

/// What becomes of one node's traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Path {
    #[default]
    Open,
    /// Its connections are closed, and so is each new one at its first request.
    Refused,
    /// Nothing passes in either direction. What was sent arrives once the path opens, even if its sender has gone.
    BlackHole,
    /// Open, until a produce request makes it a black hole.
    Trap,
}

#[derive(Default)]
struct Conditions {
    paths: BTreeMap<NodeId, Path>,
    cuts: u64,
}

impl Conditions {
    fn path(&self, node: Option<NodeId>) -> Path {
        node.and_then(|node| self.paths.get(&node).copied()).unwrap_or_default()
    }
}

#[derive(Default)]
struct Shared {
    conditions: watch::Sender<Conditions>,
    seen: Mutex<Seen>,
}

/// What the network has carried.
#[derive(Clone, Default)]
pub struct Seen {
    pub connections_cut: usize,
    /// Produce requests that have sprung a trap, and how many of those the broker has answered since.
    pub trapped: usize,
    pub trapped_answered: usize,
    pub transactional_ids: BTreeSet<String>,
}

pub struct Network {
    proxy: Proxy,
    shared: Arc<Shared>,
}

impl Network {
    pub fn before(broker: &Broker) -> Self {
        let shared = Arc::<Shared>::default();
        let relayed = shared.clone();
        let relay = move |client, server| relay(relayed.clone(), client, server);
        Self { proxy: Proxy::start(broker.front.try_clone().unwrap(), &broker.behind_proxy, relay), shared }
    }

    pub fn address(&self) -> &str {
        &self.proxy.address
    }

    pub fn set(&self, node: NodeId, path: Path) {
        self.shared.set(node, path);
    }

    /// Closes every connection, whatever is on its way.
    pub fn cut(&self) {
        self.shared.conditions.send_modify(|conditions| conditions.cuts += 1);
    }

    pub fn seen(&self) -> Seen {
        self.shared.seen.lock().clone()
    }
}

impl Shared {
    fn set(&self, node: NodeId, path: Path) {
        self.conditions.send_modify(|conditions| _ = conditions.paths.insert(node, path));
    }

    async fn until(&self, holds: impl Fn(&Conditions) -> bool) {
        self.conditions.subscribe().wait_for(holds).await.unwrap();
    }
}

async fn relay(shared: Arc<Shared>, mut client: TcpStream, mut server: TcpStream) -> io::Result<()> {
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let cuts = shared.conditions.borrow().cuts;
    let mut frame = wire::read_frame(&mut from_client).await?;
    let node = Request::parse(&frame).client.rsplit_once("-n").and_then(|(_, number)| number.parse().ok()).map(NodeId);
    let passable = || shared.until(move |conditions| conditions.path(node) != Path::BlackHole);
    let trapped = Mutex::new(None);

    let requests = async {
        loop {
            let request = Request::parse(&frame);
            let path = shared.conditions.borrow().path(node);
            if let (Path::Trap, PRODUCE, Some(node)) = (path, request.api, node) {
                shared.set(node, Path::BlackHole);
                *trapped.lock() = Some(request.number);
                shared.seen.lock().trapped += 1;
            }
            shared.seen.lock().transactional_ids.extend(request.ends);
            passable().await;
            to_server.write_all(&frame).await?;
            match wire::read_frame(&mut from_client).await {
                Ok(next) => frame = next,
                // The broker would drop a request whose connection closes before it is answered.
                Err(_) if trapped.lock().is_some() => std::future::pending().await,
                Err(error) => return Err(error),
            }
        }
    };
    let responses = async {
        loop {
            let frame = wire::read_frame(&mut from_server).await?;
            shared.seen.lock().trapped_answered += usize::from(*trapped.lock() == Some(wire::answered(&frame)));
            passable().await;
            // That the client has gone is for the other direction to find, after its last request.
            to_client.write_all(&frame).await.ok();
        }
    };
    let ended = tokio::select! {
        biased;
        () = shared.until(|conditions| conditions.cuts != cuts || conditions.path(node) == Path::Refused) => {
            shared.seen.lock().connections_cut += 1;
            Ok(())
        }
        ended = requests => ended,
        ended = responses => ended,
    };
    passable().await;
    ended
}
