//! Starts the cast, injects the faults, and watches every worker for a call that does not end.
//!
//! There are three rounds of faults, each followed by a checkpoint. The leader is not killed in the
//! second, so that its growth can be measured too.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::SeqCst;

use super::cast::*;
use super::ledger::{Account, Ledger, Verb};
use super::report::{Report, Usage};
use super::{Dice, TIMEOUT, worker};
use crate::cluster::fixture::*;

const TICK: Duration = Duration::from_millis(10);
/// How long a worker that runs may be in one call, counted in ticks. Every wait here is far shorter.
const CALL_TICKS_MAX: u32 = 2000;
const PROGRESS_PERIOD: Duration = Duration::from_secs(15);
/// What each worker must achieve after the last fault of a round.
const RECOVERY_SUCCESSES: u64 = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    Kill,
    /// Stopped for less than any timeout.
    Pause,
    /// Stopped for longer than the lease and the stall timeout.
    Freeze,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Victim {
    Node(usize),
    Worker(usize),
}

struct Player {
    process: Process,
    beats: u64,
    silent_ticks: u32,
}

struct Conductor<'a> {
    parent: &'a Pipe,
    ledger: &'static Ledger,
    dice: Dice,
    nodes: [Member; NODES.len()],
    /// `None` while it is dead.
    players: [Option<Player>; CAST.len()],
    /// Faults that have not healed, and when they will.
    wounds: Vec<(Victim, Harm, Instant)>,
    deck: Vec<(Victim, Harm)>,
    report: Report,
    last_word: Instant,
}

pub fn conduct(parent: &Pipe, (seed, time): (u64, Duration)) {
    let plans = std::array::from_fn(|number| Plan {
        store_bytes: if number == LASTING_NODE { 8 * MIB } else { 16 * MIB },
        spill_bytes: if number == LASTING_NODE { 32 * MIB } else { 0 },
        lease: TIMEOUT,
        ..plan(&format!("number={number}"), "")
    });
    let mut conductor = Conductor {
        parent,
        ledger: Ledger::open(),
        dice: Dice::new("faults", seed),
        nodes: cluster(&Site { path: Path::Readv, address: String::new() }, plans),
        players: Default::default(),
        wounds: Vec::new(),
        deck: Vec::new(),
        report: Report::new(),
        last_word: Instant::now(),
    };
    let outcome = catch_unwind(AssertUnwindSafe(|| conductor.run(time)));
    conductor.report.lines(conductor.ledger).into_iter().for_each(|line| parent.say(Some(line)));
    if outcome.is_err() {
        conductor.report.last_faults().for_each(|line| parent.say(Some(line)));
    }
    parent.say(None::<String>);
    outcome.unwrap_or_else(|panic| resume_unwind(panic));
    conductor.report.judge(conductor.ledger, time);
    finish(conductor.nodes.into_iter().rev());
}

