//! Weight matrices, repacked as they are read into the strips that [`linear`](super::linear) multiplies.

use std::io::Read;
use std::ops::Range;

use half::{bf16, f16};
use memmap2::MmapMut;

use super::tile::PANEL;
use super::weight::Weight;
use super::{Activation, Cpu, Result};
use crate::base::TokenId;
use crate::logits::Dtype;

/// Outputs in a strip: two panels, stored side by side.
pub(super) const STRIP: usize = 2 * PANEL;
/// The least size of a mapping. It takes no memory until it is written.
const MAPPING_BYTES: usize = 256 << 20;

/// The weights of one input in one strip.
pub(super) type Line<W> = [[W; PANEL]; 2];

/// The memory of all matrices. They share large mappings so that they can lie on huge pages: a decode
/// step reads every weight, and would miss the TLB on every small page.
#[derive(Default)]
pub(super) struct Matrices {
    mappings: Vec<MmapMut>,
    /// The bytes taken in the last mapping.
    used: usize,
}

/// `outputs` rows of `inputs` weights in their stored type, padded with zeros to whole strips.
#[derive(Clone)]
pub(in crate::models) struct Matrix {
    mapping: usize,
    bytes: Range<usize>,
    pub(super) dtype: Dtype,
    pub(super) outputs: usize,
    pub(super) inputs: usize,
}

impl Matrices {
    /// Reads a row-major matrix, holding no more than one strip of it twice.
    pub fn read(
        &mut self,
        source: &mut dyn Read,
        dtype: Dtype,
        outputs: usize,
        inputs: usize,
    ) -> Result<Matrix> {
        let bytes = self.allot(outputs.next_multiple_of(STRIP) * inputs * dtype.size())?;
        let mapping = self.mappings.len() - 1;
        let memory = &mut self.mappings[mapping][bytes.clone()];
        match dtype {
            Dtype::F32 => pack::<f32>(source, outputs, inputs, memory),
            Dtype::F16 => pack::<f16>(source, outputs, inputs, memory),
            Dtype::Bf16 => pack::<bf16>(source, outputs, inputs, memory),
        }?;
        Ok(Matrix { mapping, bytes, dtype, outputs, inputs })
    }

    /// Zeroed bytes of the last mapping.
    fn allot(&mut self, len: usize) -> Result<Range<usize>> {
        if self.mappings.last().is_none_or(|last| last.len() - self.used < len) {
            let mapping = MmapMut::map_anon(len.max(MAPPING_BYTES))?;
            // Only a hint: a kernel without huge pages refuses it.
            #[cfg(target_os = "linux")]
            let _ = mapping.advise(memmap2::Advice::HugePage);
            self.mappings.push(mapping);
            self.used = 0;
        }
        self.used += len;
        Ok(self.used - len..self.used)
    }

    /// Strip after strip, a line for each input.
    pub fn lines<W: Weight>(&self, matrix: &Matrix) -> &[Line<W>] {
        bytemuck::cast_slice(&self.mappings[matrix.mapping][matrix.bytes.clone()])
    }

    fn gather<W: Weight>(&self, table: &Matrix, ids: &[TokenId], out: &mut [f32]) {
        let lines = self.lines::<W>(table);
        for (&id, row) in ids.iter().zip(out.chunks_exact_mut(table.inputs)) {
            let (strip, output) = (id as usize / STRIP, id as usize % STRIP);
            for (value, line) in row.iter_mut().zip(&lines[strip * table.inputs..]) {
                *value = line[output / PANEL][W::place(output % PANEL)].into();
            }
        }
    }
}

fn pack<W: Weight>(source: &mut dyn Read, outputs: usize, inputs: usize, memory: &mut [u8]) -> Result<()> {
    let mut rows = vec![W::zeroed(); STRIP * inputs];
    for (index, strip) in bytemuck::cast_slice_mut::<_, Line<W>>(memory).chunks_exact_mut(inputs).enumerate()
    {
        let rows = &mut rows[..(outputs - index * STRIP).min(STRIP) * inputs];
        source.read_exact(bytemuck::cast_slice_mut(rows))?;
        for (output, row) in rows.chunks_exact(inputs).enumerate() {
            let (panel, place) = (output / PANEL, W::place(output % PANEL));
            strip.iter_mut().zip(row).for_each(|(line, &weight)| line[panel][place] = weight);
        }
    }
    Ok(())
}

impl Cpu {
    /// The rows `ids` of `table`, which the caller has checked. Reading them out of strips lets a
    /// tied head share the table.
    pub fn embed(&self, ids: &[TokenId], table: &Matrix) -> Result<Activation> {
        let mut out = self.spares.take(ids.len(), table.inputs)?;
        match table.dtype {
            Dtype::Bf16 => self.matrices.gather::<bf16>(table, ids, out.values_mut()),
            Dtype::F16 => self.matrices.gather::<f16>(table, ids, out.values_mut()),
            Dtype::F32 => self.matrices.gather::<f32>(table, ids, out.values_mut()),
        }
        Ok(out)
    }
}
