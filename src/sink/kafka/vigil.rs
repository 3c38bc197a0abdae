//! Notices a client that will never reach a broker again.
//!
//! A cluster whose only broker has been paused lists no brokers for a moment. librdkafka then forgets them all, with
//! the bootstrap addresses, and reports nothing. Only a new client can tell that from brokers that are down.

use std::time::{Duration, Instant};

use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::{BaseProducer, Producer as _};

use super::cluster::SLICE;
use super::faults;
use super::reports::Reports;
use super::settings::Settings;

/// How long a wait goes on before each look.
const INTERVAL: Duration = Duration::from_millis(300);
/// Long enough for a client to connect, if it still knows where to.
const CONNECT: Duration = Duration::from_millis(300);

/// It lasts as long as one wait.
pub(super) struct Vigil<'a> {
    settings: &'a Settings,
    client: &'a Client<Reports>,
    looked: Instant,
}

impl<'a> Vigil<'a> {
    pub fn new(settings: &'a Settings, client: &'a Client<Reports>) -> Self {
        Self { settings, client, looked: Instant::now() }
    }

    /// Whether the client has no connection although a new one gets an answer. A look also renews its list of brokers.
    pub fn is_stranded(&mut self) -> bool {
        if self.looked.elapsed() < INTERVAL {
            return false;
        }
        let is_cut_off = |timeout| self.look_up(self.client, timeout) == Err(Code::BrokerTransportFailure);
        let is_stranded = is_cut_off(SLICE) && self.brokers_answer() && is_cut_off(CONNECT);
        self.looked = Instant::now();
        is_stranded
    }

    fn brokers_answer(&self) -> bool {
        let fresh = self.settings.client_config().create_with_context(Reports::default());
        fresh.is_ok_and(|fresh: BaseProducer<Reports>| self.look_up(fresh.client(), CONNECT).is_ok())
    }

    fn look_up(&self, client: &Client<Reports>, timeout: Duration) -> Result<(), Code> {
        let metadata = client.fetch_metadata(Some(&self.settings.any_topic()), timeout);
        metadata.map(drop).map_err(|error| faults::code(&error))
    }
}
