//! The gate's copy of the daemon's bans and allow entries.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use ratelimit_common::{
    address::{Client, Family},
    ban::Ban,
};

use crate::units::Prefix;

#[derive(Default)]
struct Timed {
    until: HashMap<Prefix, u64>,
    /// Those in use, so that a lookup tries no others.
    lengths: BTreeSet<(Family, u8)>,
}

impl Timed {
    fn insert(&mut self, source: Prefix, until: u64) {
        self.lengths.insert((source.family(), source.length()));
        self.until.entry(source).and_modify(|known| *known = until.max(*known)).or_insert(until);
    }

    fn left(&self, ip: IpAddr, now: u64) -> u64 {
        let until = |ip: IpAddr| {
            let lengths = self.lengths.iter().filter(|(family, _)| *family == Family::of(ip));
            lengths.filter_map(|&(_, length)| self.until.get(&Prefix::new(ip, length))).max()
        };
        let until = until(ip).max(until(Client::from(ip).ip()));
        until.map_or(0, |until| until.saturating_sub(now))
    }
}

#[derive(Default)]
pub struct AddressBans {
    /// The book's, when this was copied from it.
    pub(super) revision: Option<u64>,
    allowed: Timed,
    banned: Timed,
    /// Each source's last automatic ban, which its next one doubles.
    pub(super) history: HashMap<Prefix, Ban>,
}

impl AddressBans {
    pub fn as_of(revision: u64) -> Self {
        Self { revision: Some(revision), ..Self::default() }
    }

    pub fn allow(&mut self, source: Prefix, until: u64) {
        self.allowed.insert(source, until);
    }

    pub fn ban(&mut self, source: Prefix, until: u64) {
        self.banned.insert(source, until);
    }

    pub fn ban_automatically(&mut self, source: Prefix, ban: Ban) {
        self.ban(source, ban.until);
        self.history.insert(source, ban);
    }

    pub(super) fn allows(&self, ip: IpAddr, now: u64) -> bool {
        self.allowed.left(ip, now) > 0
    }

    /// Zero if it is under no ban.
    pub(super) fn ban_left(&self, ip: IpAddr, now: u64) -> u64 {
        self.banned.left(ip, now)
    }
}
