//! A backlog from one server into another of its kind: the SQL sink against the server's own replication.

use std::time::Duration;

use crate::consumer::{self, Consumer};
use crate::native::{Native, Stretch};
use crate::process::{self, Output, Process};
use crate::report::{self, Spread, Target};
use crate::server::{Engine, Server};
use crate::workload::Workload;
use crate::{Options, Result};

pub fn measure(source: &Server, target: &Server, workload: Workload, options: &Options) -> Result {
    let (route, scheme, peer, bulk_lead) = match source.engine {
        Engine::Postgres => ("PostgreSQL to PostgreSQL", "postgres", "the subscription's", 1.2),
        Engine::MySql => ("MySQL to MySQL", "mysql", "the fastest replica's", 1.5),
    };
    let (title, rows) = (format!("{}, {route}", workload.title()), workload.rows());
    // `None` is Tidemill.
    let ours = options.peers.contains(&Consumer::Tidemill).then_some(None);
    let natives = Native::all(source.engine).iter().filter(|_| options.peers.contains(&Consumer::Native));
    let writers: Vec<_> = ours.into_iter().chain(natives.copied().map(Some)).collect();
    let label = |writer: Option<Native>| writer.map_or(format!("Tidemill to `{scheme}://`"), Native::label);
    let tidemill = |number| {
        let name = format!("tidemill-{number}");
        let mut command = consumer::tidemill(source, &name, &target.uri_for_tidemill());
        command.args(["--changefeed-id", &name]);
        command
    };

    eprintln!("{title}: writing {rows} rows");
    workload.create(source)?;
    workload.create(target)?;
    source.save()?;
    let before = source.fingerprint()?;
    if ours.is_some() {
        (1..=options.runs).try_for_each(|number| process::run(&mut tidemill(number)).map(drop))?;
    }
    let stretch = Stretch::of(source, rows, || workload.write(source))?;
    let after = source.fingerprint()?;
    source.settle()?;

    let mut samples: Vec<(Option<Native>, Duration)> = Vec::new();
    for (number, &writer) in (1..=options.runs).flat_map(|number| writers.iter().map(move |writer| (number, writer))) {
        if !samples.is_empty() {
            target.sql(&format!("DROP TABLE {}", source.tables()?.join(",")))?;
            workload.create(target)?;
        }
        // sysbench makes other rows each time, whatever its seed.
        target.load(source)?;
        check(target, &before, &format!("before {}", label(writer)))?;
        target.settle()?;
        let elapsed = match writer {
            Some(native) => native.apply(source, target, &stretch)?,
            None => {
                let ended = Process::start(&mut tidemill(number), Output::Keep)?.wait()?;
                consumer::check_delivered("tidemill", &ended, rows)?;
                ended.elapsed
            }
        };
        check(target, &after, &format!("after {}", label(writer)))?;
        eprintln!("  {}, run {number}: {elapsed:.2?}", label(writer));
        samples.push((writer, elapsed));
    }

    let rate =
        |writer| Spread::of(samples.iter().filter(|it| it.0 == writer).map(|it| rows as f64 / it.1.as_secs_f64()));
    report::heading(source, &title, rows, options.runs)?;
    report::table(
        &["Writer", "Rows/s"],
        writers.iter().filter_map(|&it| Some(format!("| {} | {} |", label(it), rate(it)?))),
    );
    let best = writers.iter().flatten().filter_map(|&native| Some(rate(Some(native))?.median)).reduce(f64::max);
    let lead = Target::AtLeast(if matches!(workload, Workload::Bulk { .. }) { bulk_lead } else { 2.0 });
    report::targets([rate(None)
        .zip(best)
        .map(|(ours, best)| lead.judge(&format!("Rows/s ÷ {peer}"), ours.median / best))]);
    Ok(())
}

pub fn check(target: &Server, expected: &str, when: &str) -> Result {
    let found = target.fingerprint()?;
    if found == expected {
        Ok(())
    } else {
        Err(format!("{when}, the target's counts and checksums should be\n{expected}\nbut are\n{found}").into())
    }
}
