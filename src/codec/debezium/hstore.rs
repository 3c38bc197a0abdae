//! An `hstore` as Debezium writes it.

use crate::codec::scalar::Put;

/// `"k"=>"v", "n"=>NULL` as a string that holds a JSON object.
pub(super) fn write(out: &mut Vec<u8>, text: &str) -> Option<()> {
    let mut rest = text.as_bytes();
    out.raw("\"{");
    while !rest.is_empty() {
        rest = write_string(out, rest)?.strip_prefix(b"=>")?;
        out.push(b':');
        rest = match rest.strip_prefix(b"NULL") {
            Some(rest) => {
                out.raw("null");
                rest
            }
            None => write_string(out, rest)?,
        };
        out.push(b',');
        rest = rest.strip_prefix(b", ").unwrap_or(rest);
    }
    out.close(b'}').push(b'"');
    Some(())
}

/// Copies one quoted string, escaped once for the object and again for the string around it. Gives what follows.
fn write_string<'t>(out: &mut Vec<u8>, text: &'t [u8]) -> Option<&'t [u8]> {
    let mut bytes = text.strip_prefix(b"\"")?.iter();
    out.raw(r#"\""#);
    loop {
        match *bytes.next()? {
            b'"' => break,
            b'\\' => out.raw(r"\\").escaped(&[*bytes.next().filter(|byte| matches!(byte, b'"' | b'\\'))?]),
            control @ ..0x20 => out.raw("\\").escaped(&[control]),
            byte => out.raw([byte]),
        };
    }
    out.raw(r#"\""#);
    Some(bytes.as_slice())
}
