//! What a type OID means: the [`Type`] that sinks see, and the [`Shape`] that reads its text.
//!
//! The log names a type only by its OID, so this is today's catalog. A type that has gone, or a composite that has
//! lost a field since the row was written, is read as text.

use std::collections::{BTreeSet, HashMap};

use serde::Deserialize;

use super::pgoutput::Attribute;
use super::value::Shape;
use crate::change::{Column, Declared, Type};
use crate::client::postgres::fault::Outcome;
use crate::client::postgres::wire::{Connection, array};

/// Deeper nesting is read as text, which bounds recursion here and in every reader of a value.
const MAX_DEPTH: usize = 16;

/// The wanted types and all that they are made of.
const DEFINITIONS: &str = "
    WITH RECURSIVE wanted(oid) AS (
        SELECT unnest($1::oid[])
        UNION
        SELECT part.oid FROM wanted JOIN pg_type t USING (oid), LATERAL (
            VALUES (t.typbasetype), (t.typelem)
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
        ) part(oid))
    SELECT oid::int8 AS id, typname AS name, typtype AS kind, typcategory AS category, ascii(typdelim::text) AS delimiter,
           typbasetype::int8 AS base, typtypmod AS base_modifier,
           CASE WHEN typoutput = 'array_out'::regproc THEN typelem::int8 END AS element,
           ARRAY(SELECT json_build_object('name', attname, 'type_id', atttypid::int8, 'modifier', atttypmod)
                 FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
                 ORDER BY attnum) AS fields,
           ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = wanted.oid ORDER BY enumsortorder) AS labels,
           (SELECT xmin::text::int8 FROM pg_attribute
            WHERE attrelid = typrelid AND attisdropped AND age(xmin) >= 0 AND age(xmin) < age(nullif($2, '')::xid)
            ORDER BY age(xmin) LIMIT 1) AS altered_by
    FROM wanted JOIN pg_type USING (oid)";

#[derive(Deserialize)]
struct Definition {
    id: u32,
    name: String,
    kind: char,
    category: char,
    delimiter: u8,
    base: u32,
    base_modifier: i32,
    element: Option<u32>,
    fields: Vec<Attribute>,
    labels: Vec<String>,
    /// A transaction, later than the one being read, that dropped a field.
    altered_by: Option<u32>,
}

/// What a set of columns owes to composite types, which can be altered without any sign in the stream.
#[derive(Clone, Copy, Default)]
pub struct Composites {
    pub any: bool,
    /// One is read as text until the stream reaches this transaction.
    pub text_until: Option<u32>,
}

#[derive(Default)]
pub struct Types {
    known: HashMap<u32, Definition>,
    money_scale: u8,
}

impl Types {
    /// Describes the columns as transaction `xid` wrote them; as they are now without one.
    pub async fn describe(
        &mut self,
        sql: &mut Connection,
        attributes: &[Attribute],
        xid: Option<u32>,
    ) -> Outcome<(Vec<(Column, Shape)>, Composites)> {
        self.money_scale = sql.facts.money_scale;
        let describe = |types: &Self| {
            let mut composites = Composites::default();
            let columns = attributes.iter().map(|attribute| types.column(attribute, 0, &mut composites)).collect();
            (columns, composites)
        };
        if describe(self).1.any || attributes.iter().any(|attribute| !self.known.contains_key(&attribute.type_id)) {
            let wanted = array(attributes.iter().map(|attribute| attribute.type_id));
            let xid = xid.map(|xid| xid.to_string()).unwrap_or_default();
            let found: Vec<Definition> = sql.query(DEFINITIONS, &[&wanted, &xid]).await?;
            self.known.extend(found.into_iter().map(|definition| (definition.id, definition)));
        }
        Ok(describe(self))
    }

    fn column(&self, attribute: &Attribute, depth: usize, composites: &mut Composites) -> (Column, Shape) {
        let (ty, shape, source_type) = self.resolve(attribute.type_id, attribute.modifier, depth, composites);
        let type_id = u64::from(attribute.type_id) << 32 | u64::from(attribute.modifier.cast_unsigned());
        let declared = Declared { type_id, ..self.declared(attribute.type_id, attribute.modifier, depth) };
        (Column { source_type: source_type.to_owned(), declared, ..Column::new(&attribute.name, ty) }, shape)
    }

