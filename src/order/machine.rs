//! One rank's part in the global order of blocking steps.
//!
//! Calls and messages go in, and [`Action`]s come out. Messages between two ranks must arrive in
//! the order sent, until both have called [`Order::lose`]. `docs/order.md` has the argument.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::step::{Action, Comm, GroupId, Launch, Message, RankId, StepId};
use crate::error::{Error, Result, ensure, error};

/// The steps that one rank holds. Each reader and each group asks for two at a time.
const STEPS_MAX: usize = 1 << 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Stage {
    /// The step has no place in the schedule.
    Waiting,
    Proposed(u64),
    Committed(u64),
    Launched,
}

/// What a coordinator hears from each rank of a step, once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Ack {
    Ready,
    Proposed,
    Started,
    Done,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Step<C> {
    /// `None` at a coordinator that has only heard of it from others.
    payload: Option<C>,
    stage: Stage,
    /// The ranks that have sent each [`Ack`].
    heard: [BTreeSet<RankId>; 4],
    /// It has been launched here to create its communicator.
    creates: bool,
    /// A rank has no room to keep that communicator.
    is_last: bool,
}

impl<C> Step<C> {
    fn new(payload: Option<C>) -> Self {
        Self { payload, stage: Stage::Waiting, heard: Default::default(), creates: false, is_last: false }
    }

