//! PostgreSQL to Kafka under a steady load: how long a move pauses its span, and what another changefeed's catch-up
//! on the same node does to a live one's latency. Both are as a Kafka consumer sees them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use tidemill::{Changefeed, Destination, MoveOutcome, NodeId, Runtime, Snapshot, SourceContext};
use tokio::time::sleep;

use crate::counted::Counted;
use crate::report::{self, Spread, Target, percentile_ms};
use crate::server::Server;
use crate::topic::{Arrival, Listener};
use crate::workload::Workload;
use crate::{Options, Result, broker, latency};

/// Lets the broker's JVM and the connections warm up.
const WARM_UP: Duration = Duration::from_secs(10);
/// The rest after each move, which takes in the destination's first writes.
const AFTERMATH: Duration = Duration::from_millis(100);
/// The longest that latency is sampled for, with and without a catch-up.
const WINDOW: Duration = Duration::from_secs(10);

type Period = Range<SystemTime>;

#[tokio::main(flavor = "current_thread")]
pub async fn measure(server: &Server, options: &Options) -> Result {
    let (brokers, backlog, reads) = (broker::address()?, Workload::bulk(options), Arc::<AtomicUsize>::default());
    server.sql(latency::TABLE)?;
    backlog.create(server)?;
    let counter = reads.clone();
    let source = move |context: &SourceContext| Ok(Counted(tidemill::postgres::source(context)?, counter.clone()));
    let runtime = Runtime::builder()
        .data_dir(server.scratch.join("moves"))
        .nodes(1)
        .pause_retention(Duration::ZERO)
        .source("postgres", source)
        .start()
        .await?;
    let feed = |id: &str, table: &str| {
        Changefeed::new(id, &server.uri)
            .tables([table])
            .sink(format!("kafka://{brokers}/{id}?delivery={}", options.delivery))
            .snapshot(Snapshot::Never)
    };
    let laggards: Vec<_> = (1..=options.runs).map(|run| format!("behind-{run}")).collect();
    for id in &laggards {
        runtime.create(feed(id, "public.bulk")).await?;
        runtime.pause(id).await?;
    }
    backlog.write(server)?;
    server.settle()?;
    runtime.create(feed("live", "public.events")).await?;
    let listener = Listener::start(&brokers, "live")?;
    let mut load = latency::pgbench(server)?.arg("--time=3600").stdout(std::process::Stdio::null()).spawn()?;
    sleep(WARM_UP).await;

    let mut windows = Vec::new();
    for id in &laggards {
        windows.push(beside_catch_up(&runtime, id).await?);
    }
    let reads_before = reads.load(Ordering::Relaxed);
    let moves = move_to_and_fro(&runtime, options.scaled(300)).await?;
    let reads_again = reads.load(Ordering::Relaxed) - reads_before;

    load.kill()?;
    load.wait()?;
    server.sql("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name = 'pgbench'")?;
    runtime.caught_up("live").await?;
    runtime.shutdown().await?;
    let (rows, arrivals) = (server.sql("SELECT count(*) FROM events")?.parse()?, listener.finish()?);
    let distinct = arrivals.iter().map(|arrival| arrival.id).collect::<std::collections::BTreeSet<_>>().len();
    if distinct as u64 != rows {
        return Err(format!("{rows} rows were written, and {distinct} arrived").into());
    }

    let title = format!("Moves and catch-up, PostgreSQL to Kafka at 1,000 transactions/s, {}", options.delivery);
    report::heading(server, &title, rows, options.runs)?;
    let pauses: Vec<_> = moves.iter().map(|(period, paused)| pause(&arrivals, period.end, *paused)).collect();
    let around = |(period, _): &(Period, _)| longest_gap(&arrivals, &(period.start..period.end + AFTERMATH));
    let (gaps, switches): (Vec<_>, Vec<_>) = moves.iter().map(|it| (around(it), it.1)).unzip();
    let row = |what: &str, times: &[Duration]| {
        let [p50, p99, most] = [50, 99, 100].map(|percent| percentile_ms(times.to_vec(), percent));
        format!("| {what} | {p50:.1} | {p99:.1} | {most:.1} |")
    };
    let title = format!("{} moves", moves.len());
    report::table(
        &[&title, "p50, ms", "p99, ms", "Most, ms"],
        [
            row("Pause at the consumer", &pauses),
            row("Longest gap around the move", &gaps),
            row("From stop to start", &switches),
        ],
    );
    let p99 = |period: &Period| percentile_ms(delays(&arrivals, period), 99);
    let spread = |value: &dyn Fn(&Windows) -> f64| Spread::of(windows.iter().map(value)).ok_or("there were no runs");
    let (alone, beside, rate) =
        (spread(&|run| p99(&run.alone))?, spread(&|run| p99(&run.beside))?, spread(&|run| run.rate)?);
    let rows = [format!("| Alone | {alone} | |"), format!("| Beside a catch-up | {beside} | {rate} |")];
    report::table(&["The live changefeed", "Commit to consumer, p99, ms", "The catch-up's rows/s"], rows);
    report::targets([
        Some(Target::AtMost(50.0).judge("p99 pause of a move, ms", percentile_ms(pauses, 99))),
        Some(Target::AtMost(0.0).judge("Repeated changes", (arrivals.len() - distinct) as f64)),
        Some(Target::AtMost(0.0).judge("Reads of the source for moves", reads_again as f64)),
        Some(Target::AtMost(2.0).judge("p99 beside a catch-up ÷ alone", beside.median / alone.median)),
    ]);
    Ok(())
}

