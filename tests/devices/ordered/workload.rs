//! Eight processes, one to a device, in patterns that deadlock without an order.

use super::*;

const SIZE: u32 = 8;
/// The devices of each group, by rank.
const GROUPS: [&[u32]; 5] = [&[0, 1, 2, 3, 4, 5, 6, 7], &[0, 1, 2, 3], &[5, 4, 3, 2], &[7, 0, 4], &[6, 1]];

fn spawn_ranks<A: Message + Copy>(
    site: &Site,
    arguments: A,
    body: fn(&Site, &Pipe, (u32, A)),
) -> Vec<Process> {
    (0..SIZE).map(|rank| site.spawn_with((rank, arguments), body)).collect()
}

/// The bytes that other ranks have sent this one all came through the vendor's library, and no others.
#[track_caller]
fn assert_received(len_bytes: u64) {
    let greetings = if vendor() == Transport::Hccl { u64::from(SIZE) - 1 } else { 0 };
    assert_eq!(counter("received_bytes"), len_bytes + greetings);
    assert_eq!(["h2d_bytes", "d2h_bytes", "ipc_bytes"].map(counter), [0; 3]);
}

/// Each rank publishes `offered`, fetches `wanted` in one batch, and deletes `deleted`.
fn exchange(site: &Site, rank: u32, offered: &[String], wanted: &[String], deleted: &[String]) {
    let peer = peer(site);
    let group = peer.group("all", rank, SIZE, PATIENCE).unwrap();
    let tensor = |memory: &Memory| memory.strided(0, DType::F32, &[2, 3], &[12, 4]);
    peer.publish(offered.iter().map(|key| (key, tensor(&of_key(rank, key, 24)))), &version(0)).unwrap();
    group.barrier().unwrap();
    let targets: Vec<_> = wanted.iter().map(|key| (key, marked(rank, 24))).collect();
    let receipt = peer.fetch(targets.iter().map(|(key, target)| (key, tensor(target))), &waiting()).unwrap();
    targets.iter().for_each(|(key, target)| target.assert_holds(key));
    assert_eq!(receipt.transports, [vendor()]);
    group.barrier().unwrap();
    peer.delete(deleted, None).unwrap();
    group.barrier().unwrap();
    assert!(wanted.iter().all(|key| !exists(&peer, key)));
    assert_received(7 * 24);
    assert_eq!(counter("comms_made"), 7);
}

#[test]
fn eight_processes_each_fetch_a_key_of_their_own_from_all() {
    on_both(|site| {
        let ranks = spawn_ranks(site, (), |site, _, (rank, ())| {
            let (offered, wanted): (Vec<_>, Vec<_>) =
                (0..SIZE).map(|other| (format!("{rank}_{other}"), format!("{other}_{rank}"))).unzip();
            exchange(site, rank, &offered, &wanted, &offered);
        });
        ranks.into_iter().for_each(Process::join);
    });
}

#[test]
fn eight_processes_gather_each_others_keys_and_all_delete_them() {
    on_both(|site| {
        let ranks = spawn_ranks(site, (), |site, _, (rank, ())| {
            let all: Vec<_> = (0..SIZE).map(|other| format!("device_id_{other}")).collect();
            let mut others = all.clone();
            exchange(site, rank, &[others.remove(rank as usize)], &others, &all);
        });
        ranks.into_iter().for_each(Process::join);
    });
}

/// Seeded choices, which every rank makes alike.
struct Dice(Payload, u64);

impl Dice {
    fn below(&mut self, bound: u32) -> u32 {
        self.1 += 1;
        (self.0.word(self.1) % u64::from(bound)) as u32
    }

    /// Mostly few, sometimes thousands.
    fn count(&mut self) -> usize {
        let bound = 1 << self.below(14);
        1 + self.below(bound) as usize
    }
}

/// An op, and what its memory must then hold.
type Posted = (Op, Memory, Vec<u8>);

struct Player {
    device: u32,
    /// By their index in `GROUPS`.
    groups: Vec<Option<Group>>,
    peer: Peer,
    received_bytes: u64,
    reductions: u64,
}

