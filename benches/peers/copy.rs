//! The initial copy of W1's table: into JSON against Debezium and a bare `COPY`, and into a database against a dump.

use std::process::Command;
use std::time::Duration;

use crate::consumer::{Consumer, check_delivered};
use crate::process::{Ended, Output, Process};
use crate::report::{self, Spread, Target};
use crate::server::{Engine, Login, Server};
use crate::workload::Workload;
use crate::{Options, Result, backlog, debezium, mysql, replication};

const WARM: &str = "Debezium, warm second half";

struct Sample {
    label: &'static str,
    rows: u64,
    elapsed: Duration,
    peak_rss_mib: Option<f64>,
}

pub fn measure(source: &Server, target: Option<&Server>, workload: Workload, options: &Options) -> Result {
    let (route, ours, native, lead) = match (target, source.engine) {
        (None, _) => ("to Debezium JSON", "Tidemill to `blackhole://?protocol=debezium`", "`COPY TO` in `psql`", 0.8),
        (_, Engine::Postgres) => ("PostgreSQL to PostgreSQL", "Tidemill to `postgres://`", "`pg_dump \\| psql`", 1.0),
        (_, Engine::MySql) => ("MySQL to MySQL", "Tidemill to `mysql://`", "`mysqldump \\| mysql`", 1.5),
    };
    let (title, rows) = (format!("Initial copy, {route}"), workload.rows());
    eprintln!("{title}: writing {rows} rows");
    workload.create(source)?;
    workload.write(source)?;
    source.sql(if source.engine == Engine::Postgres { "VACUUM ANALYZE bulk" } else { "ANALYZE TABLE bulk" })?;
    let expected = source.fingerprint()?;
    source.settle()?;

    // Whoever came first would pay for making the target's log files.
    if let Some(target) = target.filter(|_| source.engine == Engine::Postgres) {
        Process::start(&mut dump(source, Some(target))?, Output::Discard)?.wait()?;
        target.settle()?;
        target.sql("DROP TABLE bulk")?;
    }

    let candidates = [Consumer::Tidemill, Consumer::Native, Consumer::Debezium];
    let (consumers, mut samples) = (options.chosen(&candidates[..if target.is_some() { 2 } else { 3 }]), Vec::new());
    for (number, &consumer) in (1..=options.runs).flat_map(|number| consumers.iter().map(move |it| (number, it))) {
        let name = format!("copy_{number}");
        let (label, mut command) = match consumer {
            Consumer::Tidemill => (ours, tidemill(source, target, &name)),
            Consumer::Debezium => ("Debezium", debezium::command(source, &name, debezium::Goal::Snapshot, rows, None)?),
            _ => (native, dump(source, target)?),
        };
        let output = if consumer == Consumer::Native { Output::Discard } else { Output::Keep };
        let ended = Process::start(&mut command, output)?.wait()?;
        if consumer != Consumer::Native {
            check_delivered(label, &ended, rows)?;
        }
        if let Some(target) = target {
            replication::check(target, &expected, &format!("after {label}"))?;
            target.settle()?;
            target.sql("DROP TABLE bulk")?;
        }
        let Ended { elapsed, cpu, peak_rss_mib, .. } = ended;
        eprintln!("  {label}, run {number}: {elapsed:.2?}, {cpu:.2?} of CPU");
        samples.push(Sample {
            label,
            rows,
            elapsed,
            peak_rss_mib: Some(peak_rss_mib).filter(|_| consumer != Consumer::Native),
        });
        if consumer == Consumer::Debezium {
            let backlog::Sample { rows, elapsed, .. } = backlog::second_half(&ended)?;
            samples.push(Sample { label: WARM, rows, elapsed, peak_rss_mib: None });
        }
    }

    let of = |label| samples.iter().filter(move |sample| sample.label == label);
    let rate = |label| Spread::of(of(label).map(|sample| sample.rows as f64 / sample.elapsed.as_secs_f64()));
    let row = |label| {
        let memory = Spread::of(of(label).filter_map(|sample| sample.peak_rss_mib));
        Some(format!("| {label} | {} | {} |", rate(label)?, memory.map(|it| it.to_string()).unwrap_or_default()))
    };
    report::heading(source, &title, rows, options.runs)?;
    report::table(&["Copier", "Rows/s", "Peak RSS, MiB"], [ours, native, "Debezium", WARM].into_iter().filter_map(row));
    let judge = |(peer, what, lead)| {
        Some(Target::AtLeast(lead).judge(&format!("Rows/s ÷ {what}"), rate(ours)?.median / rate(peer)?.median))
    };
    report::targets(
        [(native, native, lead), ("Debezium", "Debezium's", 10.0), (WARM, "warm Debezium's", 10.0)].map(judge),
    );
    Ok(())
}

/// It runs until it has caught up, on the data directory of that name.
pub fn tidemill(source: &Server, target: Option<&Server>, name: &str) -> Command {
    let sink = target.map_or("blackhole://?protocol=debezium".to_owned(), Server::uri_for_tidemill);
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidemill"));
    command.args(["run", "--source-uri", &source.uri_for_tidemill(), "--sink-uri", &sink, "--until-caught-up"]);
    command.arg("--data-dir").arg(source.scratch.join(name));
    command
}

/// The server's own tools.
fn dump(source: &Server, target: Option<&Server>) -> Result<Command> {
    let mut command = Command::new("bash");
    command.args(["-o", "pipefail", "-c"]);
    let [dumper, psql] = ["pg_dump", "psql"].map(|name| source.program(name).get_program().to_owned());
    match (source.engine, target) {
        (Engine::Postgres, None) => command.arg(r#""$0" -X "$1" -c 'COPY bulk TO STDOUT'"#).arg(psql).arg(&source.uri),
        (Engine::Postgres, Some(target)) => {
            command.arg(r#""$0" -t bulk "$2" | "$1" -Xq -v ON_ERROR_STOP=1 "$3""#);
            command.args([dumper, psql]).args([&source.uri, &target.uri])
        }
        (Engine::MySql, _) => {
            let login = |server: &Server| {
                let Login { host, port, user, password, .. } = server.login()?;
                Result::Ok(format!(
                    "-h{host} -P{port} -u{user} -p{password} --ssl-mode=DISABLED --get-server-public-key"
                ))
            };
            let (from, to, database) =
                (login(source)?, login(target.ok_or("MySQL is copied only to MySQL")?)?, mysql::DATABASE);
            command.arg(format!(
                r#""$0/mysqldump" {from} --single-transaction --set-gtid-purged=OFF {database} bulk | "$0/mysql" {to} {database}"#
            ));
            command.arg(std::env::var("TIDEMILL_BENCH_MYSQL_CLIENTS")?)
        }
    };
    Ok(command)
}
