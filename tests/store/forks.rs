//! What a forked child sees of its parent's tensors, and what the parent sees of the child's writes.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use tensorwire::Pool;

use super::fixture::*;

/// Two that a fork copies, and one that it shares.
const SIZES: [usize; 3] = [4 * KIB, 256 * KIB, 17 * MIB];

/// A child that waits to be told, checks that the tensors hold round 0 of "key", and overwrites them.
struct Child(i32, std::io::PipeWriter);

impl Child {
    fn with(tensors: &[Tensor]) -> Self {
        let (mut from_parent, to_child) = std::io::pipe().unwrap();
        let pid = fork(|| {
            from_parent.read_exact(&mut [0]).unwrap();
            for tensor in tensors {
                let len_bytes = tensor.len_bytes() as usize;
                assert_tensor_holds(tensor, "key", 0, len_bytes);
                // SAFETY: in a child all inherited memory is writable, and nothing else uses it.
                unsafe { tensor.as_ptr().write_bytes(MARKER, len_bytes) };
            }
        });
        Self(pid, to_child)
    }

    fn finish(mut self) {
        self.1.write_all(&[0]).unwrap();
        join_fork(self.0);
    }
}

fn filled(tensor: Tensor, round: u64) -> Tensor {
    tensor.view().copy_from(&Payload::of("key", round).bytes(tensor.len_bytes() as usize)).unwrap();
    tensor
}

#[test]
fn a_childs_writes_reach_none_of_its_parents_tensors() {
    scenario(|site| {
        for size in SIZES {
            let (_node, site) = site.store(2 * size);
            let (peer, pool) = (site.peer(), Pool::new(size as u64).unwrap());
            site.put(&peer, "key", 0, size);
            let tensors = [
                peer.get(["key"], &waiting()).unwrap().remove(0),
                filled(pool.empty(DType::U8, &[size as u64], Duration::ZERO).unwrap(), 0),
                create(&peer, "key", 0, size),
                pin(&peer, "key"),
                pin(&peer, "key").copy_on_write().unwrap(),
            ];
            Child::with(&tensors).finish();
            tensors.iter().for_each(|tensor| assert_tensor_holds(tensor, "key", 0, size));
            site.assert_stored(&peer, "key", 0, size);
        }
    });
}

#[test]
fn a_child_keeps_the_bytes_of_tensors_that_its_parent_frees_and_allocates_again() {
    scenario(|_| {
        for size in SIZES {
            let (pool, shape) = (Pool::new(size as u64).unwrap(), [size as u64]);
            let allocate = |round| {
                let tensors = [Tensor::empty(DType::U8, &shape), pool.empty(DType::U8, &shape, MOMENT)];
                tensors.map(|tensor| filled(tensor.unwrap(), round))
            };
            let base = allocate(0)[1].as_ptr();
            let child = Child::with(&allocate(0));
            let again = allocate(1);
            child.finish();
            again.iter().for_each(|tensor| assert_tensor_holds(tensor, "key", 1, size));
            drop(again);
            eventually("the pool has its own memory back", || allocate(2)[1].as_ptr() == base);
        }
    });
}

#[test]
fn a_child_keeps_a_large_pin_until_it_ends() {
    scenario(|site| {
        let size = SIZES[2];
        let (_node, site) = site.spawn_store("127.0.0.1:0", size, 0);
        let [admin, peer] = site.peers();
        site.put_each(&peer, &["key"], size, &evictable());
        let child = Child::with(&[pin(&peer, "key")]);
        drop(peer);
        let refused = site.try_put(&admin, "next", 0, size, &patient().wait(MOMENT));
        assert_fails(refused, ErrorKind::OutOfMemory, &[]);
        child.finish();
        site.put(&admin, "next", 0, size);
    });
}

#[test]
fn a_child_has_a_copy_of_a_small_pin_whose_room_is_reused() {
    scenario(|site| {
        for size in UNITS {
            let (_node, site) = site.store(size);
            let peer = site.peer();
            site.put_each(&peer, &["key"], size, &evictable());
            let child = Child::with(&[pin(&peer, "key"), pin(&peer, "key").copy_on_write().unwrap()]);
            site.put(&peer, "next", 0, size);
            child.finish();
            site.assert_stored(&peer, "next", 0, size);
        }
    });
}

#[test]
fn another_thread_may_allocate_and_free_tensors_during_a_fork() {
    scenario(|_| {
        let (kept, is_done) = ([filled(Tensor::empty(DType::U8, &[64]).unwrap(), 0)], AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    filled(Tensor::empty(DType::U8, &[KIB as u64]).unwrap(), 1);
                }
            });
            (0..20).for_each(|_| Child::with(&kept).finish());
            is_done.store(true, Ordering::Relaxed);
        });
    });
}
