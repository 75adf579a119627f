//! No silent slow path: results name their transport, and one that cannot be used says why.

use crate::harness::*;

fn connect_with(site: &Site, transports: &[Transport]) -> tensorwire::Result<Peer> {
    Peer::connect(&site.options().transports(transports))
}

fn unrestricted_peer(site: &Site) -> Peer {
    Peer::connect(&PeerOptions::default().address(&site.address)).unwrap()
}

fn transports_of_a_fetch(site: &Site, reader: &Peer, sizes: &[(&str, usize)]) -> Vec<Transport> {
    let targets: Vec<_> = sizes.iter().map(|&(key, size)| (key, site.target(size))).collect();
    let batch = targets.iter().map(|(key, target)| (key, target.view()));
    let mut transports = reader.fetch(batch, &waiting()).unwrap().transports.clone();
    for (key, target) in &targets {
        target.assert_holds(Payload::of(key, 0));
    }
    transports.sort();
    transports
}

#[test]
fn receipts_and_stats_name_the_transport_and_count_its_bytes() {
    on_every_path(|site| {
        let [owner, reader] = site.peers();
        let offers = [("small", 64 * KIB), ("large", LARGE)];
        for (key, size) in offers {
            site.publish(&owner, key, 0, size);
            let transports = transports_of_a_fetch(site, &reader, &[(key, size)]);
            assert_eq!(transports, [site.path.transport()]);
        }
        let (stats, total) = (site.stats(&reader), (64 * KIB + LARGE) as u64);
        assert_eq!((stats.received_bytes, stats.sent_bytes), (total, 0));
        assert_eq!(stats.inline_bytes, 64 * KIB as u64);
        site.assert_path_taken(&reader);
        eventually("the owner has counted", || site.stats(&owner).sent_bytes == total);

        let sent = site.send(&owner, "sent", LARGE);
        site.read(&reader, "sent", LARGE);
        let receipt = ended(&sent).unwrap();
        assert_eq!(receipt.transports, [site.path.transport()]);
        assert_eq!(receipt.bytes, LARGE as u64);
    });
}

#[test]
fn left_to_choose_a_reader_takes_the_fastest_transport_of_each_owner() {
    scenario(|site| {
        let (near, reader) = (unrestricted_peer(site), unrestricted_peer(site));
        let far = connect_with(site, &[Transport::Tcp]).unwrap();
        site.publish(&near, "near", 0, LARGE);
        site.publish(&far, "far", 0, LARGE);
        let used = |keys: &[_]| transports_of_a_fetch(site, &reader, keys);
        let (near, far) = (("near", LARGE), ("far", LARGE));
        assert_eq!(used(&[near]), [Transport::Shm]);
        assert_eq!(used(&[far]), [Transport::Tcp]);
        assert_eq!(used(&[near, far]), [Transport::Shm, Transport::Tcp]);
    });
}

#[test]
fn peers_with_no_transport_in_common_get_an_error_and_no_fallback() {
    scenario(|site| {
        for (ours, theirs) in [(Transport::Shm, Transport::Tcp), (Transport::Tcp, Transport::Shm)] {
            let (key, target) = (format!("from {}", ours as u8), site.target(SMALL));
            let owner = connect_with(site, &[theirs]).unwrap();
            let reader = connect_with(site, &[ours]).unwrap();
            site.publish(&owner, &key, 0, SMALL);
            let outcome = promptly(|| reader.fetch([(&key, target.view())], &waiting()));
            assert_fails(outcome, ErrorKind::Unsupported, &["shm", "tcp"]);
            target.assert_untouched();
        }
    });
}

#[test]
fn asking_for_a_transport_or_device_that_cannot_be_used_is_an_error_that_names_it() {
    scenario(|site| {
        let usable = |transport: &&Transport| transport.probe().is_ok();
        let (usable, unusable): (Vec<_>, Vec<_>) = Transport::ALL.iter().partition(usable);
        assert!(usable.contains(&&Transport::Shm) && usable.contains(&&Transport::Tcp));
        assert!(!unusable.is_empty());
        for &transport in unusable {
            let name = [transport.name()];
            assert_fails(transport.probe(), ErrorKind::Unsupported, &name);
            assert_fails(connect_with(site, &[transport]), ErrorKind::Unsupported, &name);
            let with_fallback = connect_with(site, &[transport, Transport::Tcp]);
            assert_fails(with_fallback, ErrorKind::Unsupported, &name);
        }
        let on_device = Peer::connect(&site.options().device("cuda:999"));
        assert_fails(on_device, ErrorKind::Unsupported, &["cuda:999"]);
    });
}

#[test]
fn an_owner_that_forbids_process_vm_readv_is_read_by_another_path() {
    use rustix::process::{DumpableBehavior, set_dumpable_behavior};
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

    on_paths(&[Path::Mapped, Path::Readv], |site| {
        let owner = site.spawn(|site, parent| {
            set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
            let peer = site.peer();
            site.publish(&peer, "weights", 0, 4 * MIB);
            parent.expect("finish");
        });
        let reader = site.spawn(|site, _| {
            // Without this, root could read the owner all the same.
            let mut sets = capabilities(None).unwrap();
            sets.effective.remove(CapabilitySet::SYS_PTRACE);
            set_capabilities(None, sets).unwrap();

            let peer = site.peer();
            site.read(&peer, "weights", 4 * MIB);
            site.read(&peer, "weights", 4 * MIB);
            let mut expected = site.clone();
            if site.path == Path::Readv {
                expected.path = Path::Ring;
            }
            expected.assert_path_taken(&peer);
        });
        reader.join();
        owner.finish();
    });
}

#[test]
fn a_process_that_may_lock_no_memory_uses_every_path() {
    use rustix::process::{Resource, Rlimit, setrlimit};
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

    on_every_path(|site| {
        let child = site.spawn(|site, _| {
            let (current, maximum) = (Some(0), Some(0));
            setrlimit(Resource::Memlock, Rlimit { current, maximum }).unwrap();
            let mut sets = capabilities(None).unwrap();
            sets.effective.remove(CapabilitySet::IPC_LOCK);
            set_capabilities(None, sets).unwrap();

            let [owner, reader] = site.peers();
            site.publish(&owner, "weights", 0, LARGE);
            site.read(&reader, "weights", LARGE);
            site.assert_path_taken(&reader);
        });
        child.join();
    });
}
