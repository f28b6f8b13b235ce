//! The gate's routes.

use std::{
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::{Method, Request, StatusCode, body::Body};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    client,
    config::{GateRule, Key},
    descriptors::Settings,
    fault::Fault,
    reply::{Reply, with_json},
    state::Gate,
};
use crate::units::{Prefix, join};

/// For a request's head, and again for its body.
pub const PATIENCE: Duration = Duration::from_secs(2);
const MAX_BODY: usize = 16 * 1024;

/// What an application sends.
struct Call {
    rule: Arc<GateRule>,
    key: String,
    cost: Option<u64>,
}

impl Gate {
    pub(super) async fn answer<B>(&self, request: Request<B>, peer: IpAddr) -> Reply
    where
        B: Body<Error: std::error::Error + Send + Sync + 'static>,
    {
        let settings = self.settings();
        let is_for_nginx = request.uri().path() == "/auth-request";
        let answer = match request.uri().path() {
            "/check" | "/auth-request" => self.check(&settings, request, peer).await,
            "/v1/take" => async { self.take(&settings, read_call(&settings, request, peer).await?).await }.await,
            "/v1/unban" => read_call(&settings, request, peer).await.map(|call| self.unban(&settings, &call)),
            "/healthz" => Ok(Reply::default()),
            _ => Err(Fault::UnknownRoute),
        };
        let mut reply = answer.unwrap_or_else(|fault| {
            self.invalid.fetch_add(1, Relaxed);
            fault.reply()
        });
        // To nginx any other status is a failure of the gate's.
        if is_for_nginx && !reply.status().is_success() {
            *reply.status_mut() = StatusCode::FORBIDDEN;
        }
        reply
    }

    async fn check<B>(&self, settings: &Settings, request: Request<B>, peer: IpAddr) -> Result<Reply, Fault> {
        let client = client::address(request.headers(), peer, |ip| settings.is_proxy(ip));
        self.hints.look_at(settings, request.headers(), peer);
        let descriptors = settings.descriptors(&request, peer, client)?;
        drop(request);
        Ok(self.decide(settings, Some(client), descriptors).await.for_proxy())
    }

    async fn take(&self, settings: &Settings, Call { rule, key, cost }: Call) -> Result<Reply, Fault> {
        let (client, descriptor) = settings.named_descriptor(&rule, &key);
        let descriptor =
            descriptor.map(|descriptor| descriptor.costing(cost.unwrap_or(rule.quota.cost.into()))).transpose()?;
        Ok(self.decide(settings, client, Vec::from_iter(descriptor)).await.for_application(rule.quota.capacity(1)))
    }

    fn unban(&self, settings: &Settings, call: &Call) -> Reply {
        let (_, descriptor) = settings.named_descriptor(&call.rule, &call.key);
        let lifted = descriptor.is_some_and(|descriptor| self.lift(&call.rule.name, descriptor.key));
        with_json(Reply::default(), &json!({ "lifted": lifted }))
    }
}

async fn read_call<B>(settings: &Settings, request: Request<B>, peer: IpAddr) -> Result<Call, Fault>
where
    B: Body<Error: std::error::Error + Send + Sync + 'static>,
{
    // A proxy that passes a stranger's call on does not vouch for it.
    let is_trusted = |ip| settings.trusted_callers.covers(Prefix::from(ip));
    if !is_trusted(client::address(request.headers(), peer, is_trusted)) {
        return Err(Fault::Stranger);
    }
    if request.method() != Method::POST {
        return Err(Fault::NotPost);
    }
    if request.body().size_hint().lower() > MAX_BODY as u64 {
        return Err(Fault::TooLarge(MAX_BODY));
    }
    match tokio::time::timeout(PATIENCE, Limited::new(request.into_body(), MAX_BODY).collect()).await {
        Ok(Ok(body)) => parse_call(settings, &body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(Fault::TooLarge(MAX_BODY)),
        Ok(Err(_)) => Err(Fault::Malformed("the body was cut short".into())),
        Err(_) => Err(Fault::TooSlow(PATIENCE)),
    }
}

fn parse_call(settings: &Settings, body: &[u8]) -> Result<Call, Fault> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Fields {
        rule: String,
        key: Option<Value>,
        cost: Option<Value>,
    }
    let malformed = |why: &str| Fault::Malformed(why.into());
    // serde's own message may quote the key.
    let Fields { rule, key, cost } = serde_json::from_slice(body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body))
        .map_err(|_| malformed("the body must be a JSON object with rule, key, perhaps cost, and nothing else"))?;
    let rule = settings.rules.iter().find(|known| *known.name == rule).cloned();
    let rule = rule.ok_or_else(|| Fault::UnknownRule(join(settings.rules.iter().map(|rule| &rule.name))))?;
    let key = match key {
        Some(Value::String(key)) if !key.trim().is_empty() => key,
        Some(Value::Number(key)) => key.to_string(),
        _ if rule.key == Key::Global => String::new(),
        _ => return Err(malformed("key must be a string that is not empty, or a number")),
    };
    // Some languages write every number with a fraction.
    let whole = |cost: Value| cost.as_f64().filter(|cost| *cost >= 1.0 && cost.fract() == 0.0).map(|cost| cost as u64);
    let cost = cost.map(|cost| whole(cost).ok_or_else(|| malformed("cost must be a whole number from 1")));
    Ok(Call { rule, key, cost: cost.transpose()? })
}
