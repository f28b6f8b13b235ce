//! Countries and networks.

use ratelimit_tests::{Daemon, Program, eventually, frames::from, mmdb, run};
use serde_json::{Value, json};

use crate::{await_error, flags, host, passes};

/// In SE and AS1221, in SE and AS2, in DE and AS1221, in JP over IPv6, unknown, and private but in the files.
const SOURCES: [&str; 6] = ["192.0.2.1", "192.0.2.129", "198.51.100.1", "2001:db8::1", "203.0.113.1", "10.0.0.1"];

fn database(record: fn(&str, u32) -> Value) -> Vec<u8> {
    mmdb::write(&[
        ("192.0.2.0/25", record("SE", 1221)),
        ("192.0.2.128/25", record("SE", 2)),
        ("198.51.100.0/24", record("DE", 1221)),
        ("2001:db8::/32", record("JP", 3)),
        ("203.0.113.0/25", record("ZZ", 0)),
        ("10.0.0.0/8", record("SE", 1221)),
    ])
}

fn countries(country: &str, _: u32) -> Value {
    json!({"country": {"iso_code": country, "names": {"en": "A name"}}, "registered_country": {"iso_code": "US"}})
}

fn networks(_: &str, asn: u32) -> Value {
    json!({"autonomous_system_number": asn, "autonomous_system_organization": "Tel\u{1b}stra"})
}

#[test]
fn every_key_matches_the_same_in_each_publishers_spelling() {
    let host = host();
    let keys = [
        ("from_countries = ['se', 'JP']", [1, 1, 0, 1, 0, 0]),
        ("not_from_countries = 'SE'", [0, 0, 1, 1, 0, 0]),
        ("from_asns = [1221, 'as3']", [1, 0, 1, 1, 0, 0]),
        ("not_from_asns = ['AS1221']", [0, 1, 0, 1, 0, 0]),
        ("from_countries = 'SE', not_from_asns = '2'", [1, 0, 0, 0, 0, 0]),
        ("from = '192.0.2.128/25', from_countries = 'SE'", [0, 1, 0, 0, 0, 0]),
    ];
    let rules = (1..)
        .zip(keys)
        .map(|(port, (keys, _))| format!("{{name = '{port}', ports = {port}, action = 'drop', {keys}}},"));
    let rules = String::from_iter(rules);
    let ipinfo = |country: &str, asn| json!({"country": country, "asn": format!("AS{asn}"), "as_name": "Telstra"});
    let lite = |code: &str, asn| json!({"country": "A name", "country_code": code, "asn": format!("AS{asn}"), "as_name": "Telstra"});
    for files in [vec![database(countries), database(networks)], vec![database(ipinfo)], vec![database(lite)]] {
        let files = Vec::from_iter((0..).zip(files).map(|(n, file)| host.write(&format!("{n}.mmdb"), file)));
        let daemon = Daemon::start(&flags(&host, &format!("geo_files = {files:?}\nrule = [{rules}]")));
        let program = Program::on("d0");
        for (port, (keys, dropped)) in (1..).zip(keys) {
            assert_eq!(SOURCES.map(|source| u8::from(!program.passes(&from(source).udp(port)))), dropped, "{keys}");
        }
        let words = daemon.run("explain 192.0.2.1").ok();
        assert!(words.contains("It is in SE AS1221 Telstra.") && words.contains("covered by JP, SE"), "{words}");
        assert!(!daemon.run("explain 10.0.0.1").ok().contains("It is in"));
        let top = daemon.run("top --json").json();
        let german = top["sources"].as_array().unwrap().iter().find(|each| each["source"] == SOURCES[2]).unwrap();
        assert_eq!(
            [&german["country"], &german["asn"], &german["network"]],
            [&json!("DE"), &json!(1221), &json!("Telstra")]
        );
    }
}

#[test]
fn a_replaced_file_is_picked_up_unless_it_is_damaged() {
    let host = host();
    let whole = database(countries);
    host.write("geo.mmdb", &whole);
    let daemon = Daemon::start(&flags(
        &host,
        "geo_files = 'geo.mmdb'\nrule = [{name = 'r', from_countries = 'SE', action = 'drop'}]",
    ));
    for (file, why) in
        [(whole[..whole.len() / 2].to_vec(), "not a whole MMDB file"), (database(networks), "has countries")]
    {
        host.write("geo.mmdb", file);
        await_error(&daemon, why);
        assert_eq!([SOURCES[0], SOURCES[4]].map(passes), [false, true]);
    }
    std::fs::rename(host.write("new", mmdb::write(&[("203.0.113.0/24", countries("SE", 0))])), host.path("geo.mmdb"))
        .unwrap();
    eventually("the new file is in force", || passes(SOURCES[0]) && !passes(SOURCES[4]));
    eventually("the error has gone", || crate::status(&daemon)["last_error"].is_null());
}

#[test]
fn a_key_that_cannot_be_matched_is_an_error() {
    let host = host();
    host.write("geo.mmdb", database(countries));
    for (files, key, words) in [
        ("'geo.mmdb'", "from_countries = 'UK'", "write GB"),
        ("'geo.mmdb'", "not_from_countries = ['Sweden']", "two-letter"),
        ("'geo.mmdb'", "from_asns = 'telstra'", "not an AS number"),
        ("'geo.mmdb'", "from_asns = 1221", "no file in geo_files has networks"),
        ("[]", "from_countries = 'SE'", "no file in geo_files has countries"),
        ("'c.toml'", "from_countries = 'SE'", "not a whole MMDB file"),
    ] {
        let config = format!("geo_files = {files}\nrule = [{{name = 'r', action = 'drop', {key}}}]");
        run(&format!("check --config {}", host.write("c.toml", config))).fails(2, &[words]);
    }
}
