//! Which tables a changefeed carries: `schema.table` globs, where `!` excludes and the last match wins.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::change::TableName;
use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "Written")]
pub(crate) struct Filter {
    rules: Vec<Rule>,
    case_sensitive: bool,
}

#[derive(Serialize, Deserialize)]
struct Written {
    rules: Vec<String>,
    case_sensitive: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Rule {
    text: String,
    includes: bool,
    schema: Part,
    table: Part,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Part {
    /// In double quotes: this very name, whatever it contains.
    Exact(String),
    /// In backticks, where case is ignored: the same, in lower case.
    Folded(String),
    Glob(WildMatch),
}

impl Part {
    /// Takes one part off the front. TiCDC's regular expressions, classes and escapes are refused: as plain text they would
    /// match nothing, and so exclude nothing.
    pub fn parse(text: &str, case_sensitive: bool) -> Option<(Self, &str)> {
        let Some(quote) = text.chars().next().filter(|first| matches!(first, '"' | '`')) else {
            let (glob, rest) = text.split_at(text.find(['.', '"', '`', '[', '\\']).unwrap_or(text.len()));
            let matcher = if case_sensitive { WildMatch::new(glob) } else { WildMatch::new_case_insensitive(glob) };
            return (!glob.is_empty() && !glob.starts_with('/')).then_some((Self::Glob(matcher), rest));
        };
        let (mut name, mut rest) = (String::new(), &text[1..]);
        loop {
            let (piece, after) = rest.split_once(quote)?;
            name += piece;
            let Some(more) = after.strip_prefix(quote) else {
                let part =
                    if quote == '"' || case_sensitive { Self::Exact(name) } else { Self::Folded(name.to_lowercase()) };
                return Some((part, after));
            };
            name.push(quote);
            rest = more;
        }
    }

    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Exact(exact) => exact == name,
            Self::Folded(folded) => *folded == name.to_lowercase(),
            Self::Glob(glob) => glob.matches(name),
        }
    }

    fn has_wildcard(&self) -> bool {
        matches!(self, Self::Glob(glob) if glob.pattern_chars().iter().any(|c| matches!(c, '*' | '?')))
    }
}

impl Rule {
    fn parse(text: &str, case_sensitive: bool) -> Result<Self> {
        let text = text.trim();
        let parse = || {
            let (includes, name) = text.strip_prefix('!').map_or((true, text), |name| (false, name));
            let (schema, rest) = Part::parse(name, case_sensitive)?;
            let (table, rest) = Part::parse(rest.strip_prefix('.')?, case_sensitive)?;
            rest.is_empty().then(|| Self { text: text.to_owned(), includes, schema, table })
        };
        parse().ok_or_else(|| {
            let remedy =
                "write schema.table, such as public.orders or public.*, with a name that has any of . / [ \\ in double quotes. \
                 * and ? are the only patterns";
            Error::config(format!("the table rule {text:?} is not of the form schema.table"), remedy)
        })
    }

    fn matches(&self, name: &TableName) -> bool {
        self.schema.matches(&name.schema) && self.table.matches(&name.table)
    }
}

impl Filter {
    /// With no rule, or none that includes, every table is included to begin with.
    pub fn new(rules: &[String], case_sensitive: bool) -> Result<Self> {
        let rules = rules.iter().map(|rule| Rule::parse(rule, case_sensitive)).collect::<Result<_>>()?;
        Ok(Self { rules, case_sensitive })
    }

    pub fn rules(&self) -> Vec<String> {
        self.rules.iter().map(|rule| rule.text.clone()).collect()
    }

    /// Other rules, which treat case as these do.
    pub fn like(&self, rules: &[String]) -> Result<Self> {
        Self::new(rules, self.case_sensitive)
    }

    pub fn matches(&self, name: &TableName) -> bool {
        match self.rules.iter().rfind(|rule| rule.matches(name)) {
            Some(rule) => rule.includes,
            None => !self.rules.iter().any(|rule| rule.includes),
        }
    }

    /// Whether it could match a table of this schema.
    pub fn may_match(&self, schema: &str) -> bool {
        let decides = |rule: &&Rule| {
            rule.schema.matches(schema)
                && (rule.includes || matches!(&rule.table, Part::Glob(it) if it.pattern_chars() == ['*']))
        };
        self.rules.iter().rfind(decides).map_or(!self.rules.iter().any(|rule| rule.includes), |rule| rule.includes)
    }

