//! Pure: the addresses of a port, and which ports of two peers make a rail.

use std::net::{IpAddr, Ipv6Addr};

use ibverbs_sys::{IBV_GID_TYPE_ROCE_V2, ibv_gid_entry};
use serde::{Deserialize, Serialize};

use crate::limits::NICS_MAX;

/// The rails of a channel, spare ones included.
pub(super) const RAILS_MAX: usize = NICS_MAX * NICS_MAX;
/// The GIDs of one family that a port tries.
const FAMILY_GIDS_MAX: usize = 4;

/// Only addresses of one family reach each other. The best comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Family {
    InfiniBand,
    Ipv4,
    Ipv6,
    LinkLocalIpv4,
    LinkLocalIpv6,
    RoceV1,
}

impl Family {
    pub fn fabric(self) -> &'static str {
        match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            _ => "RoCE v2",
        }
    }
}

/// One GID of a port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Address {
    pub family: Family,
    pub gid: Ipv6Addr,
    pub gid_index: u8,
}

impl Address {
    /// The first few GIDs of each family, the best first; or only the one at `wanted_index`.
    pub fn choose(table: &[ibv_gid_entry], ethernet: bool, wanted_index: Option<u8>) -> Vec<Self> {
        let address = |entry: &ibv_gid_entry| {
            let bytes: [u8; 16] = entry.gid.map(u64::to_ne_bytes).as_flattened().try_into().ok()?;
            let gid = Ipv6Addr::from(bytes);
            let family = match gid.to_canonical() {
                _ if !ethernet => Family::InfiniBand,
                _ if entry.gid_type != IBV_GID_TYPE_ROCE_V2 => Family::RoceV1,
                IpAddr::V4(ip) if ip.is_link_local() => Family::LinkLocalIpv4,
                IpAddr::V4(_) => Family::Ipv4,
                IpAddr::V6(ip) if ip.is_unicast_link_local() => Family::LinkLocalIpv6,
                IpAddr::V6(_) => Family::Ipv6,
            };
            Some(Self { family, gid, gid_index: entry.gid_index.try_into().ok()? })
        };
        let mut addresses: Vec<_> = table.iter().filter_map(address).collect();
        addresses.retain(|address| wanted_index.is_none_or(|index| index == address.gid_index));
        addresses.sort_by_key(|address| (address.family, address.gid_index));
        let families = addresses.chunk_by(|a, b| a.family == b.family);
        families.flat_map(|family| family.iter().take(FAMILY_GIDS_MAX).copied()).collect()
    }

    /// A guess, since GIDs carry no netmask: the same /24 in IPv4, else the same /64.
    pub fn shares_subnet(&self, other: &Self) -> bool {
        let bits = if self.gid.to_ipv4_mapped().is_some() { 120 } else { 64 };
        (self.gid.to_bits() ^ other.gid.to_bits()).leading_zeros() >= bits
    }

    /// The GID as eight-byte words in memory order.
    pub fn words(&self) -> [u64; 2] {
        let bytes = self.gid.octets();
        std::array::from_fn(|half| u64::from_ne_bytes(bytes.as_chunks().0[half]))
    }
}

/// What a peer says of one of its ports when a channel opens.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct PortInfo {
    pub name: String,
    pub up: bool,
    pub addresses: Vec<Address>,
}

impl PortInfo {
    fn addresses_of(&self, family: Family) -> impl Iterator<Item = (usize, Address)> {
        let addresses = self.addresses.iter().copied().filter(move |address| address.family == family);
        addresses.take(FAMILY_GIDS_MAX).enumerate()
    }

