//! Communicators: their ids, the memory that their ranks share, and the meeting that makes them.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};

use crate::deadlock::Node;
use crate::device::{DeviceId, Vendor};
use crate::shared::{self, Address, Mapping, PAGE_BYTES, Process, Word};
use crate::sim::Sim;

pub const RANKS_MAX: usize = 64;
/// A transfer moves this much at a time, and only while both of its ends are running.
pub const WINDOW_BYTES: usize = 128 << 10;
const WINDOWS_OFFSET: usize = size_of::<Meeting>().next_multiple_of(PAGE_BYTES);
const ID_MAGIC: u64 = u64::from_le_bytes(*b"doubleid");

/// How far a rank has come. A rank that is not there has 0.
pub mod stage {
    /// It has called init, which waits behind its device's other steps.
    pub const CALLED: u64 = 1;
    pub const STARTED: u64 = 2;
    /// It has seen that all ranks have started.
    pub const READY: u64 = 3;
}

/// What a rank shows the others. Only that rank writes it.
#[repr(C)]
pub struct Member {
    pub node: Word,
    /// Ranks on one device of one host are refused.
    host: Word,
    pub stage: Word,
    /// It has aborted or destroyed its communicator.
    pub left: Word,
    /// For each peer, the `connection` bits that this rank has asked for.
    pub asked: [Word; RANKS_MAX],
}

/// One direction between two ranks. Transfers are numbered from 1.
#[repr(C)]
pub struct Lane {
    /// For the sender and the receiver, the last transfer of the step that it has started.
    pub horizons: [Word; 2],
    /// The transfer that the receiver is running, and what it expects of it.
    pub posted: Word,
    pub posted_bytes: Word,
    pub posted_tag: Word,
    /// All bytes that the sender has put into the window, and that the receiver has taken.
    pub written: Word,
    pub read: Word,
}

#[repr(C)]
struct Meeting {
    /// The arguments that all ranks must agree on.
    size: Word,
    config: Word,
    members: [Member; RANKS_MAX],
    lanes: [Lane; RANKS_MAX * RANKS_MAX],
}

fn meeting(mapping: &Mapping) -> &Meeting {
    // SAFETY: every mapping of an id's file starts with a meeting, which is only atomics.
    unsafe { &*(mapping.address as *const Meeting) }
}

/// The words of a unique id or root info: magic, maker, file, and the file's random name.
pub type Id = [u64; 4];

fn file_name(nonce: u64) -> String {
    format!("doubles-id-{nonce:016x}")
}

/// An id that this process made. As with a vendor's listener, it lasts until all ranks have come.
pub struct OpenId {
    _file: File,
    mapping: Mapping,
}

impl OpenId {
    pub fn is_used_up(&self) -> bool {
        let meeting = meeting(&self.mapping);
        let members = &meeting.members[..meeting.size.get() as usize];
        !members.is_empty() && members.iter().all(|member| member.stage.get() >= stage::CALLED)
    }
}

/// What the host has yet to see finish on a non-blocking communicator.
#[derive(Clone, Copy)]
pub struct Pending {
    /// The init or group. A finalize has none.
    pub step: Option<u64>,
    pub polled: bool,
}

pub struct Comm {
    pub device: DeviceId,
    pub rank: usize,
    pub size: usize,
    mapping: Mapping,
    pub maker: Node,
    /// The members' boards, as far as they have been needed.
    boards: Vec<Option<Process>>,
    /// For each peer, the number of the last send and the last receive.
    pub issued: Vec<[u64; 2]>,
    /// For each peer, the `connection` bits that stand.
    pub connected: Vec<u64>,
    pub is_ready: bool,
    /// Init found two ranks on one device.
    pub shares_device: bool,
    /// The vendor's code of the failure that ended it, or 0.
    pub error: i32,
    pub aborted: bool,
    pub blocking: bool,
    pub pending: Option<Pending>,
    /// Some thread is inside a call on it.
    pub in_call: bool,
    pub finalized: bool,
    /// Device memory that it takes.
    pub buffer_bytes: usize,
    /// HCCL's destroy has said AGAIN.
    pub said_again: bool,
    /// The ranges that its aborted receives were about to write.
    pub unwritten: Vec<(usize, usize)>,
}

impl Comm {
    pub fn members(&self) -> &[Member] {
        &meeting(&self.mapping).members[..self.size]
    }

    pub fn me(&self) -> &Member {
        &self.members()[self.rank]
    }

    pub fn node(&self, rank: usize) -> Node {
        Node(self.members()[rank].node.get())
    }

    fn lane_index(&self, peer: usize, sending: bool) -> usize {
        if sending { self.rank * self.size + peer } else { peer * self.size + self.rank }
    }

    pub fn lane(&self, peer: usize, sending: bool) -> &Lane {
        &meeting(&self.mapping).lanes[self.lane_index(peer, sending)]
    }

    /// It is the sender's while the lane's `written` equals `read`, and otherwise the receiver's.
    pub fn window(&self, peer: usize, sending: bool) -> *mut u8 {
        (self.mapping.address + WINDOWS_OFFSET + self.lane_index(peer, sending) * WINDOW_BYTES) as *mut u8
    }