impl Player {
    fn new(site: &Site, device: u32) -> Self {
        let peer = peer(site);
        let join = |(index, devices): (usize, &&[u32])| {
            let rank = devices.iter().position(|&other| other == device)?;
            Some(peer.group(&format!("g{index}"), rank as u32, devices.len() as u32, PATIENCE).unwrap())
        };
        Self {
            device,
            groups: GROUPS.iter().enumerate().map(join).collect(),
            peer,
            received_bytes: 0,
            reductions: 0,
        }
    }

    fn barrier(&self) {
        self.groups[0].as_ref().unwrap().barrier().unwrap();
    }

    fn transfer(&mut self, key: &str, owner: u32, reader: u32, len_bytes: usize) -> Option<Posted> {
        let bytes = Payload::of(key, 0).bytes(len_bytes);
        if self.device == owner {
            let source = holding(owner, &bytes);
            return Some((
                self.peer.send([(key, source.view())], PATIENCE, &version(0)).unwrap(),
                source,
                bytes,
            ));
        }
        let target = (self.device == reader).then(|| marked(reader, len_bytes))?;
        self.received_bytes += len_bytes as u64;
        Some((self.peer.fetch_async([(key, target.view())], &waiting()).unwrap(), target, bytes))
    }

    fn collective(&mut self, index: usize, kind: u32, salt: u64, count: usize) -> Option<Posted> {
        let group = self.groups[index].as_ref()?;
        let (rank, size, part_bytes) = (group.rank(), group.size(), 4 * count);
        let (whole, own) =
            (count * size as usize, part_bytes * rank as usize..part_bytes * (rank as usize + 1));
        let of = |rank, count| bytes_of(addends(salt, rank, count));
        let [part, all] = [count, whole].map(|count| holding(self.device, &of(rank, count)));
        let (out, root) = (marked(self.device, 4 * whole), salt as u32 % size);
        let [part_view, all_view, out_view] = [&part, &all, &out].map(|memory| memory.typed(DType::I32));
        let (op, memory, expected, parts_received) = match kind {
            0 => (
                group.all_reduce_async(&part_view, ReduceOp::Sum),
                part,
                bytes_of(sums(salt, size, count)),
                0,
            ),
            1 => {
                let expected = bytes_of(sums(salt, size, whole))[own].to_vec();
                (group.reduce_scatter_async(&part_view, &all_view, ReduceOp::Sum), part, expected, 0)
            }
            2 => (group.broadcast_async(&part_view, root), part, of(root, count), u32::from(rank != root)),
            3 => {
                let expected = (0..size).flat_map(|other| of(other, count)).collect();
                (group.all_gather_async(&out_view, &part_view), out, expected, size - 1)
            }
            _ => {
                let expected = (0..size).flat_map(|other| of(other, whole)[own.clone()].to_vec()).collect();
                (group.all_to_all_async(&out_view, &all_view, None, None), out, expected, size - 1)
            }
        };
        self.received_bytes += u64::from(parts_received) * part_bytes as u64;
        self.reductions += u64::from(kind < 2);
        Some((op.unwrap(), memory, expected))
    }

    /// Posts everything at once. Nothing keeps the ranks in step, so rounds overlap too.
    fn play(&mut self, round: u64) {
        let (mut dice, mut posted) = (Dice(Payload::of("round", round), 0), Vec::new());
        for index in 0..12 {
            let (salt, count, owner) = (round * 16 + index, dice.count(), dice.below(SIZE));
            posted.extend(match dice.below(6) {
                0 => self.collective(dice.below(GROUPS.len() as u32) as usize, dice.below(5), salt, count),
                _ => self.transfer(
                    &format!("k{salt}"),
                    owner,
                    (owner + 1 + dice.below(SIZE - 1)) % SIZE,
                    count,
                ),
            });
        }
        posted.into_iter().for_each(settle);
    }
}