struct Windows {
    alone: Period,
    beside: Period,
    /// The catch-up's rows per second.
    rate: f64,
}

async fn beside_catch_up(runtime: &Runtime, id: &str) -> Result<Windows> {
    let began = SystemTime::now();
    sleep(WINDOW).await;
    let resumed = SystemTime::now();
    runtime.resume(id).await?;
    let _ = tokio::time::timeout(WINDOW, runtime.caught_up(id)).await;
    let (ended, rows) = (SystemTime::now(), runtime.status(id).map_or(0, |status| status.changes_delivered));
    runtime.remove(id).await?;
    Ok(Windows {
        alone: began..resumed,
        beside: resumed..ended,
        rate: rows as f64 / ended.duration_since(resumed)?.as_secs_f64(),
    })
}

/// Each move's period, and its own account of the pause. The destination builds a new producer every time.
async fn move_to_and_fro(runtime: &Runtime, count: u64) -> Result<Vec<(Period, Duration)>> {
    let (nodes, mut moves) = ([runtime.add_node().await?, NodeId(1)], Vec::new());
    // The last catch-up counts as load for a moment more.
    while runtime.nodes().iter().any(|node| node.objection.is_some()) {
        sleep(AFTERMATH).await;
    }
    for node in nodes.into_iter().cycle().take(count as usize) {
        let began = SystemTime::now();
        for id in runtime.move_table("live", "public.events", Destination::from(node)).await? {
            let status = runtime.move_ended(id).await?;
            if status.outcome != Some(MoveOutcome::Done) {
                return Err(format!("a move failed: {status:?}").into());
            }
            moves.push((began..SystemTime::now(), status.paused));
            sleep(AFTERMATH).await;
        }
    }
    Ok(moves)
}

/// The longest gap from the order to stop until a change arrives that only the destination can have written.
fn pause(arrivals: &[Arrival], ended: SystemTime, paused: Duration) -> Duration {
    let resumed = arrivals.iter().find(|arrival| arrival.committed >= ended);
    resumed.map_or(Duration::MAX, |resumed| longest_gap(arrivals, &(ended - paused..resumed.at)))
}

/// Of the gaps between arrivals that overlap the period.
fn longest_gap(arrivals: &[Arrival], period: &Period) -> Duration {
    let gaps = arrivals.windows(2).filter(|pair| pair[1].at > period.start && pair[0].at < period.end);
    gaps.filter_map(|pair| pair[1].at.duration_since(pair[0].at).ok()).max().unwrap_or(Duration::MAX)
}

fn delays(arrivals: &[Arrival], period: &Period) -> Vec<Duration> {
    let committed = arrivals.iter().filter(|arrival| period.contains(&arrival.committed));
    committed.filter_map(|arrival| arrival.at.duration_since(arrival.committed).ok()).collect()
}
