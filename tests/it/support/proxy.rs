//! The part that every test proxy has: it pairs each client with a connection to the server.

use std::io;
use std::net::TcpListener;

use tokio::net::TcpStream;
use tokio::task::{JoinHandle, JoinSet};

/// A listener on a free loopback port.
pub fn listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

/// Dropping it closes all its connections.
pub struct Proxy {
    /// `host:port`.
    pub address: String,
    task: JoinHandle<()>,
}

impl Proxy {
    /// `relay` gets the client and the server of each connection. While the server is down, clients are hung up on.
    pub fn start<F>(
        listener: TcpListener,
        server: &str,
        relay: impl Fn(TcpStream, TcpStream) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = io::Result<()>> + Send,
    {
        listener.set_nonblocking(true).unwrap();
        let (address, server) = (listener.local_addr().unwrap().to_string(), server.to_owned());
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (client, server, relay) = (listener.accept().await.unwrap().0, server.clone(), relay.clone());
                while connections.try_join_next().is_some() {}
                connections.spawn(async move {
                    let server = TcpStream::connect(server).await?;
                    client.set_nodelay(true)?;
                    server.set_nodelay(true)?;
                    relay(client, server).await
                });
            }
        });
        Self { address, task }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}
