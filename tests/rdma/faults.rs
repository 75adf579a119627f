//! Rails are cut, owners die and offers are withdrawn in mid-transfer.

use super::fabric::*;
use crate::harness::*;

guest_tests! {
    a_cut_rail_hands_its_work_to_the_other_and_is_used_again_when_it_returns,
    with_both_rails_cut_the_read_fails_in_time_and_writes_nothing_later,
    idle_rails_that_are_cut_together_are_given_up_together,
    with_the_owner_killed_the_read_fails_and_writes_nothing_later,
    a_revoked_read_is_withdrawn_and_harms_no_other_on_its_rails,
    ; full:
    with_both_rails_cut_tcp_takes_over_until_they_return,
    a_cancelled_read_ends_only_when_its_requests_have,
}

/// Two chains for each rail, which take seconds on slow wires.
const LEN_BYTES: usize = 4 * MIB;

/// A read of "large" that has begun on slow wires, and cannot end for seconds.
struct Underway {
    wires: [Wire; 2],
    target: Buffer,
    op: Op,
}

fn start_reading(site: &Site, reader: &Peer) -> Underway {
    use_both_rails(site, reader);
    let (wires, target) = ([0, 1].map(Wire::slow), Buffer::ordinary(LEN_BYTES));
    let op = reader.fetch_async([("large", target.view())], &waiting()).unwrap();
    eventually("bytes land", || target.has_begun_to_fill());
    Underway { wires, target, op }
}

#[track_caller]
fn assert_cleared(target: &Buffer) {
    assert!(target.bytes().iter().all(|&byte| byte == 0), "the failed read has left bytes");
}

/// Mends the wires, and gives whatever was on its way the time of another transfer to arrive.
fn assert_stays_untouched(site: &Site, target: &Buffer, wires: [Wire; 2]) {
    target.mark();
    drop(wires);
    let (owner, reader) = (owner(site), reader(site));
    site.publish(&owner, "later", 0, LARGE);
    site.read(&reader, "later", LARGE);
    target.assert_untouched();
}

fn a_cut_rail_hands_its_work_to_the_other_and_is_used_again_when_it_returns(site: &Site) {
    let (owner, reader) = (spawn_owner(site, LEN_BYTES), impatient_reader(site, &[Transport::Rdma]));
    let Underway { wires: [cut, spared], target, op } = start_reading(site, &reader);
    let warnings = Warnings::collect();
    Wire::sever(std::slice::from_ref(&cut));
    assert!(!op.is_done());
    drop(spared);
    eventually("the rail fails", || counts(&reader, |nic| nic.failures)[0] > 0);
    assert_eq!(ended(&op).unwrap().transports, [Transport::Rdma]);
    target.assert_holds(Payload::of("large", 0));
    assert_eq!(counts(&reader, |nic| nic.failures)[1], 0);
    warnings.assert_one_says(&["a rail has failed", "rxe2 to rxe0"]);
    drop(cut);
    use_both_rails(site, &reader);
    owner.finish();
}

fn with_both_rails_cut_the_read_fails_in_time_and_writes_nothing_later(site: &Site) {
    let (owner, reader) = (spawn_owner(site, LEN_BYTES), impatient_reader(site, &[Transport::Rdma]));
    let Underway { wires, target, op } = start_reading(site, &reader);
    Wire::sever(&wires);
    assert!(op.wait(STALL_TIMEOUT), "it is still running");
    assert_fails(op.result(), ErrorKind::PeerLost, &["no rdma rail", "rxe2 to rxe0", "rxe3 to rxe1"]);
    assert_cleared(&target);
    assert_stays_untouched(site, &target, wires);
    site.read(&reader, "small", LARGE);
    owner.finish();
}

fn with_both_rails_cut_tcp_takes_over_until_they_return(site: &Site) {
    let (owner, reader) =
        (spawn_owner(site, LEN_BYTES), impatient_reader(site, &[Transport::Rdma, Transport::Tcp]));
    let Underway { wires, target, op } = start_reading(site, &reader);
    let warnings = Warnings::collect();
    Wire::sever(&wires);
    assert_eq!(ended(&op).unwrap().transports, [Transport::Tcp]);
    warnings.assert_one_says(&["falling back", "rdma", "tcp"]);
    target.assert_holds(Payload::of("large", 0));
    let transports = || reader.get_async(["small"], &waiting()).unwrap().result().unwrap().transports.clone();
    assert_eq!(transports(), [Transport::Tcp]);
    drop(wires);
    eventually("rdma is used again", || transports() == [Transport::Rdma]);
    use_both_rails(site, &reader);
    owner.finish();
}

