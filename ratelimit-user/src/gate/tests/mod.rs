//! The gate on simulated time, from a config's text to an answer's headers.

mod bans;
mod cluster;
mod limits;
mod matching;
mod promises;

use std::{
    pin::Pin,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use http_body_util::Full;
use hyper::{Request, body::Bytes};
use tokio::runtime::Runtime;

use super::{Gate, RuleStatus, Section, reply::Reply};
use crate::config::{Config, Origin, PolicyFlags};

const SECOND: u64 = 1_000_000_000;
const ALGORITHMS: [&str; 5] = ["token-bucket", "leaky-bucket", "fixed-window", "sliding-window", "sliding-log"];
const CLIENT: (&str, &str) = ("x-forwarded-for", "203.0.113.1");

/// Never driven, so a delayed request waits until it is dropped.
static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap());

type Call<'a> = Pin<Box<dyn Future<Output = Reply> + 'a>>;

fn poll(call: &mut Call) -> Option<Reply> {
    let _context = RUNTIME.enter();
    match call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(reply) => Some(reply),
        Poll::Pending => None,
    }
}

fn configure(gate: &Gate, text: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let policy = PolicyFlags { config: Some(file.path().into()), ..Default::default() };
    let (config, section) = Config::load_with(&Origin { policy, ..Default::default() }, Section::read).unwrap();
    gate.configure(&section.unwrap(), &config);
}

/// A config from the insides of inline tables.
fn rules(rules: &[&str]) -> String {
    format!("[gate]\nrule = [{{ {} }}]\n", rules.join(" }, { "))
}

struct Rig {
    gate: Gate,
    time: Arc<AtomicU64>,
}

impl Rig {
    fn new(config: &str) -> Self {
        let time = Arc::new(AtomicU64::new(1000 * SECOND));
        let clock = time.clone();
        let gate = Gate::new(([127, 0, 0, 1], 0).into(), move || clock.load(Relaxed));
        configure(&gate, config);
        Self { gate, time }
    }

    fn with(list: &[&str]) -> Self {
        Self::new(&rules(list))
    }

    fn advance(&self, nanos: u64) {
        self.time.fetch_add(nanos, Relaxed);
    }

    fn call(&self, peer: &str, route: &str, headers: &[(&str, &str)], body: &str) -> Call<'_> {
        let request =
            headers.iter().fold(Request::post(route), |request, &(name, value)| request.header(name, value.as_bytes()));
        Box::pin(self.gate.answer(request.body(Full::<Bytes>::from(body.to_owned())).unwrap(), peer.parse().unwrap()))
    }

    fn start(&self, headers: &[(&str, &str)]) -> Call<'_> {
        self.call("127.0.0.1", "/check", headers, "")
    }

    #[track_caller]
    fn check(&self, headers: &[(&str, &str)]) -> Reply {
        poll(&mut self.start(headers)).expect("the request is not delayed")
    }

    /// How many of `count` requests pass at once.
    fn passed(&self, headers: &[(&str, &str)], count: usize) -> usize {
        (0..count).filter(|_| self.check(headers).status() == 200).count()
    }

    #[track_caller]
    fn post(&self, route: &str, body: &str) -> Reply {
        poll(&mut self.call("127.0.0.1", route, &[], body)).expect("the request is not delayed")
    }

    fn rule(&self, index: usize) -> RuleStatus {
        self.gate.snapshot().1.swap_remove(index).gate.unwrap()
    }
}

#[track_caller]
fn header<'a>(reply: &'a Reply, name: &str) -> &'a str {
    reply.headers().get(name).unwrap_or_else(|| panic!("no {name} in {reply:?}")).to_str().unwrap()
}

#[track_caller]
fn number(reply: &Reply, name: &str) -> u64 {
    header(reply, name).parse().unwrap()
}

fn body(reply: &Reply) -> serde_json::Value {
    serde_json::from_slice(&reply.body().clone().into_inner().unwrap()).unwrap()
}
