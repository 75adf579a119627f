//! `fetch` of keys that programs publish, with no manifest.

use std::{thread, time::Duration};

use safetensors::Dtype;
use tensorwire::{DType, FOREVER, OfferOptions, Peer, PutOptions, View};

use crate::{
    files::{self, Tensors, payload},
    processes::{Cluster, run, wait_until},
};

fn publish_byte(peer: &Peer, key: &str, version: u8) {
    let view = View::from_bytes([version], DType::U8, &[1]).unwrap();
    peer.publish([(key, view)], &OfferOptions::default().version(version.into())).unwrap();
}

fn fetched_bytes(cluster: &Cluster) -> Vec<u8> {
    files::tensors(&cluster.read("out")).into_values().flat_map(|tensor| tensor.2).collect()
}

#[test]
fn whole_raw_and_sharded_keys_become_a_file() {
    const HALF: u64 = 9 << 20;
    let cluster = Cluster::start();
    let (first, second) = (cluster.peer(), cluster.peer());
    let options = OfferOptions::default();
    let big = payload(1, 2 * HALF as usize);
    let raw = View::from_bytes(big.clone(), DType::F32, &[HALF / 2]).unwrap();
    let scalar = View::from_bytes([1, 2], DType::BF16, &[]).unwrap();
    let batch = [("p/raw", raw.raw(0, None, None).unwrap()), ("p/scalar", scalar)];
    first.publish(batch, &options).unwrap();
    let publish_row = |peer: &Peer, row: u64| {
        let bytes = big[(row * HALF) as usize..][..HALF as usize].to_vec();
        let view = View::from_bytes(bytes, DType::I8, &[1, HALF]).unwrap();
        peer.publish([("p/sharded", view.shard(&[row, 0], &[2, HALF]).unwrap())], &options).unwrap();
    };
    publish_row(&first, 0);
    cluster.run("fetch p/ -o out --wait 0").fails(5, "shards of key \"p/sharded\"");
    publish_row(&second, 1);

    let expected = Tensors::from([
        ("raw".into(), (Dtype::U8, vec![big.len()], big.clone())),
        ("scalar".into(), (Dtype::BF16, vec![], vec![1, 2])),
        ("sharded".into(), (Dtype::I8, vec![2, HALF as usize], big.clone())),
    ]);
    for transport in ["shm", "tcp"] {
        cluster.run(&format!("fetch p/ -o {transport} --transports {transport}")).succeeds();
        assert!(files::tensors(&cluster.read(transport)) == expected, "{transport}");
    }
    cluster.run("fetch p/scalar -o one").succeeds();
    assert_eq!(files::tensors(&cluster.read("one"))["scalar"], expected["scalar"]);
}

#[test]
fn a_large_key_that_is_put_or_published_again_and_again_arrives_as_one_value() {
    const LEN_BYTES: usize = 40 << 20;
    let cluster = Cluster::start();
    let peer = cluster.peer();
    let value = |byte| View::from_bytes(vec![byte; LEN_BYTES], DType::U8, &[LEN_BYTES as u64]).unwrap();
    let values = [1, 2, 3].map(value);
    let put = |view: &View| drop(peer.put([("put/w", view.clone())], &PutOptions::default()).unwrap());
    let publish = |view: &View| {
        peer.withdraw(["published/w"], None, FOREVER).unwrap();
        peer.publish([("published/w", view.clone())], &OfferOptions::default()).unwrap();
        // Long enough for a fetch to find it, and shorter than a transfer.
        thread::sleep(Duration::from_millis(5));
    };
    for (prefix, replace) in [("put/", &put as &dyn Fn(&View)), ("published/", &publish)] {
        for transport in ["shm", "tcp"] {
            replace(&values[0]);
            let mut fetch = cluster.command(&format!("fetch {prefix} -o out --transports {transport}"));
            let fetch = thread::spawn(move || run(&mut fetch));
            values.iter().cycle().take_while(|_| !fetch.is_finished()).for_each(replace);
            match fetch.join().unwrap() {
                // Between `withdraw` and `publish` there is no such key.
                lost if lost.code == 7 && prefix == "published/" => continue,
                fetch => drop(fetch.succeeds()),
            }
            let bytes = fetched_bytes(&cluster);
            assert!(bytes[0] != 0 && bytes == vec![bytes[0]; LEN_BYTES], "{prefix} over {transport}");
        }
    }
}

#[test]
fn versions_are_never_mixed_unless_asked() {
    let cluster = Cluster::start();
    let peer = cluster.peer();
    for (key, version) in [("p/a", 1), ("p/b", 1), ("p/a", 2)] {
        publish_byte(&peer, key, version);
    }
    cluster.run("fetch p/ -o out").succeeds();
    assert_eq!(fetched_bytes(&cluster), [1, 1]);
    cluster.run("fetch p/ -o out --version 2 --wait 0").fails(5, "\"p/b\"");
    publish_byte(&peer, "p/c", 3);
    cluster.run("fetch p/ -o out --wait 0").fails(5, "share no version");
    cluster.run("fetch p/ -o out --mixed-versions").succeeds();
    assert_eq!(fetched_bytes(&cluster), [2, 1, 3]);
}

#[test]
fn count_waits_for_keys_that_come_one_by_one() {
    let cluster = Cluster::start();
    let peer = cluster.peer();
    publish_byte(&peer, "p/a", 4);
    let fetch = cluster.spawn("fetch p/ -o out --count 2 --wait forever");
    fetch.await_remark("only 1 of 2 keys");
    publish_byte(&peer, "p/b", 4);
    fetch.wait().succeeds();
    assert_eq!(fetched_bytes(&cluster), [4, 4]);
}

#[test]
fn keys_that_no_file_should_hold_are_refused_and_left_alone() {
    let cluster = Cluster::start();
    let peer = cluster.peer();
    let options = OfferOptions::default();
    let view = View::from_bytes([0; 16], DType::C128, &[1]).unwrap();
    peer.publish([("wide/z", view.clone())], &options).unwrap();
    publish_byte(&peer, "named/__metadata__", 0);
    let send = peer.send([("sent/kv", view)], FOREVER, &options).unwrap();
    wait_until("the send is listed", || peer.exists(["sent/kv"], None, Duration::ZERO).unwrap()[0]);

    cluster.run("fetch wide/ -o out").fails(1, "complex128");
    cluster.run("fetch named/ -o out").fails(1, "__metadata__");
    cluster.run("fetch sent/ -o out").fails(1, "hand-off");
    assert!(!send.is_done());
    assert!(cluster.names(".").is_empty());
}