    pub fn ring(&mut self, rank: usize) {
        let node = self.node(rank);
        if self.boards[rank].is_none() && node.0 != 0 {
            self.boards[rank] = Process::open(node.process());
        }
        self.boards[rank].as_ref().inspect(|board| board.ring());
    }

    pub fn ring_all(&mut self) {
        (0..self.size).for_each(|rank| self.ring(rank));
    }

    pub fn leave(&mut self) {
        self.me().left.set(1);
        self.ring_all();
    }

    /// Takes init as far as it can go, and says whether it has ended.
    pub fn meet(&mut self) -> bool {
        if self.me().stage.get() < stage::STARTED {
            self.me().stage.set(stage::STARTED);
            self.ring_all();
        }
        let is_there = |member: &Member| match member.stage.get() {
            stage::STARTED => member.left.get() == 0,
            stage => stage == stage::READY,
        };
        if self.me().stage.get() < stage::READY && self.members().iter().all(is_there) {
            self.me().stage.set(stage::READY);
            self.ring_all();
        }
        if self.members().iter().any(|member| member.stage.get() < stage::READY) {
            return false;
        }
        let seat = |member: &Member| (member.host.get(), Node(member.node.get()).device());
        let seats: std::collections::BTreeSet<_> = self.members().iter().map(seat).collect();
        self.shares_device = seats.len() < self.size;
        self.is_ready = !self.shares_device;
        true
    }
}

/// The arguments of an init.
pub struct Joining {
    pub id: Id,
    pub rank: usize,
    pub size: usize,
    /// Never 0.
    pub config: u64,
    pub host: u64,
    /// The rank only pretends to come.
    pub absent: bool,
}

impl Sim {
    pub fn create_id(&mut self, vendor: Vendor) -> Id {
        let nonce = RandomState::new().hash_one(0);
        let file = shared::create(&file_name(nonce), WINDOWS_OFFSET + RANKS_MAX * RANKS_MAX * WINDOW_BYTES);
        let maker = Node::new(self.address, self.current(vendor).unwrap_or(Node::UNKNOWN_DEVICE));
        let id = [ID_MAGIC, maker.0, Address::of(&file).0, nonce];
        self.ids.push(OpenId { mapping: Mapping::of(&file, 0, WINDOWS_OFFSET), _file: file });
        id
    }

    /// Makes a communicator whose init has yet to run. `None` if the id's maker has gone.
    pub fn join(&mut self, device: DeviceId, joining: &Joining) -> Option<usize> {
        let &Joining { id: [magic, maker, file, nonce], rank, size, .. } = joining;
        let rule = if device.vendor() == Vendor::Cuda { "N1" } else { "H2" };
        require!(magic == ID_MAGIC, rule, "the id was not made by the library");
        require!(size <= RANKS_MAX, "limit", "the doubles take at most {RANKS_MAX} ranks");
        let (maker, file) = (Node(maker), Address(file).open(&file_name(nonce)));
        let maker_board = Process::open(maker.process())?;
        let file = file.unwrap_or_else(|| violation!(rule, "the id has been used before"));
        let mapping = Mapping::of(&file, 0, WINDOWS_OFFSET + size * size * WINDOW_BYTES);
        let shared = meeting(&mapping);
        for (word, ours) in [(&shared.size, size as u64), (&shared.config, joining.config)] {
            let theirs = word.claim(ours).err().unwrap_or(ours);
            require!(theirs == ours, "mismatch", "the ranks differ in size or config: {theirs} and {ours}");
        }
        if !joining.absent {
            let me = &shared.members[rank];
            let is_first = me.node.claim(Node::new(self.address, device).0).is_ok();
            require!(is_first, rule, "the id has been used before, for rank {rank}");
            me.host.set(joining.host);
            me.stage.set(stage::CALLED);
            maker_board.ring();
        }
        let comm = Comm {
            device,
            rank,
            size,
            mapping,
            maker,
            boards: (0..size).map(|_| None).collect(),
            issued: vec![[0; 2]; size],
            connected: vec![0; size],
            is_ready: false,
            shares_device: false,
            error: 0,
            aborted: false,
            blocking: true,
            pending: None,
            in_call: false,
            finalized: false,
            buffer_bytes: 0,
            said_again: false,
            unwritten: Vec::new(),
        };
        let handle = self.new_handle();
        self.comms.insert(handle, comm);
        Some(handle)
    }

    pub fn comm(&mut self, handle: usize) -> &mut Comm {
        self.comms
            .get_mut(&handle)
            .unwrap_or_else(|| violation!("handle", "{handle:#x} is no live communicator"))
    }

    pub fn remove_comm(&mut self, handle: usize) {
        self.drop_unlaunched_steps(handle);
        let mut comm = self.comms.remove(&handle).expect("the caller has looked it up");
        comm.leave();
        self.device(comm.device).used_bytes -= comm.buffer_bytes;
    }
}
