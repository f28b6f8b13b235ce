//! Ways in which a valid config could cut this host off.

use std::net::IpAddr;

use crate::{
    config::Config,
    kernel::{network, ssh},
    units::Prefix,
};

/// Addresses whose packets the host needs, each with what it is.
pub fn vital_addresses(ssh_ports: &[u16]) -> Vec<(IpAddr, &'static str)> {
    let own = network::own_addresses().unwrap_or_default().into_iter().map(|ip| (ip, "this host's own address"));
    let gateways = network::gateways().unwrap_or_default().into_iter().map(|ip| (ip, "this host's gateway"));
    let clients =
        ssh::clients(ssh_ports).into_iter().map(|ip| (ip, "a connected SSH client, which cannot connect again"));
    own.chain(gateways).chain(clients).collect()
}

pub fn warnings(config: &Config, ssh_ports: &[u16]) -> Vec<String> {
    let mut warnings = Vec::new();
    if config.deny.entries() > 0 {
        let is_denied = |ip: IpAddr| config.deny.covers(Prefix::from(ip)) && !config.allow.covers(Prefix::from(ip));
        for (ip, role) in vital_addresses(ssh_ports).into_iter().filter(|&(ip, _)| is_denied(ip)).take(20) {
            let entry = config.deny.entry_for(ip).unwrap_or_default();
            warnings.push(format!("the deny entry {entry} covers {ip}, {role}: allow it if that is not meant"));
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
