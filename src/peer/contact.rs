//! A peer's contact as text: `ID/MACHINE/TRANSPORTS/ADDRESS`, without the last if it listens on no network.
//!
//! It holds no secret. Whoever dials it must still prove the token, and so must whoever answers.

use crate::error::{Result, error, shown_key};
use crate::id::PeerId;
use crate::wire::directory::Contact;
use crate::wire::transport::{Transport, Transports};

pub(super) fn to_text(Contact { peer, machine, tcp, transports, .. }: &Contact) -> String {
    let transports = transports.iter().map(Transport::name).collect::<Vec<_>>().join(",");
    let address = tcp.map(|address| format!("/{address}")).unwrap_or_default();
    format!("{peer}/{machine:016x}/{transports}{address}")
}

pub(super) fn parse(text: &str) -> Result<Contact> {
    let parsed = || {
        let mut fields = text.trim().splitn(4, '/');
        let mut number = || u64::from_str_radix(fields.next().filter(|field| field.len() == 16)?, 16).ok();
        let (peer, machine) = (PeerId(number()?), number()?);
        let transports: Transports =
            fields.next()?.split(',').map(|name| name.parse().ok()).collect::<Option<_>>()?;
        let tcp = fields.next().map(str::parse).transpose().ok()?;
        Some(Contact {
            peer,
            machine,
            local: transports.iter().any(Transport::shares_memory),
            tcp,
            transports,
        })
    };
    parsed()
        .ok_or_else(|| error!(InvalidArgument, "the source {} is not the contact of a peer", shown_key(text)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_contact_survives_as_text_and_a_damaged_one_is_refused() {
        let transports = [Transport::Shm, Transport::Tcp].into_iter().collect();
        for tcp in [None, "10.0.0.1:7000".parse().ok(), "[fe80::1%2]:1".parse().ok()] {
            let contact = Contact { peer: PeerId(1), machine: u64::MAX, local: true, tcp, transports };
            assert_eq!(parse(&format!(" {}\r\n", to_text(&contact))), Ok(contact));
        }
        let sound = "0000000000000001/0000000000000002/tcp/10.0.0.1:7000";
        for text in
            ["", "10.0.0.1:7000", &sound[1..], &sound[..sound.len() - 5], &sound.replace("tcp", "udp")]
        {
            assert!(parse(text).unwrap_err().message().contains("not the contact"), "{text}");
        }
    }
}
