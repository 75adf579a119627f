//! A connection to a node that a test can cut and mend while every process lives on.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::harness::*;

/// Forwards connections to one address while it is whole.
pub struct Cable {
    pub address: String,
    /// `None` while it is cut.
    sockets: Arc<Mutex<Option<Vec<TcpStream>>>>,
    swallows: Arc<AtomicBool>,
}

fn forward(mut from: TcpStream, mut to: TcpStream, swallows: &AtomicBool) {
    let mut bytes = vec![0; 64 * KIB];
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        if !swallows.load(Ordering::SeqCst) && to.write_all(&bytes[..len]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

impl Cable {
    pub fn to(target: &str) -> Cable {
        let (listener, target) = (TcpListener::bind(private_address()).unwrap(), target.to_owned());
        let cable = Cable {
            address: listener.local_addr().unwrap().to_string(),
            sockets: Arc::new(Mutex::new(Some(Vec::new()))),
            swallows: Arc::default(),
        };
        let (sockets, swallows) = (Arc::clone(&cable.sockets), Arc::clone(&cable.swallows));
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let (Some(sockets), Ok(far)) = (&mut *sockets.lock().unwrap(), TcpStream::connect(&target))
                else {
                    continue;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let [from, to] = [from, to].map(|socket| socket.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    let swallows = Arc::clone(&swallows);
                    std::thread::spawn(move || forward(from, to, &swallows));
                }
                sockets.extend([near, far]);
            }
        });
        cable
    }

    /// From now until it is mended it passes nothing on, and neither end can tell.
    pub fn swallow(&self) {
        self.swallows.store(true, Ordering::SeqCst);
    }

    pub fn cut(&self) {
        let sockets = self.sockets.lock().unwrap().take();
        sockets.iter().flatten().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    pub fn mend(&self) {
        self.swallows.store(false, Ordering::SeqCst);
        *self.sockets.lock().unwrap() = Some(Vec::new());
    }
}
