//! What Python's Jinja does in chat templates, and minijinja does not.

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

const PERCENT: &str = "python_percent";
/// Operands within operands, each of which is read once more.
const MAX_NESTING: usize = 16;

pub(super) fn add_to(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(method);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    environment.add_filter(PERCENT, |state: &State, left: Value, values: Value| {
        let Some(text) = left.as_str() else {
            return state
                .env()
                .compile_expression("left % values")?
                .eval(minijinja::context! { left, values });
        };
        let values =
            if values.kind() == ValueKind::Seq { values.try_iter()?.collect() } else { vec![values] };
        format(FormatStyle::Printf, text, &values).map(Value::from)
    });
}

pub(super) fn refusal(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let separator = || match from_args(args)? {
        ("",) => Err(refusal("empty separator")),
        (separator,) => Ok::<&str, _>(separator),
    };
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => {
            text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()
        }
        (Some(text), "removesuffix") => {
            text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()
        }
        (Some(text), "partition") => {
            let middle = separator()?;
            Value::from_iter(text.split_once(middle).map_or([text, "", ""], |(a, b)| [a, middle, b]))
        }
        (Some(text), "rpartition") => {
            let middle = separator()?;
            Value::from_iter(text.rsplit_once(middle).map_or(["", "", text], |(a, b)| [a, middle, b]))
        }
        (Some(text), "rsplit") => {
            // It is `split`, seen in a mirror.
            let mirror = |text: &str| Value::from(String::from_iter(text.chars().rev()));
            let args =
                Vec::from_iter(args.iter().map(|arg| arg.as_str().map_or_else(|| arg.clone(), mirror)));
            let parts = method(state, &mirror(text), "split", &args)?.reverse()?;
            parts.try_iter()?.filter_map(|part| part.as_str().map(mirror)).collect()
        }
        (Some(_), "index" | "rindex") => {
            let found = method(state, value, &name.replace("index", "find"), args)?;
            (found != Value::from(-1)).then_some(found).ok_or_else(|| refusal("substring not found"))?
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(args)?;
            value
                .try_iter()?
                .position(|item| item == *wanted)
                .ok_or_else(|| refusal("it is not in the list"))?
                .into()
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args)?,
    })
}

/// Turns `left % operand` into a call of a filter, since minijinja's `%` takes only numbers.
///
/// A filter binds more tightly than `%`. Where that would change the meaning, as in `a * b % c`, the `%` stays.
pub(super) fn with_percent_formatting(mut rest: &str) -> String {
    let (mut done, mut tag_end, mut in_product, mut braces) = (String::new(), None, false, 0);
    // For each operand that is open, the length of what follows it.
    let mut open = Vec::new();
    while !rest.is_empty() {
        let mut len = rest.ceil_char_boundary(1);
        match tag_end {
            None if rest.starts_with("{{") => (tag_end, len) = (Some("}}"), 2),
            None if rest.starts_with("{#") => len = rest.find("#}").unwrap_or(rest.len()),
            None if rest.starts_with("{%") => {
                match rest[2..].trim_start_matches(['-', '+']).trim_start().starts_with("raw") {
                    true => len = rest.find("endraw").unwrap_or(rest.len()),
                    false => (tag_end, len) = (Some("%}"), 2),
                }
            }
            Some(_) if rest.starts_with('{') => braces += 1,
            Some(_) if rest.starts_with('}') && braces > 0 => braces -= 1,
            Some(end) if rest.starts_with(end) => (tag_end, in_product) = (None, false),
            Some(_) if rest.starts_with(['"', '\'']) => len = term_len(rest),
            Some(_) if rest.starts_with(['*', '/']) => in_product = true,
            Some(_) if rest.starts_with('%') => {
                let after = rest[1..].trim_start();
                let next = &after[if open.len() < MAX_NESTING { operand_len(after) } else { 0 }..];
                let word = next.trim_start().split(|it: char| !it.is_alphanumeric()).next();
                let binds_tighter = word == Some("is") || next.trim_start().starts_with("**");
                let is_literal = done.trim_end().ends_with(['"', '\'']);
                in_product |= binds_tighter;
                if (is_literal || !in_product) && !binds_tighter && next.len() < after.len() {
                    done.extend(["|", PERCENT, "("]);
                    open.push(next.len());
                    (rest, len) = (after, 0);
                }
            }
            _ => {}
        }
        done += &rest[..len];
        rest = &rest[len..];
        while open.pop_if(|&mut left| left >= rest.len()).is_some() {
            done.push(')');
        }
    }
    done
}

/// The length of the string or the brackets that `code` begins with, or else of its first character.
fn term_len(code: &str) -> usize {
    let (mut depth, mut quote, mut is_escaped) = (0, None, false);
    for (at, character) in code.char_indices() {
        match (quote, character) {
            _ if is_escaped => is_escaped = false,
            (Some(_), '\\') => is_escaped = true,
            (Some(open), _) if open == character => quote = None,
            (None, '"' | '\'') => quote = Some(character),
            (None, '(' | '[' | '{') => depth += 1,
            (None, ')' | ']' | '}') => depth -= 1,
            _ => {}
        }
        if depth <= 0 && quote.is_none() {
            return at + character.len_utf8();
        }
    }
    code.len()
}

/// The length of a value with its attributes, indices, calls and filters, which all bind more tightly than `%`.
fn operand_len(code: &str) -> usize {
    let is_word = |it: char| it.is_alphanumeric() || it == '_';
    let mut rest = code.trim_start_matches(|it: char| it == '-' || it.is_whitespace());
    loop {
        let is_number = rest.starts_with(|it: char| it.is_ascii_digit());
        let after_word = rest.trim_start_matches(|it| is_word(it) || is_number && it == '.');
        let has_exponent = is_number && rest[..rest.len() - after_word.len()].ends_with(['e', 'E']);
        rest = match after_word.strip_prefix(['-', '+']).filter(|_| has_exponent) {
            Some(exponent) => exponent.trim_start_matches(is_word),
            None => after_word,
        };
        while let next = rest.trim_start()
            && next.starts_with(['(', '[', '{', '"', '\''])
        {
            rest = &next[term_len(next)..];
        }
        match rest.trim_start().strip_prefix(['.', '|']) {
            Some(next) => rest = next.trim_start(),
            None => return code.len() - rest.len(),
        }
    }
}
