//! Tells public addresses from those that lead to the host or its networks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// The supervisor's answer to a look-up.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Resolved {
    pub addresses: Vec<IpAddr>,
    /// The networks that the host is on just now. With IPv6, the host and its neighbours have public addresses.
    pub own_networks: Vec<IpNet>,
}

impl Resolved {
    /// One inward answer among good ones is enough: that is what a rebinding attack looks like.
    pub(crate) fn leads_inward(&self) -> bool {
        let forms = self.addresses.iter().flat_map(|&address| [address, unwrapped(address)]);
        forms.into_iter().any(|address| self.own_networks.iter().any(|network| network.contains(&address)))
            || self.addresses.iter().any(|&address| is_private(unwrapped(address)))
    }
}

/// The IPv4 address inside a mapped, compatible, NAT64 or 6to4 address.
fn unwrapped(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    let v4 = |high: u16, low: u16| Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into();
    match v6.segments() {
        [0, 0, 0, 0, 0, 0 | 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            v4(high, low)
        }
        _ => address,
    }
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            // "This network", carrier NAT, protocol assignments, multicast and above, and Azure's host agent.
            let special = matches!(
                v4.octets(),
                [0, ..] | [100, 64..128, ..] | [192, 0, 0, _] | [224..=255, ..] | [168, 63, 129, 16]
            );
            special || v4.is_loopback() || v4.is_private() || v4.is_link_local()
        }
        IpAddr::V6(v6) => !is_global_unicast(v6),
    }
}

/// 2000::/3, less Teredo, which can wrap any IPv4 address.
fn is_global_unicast(address: Ipv6Addr) -> bool {
    matches!(address.segments(), [0x2000..0x4000, ..]) && !matches!(address.segments(), [0x2001, 0, ..])
}
