//! The threads that run a group: a waiting caller while it polls, else one in the background.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::call::GroupRank;
use super::exchange::{Exchange, FastPath, Partners};
use super::join::join;
use super::parker::Parker;
use crate::engine::GroupMember;
use crate::error::{Error, Result, error};
use crate::id::{Key, MemberId, OpId};
use crate::link::Conn;
use crate::os::thread::{self, SPIN, caught, lock};
use crate::os::{Poller, Tokens};
use crate::peer::Support;
use crate::progress::{Op, OpState, Outcome, Receipt, Runner, TICKS_PER_STALL, guarded};
use crate::wire::directory::{Activity, Awaited, Join, Membership, OpInfo};

/// What a panic is said to have stopped.
const WHAT: &str = "the group";
/// The id of the op that joins. The exchange's ids start after it.
const JOIN: OpId = OpId(0);
/// Looks at the rings between two yields. A yield takes about as long as a message does.
const LOOKS_PER_YIELD: u32 = 32;
/// A longer pause went to another thread, so polling cost nothing. Ranks that share a core thus wait for
/// each other's turns without having to be woken.
const PAUSE_COUNTED_MAX: Duration = Duration::from_micros(5);

enum Phase {
    Joining { state: Arc<OpState>, callers: mpsc::Sender<(u32, Conn)>, task: Option<AbortHandle> },
    Running(Box<Exchange>, JoinHandle<()>),
    Closed(Error),
}

pub(super) struct Driver {
    pub name: Key,
    pub me: GroupRank,
    member: MemberId,
    pub support: Support,
    phase: Mutex<Phase>,
    /// Threads that wait for the lock, to which a thread that polls gives way.
    contenders: AtomicU32,
    /// Threads that will look at the rings again without being woken.
    pollers: AtomicU32,
    /// Whether some rank's messages show only in `poller`.
    has_sockets: AtomicBool,
    poller: Arc<Poller>,
    parker: Parker,
}

impl Driver {
    /// The op ends when this rank is connected to all the others.
    pub fn start(support: Support, request: Join) -> Result<(Arc<Self>, Op)> {
        let poller = Arc::new(Poller::new()?);
        let (state, (callers, calls)) = (OpState::new(&[], 1), mpsc::channel(request.size as usize));
        let driver = Arc::new(Self {
            name: Key::clone(&request.name),
            me: GroupRank { rank: request.rank, size: request.size },
            member: request.member,
            support: support.clone(),
            phase: Mutex::new(Phase::Joining { state: Arc::clone(&state), callers, task: None }),
            contenders: AtomicU32::new(0),
            pollers: AtomicU32::new(0),
            has_sockets: AtomicBool::new(false),
            poller: Arc::clone(&poller),
            parker: Parker::new(&poller)?,
        });
        let op = driver.op(JOIN, state);
        support.register(driver.member, Arc::downgrade(&driver) as _)?;
        let joining = Arc::clone(&driver);
        if let Phase::Joining { task, .. } = &mut *driver.lock() {
            let partners = join(support.clone(), request, calls, poller);
            *task = Some(support.spawn(async move {
                if let Err(panic) = caught(async { joining.handle_joined(partners.await) }).await {
                    joining.close(&Error::of_panic(WHAT, &*panic));
                }
            }));
        }
        Ok((driver, op))
    }

    fn op(self: &Arc<Self>, id: OpId, state: Arc<OpState>) -> Op {
        Op::new(id, 0, state, Arc::downgrade(self) as _)
    }

