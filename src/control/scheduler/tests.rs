//! The Planner among pretended nodes, which report once a second and carry out at once what it proposes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::outbox::Effect;
use super::planner::Planner;
use crate::actor::Time;
use crate::change::{Span, SpanId, TableId, TableName};
use crate::config::Scheduling;
use crate::control::ControlEventKind;
use crate::protocol::{
    Action, CatchUp, CatchUpStage, Member, MoveId, MoveRequest, NodeId, NodeStatus, Plan, Purpose, RunId, SourceId,
    SpanTraffic, ToMaintainer, ToScheduler,
};
use crate::sink::SinkContext;

const N1: NodeId = NodeId(1);
const N2: NodeId = NodeId(2);
const N3: NodeId = NodeId(3);

/// The default band, with a move at the first window that is outside it.
fn eager() -> Scheduling {
    Scheduling { balance_score_threshold: 1, min_balance_traffic: 0, ..Scheduling::default() }
}

fn plan(name: &str, may_split: bool, scheduling: Scheduling) -> Arc<Plan> {
    let sink = SinkContext::new("blackhole://".parse().unwrap(), name);
    let run = RunId { changefeed: name.into(), number: 1 };
    Arc::new(Plan {
        skipped: Vec::new(),
        roll: Arc::new(crate::protocol::Roll {
            born: Default::default(),
            tables: Default::default(),
            filter: crate::config::Filter::new(&[], false).unwrap(),
            refused: Vec::new(),
        }),
        is_polled: false,
        run,
        source: SourceId(1),
        source_uri: "memory://".parse().unwrap(),
        copies: Default::default(),
        catch_up_rate: None,
        sink,
        memory_quota: 0,
        target: None,
        may_split,
        indivisible: Default::default(),
        scheduling,
        retry_limit: Duration::MAX,
    })
}

struct Cluster {
    planner: Planner,
    /// The changefeed of the tables that are added, and of the questions that are asked.
    plan: Arc<Plan>,
    now: Time,
    last_id: u64,
    nodes: BTreeMap<NodeId, NodeStatus>,
    silent: Option<NodeId>,
    spans: BTreeMap<SpanId, (NodeId, SpanTraffic)>,
    /// While it is set, proposals are noted and not carried out.
    deaf: bool,
    moves: Vec<MoveRequest>,
    /// The reason of each choice and refusal.
    told: Vec<String>,
}

impl Cluster {
    /// A node for each list, with a table for each rate in it.
    fn new(plan: Arc<Plan>, rates: &[&[u64]]) -> Self {
        let nodes = (1..).map(NodeId).take(rates.len()).map(|id| (id, NodeStatus::idle(id))).collect();
        let (now, last_id, silent, spans, deaf, moves, told) = Default::default();
        let mut cluster =
            Self { planner: Planner::new(None), plan, now, last_id, nodes, silent, spans, deaf, moves, told };
        for (node, rates) in (1..).map(NodeId).zip(rates) {
            rates.iter().for_each(|rate| cluster.add_table(node, *rate));
        }
        cluster.report();
        cluster
    }

    fn whole(settings: Scheduling, rates: &[&[u64]]) -> Self {
        Self::new(plan("feed", false, settings), rates)
    }

    fn add_table(&mut self, node: NodeId, rate: u64) {
        let table = (TableId((self.last_id + 1) as _), TableName::new("app", "t"));
        let span = Arc::new(Span::whole(SpanId(0), vec![table]));
        self.add_like(&SpanTraffic { plan: self.plan.clone(), span, rate, keyed: true }, 0..=u32::MAX, node, rate);
    }

    fn add_like(&mut self, like: &SpanTraffic, hashes: RangeInclusive<u32>, node: NodeId, rate: u64) {
        self.last_id += 1;
        let span = Arc::new(Span { id: SpanId(self.last_id), tables: like.span.tables.clone(), hashes });
        self.spans.insert(span.id, (node, SpanTraffic { span, rate, ..like.clone() }));
    }

    fn node(&mut self, id: NodeId) -> &mut NodeStatus {
        self.nodes.get_mut(&id).unwrap()
    }

    fn set_rates(&mut self, rate: impl Fn(NodeId, &SpanTraffic) -> u64) {
        self.spans.values_mut().for_each(|(node, traffic)| traffic.rate = rate(*node, traffic));
    }

