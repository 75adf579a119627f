//! Carries `tracing` events to C through a bounded buffer.
//!
//! The subscriber is our own because `tracing-subscriber` keeps locks that a forked child would
//! inherit; all state here is `PerProcess`. It records events with their fields, and no spans.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CString, c_char, c_int};
use std::fmt::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use super::args::{Growable, Out, OutStruct};
use super::guard::{Failure, Outcome, c_string, ensure, guard, keep};
use super::status::tw_status;
use crate::Queue;
use crate::os::fork::PerProcess;
use crate::os::thread::lock;

/// One of `TW_LOG_*`. Each level includes those before it.
pub type tw_log_level = u32;

/// No records.
pub const TW_LOG_OFF: tw_log_level = 0;
/// Faults.
pub const TW_LOG_ERROR: tw_log_level = 1;
/// Fallbacks and lost peers.
pub const TW_LOG_WARN: tw_log_level = 2;
/// Starts and ends of nodes and peers.
pub const TW_LOG_INFO: tw_log_level = 3;
/// Links and transfers.
pub const TW_LOG_DEBUG: tw_log_level = 4;
/// Everything.
pub const TW_LOG_TRACE: tw_log_level = 5;
/// Log records that can wait. Further ones are dropped and counted.
pub const TW_LOG_RECORDS_MAX: usize = 4096;

/// One log record. Its strings last until this thread's next `tw_log_next`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_log_record {
    pub struct_size: usize,
    pub level: tw_log_level,
    /// Records dropped since the last `tw_log_next` that gave one.
    pub dropped: u32,
    /// Since the Unix epoch.
    pub time_ns: i64,
    /// The module, such as "tensorwire::peer".
    pub target: *const c_char,
    /// The text, followed by its fields as name=value: one line, with control characters escaped.
    pub message: *const c_char,
}

// SAFETY: integers and pointers, with the size first and the 4-byte fields in a pair.
unsafe impl Growable for tw_log_record {}

struct Record {
    level: tw_log_level,
    time: SystemTime,
    target: &'static str,
    message: String,
}

#[derive(Default)]
struct Buffer {
    records: VecDeque<Record>,
    dropped: u32,
}

#[derive(Default)]
struct Log {
    level: AtomicU32,
    buffer: Mutex<Buffer>,
    /// Lends its descriptor: it holds one tag while the buffer has records, and changes under its
    /// lock.
    signal: OnceLock<Queue>,
}

static LOG: PerProcess<Log> = PerProcess::new();

impl Log {
    fn open(&self) -> Outcome<&Queue> {
        if let Some(signal) = self.signal.get() {
            return Ok(signal);
        }
        let signal = Queue::new()?;
        Ok(self.signal.get_or_init(|| signal))
    }

    fn push(&self, record: Record) {
        let Some(signal) = self.signal.get() else { return };
        let mut buffer = lock(&self.buffer);
        if buffer.records.len() == TW_LOG_RECORDS_MAX {
            buffer.dropped = buffer.dropped.saturating_add(1);
            return;
        }
        if buffer.records.is_empty() {
            signal.push(0);
        }
        buffer.records.push_back(record);
    }

    /// The oldest record, and how many were dropped since the last call.
    fn pop(&self) -> Outcome<(Record, u32)> {
        let mut buffer = lock(&self.buffer);
        let (Some(signal), Some(record)) = (self.signal.get(), buffer.records.pop_front()) else {
            return Err(Failure::pending(c"no log record waits"));
        };
        if buffer.records.is_empty() {
            signal.poll(1, Duration::ZERO)?;
        }
        Ok((record, std::mem::take(&mut buffer.dropped)))
    }
}

fn level_code(level: &Level) -> tw_log_level {
    match *level {
        Level::ERROR => TW_LOG_ERROR,
        Level::WARN => TW_LOG_WARN,
        Level::INFO => TW_LOG_INFO,
        Level::DEBUG => TW_LOG_DEBUG,
        Level::TRACE => TW_LOG_TRACE,
    }
}

struct ToBuffer;

impl Subscriber for ToBuffer {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        // The level can change, so no answer may be cached.
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let level = LOG.get().level.load(Ordering::Relaxed);
        metadata.is_event() && level_code(metadata.level()) <= level
    }

    fn event(&self, event: &Event<'_>) {
        let (mut text, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            // Writing to a `String` cannot fail.
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        LOG.get().push(Record {
            level: level_code(event.metadata().level()),
            time: SystemTime::now(),
            target: event.metadata().target(),
            message: crate::printable(&(text + &fields)).into_owned(),
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

fn subscribe(log: &Log) -> Outcome {
    // Not `PerProcess`: a forked child inherits the subscriber.
    static SUBSCRIBED: AtomicBool = AtomicBool::new(false);
    let _one_at_a_time = lock(&log.buffer);
    if !SUBSCRIBED.load(Ordering::Relaxed) {
        tracing::subscriber::set_global_default(ToBuffer).map_err(|_| {
            Failure::unsupported("the records go to this Rust program's own tracing subscriber")
        })?;
        SUBSCRIBED.store(true, Ordering::Relaxed);
    }
    Ok(())
}

/// Collects this process's log records up to `level`; until then there are none. Call it again to
/// change the level, and in a forked child to start afresh. `*out_fd` is readable exactly while
/// records wait, and lasts as long as the process. Never read, write or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_log_open(level: tw_log_level, out_fd: *mut c_int) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::new(out_fd, "out_fd") }?;
        let is_level = (TW_LOG_OFF..=TW_LOG_TRACE).contains(&level);
        ensure!(is_level, TW_INVALID_ARGUMENT, "{level} is not a tw_log_level");
        let log = LOG.get();
        let signal = log.open()?;
        subscribe(log)?;
        log.level.store(level, Ordering::Relaxed);
        out.put(signal.as_fd().as_raw_fd())
    })
}

/// Takes the oldest log record. `TW_PENDING` if none waits; it never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_log_next(out_record: *mut tw_log_record) -> tw_status {
    thread_local! {
        static TARGET: RefCell<CString> = RefCell::default();
        static MESSAGE: RefCell<CString> = RefCell::default();
    }
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { OutStruct::new(out_record, "out_record") }?;
        let (record, dropped) = LOG.get().pop()?;
        let since_epoch = record.time.duration_since(SystemTime::UNIX_EPOCH);
        out.put(tw_log_record {
            struct_size: 0,
            level: record.level,
            dropped,
            time_ns: since_epoch.map_or(0, |time| time.as_nanos() as i64),
            target: keep(&TARGET, c_string(record.target)),
            message: keep(&MESSAGE, c_string(&record.message)),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_buffer_keeps_its_oldest_records_and_counts_the_rest() {
        let log = Log::default();
        log.open().unwrap();
        for number in 0..TW_LOG_RECORDS_MAX + 3 {
            let message = number.to_string();
            log.push(Record { level: TW_LOG_INFO, time: SystemTime::now(), target: "test", message });
        }
        for number in 0..TW_LOG_RECORDS_MAX {
            let (record, dropped) = log.pop().unwrap();
            assert_eq!(record.message, number.to_string());
            assert_eq!(dropped, if number == 0 { 3 } else { 0 });
        }
        assert!(log.pop().is_err());
    }
}
