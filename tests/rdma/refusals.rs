//! What cannot work says why, and falls back where that is allowed.

use super::fabric::*;
use crate::harness::*;

guest_tests! {
    a_registration_past_the_locked_memory_limit_names_the_size_the_limit_and_the_fix,
    a_registration_that_only_one_nic_has_room_for_is_undone,
    a_port_that_is_down_is_listed_refused_by_name_and_used_when_it_returns,
    rails_that_reach_nothing_are_named_and_other_pairs_are_tried,
    ; full:
    a_port_whose_first_gid_has_no_path_uses_its_second,
    the_settings_of_a_nic_are_obeyed_or_refused,
    a_missing_library_is_named_with_the_fix,
}

#[test]
fn a_nic_that_is_misspelt_or_missing_is_an_error_on_any_machine() {
    scenario(|site| {
        let options = PeerOptions::default().address(&site.address);
        let connect = |nic: &str| Peer::connect(&options.clone().nics([nic]));
        assert_fails(connect("mlx5_0/mtu=1500"), ErrorKind::InvalidArgument, &["mlx5_0/mtu=1500", "4096"]);
        assert_fails(connect("absent0"), ErrorKind::Unsupported, &["rdma cannot be used"]);
        if std::fs::read_dir("/sys/class/infiniband").map_or(true, |mut devices| devices.next().is_none()) {
            assert_fails(
                Transport::Rdma.probe(),
                ErrorKind::Unsupported,
                &["needs an InfiniBand or RoCE device"],
            );
        }
        assert_fails(
            Node::start(&NodeOptions::default().nics(["absent0"])),
            ErrorKind::Unsupported,
            &["rdma"],
        );
        let without_rdma = Peer::connect(&options.nics(["absent0"]).transports([Transport::Tcp])).unwrap();
        assert!(without_rdma.stats().unwrap().nics.is_empty());
    });
}

fn a_registration_past_the_locked_memory_limit_names_the_size_the_limit_and_the_fix(site: &Site) {
    const LEN_BYTES: usize = 3 * MIB;
    const MENTIONS: &[&str] = &["3145728 bytes", "limit is 2097152 bytes", "ulimit -l"];
    let (owner, reader) = (spawn_owner(site, LEN_BYTES), reader(site));
    let limited = site.spawn(|site, parent| {
        limit_locked_memory(2 * MIB);
        assert!(Transport::Rdma.probe().unwrap()[0].contains("2097152 bytes"));
        let options = site.options().nics(["rxe2"]);
        let strict = Peer::connect(&options).unwrap();
        assert_fails(strict.register(&[site.target(LEN_BYTES).view()]), ErrorKind::LimitExceeded, MENTIONS);
        assert_fails(site.fetch(&strict, "large", LEN_BYTES, &waiting()), ErrorKind::LimitExceeded, MENTIONS);
        site.read(&strict, "small", LARGE);

        let lenient = Peer::connect(&options.transports([Transport::Rdma, Transport::Tcp])).unwrap();
        let (target, warnings) = (site.target(LEN_BYTES), Warnings::collect());
        assert_eq!(
            lenient.fetch([("large", target.view())], &waiting()).unwrap().transports,
            [Transport::Tcp]
        );
        target.assert_holds(Payload::of("large", 0));
        warnings.assert_one_says(MENTIONS);

        site.publish(&strict, "unpinnable", 0, LEN_BYTES);
        parent.expect("finish");
    });
    assert_fails(
        site.fetch(&reader, "unpinnable", LEN_BYTES, &waiting()),
        ErrorKind::LimitExceeded,
        MENTIONS,
    );
    limited.finish();
    owner.finish();
}

fn a_registration_that_only_one_nic_has_room_for_is_undone(site: &Site) {
    let owner = spawn_owner(site, SMALL);
    site.spawn(|site, _| {
        limit_locked_memory(3 * MIB);
        let (reader, view) = (reader(site), site.target(2 * MIB).view());
        assert_fails(reader.register(std::slice::from_ref(&view)), ErrorKind::LimitExceeded, &["rxe3"]);
        assert_eq!(pinned_bytes(), 0);
        site.read(&reader, "small", LARGE);
    })
    .join();
    owner.finish();
}