    fn loads(&self) -> Vec<u64> {
        let load = |id| self.spans.values().filter(|(node, _)| node == id).map(|(_, span)| span.rate).sum();
        self.nodes.keys().map(load).collect()
    }

    fn send(&mut self, mail: ToScheduler) -> Vec<Effect> {
        let last_id = &mut self.last_id;
        self.planner.handle(mail, self.now, &mut || {
            *last_id += 1;
            MoveId(*last_id)
        });
        self.collect()
    }

    fn collect(&mut self) -> Vec<Effect> {
        let effects = self.planner.out.take();
        for effect in &effects {
            match effect {
                Effect::Emit(ControlEventKind::Chosen { reason, .. } | ControlEventKind::Refused { reason, .. }) => {
                    assert!(reason.len() > 20, "{effect:?} has no reason");
                    self.told.push(reason.clone());
                }
                Effect::Tell(_, ToMaintainer::Move(request)) => {
                    assert!(self.told.contains(&format!("move {}: {}", request.id, request.reason)), "{request:?}");
                    self.moves.push(request.clone());
                }
                _ => {}
            }
        }
        effects
    }

    fn reporting(&self) -> Vec<NodeStatus> {
        self.nodes.values().filter(|status| Some(status.id) != self.silent).cloned().collect()
    }

    fn report(&mut self) {
        let members = self.nodes.values().map(|node| Member { node: node.id, draining: node.draining }).collect();
        self.send(ToScheduler::Members { version: self.now.as_secs(), members });
        self.reporting().into_iter().for_each(|status| drop(self.send(ToScheduler::Load(status))));
    }

    /// Takes this many samples, and says how many moves were proposed.
    fn run(&mut self, samples: usize) -> usize {
        let before = self.moves.len();
        for _ in 0..samples {
            self.now += Duration::from_secs(1);
            self.report();
            let known = self.moves.len();
            for NodeStatus { id, .. } in self.reporting() {
                let spans = self.spans.values().filter(|(node, _)| *node == id).map(|(_, span)| span.clone()).collect();
                self.send(ToScheduler::Traffic { node: id, sample: self.now.as_secs(), spans });
            }
            for index in (known..self.moves.len()).take(if self.deaf { 0 } else { usize::MAX }) {
                self.carry_out(self.moves[index].clone());
            }
            self.planner.tick(self.now);
            self.collect();
        }
        self.moves.len() - before
    }

    fn carry_out(&mut self, MoveRequest { id, action, to, .. }: MoveRequest) {
        match action {
            Action::Relocate { span } => self.spans.get_mut(&span).unwrap().0 = to[0],
            Action::Split { span, parts } => {
                let (_, old) = self.spans.remove(&span).unwrap();
                let (first, last) = (u64::from(*old.span.hashes.start()), u64::from(*old.span.hashes.end()));
                let edge = |part: u64| first + (last - first + 1) * part / parts as u64;
                assert_eq!(to.len(), parts);
                for (part, node) in (0..).zip(to) {
                    self.add_like(&old, edge(part) as u32..=(edge(part + 1) - 1) as u32, node, old.rate / parts as u64);
                }
            }
            Action::Merge { table } => {
                let parts = self.spans.extract_if(.., |_, (_, part)| part.span.tables[0].0 == table);
                let parts: Vec<_> = parts.map(|(_, (_, part))| part).collect();
                self.add_like(&parts[0], 0..=u32::MAX, to[0], parts.iter().map(|part| part.rate).sum());
            }
        }
        self.send(ToScheduler::Moved { id, done: true });
    }

    /// Asks for owners.
    fn place(&mut self, spans: &[u64], failed: Option<NodeId>) -> Vec<NodeId> {
        let (run, spans) = (self.plan.run.clone(), spans.iter().copied().map(SpanId).collect());
        let answer = self.send(ToScheduler::Place { run, request: self.now.as_secs(), spans, failed }).pop();
        let Some(Effect::Tell(_, ToMaintainer::Placement { nodes, .. })) = answer else { panic!("{answer:?}") };
        nodes
    }

