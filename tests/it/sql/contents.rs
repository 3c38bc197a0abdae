//! All that a database holds, in a form that is the same on either engine.

use std::collections::BTreeMap;

use super::Db;

/// By each table's name: the names of its columns, and then its rows, all in order.
pub type Contents = BTreeMap<String, Vec<Vec<String>>>;

fn canonical(text: &str, ty: &str) -> String {
    let text = text.strip_suffix("+00").unwrap_or(text);
    match ty {
        _ if text == "NULL" || ty.contains("char") || ty.contains("text") => text.to_owned(),
        "boolean" => u8::from(text == "t").to_string(),
        "json" | "jsonb" => text.parse::<serde_json::Value>().unwrap().to_string(),
        "double" | "double precision" => format!("{:e}", text.parse::<f64>().unwrap()),
        _ if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        _ => text.to_owned(),
    }
}

impl Db {
    /// Of the schemas whose names begin with `shop`.
    pub async fn contents(&self) -> Contents {
        let (mut session, mut tables, mut contents) =
            (self.connect().await, BTreeMap::<_, BTreeMap<_, _>>::new(), Contents::new());
        let columns = "SELECT table_schema, table_name, column_name, data_type FROM information_schema.columns WHERE table_schema LIKE 'shop%'";
        for row in session.rows(columns).await {
            tables.entry(format!("{}.{}", row[0], row[1])).or_default().insert(row[2].clone(), row[3].clone());
        }
        for (table, columns) in tables {
            let read = |(name, ty): (&String, &String)| {
                if ty == "bytea" { format!("convert_from({name}, 'UTF8')") } else { name.clone() }
            };
            let mut rows = session
                .rows(&format!("SELECT {} FROM {table}", Vec::from_iter(columns.iter().map(read)).join(",")))
                .await;
            for (value, ty) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(columns.values())) {
                *value = canonical(value, ty);
            }
            rows.sort();
            rows.insert(0, columns.into_keys().collect());
            contents.insert(table, rows);
        }
        contents
    }
}
