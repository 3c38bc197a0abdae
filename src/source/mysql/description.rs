//! What a copy needs to know of a table beyond its columns: its size, its indexes and counter, and the order of its key.

use super::catalog;
use super::catalog::its;
use super::server::Server;
use crate::change::{Column, Index, Table, TableName, Type};
use crate::client::mysql::{Record, partitioning, quote_name, quote_table};
use crate::error::{Error, ErrorKind, Result};
use crate::source::scan::{Order, SortColumn};

pub struct Size {
    pub rows: u64,
    pub bytes: u64,
    next: u64,
    engine: String,
    has_snapshots: bool,
}

pub async fn size(server: &Server, name: &TableName) -> Result<Size> {
    // MySQL would give figures up to a day old.
    let query = format!(
        "SET autocommit = 1 /*!80000 , information_schema_stats_expiry = 0 */;
         SELECT TABLE_ROWS, DATA_LENGTH, AUTO_INCREMENT, t.ENGINE, TRANSACTIONS FROM information_schema.TABLES t
         LEFT JOIN information_schema.ENGINES e ON e.ENGINE = t.ENGINE WHERE {}",
        its(name)
    );
    let row = server.one(&query).await?;
    let [rows, bytes, next] = [0, 1, 2].map(|index| row.number(index).unwrap_or(0));
    Ok(Size { rows, bytes, next, engine: row.text(3).to_owned(), has_snapshots: row.text(4) == "YES" })
}

impl Size {
    /// Fails if its rows cannot be read as they were at one moment.
    pub fn check(&self, name: &TableName) -> Result<()> {
        let cause = format!("{name} is a {} table, which has no snapshots to copy from", self.engine);
        let remedy = format!("ALTER TABLE {} ENGINE = InnoDB, or use --snapshot never", quote_table(name));
        if self.has_snapshots { Ok(()) } else { Err(Error::new(ErrorKind::Prerequisite, cause, remedy)) }
    }
}

/// Each column of each index, in order.
async fn index_columns(server: &Server, name: &TableName) -> Result<Vec<Record>> {
    let query = format!(
        "SELECT INDEX_NAME, COLUMN_NAME, NON_UNIQUE, SUB_PART, COLLATION, INDEX_TYPE /*!80013 , EXPRESSION */
         FROM information_schema.STATISTICS WHERE {} ORDER BY INDEX_NAME, SEQ_IN_INDEX",
        its(name)
    );
    server.rows(&query).await
}

fn index(parts: &[Record]) -> Index {
    let (name, is_unique, kind) = (parts[0].text(0), parts[0].text(2) == "0", parts[0].text(5));
    let is_special = ["FULLTEXT", "SPATIAL"].contains(&kind);
    let part = |part: &Record| {
        let length = part.number::<u32>(3).filter(|_| !is_special).map(|it| format!("({it})")).unwrap_or_default();
        let what = match part.text(1) {
            "" => format!("({})", part.text(6).replace("\\'", "'")),
            column => quote_name(column) + &length,
        };
        what + if part.text(4) == "D" { " DESC" } else { "" }
    };
    let prefix = if is_special { kind } else { if is_unique { "UNIQUE" } else { "" } };
    Index {
        name: name.to_owned(),
        is_unique,
        columns: parts.iter().map(|part| part.text(1).to_owned()).filter(|it| !it.is_empty()).collect(),
        is_plain: !is_special && parts.iter().all(|part| !part.text(1).is_empty() && part.text(3).is_empty()),
        definition: format!(
            "{prefix} INDEX {} ({})",
            quote_name(name),
            Vec::from_iter(parts.iter().map(part)).join(",")
        ),
    }
}

/// The layout with its indexes and counter. None if there is no such table.
pub async fn complete(server: &Server, name: &TableName) -> Result<Option<Table>> {
    let Some(mut table) = catalog::layout(server, name).await? else { return Ok(None) };
    table.indexes = index_columns(server, name).await?.chunk_by(|a, b| a.text(0) == b.text(0)).map(index).collect();
    let options = server
        .one(&format!("SELECT TABLE_COLLATION, CREATE_OPTIONS FROM information_schema.TABLES WHERE {}", its(name)))
        .await?;
    table.collation = Some(options.text(0).to_owned()).filter(|it| !it.is_empty());
    if options.text(1).contains("partitioned") {
        let definition = server.with_sql(async |sql| sql.definition(name).await).await?;
        table.partitioning = partitioning(&definition).map(str::to_owned);
    }
    let counted = format!(
        "SELECT COLUMN_NAME FROM information_schema.COLUMNS WHERE {} AND EXTRA LIKE '%auto_increment%'",
        its(name)
    );
    if let Some(column) = server.rows(&counted).await?.pop() {
        table.counters.push((column.text(0).to_owned(), size(server, name).await?.next));
    }
    Ok(Some(table))
}

/// None unless an index has the rows in the order of the key, and a literal compares as each of its columns sorts.
pub async fn order(server: &Server, table: &Table) -> Result<Option<Order>> {
    let (parts, key) = (index_columns(server, &table.name).await?, || table.key_in_order().map(|(_, column)| column));
    let is_key = |index: &[Record]| {
        index.iter().all(|part| part.text(3).is_empty() && part.text(4) == "A")
            && index.iter().map(|part| part.text(1)).eq(key().map(|column| &*column.name))
    };
    let sortable = |column: &Column| {
        let cast = match (&column.ty, &column.declared.collation) {
            (Type::Text, Some(collation)) => {
                let lossless = ["utf8", "utf8mb3", "utf8mb4", "utf16", "utf32", "ucs2", "latin1", "ascii"];
                let charset = collation.split('_').next().filter(|it| lossless.contains(it))?;
                ("CONVERT(".to_owned(), format!(" USING {charset}) COLLATE {}", quote_name(collation)))
            }
            (Type::Uuid, _) => ("CAST(".to_owned(), " AS UUID)".to_owned()),
            (Type::Int16 | Type::Int32 | Type::Int64 | Type::UInt64 | Type::Decimal { .. } | Type::Bytes, _)
            | (Type::Date | Type::Timestamp { .. } | Type::TimestampTz, _) => Default::default(),
            _ => return None,
        };
        Some(SortColumn { name: column.name.clone(), quoted: quote_name(&column.name), cast, operators: None })
    };
    let columns = key().map(sortable).collect::<Option<_>>();
    let is_indexed = parts.chunk_by(|a, b| a.text(0) == b.text(0)).any(is_key);
    let described = server.rows(&format!("SHOW COLUMNS FROM {}", quote_table(&table.name))).await?;
    let edition = crc32fast::hash(
        Vec::from_iter(described.iter().flat_map(|column| [column.text(0), column.text(1)])).join(",").as_bytes(),
    )
    .into();
    Ok(columns.filter(|_| is_indexed).map(|columns| Order { is_postgres: false, columns, edition }))
}
