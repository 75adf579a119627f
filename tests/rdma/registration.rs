//! Registrations end with their memory, survive the loss of a NIC, and take nothing from a forked child.

use super::fabric::*;
use super::shim::{self, with_shim};
use crate::harness::*;

guest_tests! {
    no_registration_outlasts_a_withdraw_or_a_cancel,
    ; full:
    a_nic_that_is_removed_leaves_the_others_working,
    on_an_old_kernel_memory_that_shares_its_pages_is_packed,
}

fn no_registration_outlasts_a_withdraw_or_a_cancel(site: &Site) {
    with_shim(site, |site, _| {
        let (owner, reader) = (owner(site), reader(site));
        site.publish(&owner, "small", 0, LARGE);
        use_both_rails(site, &reader);
        // The filler for a withdrawn read is packed, so the slots for that are pinned beforehand.
        site.publish(&owner, "packed", 0, 100 * KIB);
        site.read(&reader, "packed", 100 * KIB);
        // Only one side has anything left to register at a time.
        let (offered, filled) = (site.source("offered", 0, MIB), Buffer::ordinary(MIB));
        let registered = reader.register(&[filled.view()]).unwrap().layer(0).unwrap();
        let pinned = pinned_bytes();
        let assert_let_go = |buffer: &Buffer| {
            assert!(!buffer.is_in_use());
            assert_eq!((shim::get(c"pinning"), pinned_bytes()), (0, pinned));
        };
        shim::set(c"pinning_ms", 500);

        owner.publish([("offered", offered.view())], &version(0)).unwrap();
        let op = reader.fetch_async([("offered", registered.clone())], &not_waiting()).unwrap();
        eventually("the owner registers", || shim::get(c"pinning") > 0);
        owner.withdraw(["offered"], None, Duration::ZERO).unwrap();
        assert_let_go(&offered);
        assert_fails(ended(&op), ErrorKind::Withdrawn, &["offered"]);

        let target = Buffer::ordinary(LARGE);
        let op = reader.fetch_async([("small", target.view())], &waiting()).unwrap();
        eventually("the reader registers", || shim::get(c"pinning") > 0);
        op.cancel();
        assert_fails(ended(&op), ErrorKind::Cancelled, &[]);
        assert_let_go(&target);
    });
}

fn a_nic_that_is_removed_leaves_the_others_working(site: &Site) {
    with_shim(site, |site, _| {
        let (owner, reader, idle) = (owner(site), reader(site), reader(site));
        site.publish(&owner, "small", 0, LARGE);
        use_both_rails(site, &reader);
        shim::set(c"removed_nic", 2);
        // One has its link already, and the other opens it now.
        for peer in [&reader, &idle] {
            let before = counts(peer, |nic| nic.read_bytes);
            site.read(peer, "small", LARGE);
            assert_eq!(counts(peer, |nic| nic.read_bytes), [before[0], before[1] + LARGE as u64]);
            assert_eq!(total(peer, |nic| nic.packed_bytes), 0);
        }
    });
}

fn on_an_old_kernel_memory_that_shares_its_pages_is_packed(site: &Site) {
    with_shim(site, |site, _| {
        shim::set(c"old_kernel", 1);
        assert!(Transport::Rdma.probe().unwrap()[0].contains("RDMAV_FORK_SAFE"));
        let (owner, reader) = (owner(site), reader(site));
        let whole = site.publish(&owner, "whole", 0, MIB);
        site.read(&reader, "whole", MIB);
        assert_eq!(total(&reader, |nic| nic.packed_bytes), 0);

        let heap = site.target(MIB + 128);
        let view = heap.strided(64, DType::U8, &[MIB as u64], &[1]);
        reader.fetch([("whole", view.clone())], &waiting()).unwrap();
        assert_eq!(total(&reader, |nic| nic.packed_bytes), MIB as u64);
        join_fork(fork(|| assert_eq!([0, MIB + 64].map(|at| heap.read(at, 64)), [[MARKER; 64]; 2])));
        assert_same(&view.to_vec(), &whole.bytes(), "the target");
    });
}
