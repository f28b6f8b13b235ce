//! The gate's decisions a second, beside a token bucket in Redis and nginx's `limit_req`; and its memory under a flood.
//!
//! One client drives all three over loopback, with one request in flight on each connection.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use ratelimit_tests::{Daemon, Process, Sandbox, eventually};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::median;

const CONNECTIONS: usize = 50;
const KEYS: usize = 10_000;
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_secs(1);
/// High enough that every request passes, which is the dearer answer as it writes.
const RATE: u32 = 1000;
/// Many times what the table holds. `RATELIMIT_BENCH_KEYS` asks for another number.
const FLOOD_KEYS: usize = 1_000_000;

const IDLE_CONNECTIONS: usize = 8000;

const GATE: &str = "127.0.0.1:9716";
const REDIS: &str = "127.0.0.1:6379";
const NGINX: &str = "127.0.0.1:8080";

const TOKEN_BUCKET: &str = "
    local rate = tonumber(ARGV[1])
    local time = redis.call('TIME')
    local now = time[1] + time[2] / 1e6
    local state = redis.call('HMGET', KEYS[1], 'tokens', 'at')
    local tokens = math.min(rate, (tonumber(state[1]) or rate) + (now - (tonumber(state[2]) or now)) * rate)
    if tokens < 1 then return 0 end
    redis.call('HSET', KEYS[1], 'tokens', tokens - 1, 'at', now)
    redis.call('EXPIRE', KEYS[1], 60)
    return 1";

pub struct Round<const COUNT: usize> {
    pub each_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    /// For each decision.
    pub cpu_us: [f64; COUNT],
}

pub struct Contender {
    name: &'static str,
    address: String,
    /// One for each key.
    requests: Arc<[String]>,
    /// How an answer that admits starts and ends.
    pass: [&'static [u8]; 2],
}

impl Contender {
    pub fn new(name: &'static str, address: &str, pass: [&'static [u8]; 2], request: impl Fn(&str) -> String) -> Self {
        eventually(&format!("{name} listens"), || TcpStream::connect(address).is_ok());
        Self {
            name,
            address: address.into(),
            pass,
            requests: (0..KEYS).map(|n| request(&format!("key-{n:08}"))).collect(),
        }
    }

    /// With the CPU time of each of `servers`.
    pub async fn measure<const COUNT: usize>(&self, length: Duration, servers: [&Process; COUNT]) -> Round<COUNT> {
        let mut streams = Vec::new();
        for _ in 0..CONNECTIONS {
            streams.push(tokio::net::TcpStream::connect(&self.address).await.unwrap());
        }
        let (before, begun) = (servers.map(Process::cpu_seconds), Instant::now());
        let mut clients = tokio::task::JoinSet::new();
        for (seed, mut stream) in (0..).zip(streams) {
            let (requests, [start, end]) = (self.requests.clone(), self.pass);
            clients.spawn(async move {
                let (mut rng, mut answer, mut times) =
                    (fastrand::Rng::with_seed(seed), Vec::with_capacity(1024), Vec::new());
                while begun.elapsed() < length {
                    let sent = Instant::now();
                    stream.write_all(requests[rng.usize(..KEYS)].as_bytes()).await.unwrap();
                    answer.clear();
                    while !answer.ends_with(end) {
                        let is_open = stream.read_buf(&mut answer).await.unwrap() > 0;
                        assert!(is_open && answer.starts_with(start), "{}", String::from_utf8_lossy(&answer));
                    }
                    times.push(sent.elapsed());
                }
                times
            });
        }
        let mut times = clients.join_all().await.concat();
        let each_second = times.len() as f64 / begun.elapsed().as_secs_f64();
        times.sort_unstable();
        let [p50_ms, p99_ms] = [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e3);
        let cpu_us = std::array::from_fn(|n| 1e6 * (servers[n].cpu_seconds() - before[n]) / times.len() as f64);
        Round { each_second, p50_ms, p99_ms, cpu_us }
    }
}

pub fn get(path: &str, key: &str) -> String {
    format!(
        "GET {path} HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: 203.0.113.1\r\nX-Forwarded-Uri: /api/a\r\nX-API-Key: {key}\r\n\r\n"
    )
}

fn start_gate(sandbox: &Sandbox) -> Daemon {
    let config = format!("[[gate.rule]]\nname = 'api'\npath = '/api/'\nkey = 'header:X-API-Key'\nrate = '{RATE}/s'");
    Daemon::start(&format!("--metrics off --config {}", sandbox.write("gate.toml", config)))
}

fn start_nginx(sandbox: &Sandbox) -> Process {
    let folder = sandbox.path("").display().to_string();
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {folder};"));
    // `return` would answer before limit_req has run.
    let config = format!(
        "daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr; events {{}}
        http {{
            access_log off; keepalive_requests 1000000000; {}
            limit_req_zone $http_x_api_key zone=keys:10m rate={RATE}r/s;
            server {{ listen {NGINX}; location / {{ limit_req zone=keys burst={RATE} nodelay; empty_gif; }} }}
        }}",
        temporary.concat()
    );
    Process::spawn(Command::new("/usr/sbin/nginx").args(["-e", "stderr", "-c", &sandbox.write("nginx.conf", config)]))
}

