//! The tables and the publication as they are now, and what stands in the way of capturing a table.
//!
//! It takes no lock on any user's table, and two queries serve any number of them.

use std::collections::BTreeMap;

use postgres_protocol::escape::escape_identifier;
use serde::Deserialize;

use super::layout::IN_INDEX;
use super::server::Server;
use crate::change::{TableId, TableName};
use crate::client::postgres::fault::Outcome;
use crate::client::postgres::wire::{Connection, array};
use crate::error::{Error, ErrorKind, Result};

pub const OPERATIONS: &str = "insert, update, delete, truncate";

#[derive(Deserialize)]
pub struct Publication {
    pub id: u32,
    /// The transaction that last altered its options, name or owner.
    pub altered_by: u32,
    pub owner: u32,
    pub all_tables: bool,
    pub all_operations: bool,
    pub via_root: bool,
    sends_generated: bool,
}

/// A table, or a partition at any level.
#[derive(Deserialize)]
pub struct Node {
    pub id: u32,
    root: u32,
    pub parent: Option<u32>,
    /// The transaction that made it a partition of `parent`.
    pub attached_by: Option<u32>,
    schema: String,
    table: String,
    kind: char,
    logged: bool,
    pub is_partition: bool,
    pub file: u32,
    owned: bool,
    /// `relreplident`.
    pub identity: char,
    /// Whether the identity index (the primary key unless another is named) is immediate; none without one.
    immediate: Option<bool>,
    /// That index is part of one on the parent, and so unique beyond this partition.
    inherited_key: Option<bool>,
    /// A generated column that the replica identity needs and the stream lacks.
    unsent: Option<String>,
    /// The catalog rows that put it, and its schema, in the publication.
    pub member: Option<u32>,
    pub schema_member: Option<u32>,
}

/// A table with all of its partitions.
pub struct Tree {
    pub root: Node,
    pub partitions: BTreeMap<u32, Node>,
}

pub struct Survey {
    pub publication_name: String,
    pub publication: Option<Publication>,
    pub trees: BTreeMap<u32, Tree>,
    /// The stream has stored generated columns.
    pub sends_generated: bool,
    ours: bool,
    role: String,
}

/// SQL for `pg_publication_namespace`, which came with version 15.
pub fn schema_members(sql: &Connection) -> &'static str {
    match sql.facts.version {
        15.. => "pg_publication_namespace",
        _ => "(SELECT 0::oid AS oid, 0::oid AS pnpubid, 0::oid AS pnnspid WHERE false)",
    }
}

const USER_TABLES: &str = "
    SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND relpersistence = 'p' AND NOT relispartition
      AND nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'tidemill')
      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')";

impl Survey {
    /// Reads those of `tables` that exist, or all of the user's.
    pub async fn take(server: &Server, sql: &mut Connection, tables: Option<&[TableId]>) -> Outcome<Self> {
        let (publication_name, ours) = (server.publication(sql), server.owns_publication());
        let query = "
            SELECT oid::int8 AS id, xmin::text::int8 AS altered_by, pubowner::int8 AS owner, puballtables AS all_tables,
                   pubinsert AND pubupdate AND pubdelete AND pubtruncate AS all_operations, pubviaroot AS via_root,
                   to_jsonb(p) @> '{\"pubgencols\": \"s\"}' AS sends_generated
            FROM pg_publication p WHERE pubname = $1";
        let publication: Option<Publication> = sql.query(query, &[&publication_name]).await?.pop();
        // From version 18 a generated column can be sent, and an UPDATE fails if the identity has one that is not.
        let strict = sql.facts.version >= 18;
        let sends_generated = publication.as_ref().map_or(strict, |publication| publication.sends_generated);

        let query = format!(
            "WITH RECURSIVE tree(id, root, parent, attached_by) AS (
                SELECT oid, oid, NULL::oid, NULL::xid FROM ({roots}) roots(oid)
                UNION ALL
                SELECT inhrelid, root, id, i.xmin
                FROM tree JOIN pg_partitioned_table ON partrelid = id JOIN pg_inherits i ON inhparent = id)
             SELECT id::int8, root::int8, parent::int8, attached_by::text::int8, nspname AS schema, c.relname AS table,
                    c.relkind AS kind, c.relpersistence = 'p' AND c.relkind <> 'f' AS logged,
                    c.relispartition AS is_partition, c.relfilenode::int8 AS file,
                    pg_has_role(c.relowner, 'USAGE') AS owned, c.relreplident AS identity, indimmediate AS immediate,
                    CASE WHEN c.relispartition THEN (SELECT relispartition FROM pg_class WHERE oid = indexrelid)
                    END AS inherited_key,
                    (SELECT attname FROM pg_attribute a
                     WHERE attrelid = id AND attnum > 0 AND attgenerated <> '' AND NOT attisdropped
                       AND NOT (attgenerated = 's' AND {sends_generated})
                       AND CASE c.relreplident WHEN 'f' THEN {strict} ELSE {IN_INDEX} END LIMIT 1) AS unsent,
                    (SELECT oid::int8 FROM pg_publication_rel WHERE prrelid = id AND prpubid = $1) AS member,
                    s.oid::int8 AS schema_member
             FROM tree JOIN pg_class c ON c.oid = id JOIN pg_namespace n ON n.oid = c.relnamespace
             LEFT JOIN pg_index i ON indrelid = id AND indisvalid
                  AND CASE c.relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
             LEFT JOIN {schemas} s ON pnnspid = n.oid AND pnpubid = $1",
            roots = if tables.is_some() { "SELECT DISTINCT unnest($2::oid[])" } else { USER_TABLES },
            schemas = schema_members(sql),
        );
        let publication_id = publication.as_ref().map_or(0, |publication| publication.id).to_string();
        let wanted = tables.map(|tables| array(tables.iter().filter_map(|&table| oid(table))));
        let parameters: Vec<&str> = [Some(&publication_id[..]), wanted.as_deref()].into_iter().flatten().collect();
        let nodes: Vec<Node> = sql.query(&query, &parameters).await?;

