//! A scenario's text, the ways to run it, and what comes of that.

use std::fmt;
use std::time::Duration;

use super::command::{Cluster, Command};
use super::runner::{Rig, Runner, World};
use super::simulation::Simulation;
use super::summary::Scene;
use super::violation::Violation;
use crate::error::Error;

const RULE: &str = "----";

/// Commands, one to a line. Below a line `----`, up to the next blank one, stands what they should print.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub(super) cluster: Cluster,
    pub(super) lines: Vec<Line>,
}

#[derive(Clone, Debug)]
pub(super) struct Line {
    pub number: usize,
    pub text: String,
    pub item: Item,
}

#[derive(Clone, Debug)]
pub(super) enum Item {
    Remark,
    Command(Command),
    /// The output that is expected since the last rule.
    Rule(Vec<String>),
}

/// A run that passed every check.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// The scenario's text, with what was really printed below each `----`.
    pub transcript: String,
    /// The line of the first `----` with other output below it than was printed.
    pub differs_at: Option<usize>,
    /// The changes that were delivered, over all changefeeds.
    pub changes: usize,
    /// How many were delivered again.
    pub repeats: usize,
    /// The moves that were started.
    pub moves: usize,
    /// How long it took, by its own clock.
    pub took: Duration,
    /// Every message, if the [`Rig`] asked for that.
    pub trace: Vec<String>,
}

/// A run that did not pass. The same scenario and seed fail in the same way.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct Failure {
    /// The seed.
    pub seed: u64,
    /// The line that was running; none once the faults were healed at the end.
    pub line: Option<usize>,
    /// Why.
    pub cause: Cause,
    /// The run up to there.
    pub so_far: Box<Outcome>,
}

/// Why a run did not pass.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Cause {
    /// A promise was broken.
    Violation(Violation),
    /// A command could not be carried out.
    Error(Error),
}

impl From<Violation> for Cause {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

impl From<Error> for Cause {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.line.map_or("after healing".to_owned(), |line| format!("line {line}"));
        write!(f, "seed {}, {place}, at {:.2?}: ", self.seed, self.so_far.took)?;
        match &self.cause {
            Cause::Violation(violation) => violation.fmt(f),
            Cause::Error(error) => error.fmt(f),
        }
    }
}

/// Reads like `Display`, because `unwrap` prints this form.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}

impl Scenario {
    /// Reads a scenario. An error names the line.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (mut cluster, mut lines, mut started) = (Cluster::default(), Vec::new(), false);
        let mut rest = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim_end)).peekable();
        while let Some((number, text)) = rest.next() {
            let at_line = |error: Error| error.about(&format!("line {number}"));
            let item = match text.split('#').next().unwrap_or_default().trim() {
                "" => Item::Remark,
                RULE => {
                    let below = std::iter::from_fn(|| rest.next_if(|(_, line)| !line.is_empty()));
                    Item::Rule(below.map(|(_, line)| line.to_owned()).collect())
                }
                command => Item::Command(Command::parse(command).map_err(at_line)?),
            };
            match &item {
                Item::Command(Command::Cluster(_)) if started => {
                    return Err(at_line(Error::config("cluster is not the first command", "move it to the top")));
                }
                Item::Command(Command::Cluster(given)) => cluster = given.clone(),
                _ => {}
            }
            started |= matches!(item, Item::Command(_));
            lines.push(Line { number, text: text.to_owned(), item });
        }
        match started {
            true => Self { cluster, lines }.checked(),
            false => Err(Error::config("the scenario has no command", "start with one like: feed shop tables=orders")),
        }
    }

    /// A fault that is aimed at nothing would pass for one that was survived.
    fn checked(self) -> Result<Self, Error> {
        let (mut nodes, mut feeds, mut faults) = (self.cluster.nodes, Vec::new(), Vec::new());
        for line in &self.lines {
            match &line.item {
                Item::Command(Command::AddNode) => nodes += 1,
                Item::Command(Command::Feed(feed)) => feeds.push(feed.id.as_str()),
                Item::Command(Command::Fault(_, fault)) => faults.push((line.number, fault)),
                _ => {}
            }
        }
        for (number, fault) in faults {
            fault.check_target(nodes, &feeds).map_err(|error| error.about(&format!("line {number}")))?;
        }
        Ok(self)
    }

    /// The same under another seed than its `cluster` line gives.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.cluster.seed = seed;
        self
    }

    /// Runs it in virtual time, then heals all faults and demands convergence.
    ///
    /// # Panics
    /// If it is called from within an async runtime.
    pub fn run(&self) -> Result<Outcome, Failure> {
        self.run_with(Rig::default())
    }

    /// As [`run`](Self::run), with a source or sink of your own.
    pub fn run_with(&self, rig: Rig) -> Result<Outcome, Failure> {
        Simulation::run(self.cluster.seed, async |simulation| Runner::run(self, rig, World::Virtual(simulation)).await)
    }

    /// Runs it on real threads and clocks, and shows `watch` the scene at each step. Checks that a busy machine
    /// could fail are left out: deadlines, honest status, and the scenario's own.
    pub async fn run_live(&self, rig: Rig, mut watch: impl FnMut(&Scene<'_>)) -> Result<Outcome, Failure> {
        Runner::run(self, rig, World::Real(&mut watch)).await
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| {
            let below = if let Item::Rule(expected) = &line.item { &expected[..] } else { &[] };
            [&line.text].into_iter().chain(below).try_for_each(|text| writeln!(f, "{text}"))
        })
    }
}

impl Outcome {
    /// Adds a line to the transcript, and if it is a rule, takes what was printed since the last one.
    pub(super) fn transcribe(&mut self, line: &Line, printed: &mut Vec<String>) {
        self.transcript.extend([&line.text, "\n"]);
        if let Item::Rule(expected) = &line.item {
            let same = |(a, b): (&String, &String)| a.split_whitespace().eq(b.split_whitespace());
            if expected.len() != printed.len() || !expected.iter().zip(&*printed).all(same) {
                self.differs_at.get_or_insert(line.number);
            }
            printed.drain(..).for_each(|text| self.transcript.extend([text.trim_end(), "\n"]));
        }
    }

    /// Adds what was printed after the last rule.
    pub(super) fn conclude(&mut self, printed: &mut Vec<String>) {
        if !printed.is_empty() {
            self.transcribe(&Line { number: 0, text: RULE.to_owned(), item: Item::Rule(printed.clone()) }, printed);
        }
    }
}
