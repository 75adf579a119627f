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
        // SAFETY: no stream is named.
        let view = unsafe { source.view().after(None) }.unwrap();
        let (targets, before) = (readers.each_ref().map(|_| site.target(MANY_CHUNKS)), copies());
        fault(&format!("{COPIES}=sleep:200"));
        let fetches = readers.iter().zip(&targets);
        let mut ops: Vec<_> = fetches
            .map(|(reader, target)| reader.fetch_async([("w", target.view())], &not_waiting()).unwrap())
            .collect();
        eventually("the copies begin", || copies() > before + 1);
        ops.push(owner.put_async([("p", view)], &PutOptions::default()).unwrap());
        std::thread::sleep(MOMENT);
        promptly(|| owner.close());
        fault("");
        assert_fails(ended(&ops[10]), ErrorKind::Closed, &[]);
        assert!(ops.iter().filter(|op| ended(op).is_err()).count() > 1);
        readers[0].put([("q", source.view())], &PutOptions::default()).unwrap();
        assert_same(&readers[1].get(["q"], &waiting()).unwrap()[0].view().to_vec(), &source.bytes(), "q");
    });
}
