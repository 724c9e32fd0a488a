//! Whether a reply shows a healthy server, a corrupt one, or neither.

use std::collections::HashMap;

use serde::Serialize;

use super::reply::{Answer, Problem, Reply};

/// Shorter texts, such as `11` or `...`, are mostly one character by chance.
const MIN_CHARS: usize = 8;
/// The longest repeating unit that is looked for. Nearly every token is shorter.
const MAX_UNIT_CHARS: usize = 32;
const MIN_REPEATS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Healthy,
    Degenerate,
    Inconclusive,
}

/// Judges a canary, and says why. `was_right`: an earlier one held the expected answer.
pub fn canary(reply: &Reply, expected: &str, was_right: bool) -> (Verdict, &'static str) {
    let answer = match reply {
        Ok(answer) => answer,
        Err(failed) => {
            return match failed.problem {
                Problem::Corruption => (Verdict::Degenerate, "the server reports corruption"),
                Problem::Unavailable => (Verdict::Inconclusive, "overloaded or failing"),
                Problem::TimedOut => (Verdict::Inconclusive, "timed out"),
                Problem::Rejected => (Verdict::Inconclusive, "rejected"),
                Problem::Unreachable => (Verdict::Inconclusive, "unreachable"),
                Problem::Down => (Verdict::Inconclusive, "down"),
            };
        }
    };
    if holds(answer.text(), expected) {
        (Verdict::Healthy, "the expected answer")
    } else if let Some(reason) = degeneracy(answer) {
        (Verdict::Degenerate, reason)
    } else if !answer.text().trim().is_empty() {
        (Verdict::Inconclusive, "not the expected answer")
    } else if was_right {
        // A server stuck on a special token has nothing to print.
        (Verdict::Degenerate, "empty after having been right")
    } else {
        (Verdict::Inconclusive, "empty")
    }
}

/// Whether an answer to the load is worth a canary.
pub fn is_suspicious(answer: &Answer) -> bool {
    answer.text().trim().is_empty() || degeneracy(answer).is_some()
}

/// Finds `expected` in any case, but not inside a longer word: "comparison" does not hold "Paris".
/// Only ASCII joins words, as other scripts may not put spaces between them.
fn holds(text: &str, expected: &str) -> bool {
    let (text, expected) = (text.to_lowercase(), expected.trim().to_lowercase());
    let in_word = |c: char| c.is_ascii_alphanumeric();
    let joined = |left: &str, right: &str| left.ends_with(in_word) && right.starts_with(in_word);
    text.match_indices(&expected)
        .any(|(at, found)| !joined(&text[..at], found) && !joined(found, &text[at + found.len()..]))
}

fn degeneracy(answer: &Answer) -> Option<&'static str> {
    pattern(&answer.content).or_else(|| pattern(&answer.reasoning))
}

fn pattern(text: &str) -> Option<&'static str> {
    let chars: Vec<char> = text.chars().collect();
    if text.contains("!!!!") {
        // Token 0 in most byte-level vocabularies, and what argmax makes of a row of NaN.
        Some("a run of !")
    } else if chars.len() < MIN_CHARS {
        None
    } else if is_mostly_one_character(&chars) {
        Some("one character is over half the text")
    } else if (1..=MAX_UNIT_CHARS).any(|unit| is_mostly_repeats(&chars, unit)) {
        Some("one short unit repeated")
    } else {
        None
    }
}

fn is_mostly_one_character(chars: &[char]) -> bool {
    let mut counts = HashMap::<char, usize>::new();
    for &c in chars {
        *counts.entry(c).or_default() += 1;
    }
    counts.values().any(|count| count * 2 > chars.len())
}