    /// Refuses a filter that selects nothing, or that names a table which is not there.
    pub fn check(&self, tables: &[&TableName]) -> Result<()> {
        let names_one = |rule: &&Rule| rule.includes && !rule.schema.has_wildcard() && !rule.table.has_wildcard();
        let stray = self.rules.iter().filter(names_one).find(|rule| !tables.iter().any(|name| rule.matches(name)));
        let asked = match stray {
            Some(rule) => rule.text.clone(),
            None if tables.iter().any(|name| self.matches(name)) => return Ok(()),
            None if tables.is_empty() => {
                return Err(Error::config(
                    "the source has no tables",
                    "check the database in its URI, or create a table",
                ));
            }
            None => self.rules.iter().map(|rule| rule.text.as_str()).collect::<Vec<_>>().join(","),
        };
        let names: std::collections::BTreeSet<String> = tables.iter().map(ToString::to_string).collect();
        let remedy = match super::nearest(&asked, names.iter().map(String::as_str)) {
            Some(nearest) => format!("did you mean {nearest}?"),
            None if names.is_empty() => "check the database in the source's URI".to_owned(),
            None => format!("choose among its tables: {}", super::list(names.iter())),
        };
        Err(Error::config(format!("the table filter {asked:?} matches no table in the source"), remedy))
    }
}

impl TryFrom<Written> for Filter {
    type Error = Error;

    fn try_from(written: Written) -> Result<Self> {
        Self::new(&written.rules, written.case_sensitive)
    }
}

impl From<Filter> for Written {
    fn from(filter: Filter) -> Self {
        Self { rules: filter.rules(), case_sensitive: filter.case_sensitive }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(rules: &[&str]) -> Result<Filter> {
        Filter::new(&rules.iter().map(ToString::to_string).collect::<Vec<_>>(), false)
    }

    fn matches(rules: &[&str], schema: &str, table: &str) -> bool {
        filter(rules).unwrap().matches(&TableName::new(schema, table))
    }

    #[test]
    fn an_exclusion_in_ticdcs_words_excludes_or_is_refused() {
        assert!(!matches(&["*.*", "!`public`.`Odd``.name`"], "public", "odd`.NAME"));
        for rule in ["!public./^scr/", "!/pub/.t", "!public.t[0-9]", r"!public.a\-b", "!public.`t"] {
            assert!(filter(&[rule]).is_err(), "{rule}");
        }
    }

    #[test]
    fn the_last_matching_rule_wins() {
        let rules = ["public.*", " !public.tmp_* ", "public.tmp_keep"];
        assert!(matches(&rules, "public", "Orders"));
        assert!(!matches(&rules, "public", "tmp_1"));
        assert!(matches(&rules, "public", "tmp_keep"));
        assert!(!matches(&rules, "audit", "orders"));
    }

    #[test]
    fn exclusions_alone_leave_all_other_tables_in() {
        assert!(matches(&["!public.log"], "public", "orders"));
        assert!(!matches(&["!public.log"], "public", "log"));
    }

    #[test]
    fn a_quoted_name_is_taken_as_it_is() {
        assert!(matches(&[r#""a.b"."say ""*""""#], "a.b", r#"say "*""#));
        assert!(!matches(&[r#"public."T*""#], "public", "Tx"));
        assert!(!matches(&[r#"public."T""#], "public", "t"));
    }

    #[test]
    fn a_malformed_rule_is_refused() {
        for rule in ["orders", "", "a.b.c", "public.", ".t", "public.\"t", "!"] {
            assert!(filter(&[rule]).unwrap_err().cause().contains("schema.table"), "{rule}");
        }
    }

    #[test]
    fn a_misspelt_table_is_refused_even_beside_a_good_one() {
        let (orders, users) = (TableName::new("public", "orders"), TableName::new("public", "users"));
        let error = filter(&["public.users", "public.ordres"]).unwrap().check(&[&orders, &users]).unwrap_err();
        assert_eq!(error.remedy(), "did you mean public.orders?");
        assert!(filter(&["audit.*"]).unwrap().check(&[&orders]).is_err());
        assert!(filter(&["audit.*", "public.*"]).unwrap().check(&[&orders]).is_ok());
    }
}
