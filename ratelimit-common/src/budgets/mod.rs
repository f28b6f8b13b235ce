//! `subnet_rate`, `destination_rate` and `total_rate`: token buckets that many sources draw on.

mod order;
mod rank;

pub(crate) use self::rank::remember_served;
pub use self::{
    order::{Budget, serve},
    rank::{LOADS, Rank, Regulars, rank},
};
use crate::{
    Host, Now, Path, Reason,
    address::{Address, Client, Family, Keying},
    layout::{Features, Rule},
    limit::{Bucket, Limit, token_bucket},
    opaque::{least, masked, opaque},
    packet::Packet,
    tables::MAX_RULES,
};

pub const DESTINATIONS: usize = 1 << 14;

#[inline(always)]
pub(crate) fn are_on(rule: &Rule) -> bool {
    rule.subnet.capacity | rule.total.capacity | rule.destination.capacity != 0
}

/// The body of [`Host::take_shared`]. Charges all of the budgets or none.
///
/// A subnet gets its bucket with its first `tracked` source, so that a flood which cannot fill the table with sources
/// cannot fill it with subnets.
#[inline(always)]
pub fn take<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule, tracked: bool, now: Now) -> Reason {
    if rule.subnet.capacity != 0 {
        let key = packet.client.key(&rule.subnet_keying);
        if tracked {
            add_subnet(host, key);
        }
        if let Some(subnet) = host.bucket(key)
            && !token_bucket::spend(
                host,
                &rule.subnet,
                &subnet.cells[0],
                host.clock(),
                rule.subnet.cost(packet, rule.cost),
            )
        {
            return Reason::SubnetLimit;
        }
    }
    if !host.features().has(Features::REGULARS) || rule.total.capacity | rule.destination.capacity == 0 {
        return Reason::WithinLimit;
    }
    let rank = host.rank(packet.client.key(&host.config().client_keying), rule.slot, now);
    let serves = |limit: &Limit, budget: &Budget| host.serve(limit, budget, rank, limit.cost(packet, rule.cost), now);
    if rule.destination.capacity != 0 && !serves(&rule.destination, destination(host, packet, rule, now)) {
        refund_subnet(host, packet, rule);
        return Reason::DestinationLimit;
    }
    if rule.total.capacity != 0 && !serves(&rule.total, total(host, rule)) {
        refund_subnet(host, packet, rule);
        refund_destination(host, packet, rule, now);
        return Reason::TotalLimit;
    }
    Reason::WithinLimit
}

/// Charges an automatic rule's budget. On the short path a flood is refused with no call and no clock.
#[inline(always)]
pub(crate) fn take_automatic<'a>(host: impl Host<'a>, path: Path, packet: &Packet, rule: &Rule, now: Now) -> bool {
    let (key, budget) = (packet.client.key(&host.config().client_keying), total(host, rule));
    let rank = if path == Path::Short { rank(host, key, rule.slot, now) } else { host.rank(key, rule.slot, now) };
    let is_refused = path == Path::Short && budget.has_refused(budget.place(host, rank, now));
    !is_refused && host.serve(&rule.total, budget, rank.by_tick(), 1, now)
}

#[inline(never)]
fn add_subnet<'a>(host: impl Host<'a>, key: u64) {
    if host.bucket(key).is_none() {
        host.insert_bucket(key, &Bucket::default());
    }
}

/// Undoes `take`, for a packet that then lost a race for its source's own budget.
#[inline(never)]
pub(crate) fn refund<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule, now: Now) {
    refund_subnet(host, packet, rule);
    if host.features().has(Features::REGULARS) {
        refund_destination(host, packet, rule, now);
    }
    if rule.total.capacity != 0 {
        token_bucket::refund(host, &rule.total, &total(host, rule).word, rule.total.cost(packet, rule.cost));
    }
}

#[inline(never)]
fn refund_subnet<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule) {
    if rule.subnet.capacity != 0
        && let Some(subnet) = host.bucket(packet.client.key(&rule.subnet_keying))
    {
        token_bucket::refund(host, &rule.subnet, &subnet.cells[0], rule.subnet.cost(packet, rule.cost));
    }
}

#[inline(always)]
fn refund_destination<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule, now: Now) {
    if rule.destination.capacity != 0 {
        let cost = rule.destination.cost(packet, rule.cost);
        token_bucket::refund(host, &rule.destination, &destination(host, packet, rule, now).word, cost);
    }
}

#[inline(always)]
pub(crate) fn total<'a>(host: impl Host<'a>, rule: &Rule) -> &'a Budget {
    &host.state().totals[rule.slot as usize % (2 * MAX_RULES)]
}

#[inline(always)]
fn destination<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule, now: Now) -> &'a Budget {
    let key = destination_key(packet.family, packet.destination, &host.config().address_keying, rule);
    &host.clients().destinations[masked(place_of_destination(host, key, now), DESTINATIONS - 1)]
}

#[inline(always)]
pub fn destination_key(family: Family, address: Address, keying: &[Keying; 2], rule: &Rule) -> u64 {
    Client { address, family }.key(keying) ^ rule.destination_salt
}

/// The index of the budget with this key, if there is one.
#[inline(always)]
pub fn find_destination(budgets: &[Budget; DESTINATIONS], key: u64) -> Option<usize> {
    let first = (key as usize % DESTINATIONS) & !3;
    (0..4).map(|way| first + way).find(|&index| budgets[index].key.get() == key)
}

/// Each has four places. A new one takes that which has gone longest without a refusal or a newcomer, so a flood of
/// random destinations does not push out those that are flooded.
#[inline(never)]
fn place_of_destination<'a>(host: impl Host<'a>, key: u64, now: Now) -> usize {
    let (budgets, first) = (&host.clients().destinations, (key as usize % DESTINATIONS) & !3);
    if let Some(index) = find_destination(budgets, key) {
        return index;
    }
    let stalest = (0..4).map(|way| budgets[first + way].staleness() & !3 | way as u64).fold(u64::MAX >> 1, least);
    let index = opaque(first + stalest as usize % 4) % DESTINATIONS;
    budgets[index].restart(key, now);
    index
}
