//! Reads tensors from safetensors files. They are streamed, not mapped: a mapping would count as a
//! second copy while it is repacked, and would kill the process if the file shrank.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::tensor::{Metadata, TensorInfo};

use super::ops::Ops;
use super::{LoadError, files};
use crate::logits::Dtype;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) struct Weights {
    shards: Vec<Shard>,
    /// Each tensor's shard, and its place there.
    tensors: HashMap<String, (usize, TensorInfo)>,
}

struct Shard {
    path: PathBuf,
    file: File,
    data_start: u64,
}

impl Weights {
    /// Reads and checks the header of every shard.
    pub fn open(dir: &Path) -> Result<Self, LoadError> {
        let mut weights = Self { shards: Vec::new(), tensors: HashMap::new() };
        for name in files::weight_files(dir)? {
            let path = dir.join(name);
            let mut file = File::open(&path).map_err(|cause| LoadError::io(&path, cause))?;
            let (data_start, header) =
                read_safetensors_header(&mut file).map_err(|cause| match cause.kind() {
                    ErrorKind::InvalidData => LoadError::invalid(&path, cause),
                    _ => LoadError::io(&path, cause),
                })?;
            for (name, info) in header.tensors() {
                if weights.tensors.insert(name.clone(), (weights.shards.len(), info.clone())).is_some() {
                    return Err(LoadError::tensor(&name, "it is in more than one shard"));
                }
            }
            weights.shards.push(Shard { path, file, data_start });
        }
        Ok(weights)
    }

    /// A matrix of `outputs` rows, in its stored type.
    pub fn matrix<O: Ops>(
        &self,
        ops: &mut O,
        name: &str,
        outputs: usize,
        inputs: usize,
    ) -> Result<O::Matrix, LoadError> {
        let (dtype, mut file) = self.seek(name, &[outputs, inputs])?;
        ops.read_matrix(&mut file, dtype, outputs, inputs).map_err(|cause| LoadError::tensor(name, cause))
    }

    /// A norm's weight or a bias, widened to f32.
    pub fn vector<O: Ops>(&self, ops: &O, name: &str, len: usize) -> Result<O::Vector, LoadError> {
        fn read<T: bytemuck::Pod + Into<f32>>(mut file: &File, len: usize) -> io::Result<Vec<f32>> {
            let mut stored = vec![T::zeroed(); len];
            file.read_exact(bytemuck::cast_slice_mut(&mut stored))?;
            Ok(stored.into_iter().map(T::into).collect())
        }
        let values = match self.seek(name, &[len])? {
            (Dtype::F32, file) => read::<f32>(file, len),
            (Dtype::F16, file) => read::<f16>(file, len),
            (Dtype::Bf16, file) => read::<bf16>(file, len),
        };
        let values = values.map_err(|cause| LoadError::tensor(name, cause))?;
        ops.vector(values).map_err(|cause| LoadError::tensor(name, cause))
    }

    /// Whether the tensor `name` is not stored, or has the bytes of `original`.
    pub fn is_absent_or_copy(&self, name: &str, original: &str) -> Result<bool, LoadError> {
        const PIECE: usize = 1 << 20;
        let (Some(own), Some(other)) = (self.tensors.get(name), self.tensors.get(original)) else {
            return Ok(true);
        };
        if (own.1.dtype, &own.1.shape) != (other.1.dtype, &other.1.shape) {
            return Ok(false);
        }
        let size = own.1.data_offsets.1 - own.1.data_offsets.0;
        for at in (0..size).step_by(PIECE) {
            let piece = |name| {
                let (mut file, mut bytes) = (self.seek(name, &own.1.shape)?.1, vec![0; PIECE.min(size - at)]);
                let read = file.seek_relative(at as i64).and_then(|()| file.read_exact(&mut bytes));
                read.map(|()| bytes).map_err(|cause| LoadError::tensor(name, cause))
            };
            if piece(name)? != piece(original)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Checks a tensor's type and shape, and returns its file, at its first byte.
    fn seek(&self, name: &str, shape: &[usize]) -> Result<(Dtype, &File), LoadError> {
        let Some((shard, info)) = self.tensors.get(name) else {
            return Err(LoadError::tensor(name, "it is missing from the checkpoint"));
        };
        let dtype = match info.dtype {
            safetensors::Dtype::F32 => Dtype::F32,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::BF16 => Dtype::Bf16,
            other => {
                let found = format_args!("{other:?} in {name}");
                return Err(LoadError::unsupported("weight type", found, "f32, f16 or bf16"));
            }
        };
        if info.shape != shape {
            let cause = format_args!("its shape is {:?}, and config.json implies {shape:?}", info.shape);
            return Err(LoadError::tensor(name, cause));
        }
        let shard = &self.shards[*shard];
        let start = SeekFrom::Start(shard.data_start + info.data_offsets.0 as u64);
        (&shard.file).seek(start).map_err(|cause| LoadError::io(&shard.path, cause))?;
        Ok((dtype, &shard.file))
    }
}

/// Reads the header of a safetensors file, which must be as long as the header says. Returns where the
/// data starts, too.
///
/// The safetensors crate parses and checks the header. The length before it is read here, because
/// `SafeTensors::read_metadata` wants the whole file in memory.
///
/// # Errors
/// [`ErrorKind::InvalidData`] for a damaged file.
pub fn read_safetensors_header(file: &mut File) -> io::Result<(u64, Metadata)> {
    let size = file.metadata()?.len();
    let damaged = |cause: &str| io::Error::new(ErrorKind::InvalidData, cause);
    let wrong_size = |expected: u64| {
        let state = if size < expected { "truncated" } else { "too long" };
        damaged(&format!("it is {state}: {size} bytes where {expected} are needed"))
    };

    let mut prefix = [0; 8];
    if size < 8 {
        return Err(wrong_size(8));
    }
    file.read_exact(&mut prefix)?;
    let data_start = match u64::from_le_bytes(prefix) {
        _ if &prefix == b"version " => return Err(damaged("it is a Git LFS pointer; run `git lfs pull`")),
        len if len > MAX_HEADER_BYTES => return Err(damaged("it does not start with a safetensors header")),
        len if size < 8 + len => return Err(wrong_size(8 + len)),
        len => 8 + len,
    };
    let mut header = vec![0; data_start as usize - 8];
    file.read_exact(&mut header)?;
    // Parsing also checks that the offsets tile the data, and that they fit the shapes.
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|cause| damaged(&format!("its header is corrupt: {cause}")))?;
    let expected = data_start.saturating_add(header.data_len() as u64);
    if size == expected { Ok((data_start, header)) } else { Err(wrong_size(expected)) }
}
