//! Makes up a scenario from a seed. It is text like any other, so a failing one can be printed and cut down.

use fastrand::Rng;

use super::scenario::Scenario;

const STEPS: [&str; 5] = ["place", "prepare", "hand-over", "activate", "release"];
const ACTORS: [&str; 9] =
    ["coordinator", "scheduler", "maintainer", "move", "reader", "node", "store", "manager", "dispatcher"];
const KINDS: [&str; 10] =
    ["Lent", "Turn", "Heartbeat", "Assign", "Holding", "Renew", "Order", "View", "Append", "Subscribe"];

struct Author {
    random: Rng,
    nodes: u32,
    /// Each changefeed's tables.
    feeds: Vec<(&'static str, &'static [&'static str])>,
}

impl Scenario {
    /// Moves, splits, merges, cancels and changes of membership, under faults. The seed decides them all.
    pub fn random(seed: u64) -> Self {
        // The run draws from a generator with the plain seed.
        let mut random = Rng::with_seed(!seed);
        let text = Author { nodes: random.u32(2..=3), random, feeds: Vec::new() }.write(seed);
        Self::parse(&text.join("\n")).expect("the author writes only valid lines")
    }
}

impl Author {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    fn node(&mut self) -> String {
        format!("n{}", self.random.u32(1..=self.nodes))
    }

    fn write(mut self, seed: u64) -> Vec<String> {
        let (nodes, disk) = (self.nodes, self.pick(&["64KiB", "1MiB"]));
        let retention = self.pick(&["0s", "1s", "1m"]);
        let mut lines = vec![format!(
            "cluster nodes={nodes} seed={seed} memory=64KiB disk={disk} sample=200ms retention={retention}"
        )];
        self.feeds.push(("a", self.random.choice([&["t1"][..], &["t1", "t2"]]).unwrap_or_default()));
        if self.one_in(3) {
            self.feeds.push(("b", &["t1", "t3"]));
        }
        for (id, tables) in self.feeds.clone() {
            let ordering = self.pick(&["key", "key", "key", "key", "table", "transaction"]);
            let (ack, quota) = (self.pick(&[0, 0, 20, 150, 400]), self.pick(&["2KiB", "16KiB"]));
            let deadlines =
                self.pick(&["move-deadline=1s switch-deadline=500ms", "move-deadline=2s switch-deadline=1s"]);
            let balance = self.pick(&["", " balance-score-threshold=1 min-balance-traffic=1"]);
            let recovery = self.pick(&["", " patience=500ms", " patience=500ms retry-limit=1s", " retry-limit=3s"]);
            let (tables, once) = (tables.join(","), self.pick(&["on", "off"]));
            lines.push(format!(
                "feed {id} tables={tables} ordering={ordering} ack={ack}ms quota={quota} exactly-once={once} \
                 {deadlines}{balance}{recovery}"
            ));
        }
        let mut tables: Vec<_> = self.feeds.iter().flat_map(|(_, tables)| tables.iter().copied()).collect();
        tables.sort_unstable();
        tables.dedup();
        let (tables, rate, mix) = (tables.join(","), self.pick(&[10, 30, 60]), self.pick(&["rows", "all"]));
        lines.push(format!("load {tables} rate={rate} mix={mix}"));
        // Without latency a move runs through all its steps in one instant.
        if !self.one_in(3) {
            lines.push(format!("fault reorder all by={}ms", self.pick(&[4, 30, 120])));
        }
        for _ in 0..self.random.usize(4..12) {
            if self.random.bool() {
                lines.push(self.fault());
            }
            lines.push(self.action(&tables));
            let pause = if self.one_in(40) { 6_000 } else { self.pick(&[10, 40, 100, 200, 400, 900]) };
            lines.push(format!("run {pause}ms"));
        }
        lines
    }

    fn action(&mut self, all: &str) -> String {
        let (feed, tables) = self.feeds[self.random.usize(..self.feeds.len())];
        let (table, node) = (self.pick(tables), self.node());
        match self.random.u8(..40) {
            0..12 => format!(
                "move {feed} {table} to={node} count={} force={}",
                self.pick(&[1, 4]),
                self.pick(&["on", "on", "off"])
            ),
            12..19 => format!("split {feed} {table} parts={}", self.random.u8(2..=3)),
            19..23 => format!("merge {feed} {table}"),
            23..26 => "cancel".to_owned(),
            26..28 => format!("drain {node}"),
            28 => format!("undrain {node}"),
            29..31 => format!("remove-node {node}"),
            31..33 => {
                self.nodes += 1;
                "add-node".to_owned()
            }
            33 if self.one_in(2) => format!("pause {feed}"),
            33 => format!("pause {feed}\nrun {}ms\nresume {feed}", self.pick(&[10, 300, 1200])),
            34 => format!("resume {feed}"),
            35 => format!("write {table} rows=1 mix=truncates"),
            36 => format!("write {table} rows=30 mix=all"),
            // Rarely, one that is cut into several blocks.
            37 if self.one_in(8) => format!("write {all} rows=150 row=8KiB"),
            // Enough to reach the disk, and the end of the Reader's tail.
            _ => format!("write {all} rows=60 row=1500 over=10ms"),
        }
    }

    fn fault(&mut self) -> String {
        let step = self.random.bool().then(|| self.pick(&STEPS));
        let node = if step.is_some() { self.pick(&["origin", "destination"]).to_owned() } else { self.node() };
        let actor = match self.random.u8(..4) {
            0 => node.clone(),
            1 => self.pick(&["maintainer", "move"]).to_owned(),
            2 => format!("{}/{}", self.pick(&ACTORS[5..]), self.node()),
            _ => self.pick(&ACTORS).to_owned(),
        };
        let by = self.pick(&[50, 300, 1500]);
        let messages = match self.random.u8(..3) {
            0 => format!("all percent={}", self.pick(&[5, 30])),
            1 => format!("all kind={}", self.pick(&KINDS)),
            _ => format!("{actor} percent={}", self.pick(&[50, 100])),
        };
        let at = step.map(|step| format!(" at={step}")).unwrap_or_default();
        let fault = match self.random.u8(..22) {
            0..4 => return format!("fault panic {actor}{at}"),
            4..6 => format!("drop {messages}"),
            6 => format!("delay {messages} by={by}ms"),
            7..9 => format!("repeat {messages} by={by}ms"),
            9 => format!("reorder {messages} by={by}ms"),
            10..12 => format!("freeze {actor}"),
            12 => format!("slow {actor}"),
            13 => format!("kill {node}"),
            14..16 => format!("partition {node}"),
            16 => format!("throttle {node} to=64KiB"),
            17 => format!("disk {node}"),
            18 => format!("starve {node}"),
            _ => {
                let harm = self.pick(&["sink-fail", "sink-fail", "sink-panic", "sink-stall", "sink-lag by=700ms"]);
                format!("{harm} {}", if self.one_in(3) { "a" } else { &node })
            }
        };
        format!("fault {fault} for={}ms{at}", self.pick(&[100, 600, 1500, 3000, 8000]))
    }
}
