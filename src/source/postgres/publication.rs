//! Our own publication: it names its tables one by one, and only those that publishing cannot harm.

use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use super::catalog::{OPERATIONS, Survey};
use super::server::Server;
use crate::client::postgres::fault::{Outcome, Step};
use crate::client::postgres::wire::{Connection, array};

/// The comment on a publication that no checkpoint depends on.
pub const TEMPORARY: &str = "Tidemill: temporary, and of no use once its process has ended";
/// Each table takes a lock, and the server's lock table is small.
const TABLES_PER_STATEMENT: usize = 200;

/// Creates the publication if need be, and adds the surveyed tables.
pub async fn publish(server: &Server, sql: &mut Connection, survey: &Survey) -> Outcome<()> {
    let name = escape_identifier(&survey.publication_name);
    // Through the root, the TRUNCATE of a partition would never be sent.
    let mut options = format!("publish = '{OPERATIONS}', publish_via_partition_root = false");
    match &survey.publication {
        None => {
            if survey.sends_generated {
                options += ", publish_generated_columns = stored";
            }
            let mut create = format!("CREATE PUBLICATION {name} WITH ({options});");
            if !server.durable {
                create += &format!("COMMENT ON PUBLICATION {name} IS {}", escape_literal(TEMPORARY));
            }
            sql.execute(Step::CreatePublication, &create).await?;
        }
        Some(publication) if !publication.all_operations || publication.via_root => {
            sql.execute(Step::AlterPublication, &format!("ALTER PUBLICATION {name} SET ({options})")).await?;
        }
        Some(_) => {}
    }
    let missing = survey.trees.values().filter(|tree| tree.root.member.is_none());
    alter(sql, &name, "ADD", &missing.map(|tree| tree.root.quoted()).collect::<Vec<_>>()).await
}

/// Makes running streams forget what they have cached of the publication.
///
/// Before 14.18, 15.13, 16.9 and 17.5, a transaction that was open across ADD TABLE leaves them believing for good that
/// the table is not published. Any change to `pg_publication` clears that, and this one leaves no trace.
pub async fn refresh_streams(server: &Server, sql: &mut Connection) -> Outcome<()> {
    let scratch = escape_identifier(&format!("{}_0", server.own_name(sql)));
    sql.execute(Step::CreatePublication, &format!("CREATE PUBLICATION {scratch}; DROP PUBLICATION {scratch}")).await?;
    Ok(())
}

/// Takes tables out. A failure, such as a table locked by a long index build, is left for the next audit, so that it
/// holds up nobody's checkpoint.
pub async fn unpublish(server: &Server, sql: &mut Connection, tables: &[u32]) {
    #[derive(Deserialize)]
    struct Table {
        name: String,
    }
    if tables.is_empty() {
        return;
    }
    let attempt = async {
        let query = "SELECT oid::regclass::text AS name FROM pg_class WHERE oid = ANY ($1::oid[])";
        let tables: Vec<Table> = sql.query(query, &[&array(tables)]).await?;
        let name = escape_identifier(&server.own_name(sql));
        alter(sql, &name, "DROP", &tables.into_iter().map(|table| table.name).collect::<Vec<_>>()).await
    };
    if let Err(fault) = attempt.await {
        tracing::warn!(error = %fault.into_error(), "cannot take tables out of the publication yet");
    }
}

async fn alter(sql: &mut Connection, publication: &str, verb: &str, tables: &[String]) -> Outcome<()> {
    for tables in tables.chunks(TABLES_PER_STATEMENT) {
        // Without ONLY, tables that inherit from one would come along, keyless or not.
        let statement = format!("ALTER PUBLICATION {publication} {verb} TABLE ONLY {}", tables.join(", ONLY "));
        sql.execute(Step::AlterPublication, &statement).await?;
    }
    Ok(())
}

pub async fn remove(sql: &mut Connection, name: &str) -> Outcome<()> {
    sql.execute(Step::AlterPublication, &format!("DROP PUBLICATION IF EXISTS {}", escape_identifier(name))).await?;
    Ok(())
}
