//! `subnet_rate` and `total_rate`: token buckets that many sources draw on.

use crate::{
    Host, Reason, Word,
    layout::Rule,
    limit::{Bucket, token_bucket},
    opaque,
    packet::Packet,
    tables::MAX_RULES,
};

#[inline(always)]
pub fn are_on(rule: &Rule) -> bool {
    rule.subnet.capacity | rule.total.capacity != 0
}

/// Charges both budgets or neither. A subnet gets its bucket with its first `tracked` source, so that a flood which
/// cannot fill the table with sources cannot fill it with subnets.
#[inline(never)]
pub fn take<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule, now: u64, tracked: bool) -> Reason {
    let subnet = if rule.subnet.capacity == 0 {
        None
    } else {
        let key = subnet_key(packet, rule);
        host.bucket(key).or_else(|| {
            tracked.then(|| host.insert_bucket(key, &Bucket::default()))?;
            host.bucket(key)
        })
    };
    let subnet_cost = rule.subnet.cost(packet, rule.cost);
    if let Some(subnet) = &subnet
        && !token_bucket::spend(host, &rule.subnet, &subnet.cells[0], now, subnet_cost)
    {
        return Reason::SubnetLimit;
    }
    if rule.total.capacity != 0
        && !token_bucket::spend(host, &rule.total, total(host, rule), now, rule.total.cost(packet, rule.cost))
    {
        // Keeps the two conditions apart, or Linux 6.1 loses track of the pointer's check.
        opaque(0);
        if let Some(subnet) = &subnet {
            token_bucket::refund(host, &rule.subnet, &subnet.cells[0], subnet_cost);
        }
        return Reason::TotalLimit;
    }
    Reason::WithinLimit
}

/// Undoes `take`, for a packet that then lost a race for its source's own budget.
#[inline(never)]
pub fn refund<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule) {
    if rule.subnet.capacity != 0
        && let Some(subnet) = host.bucket(subnet_key(packet, rule))
    {
        token_bucket::refund(host, &rule.subnet, &subnet.cells[0], rule.subnet.cost(packet, rule.cost));
    }
    if rule.total.capacity != 0 {
        token_bucket::refund(host, &rule.total, total(host, rule), rule.total.cost(packet, rule.cost));
    }
}

#[inline(always)]
fn subnet_key(packet: &Packet, rule: &Rule) -> u64 {
    packet.client.key(&rule.subnet_keying)
}

#[inline(always)]
fn total<'a>(host: impl Host<'a>, rule: &Rule) -> &'a Word {
    &host.state().totals[rule.slot as usize % (2 * MAX_RULES)].word
}
