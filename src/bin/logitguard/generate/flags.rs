//! A flag for each key of a `params` object. The flags are turned into such an object, so that flags and
//! files share one reader.

use std::convert::Infallible;

use clap::{Arg, ArgAction, ArgMatches, Command};
use logitguard::{ParamOverrides, SamplingParams, TokenId};
use serde::Serialize;
use serde_json::{Number, Value, json};

use crate::jsonl::{Object, fields};

#[derive(clap::Args, Serialize)]
#[command(next_help_heading = "Sampling parameters")]
pub struct ParamFlags {
    #[command(flatten)]
    #[serde(flatten)]
    sampler: SamplerFlags,
    /// Report the prompt's logprobs, with this many of the best tokens
    #[arg(long, value_name = "N")]
    prompt_logprobs: Option<usize>,
    /// Stop at this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Keep the stop in the text
    #[arg(long)]
    include_stop_str_in_output: bool,
    /// Whether the text leaves out control tokens [default: true]
    #[arg(long, value_name = "BOOL")]
    skip_special_tokens: Option<bool>,
    /// Begin the text with the prompt
    #[arg(long)]
    echo: bool,
    /// Sequences to generate for each prompt [default: 1]
    #[arg(short, long, value_name = "N")]
    n: Option<usize>,
}

impl ParamFlags {
    pub fn to_object(&self) -> Object {
        json!(self).as_object().cloned().unwrap_or_default()
    }

    /// Whether a flag asks for what a stream of text cannot show.
    pub fn needs_json(&self) -> bool {
        ["logprobs", "return_entropy", "logprob_token_ids", "return_kept"]
            .iter()
            .any(|&key| self.sampler.0.contains_key(key))
            || self.prompt_logprobs.is_some()
            || self.n > Some(1)
    }
}

/// The flags that were given, of those that [`SamplingParams::keys`] lists.
#[derive(Serialize)]
struct SamplerFlags(Object);

/// A plain value needs no entry here. Only a list or an object has a syntax of its own.
fn flag((name, help): (&'static str, &'static str)) -> Arg {
    let arg = Arg::new(name).long(&*name.replace('_', "-").leak()).help(help.replace('`', ""));
    let list = arg.clone().action(ArgAction::Append).value_name("ID,...");
    let words =
        |alias| list.clone().alias(alias).value_parser(word).help(format!("{help} Give one flag for each."));
    let is_switch = fields::<ParamOverrides>(Object::from_iter([(name.to_owned(), true.into())])).is_ok();
    match name {
        "logit_bias" => list.value_name("ID=BIAS").value_delimiter(',').value_parser(bias),
        "allowed_token_ids" | "stop_token_ids" | "logprob_token_ids" => {
            list.value_delimiter(',').value_parser(plain)
        }
        "bad_words" => words("bad-word"),
        "stop_words" => words("stop-word"),
        "repetition_detection" => arg.value_name("MIN,MAX,COUNT[,end_thinking]").value_parser(repetition),
        "samplers" => arg.value_name("NAME,...").value_parser(names),
        "dry_sequence_breakers" => (list.alias("dry-sequence-breaker").value_name("TEXT|JSON"))
            .allow_hyphen_values(true)
            .value_parser(breakers)
            .help(format!("{help} Give one flag for each text, or a JSON list [default: newline : \" *]")),
        "thinking_params" => {
            arg.value_name("JSON").value_parser(|text: &str| serde_json::from_str::<Value>(text))
        }
        _ if is_switch => {
            arg.action(ArgAction::Set).num_args(0).default_missing_value("true").value_parser(plain)
        }
        _ => arg.value_name("VALUE").allow_negative_numbers(true).value_parser(plain),
    }
}

impl clap::Args for SamplerFlags {
    fn augment_args(command: Command) -> Command {
        command.args(SamplingParams::keys().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for SamplerFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = SamplingParams::keys().filter_map(|key @ (name, _)| {
            let mut values = matches.get_many::<Value>(name)?.cloned();
            let value = match flag(key).get_action() {
                _ if name == "logit_bias" => {
                    Value::Object(values.filter_map(|it| it.as_object().cloned()).flatten().collect())
                }
                _ if name == "dry_sequence_breakers" => {
                    values.filter_map(|it| it.as_array().cloned()).flatten().collect()
                }
                ArgAction::Append => values.collect(),
                _ => values.next()?,
            };
            Some((name.to_owned(), value))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}

/// A number, `true`, `false` or a name. Whether it suits the parameter is for the reader of `params` to say.
fn plain(text: &str) -> Result<Value, &'static str> {
    let text = text.trim();
    let exact = text
        .parse::<i128>()
        .ok()
        .and_then(Number::from_i128)
        .map(Value::from)
        .or(text.parse::<bool>().ok().map(Value::from));
    match (exact, text.parse::<f64>()) {
        (Some(value), _) => Ok(value),
        (_, Ok(number)) if number.is_finite() => Ok(number.into()),
        // JSON has no NaN: it would turn into null, and so into the default.
        (_, Ok(_)) => Err("expected a finite number"),
        _ => Ok(text.into()),
    }
}

fn bias(text: &str) -> Result<Value, &'static str> {
    let (id, bias) = text.split_once(['=', ':']).ok_or("expected ID=BIAS")?;
    let id: TokenId = id.trim().parse().map_err(|_| "expected a token id before the =")?;
    let is_ban = bias.trim().parse() == Ok(f64::NEG_INFINITY);
    Ok(json!({id.to_string(): if is_ban { "-inf".into() } else { plain(bias)? }}))
}

fn numbers(text: &str) -> Result<Vec<u32>, &'static str> {
    text.split(',').map(|id| id.trim().parse().map_err(|_| "expected whole numbers between commas")).collect()
}

fn word(text: &str) -> Result<Value, &'static str> {
    numbers(text).map(Value::from)
}

/// llama.cpp puts semicolons between them.
fn names(text: &str) -> Result<Value, Infallible> {
    Ok(text.split([',', ';']).map(str::trim).filter(|name| !name.is_empty()).collect())
}

fn breakers(text: &str) -> Result<Value, Infallible> {
    Ok(serde_json::from_str(text).map_or_else(|_| json!([text]), Value::Array))
}

fn repetition(text: &str) -> Result<Value, &'static str> {
    let (text, action) = match text.rsplit_once(',') {
        Some((numbers, action)) if text.matches(',').count() == 3 => (numbers, Some(action.trim())),
        _ => (text, None),
    };
    let [min, max, count] = numbers(text)?[..] else { return Err("expected three numbers") };
    Ok(json!({"min_pattern_size": min, "max_pattern_size": max, "min_count": count, "action": action}))
}
