//! The thread that plays every device of this process. It sleeps whenever nothing can move.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::call::{CALLERS, CHANGED, lock};
use crate::device::DeviceId;
use crate::sim::Sim;

/// What one pass over the devices found.
pub struct Turn {
    pub now: Instant,
    pub moved: bool,
    wake: Option<Instant>,
}

impl Turn {
    /// Whether `time` has come. If not, the engine wakes then.
    pub fn has_reached(&mut self, time: Instant) -> bool {
        if time > self.now {
            self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
        }
        time <= self.now
    }
}

pub fn start() {
    let run = || {
        block_signals();
        let board = lock().board.clone();
        loop {
            let rings = board.rings();
            let turn = lock().turn();
            if !turn.moved {
                board.sleep(rings, turn.wake.map(|wake| wake.saturating_duration_since(Instant::now())));
                continue;
            }
            CHANGED.notify_all();
            if CALLERS.load(SeqCst) > 0 {
                std::thread::sleep(Duration::from_micros(1));
            }
        }
    };
    let thread = std::thread::Builder::new().name("doubles".into());
    let abort_on_panic = move || std::panic::catch_unwind(run).unwrap_or_else(|_| std::process::abort());
    thread.spawn(abort_on_panic).expect("cannot start the simulator's thread");
}

/// Signals are for the program's own threads.
fn block_signals() {
    // SAFETY: the set is a local, for which zeroes are valid.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
    }
}

impl Sim {
    fn turn(&mut self) -> Turn {
        let mut turn = Turn { now: Instant::now(), moved: false, wake: None };
        self.run_streams(&mut turn);
        for index in 0..self.devices.len() {
            self.run_step(DeviceId(index as u8), &mut turn);
        }
        let due: Vec<_> = self.late_writes.extract_if(.., |write| turn.has_reached(write.0)).collect();
        due.into_iter().for_each(|(_, address, len_bytes)| self.memory.scribble(address, len_bytes));
        self.ids.retain(|id| !id.is_used_up());
        turn
    }
}
