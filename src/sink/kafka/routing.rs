//! Which topic a table goes to, and under which partition rule. Neither may change between releases.

use std::str::FromStr;

use crate::change::TableName;
use crate::config::{Filter, PartitionRule, SinkOptions};
use crate::error::{Error, Result};

const SCHEMA: &str = "{schema}";
const TABLE: &str = "{table}";
const MAX_TOPIC_LENGTH: usize = 249;

/// The URI's topic, and the dispatchers that come before it.
pub(super) struct Router {
    default: TopicPattern,
    rules: Vec<(Filter, Option<TopicPattern>, Option<PartitionRule>)>,
}

impl Router {
    pub fn new(default: &str, options: &SinkOptions) -> Result<Self> {
        let mut rules = Vec::new();
        for rule in &options.dispatchers {
            let topic = rule.topic.as_deref().map(str::parse).transpose();
            let topic = topic.map_err(|error: Error| error.about("sink.dispatchers"))?;
            rules.push((rule.matcher.clone(), topic, rule.partition.clone()));
        }
        Ok(Self { default: default.parse()?, rules })
    }

    pub fn route(&self, table: &TableName) -> (&TopicPattern, Option<&PartitionRule>) {
        match self.rules.iter().find(|(matcher, ..)| matcher.matches(table)) {
            Some((_, topic, partition)) => (topic.as_ref().unwrap_or(&self.default), partition.as_ref()),
            None => (&self.default, None),
        }
    }

    /// The URI's topic if it is a fixed one, then the topic of each table.
    pub fn topics(&self, tables: &[TableName]) -> impl Iterator<Item = String> {
        let routed = tables.iter().map(|table| self.route(table).0.topic(table));
        self.default.fixed().map(str::to_owned).into_iter().chain(routed)
    }
}

/// A topic's name, perhaps with `{schema}` and `{table}` in it.
pub(super) struct TopicPattern(String);

fn is_legal(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

impl FromStr for TopicPattern {
    type Err = Error;

    fn from_str(pattern: &str) -> Result<Self> {
        let sample = pattern.replace(SCHEMA, "s").replace(TABLE, "t");
        if sample.is_empty() {
            let remedy = "write it as kafka://host:port/topic, or kafka://host:port/cdc.{schema}.{table}";
            return Err(Error::config("the kafka:// URI names no topic", remedy));
        }
        if !sample.chars().all(is_legal) || sample.len() > MAX_TOPIC_LENGTH || sample == "." || sample == ".." {
            let remedy = "use up to 249 ASCII letters, digits, dots, hyphens and underscores, {schema} and {table}";
            return Err(Error::config(format!("{pattern:?} is not a Kafka topic"), remedy));
        }
        Ok(Self(pattern.to_owned()))
    }
}

impl TopicPattern {
    /// The topic, if it is the same for all tables.
    fn fixed(&self) -> Option<&str> {
        Some(self.0.as_str()).filter(|pattern| !pattern.contains('{'))
    }

    pub fn topic(&self, name: &TableName) -> String {
        let legal = |name: &str| name.replace(|c| !is_legal(c), "_");
        let mut topic = self.0.replace(SCHEMA, &legal(&name.schema)).replace(TABLE, &legal(&name.table));
        topic.truncate(MAX_TOPIC_LENGTH);
        topic
    }

    /// Whether the topic's name spells out the table's. No two tables that it holds for share a topic, so their
    /// keys need not name them. It depends on no other table, so keys stay as they are when tables come and go.
    pub fn identifies(&self, name: &TableName) -> bool {
        let (first, rest) = match (self.0.split_once(SCHEMA), self.0.split_once(TABLE)) {
            (Some((_, rest)), _) if rest.contains(TABLE) => (&name.schema, rest),
            (Some(_), Some((_, rest))) => (&name.table, rest),
            _ => return false,
        };
        let is_separated = rest.chars().next().is_some_and(|separator| separator != '{' && !first.contains(separator));
        let is_verbatim = name.schema.chars().chain(name.table.chars()).all(is_legal);
        is_separated && is_verbatim && self.topic(name).len() < MAX_TOPIC_LENGTH
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn names_become_legal_topics() {
        let pattern: TopicPattern = "cdc.{schema}.{table}".parse().unwrap();
        let (plain, odd, long) =
            ["order_items", "größe {table}", &"x".repeat(300)].map(|t| TableName::new("s", t)).into();
        assert_eq!((pattern.topic(&plain).as_str(), pattern.identifies(&plain)), ("cdc.s.order_items", true));
        assert_eq!((pattern.topic(&odd).as_str(), pattern.identifies(&odd)), ("cdc.s.gr__e__table_", false));
        assert_eq!((pattern.topic(&long).len(), pattern.identifies(&long)), (249, false));
    }

    #[test]
    fn tables_whose_keys_do_not_name_them_never_share_a_topic() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word = || (0..random.usize(1..4)).map(|_| random.choice(['a', '.', '_', ' ']).unwrap()).collect();
        for pattern in ["all", "{table}", "{schema}{table}", "{schema}.{table}", "x{table}_a{schema}."] {
            let (pattern, mut owners): (TopicPattern, _) = (pattern.parse().unwrap(), HashMap::new());
            for _ in 0..3000 {
                let name = TableName { schema: word(), table: word() };
                if pattern.identifies(&name) {
                    assert_eq!(*owners.entry(pattern.topic(&name)).or_insert(name.clone()), name);
                }
            }
        }
    }
}