    /// Asks for a destination, as the move with the span's number.
    fn route(&mut self, span: u64, purpose: Purpose) -> Result<Vec<NodeId>, String> {
        let (id, run, from) = (MoveId(span), self.plan.run.clone(), vec![(SpanId(span), self.spans[&SpanId(span)].0)]);
        let answer =
            self.send(ToScheduler::Route { id, run, attempt: 0, purpose, from, parts: 1, exclude: vec![] }).pop();
        let Some(Effect::Route { nodes, .. }) = answer else { panic!("{answer:?}") };
        nodes
    }

    #[track_caller]
    fn assert_told_once(&self, words: &str) {
        assert_eq!(self.told.iter().filter(|reason| reason.contains(words)).count(), 1, "{words}: {:#?}", self.told);
    }
}

/// Whether three samples of these loads, each in spans of 1, start a move.
fn balances(loads: [usize; 3], settings: Scheduling) -> bool {
    Cluster::whole(settings, &loads.map(|load| &[1; 200][..load])).run(3) > 0
}

#[test]
fn a_larger_minimum_balances_more_often() {
    let with = |min_traffic_percentage| Scheduling { min_traffic_percentage, ..eager() };
    assert!(!balances([85, 107, 108], with(0.8)));
    assert!(balances([85, 107, 108], with(0.9)));
    assert!(balances([80, 110, 110], with(0.8)) && !balances([81, 109, 110], with(0.8)), "the edge is outside");
}

#[test]
fn a_smaller_maximum_balances_more_often() {
    let with = |max_traffic_percentage| Scheduling { max_traffic_percentage, ..eager() };
    assert!(!balances([115, 93, 92], with(1.25)));
    assert!(balances([115, 93, 92], with(1.1)));
    assert!(balances([110, 95, 95], with(1.1)) && !balances([109, 96, 95], with(1.1)), "the edge is outside");
}

#[test]
fn slight_traffic_is_not_balanced() {
    let with = |min_balance_traffic| Scheduling { min_balance_traffic, ..eager() };
    assert!(balances([100, 0, 0], with(100)) && !balances([100, 0, 0], with(101)));
}

#[test]
fn an_imbalance_must_show_in_all_three_samples() {
    let mut cluster = Cluster::whole(eager(), &[&[10; 10], &[10; 10]]);
    let mut run = |first: u64, samples| {
        cluster.set_rates(|node, _| if node == N1 { first } else { 10 });
        cluster.run(samples)
    };
    assert_eq!([run(40, 2), run(13, 1), run(40, 2)], [0; 3]);
    assert!(run(40, 1) > 0);
}

#[test]
fn the_score_counts_windows_in_a_row() {
    let mut cluster = Cluster::whole(Scheduling { balance_score_threshold: 5, ..eager() }, &[&[10; 10], &[10; 10]]);
    let mut run = |first: u64, samples| {
        cluster.set_rates(|node, _| if node == N1 { first } else { 10 });
        cluster.run(samples)
    };
    // Six samples are four windows.
    assert_eq!([run(40, 6), run(10, 1), run(40, 6)], [0; 3]);
    assert!(run(40, 1) > 0);
}

#[test]
fn planning_converges_and_then_stays_still() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let nodes = random.usize(2..=5);
        let mut cluster = Cluster::whole(eager(), &vec![&[][..]; nodes]);
        for name in ["a", "b", "c"].into_iter().take(random.usize(1..=3)) {
            let write_key_threshold = if random.u8(..4) == 0 { 200_000 } else { 0 };
            cluster.plan = plan(name, random.bool(), Scheduling { write_key_threshold, ..eager() });
            for _ in 0..random.usize(1..12) {
                let (node, rate) = (random.usize(..nodes).min(random.usize(..nodes)), 1000 << random.u32(..10));
                cluster.add_table(NodeId((node + 1) as _), random.u64(rate..2 * rate));
            }
        }
        let squares = |cluster: &Cluster| cluster.loads().iter().map(|load| load.pow(2)).sum::<u64>();
        let before = squares(&cluster);
        assert!((0..20).any(|_| cluster.run(6) == 0), "seed {seed} never settles: {:#?}", cluster.moves);
        let is_hot = cluster.moves.iter().any(|request| request.reason.contains("write-key-threshold"));
        assert!(is_hot || squares(&cluster) <= before, "seed {seed} made it worse");

        // It is inside the band, or no span that matters would fit between the busiest node and the emptiest.
        let loads = cluster.loads();
        let (low, high) = (*loads.iter().min().unwrap(), *loads.iter().max().unwrap());
        let average = loads.iter().sum::<u64>() / nodes as u64;
        let helps = |(node, span): &(NodeId, SpanTraffic)| {
            loads[node.0 as usize - 1] == high && (average / 40..(high - low) * 3 / 4).contains(&span.rate)
        };
        let is_inside = low * 5 > average * 4 && high * 4 < average * 5;
        assert!(is_inside || !cluster.spans.values().any(helps), "seed {seed} stops at {loads:?}");
        assert_eq!(cluster.run(10), 0, "seed {seed} does not stay still: {:#?}", cluster.moves);
    }
}

