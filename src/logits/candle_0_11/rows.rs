//! Reads a tensor's layout as evenly spaced rows.

use std::ops::Range;

use candle_core::Layout;

use crate::base::{Error, Result};

pub(super) struct Rows {
    pub count: usize,
    pub stride: usize,
    /// From the start of the first row to the end of the last, in the tensor's storage.
    pub elements: Range<usize>,
}

impl Rows {
    pub fn of(layout: &Layout) -> Result<Self> {
        let refuse = |expected: &str| {
            let found = format_args!("shape {:?} with strides {:?}", layout.dims(), layout.stride());
            Err(Error::invalid("tensor layout", found, expected))
        };
        let mut dims = layout.dims().iter().copied().zip(layout.stride().iter().copied()).rev();
        let Some((width @ 1.., step)) = dims.next() else {
            return refuse("a last dimension with at least one element");
        };
        if layout.dims().contains(&0) {
            return Ok(Self { count: 0, stride: width, elements: 0..0 });
        }
        // The stride of a dimension of size one is never used, and candle leaves anything there.
        if width > 1 && step != 1 {
            return refuse("a contiguous last dimension: call contiguous()");
        }
        let mut leading = dims.filter(|&(size, _)| size > 1);
        let (mut count, stride) = leading.next().unwrap_or((1, width));
        if stride < width {
            return refuse("rows that do not overlap: call contiguous()");
        }
        for (size, step) in leading {
            if step != count * stride {
                return refuse("evenly spaced rows: call contiguous()");
            }
            count *= size;
        }
        let start = layout.start_offset();
        Ok(Self { count, stride, elements: start..start + (count - 1) * stride + width })
    }
}
