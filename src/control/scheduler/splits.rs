//! Which tables the Scheduler may split or merge, from what became of them before.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::traffic::{Feed, Flow, Rates};
use crate::actor::Time;
use crate::change::{Span, TableId};
use crate::protocol::{Plan, RunId};

const ALL_HASHES: u64 = 1 << 32;
/// No part is cut smaller than this. It ends the splitting of a table whose traffic is all in one key.
const LEAST_HASHES: u64 = ALL_HASHES / 64;
const FIRST_BAN: Duration = Duration::from_secs(600);
const LONGEST_BAN: Duration = Duration::from_secs(24 * 3600);
/// A table that was in no sample for this long is forgotten.
const MEMORY: Duration = LONGEST_BAN.saturating_mul(2);

#[derive(Default)]
struct History {
    cut: Option<Cut>,
    /// When it last had to be merged, and for how long it then stays whole.
    ban: Option<(Time, Duration)>,
    seen: Time,
}

enum Cut {
    ByHost,
    /// With its traffic at the time, and the windows in a row in which it has been cool since.
    ByScheduler {
        rate: f64,
        cool: u32,
    },
}

/// A split table that has cooled.
pub(super) struct Cooled<'a> {
    pub table: TableId,
    pub parts: Vec<&'a Flow>,
    pub rates: Rates,
    pub limit: f64,
}

#[derive(Default)]
pub(super) struct Splits(BTreeMap<(Arc<str>, TableId), History>);

impl Splits {
    /// The most parts that the Scheduler may cut a span into; below 2, it may not.
    pub fn most_parts(&self, plan: &Plan, flow: &Flow, now: Time) -> usize {
        let Some(table) =
            table(&flow.span).filter(|_| plan.may_split && flow.keyed && !plan.is_indivisible(&flow.span))
        else {
            return 0;
        };
        let is_barred = self.0.get(&(plan.run.changefeed.clone(), table)).is_some_and(|history| {
            let is_hosts = matches!(history.cut, Some(Cut::ByHost)) && hashes(&flow.span) < ALL_HASHES;
            is_hosts || history.ban.is_some_and(|(since, length)| now < since + length)
        });
        if is_barred { 0 } else { (hashes(&flow.span) / LEAST_HASHES) as usize }
    }

    pub fn split_by_scheduler(&mut self, run: &RunId, flow: &Flow, now: Time) {
        if let Some(history) = self.history(run, &flow.span, now).filter(|_| hashes(&flow.span) == ALL_HASHES) {
            history.cut = Some(Cut::ByScheduler { rate: flow.rates.mean(), cool: 0 });
        }
    }

    pub fn split_by_host(&mut self, run: &RunId, span: &Span, now: Time) {
        if let Some(history) = self.history(run, span, now) {
            history.cut = Some(Cut::ByHost);
        }
    }

    /// The span's table has to be merged. What made it so is likely to come again, and stops the table each time.
    pub fn ban(&mut self, run: &RunId, span: &Span, now: Time) {
        let Some(history) = self.history(run, span, now) else { return };
        let length = match history.ban {
            Some((since, length)) if now < since + length => length,
            Some((_, length)) => (length * 2).min(LONGEST_BAN),
            None => FIRST_BAN,
        };
        history.ban = Some((now, length));
    }

    /// Takes in a new window. Gives the tables that the Scheduler split, and that have since stayed at or below half
    /// of what made it do so for `balance-score-threshold` windows.
    pub fn observe<'a>(&mut self, feed: &'a Feed, now: Time) -> Vec<Cooled<'a>> {
        let mut tables = BTreeMap::<_, Vec<_>>::new();
        for flow in feed.flows.values().filter(|flow| flow.current) {
            if let Some(table) = table(&flow.span) {
                tables.entry(table).or_default().push(flow);
            }
        }
        let settings = &feed.plan.scheduling;
        let cooled = tables.into_iter().filter_map(|(table, parts)| {
            let history = self.0.get_mut(&(feed.plan.run.changefeed.clone(), table))?;
            history.seen = now;
            let Some(Cut::ByScheduler { rate, cool }) = &mut history.cut else { return None };
            let limit = settings.split_threshold().map_or(*rate, |threshold| threshold.min(*rate)) / 2.0;
            let rates = parts.iter().fold(Rates::default(), |sum, part| sum + part.rates);
            let has_all = parts.len() > 1 && parts.iter().map(|part| hashes(&part.span)).sum::<u64>() == ALL_HASHES;
            *cool = if has_all && rates.most() <= limit { cool.saturating_add(1) } else { 0 };
            (*cool >= settings.balance_score_threshold).then_some(Cooled { table, parts, rates, limit })
        });
        cooled.collect()
    }

    pub fn expire(&mut self, now: Time) {
        self.0.retain(|_, history| now < history.seen + MEMORY);
    }

    fn history(&mut self, run: &RunId, span: &Span, now: Time) -> Option<&mut History> {
        let history = self.0.entry((run.changefeed.clone(), table(span)?)).or_default();
        history.seen = now;
        Some(history)
    }
}

fn table(span: &Span) -> Option<TableId> {
    match span.tables[..] {
        [(table, _)] => Some(table),
        _ => None,
    }
}

fn hashes(span: &Span) -> u64 {
    u64::from(span.hashes.end().saturating_sub(*span.hashes.start())) + 1
}