#[test]
fn noise_moves_nothing_once_the_nodes_are_even() {
    let mut cluster = Cluster::whole(eager(), &[&[1000; 30], &[], &[]]);
    assert_eq!((cluster.run(3), cluster.run(1)), (20, 0), "{:?}", cluster.loads());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        cluster.spans.values_mut().for_each(|(_, span)| span.rate = random.u64(800..1200));
        assert_eq!(cluster.run(1), 0);
    }
}

#[test]
fn moves_in_flight_count_as_load_until_nothing_is_heard_of_them() {
    let mut cluster = Cluster::whole(Scheduling::default(), &[&[50, 50, 50], &[10], &[20]]);
    cluster.run(3);
    assert_eq!(cluster.route(1, Purpose::Drain), Ok(vec![N2]));
    assert_eq!(cluster.route(2, Purpose::Drain), Ok(vec![N3]));
    assert_eq!(cluster.route(1, Purpose::Drain), Ok(vec![N2]), "a repeat gets the same answer");
    cluster.run(6);
    assert_eq!(cluster.route(3, Purpose::Drain), Ok(vec![N2]));
    cluster.assert_told_once("move m3: n2 is among the least loaded of the fit nodes; it will have 1 span and 60 B/s");
}

#[test]
fn changefeeds_do_not_fill_the_same_gap_twice() {
    let mut cluster = Cluster::whole(eager(), &[&[10; 10], &[]]);
    cluster.plan = plan("other", false, eager());
    (0..10).for_each(|_| cluster.add_table(N1, 10));
    cluster.run(3);
    assert_eq!(cluster.loads(), [100, 100]);
}

#[test]
fn a_span_rests_after_its_move_came_to_nothing() {
    let mut cluster = Cluster::whole(eager(), &[&[50, 100], &[50]]);
    cluster.deaf = true;
    cluster.run(3);
    let id = cluster.moves[0].id;
    assert!(cluster.run(2) > 0 && cluster.moves.iter().all(|request| request.id == id), "it is only repeated");
    cluster.send(ToScheduler::Moved { id, done: false });
    cluster.deaf = false;
    assert_eq!((cluster.run(55), cluster.run(10)), (0, 1));
}