/// Whether one stretch with a period of `unit` covers over half the text: a fault may begin mid-answer.
fn is_mostly_repeats(chars: &[char], unit: usize) -> bool {
    let needed = (unit * MIN_REPEATS).max(chars.len() / 2 + 1);
    let mut stretch = unit;
    chars.iter().zip(chars.iter().skip(unit)).any(|(earlier, later)| {
        stretch = if earlier == later { stretch + 1 } else { unit };
        stretch >= needed
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::Verdict::{Degenerate, Healthy, Inconclusive};
    use super::*;
    use crate::hunt::reply::parse;

    fn of_message(message: Value, expected: &str, was_right: bool) -> Verdict {
        canary(&parse(200, &json!({"choices": [{"message": message}]}).to_string()), expected, was_right).0
    }

    #[track_caller]
    fn assert_all(verdict: Verdict, texts: &[&str]) {
        for text in texts {
            assert_eq!(of_message(json!({"content": text}), "Paris", true), verdict, "{text:?}");
        }
    }

    #[test]
    fn the_expected_answer_is_healthy_whatever_surrounds_it() {
        assert_all(Healthy, &["Paris", "**PARIS**.", "It is paris!!!!!!!!", "首都是Paris。", "İİ Paris"]);
        assert_eq!(of_message(json!({"content": "首都是巴黎。"}), "巴黎", false), Healthy);
        assert_eq!(of_message(json!({"content": "1111"}), "1111", false), Healthy);
    }

    #[test]
    fn the_expected_answer_inside_a_longer_word_does_not_count() {
        assert_all(Degenerate, &[&" comparison".repeat(8)]);
    }

    #[test]
    fn short_or_wrong_but_sane_answers_are_inconclusive() {
        assert_all(Inconclusive, &["A", "11", "...", "No!!!", "hahaha", "It is Lyon.", "no, no, no"]);
    }

    #[test]
    fn four_exclamation_marks_are_degenerate() {
        assert_all(Degenerate, &["!!!!", "The capital of France is!!!!"]);
    }

    #[test]
    fn one_character_over_half_the_text_is_degenerate() {
        assert_all(Degenerate, &["00a00b00c00", "\n\n\n\n\n\n\n\n\nx", &"\u{fffd}".repeat(8)]);
    }

    #[test]
    fn one_short_unit_repeated_is_degenerate() {
        let late = format!("The capital{} of", " of the".repeat(6));
        assert_all(Degenerate, &["abababab", " the the the the th", &"<|endoftext|>".repeat(4), &late]);
    }

    #[test]
    fn multi_byte_text_is_judged_by_characters_not_bytes() {
        assert_all(
            Inconclusive,
            &["Столица Франции — Париж.", "フランスの首都はパリです。", "😀😁😂😃😄😅😆😇", "好好好"],
        );
        assert_all(Degenerate, &[&"的".repeat(8), &"你好".repeat(5), &"😀 ".repeat(6)]);
    }

    #[test]
    fn empty_is_degenerate_only_after_having_been_right() {
        for message in [json!({"content": ""}), json!({"content": " \n"}), json!({"content": null})] {
            assert_eq!(of_message(message.clone(), "Paris", false), Inconclusive);
            assert_eq!(of_message(message, "Paris", true), Degenerate);
        }
    }

    #[test]
    fn reasoning_is_judged_when_there_is_no_content() {
        for key in ["reasoning_content", "reasoning"] {
            let of = |content: Value, text| of_message(json!({"content": content, key: text}), "Paris", true);
            assert_eq!(of(json!(null), "That would be Paris, so"), Healthy);
            assert_eq!(of(json!(null), "The user asks about"), Inconclusive);
            assert_eq!(of(json!(null), "!!!!!!"), Degenerate);
            assert_eq!(of(json!("!!!!!!"), "That would be Paris."), Degenerate);
            assert_eq!(of(json!([{"type": "text", "text": "Paris"}]), "Easy."), Healthy);
        }
    }

    #[test]
    fn corruption_errors_are_degenerate_and_no_other_error_is() {
        let of = |status, code| {
            let body = json!({"error": {"code": code, "message": "Paris is unhealthy!!!!"}}).to_string();
            canary(&parse(status, &body), "Paris", true).0
        };
        for code in ["nan_logits", "inf_logits", "degenerate_run", "device_fault"] {
            assert_eq!(of(500, code), Degenerate);
        }
        assert_eq!(of(503, "unhealthy"), Degenerate);
        for (status, code) in [(503, "overloaded"), (429, "queue_full"), (500, "model_error"), (200, "busy")]
        {
            assert_eq!(of(status, code), Inconclusive);
        }
    }

    #[test]
    fn a_body_that_is_no_completion_is_not_an_empty_answer() {
        for body in ["", "<html>Paris</html>", "[]", "null", r#"{"choices": []}"#, r#"{"choices": [7]}"#] {
            assert_eq!(canary(&parse(200, body), "Paris", true).0, Inconclusive, "{body}");
        }
    }
}