    fn handle_joined(self: &Arc<Self>, partners: Result<Partners>) {
        #[cfg(test)]
        tests::plant(&self.name, "panics while joining");
        let mut phase = self.lock();
        let Phase::Joining { state, .. } = &*phase else { return };
        let (state, background) = (Arc::clone(state), Arc::clone(self));
        let running = partners.and_then(|partners| {
            let has_sockets = partners.ranks().any(|rank| partners[rank].is_socket());
            self.has_sockets.store(has_sockets, Ordering::Relaxed);
            let exchange = Exchange::new(self.me, self.support.clone(), &self.poller, partners)?;
            Ok(Phase::Running(Box::new(exchange), thread::spawn("group", move || background.run())?))
        });
        match running {
            Ok(running) => {
                *phase = running;
                drop(phase);
                state.post([(0, Outcome::done(None))].into_iter());
            }
            Err(error) => self.stop(phase, &error.context(format_args!("group {:?}", self.name))),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Phase> {
        if let Ok(phase) = self.phase.try_lock() {
            return phase;
        }
        self.contenders.fetch_add(1, Ordering::Relaxed);
        let phase = lock(&self.phase);
        self.contenders.fetch_sub(1, Ordering::Relaxed);
        phase
    }

    /// Changes the exchange, writes what that has queued, and ends the ops that it has ended.
    fn turn<T>(&self, change: impl FnOnce(&mut Exchange) -> T) -> Result<T> {
        let mut phase = self.lock();
        let exchange = match &mut *phase {
            Phase::Running(exchange, _) => exchange,
            Phase::Joining { .. } => {
                let name = &self.name;
                return Err(error!(InvalidArgument, "group {name:?} is not joined yet; wait for that op"));
            }
            Phase::Closed(reason) => return Err(reason.clone()),
        };
        let changed = guarded(WHAT, || {
            let value = change(exchange);
            let polls = self.pollers.load(Ordering::Relaxed) > 0;
            let ended = exchange.end_turn(polls);
            if !polls {
                self.parker.resume_unless_idle(exchange.is_idle());
            }
            (value, ended, !polls && exchange.has_work())
        });
        match changed {
            Ok((value, ended, has_work)) => {
                drop(phase);
                if has_work {
                    self.parker.wake();
                }
                ended.post();
                Ok(value)
            }
            Err(error) => {
                self.stop(phase, &error);
                Err(error)
            }
        }
    }

    /// Does a blocking send or recv: without an op if `attempt` succeeds within [`SPIN`], else by `post`.
    pub fn try_first(
        &self,
        attempt: impl Fn(&mut Exchange) -> FastPath,
        post: impl FnOnce(bool) -> Result<Op>,
    ) -> Result<Arc<Receipt>> {
        let mut outcome = Ok(FastPath::NotYet);
        let is_decided = thread::spin_until(|| {
            outcome = self.turn(|exchange| {
                let attempted = attempt(exchange);
                if matches!(attempted, FastPath::NotYet) && self.has_sockets.load(Ordering::Relaxed) {
                    self.parker.mute();
                }
                attempted
            });
            !matches!(outcome, Ok(FastPath::NotYet))
        });
        match outcome? {
            FastPath::Done(receipt) => Ok(receipt),
            FastPath::NotYet | FastPath::NeedsOp => post(is_decided)?.into_result(),
        }
    }

    /// Starts an op. A caller that `waits` serves the group at once, so nobody is asked to wake it.
    pub fn post(
        self: &Arc<Self>,
        waits: bool,
        begin: impl FnOnce(&mut Exchange, Arc<OpState>) -> OpId,
    ) -> Result<Op> {
        let (state, mut begin) = (OpState::new(&[], 1), Some(begin));
        self.pollers.fetch_add(waits.into(), Ordering::Relaxed);
        // A refused call comes back out, so that its views are not dropped under the lock.
        let id = self.turn(|exchange| {
            exchange.ensure_room().map(|()| begin.take().map(|begin| begin(exchange, Arc::clone(&state))))
        });
        let op = id.flatten().map(|id| self.op(id.expect("it was begun"), state));
        if waits {
            self.poll_until(Duration::MAX, true, || op.as_ref().is_ok_and(Op::is_done) || op.is_err());
        }
        op
    }

    /// Serves the group until `done`, or until nothing has happened for [`SPIN`]. The thread has counted
    /// itself among the pollers, and this takes it off.
    fn poll_until(&self, limit: Duration, is_caller: bool, done: impl Fn() -> bool) {
        let has_sockets = self.has_sockets.load(Ordering::Relaxed);
        let (mut times, mut idle, mut looks) = (None, Duration::ZERO, 0);
        while !done() {
            looks += 1;
            let pauses = has_sockets || looks % LOOKS_PER_YIELD == 0;
            let asks_poller = has_sockets || (pauses && !is_caller);
            let ready = if asks_poller { self.poller.wait::<16>(Duration::ZERO) } else { Tokens::new() };
            let Ok(progressed) = self.turn(|exchange| {
                if has_sockets && is_caller {
                    self.parker.mute();
                }
                exchange.handle_ready(&ready);
                exchange.progress() || !ready.is_empty()
            }) else {
                break;
            };
            if done() {
                break;
            }
            while self.contenders.load(Ordering::Relaxed) > 0 {
                std::thread::yield_now();
            }
            if progressed || pauses {
                let now = Instant::now();
                let (start, last) = times.get_or_insert((now, now));
                let pause = (now - std::mem::replace(last, now)).min(PAUSE_COUNTED_MAX);
                idle = if progressed { Duration::ZERO } else { idle + pause };
                if now - *start >= limit || idle >= SPIN {
                    break;
                }
                if !progressed {
                    std::thread::yield_now();
                }
            }
        }
        self.pollers.fetch_sub(1, Ordering::Relaxed);
        let _ = self.turn(|_| ());
    }

    /// The background thread.
    fn run(&self) {
        if let Err(error) = guarded(WHAT, || self.serve()) {
            self.close(&error);
        }
    }

    fn serve(&self) {
        #[cfg(test)]
        tests::plant(&self.name, "panics in the background");
        let period = (self.support.stall_timeout() / TICKS_PER_STALL).min(Duration::from_secs(3600));
        let mut next_tick = Instant::now() + period;
        loop {
            let (ready, now) = (self.poller.wait::<16>(Duration::ZERO), Instant::now());
            let polls = self.turn(|exchange| {
                self.parker.review();
                exchange.handle_ready(&ready);
                if now >= next_tick {
                    next_tick = now + period;
                    exchange.tick(period);
                }
                // One message is often followed by the next, sooner than a sleeping core would wake.
                let wanted = exchange.has_work() || (!ready.is_empty() && !exchange.is_idle());
                wanted && self.pollers.compare_exchange(0, 1, Ordering::Relaxed, Ordering::Relaxed).is_ok()
            });
            let Ok(polls) = polls else { return };
            if polls {
                let is_done = || {
                    self.pollers.load(Ordering::Relaxed) > 1
                        || !matches!(&*self.lock(), Phase::Running(exchange, _) if !exchange.is_idle())
                };
                self.poll_until(period, false, is_done);
            }
            self.parker.sleep(next_tick.saturating_duration_since(Instant::now()));
        }
    }

    /// Ends everything. The lock is held until the memory has been let go, since whoever gets `reason`
    /// may reuse it.
    fn stop(&self, mut phase: MutexGuard<'_, Phase>, reason: &Error) {
        if matches!(*phase, Phase::Closed(_)) {
            return;
        }
        let stopped = std::mem::replace(&mut *phase, Phase::Closed(reason.clone()));
        self.support.leave(self.member);
        match stopped {
            Phase::Joining { state, task, .. } => {
                drop(phase);
                if let Some(task) = task {
                    task.abort();
                }
                state.post([(0, Outcome::Failed(reason.clone()))].into_iter());
            }
            Phase::Running(mut exchange, thread) => {
                let _ = guarded(WHAT, || exchange.close(reason, &self.poller));
                let ended = exchange.into_ended(reason);
                drop(phase);
                self.parker.wake();
                ended.post();
                thread::join(thread);
            }
            Phase::Closed(_) => {}
        }
    }
}

impl Runner for Driver {
    fn drive(&self, limit: Duration, done: &dyn Fn() -> bool) {
        if self.turn(|_| self.pollers.fetch_add(1, Ordering::Relaxed)).is_ok() {
            self.poll_until(limit, true, done);
        }
    }

    fn cancel(&self, op: OpId) {
        if op != JOIN {
            return drop(self.turn(|exchange| exchange.cancel(op)));
        }
        let phase = self.lock();
        if matches!(*phase, Phase::Joining { .. }) {
            self.stop(phase, &error!(Cancelled, "joining group {:?} was cancelled", self.name));
        }
    }
}

impl GroupMember for Driver {
    fn describe(&self, activity: &mut Activity, ops_max: usize) {
        let (count, ops) = match &*self.lock() {
            Phase::Joining { state, .. } => (1, vec![state.describe("join", Awaited::Rank)]),
            Phase::Running(exchange, _) => exchange.describe(ops_max),
            Phase::Closed(_) => return,
        };
        let (group, GroupRank { rank, size }) = (self.name.to_string(), self.me);
        activity.op_count += count as u64;
        activity.ops.extend(ops.into_iter().map(|op| OpInfo { group: Some(group.clone()), ..op }));
        activity.groups.push(Membership { group, rank, size });
    }

    fn admit(&self, rank: u32, conn: Conn) {
        // A lower rank calls only to see that this one is there.
        if rank > self.me.rank
            && let Phase::Joining { callers, .. } = &*self.lock()
        {
            let _ = callers.try_send((rank, conn));
        }
    }

    fn close(&self, reason: &Error) {
        self.stop(self.lock(), reason);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::{DType, ErrorKind, Node, NodeOptions, Peer, PeerOptions, Tensor};

    /// Panics in a group that is named after this place.
    pub(super) fn plant(group: &str, place: &str) {
        if group == place {
            crate::testing::planted::panic();
        }
    }

    #[test]
    fn a_panic_while_joining_or_in_the_background_ends_the_ops() {
        let node = Node::start(&NodeOptions::default().token("test")).unwrap();
        let peer = Peer::connect(&PeerOptions::default().address(node.address()).token("test")).unwrap();
        let (view, patience) = (Tensor::empty(DType::U8, &[8]).unwrap().view(), Duration::from_secs(20));
        for place in ["panics while joining", "panics in the background"] {
            let (group, joined) = peer.group_async(place, 0, 1, patience).unwrap();
            assert!(joined.wait(patience), "the join hangs");
            let received = joined.result().and_then(|_| group.recv_async(&view, 0, 0)).and_then(|op| {
                assert!(op.wait(patience), "the recv hangs");
                op.result()
            });
            let error = received.unwrap_err();
            assert!(error.kind() == ErrorKind::Internal && error.message().contains("planted"), "{error}");
        }
    }
}
