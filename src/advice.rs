//! What a check finds: prerequisites that are not met, risks, and what is good to know.

use serde::Serialize;

use crate::error::{Error, ErrorKind, Result};

/// How much a piece of [`Advice`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// The changefeed is refused until this is fixed.
    Unmet,
    /// It will run, and may come to harm.
    Risk,
    /// It does less than one might expect.
    Note,
}

/// One finding of a check.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// How much it matters.
    pub severity: Severity,
    /// What was found, and what to do about it.
    #[serde(flatten)]
    pub finding: Error,
}

impl Advice {
    /// A prerequisite that is not met.
    pub fn unmet(finding: Error) -> Self {
        Self { severity: Severity::Unmet, finding }
    }

    /// A risk.
    pub fn risk(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { severity: Severity::Risk, finding: Error::new(ErrorKind::Prerequisite, cause, remedy) }
    }

    /// Something that is good to know.
    pub fn note(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { severity: Severity::Note, ..Self::risk(cause, remedy) }
    }
}

/// Fails with the first unmet prerequisite, followed by the next few.
pub(crate) fn require(advice: &[Advice]) -> Result<()> {
    const SHOWN: usize = 10;
    let mut unmet = advice.iter().filter(|it| it.severity == Severity::Unmet).map(|it| &it.finding);
    let Some(first) = unmet.next() else { return Ok(()) };
    let mut remedy = first.remedy().to_owned();
    unmet.by_ref().take(SHOWN).for_each(|other| remedy += &format!("\nAlso: {other}"));
    if let more @ 1.. = unmet.count() {
        remedy += &format!("\n`tidemill check` lists {more} more");
    }
    Err(Error::new(first.kind(), first.cause(), remedy))
}
