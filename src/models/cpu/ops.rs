//! Hands the layer graph's operations to the kernels.

use std::io::Read;

use super::{Activation, Cpu, KvCache, KvShape, Matrix, Paging, Result};
use crate::base::TokenId;
use crate::logits::{Dtype, Logits};
use crate::models::ops::Ops;
use crate::running::model::{Batch, KvLayout};

impl Ops for Cpu {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Activation = Activation;
    type Cache = KvCache;
    type Paging = Paging;
    type Turn = ();

    fn begin(&mut self) -> crate::base::Result<()> {
        self.logits = None;
        Ok(())
    }

    fn read_matrix(
        &mut self,
        source: &mut dyn Read,
        dtype: Dtype,
        outputs: usize,
        inputs: usize,
    ) -> Result<Matrix> {
        self.matrices.read(source, dtype, outputs, inputs)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn kv_bytes_per_token(&self, shape: KvShape) -> usize {
        shape.bytes_per_token()
    }

    fn new_cache(&self, shape: KvShape, layout: KvLayout) -> crate::base::Result<KvCache> {
        KvCache::new(shape, layout)
    }

    fn paging(&self, batch: &Batch, _: KvShape, layout: KvLayout) -> Result<Paging> {
        Ok(Paging::new(batch, layout))
    }

    fn embed(&mut self, ids: &[TokenId], table: &Matrix) -> Result<Activation> {
        Cpu::embed(self, ids, table)
    }

    fn select(&mut self, x: &Activation, rows: &[u32]) -> Result<Activation> {
        let mut out = self.spares.take(rows.len(), x.width)?;
        for (&row, out) in rows.iter().zip(out.values_mut().chunks_exact_mut(x.width)) {
            out.copy_from_slice(&x.values()[row as usize * x.width..][..x.width]);
        }
        Ok(out)
    }

    fn lend(&mut self, logits: Activation) -> Result<Logits<'_>> {
        let logits = self.logits.insert(logits);
        Ok(Logits::new(logits.values(), logits.width)?)
    }

    fn linear(&mut self, x: &Activation, weight: &Matrix, bias: Option<&Vec<f32>>) -> Result<Activation> {
        Cpu::linear(self, x, weight, bias.map(Vec::as_slice))
    }

    fn rms_norm(&mut self, x: &Activation, weight: &Vec<f32>, eps: f32) -> Result<Activation> {
        Cpu::rms_norm(self, x, weight, eps)
    }

    fn rope(&mut self, x: &Activation, angles: &Vec<f32>, head_dim: usize) -> Result<Activation> {
        Cpu::rope(self, x, angles, head_dim)
    }

    fn swiglu(&mut self, gate: &Activation, up: &Activation) -> Result<Activation> {
        Cpu::swiglu(self, gate, up)
    }

    fn add(&mut self, a: &Activation, b: &Activation) -> Result<Activation> {
        Cpu::add(self, a, b)
    }

    fn paged_attention(
        &mut self,
        query_key_value: [&Activation; 3],
        cache: &mut KvCache,
        layer: usize,
        paging: &Paging,
    ) -> Result<Activation> {
        Cpu::paged_attention(self, query_key_value, cache, layer, paging)
    }
}
