//! Runtimes that hide a failure, have no event to give, or free without waiting.

use crate::faults::{COPIES, copies};
use crate::fixture::*;

const FAILED_COPY: &str = "aclrtMemcpyAsync@2=fail:507899";

fn on_npus(body: fn(&Site)) {
    on_machine(&Machine::new(), "npu", &[Path::Readv], body);
}

/// A view for which no event is recorded.
fn at_once(memory: &Memory) -> View {
    // SAFETY: no stream is named.
    unsafe { memory.view().after(None) }.unwrap()
}

#[test]
fn a_copy_that_fails_on_an_npu_fails_its_key_although_its_event_fires() {
    on_npus(|site| {
        let (peer, mentions) = (site.peer(), ["npu:0", "a task on the device failed"]);
        for (key, from, to) in [("out", device(0), Device::Cpu), ("in", Device::Cpu, device(0))] {
            peer.publish([(key, Memory::source(site, from, key, MANY_CHUNKS).view())], &version(0)).unwrap();
            fault(FAILED_COPY);
            let failed = peer.fetch([(key, Memory::target(site, to, MANY_CHUNKS).view())], &waiting());
            assert_fails(failed, ErrorKind::Device, &mentions);
            read(site, &peer, to, key, MANY_CHUNKS);
        }
        let memory = Memory::target(site, device(0), MANY_CHUNKS);
        fault(FAILED_COPY);
        assert_fails(
            peer.put([("put", memory.view())], &PutOptions::default()),
            ErrorKind::Device,
            &mentions,
        );
        assert!(!exists(&peer, "put"));
        fault(FAILED_COPY);
        assert_fails(memory.view().try_to_vec(), ErrorKind::Device, &mentions);
    });
}

#[test]
fn a_free_on_an_npu_does_not_swallow_the_failure_of_a_copy() {
    on_npus(|site| {
        let (peer, tensor) = (site.peer(), Tensor::empty_on(device(0), DType::U8, &[1]).unwrap());
        let (_source, target) = (site.publish(&peer, "w", 0, LARGE), Memory::target(site, device(0), LARGE));
        ["aclrtMemcpyAsync@1=fail:507899", "aclrtRecordEvent@1=sleep:1000"].into_iter().for_each(fault);
        let op = peer.fetch_async([("w", at_once(&target))], &waiting()).unwrap();
        eventually("the copy is queued", || counter("aclrtRecordEvent") > 0);
        drop(tensor);
        assert_fails(ended(&op), ErrorKind::Device, &["a task on the device failed"]);
        eventually("it is freed", || counter("allocations") == 0);
        read(site, &peer, device(0), "w", LARGE);
    });
}

#[test]
fn our_memory_is_freed_only_after_the_kernels_that_are_queued_on_it() {
    on_each_vendor(&[Path::Readv], |_| {
        let (tensor, stream) =
            (Tensor::empty_on(device(0), DType::U8, &[SMALL as u64]).unwrap(), stream_on(device(0)));
        stream.hold();
        stream.write(tensor.as_ptr() as usize, &[1; SMALL]);
        drop(tensor);
        assert!(!happens_within(3 * MOMENT, || counter("allocations") == 0));
        stream.release();
        eventually("it is freed", || counter("allocations") == 0);
    });
}

#[test]
fn copies_that_get_no_event_are_waited_for_all_the_same() {
    let body = |site: &Site| {
        let peer = site.peer();
        let _source = site.publish(&peer, "w", 0, MANY_CHUNKS);
        for (calls, succeeds) in [
            ("cuEventCreate|aclrtCreateEventExWithFlag", true),
            ("cuEventRecord|aclrtRecordEvent", true),
            ("cuEventQuery|aclrtQueryEventStatus", false),
        ] {
            let (target, before) = (Memory::target(site, device(0), MANY_CHUNKS), counter("h2d_bytes"));
            fault(&format!("{calls}=1"));
            let fetched = peer.fetch([("w", at_once(&target))], &waiting());
            assert_eq!(counter("h2d_bytes") - before, MANY_CHUNKS as u64, "a copy is running, with {calls}");
            match succeeds {
                true => fetched.map(|_| target.assert_holds("w")).unwrap(),
                false => assert_fails(fetched, ErrorKind::Device, &["Query"]),
            }
            fault("");
        }
    };
    for vendor in ["cuda", "npu"] {
        on_machine(&Machine::new().set("DOUBLES_DELAY_US", "50000"), vendor, &[Path::Readv], body);
    }
}

#[test]
fn a_copy_without_an_event_that_never_ends_keeps_its_op_running() {
    on_each_vendor(&[Path::Readv], |site| {
        let mut reader = site.spawn(|site, parent| {
            let (peer, target) = (site.peer(), Memory::target(site, device(0), LARGE));
            let _source = site.publish(&peer, "w", 0, LARGE);
            fault("cuEventCreate|aclrtCreateEventExWithFlag=2");
            fault(&format!("{COPIES}=stall:4096"));
            let op = peer.fetch_async([("w", at_once(&target))], &waiting()).unwrap();
            eventually("the copy begins", || copies() > 0);
            op.cancel();
            assert_running(&op);
            parent.say("running");
            parent.expect("nothing: it is killed");
        });
        reader.expect("running");
        reader.kill();
    });
}
