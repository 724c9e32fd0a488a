//! A recorded case: one row of logits, and the request that sampled it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use logitguard::limits::MAX_VOCAB_SIZE;
use logitguard::models::read_safetensors_header;
use logitguard::shards::{Communicator, Threads, even_shard};
use logitguard::{
    BoxError, DegenerateTokens, Dtype, GrammarMasks, Logits, RequestState, Sampler, SamplerConfig,
    SamplingParams, Slot, Step, ThinkingMarkers, TokenId,
};
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde_json::Value;

use crate::jsonl::{Object, fields};
use crate::setup::{OnNan, SamplerArgs};

#[derive(Deserialize)]
struct CaseLine {
    logits: Value,
    raw_logits: Option<Value>,
    previous_logits: Option<Value>,
    row_checks: Option<RowChecks>,
    edits: Option<Vec<(TokenId, Value)>>,
    redraws: Option<u32>,
    vocab_size: Option<usize>,
    params: Option<SamplingParams>,
    prompt_token_ids: Option<Vec<TokenId>>,
    output_token_ids: Option<Vec<TokenId>>,
    child_index: Option<u32>,
    grammar_mask: Option<Vec<u32>>,
    eos_token_ids: Option<Vec<TokenId>>,
    degenerate: Option<Degenerate>,
    on_nan: Option<OnNan>,
    thinking: Option<Thinking>,
}

#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
struct Degenerate {
    token_ids: Vec<TokenId>,
    run_length: Option<usize>,
    #[serde(default)]
    pinned: bool,
}

#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
#[serde(deny_unknown_fields)]
struct Thinking {
    start: Vec<TokenId>,
    end: Vec<TokenId>,
    forced_end: Option<Vec<TokenId>>,
}

#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
#[serde(deny_unknown_fields, expecting = "an object, with zero_token_ids if there are any")]
struct RowChecks {
    #[serde(default)]
    zero_token_ids: Vec<TokenId>,
}

#[derive(Deserialize)]
struct StoredRow {
    file: PathBuf,
    tensor: String,
    row: usize,
}

/// What cases must have in common to share a sampler, and so to be sampled in one step.
#[derive(PartialEq, Eq, Hash)]
pub struct Shape {
    pub dtype: Dtype,
    pub width: usize,
    /// The type of the raw rows, if the cases have them. They are as wide as the others.
    pub raw_dtype: Option<Dtype>,
    vocab_size: usize,
    eos_token_ids: Vec<TokenId>,
    degenerate: Option<Degenerate>,
    on_nan: Option<OnNan>,
    thinking: Option<Thinking>,
    row_checks: Option<RowChecks>,
}

impl Shape {
    /// What the case recorded wins over the flags.
    pub fn sampler(&self, args: &SamplerArgs, rank: Option<Threads>) -> logitguard::Result<Sampler> {
        let config = SamplerConfig::new(self.vocab_size).with_eos_token_ids(self.eos_token_ids.clone());
        let mut config = args.configure(config.with_max_kept(self.vocab_size));
        if let Some(Degenerate { token_ids, run_length, pinned }) = self.degenerate.clone() {
            let declared = DegenerateTokens::new(token_ids)?
                .with_run_length(run_length.unwrap_or(DegenerateTokens::DEFAULT_RUN_LENGTH))?;
            config = config.with_degenerate_tokens(declared).with_degenerate_pinned(pinned);
        }
        if let Some(Thinking { start, end, forced_end }) = self.thinking.clone() {
            let markers = ThinkingMarkers::new(start, end.clone()).with_forced_end(forced_end.unwrap_or(end));
            config = config.with_thinking_markers(markers);
        }
        if let Some(RowChecks { zero_token_ids }) = self.row_checks.clone() {
            config = config.with_row_checks(true).with_zero_token_ids(zero_token_ids);
        }
        let nan_policy = self.on_nan.map_or(config.nan_policy(), Into::into);
        let config = config.with_nan_policy(nan_policy);
        let Some(threads) = rank else { return Sampler::new(args.backend(), config) };
        let ids = even_shard(self.vocab_size, threads.rank(), threads.ranks());
        Sampler::sharded(args.backend(), config.with_threads(1), ids, threads)
    }
}

