//! A web server that answers what a test tells it to, byte for byte.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use crate::eventually;

type Answer = Box<dyn FnMut(&str) -> String + Send>;

pub struct Web {
    pub address: SocketAddr,
    listener: TcpListener,
    state: Arc<Mutex<(Answer, Vec<String>)>>,
}

/// `status` may go on with headers.
pub fn response(status: &str, body: &str) -> String {
    format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len())
}

impl Web {
    pub fn start(address: &str, body: &str) -> Self {
        let (listener, first) = (TcpListener::bind(address).unwrap(), response("200 OK", body));
        let state = Arc::new(Mutex::new((Box::new(move |_: &str| first.clone()) as Answer, Vec::new())));
        let (accepting, shared) = (listener.try_clone().unwrap(), state.clone());
        let serve = move |mut stream: TcpStream| {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let request = Vec::from_iter(lines).join("\n");
            let mut state = shared.lock().unwrap();
            let answer = state.0(&request);
            state.1.push(request);
            drop(state);
            let _ = stream.write_all(answer.as_bytes());
            // An empty answer is a server that hangs.
            if answer.is_empty() {
                std::thread::spawn(move || std::io::copy(&mut stream, &mut std::io::sink()));
            }
        };
        std::thread::spawn(move || accepting.incoming().map_while(Result::ok).for_each(serve));
        Self { address: listener.local_addr().unwrap(), listener, state }
    }

    pub fn answer_with(&self, answer: impl FnMut(&str) -> String + Send + 'static) {
        self.state.lock().unwrap().0 = Box::new(answer);
    }

    pub fn answer(&self, response: String) {
        self.answer_with(move |_| response.clone());
    }

    /// The head of each so far.
    pub fn requests(&self) -> Vec<String> {
        self.state.lock().unwrap().1.clone()
    }

    #[track_caller]
    pub fn await_requests(&self, more: usize) {
        let before = self.requests().len();
        eventually("the server is asked", || self.requests().len() >= before + more);
    }
}

impl Drop for Web {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}
