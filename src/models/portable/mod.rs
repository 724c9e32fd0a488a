//! The operations of the layer graph in candle's own tensor operations, which run on its CPU and its
//! CUDA device alike. Its matrix products choose their order of summation by shape, so they are not
//! batch-invariant.
//!
//! A linear layer multiplies in the stored type of its weights. All else is f32.

mod attention;
mod paging;

use std::io::Read;

use candle_core::{D, DType, Device, Tensor};

use attention::KvCache;
use paging::Paging;

use super::ops::{KvShape, Ops, Result};
use crate::base::{Error, TokenId};
use crate::logits::{Dtype, Logits};
use crate::running::model::{Batch, KvLayout};

/// candle's CUDA kernels index a tensor with 32 bits, and would wrap in a larger one.
const MAX_ELEMENTS: usize = u32::MAX as usize;

pub(super) struct Portable {
    device: Device,
    #[cfg(feature = "candle-0-11-cuda")]
    stream: Option<crate::cuda::Stream>,
    #[cfg(feature = "candle-0-11-cuda")]
    lent: Option<Tensor>,
    on_host: Vec<f32>,
}

impl Portable {
    pub fn new(device: &Device) -> crate::base::Result<Self> {
        crate::logits::candle_0_11::check_device(device)?;
        Ok(Self {
            device: device.clone(),
            #[cfg(feature = "candle-0-11-cuda")]
            stream: device.is_cuda().then(|| device.try_into()).transpose()?,
            #[cfg(feature = "candle-0-11-cuda")]
            lent: None,
            on_host: Vec::new(),
        })
    }
}

impl Ops for Portable {
    type Matrix = Tensor;
    type Vector = Tensor;
    type Activation = Tensor;
    type Cache = KvCache;
    type Paging = Paging;
    #[cfg(feature = "candle-0-11-cuda")]
    type Turn = Option<crate::cuda::Bound>;
    #[cfg(not(feature = "candle-0-11-cuda"))]
    type Turn = ();

    /// On candle's default, per-thread stream, each binding follows the work of the one before.
    #[cfg(feature = "candle-0-11-cuda")]
    fn begin(&mut self) -> crate::base::Result<Self::Turn> {
        let turn = self.stream.as_ref().map(crate::cuda::Stream::bind).transpose()?;
        self.lent = None;
        Ok(turn)
    }

    #[cfg(not(feature = "candle-0-11-cuda"))]
    fn begin(&mut self) -> crate::base::Result<()> {
        Ok(())
    }

    fn read_matrix(
        &mut self,
        source: &mut dyn Read,
        dtype: Dtype,
        outputs: usize,
        inputs: usize,
    ) -> Result<Tensor> {
        if outputs * inputs > MAX_ELEMENTS {
            return Err(
                format!("it has {} elements, and candle can index {MAX_ELEMENTS}", outputs * inputs).into()
            );
        }
        let (mut bytes, len) = (Vec::new(), outputs * inputs * dtype.size());
        bytes.try_reserve_exact(len)?;
        bytes.resize(len, 0);
        source.read_exact(&mut bytes)?;
        let dtype = match dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::Bf16 => DType::BF16,
        };
        Ok(Tensor::from_raw_buffer(&bytes, dtype, &[outputs, inputs], &self.device)?)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Tensor> {
        Ok(Tensor::new(values, &self.device)?)
    }

    fn kv_bytes_per_token(&self, shape: KvShape) -> usize {
        shape.layers * 2 * shape.heads * shape.head_dim * size_of::<f32>()
    }

    fn new_cache(&self, shape: KvShape, layout: KvLayout) -> crate::base::Result<KvCache> {
        KvCache::new(shape, layout, &self.device).map_err(|cause| {
            let (tokens, each) = (layout.tokens(), self.kv_bytes_per_token(shape));
            let expected = format_args!("a size that fits on the device ({cause})");
            Error::invalid("KV cache size", format_args!("{tokens} tokens of {each} bytes"), expected)
        })
    }

    fn paging(&self, batch: &Batch, shape: KvShape, layout: KvLayout) -> Result<Paging> {
        Ok(Paging::new(batch, shape, layout, &self.device)?)
    }

    fn embed(&mut self, ids: &[TokenId], table: &Tensor) -> Result<Tensor> {
        Ok(table.index_select(&Tensor::new(ids, &self.device)?, 0)?.to_dtype(DType::F32)?)
    }

    fn select(&mut self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        Ok(x.index_select(&Tensor::new(rows, &self.device)?, 0)?)
    }

    /// The next pass frees a CUDA tensor in the order of its stream, and so after the sampler has read
    /// it. No one else holds the tensor, so it needs no lock.
    fn lend(&mut self, logits: Tensor) -> Result<Logits<'_>> {
        #[cfg(feature = "candle-0-11-cuda")]
        if logits.device().is_cuda() {
            return Ok(
                crate::logits::candle_0_11::TensorLogits::new(self.lent.insert(logits))?.into_unlocked()?
            );
        }
        self.on_host = logits.flatten_all()?.to_vec1()?;
        Ok(Logits::new(&self.on_host, logits.dim(1)?)?)
    }

    fn linear(&mut self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let product = x.to_dtype(weight.dtype())?.matmul(&weight.t()?)?.to_dtype(DType::F32)?;
        match bias {
            Some(bias) => Ok(product.broadcast_add(bias)?),
            None => Ok(product),
        }
    }

    fn rms_norm(&mut self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
        let runs = x.reshape(((), weight.dims1()?))?;
        let mean = runs.sqr()?.mean_keepdim(1)?;
        // An overflowed sum would scale the row to zeros, and the logits would look sound.
        let root = ((&mean + f64::from(eps))?.sqrt()? + nan_unless_finite(&mean)?)?;
        Ok(runs.broadcast_div(&root)?.broadcast_mul(weight)?.reshape(x.shape())?)
    }

    fn rope(&mut self, x: &Tensor, angles: &Tensor, head_dim: usize) -> Result<Tensor> {
        let tokens = x.dim(0)?;
        let halves = |rows: &Tensor| {
            let (heads, half) = (rows.reshape((tokens, (), head_dim))?, head_dim / 2);
            Result::Ok((heads.narrow(2, 0, half)?, heads.narrow(2, half, half)?))
        };
        let ((a, b), (cos, sin)) = (halves(x)?, halves(angles)?);
        let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
        let second = (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?;
        Ok(Tensor::cat(&[first, second], D::Minus1)?.reshape(x.shape())?)
    }

    fn swiglu(&mut self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        Ok(gate.silu()?.mul(up)?)
    }

    fn add(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        Ok(a.add(b)?)
    }

    fn paged_attention(
        &mut self,
        [query, key, value]: [&Tensor; 3],
        cache: &mut KvCache,
        layer: usize,
        paging: &Paging,
    ) -> Result<Tensor> {
        cache.write(layer, key, value, paging)?;
        Ok(cache.attend(layer, query, paging)?)
    }
}

/// Zero for each finite element, and NaN for the others.
fn nan_unless_finite(x: &Tensor) -> candle_core::Result<Tensor> {
    x.sub(x)
}