#[track_caller]
fn settle((op, memory, expected): Posted) {
    assert!(op.wait(PATIENCE), "an op hangs");
    assert_eq!(op.result().unwrap().transports, [vendor()]);
    assert_same(&memory.bytes(), &expected, "an op's memory");
}

const ROUNDS: u64 = 200;
/// Fresh processes take over after this many, which keeps each scenario within its time on a busy machine.
const ROUNDS_AT_ONCE: usize = 50;

fn play_rounds(site: &Site) {
    let first: u64 = std::env::var("BLACK_BOX_FIRST_ROUND").unwrap().parse().unwrap();
    let ranks = spawn_ranks(site, first, |site, parent, (device, first)| {
        let mut player = Player::new(site, device);
        for round in (first..).take(ROUNDS_AT_ONCE) {
            player.play(round);
            parent.say("played");
        }
        assert_received(player.received_bytes);
        assert_eq!(counter(&call("AllReduce")) + counter(&call("ReduceScatter")), player.reductions);
        player.barrier();
    });
    (0..ROUNDS_AT_ONCE).for_each(|_| ranks.iter().for_each(|rank| rank.expect("played")));
    ranks.into_iter().for_each(Process::join);
}

#[test]
fn eight_processes_mix_transfers_with_collectives_in_overlapping_groups() {
    for first in (0..ROUNDS).step_by(ROUNDS_AT_ONCE) {
        on_both_with(|| Machine::new().set("BLACK_BOX_FIRST_ROUND", first.to_string()), play_rounds);
    }
}

#[test]
fn the_same_mix_ends_with_too_few_communicators_for_all_pairs() {
    on_both_with(
        || Machine::new().set("TENSORWIRE_COMMUNICATORS", "2"),
        |site| {
            let ranks = spawn_ranks(site, (), |site, _, (device, ())| {
                let mut player = Player::new(site, device);
                (0..10).for_each(|round| player.play(round));
                player.barrier();
                assert!(counter("comms_made") > 12 && counter("received_bytes") >= player.received_bytes);
                // Retiring a pair aborts no call. NCCL counts an idle one, and HCCL only a call.
                assert!(vendor() == Transport::Nccl || counter("aborts") == 0);
                assert_eq!(counter("cuMemAlloc_v2") + counter("aclrtMalloc"), 1, "staging was set aside");
            });
            ranks.into_iter().for_each(Process::join);
        },
    );
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "a release build cannot launch in arrival order")]
fn the_same_mix_deadlocks_in_arrival_order() {
    let deadlocks = |vendor| {
        let machine = Machine::new().set("TENSORWIRE_DEBUG_ARRIVAL_ORDER", "1");
        unjudged(&machine, vendor, &[Path::Readv], |site| {
            let ranks = spawn_ranks(site, (), |site, parent, (device, ())| {
                // One at a time, since the doubles cannot see a cycle of devices that wait for an id.
                let mut player = Player::new(site, device);
                for (owner, reader) in
                    (0..SIZE).flat_map(|owner| (0..owner).map(move |reader| (owner, reader)))
                {
                    player
                        .transfer(&format!("{owner}_{reader}"), owner, reader, 1)
                        .into_iter()
                        .for_each(settle);
                    player.barrier();
                }
                for index in 0..GROUPS.len() {
                    player.collective(index, 0, 0, 1).into_iter().for_each(settle);
                    player.barrier();
                }
                parent.say("connected");
                (0..ROUNDS).for_each(|round| player.play(round));
            });
            ranks.iter().for_each(|rank| rank.expect("connected"));
            happens_within(PATIENCE, || !doubles::reports("deadlock").is_empty());
            // They abort and print why, or fail for the loss of one that has. The rest end with this process.
            std::mem::forget(ranks);
        });
        assert_eq!(machine.reports("violation"), [""; 0]);
        !machine.reports("deadlock").is_empty()
    };
    for vendor in VENDORS {
        // A deadlock takes unlucky timing, which now and then does not come within one run.
        assert!((0..3).any(|_| deadlocks(vendor)), "{vendor} has not deadlocked");
    }
}
