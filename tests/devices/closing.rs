//! Cancelling and closing never wait for a staging slot.

use crate::faults::{COPIES, copies};
use crate::fixture::*;

#[test]
fn a_put_that_waits_for_staging_ends_at_once_when_it_is_cancelled_or_its_peer_closes() {
    on_each_vendor(&[Path::Readv], |site| {
        const PINS: &str = "cuMemHostRegister_v2|aclrtMallocHost";
        fault(&format!("{PINS}=sleep:600000"));
        for closes in [false, true] {
            let (peer, source) = (site.peer(), Memory::source(site, device(0), "w", 5 * MIB));
            let op = peer.put_async([("w", source.view())], &PutOptions::default()).unwrap();
            eventually("it asks for a slot", || PINS.split('|').any(|call| counter(call) > 0));
            assert_running(&op);
            promptly(|| if closes { peer.close() } else { op.cancel() });
            assert_fails(ended(&op), if closes { ErrorKind::Closed } else { ErrorKind::Cancelled }, &[]);
            assert!(!source.is_in_use());
        }
    });
}

#[test]
fn a_peer_closes_while_its_readers_have_every_slot_and_a_put_waits() {
    on_each_vendor(&[Path::Readv], |site| {
        let (owner, readers) = (site.peer(), site.peers::<10>());
        let source = Memory::source(site, device(0), "w", MANY_CHUNKS);
        owner.publish([("w", source.view())], &version(0)).unwrap();
        read(site, &readers[0], Device::Cpu, "w", MANY_CHUNKS);
        let before = copies();
        fault(&format!("{COPIES}@1=sleep:2000"));
        let fetch = |reader: &Peer| {
            reader.fetch_async([("w", site.target(MANY_CHUNKS).view())], &not_waiting()).unwrap()
        };
        let ops: Vec<_> = readers.iter().map(fetch).collect();
        eventually("a copy begins", || copies() > before);
        // SAFETY: no stream is named.
        let view = unsafe { source.view().after(None) }.unwrap();
        let put = owner.put_async([("p", view)], &PutOptions::default()).unwrap();
        assert_running(&put);
        promptly(|| owner.close());
        assert_fails(ended(&put), ErrorKind::Closed, &[]);
        assert!(ops.iter().all(|op| ended(op).is_err()));
        readers[0].put([("q", source.view())], &PutOptions::default()).unwrap();
        assert_same(&readers[1].get(["q"], &waiting()).unwrap()[0].view().to_vec(), &source.bytes(), "q");
    });
}
