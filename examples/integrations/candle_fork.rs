//! Samples a candle tensor without the `candle-0-11` feature, as an engine on a fork of candle must. Copy
//! `with_row`, and let `candle_core` name your fork.
//!
//! ```sh
//! cargo run -p logitguard-integrations --example candle_fork
//! ```

use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use logitguard::{BoxError, Logits, Query, SamplingParams};

/// Lends one row of logits, a tensor of one dimension, to `work`. It is copied only if it is on a device, or
/// not contiguous.
fn with_row<T>(row: &Tensor, work: impl FnOnce(Logits<'_>) -> logitguard::Result<T>) -> Result<T, BoxError> {
    let (width, row) = (row.dims1()?, row.to_device(&Device::Cpu)?.contiguous()?);
    let (storage, layout) = row.storage_and_layout();
    let part = layout.start_offset()..layout.start_offset() + width;
    let logits = match &*storage {
        Storage::Cpu(CpuStorage::F32(values)) => Logits::new(&values[part], width)?,
        Storage::Cpu(CpuStorage::F16(values)) => Logits::new(&values[part], width)?,
        Storage::Cpu(CpuStorage::BF16(values)) => Logits::new(&values[part], width)?,
        _ => return Err(format!("logits of type {:?} cannot be sampled", row.dtype()).into()),
    };
    Ok(work(logits)?)
}

fn main() -> Result<(), BoxError> {
    let params = SamplingParams::greedy();
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let batch = Tensor::new(&[[9f32, 0., 0.], [0., 1., 5.]], &Device::Cpu)?.to_dtype(dtype)?;
        let outcome = with_row(&batch.get(1)?, |row| logitguard::sample(row, Query::new(&params, &[], 0)))?;
        println!("{dtype:?}: {:?}", outcome.tokens()?);
        assert_eq!(outcome.tokens()?, [2]);
    }
    Ok(())
}
