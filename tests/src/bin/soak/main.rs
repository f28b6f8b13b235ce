//! `cargo xtask soak`: every feature at once, under changing floods, through kills, reloads and rule changes.

mod operator;
mod traffic;
mod usage;

use std::time::{Duration, Instant};

use ratelimit_tests::{Sandbox, fleet::Redis, mmdb, rng, web::Web};
use serde_json::json;

use self::{operator::Operator, traffic::Traffic, usage::Usage};

const CHANGES_PER_FLOOD: u32 = 10;
/// All traffic stops by itself after this long for each change.
const LIMIT: Duration = Duration::from_secs(10);

fn main() {
    let changes = std::env::args().nth(1).and_then(|count| count.parse::<u32>().ok());
    let changes = changes.expect("use `cargo xtask soak`");
    let (host, mut rng, start) = (Sandbox::enter(), rng(), Instant::now());

    let _redis = Redis::start();
    let _feed = Web::start("127.0.0.1:8081", "100.100.0.0/16\n");
    let _crowdsec = Web::start("127.0.0.1:8080", r#"{"new":null,"deleted":null}"#);
    host.write("bouncer.key", "key");
    host.write("deny.txt", "100.101.0.0/16\n");
    host.write("geo.mmdb", mmdb::write(&[("100.102.0.0/16", json!({"country": {"iso_code": "AQ"}}))]));

    let mut traffic = Traffic::new(&host, LIMIT * changes);
    let mut operator = Operator::start(&host, host.write("config.toml", include_str!("config.toml")));
    traffic.start_clients();
    let mut readings = Vec::new();
    for done in 0..changes {
        if done % CHANGES_PER_FLOOD == 0 {
            traffic.change_flood(&mut rng);
        }
        // A kill would hide a leak in the daemon, so one daemon lives through the second half.
        let change = operator.change(&mut rng, &traffic, done < changes / 2);
        operator.check(change);
        traffic.check(change);
        readings.push(Usage::of(&operator.daemon));
        if done % 50 == 49 {
            eprintln!("{} changes in {} s: {:?}", done + 1, start.elapsed().as_secs(), readings.last().unwrap());
        }
    }

    println!("{changes} changes in {} s, and none that was acknowledged was lost.", start.elapsed().as_secs());
    operator.report();
    traffic.report();
    usage::report(&readings);
}