fn contenders() -> [Contender; 4] {
    let connect = || redis::Client::open(format!("redis://{REDIS}")).unwrap().get_connection();
    eventually("Redis listens", || connect().is_ok());
    let script: String = redis::cmd("SCRIPT").arg("LOAD").arg(TOKEN_BUCKET).query(&mut connect().unwrap()).unwrap();
    let ok = b"HTTP/1.1 200";
    [
        Contender::new("Redis, a token bucket in Lua", REDIS, [b":1", b"\r\n"], |key| {
            let command = redis::cmd("EVALSHA").arg(&script).arg(1).arg(key).arg(RATE).get_packed_command();
            String::from_utf8(command).unwrap()
        }),
        Contender::new("the gate, `/check`", GATE, [ok, b"\r\n\r\n"], |key| get("/check", key)),
        Contender::new("the gate, `/v1/take`", GATE, [ok, b"}\n"], |key| {
            let body = format!(r#"{{"rule":"api","key":"{key}"}}"#);
            format!("POST /v1/take HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        }),
        Contender::new("nginx `limit_req`, one process", NGINX, [ok, b";"], |key| get("/", key)),
    ]
}

fn compare(sandbox: &Sandbox) {
    let redis = Process::spawn(Command::new("redis-server").args(["--save", ""]).current_dir(sandbox.path("")));
    let (gate, nginx) = (start_gate(sandbox), start_nginx(sandbox));
    let servers = [&redis, &gate.process, &gate.process, &nginx];
    let contenders = contenders();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let round = |length| [0, 1, 2, 3].map(|n| runtime.block_on(contenders[n].measure(length, [servers[n]])));
    round(ROUND / 2);
    let rounds: Vec<_> = (0..ROUNDS).map(|_| round(ROUND)).collect();

    println!("Decisions over {CONNECTIONS} connections and {KEYS} keys, as medians of {ROUNDS} interleaved rounds:\n");
    println!("| Limiter | Decisions/s | Times nginx's | p50, ms | p99, ms | Its CPU a decision, µs |");
    println!("|---|--:|--:|--:|--:|--:|");
    for (index, Contender { name, .. }) in contenders.iter().enumerate() {
        let of = |figure: fn(&Round<1>) -> f64| median(rounds.iter().map(|round| figure(&round[index])));
        let (speed, p50, p99) = (of(|round| round.each_second), of(|round| round.p50_ms), of(|round| round.p99_ms));
        let ratio = median(rounds.iter().map(|round| round[index].each_second / round[3].each_second));
        println!("| {name} | {speed:.0} | {ratio:.2} | {p50:.2} | {p99:.2} | {:.1} |", of(|round| round.cpu_us[0]));
    }
}

/// Sends a request for each key, without waiting for answers, and returns when all have passed.
fn flood(keys: std::ops::Range<usize>) {
    let stream = TcpStream::connect(GATE).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut writer = std::io::BufWriter::new(&stream);
            keys.clone().for_each(|n| writer.write_all(get("/check", &n.to_string()).as_bytes()).unwrap());
        });
        let statuses = BufReader::new(&stream).lines().map(Result::unwrap).filter(|line| line.starts_with("HTTP/"));
        assert_eq!(statuses.take(keys.len()).filter(|line| line.ends_with("200 OK")).count(), keys.len());
    });
}

fn memory(sandbox: &Sandbox) {
    let keys = std::env::var("RATELIMIT_BENCH_KEYS").map_or(FLOOD_KEYS, |keys| keys.parse().expect("a number of keys"));
    let gate = start_gate(sandbox);
    println!("\n| Distinct keys sent to one rule | Keys held | The daemon's peak memory, MiB |\n|--:|--:|--:|");
    let mut sent = 0;
    for total in [0, keys / 4, keys / 2, keys] {
        flood(sent..total);
        sent = total;
        let (held, peak) = (&gate.status()["rules"][0]["gate"]["tracked_keys"], gate.process.peak_memory());
        println!("| {total} | {held} | {} |", peak / 1024);
    }
}

fn idle_connections(sandbox: &Sandbox) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let (gate, request) = (start_gate(sandbox), get("/check", &"k".repeat(60_000)));
    let answered = |_| {
        let mut stream = TcpStream::connect(GATE).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        assert_ne!(stream.read(&mut [0; 1024]).unwrap(), 0);
        stream
    };
    let _idle = Vec::from_iter((0..IDLE_CONNECTIONS).map(answered));
    let peak = gate.process.peak_memory() / 1024;
    println!("\nWith {IDLE_CONNECTIONS} idle connections, each after one 60 KB header, the peak is {peak} MiB.");
}

pub fn run() {
    let sandbox = Sandbox::enter();
    compare(&sandbox);
    memory(&sandbox);
    idle_connections(&sandbox);
}