fn a_port_that_is_down_is_listed_refused_by_name_and_used_when_it_returns(site: &Site) {
    let unplugged = Unplugged::new(2);
    let listed = tensorwire::nics(None).unwrap();
    assert_eq!(listed.iter().map(|nic| nic.usable).collect::<Vec<_>>(), [true, true, false, true]);
    assert_eq!(listed[0].detail, "RoCE v2, 192.0.2.1 (GID 1), MTU 4096");
    assert_fails(
        Peer::connect(&site.options().nics(["rxe2"])),
        ErrorKind::Unsupported,
        &["rxe2", "port is down"],
    );

    let (owner, reader) = (owner(site), reader(site));
    site.publish(&owner, "small", 0, LARGE);
    site.read(&reader, "small", LARGE);
    assert_eq!(counts(&reader, |nic| nic.read_bytes), [0, LARGE as u64]);
    drop(unplugged);
    // Four chains, since its rail is one of three.
    site.publish(&owner, "wide", 0, 3 * MIB + 1);
    eventually("it carries bytes", || {
        site.read(&reader, "wide", 3 * MIB + 1);
        counts(&reader, |nic| nic.read_bytes)[0] > 0
    });
}

fn a_port_whose_first_gid_has_no_path_uses_its_second(site: &Site) {
    let _second_network = Changed::new(
        "ip address add 198.51.100.1/24 dev rail0 && ip address add 198.51.100.3/24 dev rail2 && \
         ip neighbour replace 192.0.2.1 dev rail2 lladdr 02:00:00:00:00:99",
        "ip address del 198.51.100.1/24 dev rail0 && ip address del 198.51.100.3/24 dev rail2 && \
         ip neighbour del 192.0.2.1 dev rail2",
    );
    eventually("the GIDs are there", || {
        tensorwire::nics(Some(&["rxe0/gid=2".into(), "rxe2/gid=2".into()]))
            .unwrap()
            .iter()
            .all(|nic| nic.usable)
    });
    let [owner, reader] = ["rxe0", "rxe2"]
        .map(|nic| Peer::connect(&site.options().nics([nic]).stall_timeout(STALL_TIMEOUT)).unwrap());
    site.publish(&owner, "key", 0, LARGE);
    site.read(&reader, "key", LARGE);
    assert!(total(&reader, |nic| nic.failures) > 0, "the first GID has a path");
}

fn rails_that_reach_nothing_are_named_and_other_pairs_are_tried(site: &Site) {
    let (owner, _cut) = (spawn_owner(site, SMALL), Wire::cut(0));
    {
        let _cut = Wire::cut(1);
        let strict = impatient_reader(site, &[Transport::Rdma]);
        let lenient = impatient_reader(site, &[Transport::Rdma, Transport::Tcp]);
        let fallback = lenient.get_async(["large"], &waiting()).unwrap();
        let mentions = ["no rdma rail", "rxe2 to rxe0", "rxe3 to rxe1"];
        assert_fails(site.fetch(&strict, "large", SMALL, &waiting()), ErrorKind::PeerLost, &mentions);
        assert_eq!(ended(&fallback).unwrap().transports, [Transport::Tcp]);
    }
    // Only rxe2 and rxe1 are left, which are not a pair by position.
    let (_cut, reader) = (Wire::cut(3), impatient_reader(site, &[Transport::Rdma]));
    site.read(&reader, "small", LARGE);
    assert_eq!(counts(&reader, |nic| nic.read_bytes), [LARGE as u64, 0]);
    owner.finish();
}

fn the_settings_of_a_nic_are_obeyed_or_refused(site: &Site) {
    let connect = |nic: &str| Peer::connect(&site.options().nics([nic]));
    assert_fails(connect("rxe9"), ErrorKind::Unsupported, &["no NIC rxe9", "rxe0, rxe1, rxe2, rxe3"]);
    assert_fails(connect("rxe0:2"), ErrorKind::Unsupported, &["no NIC rxe0:2"]);
    assert_fails(connect("rxe0/gid=9"), ErrorKind::Unsupported, &["no GID at index 9"]);
    assert_fails(connect("rxe0/pkey=200"), ErrorKind::Unsupported, &["no partition key at index 200"]);

    let owner = connect("rxe0/gid=1").unwrap();
    site.publish(&owner, "key", 0, MIB);
    assert_fails(
        site.fetch(&connect("rxe2/gid=0").unwrap(), "key", MIB, &waiting()),
        ErrorKind::Unsupported,
        &["no two NICs"],
    );
    let (reader, before) = (connect("rxe2:1/mtu=1024/tclass=106/sl=3/pkey=0").unwrap(), packets());
    site.read(&reader, "key", MIB);
    assert!(packets()[2] - before[2] >= MIB / 1024);
}

fn a_missing_library_is_named_with_the_fix(site: &Site) {
    // SAFETY: the scenario's only other threads are those of an idle node.
    unsafe { std::env::set_var("TENSORWIRE_VERBS_LIBRARY", "./missing.so") };
    site.spawn(|site, _| {
        let mentions = ["./missing.so", "install rdma-core"];
        assert_fails(Transport::Rdma.probe(), ErrorKind::Unsupported, &mentions);
        assert_fails(Peer::connect(&site.options()), ErrorKind::Unsupported, &mentions);
    })
    .join();
}