fn idle_rails_that_are_cut_together_are_given_up_together(site: &Site) {
    // One port against three makes three rails, and this read is one chain.
    const LEN_BYTES: usize = 256 * KIB;
    let options = site.options().transports([Transport::Rdma, Transport::Tcp]);
    let owner = Peer::connect(&options.clone().nics(["rxe0"])).unwrap();
    let reader = Peer::connect(&options.nics(["rxe1", "rxe2", "rxe3"]).stall_timeout(STALL_TIMEOUT)).unwrap();
    site.publish(&owner, "wide", 0, 3 * MIB);
    site.publish(&owner, "key", 0, LEN_BYTES);
    eventually("every rail carries bytes", || {
        site.read(&reader, "wide", 3 * MIB);
        counts(&reader, |nic| nic.read_bytes).iter().all(|&bytes| bytes > 0)
    });
    let (_cut, target) = (Wire::cut(0), site.target(LEN_BYTES));
    let op = reader.fetch_async([("key", target.view())], &waiting()).unwrap();
    let failed = || counts(&reader, |nic| nic.failures).iter().filter(|&&failures| failures > 0).count();
    eventually("a second rail fails", || failed() >= 2);
    // A rail's timeout is almost twice this, so the third has not waited for the second.
    assert!(happens_within(STALL_TIMEOUT / 10, || failed() == 3));
    assert_eq!(ended(&op).unwrap().transports, [Transport::Tcp]);
    target.assert_holds(Payload::of("key", 0));
}

fn with_the_owner_killed_the_read_fails_and_writes_nothing_later(site: &Site) {
    let (mut owner, reader) = (spawn_owner(site, LEN_BYTES), reader(site));
    let Underway { wires, target, op } = start_reading(site, &reader);
    owner.kill();
    assert_fails(ended(&op), ErrorKind::PeerLost, &["large"]);
    assert_cleared(&target);
    // The wires still hold answers that the owner's NICs had sent.
    target.mark();
    std::thread::sleep(4 * MOMENT);
    target.assert_untouched();
    assert_stays_untouched(site, &target, wires);
}

fn a_cancelled_read_ends_only_when_its_requests_have(site: &Site) {
    let (owner, reader) = (spawn_owner(site, LEN_BYTES), reader(site));
    let Underway { wires, target, op } = start_reading(site, &reader);
    op.cancel();
    assert_running(&op);
    drop(wires);
    assert_fails(ended(&op), ErrorKind::Cancelled, &[]);
    target.mark();
    use_both_rails(site, &reader);
    target.assert_untouched();
    owner.finish();
}

fn a_revoked_read_is_withdrawn_and_harms_no_other_on_its_rails(site: &Site) {
    let (owner, reader) = (owner(site), reader(site));
    site.publish(&owner, "small", 0, LARGE);
    site.publish(&owner, "beside", 0, LARGE);
    // Its last requests are posted only after its memory has been freed.
    const REVOKED_BYTES: usize = 17 * MIB;
    let revoked = Buffer::ordinary(REVOKED_BYTES);
    revoked.write(0, &[1; 8]);
    owner.publish([("revoked", revoked.view())], &version(0)).unwrap();
    use_both_rails(site, &reader);

    let wires = [0, 1].map(Wire::slow);
    let [lost, beside, other] = [REVOKED_BYTES, LARGE, LARGE].map(Buffer::ordinary);
    let batch =
        reader.fetch_async([("revoked", lost.view()), ("beside", beside.view())], &waiting()).unwrap();
    eventually("bytes land", || lost.has_begun_to_fill());
    let other_op = reader.fetch_async([("small", other.view())], &waiting()).unwrap();
    owner.withdraw(["revoked"], None, Duration::ZERO).unwrap();
    eventually("its memory is let go", || !revoked.is_in_use());
    drop((revoked, wires));

    assert!(batch.wait(PATIENCE) && other_op.wait(PATIENCE));
    assert_fails(batch.result(), ErrorKind::Withdrawn, &["revoked"]);
    assert_cleared(&lost);
    assert_eq!(batch.receipt().keys[1].error, None);
    beside.assert_holds(Payload::of("beside", 0));
    other_op.result().unwrap();
    other.assert_holds(Payload::of("small", 0));
    assert!(total(&reader, |nic| nic.packed_bytes) > 0, "no request met the stale key");
    use_both_rails(site, &reader);
}
