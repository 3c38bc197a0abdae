//! Compares text as a MySQL source does, in a target that lacks its collation.
//!
//! A foreign key matches `'ABC '` with `'abc'` if the collation says so, and so must a cascade. What is written here
//! comes close, and errs towards keeping values apart.

use std::collections::HashSet;

use super::session::Engine;

/// The families in which a Latin letter equals itself with any accent. Those for a language have exceptions.
const WITHOUT_ACCENTS: [&str; 6] =
    ["_general_ci", "_unicode_ci", "_unicode_520_ci", "_0900_ai_ci", "_uca1400_ai_ci", "_uca1400_nopad_ai_ci"];

fn pads(collation: &str) -> bool {
    !collation.contains("_0900_") && !collation.contains("_nopad_")
}

fn ignores_accents(collation: &str) -> bool {
    let family = collation.find('_').map_or("", |at| &collation[at..]);
    collation.starts_with("utf8") && WITHOUT_ACCENTS.contains(&family)
}

/// SQL for the `text`, without the differences that the collation ignores. It is the same text if there are none.
pub(super) fn comparable(engine: Engine, text: &str, collation: &str) -> String {
    let mut sql = if pads(collation) { format!("rtrim({text})") } else { text.to_owned() };
    if engine == Engine::Postgres && ignores_accents(collation) {
        sql = format!(r"regexp_replace(normalize({sql}, NFD), E'(?<=[a-zA-Z])[\\u0300-\\u036f]+', '', 'g')");
    }
    // In Turkish, I is not the capital of i.
    if collation.ends_with("_ci") && !collation.contains("_turkish_") && !collation.contains("_tr_") {
        format!("lower({sql})")
    } else {
        sql
    }
}

/// The collation itself if the server knows it, or else its like. MySQL and MariaDB each lack the other's default.
#[cfg_attr(not(feature = "mysql"), allow(dead_code))]
pub(super) fn nearest<'a>(collation: &'a str, known: &HashSet<String>) -> Option<&'a str> {
    let like: &[_] = match (ignores_accents(collation), pads(collation)) {
        (false, _) => &[],
        (true, true) => &["utf8mb4_unicode_520_ci"],
        (true, false) => &["utf8mb4_0900_ai_ci", "utf8mb4_unicode_520_nopad_ci"],
    };
    [collation].iter().chain(like).copied().find(|it| known.contains(*it))
}
