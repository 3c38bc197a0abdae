//! Ends the run, and names the test, if one that uses a server hangs.
//!
//! The harness shows a test's output only when the test ends, so one that hangs while it unwinds would say nothing.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Once;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Well above the time of the longest test.
const LIMIT: Duration = Duration::from_secs(12 * 60);

/// By each running test's name: its deadline, and what it has panicked with.
static RUNNING: Mutex<BTreeMap<String, (Instant, String)>> = Mutex::new(BTreeMap::new());

struct Watched(String);

impl Drop for Watched {
    fn drop(&mut self) {
        RUNNING.lock().remove(&self.0);
    }
}

thread_local! {
    /// The harness gives each test a thread, which bears its name.
    static TEST: Option<Watched> = std::thread::current().name().filter(|name| name.contains("::")).map(|name| {
        RUNNING.lock().insert(name.to_owned(), (Instant::now() + LIMIT, String::new()));
        Watched(name.to_owned())
    });
}

/// Watches the calling test from now until it ends.
pub fn watch() {
    static START: Once = Once::new();
    START.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if let Some((_, panics)) = RUNNING.lock().get_mut(std::thread::current().name().unwrap_or_default()) {
                *panics += &format!("\n{panic}");
            }
            usual(panic);
        }));
        std::thread::spawn(patrol);
    });
    TEST.with(|_| ());
}

fn patrol() {
    loop {
        std::thread::sleep(Duration::from_secs(1));
        if let Some((name, (_, panics))) = RUNNING.lock().iter().find(|(_, (deadline, _))| *deadline < Instant::now()) {
            // `eprintln!` would go to the captured output of the test that started this thread.
            writeln!(std::io::stderr(), "\n{name} has not ended in {LIMIT:?}{panics}").ok();
            std::process::exit(101);
        }
    }
}
