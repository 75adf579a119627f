//! What ranks do: messages and collectives, and a new group whenever theirs has broken.

use std::sync::atomic::Ordering::SeqCst;

use tensorwire::{Group, ReduceOp};

use super::cast::{RANKS, noise};
use super::ledger::Verb;
use super::worker::{Calls, Worker};
use super::{Dice, TIMEOUT};
use crate::harness::*;

/// The sizes of each rank's part: eager, and rendezvous.
const PART_SIZES: [usize; 4] = [8, 4 * KIB, 48 * KIB, 160 * KIB];

pub fn take_part(worker: &mut Worker) {
    let (rank, calls) = (worker.part.number, worker.calls);
    let buffers = [(); 2].map(|()| Buffer::ordinary(RANKS * PART_SIZES[PART_SIZES.len() - 1]));
    buffers.iter().for_each(Buffer::mark);
    while worker.goes_on() {
        let generation = calls.ledger.generation.load(SeqCst);
        let is_current = || calls.ledger.generation.load(SeqCst) == generation && !calls.is_interrupted();
        let group = calls.make(Verb::Join, || {
            let name = format!("soak/{generation}");
            let (group, joined) = worker.peer.group_async(&name, rank as u32, RANKS as u32, TIMEOUT * 3)?;
            while !joined.wait(MOMENT) {
                if !is_current() {
                    joined.cancel();
                }
            }
            joined.result().map(|_| group)
        });
        // All ranks throw the same dice. None rests in a group, where the others would wait for it.
        let mut dice = Dice::new("ranks", generation);
        while let Some(group) = group.as_ref().filter(|_| is_current())
            && step(group, calls, &mut dice, &buffers).is_some()
        {
            worker.pause();
        }
        let _ = calls.ledger.generation.compare_exchange(generation, generation + 1, SeqCst, SeqCst);
    }
}

fn step(group: &Group, calls: Calls, dice: &mut Dice, [input, out]: &[Buffer; 2]) -> Option<()> {
    let (own, part_bytes) = (group.rank() as usize, PART_SIZES[dice.below(PART_SIZES.len())]);
    let (salt, root) = (dice.below(1 << 32) as u64, dice.below(RANKS));
    let part = |from: usize, to: usize| noise("rank", salt + (from * RANKS + to) as u64, part_bytes);
    let sum = |to: usize| -> Vec<u8> {
        let add = |a: Vec<u8>, b: Vec<u8>| a.iter().zip(b).map(|(a, b)| a.wrapping_add(b)).collect();
        (0..RANKS).map(|from| part(from, to)).reduce(add).unwrap()
    };
    let each = |part: &dyn Fn(usize) -> Vec<u8>| (0..RANKS).map(part).collect::<Vec<_>>().concat();
    let parts =
        |buffer: &Buffer, count: usize| buffer.strided(0, DType::U8, &[(count * part_bytes) as u64], &[1]);
    input.write(0, &each(&|to| part(own, to)));
    let collective = |call: &dyn Fn() -> tensorwire::Result<_>| calls.make(Verb::Collective, call);
    let (receipt, filled, expected) = match dice.below(8) {
        0 => (collective(&|| group.barrier())?, out, Vec::new()),
        1 => (collective(&|| group.broadcast(&parts(input, 1), root as u32))?, input, part(root, 0)),
        2 => (collective(&|| group.all_reduce(&parts(input, RANKS), ReduceOp::Sum))?, input, each(&sum)),
        3 => {
            let receipt = collective(&|| group.all_gather(&parts(out, RANKS), &parts(input, 1)))?;
            (receipt, out, each(&|from| part(from, 0)))
        }
        4 => {
            let call = || group.reduce_scatter(&parts(out, 1), &parts(input, RANKS), ReduceOp::Sum);
            (collective(&call)?, out, sum(own))
        }
        5 => {
            let call = || group.all_to_all(&parts(out, RANKS), &parts(input, RANKS), None, None);
            (collective(&call)?, out, each(&|from| part(from, own)))
        }
        _ => {
            let (next, before) = ((own + 1) % RANKS, (own + RANKS - 1) % RANKS);
            let receipt = calls.make(Verb::Message, || {
                let sent = group.send_async(&parts(input, 1), next as u32, 7)?;
                let received = group.recv(&parts(out, 1), before as u32, 7)?;
                sent.result().map(|_| received)
            })?;
            (receipt, out, part(before, 0))
        }
    };
    assert_same(&filled.read(0, expected.len()), &expected, format_args!("the result of rank {own}"));
    calls.count_checked(&receipt.transports, expected.len());
    Some(())
}
