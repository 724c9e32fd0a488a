//! A recorded case: one row of logits, and the request that sampled it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use logitguard::limits::MAX_VOCAB_SIZE;
use logitguard::models::read_safetensors_header;
use logitguard::{DegenerateTokens, Dtype, RequestState, Sampler, SamplerConfig, SamplingParams, TokenId};
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde_json::Value;

use crate::jsonl::{Object, fields};
use crate::setup::{OnNan, SamplerArgs};

#[derive(Deserialize)]
struct CaseLine {
    logits: Value,
    vocab_size: Option<usize>,
    params: Option<SamplingParams>,
    prompt_token_ids: Option<Vec<TokenId>>,
    output_token_ids: Option<Vec<TokenId>>,
    child_index: Option<u32>,
    grammar_mask: Option<Vec<u32>>,
    eos_token_ids: Option<Vec<TokenId>>,
    degenerate: Option<Degenerate>,
    on_nan: Option<OnNan>,
}

#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
struct Degenerate {
    token_ids: Vec<TokenId>,
    run_length: Option<usize>,
    #[serde(default)]
    pinned: bool,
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
    vocab_size: usize,
    eos_token_ids: Vec<TokenId>,
    degenerate: Option<Degenerate>,
    on_nan: Option<OnNan>,
}

impl Shape {
    /// What the case recorded wins over the flags.
    pub fn sampler(&self, args: &SamplerArgs) -> logitguard::Result<Sampler> {
        let mut config = args
            .configure(SamplerConfig::new(self.vocab_size).with_eos_token_ids(self.eos_token_ids.clone()));
        if let Some(Degenerate { token_ids, run_length, pinned }) = self.degenerate.clone() {
            let declared = DegenerateTokens::new(token_ids)?
                .with_run_length(run_length.unwrap_or(DegenerateTokens::DEFAULT_RUN_LENGTH))?;
            config = config.with_degenerate_tokens(declared).with_degenerate_pinned(pinned);
        }
        let nan_policy = self.on_nan.map_or(config.nan_policy(), Into::into);
        Sampler::new(args.backend(), config.with_nan_policy(nan_policy))
    }
}

pub struct Case {
    pub grammar_mask: Option<Vec<u32>>,
    pub row: Vec<u8>,
    pub state: RequestState,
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
        if let Some(version) =
            line.get("case_version").filter(|version| !version.is_null() && version.as_f64() != Some(1.0))
        {
            return Err(format!("case_version is {version}, and this release reads only 1"));
        }
        let line: CaseLine = fields(line)?;
        let (dtype, row) = match line.logits {
            Value::Array(values) => (Dtype::F32, inline_row(&values)?),
            Value::Object(place) => {
                let place: StoredRow = fields(place).map_err(|error| format!("logits: {error}"))?;
                let path = self.folder.join(&place.file);
                self.stored_row(&path, &place)
                    .map_err(|error| format!("logits: {}: {error}", path.display()))?
            }
            _ => return Err("logits: expected a list, or an object with file, tensor and row".into()),
        };
        let width = row.len() / dtype.size();
        let vocab_size = line.vocab_size.unwrap_or(width);
        if vocab_size == 0 || vocab_size > width {
            return Err(format!(
                "vocab_size is {vocab_size}, but it must be from 1 to the {width} logits of the row"
            ));
        }
        let state =
            RequestState::new(line.params.unwrap_or_default(), &line.prompt_token_ids.unwrap_or_default())
                .with_output(&line.output_token_ids.unwrap_or_default())
                .with_child_index(line.child_index.unwrap_or(0));
        let (eos_token_ids, degenerate) = (line.eos_token_ids.unwrap_or_default(), line.degenerate);
        let shape = Shape { dtype, width, vocab_size, eos_token_ids, degenerate, on_nan: line.on_nan };
        Ok((shape, Case { grammar_mask: line.grammar_mask, row, state }))
    }

    /// Reads one row and the header, not the whole file.
    fn stored_row(
        &mut self,
        path: &Path,
        place: &StoredRow,
    ) -> Result<(Dtype, Vec<u8>), logitguard::BoxError> {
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

fn inline_row(values: &[Value]) -> Result<Vec<u8>, String> {
    let mut row = Vec::with_capacity(4 * values.len());
    for (index, value) in values.iter().enumerate() {
        let logit = match value {
            Value::Number(number) => {
                number.as_f64().map(|number| number as f32).filter(|logit| logit.is_finite())
            }
            Value::String(word) if !word.contains(|c: char| c.is_ascii_digit()) => word.parse().ok(),
            _ => None,
        };
        let expected = r#"a number that fits an f32, "nan", "inf" or "-inf""#;
        row.extend(
            logit.ok_or_else(|| format!("logits[{index}]: got {value}, expected {expected}"))?.to_ne_bytes(),
        );
    }
    Ok(row)
}