    /// The pairs of GIDs that are worth a try, the likeliest first. A port may have addresses on several
    /// networks, of which only one carries RDMA.
    fn paths_to(&self, other: &Self) -> Vec<(Address, Address)> {
        let mut families = self.addresses.iter().map(|address| address.family);
        let Some(family) = families.find(|&family| other.addresses_of(family).next().is_some()) else {
            return Vec::new();
        };
        let mut paths = Vec::new();
        for (position, ours) in self.addresses_of(family) {
            let is_alike = |(at, theirs): &(usize, Address)| *at == position || ours.shares_subnet(theirs);
            paths.extend(other.addresses_of(family).filter(is_alike).map(|(_, theirs)| (ours, theirs)));
        }
        paths.sort_by_key(|(ours, theirs)| !ours.shares_subnet(theirs));
        paths
    }
}

/// A port of the reader and one of the owner, by their positions, and a GID of each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct PortPair {
    pub ours: usize,
    pub theirs: usize,
    pub our_address: Address,
    pub their_address: Address,
    /// Both ports were up when the channel opened.
    pub up: bool,
    /// It is tried only while no other rail works.
    pub spare: bool,
}

/// The pairs that have a family in common. The fewest that use every port are not spare: like goes
/// with like, by subnet and then by position, since the rails of a fabric may not reach each other.
/// Ports that are up are paired first, so that none of them waits for one that is down.
pub(super) fn pair(ours: &[PortInfo], theirs: &[PortInfo]) -> Vec<PortPair> {
    let mut ranked = Vec::new();
    for (our_index, our_port) in ours.iter().enumerate() {
        for (their_index, their_port) in theirs.iter().enumerate() {
            let up = our_port.up && their_port.up;
            for (choice, (our, their)) in our_port.paths_to(their_port).into_iter().enumerate() {
                let (ours, theirs) = (our_index, their_index);
                let unlikeness = (our.family, !our.shares_subnet(&their), ours.abs_diff(theirs));
                let pair = PortPair { ours, theirs, our_address: our, their_address: their, up, spare: true };
                ranked.push(((choice, unlikeness), pair));
            }
        }
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    let (mut our_used, mut their_used) = (vec![false; ours.len()], vec![false; theirs.len()]);
    for (up, shares_a_port) in [(true, false), (true, true), (false, true)] {
        for (_, pair) in ranked.iter_mut().filter(|(_, pair)| pair.up == up) {
            let (our_free, their_free) = (!our_used[pair.ours], !their_used[pair.theirs]);
            if (our_free && their_free) || (shares_a_port && (our_free || their_free)) {
                (pair.spare, our_used[pair.ours], their_used[pair.theirs]) = (false, true, true);
            }
        }
    }
    ranked.retain(|(_, pair)| pair.up || !pair.spare);
    // Past the limit, the other GIDs of like ports are worth more than pairs of unlike ports.
    ranked.sort_by_key(|&((choice, unlikeness), pair)| (pair.spare, unlikeness, choice));
    ranked.into_iter().map(|(_, pair)| pair).take(RAILS_MAX).collect()
}

#[cfg(test)]
mod tests {
    use ibverbs_sys::{IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V1};

    use super::*;

    fn entry(gid_index: u32, gid_type: u32, gid: &str) -> ibv_gid_entry {
        let gid = Address { family: Family::Ipv6, gid: gid.parse().unwrap(), gid_index: 0 }.words();
        ibv_gid_entry { gid, gid_index, gid_type, ..Default::default() }
    }

    fn roce(ips: &str) -> PortInfo {
        let entry = |(index, ip)| entry(index, IBV_GID_TYPE_ROCE_V2, &format!("::ffff:{ip}"));
        let table: Vec<_> = (0..).zip(ips.split(' ')).map(entry).collect();
        PortInfo { name: ips.into(), up: true, addresses: Address::choose(&table, true, None) }
    }

    fn infiniband() -> PortInfo {
        let table = [entry(0, IBV_GID_TYPE_IB, "fe80::1")];
        PortInfo { name: "ib".into(), up: true, addresses: Address::choose(&table, false, None) }
    }

    fn rails(ours: &[PortInfo], theirs: &[PortInfo]) -> Vec<(usize, usize)> {
        let used = pair(ours, theirs).into_iter().filter(|pair| !pair.spare);
        let mut rails: Vec<_> = used.map(|pair| (pair.ours, pair.theirs)).collect();
        rails.sort_unstable();
        rails
    }

    #[test]
    fn a_routable_roce_v2_gid_is_preferred_wherever_it_lies_in_the_table() {
        let table = [
            entry(0, IBV_GID_TYPE_ROCE_V1, "fe80::1"),
            entry(1, IBV_GID_TYPE_ROCE_V2, "fe80::1"),
            entry(4, IBV_GID_TYPE_ROCE_V2, "2001:db8::1"),
            entry(6, IBV_GID_TYPE_ROCE_V1, "::ffff:192.0.2.1"),
            entry(7, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.1"),
            entry(9, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.9"),
        ];
        let chosen = |wanted| {
            Address::choose(&table, true, wanted).iter().map(|address| address.gid_index).collect::<Vec<_>>()
        };
        assert_eq!(chosen(None), [7, 9, 4, 1, 0, 6]);
        assert_eq!(chosen(Some(9)), [9]);
        assert_eq!(chosen(Some(2)), []);
    }

    #[test]
    fn ports_pair_by_subnet_and_then_by_position() {
        let ours = [roce("192.0.2.1"), roce("198.51.100.1")];
        assert_eq!(rails(&ours, &[roce("198.51.100.2"), roce("192.0.2.2")]), [(0, 1), (1, 0)]);
        assert_eq!(rails(&ours, &[roce("203.0.113.1"), roce("203.0.113.2")]), [(0, 0), (1, 1)]);
        assert_eq!(pair(&ours, &ours).iter().filter(|pair| pair.spare).count(), 2);
    }

    #[test]
    fn every_port_is_used_when_one_side_has_fewer() {
        assert_eq!(rails(&[roce("192.0.2.1")], &[roce("192.0.2.2"), roce("192.0.2.3")]), [(0, 0), (0, 1)]);
    }

    #[test]
    fn gids_pair_by_subnet_and_the_others_are_spare() {
        let gids = |ours, theirs| -> Vec<_> {
            let pairs = pair(&[roce(ours)], &[roce(theirs)]).into_iter();
            pairs.map(|pair| (pair.our_address.gid_index, pair.their_address.gid_index, pair.spare)).collect()
        };
        assert_eq!(gids("192.0.2.1 198.51.100.1", "192.0.2.2 198.51.100.2"), [(0, 0, false), (1, 1, true)]);
        assert_eq!(gids("192.0.2.1 198.51.100.1", "198.51.100.2"), [(1, 0, false), (0, 0, true)]);
        let crowded = vec![roce("192.0.2.1 192.0.2.2 192.0.2.3 192.0.2.4 192.0.2.5"); NICS_MAX];
        assert_eq!((pair(&crowded, &crowded).len(), rails(&crowded, &crowded).len()), (RAILS_MAX, NICS_MAX));
    }

    #[test]
    fn a_port_that_is_down_gets_a_rail_and_takes_no_partner_from_the_others() {
        let ours = [PortInfo { up: false, ..roce("192.0.2.1") }, roce("192.0.2.2")];
        assert_eq!(rails(&ours, &[roce("192.0.2.3"), roce("192.0.2.4")]), [(0, 0), (1, 0), (1, 1)]);
    }

    #[test]
    fn ports_of_different_fabrics_or_without_an_address_make_no_rail() {
        let down = PortInfo { name: "down".into(), up: false, addresses: Vec::new() };
        assert_eq!(pair(&[infiniband(), down.clone()], &[roce("192.0.2.1"), down]), []);
        let mixed = rails(&[roce("192.0.2.1"), infiniband()], &[infiniband(), roce("192.0.2.2")]);
        assert_eq!(mixed, [(0, 1), (1, 0)]);
    }
}
