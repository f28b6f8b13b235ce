//! `--follow-fragments`.

use ratelimit_tests::{eventually, run};

use crate::{HOST, Network, at, deliver, udp_socket};

const SIP: &str = "rule = [
    { name = 'sip', protocol = 'udp', ports = 5060, action = 'pass' },
    { name = 'rest', action = 'drop' },
]";

#[test]
fn a_large_request_is_lost_without_the_flag_and_check_says_so() {
    let network = Network::new();
    let (client, server) = (network.peer.run(|| udp_socket(0)), udp_socket(5060));
    let daemon = network.start(SIP, "");
    let await_dropped = |count| eventually("they are dropped", || daemon.count(&[("rule", "rest")]) == count);
    HOST.into_iter().for_each(|host| _ = client.send_to(&[0; 2200], at(host, 5060)).unwrap());
    await_dropped(2);
    let config = network.host.path("config.toml").display().to_string();
    assert!(run(&format!("check --config {config}")).stderr.contains("add --follow-fragments"));

    network.host.write("config.toml", format!("follow_fragments = true\n{SIP}"));
    assert!(!run(&format!("check --config {config}")).stderr.contains("fragments"));
    daemon.run("reload").ok();
    for host in HOST {
        [2200, 60_000].into_iter().for_each(|size| _ = deliver(&client, &server, at(host, 5060), size));
        client.send_to(&[0; 2200], at(host, 5061)).unwrap();
    }
    await_dropped(6);
}
