//! What the handles share with the actors, and what outlives those when a replica ceases to be the active one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;

use super::{Inner, Runtime, ask};
use crate::actor::{Caller, Clock};
use crate::config::Request;
use crate::control::{Board, Coordinator};
use crate::error::{Class, Error, ErrorKind, Result};
use crate::sink::stream::StreamSink;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A call of `create` or `subscribe`.
#[derive(Clone)]
pub(super) struct Order {
    pub request: Request,
    pub stream: Option<Arc<StreamSink>>,
}

#[derive(Default)]
pub(super) struct Seat {
    /// None while this replica stands by.
    pub coordinator: Option<Caller<Coordinator>>,
    /// What it knows of the active one meanwhile.
    pub news: String,
    /// The orders that wait until it is active.
    pub deferred: Vec<Arc<Order>>,
    /// The changefeeds that the host has asked for, and the subscriptions that were running when the last term ended.
    pub ordered: BTreeSet<String>,
    pub streams: Vec<(String, Arc<StreamSink>)>,
}

impl Seat {
    pub fn coordinator(&self) -> Result<&Caller<Coordinator>> {
        self.coordinator.as_ref().ok_or_else(|| {
            Error::new(ErrorKind::Standby, format!("this replica stands by: {}", self.news), "ask the active one")
        })
    }
}

/// The actors' side of a runtime.
#[derive(Clone)]
pub(crate) struct Wings {
    pub(super) board: Arc<Board>,
    pub(super) seat: watch::Sender<Seat>,
    closing: watch::Receiver<bool>,
    closed: watch::Sender<Option<Result<()>>>,
}

impl Wings {
    pub fn new(id: String, clock: Clock) -> (Runtime, Self) {
        let ((closing, asked), (done, closed)) = (watch::channel(false), watch::channel(None));
        let wings =
            Self { board: Arc::new(Board::new(clock)), seat: watch::Sender::default(), closing: asked, closed: done };
        (Runtime(Arc::new(Inner { id, seat: wings.seat.clone(), board: wings.board.clone(), closing, closed })), wings)
    }

    /// Waits until a handle asks for the shutdown, or the last one is dropped.
    pub(super) async fn closing(&self) {
        let _ = self.closing.clone().wait_for(|closing| *closing).await;
    }

    /// Tells the handles how the shutdown went, and ends the subscriptions that were waiting.
    pub fn close(&self, outcome: Result<()>) {
        let seat = self.seat.borrow();
        let deferred = seat.deferred.iter().filter_map(|order| order.stream.as_ref());
        seat.streams.iter().map(|(_, stream)| stream).chain(deferred).for_each(|stream| stream.end(None));
        self.closed.send_replace(Some(outcome));
    }

    /// Gives the Coordinator the orders that have waited for it. Each stays until it has succeeded or failed for good.
    pub(super) async fn carry_out_deferred(&self, coordinator: &Caller<Coordinator>) {
        let carry_out = async |order: Arc<Order>| {
            while order.stream.as_ref().is_none_or(|stream| !stream.has_ended()) {
                let Order { request, stream } = Order::clone(&order);
                let Err(error) = ask(coordinator, async move |hub| hub.create(request, stream).await).await else {
                    break;
                };
                tracing::error!(changefeed = order.request.definition.id, %error, "cannot be started after the takeover");
                if error.class() == Class::Halt {
                    order.stream.iter().for_each(|stream| stream.end(Some(error.clone())));
                    break;
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            self.seat.send_modify(|seat| seat.deferred.retain(|other| !Arc::ptr_eq(other, &order)));
        };
        let deferred = self.seat.borrow().deferred.clone();
        join_all(deferred.into_iter().map(carry_out)).await;
    }
}

impl Runtime {
    /// Has the changefeed created, or keeps the order for later if this replica stands by.
    pub(super) async fn order(&self, order: Order) -> Result<()> {
        let mut answer = None;
        self.0.seat.send_modify(|seat| {
            let id = order.request.definition.id.clone();
            match seat.coordinator() {
                Ok(coordinator) => {
                    answer = Some(ask(coordinator, async move |hub| hub.create(order.request, order.stream).await))
                }
                Err(_) => {
                    let is_replaced = |it: &Order| {
                        it.stream.as_ref().map_or(it.request.definition.id == id, |stream| stream.has_ended())
                    };
                    seat.deferred.retain(|it| !is_replaced(it));
                    seat.deferred.push(Arc::new(order));
                }
            }
            seat.ordered.insert(id);
        });
        match answer {
            Some(answer) => answer.await,
            None if *self.0.closing.borrow() => Err(super::interrupted()),
            None => Ok(()),
        }
    }

    /// Fails while this replica stands by, and says which one is active. One without a
    /// [`metadata_uri`](crate::Builder::metadata_uri) never does.
    pub fn check_active(&self) -> Result<()> {
        self.0.seat.borrow().coordinator().map(drop)
    }

    /// Waits until this replica is the active one. It fails if the runtime shuts down first.
    pub async fn activated(&self) -> Result<()> {
        let (mut seat, mut closed) = (self.0.seat.subscribe(), self.0.closed.clone());
        tokio::select! {
            biased;
            _ = closed.wait_for(Option::is_some) => Err(super::interrupted()),
            _ = seat.wait_for(|seat| seat.coordinator.is_some()) => Ok(()),
        }
    }
}
