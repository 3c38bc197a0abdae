//! Runs a [`Role`] as an actix actor that survives panics.
//!
//! A panic in a handler, a tick or a task drops the role with all its tasks and children, and a factory builds a
//! new one under the same name. Nothing is patched: the new one learns its state from whoever has authority.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use actix::{Actor, ActorContext, ActorFuture, Addr, ArbiterHandle, AsyncContext, Context, Handler};
use futures_util::FutureExt;
use futures_util::future::{AbortHandle, Abortable, LocalBoxFuture};

use super::backoff::Backoff;
use super::clock::Time;
use super::env::Env;
use super::transport::{Address, Letter, Mail};
use crate::error::{Error, ErrorKind, Result};

/// A role that lived this long is restarted at once; one that did not, with backoff.
const HEALTHY_LIFE: Duration = Duration::from_secs(5);

/// What an actor does.
pub(crate) trait Role: Unpin + Sized + 'static {
    type Mail: Mail;

    /// How often [`tick`](Self::tick) runs, if at all.
    const TICK: Option<Duration> = None;

    fn start(&mut self, _: &mut Cx<'_, Self>) {}

    fn handle(&mut self, mail: Self::Mail, cx: &mut Cx<'_, Self>);

    fn tick(&mut self, _: &mut Cx<'_, Self>) {}
}

/// A role's reach while it handles something.
pub(crate) struct Cx<'a, R: Role> {
    env: &'a Env,
    address: &'a Address<R::Mail>,
    life: u64,
    context: &'a mut Context<Supervised<R>>,
}

impl<R: Role> Cx<'_, R> {
    pub fn env(&self) -> &Env {
        self.env
    }

    pub fn now(&self) -> Time {
        self.env.clock().now()
    }

    pub fn address(&self) -> &Address<R::Mail> {
        self.address
    }

    pub fn send<M: Mail>(&self, to: &Address<M>, mail: M) {
        self.env.transport().send(self.address.name(), to, mail);
    }

    /// Handles nothing else for this long.
    pub fn occupy(&mut self, time: Duration) {
        self.context.wait(actix::fut::wrap_future(tokio::time::sleep(time)));
    }

    /// Runs `work` beside the mailbox, then `then` on the role.
    pub fn spawn<T>(
        &mut self,
        work: impl Future<Output = T> + 'static,
        then: impl FnOnce(&mut R, T, &mut Cx<'_, R>) + 'static,
    ) -> Task
    where
        T: 'static,
    {
        let (abort, registration) = AbortHandle::new_pair();
        let work = Abortable::new(work, registration).map(|output| {
            let output = output.ok()?;
            Some(Box::new(move |role: &mut R, cx: &mut Cx<'_, R>| then(role, output, cx)) as Step<R>)
        });
        self.context.spawn(Job { life: self.life, work: work.boxed_local() });
        Task(Some(abort))
    }
}

/// Work in progress. Dropping it cancels the work.
#[must_use]
pub(crate) struct Task(Option<AbortHandle>);

impl Task {
    /// Lets the work run for as long as the role lives.
    pub fn detach(mut self) {
        self.0 = None;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let Some(abort) = &self.0 {
            abort.abort();
        }
    }
}

/// A running actor. Dropping it stops the actor, which handles nothing more.
pub(crate) struct Child<R: Role> {
    env: Env,
    address: Address<R::Mail>,
    holder: u64,
    actor: Addr<Supervised<R>>,
    stopped: Arc<AtomicBool>,
}

impl<R: Role> Child<R> {
    /// Starts an actor on a thread. It can be sent to at once.
    pub fn spawn(
        env: &Env,
        thread: &ArbiterHandle,
        address: Address<R::Mail>,
        factory: impl Fn(&Env) -> R + Send + 'static,
    ) -> Self {
        let stopped = Arc::new(AtomicBool::new(false));
        let seed = (env.clone(), address.clone(), stopped.clone());
        // The name is registered before the actor can run, so that no answer to its first message is lost.
        let (sender, receiver) = actix::dev::channel::channel(1);
        let (actor, holder) = (Addr::new(sender), env.next_id());
        env.transport().register(&address, holder, actor.clone().recipient());
        thread.spawn_fn(move || {
            let (env, address, stopped) = seed;
            let factory = Box::new(factory);
            let (life, born, backoff) = (0, None, Backoff::default());
            Context::with_receiver(receiver).run(Supervised {
                env,
                address,
                stopped,
                factory,
                role: None,
                life,
                born,
                backoff,
                deaths: 0,
            });
        });
        Self { env: env.clone(), address, holder, actor, stopped }
    }

    pub fn address(&self) -> &Address<R::Mail> {
        &self.address
    }

    /// Stops the actor, and waits until it has let go of all that it held.
    pub async fn stop(self) {
        let actor = self.actor.clone();
        drop(self);
        // The mailbox closes, or the call is answered; both come after the role is dropped.
        let _ = actor.send(Call(Box::new(|_, _| {}))).await;
    }

    pub fn caller(&self) -> Caller<R> {
        Caller(self.actor.clone())
    }
}

/// Runs closures on a role: for the host's requests, which carry reply channels and never leave the process.
pub(crate) struct Caller<R: Role>(Addr<Supervised<R>>);

impl<R: Role> Caller<R> {
    pub fn call(&self, call: impl FnOnce(&mut R, &mut Cx<'_, R>) + Send + 'static) {
        self.0.do_send(Call(Box::new(call)));
    }
}

impl<R: Role> Drop for Child<R> {
    fn drop(&mut self) {
        self.env.transport().unregister(&self.address, self.holder);
        self.stopped.store(true, Ordering::Release);
        self.caller().call(|_, _| {});
    }
}

type Step<R> = Box<dyn FnOnce(&mut R, &mut Cx<'_, R>)>;

struct Supervised<R: Role> {
    env: Env,
    address: Address<R::Mail>,
    stopped: Arc<AtomicBool>,
    factory: Box<dyn Fn(&Env) -> R>,
    /// None between a panic and the restart; mail is lost meanwhile.
    role: Option<R>,
    /// Counts panics. A task of an earlier life is dropped.
    life: u64,
    /// When the role was last rebuilt.
    born: Option<Time>,
    backoff: Backoff,
    /// How many of the testkit's kills keep it down.
    deaths: u32,
}

impl<R: Role> Supervised<R> {
    fn begin(&mut self, context: &mut Context<Self>) {
        if self.deaths > 0 || self.role.is_some() {
            return;
        }
        match catch_unwind(AssertUnwindSafe(|| (self.factory)(&self.env))) {
            Ok(role) => {
                self.role = Some(role);
                self.run(context, R::start);
            }
            Err(panic) => self.restart(context, panic.as_ref()),
        }
    }

    fn run(&mut self, context: &mut Context<Self>, step: impl FnOnce(&mut R, &mut Cx<'_, R>)) {
        if self.stopped.load(Ordering::Acquire) {
            self.drop_role();
            return context.terminate();
        }
        let Some(role) = &mut self.role else { return };
        let _actor = tracing::info_span!("actor", name = self.address.name()).entered();
        let mut cx = Cx { env: &self.env, address: &self.address, life: self.life, context };
        if let Err(panic) = metered(&self.env, || step(role, &mut cx)) {
            self.restart(context, panic.as_ref());
        }
    }

    /// Not `run_interval`, which makes up for a pause with a burst of ticks and so would expire every lease at once.
    fn await_tick(context: &mut Context<Self>) {
        if let Some(period) = R::TICK {
            context.run_later(period, |actor, context| {
                Self::await_tick(context);
                actor.run(context, R::tick);
            });
        }
    }

    fn drop_role(&mut self) {
        self.life += 1;
        let role = self.role.take();
        drop(catch_unwind(AssertUnwindSafe(|| drop(role))));
    }

    fn restart(&mut self, context: &mut Context<Self>, panic: &(dyn Any + Send)) {
        tracing::error!(actor = self.address.name(), panic = panic_text(panic), "restarting after a panic");
        self.drop_role();
        let now = self.env.clock().now();
        if self.born.replace(now).is_none_or(|born| now >= born + HEALTHY_LIFE) {
            self.backoff.reset();
            return self.begin(context);
        }
        let delay = self.backoff.next(&mut self.env.random());
        self.born = Some(now + delay);
        context.run_later(delay, Self::begin);
    }
}

impl<R: Role> Actor for Supervised<R> {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        Self::await_tick(context);
        self.begin(context);
    }
}

impl<R: Role> Handler<Letter<R::Mail>> for Supervised<R> {
    type Result = ();

    fn handle(&mut self, letter: Letter<R::Mail>, context: &mut Context<Self>) {
        match letter {
            Letter::Mail(mail) => self.run(context, |role, cx| role.handle(mail, cx)),
            #[cfg(feature = "testkit")]
            Letter::Blow(blow) => self.suffer(blow, context),
        }
    }
}

#[cfg(feature = "testkit")]
impl<R: Role> Supervised<R> {
    fn suffer(&mut self, blow: super::Blow, context: &mut Context<Self>) {
        use actix::{ActorFutureExt, fut};
        match blow {
            super::Blow::Panic => self.run(context, |_, _| std::panic::resume_unwind(Box::new("injected"))),
            super::Blow::Freeze(end) => context.wait(fut::wrap_future(end.map(drop))),
            super::Blow::Kill(end) => {
                self.drop_role();
                self.deaths += 1;
                context.spawn(fut::wrap_future(end).map(|_, this: &mut Self, context| {
                    this.deaths -= 1;
                    this.begin(context);
                }));
            }
        }
    }
}

type SentStep<R> = Box<dyn FnOnce(&mut R, &mut Cx<'_, R>) + Send>;

struct Call<R: Role>(SentStep<R>);

impl<R: Role> actix::Message for Call<R> {
    type Result = ();
}

impl<R: Role> Handler<Call<R>> for Supervised<R> {
    type Result = ();

    fn handle(&mut self, call: Call<R>, context: &mut Context<Self>) {
        self.run(context, call.0);
    }
}

struct Job<R: Role> {
    life: u64,
    work: LocalBoxFuture<'static, Option<Step<R>>>,
}

impl<R: Role> ActorFuture<Supervised<R>> for Job<R> {
    type Output = ();

    fn poll(
        mut self: Pin<&mut Self>,
        actor: &mut Supervised<R>,
        context: &mut Context<Supervised<R>>,
        task: &mut std::task::Context<'_>,
    ) -> Poll<()> {
        if self.life != actor.life || actor.stopped.load(Ordering::Acquire) {
            return Poll::Ready(());
        }
        match metered(&actor.env, || self.work.poll_unpin(task)) {
            Ok(Poll::Pending) => return Poll::Pending,
            Ok(Poll::Ready(Some(then))) => actor.run(context, then),
            Ok(Poll::Ready(None)) => {}
            Err(panic) => actor.restart(context, panic.as_ref()),
        }
        Poll::Ready(())
    }
}

/// Counts the time that `work` takes, and catches its panic.
fn metered<T>(env: &Env, work: impl FnOnce() -> T) -> std::thread::Result<T> {
    let began = env.clock().now();
    let outcome = catch_unwind(AssertUnwindSafe(work));
    env.meter().add(env.clock().now().saturating_sub(began));
    outcome
}

fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let formatted = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(formatted).unwrap_or("no message")
}

/// Awaits a call into a source or sink. Its panic becomes an error, so that status shows it and the usual
/// recovery follows.
pub(crate) async fn contain<T>(who: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(call).catch_unwind().await.unwrap_or_else(|panic| Err(panicked(who, panic.as_ref())))
}

/// As [`contain`], for a call that does not wait.
pub(crate) fn guard<T>(who: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| Err(panicked(who, panic.as_ref())))
}

fn panicked(who: &str, panic: &(dyn std::any::Any + Send)) -> Error {
    let cause = format!("the {who} panicked: {}", panic_text(panic));
    Error::new(ErrorKind::Interrupted, cause, "it is retried; if it persists, report it to the authors")
}

/// As [`contain`], with a deadline.
pub(crate) async fn within<T>(limit: Duration, who: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, contain(who, call)).await.unwrap_or_else(|_| {
        let cause = format!("the {who} did not answer within {limit:?}");
        Err(Error::new(ErrorKind::Unavailable, cause, "check its load and the network to it"))
    })
}
