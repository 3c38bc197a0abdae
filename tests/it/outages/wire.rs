//! The little of Kafka's protocol that the tests speak themselves, where a client's retries would blur the timing.

use std::io;

use bytes::{Buf, BufMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub const PRODUCE: i16 = 0;
const LIST_OFFSETS: i16 = 2;
const INIT_PRODUCER_ID: i16 = 22;
const END_TXN: i16 = 26;

/// A request or a response, with its length in front.
pub async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = stream.read_u32().await?;
    let mut frame = vec![0; 4 + length as usize];
    frame[..4].copy_from_slice(&length.to_be_bytes());
    stream.read_exact(&mut frame[4..]).await?;
    Ok(frame)
}

/// The number that pairs a response with its request.
pub fn answered(response: &[u8]) -> i32 {
    (&response[4..]).get_i32()
}

/// What the start of a request says.
pub struct Request {
    pub api: i16,
    pub number: i32,
    pub client: String,
    /// The transactional id whose transaction it ends, if it does.
    pub ends: Option<String>,
}

impl Request {
    pub fn parse(frame: &[u8]) -> Self {
        let mut rest = &frame[4..];
        let (api, version, number, client) = (rest.get_i16(), rest.get_i16(), rest.get_i32(), get_string(&mut rest));
        assert!(api != END_TXN || version < 3, "EndTxn {version} has another layout");
        Self { api, number, client, ends: (api == END_TXN).then(|| get_string(&mut rest)) }
    }
}

fn get_string(bytes: &mut &[u8]) -> String {
    let length = usize::try_from(bytes.get_i16()).unwrap_or(0);
    String::from_utf8(bytes.copy_to_bytes(length).into()).unwrap()
}

fn put_string(bytes: &mut Vec<u8>, text: &str) {
    bytes.put_u16(text.len().try_into().unwrap());
    bytes.put_slice(text.as_bytes());
}

/// Sends version 1 of a request on a new connection. Gives the response's body.
async fn ask(broker: &str, api: i16, body: impl FnOnce(&mut Vec<u8>)) -> Option<Vec<u8>> {
    let mut request = Vec::new();
    request.put_i16(api);
    request.put_i16(1);
    request.put_i32(0);
    put_string(&mut request, "test");
    body(&mut request);
    let mut stream = TcpStream::connect(broker).await.ok()?;
    stream.write_all(&[&u32::try_from(request.len()).unwrap().to_be_bytes(), &*request].concat()).await.ok()?;
    Some(read_frame(&mut stream).await.ok()?.split_off(8))
}

/// The end of a partition, committed or not. None unless the broker serves it.
pub async fn end_offset(broker: &str, topic: &str, partition: i32) -> Option<i64> {
    let (no_replica, latest) = (-1, -1);
    let response = ask(broker, LIST_OFFSETS, |body| {
        body.put_i32(no_replica);
        body.put_i32(1);
        put_string(body, topic);
        body.put_i32(1);
        body.put_i32(partition);
        body.put_i64(latest);
    });
    let response = response.await?;
    let mut rest = &response[response.len() - 18..];
    let (error, _time, offset) = (rest.get_i16(), rest.get_i64(), rest.get_i64());
    (error == 0).then_some(offset)
}

/// Claims a transactional id, which fences its producer. False if the coordinator is not ready, or must abort first.
pub async fn claim(broker: &str, transactional_id: &str) -> bool {
    let response = ask(broker, INIT_PRODUCER_ID, |body| {
        put_string(body, transactional_id);
        body.put_i32(60_000);
    });
    response.await.is_some_and(|response| (&response[4..]).get_i16() == 0)
}
