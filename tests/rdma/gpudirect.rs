//! Device memory over `rdma`, on the CUDA double. `shim.c` lets Soft-RoCE reach the double's memory.

use tensorwire::{Device, PutOptions};

use super::fabric::*;
use crate::harness::*;

guest_tests! {
    registered_device_memory_is_read_and_written_in_place_and_flushed,
    ; full:
    other_device_memory_is_staged_until_it_has_been_reused,
    it_is_staged_where_the_nic_takes_no_dma_buf_or_the_device_cannot_flush,
    with_both_rails_cut_a_direct_read_is_staged_over_tcp,
    a_put_that_the_store_cannot_pin_is_staged_over_tcp,
    a_freed_device_tensor_is_withdrawn_and_its_neighbour_arrives,
    a_revoked_read_into_device_memory_is_cleared,
}

const LEN_BYTES: usize = 512 * KIB;

/// Runs `body` in a process whose GPUs export dma-bufs, with these attributes replaced.
fn on_gpus(site: &Site, nic_takes_dma_buf: bool, attributes: &str, body: fn(&Site, &Pipe)) {
    let verbs = if nic_takes_dma_buf { super::shim::path() } else { String::new() };
    let variables = [
        ("DOUBLES_GPUDIRECT", "1"),
        ("DOUBLES_CUDA_ATTRIBUTES", attributes),
        ("TENSORWIRE_VERBS_LIBRARY", &verbs),
    ];
    // SAFETY: the scenario's only other threads are those of an idle node.
    variables.into_iter().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
    site.spawn(body).join();
}

/// It does not begin on a page, since the double's allocations lie back to back.
fn on_gpu(ordinal: u32, payload: Payload, len_bytes: usize) -> Tensor {
    std::mem::forget(Tensor::empty_on(Device::Cuda(ordinal), DType::U8, &[1]).unwrap());
    let tensor = Tensor::empty_on(Device::Cuda(ordinal), DType::U8, &[len_bytes as u64]).unwrap();
    doubles::write(tensor.as_ptr().addr(), &payload.bytes(len_bytes));
    tensor
}

fn registered(peer: &Peer, view: View) -> View {
    peer.register(&[view]).unwrap().layer(0).unwrap()
}

#[track_caller]
fn assert_holds(tensor: &Tensor, payload: Payload) {
    let len_bytes = tensor.len_bytes() as usize;
    assert_same(&doubles::read(tensor.as_ptr().addr(), len_bytes), &payload.bytes(len_bytes), "the tensor");
}

/// Fetches a key, and returns how many bytes the devices copied to the host and from it.
fn staged_by(reader: &Peer, key: &str, target: &View) -> [usize; 2] {
    let copied = || ["d2h_bytes", "h2d_bytes"].map(|counter| doubles::counter(counter) as usize);
    let before = copied();
    assert_eq!(reader.fetch([(key, target.clone())], &waiting()).unwrap().transports, [Transport::Rdma]);
    [0, 1].map(|way| copied()[way] - before[way])
}

fn registered_device_memory_is_read_and_written_in_place_and_flushed(site: &Site) {
    on_gpus(site, true, "", |site, _| {
        let (owner, reader) = (owner(site), reader(site));
        let [source, target] =
            [(0, "device"), (1, "junk")].map(|(gpu, key)| on_gpu(gpu, Payload::of(key, 0), LEN_BYTES));
        let host = site.source("host", 0, LEN_BYTES);
        let offers =
            [("device", registered(&owner, source.view())), ("host", registered(&owner, host.view()))];
        owner.publish(offers, &version(0)).unwrap();
        let view = registered(&reader, target.view());
        assert!(doubles::counter("cuPointerSetAttribute") >= 2);
        for (flushes, key) in (1..).zip(["device", "host"]) {
            assert_eq!(staged_by(&reader, key, &view), [0, 0]);
            assert_holds(&target, Payload::of(key, 0));
            assert_eq!(doubles::counter("cuFlushGPUDirectRDMAWrites"), flushes);
        }
        site.read(&reader, "device", LEN_BYTES);
        assert_eq!(
            (doubles::counter("d2h_bytes"), site.stats(&reader).mapped_bytes),
            (0, 3 * LEN_BYTES as u64)
        );
    });
}

fn other_device_memory_is_staged_until_it_has_been_reused(site: &Site) {
    on_gpus(site, true, "118=100", |site, _| {
        let (owner, reader) = (owner(site), reader(site));
        let [source, target] =
            [(0, "key"), (1, "junk")].map(|(gpu, key)| on_gpu(gpu, Payload::of(key, 0), LEN_BYTES));
        owner.publish([("key", source.view())], &version(0)).unwrap();
        assert_eq!(staged_by(&reader, "key", &target.view()), [LEN_BYTES; 2]);
        assert_holds(&target, Payload::of("key", 0));
        assert_eq!(doubles::counter("cuMemGetHandleForAddressRange"), 0);
        eventually("it is read in place", || {
            doubles::write(target.as_ptr().addr(), &[MARKER; LEN_BYTES]);
            staged_by(&reader, "key", &target.view()) == [0, 0]
        });
        assert_holds(&target, Payload::of("key", 0));
        assert_eq!(doubles::counter("cuFlushGPUDirectRDMAWrites"), 0, "this device orders the writes itself");
    });
}

