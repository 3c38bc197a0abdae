//! Kafka Connect's schemas, byte for byte as its JSON converter writes them.

use super::geometry::Figure;
use super::logical::{Logical, Unit};
use crate::codec::scalar::Put;

/// A schema, which may be that of a struct's field.
#[derive(Clone, Default)]
pub(super) struct Schema {
    ty: &'static str,
    /// What a struct, an array or a map is made of, behind a comma.
    parts: Vec<u8>,
    is_required: bool,
    name: Option<String>,
    version: Option<u8>,
    doc: Option<&'static str>,
    parameters: Vec<(&'static str, String)>,
    /// As JSON.
    default: Option<Vec<u8>>,
}

/// What an envelope has: the fields of Tidemill's own, and whose `source` block.
#[derive(Clone, Copy, Default)]
pub(super) struct Additions {
    pub commit_ts: bool,
    pub exact: bool,
    pub stub_marks: bool,
    pub is_mysql: bool,
}

impl Schema {
    /// An optional value of a primitive type.
    pub fn plain(ty: &'static str) -> Self {
        Self { ty, ..Self::default() }
    }

    pub fn structure<'n>(fields: impl IntoIterator<Item = (&'n str, Self)>) -> Self {
        let mut parts = br#","fields":["#.to_vec();
        for (name, field) in fields {
            field.open(&mut parts).raw(r#","field":"#).string(name).raw("},");
        }
        parts.close(b']');
        Self { parts, ..Self::plain("struct") }
    }

    fn part(mut self, role: &str, part: &Self) -> Self {
        part.write(self.parts.raw(",").string(role).raw(":"));
        self
    }

    fn map(values: &Self) -> Self {
        Self::plain("map").part("keys", &required("string")).part("values", values)
    }

    pub fn required(self) -> Self {
        Self { is_required: true, ..self }
    }

    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    pub fn with_default(self, default: Option<Vec<u8>>) -> Self {
        Self { default, ..self }
    }

    fn version(self, version: u8) -> Self {
        Self { version: Some(version), ..self }
    }

    /// One of Debezium's logical types.
    fn logical(self, name: &str) -> Self {
        self.named(format!("io.debezium.{name}")).version(1)
    }

    fn doc(self, doc: &'static str) -> Self {
        Self { doc: Some(doc), ..self }
    }

    fn parameter(mut self, name: &'static str, value: Option<impl ToString>) -> Self {
        self.parameters.extend(value.map(|value| (name, value.to_string())));
        self
    }

    pub fn of(logical: &Logical) -> Self {
        let plain = Self::plain;
        match logical {
            Logical::Bool | Logical::Bit => plain("boolean"),
            Logical::Int8 => plain("int8"),
            Logical::Int16 => plain("int16"),
            Logical::Int32 => plain("int32"),
            Logical::Int64 => plain("int64"),
            Logical::Year => plain("int32").logical("time.Year"),
            Logical::Float32 => plain("float"),
            Logical::Float64 => plain("double"),
            Logical::Decimal { scale, precision } => {
                let decimal = plain("bytes").named("org.apache.kafka.connect.data.Decimal").version(1);
                decimal.parameter("scale", Some(scale)).parameter("connect.decimal.precision", *precision)
            }
            Logical::VariableDecimal { .. } => {
                let decimal = Self::structure([("scale", required("int32")), ("value", required("bytes"))]);
                decimal.logical("data.VariableScaleDecimal").doc("Variable scaled decimal")
            }
            Logical::Text(None) => plain("string"),
            Logical::Text(Some(name)) => plain("string").logical(name),
            Logical::Uuid => plain("string").logical("data.Uuid"),
            Logical::Enum(labels) => plain("string").logical("data.Enum").parameter("allowed", Some(labels)),
            Logical::EnumSet(labels) => plain("string").logical("data.EnumSet").parameter("allowed", Some(labels)),
            Logical::Hstore => plain("string").logical("data.Json"),
            Logical::Bytes => plain("bytes"),
            Logical::Bits { length, .. } => plain("bytes").logical("data.Bits").parameter("length", Some(length)),
            Logical::Date => plain("int32").logical("time.Date"),
            Logical::Time(Unit::Millis) => plain("int32").logical("time.Time"),
            Logical::Time(Unit::Micros) => plain("int64").logical("time.MicroTime"),
            Logical::Timestamp(Unit::Millis) => plain("int64").logical("time.Timestamp"),
            Logical::Timestamp(Unit::Micros) => plain("int64").logical("time.MicroTimestamp"),
            Logical::ZonedTime => plain("string").logical("time.ZonedTime"),
            Logical::ZonedTimestamp { .. } => plain("string").logical("time.ZonedTimestamp"),
            Logical::Duration => plain("int64").logical("time.MicroDuration"),
            Logical::Figure(figure) => Self::of_figure(*figure),
            Logical::Spatial { is_point: true } => Self::of_figure(Figure::Point),
            Logical::Spatial { is_point: false } => Self::of_figure(Figure::Polygon),
            Logical::Array(element) => plain("array").part("items", &Self::of(element)),
            Logical::Record(fields) => Self::structure(fields.iter().map(|(name, field)| (&**name, Self::of(field)))),
        }
    }

    fn of_figure(figure: Figure) -> Self {
        let (number, srid) = (|name| (name, required("double")), ("srid", Self::plain("int32")));
        match figure {
            Figure::Point => Self::structure([number("x"), number("y"), ("wkb", Self::plain("bytes")), srid])
                .logical("data.geometry.Point")
                .doc("Geometry (POINT)"),
            Figure::Circle => {
                Self::structure([("center", Self::of_figure(Figure::Point).required()), number("radius")])
                    .logical("data.geometry.Circle")
                    .doc("Geometry (CIRCLE)")
            }
            Figure::Line => {
                Self::structure(["a", "b", "c"].map(number)).logical("data.geometry.Line").doc("Geometry (LINE)")
            }
            Figure::Segment | Figure::Box | Figure::Path | Figure::Polygon => {
                let fields = [("wkb", required("bytes")), srid, ("extensions", Self::map(&required("string")))];
                Self::structure(fields).logical("data.geometry.Geometry").version(2).doc("Geometry")
            }
        }
    }

    /// `stem` is what the names of a table's schemas start with.
    pub fn envelope(stem: &str, [before, after]: [Self; 2], additions: Additions) -> Self {
        let plain = Self::plain;
        let order = [("total_order", required("int64")), ("data_collection_order", required("int64"))];
        let transaction = Self::structure([("id", required("string"))].into_iter().chain(order));
        let mut fields = vec![
            ("before", before.named(format!("{stem}.Value"))),
            ("after", after.named(format!("{stem}.Value"))),
            ("source", Self::source(additions)),
            ("transaction", transaction.named("event.block").version(1)),
            ("op", required("string")),
        ];
        fields.extend(["ts_ms", "ts_us", "ts_ns"].map(|name| (name, plain("int64"))));
        if additions.exact {
            fields.push(("exact", Self::map(&Self::map(&required("string")))));
        }
        if additions.stub_marks {
            fields.extend([("key_only", required("boolean")), ("claim_check_location", plain("string"))]);
        }
        Self::structure(fields).required().named(format!("{stem}.Envelope")).version(2)
    }

    fn source(additions: Additions) -> Self {
        let plain = Self::plain;
        let phases = "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental";
        let fields = [
            ("version", required("string")),
            ("connector", required("string")),
            ("name", required("string")),
            ("ts_ms", required("int64")),
            ("snapshot", Self::of(&Logical::Enum(phases.into())).with_default(Some(br#""false""#.into()))),
            ("db", required("string")),
            ("sequence", plain("string")),
            ("ts_us", plain("int64")),
            ("ts_ns", plain("int64")),
        ];
        let mysql = [
            ("table", plain("string")),
            ("server_id", required("int64")),
            ("gtid", plain("string")),
            ("file", required("string")),
            ("pos", required("int64")),
            ("row", required("int32")),
            ("thread", plain("int64")),
            ("query", plain("string")),
        ];
        let postgres = [
            ("schema", required("string")),
            ("table", required("string")),
            ("txId", plain("int64")),
            ("lsn", plain("int64")),
            ("xmin", plain("int64")),
            ("origin", plain("string")),
            ("origin_lsn", plain("int64")),
        ];
        let commit_ts = additions.commit_ts.then(|| ("commit_ts", required("int64")));
        let (own, name) = match additions.is_mysql {
            true => (mysql.to_vec(), "connector.mysql.Source"),
            false => (postgres.to_vec(), "connector.postgresql.Source"),
        };
        Self::structure(fields.into_iter().chain(own).chain(commit_ts)).required().logical(name)
    }

    /// The start of a message, up to its payload.
    pub fn head(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.write(out.raw(r#"{"schema":"#)).raw(r#","payload":"#);
        out
    }

    fn write<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        self.open(out).raw("}")
    }

    /// All but the closing brace.
    fn open<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        out.raw(r#"{"type":"#).string(self.ty).raw(&self.parts);
        out.raw(r#","optional":"#).raw(if self.is_required { "false" } else { "true" });
        if let Some(name) = &self.name {
            out.raw(r#","name":"#).string(name);
        }
        if let Some(version) = self.version {
            out.raw(r#","version":"#).int(version);
        }
        if let Some(doc) = self.doc {
            out.raw(r#","doc":"#).string(doc);
        }
        if !self.parameters.is_empty() {
            out.raw(r#","parameters":{"#);
            for (name, value) in &self.parameters {
                out.string(name).raw(":").string(value).push(b',');
            }
            out.close(b'}');
        }
        if let Some(default) = &self.default {
            out.raw(r#","default":"#).raw(default);
        }
        out
    }
}

pub(super) fn required(ty: &'static str) -> Schema {
    Schema::plain(ty).required()
}