/// The part of `rows` rows, each `width` wide, that begins with the first of `ids`.
pub fn own_part<'a>(
    bytes: &'a [u8],
    dtype: Dtype,
    rows: usize,
    width: usize,
    ids: &Range<usize>,
) -> logitguard::Result<Logits<'a>> {
    let skipped = if ids.is_empty() || rows == 0 { 0 } else { ids.start };
    let part =
        Logits::from_bytes(bytes.get(skipped * dtype.size()..).unwrap_or_default(), dtype, rows, width)?;
    part.with_width(ids.len())
}

pub struct Case {
    pub grammar_mask: Option<Vec<u32>>,
    pub row: Vec<u8>,
    /// Empty if it has none.
    pub raw_row: Vec<u8>,
    pub edits: Vec<(TokenId, f32)>,
    pub redraws: u32,
    state: RequestState,
    /// The raw row that gave the last token of the output.
    previous_row: Option<(Dtype, Vec<u8>)>,
}

impl Case {
    /// A slot for its request. With a previous row, the request first draws its last token from that again, so that
    /// the sampler has seen both rows.
    pub fn admit(&self, sampler: &mut Sampler) -> Result<Slot, BoxError> {
        let Some((dtype, row)) = &self.previous_row else { return Ok(sampler.resume(&self.state)?) };
        let (&last, earlier) =
            self.state.output().split_last().ok_or("previous_logits needs output_token_ids")?;
        let vocab_size = sampler.config().vocab_size();
        let only_last =
            (0..vocab_size.div_ceil(32) as u32).map(|word| u32::from(word == last / 32) << (last % 32));
        let (mask, logits) = (
            Vec::from_iter(only_last),
            own_part(row, *dtype, 1, row.len() / dtype.size(), &sampler.shard())?,
        );
        let slots = [sampler.resume(&self.state.clone().with_output(earlier))?];
        let ticket =
            sampler.submit(logits, Step::new(&slots).with_masks(GrammarMasks::new(&mask, mask.len())));
        let mut outcomes = ticket.and_then(|ticket| sampler.wait(ticket)).into_iter().flatten();
        if outcomes.any(|outcome| outcome.tokens() == Ok(&[last]) && outcome.end().is_none()) {
            return Ok(slots[0]);
        }
        sampler.discard(slots[0])?;
        Err(format!("previous_logits cannot have given the last token of the output, {last}").into())
    }
}

pub struct CaseReader {
    /// Where the paths in cases start from.
    folder: PathBuf,
    headers: HashMap<PathBuf, (u64, Metadata)>,
}

impl CaseReader {
    pub fn new(case_file: &Path) -> Self {
        Self { folder: case_file.parent().unwrap_or(Path::new("")).to_owned(), headers: HashMap::new() }
    }

    pub fn read(&mut self, line: Object) -> Result<(Shape, Case), String> {
        if let Some(version) = line
            .get("case_version")
            .filter(|version| !version.is_null() && !matches!(version.as_f64(), Some(1.0 | 2.0)))
        {
            return Err(format!("case_version is {version}, and this release reads only 1 and 2"));
        }
        if line.get("audit").is_some_and(Value::is_string)
            && line.get("case_version").is_some_and(|it| it == 2)
        {
            return Err(
                "an audit's incident has no row: give it to `generate --input` to run its request again"
                    .into(),
            );
        }
        let line: CaseLine = fields(line)?;
        let (dtype, row) = self.row("logits", line.logits)?;
        let width = row.len() / dtype.size();
        let vocab_size = line.vocab_size.unwrap_or(width);
        if vocab_size == 0 || vocab_size > width {
            return Err(format!(
                "vocab_size is {vocab_size}, but it must be from 1 to the {width} logits of the row"
            ));
        }
        let (raw_dtype, raw_row) =
            line.raw_logits.map(|raw| self.row("raw_logits", raw)).transpose()?.unzip();
        let raw_row = raw_row.unwrap_or_default();
        if let Some(raw_width) = raw_dtype.map(|it| raw_row.len() / it.size()).filter(|&it| it != width) {
            return Err(format!("raw_logits: got {raw_width} values, expected {width}, as logits has"));
        }
        let edits = edits(&line.edits.unwrap_or_default(), vocab_size)?;
        let state =
            RequestState::new(line.params.unwrap_or_default(), &line.prompt_token_ids.unwrap_or_default())
                .with_output(&line.output_token_ids.unwrap_or_default())
                .with_child_index(line.child_index.unwrap_or(0));
        let (eos_token_ids, degenerate) = (line.eos_token_ids.unwrap_or_default(), line.degenerate);
        let (on_nan, thinking, row_checks) = (line.on_nan, line.thinking, line.row_checks);
        let previous_row = line.previous_logits.map(|row| self.row("previous_logits", row)).transpose()?;
        let shape = Shape {
            dtype,
            width,
            raw_dtype,
            vocab_size,
            eos_token_ids,
            degenerate,
            on_nan,
            thinking,
            row_checks,
        };
        Ok((
            shape,
            Case {
                grammar_mask: line.grammar_mask,
                row,
                raw_row,
                edits,
                redraws: line.redraws.unwrap_or(0),
                state,
                previous_row,
            },
        ))
    }

