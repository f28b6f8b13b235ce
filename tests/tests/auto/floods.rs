//! Each flood that `--auto` promises to stop, beside real clients.

use std::{sync::Mutex, thread, time::Duration};

use ratelimit_tests::{
    Daemon, Program, eventually,
    internet::Family,
    trial::{Flood, Kind, Scene, attacks, await_attacks},
};

use crate::{RATE, THRESHOLD, scene, start};

/// Waits for half a second in which little gets through.
fn await_stopped(scene: &Scene, flood: &Flood, kind: Kind) {
    eventually("the flood is stopped", || {
        let (sent, leaked) = (flood.sent(), scene.leaked());
        thread::sleep(Duration::from_millis(500));
        let (sent, leaked) = (flood.sent() - sent, scene.leaked() - leaked);
        let share = match kind {
            Kind::Botnet => 0.8,
            _ if kind.is_held_to_the_threshold() => 0.4,
            _ => 0.02,
        };
        (leaked as f64) < share * sent as f64
    });
}

fn assert_stopped(scene: &mut Scene, daemon: &Daemon, flood: &Flood, kind: Kind, knows_regulars: bool) {
    await_stopped(scene, flood, kind);
    let outcome = scene.measure(flood, 3);
    let story = format!("{kind:?} in {:?}: {outcome:?}\n{}", scene.family, daemon.run("attacks").ok());
    let most =
        if kind.is_held_to_the_threshold() { THRESHOLD * (outcome.seconds + 1.0) } else { 0.01 * outcome.sent as f64 };
    assert!(outcome.leaked as f64 <= most, "{story}");
    assert_eq!(outcome.own.share(), 1.0, "{story}");
    assert!(outcome.regulars.share() == 1.0 || (kind.has_no_trait() && !knows_regulars), "{story}");
    assert!(outcome.newcomers.share() == 1.0 || kind.has_no_trait(), "{story}");
}

/// Half of the kinds at a time. More would starve the floods of CPU time.
fn for_each_kind(test: fn(Kind)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    for kinds in Kind::ALL.chunks(8) {
        thread::scope(|scope| kinds.iter().for_each(|&(kind, _)| _ = scope.spawn(move || test(kind))));
    }
}

#[test]
fn each_flood_is_stopped_with_no_new_program_while_clients_are_served() {
    for_each_kind(|kind| {
        let mut scene = scene(Family::V4);
        let daemon = start("--auto");
        let program = Program::id_on("tap0");
        scene.await_regulars();
        let flood = scene.flood(kind, RATE);
        assert_stopped(&mut scene, &daemon, &flood, kind, true);
        assert_eq!((Program::id_on("tap0"), &daemon.status()["bans"]["automatic"]), (program, &0.into()));
    });
}

#[test]
fn each_flood_is_stopped_in_ipv6_by_a_daemon_that_starts_in_it() {
    for_each_kind(|kind| {
        let mut scene = scene(Family::V6);
        let flood = scene.flood(kind, RATE);
        assert_stopped(&mut scene, &start("--auto"), &flood, kind, false);
    });
}

#[test]
fn a_change_of_shape_is_followed_and_a_second_pulse_meets_its_rule() {
    let mut scene = scene(Family::V4);
    let daemon = start("--auto");
    for kind in [Kind::Ntp, Kind::Length, Kind::Syn] {
        let flood = scene.flood(kind, RATE);
        assert_stopped(&mut scene, &daemon, &flood, kind, false);
    }
    let (before, pulse) = (scene.leaked(), scene.flood(Kind::Ntp, RATE));
    eventually("the pulse is sent", || pulse.sent() > RATE.into());
    assert!(scene.leaked() - before < pulse.sent() / 100);
    assert_eq!(attacks(&daemon).len(), 3);
}

#[test]
fn the_command_that_is_shown_stops_the_flood_and_spares_the_hosts_own_answers() {
    for (kind, family) in
        [(Kind::Ntp, Family::V4), (Kind::Syn, Family::V6), (Kind::Rst, Family::V4), (Kind::FirstBytes, Family::V6)]
    {
        let test = move || {
            let mut scene = scene(family);
            let (daemon, flood) = (start("--rate 1k/s"), scene.flood(kind, RATE));
            let attack = &await_attacks(&daemon, 1)[0];
            assert_eq!(attack["mitigation"], "none");
            let words: Vec<String> = serde_json::from_value(attack["command"].clone()).unwrap();
            assert!(words.ends_with(&["extra=true", "--for", "1h"].map(String::from)), "{words:?}");
            daemon.run(&words.join(" ")).ok();
            assert!(daemon.run("attacks").ok().contains("response  you have added rule attack-1\n"));
            assert_stopped(&mut scene, &daemon, &flood, kind, false);
        };
        thread::spawn(test).join().unwrap();
    }
}

#[test]
fn the_command_that_is_shown_goes_before_a_rule_that_passes_the_flood() {
    let scene = scene(Family::V4);
    let daemon = start("--auto");
    daemon.run("rule add mine protocol=udp action=pass").ok();
    let _flood = scene.flood(Kind::Ntp, RATE);
    let attack = &await_attacks(&daemon, 1)[0];
    assert_eq!((&attack["spared"], daemon.count(&[("verdict", "drop")])), (&true.into(), 0));
    let words: Vec<String> = serde_json::from_value(attack["command"].clone()).unwrap();
    assert!(words.contains(&format!("total_rate={THRESHOLD}/s")), "{words:?}");
    daemon.run(&words.join(" ")).ok();
    eventually("it limits", || daemon.count(&[("rule", "attack-1"), ("verdict", "drop")]) > RATE.into());
}
