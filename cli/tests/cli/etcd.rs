//! A private etcd, from the program that the variable `ETCD` names.

use std::{
    env,
    net::TcpListener,
    process::Command,
    sync::atomic::{AtomicU8, Ordering},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::processes::{DEADLINE, Running, wait_until};

pub struct Etcd {
    pub members: Vec<Running>,
    pub urls: Vec<String>,
    _data: TempDir,
}

/// A loopback address that nothing else uses, so that its free ports stay free.
pub fn private_host() -> String {
    static COUNT: AtomicU8 = AtomicU8::new(0);
    let [.., middle, low] = std::process::id().to_be_bytes();
    format!("127.{}.{middle}.{low}", 80 + COUNT.fetch_add(1, Ordering::Relaxed))
}

fn call(url: &str, path: &str, request: Value) -> Option<Value> {
    let agent: ureq::Agent =
        ureq::Agent::config_builder().proxy(None).timeout_global(Some(DEADLINE)).build().into();
    let mut response = agent.post(format!("{url}/v3/{path}")).send(request.to_string()).ok()?;
    serde_json::from_slice(&response.body_mut().read_to_vec().ok()?).ok()
}

impl Etcd {
    pub fn start(size: usize) -> Etcd {
        let program = env::var_os("ETCD").expect("ETCD names no program: run `make test-failover`");
        // etcd waits for its disk, which the other tests keep busy.
        let data = TempDir::new_in("/dev/shm").unwrap();
        let host = private_host();
        let ports: Vec<_> = (0..2 * size).map(|_| TcpListener::bind((&*host, 0)).unwrap()).collect();
        let mut urls: Vec<_> =
            ports.into_iter().map(|port| format!("http://{}", port.local_addr().unwrap())).collect();
        let peers = urls.split_off(size);
        let all: Vec<_> = peers.iter().enumerate().map(|(index, url)| format!("m{index}={url}")).collect();
        let start = |index: usize| {
            let (client, peer) = (&urls[index], &peers[index]);
            let options = format!(
                "--name m{index} --initial-cluster {} --listen-client-urls {client} --advertise-client-urls {client} \
                 --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --heartbeat-interval 50 --election-timeout 500",
                all.join(",")
            );
            Running::start(Command::new(&program).env_clear().args(options.split(' ')).current_dir(&data))
        };
        let etcd = Etcd { members: (0..size).map(start).collect(), urls, _data: data };
        for url in &etcd.urls {
            wait_until("etcd serves", || call(url, "kv/range", json!({"key": "AA=="})).is_some());
        }
        etcd
    }

    /// The index of the member that leads etcd itself.
    pub fn leading_member(&self) -> usize {
        let leads = |url: &String| {
            call(url, "maintenance/status", json!({}))
                .is_some_and(|status| status["leader"] == status["header"]["member_id"])
        };
        self.urls.iter().position(leads).expect("etcd has a leader")
    }

    /// Every key with its value, as one member has them.
    pub fn contents(&self, member: usize) -> Vec<(String, String)> {
        let all = call(&self.urls[member], "kv/range", json!({"key": "AA==", "range_end": "AA=="})).unwrap();
        let text = |field: &Value| {
            String::from_utf8_lossy(&BASE64_STANDARD.decode(field.as_str().unwrap()).unwrap()).into_owned()
        };
        all["kvs"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|entry| (text(&entry["key"]), text(&entry["value"])))
            .collect()
    }
}
