//! Serves the metrics to Prometheus.

use std::{convert::Infallible, time::Duration};

use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode, body::Bytes, header::CONTENT_TYPE, server::conn::http1, service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::encoding::prometheus_text;
use tokio::net::TcpListener;

use super::{
    connections::Connections,
    metrics::{Metrics, render},
};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:9715";
const TIMEOUT: Duration = Duration::from_secs(5);

/// `snapshot` may block.
pub async fn serve<M: Metrics>(
    listener: TcpListener,
    snapshot: impl Fn() -> anyhow::Result<M> + Clone + Send + Sync + 'static,
) {
    let mut connections = Connections::default();
    loop {
        let snapshot = snapshot.clone();
        let serve = |(stream, _)| async move {
            let service = service_fn(|request| answer(request, snapshot.clone()));
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).keep_alive(false).max_buf_size(16 * 1024);
            let _ = tokio::time::timeout(4 * TIMEOUT, server.serve_connection(TokioIo::new(stream), service)).await;
        };
        connections.admit(listener.accept().await.map(serve)).await;
    }
}

async fn answer<B, M: Metrics>(
    request: Request<B>,
    snapshot: impl Fn() -> anyhow::Result<M> + Send + 'static,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => {
            match tokio::task::spawn_blocking(move || render(snapshot()?))
                .await
                .unwrap_or_else(|panic| Err(panic.into()))
            {
                Ok(text) => (StatusCode::OK, text),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")),
            }
        }
        _ => (StatusCode::NOT_FOUND, "The metrics are at GET /metrics\n".into()),
    };
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, hyper::header::HeaderValue::from_static(prometheus_text::CONTENT_TYPE));
    Ok(response)
}
