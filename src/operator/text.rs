//! Tables, bars and quantities for a terminal. Names come from users, so control characters in
//! them are escaped before they are shown.

use std::fmt;

use bson::Bson;

const BAR_WIDTH: usize = 20;

/// Columns as wide as their contents, indented by two spaces.
pub struct Table<const N: usize>(Vec<[String; N]>);

impl<const N: usize> Table<N> {
    pub fn new(headings: [&str; N]) -> Self {
        Table(vec![headings.map(String::from)])
    }

    pub fn row(&mut self, cells: [&str; N]) {
        self.0.push(cells.map(printable));
    }
}

impl<const N: usize> fmt::Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths: [usize; N] = std::array::from_fn(|column| {
            self.0.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
        });
        for row in &self.0 {
            let line: String =
                row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

/// Escapes what could move the cursor or reorder the line.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if is_unprintable(letter) {
            safe.extend(letter.escape_default());
        } else {
            safe.push(letter);
        }
    }
    safe
}

fn is_unprintable(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// On one line, and as safe for a terminal as [`printable`] text. It is valid JavaScript too.
pub fn json(value: impl Into<Bson>) -> String {
    let escape =
        |letter| if is_unprintable(letter) { format!("\\u{:04x}", letter as u32) } else { letter.into() };
    in_order(value.into()).chars().map(escape).collect()
}

/// `serde_json` would sort the fields, and a key's order is its meaning.
fn in_order(value: Bson) -> String {
    match value {
        Bson::Document(fields) => {
            let field =
                |(name, value): (String, Bson)| format!("{}: {}", in_order(name.into()), in_order(value));
            format!("{{{}}}", Vec::from_iter(fields.into_iter().map(field)).join(", "))
        }
        Bson::Array(items) => format!("[{}]", Vec::from_iter(items.into_iter().map(in_order)).join(", ")),
        scalar => scalar.into_relaxed_extjson().to_string(),
    }
}

/// For a `share` from 0 to 1.
pub fn bar(share: f64) -> String {
    let filled = ((share * BAR_WIDTH as f64).round() as usize).min(BAR_WIDTH);
    "█".repeat(filled) + &"░".repeat(BAR_WIDTH - filled)
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// Such as "1 shard" and "12,000 documents".
pub fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_the_order_of_fields() {
        assert_eq!(json(bson::doc! { "b": [1, {}], "a": "hashed" }), r#"{"b": [1, {}], "a": "hashed"}"#);
    }

    #[test]
    fn json_escapes_what_a_terminal_would_obey() {
        let text = "\"\x1b\u{9b}\u{202e}";
        assert_eq!(json(text), r#""\"\u001b\u009b\u202e""#);
        assert_eq!(serde_json::from_str::<String>(&json(text)).unwrap(), text);
    }

    #[test]
    fn a_table_aligns_its_columns_and_escapes_its_cells() {
        let mut table = Table::new(["NAME", "N"]);
        table.row(["é\x1b[2J\n", "1"]);
        assert_eq!(table.to_string(), "  NAME          N\n  é\\u{1b}[2J\\n  1\n");
    }
}
