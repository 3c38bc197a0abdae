//! `tidemill simulate`: a scenario file, or the scenarios of a range of seeds, in virtual time.

use std::io::{IsTerminal, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tidemill::testkit::{Cause, Failure, Outcome, Rig, Scenario};
use tidemill::{Error, ErrorKind, Result};

use super::{say, show};

const LARGEST_FILE: u64 = 16 << 20;
/// A defect that this many seeds find needs no more.
const MOST_FAILURES: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// A scenario.
    #[arg(required_unless_present = "random", conflicts_with = "random")]
    file: Option<PathBuf>,
    /// Run it under this seed instead of its own. Its output is then not compared.
    #[arg(long, conflicts_with = "random")]
    seed: Option<u64>,
    /// Run made-up scenarios: a range of seeds such as 0..1000, or one seed, whose scenario is printed.
    #[arg(long, value_name = "SEEDS", value_parser = seeds)]
    random: Option<Range<u64>>,
    /// Print every message of a single run to standard error.
    #[arg(long)]
    trace: bool,
}

fn seeds(text: &str) -> Result<Range<u64>, &'static str> {
    let range = match text.split_once("..") {
        Some((first, end)) => first.parse().ok().zip(end.parse().ok()),
        None => text.parse().ok().and_then(|seed: u64| Some((seed, seed.checked_add(1)?))),
    };
    range
        .map(|(first, end)| first..end)
        .filter(|range| !range.is_empty())
        .ok_or("give one seed, or a range like 0..1000")
}

pub fn run(args: Args) -> Result<()> {
    let rig = if args.trace { Rig::default().trace() } else { Rig::default() };
    match (args.file, args.random.unwrap_or_default()) {
        (Some(path), _) => {
            let scenario = Scenario::parse(&read(&path)?)?;
            let outcome = one(&args.seed.into_iter().fold(scenario, Scenario::seed), rig)?;
            match outcome.differs_at.filter(|_| args.seed.is_none()) {
                Some(line) => Err(Error::new(
                    ErrorKind::Data,
                    format!("line {line}: the output differs from what stands below it"),
                    "compare the file with the transcript above, and keep that if it is right",
                )),
                None => Ok(()),
            }
        }
        (None, seeds) if seeds.end - seeds.start == 1 => one(&Scenario::random(seeds.start), rig).map(drop),
        (None, _) if args.trace => Err(Error::new(ErrorKind::Config, "--trace is for a single run", "give one seed")),
        (None, seeds) => many(seeds),
    }
}

fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    let problem = match std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_string(&mut text)) {
        Ok(length) if (length as u64) < LARGEST_FILE => return Ok(text),
        Ok(_) => "it is 16 MiB or larger".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Error::new(ErrorKind::Config, format!("cannot read {}: {problem}", path.display()), "name a scenario in UTF-8"))
}

fn one(scenario: &Scenario, rig: Rig) -> Result<Outcome> {
    let ended = scenario.run_with(rig);
    let outcome = ended.as_ref().unwrap_or_else(|failure| &failure.so_far);
    outcome.trace.iter().for_each(say);
    show(outcome.transcript.trim_end());
    let outcome =
        ended.map_err(|failure| explain(&failure, "run it again with --trace; the same seed replays exactly"))?;
    let Outcome { changes, repeats, moves, took, .. } = outcome;
    say(format_args!(
        "Every check passed: {changes} changes, {repeats} repeated, {moves} moves, {took:.1?} simulated."
    ));
    Ok(outcome)
}

pub fn explain(failure: &Failure, remedy: &str) -> Error {
    match (&failure.cause, failure.line) {
        (Cause::Error(error), Some(line)) => {
            Error::new(error.kind(), format!("line {line}: {}", error.cause()), error.remedy())
        }
        _ => Error::new(ErrorKind::Data, failure.to_string(), remedy),
    }
}

fn many(seeds: Range<u64>) -> Result<()> {
    let (began, count, left) = (Instant::now(), seeds.end - seeds.start, Mutex::new(seeds));
    let (failures, totals) = (AtomicUsize::new(0), Mutex::new((0, 0, 0, Duration::ZERO)));
    let work = || {
        while let Some(seed) = { left.lock().next() }.filter(|_| failures.load(Relaxed) < MOST_FAILURES) {
            match Scenario::random(seed).run() {
                Ok(outcome) => {
                    let (passed, changes, moves, took) = &mut *totals.lock();
                    (*passed, *changes, *moves) = (*passed + 1, *changes + outcome.changes, *moves + outcome.moves);
                    *took += outcome.took;
                    if *passed % 5_000 == 0 && std::io::stderr().is_terminal() {
                        say(format_args!("{passed} of {count} seeds have passed"));
                    }
                }
                Err(failure) => {
                    failures.fetch_add(1, Relaxed);
                    show(failure);
                }
            }
        }
    };
    std::thread::scope(|scope| {
        // Whatever a thread that cannot start would have done, the others do.
        for _ in 1..std::thread::available_parallelism().map_or(1, usize::from) {
            let _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    let ((passed, changes, moves, took), spent) = (totals.into_inner(), began.elapsed());
    show(format_args!("{passed} seeds passed in {spent:.1?}: {changes} changes, {moves} moves, {took:.0?} simulated."));
    match failures.into_inner() {
        0 => Ok(()),
        failed => Err(Error::new(ErrorKind::Data, format!("{failed} seeds failed"), "replay one with --random SEED")),
    }
}
