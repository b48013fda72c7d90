//! `vramcap serve`: metrics and health over HTTP.

use std::net::TcpListener;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::{Method, Response, StatusCode, Uri};
use vramcap_core::units::printable;

use crate::flags::SettingFlags;
use crate::monitor::health::Rule;
use crate::monitor::listing::{Reader, Whose};
use crate::monitor::{self, Whereabouts, http, metrics};
use crate::stderr::say;

const PLAIN_TEXT: &str = "text/plain; charset=utf-8";
const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Serve Prometheus metrics at /metrics, and health at /healthz?group=NAME
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap serve
  vramcap serve --listen 0.0.0.0:9479 --window 5m
  curl 'http://127.0.0.1:9479/healthz?group=triton'

It only reads, and has no authentication and no TLS.")]
pub struct Serve {
    /// The host and port to listen on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9479")]
    listen: String,
    #[command(flatten)]
    whose: Whose,
    #[command(flatten)]
    settings: SettingFlags<Whereabouts>,
    #[command(flatten)]
    rule: Rule,
}

impl Serve {
    pub fn execute(self) -> Result<ExitCode> {
        let pages = Pages(Reader::new(
            self.settings.load()?,
            self.whose.all_users,
            self.rule,
        )?);
        let address = &self.listen;
        let is_port = |port: &str| port.parse::<u16>().is_ok();
        ensure!(
            address
                .rsplit_once(':')
                .is_some_and(|(host, port)| !host.is_empty() && is_port(port)),
            "invalid --listen {address:?}: expected a host and a port, such as 127.0.0.1:9479"
        );
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address:?}"))?;
        // A container's first process gets only the signals that it handles.
        for signal in [libc::SIGINT, libc::SIGTERM] {
            signal_hook::flag::register_conditional_shutdown(signal, 0, Arc::new(true.into()))?;
        }
        say(format_args!(
            "listening on http://{}",
            listener.local_addr()?
        ));
        match http::serve(
            listener,
            Arc::new(move |method, uri| pages.answer(method, uri)),
        )? {}
    }
}

struct Pages(Reader);

impl Pages {
    fn answer(&self, method: &Method, uri: &Uri) -> Response<String> {
        if ![Method::GET, Method::HEAD].contains(method) {
            let mut refusal = line(StatusCode::METHOD_NOT_ALLOWED, "use GET or HEAD");
            refusal
                .headers_mut()
                .insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return refusal;
        }
        let answered = match uri.path() {
            "/metrics" => self.metrics(),
            "/healthz" => match group_in(uri.query().unwrap_or_default()) {
                Ok(only) => self.health(only.as_deref()),
                Err(error) => Ok(line(StatusCode::BAD_REQUEST, error)),
            },
            _ => Ok(line(
                StatusCode::NOT_FOUND,
                "vramcap serves /metrics and /healthz?group=NAME",
            )),
        };
        answered.unwrap_or_else(|error| line(StatusCode::SERVICE_UNAVAILABLE, error))
    }

    fn metrics(&self) -> Result<Response<String>> {
        Ok(response(
            StatusCode::OK,
            PROMETHEUS_TEXT,
            metrics::render(&self.0.look(None)?, self.0.all_users)?,
        ))
    }

    fn health(&self, only: Option<&str>) -> Result<Response<String>> {
        let (mut lines, is_healthy) = self.0.look(only)?.health();
        let status = if is_healthy {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        };
        if lines.is_empty() {
            lines.push("no groups".into());
        }
        Ok(response(status, PLAIN_TEXT, lines.join("\n") + "\n"))
    }
}

/// A mistyped query is refused, or the probe would pass with its group gone.
fn group_in(query: &str) -> Result<Option<String>> {
    let mut group = None;
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        ensure!(
            key == "group" && group.is_none(),
            "unexpected {key:?}: the query is group=NAME"
        );
        group = Some(monitor::check_name(&value)?.to_owned());
    }
    Ok(group)
}

fn line(status: StatusCode, text: impl ToString) -> Response<String> {
    response(status, PLAIN_TEXT, printable(&text.to_string()) + "\n")
}

fn response(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
