//! What the bans and the operator's allow entries make of a packet's source.

use super::{DRY_RUN, MAX_LENGTHS, Override, OverrideKey, filter};
use crate::{
    Host, Now, Path,
    address::{Address, Client, Family, Source},
    cache::{CacheKey, MAX_HOLD_NS, Memo},
    layout::Features,
    packet::Packet,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum BanStatus {
    Ordinary = 0,
    Allowed = 1,
    BannedByOperator = 2,
    BannedByRule = 3,
}

/// A cached time has the status in these bits.
const STATUS: u64 = 3;

impl BanStatus {
    #[inline(always)]
    pub fn of_bits(bits: u64) -> Self {
        match bits & STATUS {
            0 => Self::Ordinary,
            1 => Self::Allowed,
            2 => Self::BannedByOperator,
            _ => Self::BannedByRule,
        }
    }
}

/// Costs two comparisons while no ban or entry is in force, and no lookup for a source that has none.
#[inline(always)]
pub(crate) fn status<'a>(host: impl Host<'a>, path: Path, packet: &Packet, now: Now) -> Option<BanStatus> {
    if !filter::has_any(host, now) {
        return Some(BanStatus::Ordinary);
    }
    let client = packet.client;
    let may_be_banned = filter::may_be_banned(host, client, now);
    let may_be_listed = filter::may_be_listed(host, packet.family, packet.source, now)
        || (packet.is_nat64() && filter::may_be_listed(host, Family::V4, client.address, now));
    if !may_be_banned && !may_be_listed {
        return Some(BanStatus::Ordinary);
    }
    let source = Client { address: packet.source, family: packet.family };
    let tag = CacheKey::of(source, &host.config().address_keying).0 ^ host.state().ban_revision.get();
    if let Some(until) = memo(host, tag).get(tag)
        && now.latest(host) < until & !STATUS
    {
        // A rule starts a ban without voiding the cache.
        let status = BanStatus::of_bits(until);
        if status != BanStatus::Ordinary || !may_be_banned {
            return Some(status);
        }
    }
    path.full()?;
    Some(host.look_up_bans(packet, tag, now))
}

#[inline(always)]
fn memo<'a>(host: impl Host<'a>, tag: u64) -> &'a Memo {
    &host.cache().statuses[CacheKey(tag).slot()]
}

/// The body of [`Host::look_up_bans`].
#[inline(always)]
pub fn look_up<'a>(host: impl Host<'a>, packet: &Packet, tag: u64, now: Now) -> BanStatus {
    let mut entry = by_operator(host, packet.family, packet.source, now);
    if packet.is_nat64() {
        entry = entry.or(by_operator(host, Family::V4, packet.client.address, now));
    }
    let (status, until) = if now.is_before(host, entry.allowed_until) {
        (BanStatus::Allowed, entry.allowed_until)
    } else if now.is_before(host, entry.banned_until) {
        (BanStatus::BannedByOperator, entry.banned_until)
    } else {
        match banned_until(host, packet, now) {
            0 => (BanStatus::Ordinary, u64::MAX),
            until => (BanStatus::BannedByRule, until),
        }
    };
    let until = until.min(now.earliest + MAX_HOLD_NS) & !STATUS | status as u64;
    memo(host, tag).set_if_free(tag, now.earliest, until);
    status
}

#[inline(always)]
fn by_operator<'a>(host: impl Host<'a>, family: Family, address: Address, now: Now) -> Override {
    let is_listed = filter::may_be_listed(host, family, address, now);
    is_listed.then(|| host.longest_override(&OverrideKey::new(family, address, 128))).flatten().unwrap_or_default()
}

/// The end of an automatic ban that is running, or zero.
#[inline(always)]
fn banned_until<'a>(host: impl Host<'a>, packet: &Packet, now: Now) -> u64 {
    let client = packet.client;
    if !filter::may_be_banned(host, client, now) {
        return 0;
    }
    let tag = if host.features().has(Features::DRY_RUN) { DRY_RUN } else { 0 };
    let mut lengths = client.family.pick(&host.state().ban_lengths).get();
    for _ in 0..MAX_LENGTHS {
        if lengths == 0 {
            break;
        }
        let source = Source::new(client.family, client.address, (lengths as u32).wrapping_sub(1) & 0xff, tag);
        if let Some(ban) = host.ban(&source)
            && now.is_before(host, ban.until)
        {
            return ban.until;
        }
        lengths >>= 8;
    }
    0
}