impl Conductor<'_> {
    fn run(&mut self, time: Duration) {
        for (round, quarters) in [1, 2, 1].into_iter().enumerate() {
            self.start_absent_workers();
            self.await_workers("is ready", |_, account| account.is_ready.load(SeqCst));
            let end = Instant::now() + time / 4 * quarters;
            if round == 0 {
                self.inject(Victim::Node(LEADER), Harm::Kill);
            }
            while Instant::now() < end {
                let calm = self.dice.millis(200..900);
                self.pass(calm);
                let (victim, harm) = self.draw(round == 1);
                self.inject(victim, harm);
            }
            self.checkpoint(round);
        }
        self.dismiss(|_| true);
    }

    /// Faults come from a shuffled deck, so that a short run has many kinds.
    fn draw(&mut self, spares_leader: bool) -> (Victim, Harm) {
        loop {
            let Some((victim, harm)) = self.deck.pop() else {
                let nodes = (0..NODES.len()).map(|number| (Victim::Node(number), number == LASTING_NODE));
                let workers =
                    (0..).zip(CAST).map(|(position, part)| (Victim::Worker(position), part.lasts()));
                for (victim, lasts) in nodes.chain(workers) {
                    let harms = [Harm::Pause, Harm::Freeze, Harm::Kill, Harm::Kill];
                    self.deck.extend(harms[..if lasts { 2 } else { 4 }].iter().map(|&harm| (victim, harm)));
                }
                self.dice.shuffle(&mut self.deck);
                continue;
            };
            let is_spared = spares_leader && (victim, harm) == (Victim::Node(LEADER), Harm::Kill);
            if !is_spared && !self.is_wounded(victim) {
                return (victim, harm);
            }
        }
    }

    fn is_wounded(&self, victim: Victim) -> bool {
        self.wounds.iter().any(|wound| wound.0 == victim)
    }

    fn process(&mut self, victim: Victim) -> &mut Process {
        match victim {
            Victim::Node(number) => &mut self.nodes[number].process,
            Victim::Worker(position) => &mut self.players[position].as_mut().unwrap().process,
        }
    }

    fn inject(&mut self, victim: Victim, harm: Harm) {
        self.ledger.is_rushing.store(true, SeqCst);
        std::thread::sleep(self.dice.millis(12..30));
        let time = match harm {
            Harm::Kill => self.dice.millis(0..600),
            Harm::Pause => self.dice.millis(10..300),
            Harm::Freeze => TIMEOUT + self.dice.millis(200..1000),
        };
        match harm {
            Harm::Kill => self.process(victim).kill(),
            Harm::Pause | Harm::Freeze => self.process(victim).stop(),
        }
        self.ledger.is_rushing.store(false, SeqCst);
        let (class, name) = match victim {
            Victim::Node(number) => {
                (if number == LEADER { "leader" } else { "node" }.into(), NODES[number].into())
            }
            Victim::Worker(position) => {
                self.players[position].take_if(|_| harm == Harm::Kill);
                (format!("{:?}", CAST[position].role).to_lowercase(), CAST[position].to_string())
            }
        };
        self.report.count_fault(class, name, harm, time);
        self.wounds.push((victim, harm, Instant::now() + time));
    }

    fn start_worker(&mut self, position: usize) {
        let account = &self.ledger.accounts[position];
        for flag in [&account.is_ready, &account.is_resting, &account.must_leave] {
            flag.store(false, SeqCst);
        }
        let arguments = (position, self.dice.below(usize::MAX) as u64);
        let process = self.nodes[CAST[position].home].site.spawn_with(arguments, worker::live);
        self.players[position] = Some(Player { process, beats: 0, silent_ticks: 0 });
    }

    fn start_absent_workers(&mut self) {
        self.ledger.must_rest.store(false, SeqCst);
        for position in 0..CAST.len() {
            if self.players[position].is_none() {
                self.start_worker(position);
            }
        }
    }

    fn heal(&mut self) {
        // A node cannot join while the leader is away.
        let (now, can_join) = (Instant::now(), !self.is_wounded(Victim::Node(LEADER)));
        let is_due = |&mut (victim, harm, due): &mut (Victim, Harm, Instant)| {
            due <= now && (can_join || (victim, harm) != (Victim::Node(MORTAL_NODE), Harm::Kill))
        };
        for (victim, harm, _) in self.wounds.extract_if(.., is_due).collect::<Vec<_>>() {
            match (victim, harm) {
                (Victim::Node(number), Harm::Kill) => self.nodes[number].revive(),
                (Victim::Worker(position), Harm::Kill) => self.start_worker(position),
                _ => self.process(victim).resume(),
            }
        }
    }

    fn tick(&mut self) {
        std::thread::sleep(TICK);
        self.heal();
        for (number, name) in NODES.iter().enumerate() {
            if !self.is_wounded(Victim::Node(number)) {
                assert!(self.nodes[number].process.is_alive(), "{name} has ended by itself");
            }
        }
        for (position, (part, account)) in CAST.iter().zip(&self.ledger.accounts).enumerate() {
            let runs = !self.is_wounded(Victim::Worker(position));
            let Some(player) = self.players[position].as_mut().filter(|_| runs) else { continue };
            assert!(player.process.is_alive() || account.must_leave.load(SeqCst), "{part} has failed");
            let beats = account.beats.load(SeqCst);
            let is_silent = std::mem::replace(&mut player.beats, beats) == beats;
            player.silent_ticks = if is_silent { player.silent_ticks + 1 } else { 0 };
            let call = (account.call.load(SeqCst) as usize).checked_sub(1).map(|verb| Verb::ALL[verb]);
            assert!(player.silent_ticks < CALL_TICKS_MAX, "{part} hangs in {call:?}");
        }
        if self.last_word.elapsed() > PROGRESS_PERIOD {
            self.last_word = Instant::now();
            self.parent.say(Some(self.report.progress(self.ledger)));
        }
    }

    fn pass(&mut self, time: Duration) {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.tick();
        }
    }

    /// It is patient enough for the watchdog to speak first.
    #[track_caller]
    fn await_workers(&mut self, what: &str, condition: impl Fn(usize, &Account) -> bool) {
        for ticks in 0.. {
            let lags = |&position: &usize| {
                self.players[position].is_some() && !condition(position, &self.ledger.accounts[position])
            };
            let Some(position) = (0..CAST.len()).find(lags) else { return };
            assert!(ticks < 2 * CALL_TICKS_MAX, "waited in vain until {} {what}", CAST[position]);
            self.tick();
        }
    }

    /// These workers must close their peers and exit cleanly.
    fn dismiss(&mut self, chosen: impl Fn(&Part) -> bool) {
        for position in (0..CAST.len()).filter(|&position| chosen(&CAST[position])) {
            self.ledger.accounts[position].must_leave.store(true, SeqCst);
            if let Some(player) = self.players[position].take() {
                player.process.join();
            }
        }
    }

    /// Once the faults have healed, all must work again, and nothing that lasts may have been lost.
    /// The lasting processes are then measured at rest, with the others gone.
    fn checkpoint(&mut self, round: usize) {
        while !self.wounds.is_empty() {
            self.tick();
        }
        let before = self.ledger.accounts.each_ref().map(|account| account.successes.load(SeqCst));
        self.ledger.is_rushing.store(true, SeqCst);
        self.await_workers("works again", |position, account| {
            account.successes.load(SeqCst) >= before[position] + RECOVERY_SUCCESSES
        });
        self.ledger.is_rushing.store(false, SeqCst);
        self.ledger.must_rest.store(true, SeqCst);
        self.await_workers("rests", |_, account| account.is_resting.load(SeqCst));
        self.dismiss(|part| !part.lasts());
        self.check_anchors();
        self.pass(TIMEOUT / 4);

        let workers = CAST.iter().zip(&self.players);
        let workers =
            workers.filter_map(|(part, player)| Some((part.to_string(), &player.as_ref()?.process)));
        let nodes = [LEADER, LASTING_NODE].into_iter().filter(|&number| number != LEADER || round < 2);
        let nodes = nodes.map(|number| (NODES[number].to_owned(), &self.nodes[number].process));
        for (name, process) in nodes.chain(workers) {
            self.report.record_usage(name, Usage::of(process.id()));
        }
    }

    fn check_anchors(&self) {
        let peer = self.nodes[LEADER].site.peer();
        assert_nodes(&peer, &self.nodes.each_ref());
        for key in ANCHORS {
            // On a busy machine a healthy source may miss its short lease.
            let mut fetched = None;
            happens_within(PROMPTLY, || {
                fetched.insert(peer.get([key], &FetchOptions::default().wait(TIMEOUT))).is_ok()
            });
            let tensors = fetched.unwrap().unwrap_or_else(|error| panic!("{key} is lost: {error}"));
            assert_eq!(stamp_of(key, &tensors[0].view().to_vec(), LARGE), 0);
        }
    }
}
