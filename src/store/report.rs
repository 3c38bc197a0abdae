//! What a store tells the Scheduler: the node's load over all changefeeds, and each span's traffic.

use super::Store;
use super::gauge::rate;
use super::intake::{Intake, Room};
use super::subscription::Subscription;
use crate::actor::Time;
use crate::change::Watermark;
use crate::protocol::{Flow, Mode, NodeStatus, SpanTraffic, SubscriptionStatus, ToScheduler};

impl Subscription {
    fn status(&self) -> SubscriptionStatus {
        let (second, writing) = (self.gauge.total(), self.intakes.values().filter(|intake| intake.feeds_writers()));
        let resolved = writing.map(Intake::watermark).min_by_key(|it| (it.position, it.time_micros));
        SubscriptionStatus {
            changefeed: self.plan.run.changefeed.to_string(),
            spans: self.spans.len(),
            input_rate: second.input_rate(),
            output_rate: second.output_rate(),
            backlog_bytes: self.intakes.values().map(Intake::backlog).sum(),
            resolved: resolved.map(|it| it.position),
            resolved_time: resolved.and_then(Watermark::time),
        }
    }
}

impl Store {
    pub(super) fn load(&mut self, now: Time) -> NodeStatus {
        let (second, period) = (self.gauge.total(), now.saturating_sub(std::mem::replace(&mut self.reported, now)));
        let mut catch_ups = Vec::new();
        for subscription in self.subscriptions.values_mut().filter(|it| it.flow != Flow::Paused) {
            catch_ups.extend(subscription.report_copies(period));
            let Subscription { plan, intakes, .. } = subscription;
            catch_ups.extend(intakes.values_mut().filter_map(|intake| intake.report(&plan.run.changefeed, period)));
        }
        let changefeeds = |test: &dyn Fn(&Subscription) -> bool| {
            self.subscriptions.values().filter(|s| test(s)).map(|s| s.plan.run.changefeed.to_string()).collect()
        };
        NodeStatus {
            spans: self.subscriptions.values().map(|subscription| subscription.spans.len()).sum(),
            subscriptions: self.subscriptions.values().map(Subscription::status).collect(),
            runs: self.subscriptions.values().map(|subscription| subscription.plan.run.clone()).collect(),
            input_rate: second.input_rate(),
            output_rate: second.output_rate(),
            utilization: second.utilization(),
            memory_bytes: self.terms.memory.used(),
            memory_budget: self.terms.memory.limit(),
            write_backlog_bytes: self.spilling.iter().map(|spill| spill.bytes.len()).sum(),
            disk_bytes: self.disk.bytes().used(),
            // A disk that is merely full rests for one tick at a time.
            disk_failing: self.disk_rest > 1,
            initializing: self.intakes().filter(|intake| intake.is_initializing()).count(),
            catch_ups,
            detached: changefeeds(&|s| {
                s.flow != Flow::Paused && s.intakes.values().any(|intake| matches!(intake.room(), Room::Detached(_)))
            }),
            sink_latency: second.sink_latency,
            sink_errors: changefeeds(&|subscription| subscription.sink_failing),
            ..NodeStatus::idle(self.terms.node)
        }
    }

    /// The sample, if an interval has just ended.
    pub(super) fn traffic(&mut self, now: Time) -> Option<ToScheduler> {
        let number = |time: Time| (time.as_nanos() / self.sample_interval.as_nanos().max(1)) as u64;
        let sample = Some(number(now)).filter(|sample| *sample > number(self.sampled))?;
        let (period, mut spans) = (now.saturating_sub(std::mem::replace(&mut self.sampled, now)), Vec::new());
        for subscription in self.subscriptions.values_mut() {
            let mut traffic = std::mem::take(&mut subscription.tally.traffic);
            subscription.parts.iter().for_each(|part| _ = traffic.entry(*part).or_default());
            for (span, (bytes, keyless)) in traffic {
                if let Some(state) = subscription.spans.get(&span).filter(|state| state.duty.mode != Mode::Standby) {
                    let (plan, span) = (subscription.plan.clone(), state.duty.span.clone());
                    spans.push(SpanTraffic { plan, span, rate: rate(bytes, period), keyed: !keyless });
                }
            }
        }
        Some(ToScheduler::Traffic { node: self.terms.node, sample, spans })
    }
}
