//! Causal attention over a paged cache of tensors.
//!
//! Only slots that a sequence has written are gathered, so the stale bytes of a block are never read.
//! Among those, a token must not see the later ones. Their scores are replaced by selection, but the
//! product with the values still multiplies them by a weight of zero, which would let a NaN reach
//! earlier tokens. So the cache holds only finite values: any other is stored as a NaN in its key,
//! and spoils exactly the tokens that see it.

use candle_core::{D, DType, Device, Result, Tensor, bail};

use super::paging::{Group, Paging};
use super::{KvShape, MAX_ELEMENTS, nan_unless_finite};
use crate::running::model::KvLayout;

pub(in crate::models) struct KvCache {
    /// The keys and the values of each layer, shaped `(heads, slots, head_dim)`.
    layers: Vec<[Tensor; 2]>,
    shape: KvShape,
    /// Scalars that would otherwise be made anew in each layer.
    zero: Tensor,
    minus_infinity: Tensor,
}

impl KvCache {
    pub(super) fn new(shape: KvShape, layout: KvLayout, device: &Device) -> Result<Self> {
        if layout.tokens().saturating_mul(shape.heads * shape.head_dim) > MAX_ELEMENTS {
            bail!("candle can index {MAX_ELEMENTS} elements of a layer's keys");
        }
        let zeros = || Tensor::zeros((shape.heads, layout.tokens(), shape.head_dim), DType::F32, device);
        Ok(Self {
            layers: (0..shape.layers).map(|_| Ok([zeros()?, zeros()?])).collect::<Result<_>>()?,
            shape,
            zero: Tensor::new(0f32, device)?,
            minus_infinity: Tensor::new(f32::NEG_INFINITY, device)?,
        })
    }

    pub(super) fn write(
        &mut self,
        layer: usize,
        key: &Tensor,
        value: &Tensor,
        paging: &Paging,
    ) -> Result<()> {
        // An infinite key becomes NaN too, or a score of -inf could hide it.
        let marks = nan_unless_finite(&(key + value)?)?;
        let zeros = self.zero.broadcast_as(value.shape())?;
        let (key, value) = ((key + &marks)?, marks.eq(&zeros)?.where_cond(value, &zeros)?);
        let [keys, values] = &self.layers[layer];
        keys.scatter_set(&paging.new_slots, &self.by_head(&key)?, 1)?;
        values.scatter_set(&paging.new_slots, &self.by_head(&value)?, 1)
    }

    pub(super) fn attend(&self, layer: usize, query: &Tensor, paging: &Paging) -> Result<Tensor> {
        let queries = self.by_head(&(query / (self.shape.head_dim as f64).sqrt())?)?;
        let outputs = paging.groups.iter().map(|group| self.attend_group(layer, &queries, group));
        let outputs = Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 1)?.contiguous()?;
        outputs.index_select(&paging.places, 1)?.transpose(0, 1)?.reshape(query.shape())
    }

    /// Rows of tokens as `(KV heads, tokens, the rest)`. The query heads of one KV head stay side by
    /// side, so they share its keys without a copy for each.
    fn by_head(&self, rows: &Tensor) -> Result<Tensor> {
        rows.reshape((rows.dim(0)?, self.shape.heads, ()))?.transpose(0, 1)?.contiguous()
    }

    /// The outputs of the group's tokens, laid out as `queries` are.
    fn attend_group(&self, layer: usize, queries: &Tensor, group: &Group) -> Result<Tensor> {
        let KvShape { heads, head_dim, .. } = self.shape;
        let (tokens, _, context) = group.visible.dims3()?;
        let select =
            |from: &Tensor, rows| from.index_select(rows, 1)?.reshape((heads * group.pieces, (), head_dim));
        let [keys, values] = &self.layers[layer];

        let scores = select(queries, &group.tokens)?.matmul(&select(keys, &group.slots)?.t()?)?;
        let scores = scores.reshape((heads, tokens, (), context))?;
        let hidden = self.minus_infinity.broadcast_as(scores.shape())?;
        let scores = group.visible.broadcast_as(scores.shape())?.where_cond(&scores, &hidden)?;

        // The maximum may skip a NaN, but the sum does not.
        let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
        let weights = weights.reshape((heads * group.pieces, (), context))?;
        let sums = weights.matmul(&select(values, &group.slots)?)?;
        sums.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?.reshape((heads, tokens, ()))
    }
}
