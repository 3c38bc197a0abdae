//! Many tables, each created, altered and written: how the time grows with their number.

use std::time::Instant;

use crate::process::{Output, Process};
use crate::report::{self, Spread, Target};
use crate::server::{Engine, Server};
use crate::{Options, Result, copy};

/// The tables in one request.
const STEP: usize = 100;

/// Runs statements about each table, and gives all that they print.
fn each(server: &Server, count: u64, sql: impl Fn(u64) -> String) -> Result<String> {
    let all = Vec::from_iter((0..count).map(sql));
    all.chunks(STEP).map(|some| server.sql(&some.join(";"))).collect()
}

fn build(server: &Server, count: u64) -> Result {
    // In PostgreSQL a request would otherwise be one transaction.
    let between = if server.engine == Engine::Postgres { "; COMMIT; " } else { "; " };
    let steps = |n| {
        [
            format!("CREATE TABLE t{n} (id int PRIMARY KEY, v int)"),
            format!("INSERT INTO t{n} VALUES (1, {n})"),
            format!("ALTER TABLE t{n} ADD c int DEFAULT 9"),
            format!("INSERT INTO t{n} VALUES (2, {n}, 2){between} SELECT 1"),
        ]
        .join(between)
    };
    each(server, count, steps).map(drop)
}

fn clear(server: &Server, count: u64) -> Result {
    each(server, count, |n| format!("DROP TABLE t{n}")).map(drop)
}

pub fn measure(source: &Server, target: &Server, options: &Options) -> Result {
    let route = if source.engine == Engine::Postgres { "PostgreSQL to PostgreSQL" } else { "MySQL to MySQL" };
    source.sql("CREATE TABLE first (id int PRIMARY KEY)")?;
    let (counts, mut rows, mut medians) = ([1_000, 10_000].map(|count| options.scaled(count)), Vec::new(), Vec::new());
    for count in counts {
        let (mut ours, mut bare, mut memory) = (Vec::new(), Vec::new(), Vec::new());
        for number in 1..=options.runs {
            let name = format!("schemas_{count}_{number}");
            let run = || Process::start(&mut copy::tidemill(source, Some(target), &name), Output::Keep)?.wait();
            run()?;
            build(source, count)?;
            let ended = run()?;
            let contents = |server| each(server, count, |n| format!("SELECT id, v, c FROM t{n} ORDER BY id"));
            if contents(target)? != contents(source)? {
                return Err("the target's rows are not the source's".into());
            }
            [source, target].into_iter().try_for_each(|server| clear(server, count))?;
            let began = Instant::now();
            build(target, count)?;
            bare.push(began.elapsed().as_secs_f64());
            clear(target, count)?;
            eprintln!("  {count} tables, run {number}: {:.2?}, {:.2?} of CPU", ended.elapsed, ended.cpu);
            ours.push(ended.elapsed.as_secs_f64());
            memory.push(ended.peak_rss_mib);
        }
        let [Some(ours), Some(bare), Some(memory)] = [ours, bare, memory].map(|all| Spread::of(all.into_iter())) else {
            continue;
        };
        rows.push(format!("| {count} | {ours} | {bare} | {memory} |"));
        medians.push(ours.median / count as f64);
    }
    report::heading(source, &format!("Schema changes, {route}"), 2 * counts[1], options.runs)?;
    report::table(&["Tables", "Tidemill, s", "The statements alone, s", "Peak RSS, MiB"], rows);
    report::targets([Some(
        Target::AtMost(1.25).judge("Time per table, the larger ÷ the smaller", medians[1] / medians[0]),
    )]);
    Ok(())
}
