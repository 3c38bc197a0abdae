//! `tidemill demo`: the scenario of an overloaded node, on real threads and clocks.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use tidemill::Result;
use tidemill::testkit::{Outcome, Rig, Scenario, Scene};

use super::listener::ListenArgs;
use super::{show, simulate};

const INCIDENT: &str = include_str!("demo.txt");
const REDRAW: Duration = Duration::from_millis(200);
/// How often lag and load are printed where they cannot be redrawn.
const REPRINT: Duration = Duration::from_secs(2);
/// With the rest, they fit a terminal of 24 lines.
const MOVES_SHOWN: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    /// Where to serve the dashboard [default: a free port on 127.0.0.1]
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0", hide_default_value = true)]
    addr: String,
    /// Keep the load running for this many seconds after the story, to try the dashboard and the commands
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = clap::value_parser!(u32).range(..=600))]
    linger: u32,
}

#[derive(Default)]
struct Screen {
    is_terminal: bool,
    note: String,
    next: Duration,
    /// The lines of the present act: on a terminal all of them, elsewhere the moves and refusals.
    lines: Vec<String>,
}

impl Screen {
    fn watch(&mut self, scene: &Scene<'_>) {
        if scene.note != self.note {
            (self.note, self.next, self.lines) = (scene.note.to_owned(), Duration::ZERO, Vec::new());
            show(format_args!("\n{}", self.note));
        }
        match self.is_terminal {
            _ if self.note.is_empty() => {}
            true => self.redraw(scene),
            false => self.print(scene),
        }
    }

    fn redraw(&mut self, scene: &Scene<'_>) {
        if scene.now < self.next {
            return;
        }
        let mut moves = scene.moves();
        moves.drain(..moves.len().saturating_sub(MOVES_SHOWN));
        let lines =
            [vec![format!("{:.1?}", scene.now)], scene.feeds(), scene.nodes(), scene.refusals(), moves].concat();
        // Wrapping is off while it draws, so that each line takes one row however narrow the terminal is.
        let frame: String = lines.iter().map(|line| format!("  {line}\n")).collect();
        let (up, mut out) = ("\x1b[A".repeat(self.lines.len()), std::io::stdout());
        let _ = out.write_all(format!("{up}\x1b[J\x1b[?7l{frame}\x1b[?7h").as_bytes()).and_then(|()| out.flush());
        (self.lines, self.next) = (lines, scene.now + REDRAW);
    }

    fn print(&mut self, scene: &Scene<'_>) {
        let print = |line: &String| show(format_args!("{:>5.1}s  {line}", scene.now.as_secs_f64()));
        let lines = [scene.refusals(), scene.moves()].concat();
        lines.iter().filter(|line| !self.lines.contains(line)).for_each(print);
        self.lines = lines;
        if scene.now >= self.next {
            [scene.feeds(), scene.nodes()].concat().iter().for_each(print);
            self.next = scene.now + REPRINT;
        }
    }
}

pub async fn run(args: Args) -> Result<()> {
    let mut listener = Some(ListenArgs::default().bind(&args.addr)?);
    let is_terminal = std::io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let mut screen = Screen { is_terminal, ..Screen::default() };
    let watch = |scene: &Scene<'_>| {
        match listener.take().map(|listener| listener.serve(scene.runtime)) {
            Some(Ok(url)) => show(format_args!("Watch it on the dashboard: {url}")),
            Some(Err(error)) => show(format_args!("There is no dashboard: {error}")),
            None => {}
        }
        screen.watch(scene);
    };
    let encore = if args.linger > 0 { format!("heal\nrun {}s", args.linger) } else { String::new() };
    let ended = Scenario::parse(&format!("{INCIDENT}{encore}"))?.run_live(Rig::default(), watch).await;
    let Outcome { changes, repeats, moves, took, .. } =
        ended.map_err(|failure| simulate::explain(&failure, "report this"))?;
    show(format_args!(
        "\nVerified in {took:.1?}: after {moves} moves, all {changes} changes arrived in order, {repeats} of them twice.\n\
         Every sink equals the source, and no checkpoint ever passed a change that was not acknowledged."
    ));
    Ok(())
}
