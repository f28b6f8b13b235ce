//! The match keys that look past addresses and ports.

use ratelimit_tests::{
    frames::{fragment, from, tagged},
    simulated::Limiter,
};

use crate::{A, V6};

/// Asserts which frames a rule with `key` takes, and that its `not_` form takes the others.
#[track_caller]
fn check(key: &str, taken: &[Vec<u8>], left: &[Vec<u8>]) {
    for (not, taken, left) in [("", taken, left), ("not_", left, taken)] {
        let limiter = Limiter::new(&format!("[[rule]]\nname = 'it'\naction = 'drop'\n{not}{key}"));
        // In turns and twice, as a verdict that is remembered for the source must not serve its other packets.
        for at in (0..taken.len().max(left.len())).flat_map(|at| [at, at]) {
            for (frame, rule) in [(taken.get(at), "it"), (left.get(at), "")] {
                let Some(frame) = frame else { continue };
                assert_eq!(limiter.rule(frame), rule, "{not}{key}: {frame:x?}");
            }
        }
    }
}

/// The frame, with these as its last bytes.
fn ending(mut frame: Vec<u8>, bytes: &[u8]) -> Vec<u8> {
    let start = frame.len() - bytes.len();
    frame[start..].copy_from_slice(bytes);
    frame
}

fn udp(source: &str, payload: &[u8]) -> Vec<u8> {
    ending(from(source).payload(payload.len()).udp(9), payload)
}

/// With the bytes that Ethernet adds to a short packet.
fn padded(frame: Vec<u8>, padding: &[u8]) -> Vec<u8> {
    [&frame, padding].concat()
}

#[test]
fn length_is_that_of_the_ip_packet() {
    let sized = |source, payload| from(source).payload(payload).udp(9);
    check(
        "length = ['28-29', 468]",
        &[padded(sized(A, 0), &[0; 18]), sized(A, 1), tagged(&sized(A, 440), &[0x8100]), sized(V6, 420)],
        &[sized(A, 2), sized(A, 439), sized(A, 441), sized(V6, 440)],
    );
}

#[test]
fn ttl_is_also_the_hop_limit() {
    let with = |source, ttl| from(source).hop_limit(ttl).udp(9);
    check(
        "ttl = [1, '250-255']",
        &[with(A, 1), with(A, 250), with(V6, 255), fragment(&with(A, 251), 8)],
        &[with(A, 2), with(A, 249), with(V6, 64)],
    );
}

#[test]
fn tcp_flags_name_those_that_are_set_and_clear() {
    let with = |flags| {
        let mut frame = from(A).ack(80);
        frame[14 + 20 + 13] = flags;
        frame
    };
    check(
        "tcp_flags = ['ack,!syn', 'fin,urg']",
        &[with(0x10), with(0x18), with(0x21), from(V6).ack(80)],
        &[with(0x12), with(0x02), with(0x01), with(0), from(V6).syn(80)],
    );
    // A packet that has no flags does not have them clear.
    let limiter = Limiter::new("rule = [{ name = 'it', tcp_flags = '!syn', action = 'drop' }]");
    assert_eq!([&with(0), &from(A).udp(80), &fragment(&with(0), 8)].map(|frame| limiter.rule(frame)), ["it", "", ""]);
}

#[test]
fn icmp_types_are_those_of_the_packets_own_version() {
    check(
        "icmp_types = [0, '128-129']",
        &[from(A).icmp(0, 0), from(V6).icmp(128, 0)],
        &[from(A).icmp(8, 0), from(V6).icmp(1, 0)],
    );
    let limiter = Limiter::new("rule = [{ name = 'it', icmp_types = 0, action = 'drop' }]");
    assert!(limiter.passes(&from(A).udp(0)) && limiter.passes(&fragment(&from(A).icmp(0, 0), 8)));
}

#[test]
fn a_payload_is_found_from_either_end_and_never_beyond_the_packet() {
    check(
        "payload = { offset = 1, hex = 'ff5400', mask = 'f0ffff' }",
        &[
            udp(A, b"?\xffT\0"),
            udp(V6, b"?\xf3T\0 and more"),
            ending(from(A).payload(4).ack(80), b"?\xffT\0"),
            tagged(&udp(A, b"?\xffT\0"), &[0x88a8, 0x8100]),
        ],
        &[udp(A, b"\xffT\0?"), udp(A, b"?\x0fT\0"), udp(A, b"?\xffT"), padded(udp(A, b"?\xffT"), &[0; 15])],
    );
    check(
        "payload = [{ offset = -2, hex = '0d0a' }, { offset = 1400, hex = '000102030405060708090a0b0c0d0e0f' }]",
        &[
            padded(udp(A, b"\r\n"), &[0; 16]),
            udp(V6, b"a line\r\n"),
            udp(A, &Vec::from_iter([7; 1400].into_iter().chain(0..16))),
        ],
        &[
            udp(A, b"\r\n?"),
            // The header's last byte is no payload.
            ending(from(A).payload(1).udp(9), b"\r\n"),
            udp(A, &Vec::from_iter([7; 1400].into_iter().chain(0..15))),
        ],
    );
}
