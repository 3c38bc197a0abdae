//! Child processes and what they cost. None outlives its deadline or this process.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use crate::Result;

const DEADLINE_SECONDS: u32 = 30 * 60;

/// Where a child's standard output goes.
#[derive(Clone, Copy)]
pub enum Output {
    Keep,
    Discard,
}

/// A child that is running.
pub struct Process {
    program: String,
    pid: libc::pid_t,
    started: Instant,
    stdout: Option<BufReader<ChildStdout>>,
    stderr: File,
}

/// A child that ended with success.
pub struct Ended {
    pub elapsed: Duration,
    /// User and system time of all its threads.
    pub cpu: Duration,
    pub peak_rss_mib: f64,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn start(command: &mut Command, output: Output) -> Result<Self> {
        let program = command.get_program().to_string_lossy().into_owned();
        let stderr = tempfile::tempfile()?;
        command.stdin(Stdio::null()).stderr(stderr.try_clone()?).stdout(match output {
            Output::Keep => Stdio::piped(),
            Output::Discard => Stdio::null(),
        });
        // The hook also makes the standard library fork. A child of `posix_spawn` would start with this process's
        // peak RSS as its own, where a forked one starts with just our few private pages.
        // SAFETY: both are bare system calls, which a forked child may make.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
                libc::alarm(DEADLINE_SECONDS);
                Ok(())
            });
        }
        let started = Instant::now();
        let mut child = command.spawn().map_err(|error| format!("cannot start {program}: {error}"))?;
        let stdout = child.stdout.take().map(BufReader::new);
        Ok(Self { program, pid: child.id().try_into()?, started, stdout, stderr })
    }

    /// Waits for a line of output, and drops it. If the child ends instead, the error says why.
    pub fn await_line(mut self) -> Result<Self> {
        if self.stdout.as_mut().map_or(Ok(0), |stdout| stdout.skip_until(b'\n'))? > 0 {
            return Ok(self);
        }
        let program = self.program.clone();
        Err(format!("{program} ended early:\n{}", self.wait()?.stderr).into())
    }

    pub fn wait(mut self) -> Result<Ended> {
        let stdout = self.stdout.map(io::read_to_string).transpose()?.unwrap_or_default();
        let mut status = 0;
        // SAFETY: `rusage` is plain numbers, for which zeroes are valid.
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        // SAFETY: both pointers are to live values, and nothing else waits for this child.
        if unsafe { libc::wait4(self.pid, &mut status, 0, &mut usage) } < 0 {
            return Err(io::Error::last_os_error().into());
        }
        let elapsed = self.started.elapsed();

        let mut stderr = String::new();
        self.stderr.rewind()?;
        self.stderr.read_to_string(&mut stderr)?;
        let status = ExitStatus::from_raw(status);
        if status.signal() == Some(libc::SIGALRM) {
            return Err(format!("{} did not end within {DEADLINE_SECONDS} s:\n{stderr}", self.program).into());
        }
        if !status.success() {
            return Err(format!("{} failed ({status}):\n{stderr}", self.program).into());
        }
        let cpu = duration(usage.ru_utime) + duration(usage.ru_stime);
        Ok(Ended { elapsed, cpu, peak_rss_mib: usage.ru_maxrss as f64 / 1024.0, stdout, stderr })
    }
}

/// Runs a command to its end, and gives its standard output.
pub fn run(command: &mut Command) -> Result<String> {
    Ok(Process::start(command, Output::Keep)?.wait()?.stdout.trim().to_owned())
}

fn duration(time: libc::timeval) -> Duration {
    Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
}