/// Makes n2 unfit, with the words that must say why.
type Flaw = (fn(&mut Cluster), &'static str);

const FLAWS: [Flaw; 11] = [
    (|c| c.node(N2).utilization = 0.85, "overloaded (its thread is 85% busy"),
    (|c| c.node(N2).write_backlog_bytes = 2048, "is used up, and 2.0 KiB wait for the disk"),
    (|c| c.node(N2).disk_failing = true, "writes to its disk fail"),
    (|c| c.node(N2).detached = vec!["other".to_owned()], "its store has no room for other"),
    (|c| c.node(N2).catch_ups = vec![catch_up(56_700)], "other is catching up from 15h 45m behind"),
    (|c| c.node(N2).initializing = 8, "8 subscriptions are initializing"),
    (|c| c.node(N2).sink_latency = Duration::from_secs(2), "a sink takes 2.0 s to acknowledge"),
    (|c| c.node(N2).sink_errors = vec!["feed".to_owned()], "failing to write to the sink of feed"),
    (|c| fail(c, N2), "after a failed move (it stalled)"),
    (|c| c.node(N2).draining = true, "draining"),
    (|c| c.silent = Some(N2), "silent (no report for"),
];

fn catch_up(seconds: u64) -> CatchUp {
    let (changefeed, behind) = ("other".to_owned(), Some(Duration::from_secs(seconds)));
    CatchUp { changefeed, spans: 1, stage: CatchUpStage::Reading, rate: 0, behind, offsets_left: 0 }
}

fn fail(cluster: &mut Cluster, node: NodeId) {
    cluster.send(ToScheduler::Failed { node, reason: "it stalled".to_owned() });
}

#[test]
fn one_gate_keeps_new_spans_failover_drain_and_balancing_off_an_unfit_node() {
    for (spoil, words) in FLAWS {
        let mut cluster = Cluster::whole(eager(), &[&[10; 12], &[], &[10; 2]]);
        spoil(&mut cluster);
        assert!(cluster.run(10) > 0 && cluster.loads()[1] == 0, "{words}: {:?}", cluster.loads());
        assert!(!cluster.place(&[101, 102, 103], None).contains(&N2), "{words}");
        assert_eq!(cluster.place(&[13], Some(N3)), [N1], "{words}");
        assert_eq!(cluster.route(14, Purpose::Drain), Ok(vec![N1]), "{words}");
        let is_told = cluster.told.iter().any(|told| told.starts_with("n2 is passed over") && told.contains(words));
        assert!(is_told || words == "draining", "{words}: {:#?}", cluster.told);
    }
}

#[test]
fn a_node_just_short_of_every_sign_is_fit() {
    let mut cluster = Cluster::whole(eager(), &[&[10; 2], &[]]);
    let node = cluster.node(N2);
    (node.utilization, node.initializing, node.sink_latency) = (0.84, 7, Duration::from_millis(1999));
    (node.memory_budget, node.memory_bytes, node.write_backlog_bytes) = (100, 99, 50);
    (node.catch_ups, node.sink_errors) = (vec![catch_up(60)], vec!["other".to_owned()]);
    assert_eq!((cluster.run(3), cluster.loads()), (1, vec![10, 10]));
}

#[test]
fn with_no_fit_node_optional_moves_wait_and_the_others_do_not() {
    for (spoil, words) in FLAWS {
        let mut cluster = Cluster::whole(eager(), &[&[10; 4], &[]]);
        spoil(&mut cluster);
        assert_eq!(cluster.run(10), 0, "{words}");
        for (span, purpose) in [(1, Purpose::Balance), (2, Purpose::Drain), (3, Purpose::Manual)] {
            let reason = cluster.route(span, purpose).unwrap_err();
            assert!(reason.starts_with("no node is fit: n2 is ") && reason.contains(words), "{words}: {reason}");
        }
        cluster.node(N1).disk_failing = true;
        cluster.run(1);
        assert!(cluster.route(4, Purpose::Required).is_ok(), "{words}");
    }
}

#[test]
fn an_unowned_span_goes_to_the_least_bad_node() {
    let mut cluster = Cluster::whole(eager(), &[&[][..]; 4]);
    cluster.silent = Some(N1);
    cluster.node(N2).draining = true;
    fail(&mut cluster, N3);
    cluster.node(NodeId(4)).utilization = 1.0;
    for (node, words) in [(4, "overloaded"), (3, "cooling down"), (2, "draining"), (1, "silent")] {
        cluster.run(4);
        assert_eq!(cluster.place(&[1], None), [NodeId(node)]);
        let reason = cluster.told.last().unwrap();
        assert!(reason.contains(&format!("n{node} is {words}")) && reason.contains("cannot wait"), "{reason}");
        cluster.nodes.remove(&NodeId(node));
    }
}

#[test]
fn the_idlest_node_gets_spans_only_once_its_overload_has_passed() {
    let mut cluster = Cluster::whole(eager(), &[&[10; 4], &[]]);
    cluster.node(N2).utilization = 1.0;
    assert_eq!(cluster.run(20), 0);
    cluster.assert_told_once("n2 delivers 0 B/s against an average of 20 B/s, but gets no spans: it is overloaded");
    cluster.node(N2).utilization = 0.0;
    assert_eq!((cluster.run(1), cluster.run(1)), (0, 2));
}

#[test]
fn a_cooldown_doubles_with_each_failure_that_has_its_own_cause() {
    let mut cluster = Cluster::whole(Scheduling::default(), &[&[1; 4], &[]]);
    for (span, seconds) in [(1, 30), (3, 60)] {
        (0..3).for_each(|_| fail(&mut cluster, N2));
        cluster.run(seconds - 1);
        assert!(cluster.route(span, Purpose::Drain).unwrap_err().contains("cooling down for 1 s more"));
        cluster.run(1);
        assert_eq!(cluster.route(span + 1, Purpose::Drain), Ok(vec![N2]));
    }
}

#[test]
fn a_drain_waits_for_a_fit_node() {
    let mut cluster = Cluster::whole(eager(), &[&[10], &[]]);
    let evacuates = |cluster: &mut Cluster| {
        cluster.run(3);
        cluster.planner.tick(cluster.now);
        cluster.collect().iter().any(|effect| matches!(effect, Effect::Tell(_, ToMaintainer::Evacuate(N1))))
    };
    cluster.node(N1).runs = vec![cluster.plan.run.clone()];
    (cluster.node(N1).draining, cluster.node(N2).disk_failing) = (true, true);
    assert!(!evacuates(&mut cluster));
    cluster.assert_told_once("the drain of n1 waits: no node is fit: n2 is overloaded");
    cluster.node(N2).disk_failing = false;
    assert!(evacuates(&mut cluster));
}

#[test]
fn new_spans_are_spread_by_count_and_a_failover_by_traffic() {
    let mut cluster = Cluster::whole(Scheduling::default(), &[&[], &[], &[]]);
    assert_eq!(cluster.place(&[1, 2], None), [N1, N2]);
    assert_eq!(cluster.place(&[1, 2], None), [N1, N2], "a repeat gets the same answer");
    assert_eq!(cluster.place(&[3, 4], None), [N3, N1], "spans count before they are reported");

    let mut cluster = Cluster::whole(Scheduling::default(), &[&[20, 20, 60], &[30], &[10]]);
    cluster.run(3);
    assert_eq!(cluster.place(&[1, 2, 3], Some(N1)), [N2, N2, N3]);
}

#[test]
fn a_table_too_large_to_move_is_split_only_where_order_allows() {
    for (may_split, keyed, loads) in [(true, true, [30; 3]), (false, true, [90, 0, 0]), (true, false, [90, 0, 0])] {
        let mut cluster = Cluster::new(plan("feed", may_split, eager()), &[&[90], &[], &[]]);
        cluster.spans.values_mut().for_each(|(_, span)| span.keyed = keyed);
        cluster.run(20);
        assert_eq!(cluster.loads(), loads);
        let words = if loads[1] > 0 { "too large to move whole" } else { "no move to a fit node would improve" };
        assert!(cluster.told[0].contains(words), "{:#?}", cluster.told);
    }
}

#[test]
fn a_hot_table_is_split_and_merged_at_half_the_threshold() {
    let settings = Scheduling { write_key_threshold: 120, balance_score_threshold: 2, ..Scheduling::default() };
    let mut cluster = Cluster::new(plan("feed", true, settings), &[&[120], &[], &[]]);
    let mut run = |total: u64| {
        let parts = cluster.spans.len() as u64;
        cluster.set_rates(|_, _| total / parts);
        cluster.run(10);
        cluster.loads()
    };
    assert_eq!([run(120), run(270), run(63), run(60)], [[120, 0, 0], [90; 3], [21; 3], [60, 0, 0]]);
}

#[test]
fn splitting_ends_when_all_traffic_is_in_one_key() {
    let mut cluster =
        Cluster::new(plan("feed", true, Scheduling { write_key_threshold: 100, ..eager() }), &[&[0], &[]]);
    let mut run = |samples| {
        let each = (0..samples).map(|_| {
            cluster.set_rates(|_, part| if part.span.hashes.contains(&0) { 140 } else { 0 });
            cluster.run(1)
        });
        each.sum::<usize>()
    };
    assert_eq!((run(60), run(30)), (6, 0));
}

#[test]
fn a_table_that_had_to_be_merged_stays_whole_for_a_time() {
    let mut cluster = Cluster::new(plan("feed", true, eager()), &[&[100], &[]]);
    let (id, run, from) = (MoveId(0), cluster.plan.run.clone(), vec![(cluster.spans[&SpanId(1)].1.span.clone(), N1)]);
    cluster.send(ToScheduler::Moving { id, run, purpose: Purpose::Required, from, to: vec![N1] });
    cluster.send(ToScheduler::Moved { id, done: true });
    assert_eq!((cluster.run(599), cluster.run(1)), (0, 1));
}
