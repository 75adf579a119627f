//! Faults that a test asks for, written `NAME[|NAME...][@N|@N+|@P%]=ACTION`.

use std::ffi::CString;
use std::time::Duration;

#[derive(Clone, Copy)]
pub enum Fault {
    /// The call does nothing and returns this code.
    Error(i32),
    /// The context is lost, for this call and all later ones.
    Lost,
    Sleep(Duration),
    /// The rank never comes to its init.
    Absent,
    /// The operation never ends, and its communicator reports this code.
    Async(i32),
    /// On an NPU, the task fails and its stream goes on. The next wait for the stream gives this code.
    Fail(i32),
    Trip(Trip),
}

/// Something that happens once an operation has moved some bytes.
#[derive(Clone, Copy)]
pub struct Trip {
    after_bytes: usize,
    /// Sent to this process. Without one, the operation stalls.
    signal: Option<i32>,
}

impl Trip {
    pub const STALL: Self = Self { after_bytes: 0, signal: None };

    /// How many of the `wanted` bytes may move now.
    pub fn allow(armed: &mut Option<Self>, wanted: usize) -> usize {
        let Some(trip) = armed else { return wanted };
        if let (0, Some(signal)) = (trip.after_bytes, trip.signal) {
            // SAFETY: the signal is SIGKILL or SIGSTOP, which run no code here.
            unsafe { libc::raise(signal) };
            *armed = None;
            return wanted;
        }
        let allowed = wanted.min(trip.after_bytes);
        trip.after_bytes -= allowed;
        allowed
    }
}

enum When {
    Once(u64),
    From(u64),
    Percent(u32),
}

struct Rule {
    names: Vec<String>,
    when: When,
    fault: Fault,
    calls: u64,
}

#[derive(Default)]
pub struct Faults(Vec<Rule>);

impl Faults {
    /// The empty text removes all faults.
    pub fn add(&mut self, text: &str) {
        if text.is_empty() {
            return self.0.clear();
        }
        self.0.push(parse(text).unwrap_or_else(|| violation!("setting", "cannot read the fault {text:?}")));
    }

    /// Counts a call, and gives the first fault that is due.
    pub fn due(&mut self, name: &str, random: &mut fastrand::Rng) -> Option<Fault> {
        let mut first = None;
        for rule in self.0.iter_mut().filter(|rule| rule.names.iter().any(|n| n == name)) {
            rule.calls += 1;
            let due = match rule.when {
                When::Once(call) => rule.calls == call,
                When::From(call) => rule.calls >= call,
                When::Percent(percent) => random.u32(..100) < percent,
            };
            first = first.or(due.then_some(rule.fault));
        }
        first
    }
}

/// Whether the doubles have a function of this name. A misspelt one would leave a test idle.
pub fn is_function(name: &str) -> bool {
    let symbol = CString::new(format!("sim_{name}")).unwrap_or_default();
    // SAFETY: both names are C strings, and the library is this one, which is never unloaded.
    unsafe {
        let library = libc::dlopen(c"libdoubles.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !libc::dlsym(library, symbol.as_ptr()).is_null()
    }
}

fn parse(text: &str) -> Option<Rule> {
    let (target, action) = text.split_once('=')?;
    let (names, when) = target.split_once('@').unwrap_or((target, "1+"));
    if let Some(name) = names.split('|').find(|name| !is_function(name)) {
        violation!("setting", "a fault names {name}, which the doubles do not have");
    }
    let when = match (when.strip_suffix('+'), when.strip_suffix('%')) {
        (Some(call), _) => When::From(call.parse().ok()?),
        (_, Some(percent)) => When::Percent(percent.parse().ok()?),
        _ => When::Once(when.parse().ok()?),
    };
    let (verb, number) = action.split_once(':').unwrap_or((action, ""));
    let trip = |signal| Some(Fault::Trip(Trip { after_bytes: number.parse().ok()?, signal }));
    let fault = match verb {
        "lost" => Fault::Lost,
        "absent" => Fault::Absent,
        "sleep" => Fault::Sleep(Duration::from_millis(number.parse().ok()?)),
        "async" => Fault::Async(number.parse().ok()?),
        "fail" => Fault::Fail(number.parse().ok()?),
        "stall" => trip(None)?,
        "exit" => trip(Some(libc::SIGKILL))?,
        "freeze" => trip(Some(libc::SIGSTOP))?,
        _ => Fault::Error(action.parse().ok()?),
    };
    Some(Rule { names: names.split('|').map(str::to_owned).collect(), when, fault, calls: 0 })
}
