//! Finds the breaks that the stream does not show, by comparing the catalog with each capture's stamp.
//!
//! A stamp holds the identities of catalog rows rather than their contents, so a change that was made and undone
//! between two audits still shows.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::catalog::{Node, Publication, Survey, Tree, oid};
use super::partition::{brought_rows, departed};
use super::publication;
use super::server::Server;
use crate::change::TableName;
use crate::client::postgres::fault::Outcome;
use crate::client::postgres::wire::Connection;
use crate::error::RELOAD_TABLE;
use crate::error::{Error, ErrorKind};
use crate::source::{Capture, Finding};

#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    publication: u32,
    altered_by: u32,
    owner: u32,
    table: Mark,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    partitions: BTreeMap<u32, Mark>,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Mark {
    name: TableName,
    /// The rows that put it and its schema in the publication.
    members: (Option<u32>, Option<u32>),
    #[serde(default, skip_serializing_if = "Option::is_none")]
    attached_by: Option<u32>,
    /// Its storage, where a change of that is the only sign of a TRUNCATE.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    file: Option<u32>,
}

impl Stamp {
    pub fn of(publication: &Publication, tree: &Tree) -> Self {
        let mark = |node: &Node| Mark {
            name: node.name(),
            members: (node.member, node.schema_member),
            attached_by: node.attached_by,
            file: (publication.via_root && node.parent.is_some() && !node.is_partitioned()).then_some(node.file),
        };
        Self {
            publication: publication.id,
            altered_by: publication.altered_by,
            owner: publication.owner,
            table: mark(&tree.root),
            partitions: tree.partitions.iter().map(|(&id, node)| (id, mark(node))).collect(),
        }
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn teach(&self, server: &Server, table: u32) {
        server.lineage.lock().learn(table, &self.table.name, self.partitions.keys().copied());
    }

    /// What broke between this stamp and `now`.
    fn break_before(&self, now: &Self, publication: &str) -> Option<Error> {
        let name = &now.table.name;
        let missed = |what: &str| Some(Error::needs_copy(format!("{what}, so changes to {name} may be missing")));
        if self.publication != now.publication {
            return missed(&format!("publication {publication} was dropped and created again"));
        }
        if self.altered_by != now.altered_by && self.owner == now.owner {
            return missed(&format!("the options of publication {publication} were altered"));
        }
        let mut moved = self.table.members != now.table.members;
        let mut rewritten = Vec::new();
        for (id, old) in &self.partitions {
            let Some(new) = now.partitions.get(id).filter(|new| new.attached_by == old.attached_by) else {
                return Some(departed(&old.name, name));
            };
            moved |= old.members != new.members;
            rewritten.extend(old.file.map(|_| (old.file != new.file).then_some(&new.name)));
        }
        if moved {
            return missed(&format!("the table's entry in publication {publication} was removed or replaced"));
        }
        // New storage for every partition is a TRUNCATE of the root, which the stream does carry.
        let whole = rewritten.len() > 1 && rewritten.iter().all(Option::is_some);
        let partition = rewritten.into_iter().flatten().next().filter(|_| !whole)?;
        missed(&format!("partition {partition} was truncated or rewritten, which publish_via_partition_root hides"))
    }
}

pub async fn audit(server: &Server, captures: &[Capture]) -> Outcome<Vec<Finding>> {
    let stamps: Vec<Option<Stamp>> = captures.iter().map(|capture| serde_json::from_str(&capture.stamp).ok()).collect();
    for (capture, stamp) in captures.iter().zip(&stamps) {
        if let (Some(table), Some(stamp)) = (oid(capture.table), stamp) {
            stamp.teach(server, table);
        }
    }
    // Taken before the survey, so that a partition which it lacks has really left.
    let streamed = server.lineage.lock().streamed();
    let sql = &mut *server.sql().await?;
    let tables: Vec<_> = captures.iter().map(|capture| capture.table).collect();
    let survey = Survey::take(server, sql, Some(&tables)).await?;

    let (mut findings, mut keyless) = (Vec::new(), Vec::new());
    for (capture, stamp) in captures.iter().zip(stamps) {
        let Some(tree) = survey.tree(capture.table) else { continue };
        let gone = streamed.get(&tree.root.id).into_iter().flatten().find(|(id, _)| !tree.partitions.contains_key(id));
        let verdict = if let Some(error) = survey.key_obstacle(tree) {
            keyless.push(tree);
            let remedy = format!("{}. Either way its changes now have a gap: {RELOAD_TABLE}", error.remedy());
            Err(Error::new(error.kind(), error.cause(), remedy))
        } else if let Some((_, partition)) = gone {
            Err(departed(partition, &tree.root.name()))
        } else {
            judge(sql, &survey, tree, stamp).await?
        };
        match verdict {
            Ok(None) => {}
            Ok(Some(stamp)) => findings.push(Finding::Restamped(capture.table, stamp.encode())),
            Err(error) => findings.push(Finding::Broken(capture.table, error)),
        }
    }

    if let Some(publication) = survey.publication.as_ref().filter(|_| server.owns_publication()) {
        // One at a time and first, because the application's UPDATEs fail until this is done.
        for tree in keyless.into_iter().filter(|tree| tree.root.member.is_some()) {
            publication::unpublish(server, sql, &[tree.root.id]).await;
        }
        let wanted: HashSet<u32> = tables.into_iter().filter_map(oid).collect();
        let query = "SELECT prrelid::int8 AS id FROM pg_publication_rel WHERE prpubid = $1";
        let members: Vec<Member> = sql.query(query, &[&publication.id.to_string()]).await?;
        let unwanted: Vec<u32> = members.iter().map(|it| it.id).filter(|id| !wanted.contains(id)).collect();
        publication::unpublish(server, sql, &unwanted).await;
    }
    Ok(findings)
}

/// A table's break, or else its new stamp if it needs one.
type Verdict = Result<Option<Stamp>, Error>;

async fn judge(sql: &mut Connection, survey: &Survey, tree: &Tree, old: Option<Stamp>) -> Outcome<Verdict> {
    let (name, publication_name) = (tree.root.name(), &survey.publication_name);
    let broken = |cause: String| Ok(Err(Error::needs_copy(cause)));
    let Some(old) = old else { return broken(format!("the stored record of how {name} was captured is damaged")) };
    let Some(publication) = &survey.publication else {
        let cause = format!("publication {publication_name} was dropped, so changes to {name} may be missing");
        return Ok(Err(Error::new(ErrorKind::NeedsCopy, cause, crate::client::START_OVER)));
    };
    if !publication.all_operations || !survey.covers_all(tree) {
        return broken(format!("publication {publication_name} no longer carries every change to {name}"));
    }
    if let Some(error) = tree.storage_obstacle() {
        return broken(error.cause().to_owned());
    }
    let new = Stamp::of(publication, tree);
    if let Some(error) = old.break_before(&new, publication_name) {
        return Ok(Err(error));
    }
    for partition in tree.partitions.values().filter(|partition| !old.partitions.contains_key(&partition.id)) {
        let covered = tree.upward(partition).nth(1).is_some_and(|parent| survey.covers(tree, parent));
        if brought_rows(sql, partition, covered).await? {
            return broken(format!(
                "partition {} joined {name} with rows that the log does not carry",
                partition.name()
            ));
        }
    }
    Ok(Ok((new != old).then_some(new)))
}

#[derive(Deserialize)]
struct Member {
    id: u32,
}
