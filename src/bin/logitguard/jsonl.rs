//! JSON Lines, in and out.

use std::io::{Read, Write};
use std::path::Path;

use encoding_rs::UTF_8;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::failure::{Failure, LineError};

pub type Object = Map<String, Value>;

/// A JSON Lines file: UTF-8 or, with a byte order mark, UTF-16; any line ending; blank lines allowed.
pub struct Lines {
    /// Meant to be UTF-8. Each line is checked by itself, so that a damaged one fails alone.
    bytes: Vec<u8>,
}

impl Lines {
    /// `-` is standard input. An empty file is refused: a failed export must not pass as a clean run.
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let unreadable = |cause: String| Failure::Input(format!("cannot read {}: {cause}", path.display()));
        let mut bytes = Vec::new();
        let read = match path.to_str() {
            Some("-") => std::io::stdin().read_to_end(&mut bytes),
            _ => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
        };
        read.map_err(|error| unreadable(error.to_string()))?;
        let (text, encoding, malformed) = UTF_8.decode(&bytes);
        if malformed && encoding != UTF_8 {
            return Err(unreadable(format!("it is not valid {}", encoding.name())));
        }
        let lines = Self { bytes: if encoding == UTF_8 { bytes } else { text.into_owned().into_bytes() } };
        if lines.objects().next().is_none() {
            return Err(Failure::Input(format!("{} is empty", path.display())));
        }
        Ok(lines)
    }

    /// Each line that is not blank, with its number.
    pub fn objects(&self) -> impl Iterator<Item = (usize, Result<Object, LineError>)> {
        let ending = if self.bytes.contains(&b'\n') { b'\n' } else { b'\r' };
        let lines = self.bytes.split(move |&byte| byte == ending);
        // Files that were joined end to end have a byte order mark on later lines too.
        let lines = (1..).zip(lines.map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)));
        lines.filter(|(_, line)| !line.trim_ascii().is_empty()).map(|(number, line)| (number, object(line)))
    }
}

fn object(line: &[u8]) -> Result<Object, LineError> {
    let text = str::from_utf8(line).map_err(|_| LineError::broken("not UTF-8"))?;
    serde_json::from_str(text).map_err(|error| {
        // The parser sees one line, so the line in its message would mislead.
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
        let is_python = rest.starts_with(b"NaN") || rest.starts_with(b"Infinity");
        let hint = if is_python {
            r#"; JSON has no NaN or Infinity, so write a logit as "nan", "inf" or "-inf""#
        } else if error.is_eof() || !text.trim_start().starts_with('{') {
            "; each line must be one whole object, with no comments, and no list or code fence around them"
        } else {
            ""
        };
        LineError::broken(format_args!("not a JSON object: {cause} at column {}{hint}", error.column()))
    })
}

/// Reads an object into `T`. An error names the key that it concerns.
pub fn fields<T: DeserializeOwned>(object: Object) -> Result<T, String> {
    let mut value = Value::Object(object);
    make_whole(&mut value);
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}

/// Reads `7.0`, as data frames write a whole number, as `7`. From 2^53 on, digits may have been lost.
fn make_whole(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole),
        Value::Object(fields) => fields.values_mut().for_each(make_whole),
        _ => {
            let is_whole = |number: &f64| {
                number.to_bits() == (*number as i64 as f64).to_bits() && number.abs() < (1u64 << 53) as f64
            };
            if let Some(whole) = value.as_f64().filter(is_whole) {
                *value = (whole as i64).into();
            }
        }
    }
}

pub fn print(line: &impl Serialize) -> std::io::Result<()> {
    let mut stdout = std::io::stdout().lock();
    serde_json::to_writer(&mut stdout, line)?;
    writeln!(stdout)
}
