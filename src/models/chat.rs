//! Renders a conversation by the model's own template, in the Jinja dialect of transformers.

use std::collections::BTreeMap;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde_json::Value as Json;

use super::jinja::{self, refusal};
use super::named_tokens::NamedTokens;
use super::{EncodeError, LoadError, files};

const NAME: &str = "chat_template";
const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const ROLES: [&str; 8] =
    ["system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"];

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub(super) role: String,
    pub(super) content: String,
}

impl Message {
    /// A turn by `role`, usually `system`, `user` or `assistant`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// A turn by the user.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }
}

pub(super) struct ChatTemplate {
    source: String,
    /// A malformed template fails only conversations: plain completion does not need it.
    compiled: Result<Environment<'static>, Error>,
}

impl ChatTemplate {
    pub fn load(dir: &Path) -> Result<Option<Self>, LoadError> {
        let named = NamedTokens::read(dir)?;
        let file = files::read_optional(&dir.join(files::CHAT_TEMPLATE))?;
        let Some(source) = file.as_deref().or_else(|| default_template(&named.config[NAME])) else {
            return Ok(None);
        };
        files::read_optional_object(&dir.join(files::SPECIAL_TOKENS))?;
        let compiled = compile(source).map(|mut environment| {
            for name in SPECIAL_TOKENS {
                if let Some(token) = named.text(name) {
                    environment.add_global(name, token.to_owned());
                }
            }
            environment
        });
        Ok(Some(Self { source: source.to_owned(), compiled }))
    }

    /// Whether `role` is a usual one, or a word that the template has in quotes.
    pub fn knows_role(&self, role: &str) -> bool {
        let is_word = role.chars().all(|it| it.is_alphanumeric() || it == '_' || it == '-');
        ROLES.iter().any(|usual| usual.eq_ignore_ascii_case(role))
            || is_word && self.quoted().any(|it| it == role)
    }

    /// The source, cut at its quotation marks. Its string literals are among the parts.
    pub fn quoted(&self) -> impl Iterator<Item = &str> {
        self.source.split(['"', '\''])
    }

    pub fn render(&self, messages: &[Message]) -> Result<String, EncodeError> {
        let failed = |cause: &Error| EncodeError::ChatTemplate(cause.to_string());
        let turn = |turn: &Message| context! { role => turn.role.clone(), content => turn.content.clone() };
        let messages = Value::from(messages.iter().map(turn).collect::<Vec<_>>());
        let context = context! { messages, add_generation_prompt => true, tools => (), documents => () };
        let template = self.compiled.as_ref().map_err(failed)?.get_template(NAME);
        template.and_then(|template| template.render(context)).map_err(|cause| failed(&cause))
    }
}

/// A template is a string, or a list of named ones.
fn default_template(json: &Json) -> Option<&str> {
    match json {
        Json::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        _ => json.as_str(),
    }
}

fn compile(source: &str) -> Result<Environment<'static>, Error> {
    if source.trim().is_empty() {
        return Err(Error::new(ErrorKind::SyntaxError, "it is empty"));
    }
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja::add_to(&mut environment);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(refusal(message)));
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(refusal)
    });
    environment.add_filter("tojson", to_json);
    // Jinja reads every line ending as a line feed.
    let source = without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
    environment.add_template_owned(NAME, jinja::with_percent_formatting(&source))?;
    Ok(environment)
}

/// `{% generation %}` only marks the assistant's text for training. A block that is always taken
/// stands in for it, which keeps its effect on the whitespace around it.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}

/// Python's `json.dumps`. Jinja's own filter escapes HTML, which models were not trained on.
fn to_json(value: Serde<Json>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| refusal("separators must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()],
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (sort_keys, ensure_ascii) = (flag("sort_keys")?, flag("ensure_ascii")?);
    options.assert_all_used()?;

    let text = JsonStyle { indent, comma, colon, sort_keys }.write(&value.0, 0);
    if !ensure_ascii {
        return Ok(text);
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(text.encode_utf16().map(escape).collect())
}

struct JsonStyle {
    indent: Option<usize>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

impl JsonStyle {
    fn write(&self, value: &Json, depth: usize) -> String {
        let member = |(key, value): (&String, &Json)| {
            format!("{}{}{}", Json::from(key.as_str()), self.colon, self.write(value, depth + 1))
        };
        let (open, items, close): (_, Vec<_>, _) = match value {
            Json::Array(items) => ('[', items.iter().map(|item| self.write(item, depth + 1)).collect(), ']'),
            Json::Object(map) if self.sort_keys => {
                ('{', BTreeMap::from_iter(map).into_iter().map(member).collect(), '}')
            }
            Json::Object(map) => ('{', map.iter().map(member).collect(), '}'),
            scalar => return scalar.to_string(),
        };
        let line = |depth: usize| match self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", " ".repeat(indent * depth)),
            _ => String::new(),
        };
        let body = items.join(&format!("{}{}", self.comma, line(depth + 1)));
        format!("{open}{}{body}{}{close}", line(depth + 1), line(depth))
    }
}
