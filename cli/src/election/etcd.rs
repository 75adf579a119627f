//! The few calls of etcd's JSON gateway that an election needs, made at whichever member answers.

use std::{fmt, str::FromStr, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use ureq::{Agent, http::Uri};

const DEFAULT_PORT: u16 = 2379;
/// Keys in one answer to a range.
const RANGE_KEYS: usize = 16;
/// A range's values may be entries of the journal, of up to 1 MiB each, in base64.
const ANSWER_BYTES_MAX: u64 = (2 * RANGE_KEYS as u64) << 20;

/// The client address of one member.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    /// A name or an address; one of IPv6 is in brackets.
    host: String,
    port: u16,
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || "expected http://HOST:PORT, as in http://10.0.0.1:2379".to_owned();
        let uri: Uri = text.trim().parse().map_err(|_| malformed())?;
        if uri.scheme_str() == Some("https") {
            return Err(
                "TLS is not supported; name an http:// address, such as that of a local TLS proxy".into()
            );
        }
        let authority = uri.authority().ok_or_else(malformed)?;
        let (host, port) = (authority.host(), authority.port_u16());
        let plain = port.map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"));
        let is_sound = matches!(uri.scheme_str(), None | Some("http"))
            && matches!(uri.path(), "" | "/")
            && uri.query().is_none()
            && !host.is_empty()
            && authority.as_str() == plain;
        is_sound.then(|| Self { host: host.into(), port: port.unwrap_or(DEFAULT_PORT) }).ok_or_else(malformed)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// What each member said, or why it did not.
pub type Result<T, E = String> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LeaseId(i64);

pub struct Entry {
    pub value: Vec<u8>,
    pub lease: LeaseId,
    /// The revision of the key's last change.
    pub revision: i64,
}

#[derive(Clone)]
pub struct Etcd {
    agent: Agent,
    /// The one that answered last comes first.
    endpoints: Vec<Endpoint>,
}

/// The gateway writes 64-bit numbers as text, and leaves out zeros.
fn number(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).or(value.as_i64()).unwrap_or(0)
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

fn decode(field: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(field.as_str().unwrap_or("")).unwrap_or_default()
}

/// Unlike `Instant`, it runs on while the machine is suspended, as a lease in etcd does.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// The step of a transaction that deletes the keys from `start` to before `end`.
pub fn delete(start: &str, end: &str) -> Value {
    json!({"request_delete_range": {"key": encode(start), "range_end": encode(end)}})
}

/// The step of a transaction that writes a key, which goes with `lease` if there is one.
pub fn put(key: &str, value: impl AsRef<[u8]>, lease: Option<LeaseId>) -> Value {
    let lease = lease.map_or(0, |lease| lease.0).to_string();
    json!({"request_put": {"key": encode(key), "value": encode(value), "lease": lease}})
}

impl Etcd {
    /// Each member gets `timeout` for a call.
    pub fn new(endpoints: Vec<Endpoint>, timeout: Duration) -> Self {
        let config = Agent::config_builder().timeout_global(Some(timeout)).http_status_as_error(false);
        Self { agent: config.proxy(None).max_redirects(0).build().into(), endpoints }
    }

    /// Also returns the [`uptime`] at which the request that was answered set out.
    fn call(&mut self, path: &str, request: &Value) -> Result<(Value, Duration)> {
        let mut reasons = Vec::new();
        for _ in 0..self.endpoints.len() {
            let (endpoint, sent) = (&self.endpoints[0], uptime());
            match self.call_at(endpoint, path, request) {
                Ok(answer) => return Ok((answer, sent)),
                Err(reason) => reasons.push(format!("{endpoint} ({reason})")),
            }
            self.endpoints.rotate_left(1);
        }
        Err(format!("etcd does not serve at {}", reasons.join(" or ")))
    }

    fn call_at(&self, endpoint: &Endpoint, path: &str, request: &Value) -> Result<Value> {
        let call = self.agent.post(format!("http://{endpoint}/v3/{path}")).content_type("application/json");
        let mut response = call.send(request.to_string()).map_err(|error| error.to_string())?;
        let body = response.body_mut().with_config().limit(ANSWER_BYTES_MAX).read_to_vec();
        let body = body.map_err(|error| error.to_string())?;
        let first = serde_json::Deserializer::from_slice(&body).into_iter::<Value>().next();
        let mut answer = first.and_then(|answer| answer.ok()).unwrap_or_default();
        // A call that could be a stream wraps each answer in `result`.
        if let Some(result) = answer.get_mut("result") {
            answer = result.take();
        }
        if response.status().is_success() && answer["header"].is_object() {
            return Ok(answer);
        }
        Err(match answer["message"].as_str().or(answer["error"]["message"].as_str()) {
            Some(message) => message.escape_debug().to_string(),
            None => format!("status {}, and no answer of etcd 3.4 or later", response.status().as_u16()),
        })
    }

    pub fn grant(&mut self, time: Duration) -> Result<LeaseId> {
        let (answer, _) = self.call("lease/grant", &json!({"TTL": time.as_secs_f64().ceil() as u64}))?;
        Ok(LeaseId(number(&answer["ID"])))
    }

    /// Returns an [`uptime`] from which the lease lasts for the time returned, or `None` if it has ended.
    pub fn keep_alive(&mut self, lease: LeaseId) -> Result<Option<(Duration, Duration)>> {
        let (answer, sent) = self.call("lease/keepalive", &json!({"ID": lease.0.to_string()}))?;
        let seconds = u64::try_from(number(&answer["TTL"])).ok().filter(|&seconds| seconds > 0);
        Ok(seconds.map(|seconds| (sent, Duration::from_secs(seconds))))
    }

    /// Ends a lease, and deletes its keys.
    pub fn revoke(&mut self, lease: LeaseId) -> Result<()> {
        self.call("lease/revoke", &json!({"ID": lease.0.to_string()})).map(drop)
    }

    /// The keys at one moment, as a majority of the members has them.
    pub fn get<const N: usize>(&mut self, keys: [&str; N]) -> Result<[Option<Entry>; N]> {
        let reads = keys.map(|key| json!({"request_range": {"key": encode(key)}}));
        let (answer, _) = self.call("kv/txn", &json!({"success": &reads[..]}))?;
        Ok(std::array::from_fn(|index| {
            let found = answer["responses"][index]["response_range"]["kvs"].get(0)?;
            Some(Entry {
                value: decode(&found["value"]),
                lease: LeaseId(number(&found["lease"])),
                revision: number(&found["mod_revision"]),
            })
        }))
    }

    /// Of the keys from `start` to before `end`, in their order. It keeps a lease alive meanwhile.
    pub fn values(&mut self, start: &str, end: &str, lease: LeaseId) -> Result<Vec<Vec<u8>>> {
        let (mut start, mut values) = (start.as_bytes().to_vec(), Vec::new());
        loop {
            let range = json!({"key": encode(&start), "range_end": encode(end), "limit": RANGE_KEYS});
            let (answer, _) = self.call("kv/range", &range)?;
            let found = answer["kvs"].as_array().map_or(&[][..], Vec::as_slice);
            values.extend(found.iter().map(|entry| decode(&entry["value"])));
            match found.last().filter(|_| answer["more"] == true) {
                Some(last) => start = [decode(&last["key"]), vec![0]].concat(),
                None => return Ok(values),
            }
            self.keep_alive(lease)?;
        }
    }

    /// Takes the steps together if each key was last changed at that revision, where 0 is a missing key.
    /// Returns whether it did.
    pub fn write_if(&mut self, unchanged: &[(&str, i64)], steps: &[Value]) -> Result<bool> {
        let compare = |&(key, revision): &(&str, i64)| json!({"key": encode(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision.to_string()});
        let compare: Vec<_> = unchanged.iter().map(compare).collect();
        self.call("kv/txn", &json!({"compare": compare, "success": steps}))
            .map(|(answer, _)| answer["succeeded"] == true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_a_host_and_a_port_and_nothing_else() {
        for (text, expected) in [
            ("http://a:1/", "a:1"),
            ("a", "a:2379"),
            (" 10.0.0.1:7", "10.0.0.1:7"),
            ("http://[::1]", "[::1]:2379"),
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), expected);
        }
        for text in
            ["", "http://", "ftp://a", "http://a/v3", "http://a:x", "http://a:70000", "http://u:p@a", "a b"]
        {
            assert!(text.parse::<Endpoint>().unwrap_err().contains("HOST:PORT"), "{text}");
        }
        assert!("https://a".parse::<Endpoint>().unwrap_err().contains("TLS"));
    }
}