        let (roots, partitions): (Vec<_>, Vec<_>) = nodes.into_iter().partition(|node| node.parent.is_none());
        let mut trees: BTreeMap<_, _> =
            roots.into_iter().map(|root| (root.id, Tree { root, partitions: BTreeMap::new() })).collect();
        for partition in partitions {
            if let Some(tree) = trees.get_mut(&partition.root) {
                tree.partitions.insert(partition.id, partition);
            }
        }
        let role = server.role();
        Ok(Self { publication_name, publication, trees, sends_generated, ours, role })
    }

    pub fn tree(&self, table: TableId) -> Option<&Tree> {
        self.trees.get(&oid(table)?)
    }

    pub fn require(&self, table: TableId) -> Result<&Tree> {
        let gone = || {
            Error::new(ErrorKind::Unavailable, format!("the table with OID {} no longer exists", table.0), "try again")
        };
        self.tree(table).ok_or_else(gone)
    }

    /// Refuses a user's publication that is missing, or leaves out some kind of change.
    pub fn check_publication(&self) -> Result<()> {
        let name = escape_identifier(&self.publication_name);
        match &self.publication {
            _ if self.ours => Ok(()),
            Some(publication) if publication.all_operations => Ok(()),
            Some(_) => Err(prerequisite(
                format!("publication {name} leaves out some operations, whose changes would be lost"),
                format!("ALTER PUBLICATION {name} SET (publish = '{OPERATIONS}')"),
            )),
            None => Err(Error::config(
                format!("publication {name} does not exist in this database"),
                format!("correct ?publication= in the source URI, or CREATE PUBLICATION {name} FOR TABLE …"),
            )),
        }
    }

    /// Why the table cannot be captured as it is.
    pub fn obstacle(&self, tree: &Tree) -> Option<Error> {
        let (root, publication) = (&tree.root, escape_identifier(&self.publication_name));
        if self.ours && !root.owned {
            return Some(Error::new(
                ErrorKind::Denied,
                format!("only the owner of {} may publish it, and role {} is not", root.name(), self.role),
                format!(
                    "ALTER TABLE {} OWNER TO {}, or have the owner publish it and add ?publication=NAME to the URI",
                    root.quoted(),
                    self.role
                ),
            ));
        }
        if !self.ours && !self.covers_all(tree) {
            return Some(prerequisite(
                format!("publication {publication} does not cover {}", root.name()),
                format!("ALTER PUBLICATION {publication} ADD TABLE {}, or exclude the table", root.quoted()),
            ));
        }
        self.key_obstacle(tree).or_else(|| tree.storage_obstacle())
    }

    /// Why updates and deletes of the table would fail once it is published, or could not be told apart.
    pub fn key_obstacle(&self, tree: &Tree) -> Option<Error> {
        let root = &tree.root;
        if tree.leaves().next().is_none() {
            // Partitions to come inherit the primary key, and not the replica identity.
            return (root.immediate != Some(true)).then(|| {
                let cause = format!("{} has no partitions yet, and no primary key for them to inherit", root.name());
                prerequisite(cause, format!("ALTER TABLE {} ADD PRIMARY KEY (…)", root.quoted()))
            });
        }
        // Sent through the root, a partition's old rows are labelled with the root's identity.
        let mislabelled = |leaf: &&Node| {
            leaf.identity != root.identity
                && !(leaf.identity == 'f' && root.identity == 'd' && root.immediate == Some(true))
        };
        let via_root = !self.ours && self.via_root();
        tree.leaves().filter(|leaf| leaf.logged).find_map(|leaf| leaf.key_obstacle(root)).or_else(|| {
            let leaf = tree.leaves().filter(|_| via_root).find(mislabelled)?;
            let cause = format!("{} and its partition {} differ in replica identity", root.name(), leaf.name());
            Some(prerequisite(cause, "give both the same REPLICA IDENTITY".to_owned()))
        })
    }

    pub fn via_root(&self) -> bool {
        self.publication.as_ref().is_some_and(|publication| publication.via_root)
    }

    /// Whether the publication covers the node, itself or through an ancestor.
    pub fn covers(&self, tree: &Tree, node: &Node) -> bool {
        self.publication.as_ref().is_some_and(|publication| publication.all_tables)
            || tree.upward(node).any(Node::is_published)
    }

    pub fn covers_all(&self, tree: &Tree) -> bool {
        self.covers(tree, &tree.root)
            || tree.leaves().next().is_some() && tree.leaves().all(|leaf| self.covers(tree, leaf))
    }
}

