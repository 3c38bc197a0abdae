//! Cuts SQL text into tokens, as MySQL would. It never fails: text that is left open ends the last token.

use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Token<'a> {
    /// A keyword, a bare name or a number. A number's point is part of it.
    Word(&'a str),
    /// A name in quotes.
    Name(String),
    Text(String),
    Symbol(&'a str),
    /// A quote or a comment that never ends.
    Unclosed,
}

impl Token<'_> {
    /// Whether it is this keyword or symbol.
    pub fn is(&self, word: &str) -> bool {
        matches!(self, Self::Word(text) | Self::Symbol(text) if text.eq_ignore_ascii_case(word))
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Word(name) => Some(name),
            Self::Name(name) => Some(name),
            _ => None,
        }
    }
}

/// What MySQL's `sql_mode` changes about quotes.
#[derive(Clone, Copy)]
pub(crate) struct Quoting {
    /// Double quotes enclose a name, not text.
    pub ansi_quotes: bool,
    pub backslash_escapes: bool,
}

pub(crate) fn tokens(text: &str, quoting: Quoting) -> impl Iterator<Item = Token<'_>> {
    placed_tokens(text, quoting).map(|(token, _)| token)
}

/// Each with its place in the text.
pub(crate) fn placed_tokens(text: &str, quoting: Quoting) -> impl Iterator<Item = (Token<'_>, Range<usize>)> {
    let (mut rest, since) = (text, move |start: usize, rest: &str| start..text.len() - rest.len());
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '$' || !c.is_ascii();
    let mut in_versioned_comment = false;
    std::iter::from_fn(move || {
        loop {
            rest = rest.trim_start();
            if let Some(code) = rest.strip_prefix("/*!").or(rest.strip_prefix("/*M!")) {
                (rest, in_versioned_comment) = (code.trim_start_matches(|c: char| c.is_ascii_digit()), true);
            } else if let Some(after) = rest.strip_prefix("*/").filter(|_| in_versioned_comment) {
                (rest, in_versioned_comment) = (after, false);
            } else if let Some(comment) = rest.strip_prefix("/*") {
                let end = comment.split_once("*/");
                rest = end.map_or("", |(_, after)| after);
                if end.is_none() {
                    return Some((Token::Unclosed, text.len()..text.len()));
                }
            } else if rest.starts_with('#')
                || rest.strip_prefix("--").is_some_and(|it| it.starts_with(char::is_whitespace))
            {
                rest = rest.split_once('\n').map_or("", |(_, after)| after);
            } else {
                break;
            }
        }
        let (first, start) = (rest.chars().next()?, text.len() - rest.len());
        if let '\'' | '"' | '`' = first {
            let is_name = first == '`' || first == '"' && quoting.ansi_quotes;
            let found = unquote(&rest[1..], first, !is_name && quoting.backslash_escapes);
            rest = found.as_ref().map_or("", |(_, after)| after);
            let token =
                found.map_or(Token::Unclosed, |(it, _)| if is_name { Token::Name(it) } else { Token::Text(it) });
            return Some((token, since(start, rest)));
        }
        let digits = |text: &str| text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len());
        let length = match rest.find(|c| !is_word(c)).unwrap_or(rest.len()) {
            0 => ["<=", ">=", "<>", "!="].iter().find(|pair| rest.starts_with(**pair)).map_or(1, |_| 2),
            whole if whole == digits(rest) => whole + rest[whole..].strip_prefix('.').map_or(0, |it| 1 + digits(it)),
            word => word,
        };
        let (token, after) = rest.split_at(length);
        rest = after;
        Some((if is_word(first) { Token::Word(token) } else { Token::Symbol(token) }, since(start, rest)))
    })
}

/// What lies before the closing quote, and what follows it.
fn unquote(text: &str, quote: char, escapes: bool) -> Option<(String, &str)> {
    let (mut inside, mut chars) = (String::new(), text.chars());
    loop {
        match chars.next()? {
            c if c == quote && !chars.as_str().starts_with(quote) => return Some((inside, chars.as_str())),
            c if c == quote => inside.extend(chars.next()),
            '\\' if escapes => inside.push(match chars.next()? {
                '0' => '\0',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'b' => '\x08',
                'Z' => '\x1a',
                other => other,
            }),
            c => inside.push(c),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_comments_follow_the_mode() {
        let lex = |text, ansi_quotes| {
            format!("{:?}", tokens(text, Quoting { ansi_quotes, backslash_escapes: !ansi_quotes }).collect::<Vec<_>>())
        };
        assert_eq!(
            lex("/* x */ a.`b``c` -- y\n<=1.5 # z", false),
            r#"[Word("a"), Symbol("."), Name("b`c"), Symbol("<="), Word("1.5")]"#
        );
        assert_eq!(lex(r#"/*!50100 größe*/ "a\"b""#, false), r#"[Word("größe"), Text("a\"b")]"#);
        assert_eq!(lex(r#""a" 'b\' '"#, true), r#"[Name("a"), Text("b\\"), Unclosed]"#);
    }
}