    /// Returns how many ranks have said it.
    fn hear(&mut self, from: RankId, ack: Ack) -> Result<usize> {
        let is_due = match ack {
            Ack::Ready => self.stage == Stage::Waiting,
            Ack::Proposed => self.payload.is_some(),
            Ack::Started | Ack::Done => matches!(self.stage, Stage::Committed(_) | Stage::Launched),
        };
        let heard = &mut self.heard[ack as usize];
        ensure!(is_due && heard.insert(from), Io, "it said {ack:?} of a step twice, or out of turn");
        Ok(heard.len())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Group {
    /// In rank order.
    ranks: Arc<[RankId]>,
    serial: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Order<C> {
    me: RankId,
    pairs_max: usize,
    clock: u64,
    serial: u64,
    steps: BTreeMap<StepId, Step<C>>,
    /// The places of the steps that are proposed or committed.
    schedule: BTreeSet<(u64, StepId)>,
    running: Option<StepId>,
    /// The generation of the pair with each other rank, where that is not 0.
    generations: BTreeMap<RankId, u64>,
    groups: BTreeMap<GroupId, Group>,
    /// The communicators that exist, with the timestamp of their last step.
    built: BTreeMap<Comm, u64>,
    actions: VecDeque<Action<C>>,
    #[cfg(any(test, debug_assertions))]
    by_arrival: bool,
}

impl<C: Clone> Order<C> {
    /// It keeps at most `pairs_max` communicators of pairs. One more may exist for a single step.
    pub fn new(me: RankId, pairs_max: usize) -> Self {
        let (steps, schedule, generations, groups, built, actions) = Default::default();
        Self {
            me,
            pairs_max,
            clock: 0,
            serial: 0,
            steps,
            schedule,
            running: None,
            generations,
            groups,
            built,
            actions,
            #[cfg(any(test, debug_assertions))]
            by_arrival: false,
        }
    }

    /// Keeps each step at its first place, to show that this deadlocks. No release build has it.
    #[cfg(any(test, debug_assertions))]
    pub fn by_arrival(self, by_arrival: bool) -> Self {
        Self { by_arrival, ..self }
    }

    pub fn poll_action(&mut self) -> Option<Action<C>> {
        if self.actions.is_empty() {
            self.launch_next();
        }
        self.actions.pop_front()
    }

    pub fn is_idle(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn has_step(&self, step: StepId) -> bool {
        self.steps.contains_key(&step)
    }

    /// The ranks whose silence would hold something up here.
    pub fn awaited(&self) -> BTreeSet<RankId> {
        self.steps.keys().flat_map(|&step| self.correspondents(step.comm)).collect()
    }

    /// Whom this rank talks to about a communicator: a group's ranks talk only to its coordinator.
    pub fn correspondents(&self, comm: Comm) -> Vec<RankId> {
        let ranks = self.ranks(&comm);
        let reach =
            if matches!(comm, Comm::Group(_)) && ranks.first() != Some(&self.me) { 1 } else { usize::MAX };
        ranks.iter().copied().filter(|&rank_id| rank_id != self.me).take(reach).collect()
    }

    /// Asks another rank for a transfer into memory that is ready.
    pub fn read(&mut self, owner: RankId, payload: C) {
        self.serial += 1;
        let step = StepId { coordinator: self.me, comm: self.pair_with(owner), serial: self.serial };
        self.send(owner, Message::Request(step, Some(payload.clone())));
        self.steps.insert(step, Step::new(Some(payload)));
        self.note_arrival(step);
    }

    /// `ranks` are two or more, distinct, in rank order, and include this one. Rank 0 opens the group
    /// before another submits.
    pub fn open_group(&mut self, group_id: GroupId, ranks: Arc<[RankId]>) {
        self.groups.insert(group_id, Group { ranks, serial: 0 });
    }

    pub fn has_group(&self, group_id: GroupId) -> bool {
        self.groups.contains_key(&group_id)
    }

    /// Submits a group's next collective, on memory that is ready.
    pub fn collect(&mut self, group_id: GroupId, payload: C) {
        let Some(group) = self.groups.get_mut(&group_id) else {
            return self.actions.push_back(Action::Ended(payload, Err(retired())));
        };
        group.serial += 1;
        let step = StepId { coordinator: group.ranks[0], comm: Comm::Group(group_id), serial: group.serial };
        self.steps.entry(step).or_insert_with(|| Step::new(None)).payload = Some(payload);
        self.tell_coordinator(step, Message::Ready(step));
    }

    /// Ends a group's collectives on all its ranks, and its communicator.
    pub fn close_group(&mut self, group_id: GroupId, cause: &Error) {
        let comm = Comm::Group(group_id);
        match self.running.filter(|&step| step.comm == comm && self.has_step(step)) {
            // The others may be about to enter a call that cannot be interrupted, so the coordinator decides.
            Some(step) if step.coordinator != self.me => {
                self.send(step.coordinator, Message::Retire { comm, culprit: None, cause: cause.clone() });
            }
            _ => self.retire(comm, None, cause, true),
        }
    }

    /// The device has nothing left to do before the running step.
    pub fn start(&mut self) {
        if let Some(step) = self.running.filter(|step| self.steps.contains_key(step)) {
            self.tell_coordinator(step, Message::Started(step));
        }
    }

    /// The running step has ended on the device, or has stopped after a [`Action::Release`].
    pub fn finish(&mut self) {
        if let Some(step) = self.running.take().filter(|step| self.steps.contains_key(step)) {
            self.tell_coordinator(step, Message::Done { step, is_last: self.steps[&step].is_last });
        }
    }

    /// The running step has failed on the device.
    pub fn fail(&mut self, cause: &Error) {
        if let Some(step) = self.running.take() {
            self.drop_step(step, cause);
        }
    }

    /// Fails a step at any stage. The vendors pair calls by position, so its communicator goes too.
    pub fn drop_step(&mut self, step: StepId, cause: &Error) {
        if self.steps.contains_key(&step) {
            self.retire(step.comm, Some(step), cause, true);
        }
    }

    /// Fails the steps of a rank that is dead or silent, and forgets it. It does likewise if it wakes.
    pub fn lose(&mut self, rank_id: RankId, cause: &Error) {
        for (_, payload) in self.drop_steps(self.pair_with(rank_id)) {
            self.actions.push_back(Action::Ended(payload, Err(cause.clone())));
        }
        self.generations.remove(&rank_id);
        let groups = self.groups.keys().map(|&group_id| Comm::Group(group_id));
        for comm in groups.filter(|&comm| self.correspondents(comm).contains(&rank_id)).collect::<Vec<_>>() {
            self.retire(comm, None, cause, true);
        }
        self.actions.retain(|action| !matches!(action, Action::Send(to, _) if *to == rank_id));
    }

    /// An error means that `from` has broken the protocol.
    pub fn handle(&mut self, from: RankId, message: Message<C>) -> Result<()> {
        let (comm, is_own) = match &message {
            Message::Retire { comm, .. } => (*comm, true),
            Message::Request(step, _) | Message::Commit(step, _) | Message::Confirm { step, .. } => {
                (step.comm, step.coordinator == from)
            }
            Message::Ready(step)
            | Message::Propose(step, _)
            | Message::Started(step)
            | Message::Done { step, .. } => (step.comm, step.coordinator == self.me),
        };
        let current = match comm {
            Comm::Pair { .. } => comm == self.pair_with(from),
            Comm::Group(group_id) => self.groups.contains_key(&group_id),
        };
        if !current {
            if matches!(message, Message::Ready(_)) {
                self.send(from, Message::Retire { comm, culprit: None, cause: retired() });
            }
            return Ok(());
        }
        ensure!(self.ranks(&comm).contains(&from) && is_own, Io, "it spoke of a step that is not its own");
        ensure!(self.steps.len() <= STEPS_MAX, LimitExceeded, "more than {STEPS_MAX} steps are waiting");
        self.apply(from, message)
    }

    fn apply(&mut self, from: RankId, message: Message<C>) -> Result<()> {
        match message {
            Message::Ready(id) => {
                ensure!(matches!(id.comm, Comm::Group(_)), Io, "it took a transfer for a collective");
                let size = self.ranks(&id.comm).len();
                if self.steps.entry(id).or_insert_with(|| Step::new(None)).hear(from, Ack::Ready)? == size {
                    self.tell_others(id.comm, &Message::Request(id, None));
                    self.note_arrival(id);
                }
            }
            Message::Request(id, payload) => {
                if let (Comm::Pair { .. }, Some(payload)) = (id.comm, payload) {
                    self.steps.entry(id).or_insert_with(|| Step::new(Some(payload)));
                }
                ensure!(self.step(id)?.stage == Stage::Waiting, Io, "it requested a step twice");
                self.clock += 1;
                self.place(id, Stage::Proposed(self.clock));
                self.send(id.coordinator, Message::Propose(id, self.clock));
            }
            Message::Propose(id, time) => {
                let others = self.ranks(&id.comm).len() - 1;
                self.raise_clock(time)?;
                let step = self.step(id)?;
                let is_requested =
                    matches!(id.comm, Comm::Pair { .. }) || step.heard[Ack::Ready as usize].len() > others;
                ensure!(is_requested, Io, "it proposed a step that was not requested");
                if step.hear(from, Ack::Proposed)? == others {
                    self.clock += 1;
                    self.place(id, Stage::Committed(self.clock));
                    self.tell_others(id.comm, &Message::Commit(id, self.clock));
                }
            }
            Message::Commit(id, time) => {
                let is_due = matches!(self.step(id)?.stage, Stage::Proposed(proposal) if proposal <= time);
                ensure!(is_due, Io, "it committed a step out of turn");
                self.raise_clock(time)?;
                self.place(id, Stage::Committed(time));
            }
            Message::Started(id) => {
                if self.step(id)?.hear(from, Ack::Started)? == self.ranks(&id.comm).len() {
                    self.actions.push_back(Action::Underway(id));
                }
            }
            Message::Done { step: id, is_last } => {
                let (size, step) = (self.ranks(&id.comm).len(), self.step(id)?);
                step.is_last |= is_last;
                if step.hear(from, Ack::Done)? == size {
                    let confirm = Message::Confirm { step: id, is_last: step.is_last };
                    self.tell_others(id.comm, &confirm);
                    self.apply(self.me, confirm)?;
                }
            }
            Message::Confirm { step: id, is_last } => {
                let has_ended = self.running != Some(id) && self.step(id)?.stage == Stage::Launched;
                ensure!(has_ended, Io, "it confirmed a step that has not ended");
                let has_room = !self.step(id)?.is_last;
                ensure!(is_last || has_room, Io, "it kept a communicator that has no room here");
                let payload = self.remove(id);
                self.actions.extend(payload.map(|payload| Action::Ended(payload, Ok(()))));
                if is_last {
                    self.retire(id.comm, None, &retired(), false);
                }
            }
            Message::Retire { comm, culprit, cause } => {
                let relays = matches!(comm, Comm::Group(_)) && self.ranks(&comm)[0] == self.me;
                self.retire(comm, culprit, &cause, relays);
            }
        }
        Ok(())
    }

    fn step(&mut self, id: StepId) -> Result<&mut Step<C>> {
        self.steps.get_mut(&id).ok_or_else(|| error!(Io, "it spoke of an unknown step"))
    }

    fn raise_clock(&mut self, time: u64) -> Result<()> {
        ensure!(time <= u64::MAX / 2, Io, "its clock is out of range");
        self.clock = self.clock.max(time);
        Ok(())
    }

    fn place(&mut self, id: StepId, stage: Stage) {
        let step = self.steps.get_mut(&id).expect("the caller has looked it up");
        #[cfg(any(test, debug_assertions))]
        if let (true, Stage::Proposed(arrival)) = (self.by_arrival, step.stage) {
            step.stage = Stage::Committed(arrival);
            return;
        }
        if let Stage::Proposed(time) | Stage::Committed(time) = std::mem::replace(&mut step.stage, stage) {
            self.schedule.remove(&(time, id));
        }
        if let Stage::Proposed(time) | Stage::Committed(time) = stage {
            self.schedule.insert((time, id));
        }
    }

    /// A coordinator holds no place for a step until it commits it.
    fn note_arrival(&mut self, _id: StepId) {
        #[cfg(any(test, debug_assertions))]
        if self.by_arrival {
            self.clock += 1;
            self.place(_id, Stage::Proposed(self.clock));
        }
    }

    fn launch_next(&mut self) {
        let Some(&(time, id)) = self.schedule.first().filter(|_| self.running.is_none()) else { return };
        let committed = self.steps.get(&id).filter(|step| matches!(step.stage, Stage::Committed(_)));
        let Some(payload) = committed.and_then(|step| step.payload.clone()) else { return };
        let creates = !self.built.contains_key(&id.comm);
        let is_pair = matches!(id.comm, Comm::Pair { .. });
        let Some(is_last) = (if is_pair { self.admit(id.comm) } else { Some(false) }) else { return };
        self.built.insert(id.comm, time);
        self.schedule.pop_first();
        let step = self.steps.get_mut(&id).expect("it is in the schedule");
        (step.stage, step.creates, step.is_last) = (Stage::Launched, creates, step.is_last || is_last);
        self.running = Some(id);
        let ranks = self.ranks(&id.comm);
        let rank = ranks.iter().position(|&rank_id| rank_id == self.me).expect("it takes part") as u32;
        let launch = Launch { step: id, payload, creates, rank, size: ranks.len() as u32 };
        self.actions.push_back(Action::Launch(launch));
    }

    /// Whether a pair's next step may be launched, and if so whether it must be its communicator's last.
    ///
    /// Only an idle pair is evicted, since the partner of any other may be in a call. With none idle, the
    /// new communicator serves one step. Both waits are for a step that has ended here, and so ends everywhere.
    fn admit(&mut self, pair: Comm) -> Option<bool> {
        let steps_of = |comm: Comm| self.steps.iter().filter(move |(id, _)| id.comm == comm);
        if self.built.contains_key(&pair) {
            // The confirmation of its first step says whether it stays.
            return steps_of(pair).all(|(_, step)| !step.creates).then_some(false);
        }
        let pairs = self.built.iter().filter(|(comm, _)| matches!(comm, Comm::Pair { .. }));
        match pairs.clone().count().cmp(&self.pairs_max) {
            Ordering::Less => return Some(false),
            Ordering::Greater => return None,
            Ordering::Equal => {}
        }
        let idle = pairs.filter(|&(&comm, _)| steps_of(comm).next().is_none());
        let Some((&oldest, _)) = idle.min_by_key(|&(_, &used)| used) else { return Some(true) };
        self.retire(oldest, None, &retired(), true);
        Some(false)
    }

    fn retire(&mut self, comm: Comm, culprit: Option<StepId>, cause: &Error, announces: bool) {
        if announces {
            self.tell_others(comm, &Message::Retire { comm, culprit, cause: cause.clone() });
        }
        let dropped = self.drop_steps(comm);
        let partner = match comm {
            Comm::Pair { generation, .. } => {
                let partner = self.correspondents(comm)[0];
                self.generations.insert(partner, generation + 1);
                Some(partner)
            }
            Comm::Group(group_id) => {
                self.groups.remove(&group_id);
                None
            }
        };
        for (id, payload) in dropped {
            match partner {
                Some(owner) if culprit != Some(id) => self.read(owner, payload),
                _ => self.actions.push_back(Action::Ended(payload, Err(cause.clone()))),
            }
        }
    }

    /// Releases a communicator. Returns those of its steps that were submitted here.
    fn drop_steps(&mut self, comm: Comm) -> Vec<(StepId, C)> {
        if self.built.remove(&comm).is_some() {
            self.actions.push_back(Action::Release(comm));
        }
        let ids: Vec<_> = self.steps.keys().copied().filter(|step| step.comm == comm).collect();
        ids.into_iter().filter_map(|id| Some((id, self.remove(id)?))).collect()
    }

    /// Returns its payload if it was submitted here.
    fn remove(&mut self, id: StepId) -> Option<C> {
        let step = self.steps.remove(&id)?;
        if let Stage::Proposed(time) | Stage::Committed(time) = step.stage {
            self.schedule.remove(&(time, id));
        }
        step.payload.filter(|_| id.coordinator == self.me || matches!(id.comm, Comm::Group(_)))
    }

    fn pair_with(&self, other: RankId) -> Comm {
        let generation = self.generations.get(&other).copied().unwrap_or(0);
        Comm::Pair { ranks: [self.me.min(other), self.me.max(other)], generation }
    }

    fn ranks<'a>(&'a self, comm: &'a Comm) -> &'a [RankId] {
        match comm {
            Comm::Pair { ranks, .. } => ranks,
            Comm::Group(group_id) => self.groups.get(group_id).map_or(&[], |group| &group.ranks),
        }
    }

    fn send(&mut self, to: RankId, message: Message<C>) {
        self.actions.push_back(Action::Send(to, message));
    }

    fn tell_others(&mut self, comm: Comm, message: &Message<C>) {
        self.correspondents(comm).into_iter().for_each(|rank_id| self.send(rank_id, message.clone()));
    }

    fn tell_coordinator(&mut self, step: StepId, message: Message<C>) {
        if step.coordinator == self.me {
            self.apply(self.me, message).expect("a coordinator keeps to the protocol with itself");
        } else {
            self.send(step.coordinator, message);
        }
    }

    #[cfg(test)]
    pub fn steps(&self) -> impl Iterator<Item = (StepId, Option<&C>)> {
        self.steps.iter().map(|(&id, step)| (id, step.payload.as_ref()))
    }
}

fn retired() -> Error {
    error!(PeerLost, "the communicator has been retired")
}