    /// Of an array, what holds for its elements.
    fn declared(&self, id: u32, modifier: i32, depth: usize) -> Declared {
        let Some(definition) = self.known.get(&id).filter(|_| depth < MAX_DEPTH) else { return Declared::default() };
        match (definition.kind, definition.element) {
            ('d', _) => {
                Declared { is_domain: true, ..self.declared(definition.base, definition.base_modifier, depth + 1) }
            }
            (_, Some(element)) => self.declared(element, modifier, depth + 1),
            _ => {
                let size = match &*definition.name {
                    "timestamptz" | "varbit" => modifier.try_into().ok(),
                    // Above a header of 4.
                    "varchar" | "bpchar" => (modifier - 4).try_into().ok(),
                    _ => None,
                };
                Declared { size, labels: definition.labels.clone(), ..Declared::default() }
            }
        }
    }

    fn resolve(&self, id: u32, modifier: i32, depth: usize, composites: &mut Composites) -> (Type, Shape, &str) {
        let Some(definition) = self.known.get(&id).filter(|_| depth < MAX_DEPTH) else {
            return (Type::Other, Shape::Text, "");
        };
        composites.any |= definition.kind == 'c';
        composites.text_until = composites.text_until.or(definition.altered_by);
        let (ty, shape) = match (definition.kind, definition.element) {
            ('d', _) => return self.resolve(definition.base, definition.base_modifier, depth + 1, composites),
            (_, Some(element)) => {
                let (ty, shape, _) = self.resolve(element, modifier, depth + 1, composites);
                let delimiter = self.known.get(&element).map_or(b',', |element| element.delimiter);
                (Type::Array(Box::new(ty)), Shape::Array { element: Box::new(shape), delimiter })
            }
            ('c', _) if definition.altered_by.is_none() => {
                let fields = definition.fields.iter().map(|field| self.column(field, depth + 1, composites));
                let (columns, shapes) = fields.map(|(column, shape)| (column.clone(), (column.name, shape))).unzip();
                (Type::Record(columns), Shape::Record(shapes))
            }
            ('e', _) => {
                (Type::Enum, Shape::Label(BTreeSet::from_iter(definition.labels.clone()).into_iter().collect()))
            }
            _ if definition.category == 'S' => (Type::Text, Shape::Text),
            _ => self.built_in(id, modifier),
        };
        (ty, shape, &definition.name)
    }

    /// Built-in types have the same OIDs on every server.
    fn built_in(&self, id: u32, modifier: i32) -> (Type, Shape) {
        let precision = u8::try_from(modifier).unwrap_or(6);
        match id {
            16 => (Type::Bool, Shape::Bool),
            17 => (Type::Bytes, Shape::Bytes),
            // "char"
            18 => (Type::Text, Shape::Text),
            21 => (Type::Int16, Shape::Int),
            23 => (Type::Int32, Shape::Int),
            // int8, and the unsigned 32 bits of oid, xid and cid
            20 | 26 | 28 | 29 => (Type::Int64, Shape::Int),
            // xid8
            5069 => (Type::UInt64, Shape::UInt),
            114 | 3802 => (Type::Json, Shape::Json),
            700 => (Type::Float32, Shape::Float32),
            701 => (Type::Float64, Shape::Float64),
            790 => {
                let scale = self.money_scale;
                (Type::Decimal { precision: Some(19), scale: Some(scale.into()) }, Shape::Money { scale })
            }
            1082 => (Type::Date, Shape::Date),
            1083 => (Type::Time { precision }, Shape::Time),
            1114 => (Type::Timestamp { precision }, Shape::Timestamp),
            1184 => (Type::TimestampTz, Shape::TimestampTz),
            1186 => (Type::Interval, Shape::Interval),
            1266 => (Type::TimeTz, Shape::TimeTz),
            1560 => (Type::Bits { length: modifier.try_into().ok() }, Shape::Text),
            1562 => (Type::Bits { length: None }, Shape::Text),
            1700 => {
                // Above a header of 4: the precision in the high half, and the scale in 11 signed bits.
                let packed = (modifier >= 4).then(|| modifier - 4);
                let scale = packed.map(|packed| (((packed & 0x7ff) ^ 0x400) - 0x400) as i16);
                (Type::Decimal { precision: packed.map(|packed| (packed >> 16) as u16), scale }, Shape::Decimal)
            }
            2950 => (Type::Uuid, Shape::Text),
            _ => (Type::Other, Shape::Text),
        }
    }
}
