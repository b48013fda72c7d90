//! An HTTP server that no client can stall: each connection gets one request, a bounded buffer and
//! a deadline, and the oldest makes way when there are too many.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::ready;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_CONNECTIONS: u64 = 256;
/// Kept for the runtime, and for opening groups: a healthy one must never look unreadable.
const SPARE_DESCRIPTORS: u64 = 24;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

type Handler = dyn Fn(&Method, &Uri) -> Response<String> + Send + Sync;

/// Answers requests until the process ends.
pub fn serve(listener: std::net::TcpListener, handler: Arc<Handler>) -> io::Result<Infallible> {
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        let most = most_connections();
        let mut connections = VecDeque::<JoinHandle<()>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                continue;
            };
            connections.retain(|connection| !connection.is_finished());
            if connections.len() >= most
                && let Some(oldest) = connections.pop_front()
            {
                oldest.abort();
                let _ = oldest.await;
            }
            connections.push_back(tokio::spawn(answer(stream, handler.clone())));
            // A request that is already here is answered before a crowd can push it out.
            tokio::task::yield_now().await;
        }
    })
}

async fn answer(stream: TcpStream, handler: Arc<Handler>) {
    let service = service_fn(|request: Request<_>| {
        ready(Ok::<_, Infallible>(handler(
            request.method(),
            request.uri(),
        )))
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // Whatever went wrong was the client's doing, and hyper has told it so.
    let _ = tokio::time::timeout(DEADLINE, connection).await;
}

fn most_connections() -> usize {
    let mut files = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: `files` is valid for writing.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut files) };
    let room = files.rlim_cur.saturating_sub(SPARE_DESCRIPTORS);
    room.clamp(1, MAX_CONNECTIONS) as usize
}
