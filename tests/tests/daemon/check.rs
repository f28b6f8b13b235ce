//! Configs, as `check` reads them.

use ratelimit_tests::{Outcome, Sandbox, run};

use crate::errors::as_nobody;

fn check(sandbox: &Sandbox, config: impl AsRef<[u8]>, flags: &str) -> Outcome {
    run(&format!("check --config {} {flags}", sandbox.write("c.toml", config)))
}

#[test]
fn it_needs_no_root_and_says_each_rule_in_words() {
    let sandbox = Sandbox::enter();
    let config = sandbox.write(
        "c.toml",
        "[[rule]]\nname = 'ssh'\nprotocol = 'tcp'\nports = [22]\nsyn = true\nrate = '5/20s'\nalgorithm = 'sliding-log'\n\
         ban = { after = 10, for = '2s', max = '1h' }",
    );
    let words = as_nobody(&sandbox, &format!("check --config {config}")).ok();
    for part in ["TCP connection attempts to port 22", "5 packets every 20s", "ban it for 2s, doubling up to 1h"] {
        assert!(words.contains(part), "{words}");
    }
}

#[test]
fn it_warns_of_a_hidden_rule_and_of_no_other() {
    let sandbox = Sandbox::enter();
    let pairs = [
        ("protocol = 'tcp'", "protocol = 'tcp', ports = 22", true),
        ("ports = '1-100'", "ports = [22, 80], from = '10.0.0.1'", true),
        ("from = ['10.0.0.0/9', '10.128.0.0/9']", "from = '10.0.0.0/8'", true),
        ("protocol = 'tcp', ports = 22", "protocol = 'tcp'", false),
        ("ports = '1-100'", "ports = [22, 443]", false),
        ("from = '0.0.0.0/0'", "protocol = 'udp'", false),
        ("established = true", "protocol = 'udp'", false),
    ];
    for (first, second, hidden) in pairs {
        let config =
            format!("rule = [{{ name = 'a', {first}, action = 'drop' }}, {{ name = 'b', {second}, rate = '1/s' }}]");
        let outcome = check(&sandbox, &config, "");
        assert_eq!(outcome.stderr.contains(r#"rule "b" is hidden by the earlier rule "a""#), hidden, "{config}");
        outcome.ok();
    }
}

#[test]
fn it_warns_of_a_challenge_that_cannot_help() {
    let sandbox = Sandbox::enter();
    for (keys, flags, warning) in [
        ("protocol = 'tcp', syn = false", "", Some("challenges nothing")),
        ("protocol = 'udp', ban = { after = 3, for = '1m' }", "", Some("never bans")),
        ("ports = 80, total_rate = '9/s'", "", Some("add syn = true")),
        ("ports = 80, total_rate = '9/s'", "--spare-established", None),
        ("syn = true, total_rate = '9/s', ban = { after = 3, for = '1m' }", "", None),
        ("protocol = 'udp', total_rate = '9/s'", "", None),
    ] {
        let config = format!("rule = [{{ name = 'a', {keys}, rate = '1/s', challenge = true }}]");
        let outcome = check(&sandbox, &config, flags);
        assert!(
            warning.map_or(!outcome.stderr.contains("rule"), |words| outcome.stderr.contains(words)),
            "{outcome:#?}"
        );
        outcome.ok();
    }
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let sandbox = Sandbox::enter();
    let mistakes: [(&str, &[&str]); 12] = [
        ("rate = '1/s'\nbrust = 5", &["line 4", "brust", "\"burst\""]),
        ("rate = 100", &["line 3", "100/s"]),
        ("rate = \u{201c}1/s\u{201d}", &["line 3", "straight quotes"]),
        ("syn =\u{a0}true", &["line 3", "no-break"]),
        ("```", &["line 3", "backticks"]),
        ("", &["line 1", "needs a rate"]),
        ("rate = '1/s'\naction = 'drop'", &["both"]),
        ("rate = '1kB/s'\nalgorithm = 'sliding-log'", &["byte rate"]),
        ("rate = '129/s'\nalgorithm = 'sliding-log'", &["at most 128"]),
        ("rate = '5/s'\ncost = 6", &["never fit"]),
        ("action = 'drop'\nports = '9-1'", &["line 4", "rising"]),
        ("action = 'drop'\n[[rule]]\nname = 'a'\naction = 'pass'", &["line 4", "same name"]),
    ];
    for (keys, words) in mistakes {
        check(&sandbox, format!("[[rule]]\nname = 'a'\n{keys}"), "").fails(2, &[&["c.toml"], words].concat());
    }
    let rules: String = (0..129).map(|n| format!("[[rule]]\nname = '{n}'\naction = 'drop'\n")).collect();
    check(&sandbox, rules, "").fails(2, &["limit is 128"]);
}

#[test]
fn a_flag_overrides_only_its_own_key_and_adds_to_a_list() {
    let sandbox = Sandbox::enter();
    let config = "allow = '10.0.0.1'\n[[rule]]\nname = 'default'\nrate = '9/s'\nburst = 20\n";
    let words = check(&sandbox, config, "--rate 7/s --allow 10.0.0.2").ok();
    assert!(words.contains("(7/s, token-bucket: burst 20") && words.contains("10.0.0.1, 10.0.0.2"), "{words}");

    let from_windows = format!("\u{feff}{}", config.replace('\n', "\r\n"));
    let utf16: Vec<u8> = from_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let clean = check(&sandbox, config, "").ok();
    assert_eq!([from_windows.into_bytes(), utf16].map(|saved| check(&sandbox, saved, "").ok()), [clean.clone(), clean]);
}
