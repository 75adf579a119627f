//! What every role has: a peer, calls that are counted and watched, and a pace.

use std::sync::atomic::Ordering::SeqCst;

use rustix::time::{ClockId, clock_gettime};
use tensorwire::Result;

use super::cast::{CAST, Part, Role};
use super::ledger::{Account, KINDS, Ledger, Verb};
use super::{Dice, TIMEOUT, ranks, work};
use crate::harness::*;

/// A worker keeps to this part of a core.
const CORE_SHARE: u32 = 32;
const NAP: Duration = Duration::from_millis(10);
/// Naps between two steps: at most, and at least after a fault, whose errors cost next to nothing.
const NAPS_MAX: u32 = 25;
const NAPS_AFTER_FAULT: u32 = 5;

/// Counts calls, and shows the watchdog that they end.
#[derive(Clone, Copy)]
pub struct Calls {
    pub ledger: &'static Ledger,
    account: &'static Account,
}

thread_local!(static MET_FAULT: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

impl Calls {
    /// `None` for an error that the verb may have.
    #[track_caller]
    pub fn make<T>(self, verb: Verb, call: impl FnOnce() -> Result<T>) -> Option<T> {
        self.account.call.store(verb as u64 + 1, SeqCst);
        let result = call();
        self.account.call.store(0, SeqCst);
        self.account.beats.fetch_add(1, SeqCst);
        let column = match &result {
            Ok(_) => 0,
            Err(error) => {
                let kind = error.kind();
                assert!(verb.may_fail_with(kind), "{verb:?} failed with {kind:?}: {error}");
                MET_FAULT.set(matches!(kind, ErrorKind::Unavailable | ErrorKind::PeerLost));
                1 + KINDS.iter().position(|&known| known == kind).unwrap()
            }
        };
        self.ledger.counts[verb as usize][column].fetch_add(1, SeqCst);
        self.account.successes.fetch_add((column == 0 && !verb.needs_no_leader()).into(), SeqCst);
        result.ok()
    }

    pub fn count_checked(self, transports: &[Transport], len_bytes: usize) {
        let over_tcp = transports.contains(&Transport::Tcp);
        self.ledger.checked_bytes[usize::from(over_tcp)].fetch_add(len_bytes as u64, SeqCst);
    }

    pub fn is_interrupted(self) -> bool {
        self.ledger.must_rest.load(SeqCst) || self.account.must_leave.load(SeqCst)
    }

    fn nap(self) {
        self.account.beats.fetch_add(1, SeqCst);
        std::thread::sleep(NAP);
    }
}

pub struct Worker {
    pub part: Part,
    pub peer: Peer,
    pub dice: Dice,
    pub calls: Calls,
    started: Instant,
}

impl Worker {
    /// Keeps the pace.
    pub fn pause(&self) {
        let used = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let ahead = (used * CORE_SHARE).saturating_sub(self.started.elapsed());
        let least = if MET_FAULT.take() { NAPS_AFTER_FAULT } else { 0 };
        for nap in 0..(ahead.div_duration_f32(NAP) as u32).clamp(least.max(1), NAPS_MAX) {
            if nap < least || !self.calls.ledger.is_rushing.load(SeqCst) {
                self.calls.nap();
            }
        }
    }

    /// Pauses, and rests for as long as the conductor says. False when it is time to leave.
    pub fn goes_on(&self) -> bool {
        let Calls { ledger, account } = self.calls;
        account.is_ready.store(true, SeqCst);
        self.pause();
        while ledger.must_rest.load(SeqCst) && !account.must_leave.load(SeqCst) {
            account.is_resting.store(true, SeqCst);
            self.calls.nap();
        }
        account.is_resting.store(false, SeqCst);
        !account.must_leave.load(SeqCst)
    }
}

/// One life of the part at this position of the cast.
pub fn live(home: &Site, _: &Pipe, (position, seed): (usize, u64)) {
    let (part, ledger) = (CAST[position], Ledger::open());
    let calls = Calls { ledger, account: &ledger.accounts[position] };
    if part.path == Path::Ring {
        // SAFETY: the process has no other thread yet.
        unsafe { std::env::set_var("TENSORWIRE_SHM_READV", "0") };
    }
    let options = home.options().transports([part.path.transport(), Transport::Tcp]).stall_timeout(TIMEOUT);
    let peer = loop {
        match calls.make(Verb::Connect, || Peer::connect(&options)) {
            Some(peer) => break peer,
            None => (0..NAPS_MAX).for_each(|_| calls.nap()),
        }
    };
    let dice = Dice::new(&part.to_string(), seed);
    let mut worker = Worker { part, peer, dice, calls, started: Instant::now() };
    match part.role {
        Role::Owner => work::own(&mut worker),
        Role::Reader => work::read(&mut worker),
        Role::Writer => work::write(&mut worker),
        Role::Rank => ranks::take_part(&mut worker),
    }
    calls.make(Verb::Close, || {
        worker.peer.close();
        Ok(())
    });
}
