//! Decisions and faults, as HTTP.

use std::{
    fmt::Write,
    time::{SystemTime, UNIX_EPOCH},
};

use http_body_util::Full;
use hyper::{
    HeaderMap, Response, StatusCode,
    body::Bytes,
    header::{ALLOW, CONTENT_TYPE, HeaderName, HeaderValue, RETRY_AFTER},
};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::Serialize;

use super::{
    decide::{Decision, Outcome, Verdict},
    fault::Fault,
};
use crate::units::Rate;

pub type Reply = Response<Full<Bytes>>;

const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
/// The body's `error`, for nginx, which cannot read the body.
const ERROR: HeaderName = HeaderName::from_static("x-ratelimit-error");
/// What cannot stand in a structured field's string.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'"').add(b'\\').add(b'%');
const SECOND: u64 = 1_000_000_000;

impl Fault {
    pub fn reply(self) -> Reply {
        let (status, error, message) = match self {
            Self::Malformed(why) => (StatusCode::BAD_REQUEST, "bad_request", why),
            Self::CostTooLarge { rule, cost, capacity } => (
                StatusCode::BAD_REQUEST,
                "cost_too_large",
                format!("a cost of {cost} can never fit: rule {rule:?} passes at most {capacity} at once"),
            ),
            Self::UnknownRule(known) => {
                (StatusCode::NOT_FOUND, "unknown_rule", format!("there is no such gate rule; there are: {known}"))
            }
            Self::UnknownRoute => (
                StatusCode::NOT_FOUND,
                "not_found",
                "the routes are /check, /auth-request, /v1/take, /v1/unban and /healthz".into(),
            ),
            Self::NotPost => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "this route takes POST".into()),
            Self::Stranger => {
                (StatusCode::FORBIDDEN, "forbidden", "the caller is not among the gate's trusted_callers".into())
            }
            Self::TooLarge(limit) => {
                (StatusCode::PAYLOAD_TOO_LARGE, "too_large", format!("the body is over the limit of {limit} bytes"))
            }
            Self::TooSlow(limit) => {
                (StatusCode::REQUEST_TIMEOUT, "too_slow", format!("the body did not arrive within {limit:?}"))
            }
        };
        let mut reply = with_json(Reply::default(), &serde_json::json!({ "error": error, "message": message }));
        *reply.status_mut() = status;
        reply.headers_mut().insert(ERROR, HeaderValue::from_static(error));
        if status == StatusCode::METHOD_NOT_ALLOWED {
            reply.headers_mut().insert(ALLOW, HeaderValue::from_static("POST"));
        }
        reply
    }
}

#[derive(Serialize)]
struct Body {
    allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'static str>,
    remaining: u64,
    retry_after: u64,
    retry_after_ms: u64,
}

pub fn with_json(mut reply: Reply, body: &impl Serialize) -> Reply {
    let mut text = serde_json::to_vec(body).unwrap_or_default();
    text.push(b'\n');
    *reply.body_mut() = text.into();
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}

impl Decision {
    /// A pass has no body, so that a proxy can use the connection again without reading one.
    pub fn for_proxy(&self) -> Reply {
        if self.verdict.refuses() { self.for_application(0) } else { self.head() }
    }

    /// `unlimited` is what remains to a key that no budget applies to.
    pub fn for_application(&self, unlimited: u64) -> Reply {
        let error = self.error();
        let least = self.outcomes.iter().map(|outcome| outcome.answer.remaining).min();
        let retry_ns = error.map_or(0, |_| self.wait_ns);
        let body = Body {
            allowed: error.is_none(),
            error,
            remaining: least.unwrap_or(error.map_or(unlimited, |_| 0)),
            retry_after: retry_ns.div_ceil(SECOND),
            retry_after_ms: retry_ns.div_ceil(1_000_000),
        };
        with_json(self.head(), &body)
    }

    fn error(&self) -> Option<&'static str> {
        self.verdict.refuses().then_some(if self.verdict == Verdict::Banned { "banned" } else { "rate_limited" })
    }

    fn head(&self) -> Reply {
        let mut headers = HeaderMap::with_capacity(12);
        let mut reply = Reply::default();
        self.add_budgets(&mut headers);
        if let Some(error) = self.error() {
            *reply.status_mut() = StatusCode::TOO_MANY_REQUESTS;
            headers.insert(RETRY_AFTER, self.wait_ns.div_ceil(SECOND).into());
            headers.insert(ERROR, HeaderValue::from_static(error));
        }
        *reply.headers_mut() = headers;
        reply
    }

    /// The IETF fields list every rule, and the `X-` ones show the tightest.
    fn add_budgets(&self, headers: &mut HeaderMap) {
        let is_refusal = self.verdict.refuses();
        let shown = || self.outcomes.iter().filter(|outcome| !outcome.descriptor.rule.dry_run);
        let reset_ns =
            |outcome: &Outcome| outcome.answer.reset_ns.saturating_sub(if is_refusal { 0 } else { self.wait_ns });
        let tightest = match is_refusal {
            true => shown().max_by_key(|outcome| outcome.answer.wait_ns),
            false => shown().min_by_key(|outcome| outcome.answer.remaining / outcome.descriptor.cost),
        };
        let Some(tightest) = tightest else { return };
        let unix_now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        headers.insert(LIMIT, tightest.descriptor.quota().capacity(1).into());
        headers.insert(REMAINING, tightest.answer.remaining.into());
        headers.insert(RESET, unix_now.saturating_add(reset_ns(tightest)).div_ceil(SECOND).into());

        let (mut policies, mut budgets) = (String::with_capacity(64), String::with_capacity(64));
        for outcome in shown() {
            let name = utf8_percent_encode(&outcome.descriptor.rule.name, ESCAPED);
            let comma = if policies.is_empty() { "" } else { ", " };
            let (quota, window) = in_whole_seconds(outcome.descriptor.quota().rate);
            // The draft wants no `Retry-After` before the end of the window that it is sent with.
            let seconds = if is_refusal { outcome.answer.wait_ns } else { reset_ns(outcome) }.div_ceil(SECOND);
            let _ = write!(policies, "{comma}\"{name}\";q={quota};w={window}");
            let _ = write!(budgets, "{comma}\"{name}\";r={};t={seconds}", outcome.answer.remaining);
        }
        for (name, text) in [(POLICY, policies), (RATELIMIT, budgets)] {
            headers.extend(HeaderValue::from_str(&text).ok().map(|value| (name, value)));
        }
    }
}

/// The same rate as a count and a window, which the draft gives in whole seconds.
fn in_whole_seconds(rate: Rate) -> (u64, u64) {
    let millis = rate.period.as_millis() as u64;
    let times = (1..1000).find(|times| (millis * times).is_multiple_of(1000)).unwrap_or(1000);
    (rate.count * times, millis * times / 1000)
}
