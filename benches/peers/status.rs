//! How long `tidemill server` takes to answer status calls, with many tables and under all the load that the machine can make.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::process::{Output, Process};
use crate::report::{self, Target};
use crate::server::Server;
use crate::{Options, Result, latency};

const WINDOW: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(5);
const TABLES_PER_STATEMENT: u64 = 500;
const INSERT: &str = "INSERT INTO events (payload) SELECT repeat('x', 180) FROM generate_series(1, 1000)";

/// Each call has a connection of its own, as with `curl`.
fn get(url: &str) -> Result<String> {
    Ok(agent().get(url).call()?.body_mut().read_to_string()?)
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).build().new_agent()
}

fn until(url: &str, is_met: impl Fn(&Value) -> bool) -> Result<Value> {
    let began = Instant::now();
    loop {
        match get(url).and_then(|text| Ok(serde_json::from_str(&text)?)) {
            Ok(reply) if is_met(&reply) => return Ok(reply),
            last if began.elapsed() > 4 * WINDOW => return Err(format!("{url} stays at {last:?}").into()),
            _ => std::thread::sleep(20 * PAUSE),
        }
    }
}

pub fn measure(server: &Server, options: &Options) -> Result {
    let tables = options.scaled(100_000);
    server.sql(latency::TABLE)?;
    for first in (1..tables).step_by(TABLES_PER_STATEMENT as usize) {
        let names = first..tables.min(first + TABLES_PER_STATEMENT);
        server.sql(&String::from_iter(names.map(|number| format!("CREATE TABLE t{number} (id int PRIMARY KEY);"))))?;
    }
    server.settle()?;
    let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidemill"));
    command
        .args(["server", "--addr", &address, "--data-dir"])
        .arg(server.scratch.join("status"))
        .env_remove("TIDEMILL_TOKEN");
    let _tidemill = Process::start(&mut command, Output::Discard)?;
    let url = |path: &str| format!("http://{address}{path}");
    until(&url("/api/v2/health"), Value::is_object)?;

    let (began, sink) = (Instant::now(), "blackhole://?protocol=debezium");
    let order = json!({"changefeed_id": "all", "source_uri": server.uri, "sink_uri": sink, "snapshot": "never"});
    let mut created = agent()
        .post(url("/api/v2/changefeeds"))
        .config()
        .http_status_as_error(false)
        .build()
        .send(order.to_string())?;
    if !created.status().is_success() {
        return Err(created.body_mut().read_to_string()?.into());
    }
    until(&url("/api/v2/changefeeds/all/spans?limit=0"), |spans| spans["total"] == tables)?;
    eprintln!("  {tables} tables were taken on in {:.1?}", began.elapsed());

    let script = server.scratch.join("bulk.sql");
    std::fs::write(&script, INSERT)?;
    let mut load = server.program("pgbench");
    load.args(["--no-vacuum", "--client=2", "--time=3600", "--file"]).arg(script).arg(&server.uri);
    let mut load = load.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let delivered = || {
        until(&url("/api/v2/changefeeds/all"), |it| it["changes_delivered"].as_u64() > Some(0))
            .map(|it| it["changes_delivered"].as_u64().unwrap_or(0))
    };
    let (before, began) = (delivered()?, Instant::now());

    let last_page = |list| format!("changefeeds/all/{list}?offset={}", tables.saturating_sub(1000));
    let own = [
        "status",
        "health",
        "changefeeds",
        "changefeeds/all",
        "changefeeds/all/status",
        "changefeeds/all/explain",
        "captures",
        "subscriptions",
        "moves",
        "decisions",
    ];
    let paths = own
        .map(str::to_owned)
        .into_iter()
        .chain(["spans", "tables"].map(last_page))
        .map(|path| format!("/api/v2/{path}"));
    let mut routes = Vec::from_iter(paths.chain(["/metrics".to_owned()]).map(|path| (path, Vec::new())));
    while began.elapsed() < WINDOW * options.runs {
        for (path, times) in &mut routes {
            let asked = Instant::now();
            get(&url(path))?;
            times.push(asked.elapsed());
            std::thread::sleep(PAUSE);
        }
    }
    let (rows, took) = (delivered()? - before, began.elapsed());
    load.kill()?;
    load.wait()?;

    report::heading(server, &format!("Status calls with {tables} tables"), rows, 1)?;
    let rate = rows as f64 / took.as_secs_f64();
    println!("{} calls to each route in {took:.0?}, while {rate:.0} rows/s were delivered.\n", routes[0].1.len());
    let percentile = |times: &Vec<_>, percent| report::percentile_ms(times.clone(), percent);
    let row = |(path, times): &(String, _)| {
        let [p50, p99, most] = [50, 99, 100].map(|percent| percentile(times, percent));
        format!("| `{path}` | {p50:.1} | {p99:.1} | {most:.1} |")
    };
    report::table(&["Route", "p50, ms", "p99, ms", "Most, ms"], routes.iter().map(row));
    let worst = routes.iter().map(|(_, times)| percentile(times, 99)).fold(0.0, f64::max);
    report::targets([Some(Target::AtMost(50.0).judge("p99 of the slowest route, ms", worst))]);
    Ok(())
}
