//! Ways in which a valid config could cut this host off.

use std::net::{IpAddr, Ipv4Addr};

use crate::{
    config::Config,
    feeds::Protected,
    kernel::{network, ssh},
    units::{Prefix, spans},
};

/// Clouds keep DNS, NTP and metadata there.
const LINK_LOCAL: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 0);

fn infrastructure() -> impl Iterator<Item = (IpAddr, &'static str)> {
    let own = network::own_addresses().unwrap_or_default().into_iter().map(|ip| (ip, "this host's own address"));
    let gateways = network::gateways().unwrap_or_default().into_iter().map(|ip| (ip, "this host's gateway"));
    own.chain(gateways).chain(network::resolvers().into_iter().map(|ip| (ip, "this host's resolver")))
}

/// Addresses whose packets the host needs, each with what it is.
pub fn vital_addresses(ssh_ports: &[u16]) -> Vec<(IpAddr, &'static str)> {
    let clients =
        ssh::clients(ssh_ports).into_iter().map(|ip| (ip, "a connected SSH client, which cannot connect again"));
    infrastructure().chain(clients).collect()
}

/// From feeds and CrowdSec.
pub fn protected() -> Protected {
    Protected::new(infrastructure().map(|(ip, _)| ip))
}

pub fn warnings(config: &Config, ssh_ports: &[u16]) -> Vec<String> {
    let mut warnings = Vec::new();
    if config.deny.entries() > 0 {
        let is_denied = |ip: IpAddr| config.deny.covers(Prefix::from(ip)) && !config.allow.covers(Prefix::from(ip));
        for (ip, role) in vital_addresses(ssh_ports).into_iter().filter(|&(ip, _)| is_denied(ip)).take(20) {
            let entry = config.deny.entry_for(ip).unwrap_or_default();
            warnings.push(format!("the deny entry {entry} covers {ip}, {role}: allow it if that is not meant"));
        }
        let link_local = Prefix::new(LINK_LOCAL.into(), 16);
        let denied = spans::inside(link_local.into(), config.deny.spans());
        if let Some(span) = denied.flat_map(|span| spans::outside(span, config.allow.spans())).next() {
            let entry = config.deny.entry_for(span.first.to_ip(span.family)).unwrap_or_default();
            warnings.push(format!(
                "the deny entry {entry} covers link-local addresses ({link_local}), where clouds keep DNS, NTP and \
                 metadata: allow them if that is not meant"
            ));
        }
    }
    let asks_for_sockets =
        config.spare_established || config.rules.iter().any(|rule| rule.matches.established.is_some());
    if asks_for_sockets && network::is_forwarding() {
        warnings
            .push("IP forwarding is on, and forwarded connections (containers, NAT) never count as established".into());
    }
    warnings
}
