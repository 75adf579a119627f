//! `nccl` and `hccl` on the doubles.

mod faults;
mod groups;
mod transfers;
mod workload;

use tensorwire::{Group, Receipt, ReduceOp};

use crate::fixture::*;

const VENDORS: [&str; 2] = ["cuda", "npu"];
/// One step moves this much.
const STEP: usize = 16 * MIB;

#[track_caller]
fn on_vendor(vendor: &str, machine: Machine, body: fn(&Site)) {
    on_machine(&machine, vendor, &[Path::Readv], body);
}

#[track_caller]
fn on_both_with(machine: impl Fn() -> Machine, body: fn(&Site)) {
    VENDORS.into_iter().for_each(|vendor| on_vendor(vendor, machine(), body));
}

#[track_caller]
fn on_both(body: fn(&Site)) {
    on_both_with(Machine::new, body);
}

fn vendor() -> Transport {
    if device(0) == Device::Cuda(0) { Transport::Nccl } else { Transport::Hccl }
}

/// The name of one of the vendor's functions, such as `Send`.
fn call(name: &str) -> String {
    format!("{}{name}", if vendor() == Transport::Nccl { "nccl" } else { "Hccl" })
}

/// A peer that moves device memory only through the vendor's library.
fn peer(site: &Site) -> Peer {
    peer_with(site, &[vendor()])
}

fn impatient_peer(site: &Site) -> Peer {
    Peer::connect(&site.options().transports([vendor()]).stall_timeout(SHORT_TIMEOUT)).unwrap()
}

fn default_peer(site: &Site) -> Peer {
    peer_with(site, &[])
}

fn holding(ordinal: u32, bytes: &[u8]) -> Memory {
    Memory::on(device(ordinal), bytes)
}

fn of_key(ordinal: u32, key: &str, len_bytes: usize) -> Memory {
    holding(ordinal, &Payload::of(key, 0).bytes(len_bytes))
}

fn marked(ordinal: u32, len_bytes: usize) -> Memory {
    holding(ordinal, &vec![MARKER; len_bytes])
}

fn publish(peer: &Peer, ordinal: u32, key: &str, len_bytes: usize) {
    peer.publish([(key, of_key(ordinal, key, len_bytes).view())], &version(0)).unwrap();
}

/// Fetches a key onto a device, and on success checks its bytes.
#[track_caller]
fn fetch(peer: &Peer, ordinal: u32, key: &str, len_bytes: usize) -> tensorwire::Result<Arc<Receipt>> {
    let target = marked(ordinal, len_bytes);
    peer.fetch([(key, target.view())], &waiting()).inspect(|_| target.assert_holds(key))
}

/// What one rank brings to a reduction: integers whose sums are exact in any order.
fn addends(salt: u64, rank: u32, count: usize) -> impl Iterator<Item = i32> {
    let payload = Payload::of("addends", salt << 8 | u64::from(rank));
    (0..count).map(move |index| payload.word(index as u64) as i32 >> 8)
}

fn sums(salt: u64, size: u32, count: usize) -> Vec<i32> {
    let add =
        |sums: Vec<i32>, rank| sums.iter().zip(addends(salt, rank, count)).map(|(a, b)| a + b).collect();
    (0..size).fold(vec![0; count], add)
}

fn bytes_of(values: impl IntoIterator<Item = i32>) -> Vec<u8> {
    values.into_iter().flat_map(i32::to_le_bytes).collect()
}

/// Sums over a group, and on success checks the result.
#[track_caller]
fn all_reduce(group: &Group, ordinal: u32, count: usize) -> tensorwire::Result<Arc<Receipt>> {
    let memory = holding(ordinal, &bytes_of(addends(0, group.rank(), count)));
    let receipt = group.all_reduce(&memory.typed(DType::I32), ReduceOp::Sum)?;
    assert_same(&memory.bytes(), &bytes_of(sums(0, group.size(), count)), "the sums");
    Ok(receipt)
}
