//! Geometric types as Debezium writes them: by their numbers, or in well-known binary.

use super::logical::write_float;
use crate::codec::scalar::Put;

#[derive(Clone, Copy)]
pub(super) enum Figure {
    Point,
    Circle,
    Line,
    Segment,
    Box,
    Path,
    Polygon,
}

/// The geometry types of well-known binary.
const POINT: u32 = 1;
const LINE_STRING: u32 = 2;
const POLYGON: u32 = 3;

impl Figure {
    pub fn named(source_type: &str) -> Option<Self> {
        Some(match source_type {
            "point" => Self::Point,
            "circle" => Self::Circle,
            "line" => Self::Line,
            "lseg" => Self::Segment,
            "box" => Self::Box,
            "path" => Self::Path,
            "polygon" => Self::Polygon,
            _ => return None,
        })
    }

    /// None unless `text` has the finite numbers of such a figure.
    pub fn write(self, out: &mut Vec<u8>, text: &str) -> Option<()> {
        let numbers = text.split(|c| "()[]{}<>,".contains(c)).filter(|number| !number.is_empty());
        let numbers = numbers.map(|number| number.parse().ok().filter(|number: &f64| number.is_finite()));
        match (self, &numbers.collect::<Option<Vec<_>>>()?[..]) {
            (Self::Point, &[x, y]) => write_point(out, x, y),
            (Self::Circle, &[x, y, radius]) => {
                write_float(write_point(out.raw(r#"{"center":"#), x, y).raw(r#","radius":"#), radius).raw("}")
            }
            (Self::Line, &[a, b, c]) => {
                let named = [(r#"{"a":"#, a), (r#","b":"#, b), (r#","c":"#, c)];
                named.into_iter().fold(out, |out, (name, number)| write_float(out.raw(name), number)).raw("}")
            }
            (Self::Segment, ends) => write_geometry(out, LINE_STRING, ends, r#""lseg""#),
            (Self::Box, &[x1, y1, x2, y2]) => {
                write_geometry(out, POLYGON, &[x1, y1, x1, y2, x2, y2, x2, y1, x1, y1], r#""box""#)
            }
            (Self::Path, points) => {
                write_geometry(out, LINE_STRING, points, &format!(r#""path","closed":"{}""#, text.starts_with('(')))
            }
            (Self::Polygon, corners @ [x, y, ..]) => {
                write_geometry(out, POLYGON, &[corners, &[*x, *y]].concat(), r#""polygon""#)
            }
            _ => return None,
        };
        Some(())
    }
}

/// MySQL's geometry: the id of its reference system, and then well-known binary. Writes nothing if it is not that.
pub(super) fn write_spatial(out: &mut Vec<u8>, stored: &[u8], is_point: bool) -> Option<()> {
    let (srid, wkb) = stored.split_first_chunk()?;
    if is_point {
        let ([x, y], []) = wkb.get(5..)?.as_chunks() else { return None };
        let [x, y] = [x, y].map(|bytes| Some(f64::from_le_bytes(*bytes)).filter(|number| number.is_finite()));
        let (x, y) = x.zip(y)?;
        write_float(write_float(out.raw(r#"{"x":"#), x).raw(r#","y":"#), y).raw(",");
    } else {
        out.raw("{");
    }
    out.raw(r#""wkb":"#).base64(wkb).raw(r#","srid":"#);
    match i32::from_le_bytes(*srid) {
        0 => out.raw("null"),
        srid => out.int(srid),
    };
    out.raw(if is_point { "}" } else { r#","extensions":null}"# });
    Some(())
}

fn write_point(out: &mut Vec<u8>, x: f64, y: f64) -> &mut Vec<u8> {
    write_float(write_float(out.raw(r#"{"x":"#), x).raw(r#","y":"#), y);
    out.raw(r#","wkb":"#).base64(&well_known(&[POINT], &[x, y])).raw(r#","srid":null}"#)
}

fn write_geometry<'o>(out: &'o mut Vec<u8>, kind: u32, coordinates: &[f64], extensions: &str) -> &'o mut Vec<u8> {
    let points = (coordinates.len() / 2) as u32;
    let header = if kind == POLYGON { &[kind, 1, points][..] } else { &[kind, points] };
    out.raw(r#"{"wkb":"#).base64(&well_known(header, coordinates));
    out.raw(r#","srid":null,"extensions":{"type":"#).raw(extensions).raw("}}")
}

/// Little-endian, as its first byte says.
fn well_known(header: &[u32], coordinates: &[f64]) -> Vec<u8> {
    let header = header.iter().flat_map(|word| word.to_le_bytes());
    [1].into_iter().chain(header).chain(coordinates.iter().flat_map(|number| number.to_le_bytes())).collect()
}
