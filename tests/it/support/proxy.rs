//! The part that every test proxy has: it pairs each client with a connection to the server.

use std::io;
use std::net::TcpListener;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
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

/// Passes each run of bytes through `each`, which may change it or hold it up. `each` is told if it is from the client.
pub async fn filter<F: Future<Output = Vec<u8>>>(
    client: TcpStream,
    server: TcpStream,
    each: impl Fn(bool, Vec<u8>) -> F,
) -> io::Result<()> {
    let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
    let each = &each;
    let pump = |is_client, mut from: OwnedReadHalf, mut to: OwnedWriteHalf| async move {
        loop {
            let mut bytes = Vec::with_capacity(1 << 16);
            if from.read_buf(&mut bytes).await? == 0 {
                return Ok(());
            }
            to.write_all(&each(is_client, bytes).await).await?;
        }
    };
    // What a client has sent still arrives after it has gone.
    let (sent, _) = tokio::join!(pump(true, from_client, to_server), pump(false, from_server, to_client));
    sent
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}