    /// The row under `key`, inline or in a file.
    fn row(&mut self, key: &str, value: Value) -> Result<(Dtype, Vec<u8>), String> {
        match value {
            Value::Array(values) => Ok((Dtype::F32, inline_row(key, &values)?)),
            Value::Object(place) => {
                let place: StoredRow = fields(place).map_err(|error| format!("{key}: {error}"))?;
                let path = self.folder.join(&place.file);
                self.stored_row(&path, &place).map_err(|error| format!("{key}: {}: {error}", path.display()))
            }
            _ => Err(format!("{key}: expected a list, or an object with file, tensor and row")),
        }
    }

    /// Reads one row and the header, not the whole file.
    fn stored_row(&mut self, path: &Path, place: &StoredRow) -> Result<(Dtype, Vec<u8>), BoxError> {
        let mut file = File::open(path)?;
        let damaged = |cause| format!("not a whole safetensors file: {cause}");
        let (data_start, header) = match self.headers.entry(path.to_owned()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(read_safetensors_header(&mut file).map_err(damaged)?),
        };
        let tensor =
            header.info(&place.tensor).ok_or_else(|| format!("there is no tensor {:?}", place.tensor))?;
        let dtype = match tensor.dtype {
            safetensors::Dtype::F32 => Dtype::F32,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::BF16 => Dtype::Bf16,
            other => return Err(format!("the tensor is {other}, not F32, F16 or BF16").into()),
        };
        let [rows, width] = tensor.shape[..] else {
            return Err(format!("the tensor has the shape {:?}, not two dimensions", tensor.shape).into());
        };
        if place.row >= rows {
            return Err(format!("row {} is past the tensor's {rows} rows", place.row).into());
        }
        // Hundreds of cases are held at once, each with a copy of its row, so the size needs a bound.
        if width > MAX_VOCAB_SIZE {
            return Err(format!("a row has {width} logits, expected at most {MAX_VOCAB_SIZE}").into());
        }
        let mut row = vec![0; width * dtype.size()];
        file.seek(SeekFrom::Start(*data_start + (tensor.data_offsets.0 + place.row * row.len()) as u64))?;
        file.read_exact(&mut row)?;
        Ok((dtype, row))
    }
}

/// A number that fits, or a word such as "nan".
fn number(value: &Value) -> Option<f32> {
    match value {
        Value::Number(number) => number.as_f64().map(|number| number as f32).filter(|it| it.is_finite()),
        Value::String(word) if !word.contains(|c: char| c.is_ascii_digit()) => word.parse().ok(),
        _ => None,
    }
}

fn inline_row(key: &str, values: &[Value]) -> Result<Vec<u8>, String> {
    let mut row = Vec::with_capacity(4 * values.len());
    for (index, value) in values.iter().enumerate() {
        let expected = r#"a number that fits an f32, "nan", "inf" or "-inf""#;
        let logit =
            number(value).ok_or_else(|| format!("{key}[{index}]: got {value}, expected {expected}"))?;
        row.extend(logit.to_ne_bytes());
    }
    Ok(row)
}

/// They are checked here, since the sampler would refuse the whole step for one bad edit.
fn edits(pairs: &[(TokenId, Value)], vocab_size: usize) -> Result<Vec<(TokenId, f32)>, String> {
    let edit = |(index, (id, delta)): (usize, &(TokenId, Value))| match number(delta) {
        Some(delta) if delta < f32::INFINITY && (*id as usize) < vocab_size => Ok((*id, delta)),
        _ => Err(format!(
            r#"edits[{index}]: got [{id}, {delta}], expected an id below {vocab_size}, and a finite number or "-inf""#
        )),
    };
    pairs.iter().enumerate().map(edit).collect()
}