impl Tree {
    /// The nodes that hold rows: the table itself, unless it is partitioned.
    pub fn leaves(&self) -> impl Iterator<Item = &Node> {
        [&self.root].into_iter().chain(self.partitions.values()).filter(|node| !node.is_partitioned())
    }

    /// The node, its parent, and so on to the root.
    pub fn upward<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Node> {
        std::iter::successors(Some(node), |node| Some(self.partitions.get(&node.parent?).unwrap_or(&self.root)))
    }

    /// Why some of the table's changes would never reach the log under its name.
    pub fn storage_obstacle(&self) -> Option<Error> {
        let root = self.root.name();
        if self.root.is_partition {
            return Some(prerequisite(format!("{root} is a partition of another table"), "capture that table".into()));
        }
        let leaf = self.leaves().find(|leaf| !leaf.logged)?;
        Some(prerequisite(
            format!("{} is unlogged or foreign, so its changes are not in the log", leaf.describe(&self.root)),
            format!("ALTER TABLE {} SET LOGGED, or exclude {root}", leaf.quoted()),
        ))
    }
}

impl Node {
    pub fn name(&self) -> TableName {
        TableName::new(&self.schema, &self.table)
    }

    pub fn quoted(&self) -> String {
        format!("{}.{}", escape_identifier(&self.schema), escape_identifier(&self.table))
    }

    pub fn is_partitioned(&self) -> bool {
        self.kind == 'p'
    }

    pub fn is_published(&self) -> bool {
        self.member.is_some() || self.schema_member.is_some()
    }

    fn describe(&self, root: &Self) -> String {
        if self.id == root.id {
            self.name().to_string()
        } else {
            format!("partition {} of {}", self.name(), root.name())
        }
    }

    fn key_obstacle(&self, root: &Self) -> Option<Error> {
        const HARM: &str = "so publishing it would make its UPDATEs and DELETEs fail";
        let full = || format!("ALTER TABLE {} REPLICA IDENTITY FULL", self.quoted());
        let add_key = || format!("ALTER TABLE {} ADD PRIMARY KEY (…), or {}", root.quoted(), full());
        let default =
            || format!("ALTER TABLE {} REPLICA IDENTITY DEFAULT with a primary key, or {}", self.quoted(), full());
        let (why, remedy) = match (self.identity, self.immediate, &self.unsent) {
            ('f', _, None) => return None,
            ('n', ..) => (format!("has REPLICA IDENTITY NOTHING, {HARM}"), default()),
            ('i', None, _) => (format!("has lost the index of its replica identity, {HARM}"), default()),
            (.., Some(column)) => (
                format!("has the generated column {column} in its replica identity, and the log does not carry it"),
                format!(
                    "ALTER TABLE {} REPLICA IDENTITY USING INDEX with a unique index on other columns",
                    self.quoted()
                ),
            ),
            (_, None, _) => (format!("has no primary key, {HARM}"), add_key()),
            (_, Some(false), _) => (format!("has a deferrable primary key, which counts as none, {HARM}"), full()),
            _ if self.id != root.id && self.inherited_key == Some(false) => {
                ("has a key of its own, which another partition may repeat".to_owned(), add_key())
            }
            _ => return None,
        };
        Some(prerequisite(format!("{} {why}", self.describe(root)), format!("{remedy}; or exclude the table")))
    }
}

pub fn oid(table: TableId) -> Option<u32> {
    table.0.try_into().ok()
}

fn prerequisite(cause: String, remedy: String) -> Error {
    Error::new(ErrorKind::Prerequisite, cause, remedy)
}