fn it_is_staged_where_the_nic_takes_no_dma_buf_or_the_device_cannot_flush(site: &Site) {
    for (nic_takes_dma_buf, attributes) in [(false, ""), (true, "117=0")] {
        on_gpus(site, nic_takes_dma_buf, attributes, |site, _| {
            let (owner, reader) = (owner(site), reader(site));
            let [source, target] =
                [(0, "key"), (1, "junk")].map(|(gpu, key)| on_gpu(gpu, Payload::of(key, 0), LEN_BYTES));
            owner.publish([("key", registered(&owner, source.view()))], &version(0)).unwrap();
            assert_eq!(staged_by(&reader, "key", &registered(&reader, target.view())), [LEN_BYTES; 2]);
            assert_holds(&target, Payload::of("key", 0));
            assert!(doubles::counter("cuMemGetHandleForAddressRange") > 0);
        });
    }
}

fn with_both_rails_cut_a_direct_read_is_staged_over_tcp(site: &Site) {
    on_gpus(site, true, "", |site, _| {
        let both = [Transport::Rdma, Transport::Tcp];
        let owner = Peer::connect(&site.options().nics(OWNER_NICS).transports(both)).unwrap();
        let (reader, source) = (impatient_reader(site, &both), on_gpu(0, Payload::of("key", 0), LEN_BYTES));
        owner.publish([("key", registered(&owner, source.view()))], &version(0)).unwrap();
        let target = site.target(LEN_BYTES);
        assert_eq!(staged_by(&reader, "key", &target.view()), [0, 0]);
        let _cut = [0, 1].map(Wire::cut);
        target.mark();
        assert_eq!(reader.fetch([("key", target.view())], &waiting()).unwrap().transports, [Transport::Tcp]);
        target.assert_holds(Payload::of("key", 0));
    });
}

fn a_put_that_the_store_cannot_pin_is_staged_over_tcp(site: &Site) {
    on_gpus(site, true, "", |site, _| {
        let node = site.spawn(|_, parent| {
            limit_locked_memory(8 * MIB);
            let node = Node::start(&NodeOptions::default().lease(PATIENCE).nics(["rxe0"])).unwrap();
            parent.say(node.address().to_owned());
            parent.expect("finish");
        });
        let site = site.at(&node.hear::<String>());
        let options = site.options().nics(["rxe2"]).transports([Transport::Rdma, Transport::Tcp]);
        let (writer, source) =
            (Peer::connect(&options).unwrap(), on_gpu(0, Payload::of("key", 0), LEN_BYTES));
        writer.put([("key", registered(&writer, source.view()))], &PutOptions::default()).unwrap();
        assert_eq!(doubles::counter("d2h_bytes"), LEN_BYTES as u64);
        site.read(&writer, "key", LEN_BYTES);
        writer.close();
        node.finish();
    });
}

fn a_freed_device_tensor_is_withdrawn_and_its_neighbour_arrives(site: &Site) {
    on_gpus(site, true, "", |site, _| {
        // Being allowed to fall back must not make the neighbours start again.
        let options = site.options().transports([Transport::Rdma, Transport::Tcp]);
        let [owner, reader] =
            ["rxe0", "rxe2"].map(|nic| Peer::connect(&options.clone().nics([nic])).unwrap());
        // The first fills the rail's window, so the second is asked of the NIC only after it has been freed.
        let keys = [("first", 10 * MIB), ("freed", LEN_BYTES), ("last", LEN_BYTES)];
        for (key, len_bytes) in keys {
            let source = on_gpu(0, Payload::of(key, 0), len_bytes);
            owner.publish([(key, registered(&owner, source.view()))], &version(0)).unwrap();
        }
        let (wire, targets) = (Wire::slow(0), keys.map(|(_, len_bytes)| Buffer::ordinary(len_bytes)));
        let batch = keys.iter().zip(&targets).map(|((key, _), target)| (key, target.view()));
        let op = reader.fetch_async(batch, &waiting()).unwrap();
        eventually("bytes land", || targets[0].has_begun_to_fill());
        owner.withdraw(["freed"], None, Duration::ZERO).unwrap();
        eventually("it is freed", || doubles::counter("cuMemFree_v2") > 0);
        drop(wire);
        assert!(op.wait(PATIENCE));
        assert_fails(op.result(), ErrorKind::Withdrawn, &["freed"]);
        [0, 2].into_iter().for_each(|at| targets[at].assert_holds(Payload::of(keys[at].0, 0)));
        assert_eq!(doubles::counter("d2h_bytes"), 0);
    });
}

fn a_revoked_read_into_device_memory_is_cleared(site: &Site) {
    on_gpus(site, true, "", |site, _| {
        const LEN_BYTES: usize = 4 * MIB;
        let (owner, reader) = (owner(site), reader(site));
        let (source, target) =
            (site.source("key", 0, LEN_BYTES), on_gpu(0, Payload::of("old", 0), LEN_BYTES));
        owner.publish([("key", registered(&owner, source.view()))], &version(0)).unwrap();
        let read = |len_bytes| doubles::read(target.as_ptr().addr(), len_bytes);
        doubles::write(target.as_ptr().addr(), &vec![0; LEN_BYTES]);
        let (view, wires) = (registered(&reader, target.view()), [0, 1].map(Wire::slow));
        let op = reader.fetch_async([("key", view)], &waiting()).unwrap();
        eventually("bytes land", || read(64) != [0; 64]);
        assert_eq!(doubles::counter("h2d_bytes"), 0, "the read is staged");
        owner.withdraw(["key"], None, Duration::ZERO).unwrap();
        source.mark();
        drop(wires);
        assert!(op.wait(PATIENCE));
        assert_fails(op.result(), ErrorKind::Withdrawn, &["key"]);
        assert!(read(LEN_BYTES).iter().all(|&byte| byte == 0));
    });
}
