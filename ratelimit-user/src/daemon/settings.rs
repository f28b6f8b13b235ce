//! A whole config: the policy for packets, and the section of each optional part.

use std::sync::Arc;

use super::lockout;
use crate::{
    cluster,
    config::{Config, Geo, Invalid, Origin, Supplied},
    control::{Paths, Report},
    feeds, gate,
    policy::{Policy, describe},
    units::{Amount, Rate, excerpt, join},
};

#[derive(Clone)]
pub struct Settings {
    pub policy: Policy,
    pub gate: Option<gate::Section>,
    pub cluster: Option<cluster::Section>,
    pub feeds: feeds::Section,
    /// What the feeds and hosts hold, which is part of the policy.
    pub supplied: Vec<Supplied>,
}

impl Settings {
    pub fn load(origin: &Origin) -> Result<Self, Invalid> {
        let (config, (cluster, gate, feeds)) = Config::load_with(origin, |sections| {
            Ok((cluster::Section::read(sections)?, gate::Section::read(sections)?, feeds::Section::read(sections)?))
        })?;
        feeds.check(&config).map_err(Invalid)?;
        let policy = Policy::compile(config)?;
        cluster.iter().try_for_each(|cluster| cluster.check(&policy)).map_err(Invalid)?;
        Ok(Self { policy, gate, cluster, feeds, supplied: Vec::new() })
    }

    pub fn has_lists(&self, lists: &[Supplied]) -> bool {
        let list = |each: &Supplied| Arc::as_ptr(&each.list);
        self.supplied.iter().map(list).eq(lists.iter().map(list))
    }

    /// With those of the lists that the config still asks for, and these geo files.
    pub fn with_lists(&self, mut supplied: Vec<Supplied>, geo: Arc<Geo>) -> Result<Self, Invalid> {
        supplied.retain(|each| self.feeds.lists.iter().any(|wanted| wanted.key() == each.key));
        if self.has_lists(&supplied) && Arc::ptr_eq(&geo, &self.config().geo) {
            return Ok(self.clone());
        }
        let mut policy = Policy::compile(self.config().with_lists(&supplied, geo).map_err(Invalid)?)?;
        policy.inherit(&self.policy);
        Ok(Self { policy, supplied, ..self.clone() })
    }

    pub fn config(&self) -> &Config {
        &self.policy.config
    }

    pub fn is_gate_alone(&self) -> bool {
        self.gate.is_some() && self.config().interfaces.is_empty()
    }

    /// A gate alone needs no root, and without root it keeps to its user's folders.
    pub fn paths(&self) -> Paths {
        let instance = &self.config().process.instance;
        Paths::user(instance).filter(|_| self.is_gate_alone()).unwrap_or_else(|| Paths::system(instance))
    }

    /// Refuses to run, or reload to, a config that does nothing: its user believes that they are protected.
    pub fn check_purpose(&self) -> Result<(), Invalid> {
        let config = self.config();
        let fault = match config.rules.first() {
            None if self.is_gate_alone() => return Ok(()),
            Some(rule) if self.is_gate_alone() => format!(
                "rule {:?} limits packets, but there is no interface: give one, or make it a [[gate.rule]]",
                rule.name
            ),
            _ if config.interfaces.is_empty() => {
                "there is no interface to protect: give one, as in `--iface eth0 --rate 100/m`".into()
            }
            None if !config.auto && config.deny.entries() == 0 && config.path.is_none() => {
                "there is nothing to limit: give --rate, as in `--rate 100/m`, or --auto, --deny or --config".into()
            }
            _ => return Ok(()),
        };
        Err(Invalid(fault))
    }

    /// Makes these the successor of `old`, or says why only a restart can.
    pub fn follow(&mut self, old: &Self) -> Result<(), Invalid> {
        let listen = |settings: &Self| settings.gate.as_ref().map(|gate| gate.listen);
        let mut keys = old.config().needs_restart(self.config());
        keys.extend((listen(old) != listen(self)).then_some("whether or where the gate listens"));
        keys.extend((old.cluster != self.cluster).then_some("[cluster]"));
        keys.extend((old.feeds.crowdsec != self.feeds.crowdsec).then_some("[crowdsec]"));
        if !keys.is_empty() {
            return Err(Invalid(format!("changing {} needs a restart", join(keys))));
        }
        *self = self.with_lists(old.supplied.clone(), self.config().geo.clone())?;
        self.policy.inherit(&old.policy);
        if let Some((gate, old)) = self.gate.as_mut().zip(old.gate.as_ref()) {
            gate.inherit(old);
        }
        Ok(())
    }

    /// As `set` leaves them, with the changed rule in words. A packet rule goes before a gate rule of the same name.
    pub fn retuned(
        &self,
        name: Option<&str>,
        rate: Option<Rate>,
        burst: Option<Amount>,
        largest_packet: u32,
    ) -> Result<(Self, String), Invalid> {
        let mut settings = self.clone();
        let has_packet_limits = self.policy.limits().next().is_some();
        let line = if let Some(index) = self.policy.rule_to_set(name) {
            settings.policy = self.policy.retuned(name, rate, burst)?;
            describe::rule(&settings.policy.rules[index], largest_packet)
        } else if let Some(rule) = settings.gate.as_mut().and_then(|gate| gate.rule_to_set(name, has_packet_limits)) {
            rule.retune(rate, burst).map_err(Invalid)?;
            rule.describe()
        } else {
            let of_gate = self.gate.iter().flat_map(|gate| &gate.rules).map(|rule| &*rule.name);
            let known = join(self.policy.rules.iter().map(|rule| &*rule.name).chain(of_gate));
            let name = excerpt(name.unwrap_or("default"));
            return Err(Invalid(format!("there is no rule {name}: give --rule one of: {known}")));
        };
        Ok((settings, line))
    }

    /// What they mean, a line for each part. `ssh_ports` is None where the host's are not known.
    pub fn describe(&self, ssh_ports: Option<&[u16]>, largest_packet: u32) -> Vec<String> {
        let mut lines = describe::policy(&self.policy, ssh_ports, largest_packet);
        if let Some(gate) = &self.gate {
            lines = gate.describe(&self.policy, lines);
        }
        lines.extend(self.feeds.describe());
        let shared = self.gate.iter().flat_map(|gate| &gate.rules).filter(|rule| rule.shared);
        let shared = Vec::from_iter(shared.map(|rule| &*rule.name));
        lines.extend(self.cluster.as_ref().map(|cluster| cluster.describe(&self.policy, &shared)));
        lines
    }

    pub fn warnings(&self, ssh_ports: &[u16], largest_packet: u32) -> Vec<String> {
        let mut warnings = describe::warnings(&self.policy, largest_packet);
        warnings.extend(self.gate.iter().flat_map(|gate| gate.warnings(&self.policy)));
        warnings.extend(cluster::warnings(&self.policy));
        warnings.extend(self.feeds.warnings(self.config()));
        warnings.extend(lockout::warnings(self.config(), ssh_ports));
        warnings
    }

    pub fn report(&self, ssh_ports: &[u16], largest_packet: u32) -> Report {
        Report {
            lines: self.describe(Some(ssh_ports), largest_packet),
            warnings: self.warnings(ssh_ports, largest_packet),
        }
    }
}
