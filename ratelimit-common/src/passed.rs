//! What is learnt from a packet that passes: who spoke first, that a handshake is complete, and who is a regular.
//!
//! That is slow, so it is done once in four seconds for each flow. A note of 64 bits says when it last was.

use crate::{
    Host, Now, Path, Reason, Socket, Verdict, Word,
    address::Address,
    budgets, challenge,
    flows::{self, Direction, Flow, FlowKey},
    layout::Features,
    packet::{Packet, TCP, UDP},
};

pub const SLOTS: usize = 1 << 18;
/// From the bottom: the slot of the rule that passed the packet, whether it found a socket, whether it was a SYN, the
/// time, and part of the flow's key.
const SLOT: u64 = 0x1ff;
const SOCKET: u64 = 1 << 9;
const ATTEMPT: u64 = 1 << 10;
const TIME_SHIFT: u32 = 11;
const KEY_SHIFT: u32 = 32;
/// In units of 4.3 s: how long a server may take over its first answer.
const ANSWER_TIME: u64 = 28;
const FIRST_USER_PORT: u32 = 1024;

#[inline(always)]
fn note<'a>(host: impl Host<'a>, key: FlowKey) -> &'a Word {
    &host.clients().passed[key.slot::<SLOTS>()]
}

#[inline(always)]
fn wanted(key: FlowKey, is_attempt: bool, now: u64) -> u64 {
    key.0 >> 14 << KEY_SHIFT ^ now >> 32 << TIME_SHIFT | if is_attempt { ATTEMPT } else { 0 }
}

/// The flow's note, if it is no older than `ANSWER_TIME`.
#[inline(always)]
fn recent<'a>(host: impl Host<'a>, key: FlowKey, now: u64) -> Option<u64> {
    let note = note(host, key).get();
    ((wanted(key, false, now) >> TIME_SHIFT).wrapping_sub(note >> TIME_SHIFT) <= ANSWER_TIME).then_some(note)
}

/// None if no packet of this flow has passed lately.
#[inline(always)]
pub(crate) fn found_socket<'a>(host: impl Host<'a>, key: FlowKey, now: u64) -> Option<bool> {
    recent(host, key, now).map(|note| note & SOCKET != 0)
}

/// Whether some flow has just been noted in this one's place.
#[inline(always)]
pub(crate) fn may_be_lost<'a>(host: impl Host<'a>, key: FlowKey, now: u64) -> bool {
    let age = (now >> 32).wrapping_sub(note(host, key).get() >> TIME_SHIFT);
    age % (1 << (KEY_SHIFT - TIME_SHIFT)) <= 1
}

/// UDP has a second note, as a server may answer from another address than the one that it was asked at.
#[inline(always)]
pub(crate) fn at_any_address<'a>(host: impl Host<'a>, flow: Flow) -> FlowKey {
    host.config().flow_keying.key(Flow { local: Address::default(), ..flow })
}

/// For every packet that passes, but for replies.
#[inline(always)]
pub(crate) fn record<'a>(host: impl Host<'a>, path: Path, packet: &Packet, verdict: Verdict, now: Now) {
    let key = flows::key(host, packet);
    if note(host, key).get() ^ wanted(key, packet.is_connection_attempt(), now.earliest) < ATTEMPT {
        return;
    }
    // What a flood of new flows gets past its limit is mostly of this kind.
    let needs_only_a_note = !host.features().has(Features::REGULARS)
        && if packet.protocol == UDP { !needs_socket(host, packet) } else { packet.is_connection_attempt() };
    if path == Path::Short && needs_only_a_note {
        write_notes(host, packet, key, true, verdict, now);
    } else {
        host.learn(path, packet, verdict, now);
    }
}

/// The lookup is slow. It tells a reflected packet, which comes from a service's port, and a connected socket, which
/// only extra and automatic rules go by.
#[inline(always)]
fn needs_socket<'a>(host: impl Host<'a>, packet: &Packet) -> bool {
    packet.source_port < FIRST_USER_PORT || host.features().has(Features::EXTRA_RULES.with(Features::AUTO))
}

#[inline(always)]
fn write_notes<'a>(host: impl Host<'a>, packet: &Packet, key: FlowKey, has_socket: bool, verdict: Verdict, now: Now) {
    let found = if has_socket { SOCKET } else { 0 };
    let wanted_for = |key| wanted(key, packet.is_connection_attempt(), now.earliest) | found;
    note(host, key).set(wanted_for(key) | u64::from(verdict.slot) & SLOT);
    if packet.protocol == UDP && host.features().has(Features::FLOWS) {
        let key = at_any_address(host, Flow::arriving(packet));
        note(host, key).set(wanted_for(key));
    }
}

/// The body of [`Host::learn`].
#[inline(always)]
pub fn learn<'a>(host: impl Host<'a>, packet: &Packet, verdict: Verdict, now: Now) {
    let (features, key) = (host.features(), flows::key(host, packet));
    if features.has(Features::REGULARS) && !verdict.reason.refuses() {
        budgets::remember_served(host, packet.client.key(&host.config().client_keying), now);
    }
    let (mut socket, mut is_accepted) = (Socket::None, false);
    if features.has(Features::FLOWS) && packet.protocol == UDP && packet.has_header() {
        socket = if needs_socket(host, packet) { host.socket(packet) } else { Socket::Unconnected };
        is_accepted = socket == Socket::Connected;
    } else if features.has(Features::FLOWS) && packet.protocol == TCP && !packet.is_connection_attempt() {
        let handshakes = &host.flows().handshakes;
        is_accepted = handshakes.is_completed_by(key, packet, now.earliest);
        if is_accepted {
            handshakes.end(key);
            charge_attempt(host, packet, key, now);
        } else if handshakes.awaited(key, now.earliest).is_some() {
            // A note now would hide the packet that does complete it.
            return;
        }
    }
    if is_accepted && verdict.reason != Reason::Outbound {
        adopt(host, packet, now);
    }
    write_notes(host, packet, key, socket != Socket::None || packet.protocol != UDP, verdict, now);
}

#[inline(never)]
fn adopt<'a>(host: impl Host<'a>, packet: &Packet, now: Now) {
    host.flows().adopt(host, &host.config().flow_keying, Flow::arriving(packet), Direction::Inbound, now.earliest);
}

/// Tells the rule that passed a connection's SYN that it was real.
#[inline(always)]
fn charge_attempt<'a>(host: impl Host<'a>, packet: &Packet, key: FlowKey, now: Now) {
    if host.features().has(Features::CHALLENGES)
        && let Some(note) = recent(host, key, now.earliest).filter(|note| note & ATTEMPT != 0)
        && let Some(rule) = host.rule_in_slot((note & SLOT) as u32)
    {
        challenge::completed(host, packet, rule);
    }
}
