//! Peers that fetch and replace keys without a pause, and check every byte.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use tensorwire::{DType, Error, FetchOptions, OfferOptions, Peer, PutOptions, Result, View};

use crate::processes::wait_until;

type Step = Box<dyn Fn(&Tally, u64) + Send>;

/// A value that rides in a message, and one that does not.
const SIZES: [usize; 2] = [1001, 200_003];
const REPLACED: &str = "replaced";
/// It leaves the nodes and etcd their share of a small machine.
const BREATH: Duration = Duration::from_millis(5);

/// The round, and then bytes that depend on it, on the key and on their position.
fn bytes(key: &str, round: u64) -> Vec<u8> {
    let seed = BuildHasherDefault::<DefaultHasher>::default().hash_one((key, round));
    let mut bytes = vec![0; SIZES[seed as usize % 2]];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes[..8].copy_from_slice(&round.to_le_bytes());
    bytes
}

pub fn view(key: &str, round: u64) -> View {
    let bytes = bytes(key, round);
    let shape = [bytes.len() as u64];
    View::from_bytes(bytes, DType::U8, &shape).unwrap()
}

pub fn publish(peer: &Peer, key: &str) {
    peer.publish([(key, view(key, 0))], &OfferOptions::default()).unwrap();
}

pub fn put(peer: &Peer, key: &str, round: u64, copies: u32) -> Result<()> {
    peer.put([(key, view(key, round))], &PutOptions::default().copies(copies)).map(drop)
}

/// Returns the round that the bytes are of.
pub fn check(key: &str, found: &View) -> u64 {
    let found = found.to_vec();
    let round = u64::from_le_bytes(found[..8].try_into().unwrap());
    assert!(found == bytes(key, round), "{key} has wrong bytes");
    round
}

/// It does not wait for the key, so one that is missing for a moment is an error.
pub fn read(peer: &Peer, key: &str) -> Result<u64> {
    Ok(check(key, &peer.get([key], &FetchOptions::default().wait(Duration::ZERO))?[0].view()))
}

#[derive(Default)]
struct Tally {
    stop: AtomicBool,
    /// The last round of the replaced key whose put has succeeded.
    stored: AtomicU64,
    reads: AtomicU64,
    read_errors: Mutex<Vec<Error>>,
    put_errors: Mutex<Vec<Error>>,
}

pub struct Load {
    tally: Arc<Tally>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Debug)]
pub struct Outcome {
    pub reads: u64,
    pub read_errors: Vec<Error>,
    pub put_errors: Vec<Error>,
}

impl Load {
    /// The readers take turns at `keys`, and at one in two copies that the writer keeps replacing.
    pub fn start(writer: Peer, readers: Vec<Peer>, keys: &[String]) -> Load {
        let tally = Arc::<Tally>::default();
        put(&writer, REPLACED, 0, 2).unwrap();
        let repeat = |step: Step| {
            let tally = Arc::clone(&tally);
            thread::spawn(move || {
                for turn in (1..).take_while(|_| !tally.stop.load(SeqCst)) {
                    step(&tally, turn);
                    thread::sleep(BREATH);
                }
            })
        };
        let mut threads =
            vec![repeat(Box::new(move |tally, round| match put(&writer, REPLACED, round, 2) {
                Ok(()) => tally.stored.store(round, SeqCst),
                Err(error) => tally.put_errors.lock().unwrap().push(error),
            }))];
        for reader in readers {
            let keys = keys.to_vec();
            threads.push(repeat(Box::new(move |tally, turn| {
                let (key, least) = match turn % 2 {
                    0 => (REPLACED, tally.stored.load(SeqCst)),
                    _ => (&*keys[turn as usize / 2 % keys.len()], 0),
                };
                match read(&reader, key) {
                    Ok(round) => {
                        assert!(round >= least, "round {round} was read after round {least} was stored")
                    }
                    Err(error) => return tally.read_errors.lock().unwrap().push(error),
                }
                tally.reads.fetch_add(1, SeqCst);
            })));
        }
        let load = Load { tally, threads };
        load.await_progress();
        load
    }

    pub fn await_progress(&self) {
        let counts = || [&self.tally.stored, &self.tally.reads].map(|count| count.load(SeqCst));
        let [stored, reads] = counts();
        wait_until("the load has gone on", || {
            assert!(!self.threads.iter().any(JoinHandle::is_finished), "a check has failed");
            matches!(counts(), [now_stored, now_reads] if now_stored > stored + 2 && now_reads > reads + 60)
        });
    }

    pub fn finish(mut self) -> Outcome {
        self.await_progress();
        self.tally.stop.store(true, SeqCst);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
        let [read_errors, put_errors] =
            [&self.tally.read_errors, &self.tally.put_errors].map(|errors| errors.lock().unwrap().clone());
        Outcome { reads: self.tally.reads.load(SeqCst), read_errors, put_errors }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.tally.stop.store(true, SeqCst);
    }
}
