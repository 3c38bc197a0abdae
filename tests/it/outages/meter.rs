//! A proxy before PostgreSQL that counts what is read from its log.

use std::io;
use std::sync::Arc;

use bytes::BufMut;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::support::postgres::Database;
use crate::support::proxy::{Proxy, listener};

const COPY_BOTH_RESPONSE: u8 = b'W';
const COPY_DATA: u8 = b'd';

/// A stream never goes back, so with only one no byte is read twice.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reads {
    pub streams: usize,
    pub bytes: usize,
}

pub struct Meter {
    /// The source URI that leads through it.
    pub uri: String,
    reads: Arc<Mutex<Reads>>,
    _proxy: Proxy,
}

impl Meter {
    pub fn before(database: &Database) -> Self {
        let reads = Arc::<Mutex<Reads>>::default();
        let counted = reads.clone();
        let proxy =
            Proxy::start(listener(), database.address(), move |client, server| relay(counted.clone(), client, server));
        Self {
            uri: database.uri().replace(database.address(), &proxy.address) + "?sslmode=disable",
            reads,
            _proxy: proxy,
        }
    }

    pub fn reads(&self) -> Reads {
        *self.reads.lock()
    }
}

async fn relay(reads: Arc<Mutex<Reads>>, mut client: TcpStream, mut server: TcpStream) -> io::Result<()> {
    let ((mut from_client, mut to_client), (from_server, mut to_server)) = (client.split(), server.split());
    let responses = async {
        let mut from_server = BufReader::new(from_server);
        loop {
            let (kind, length) = (from_server.read_u8().await?, from_server.read_u32().await?);
            let mut message = vec![0; 1 + length as usize];
            (&mut message[..]).put_u8(kind);
            (&mut message[1..]).put_u32(length);
            from_server.read_exact(&mut message[5..]).await?;
            match kind {
                COPY_BOTH_RESPONSE => reads.lock().streams += 1,
                COPY_DATA => reads.lock().bytes += message.len(),
                _ => {}
            }
            to_client.write_all(&message).await?;
        }
    };
    tokio::select! {
        ended = tokio::io::copy(&mut from_client, &mut to_server) => ended.map(drop),
        ended = responses => ended,
    }
}
