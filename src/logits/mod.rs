// Layer 4
//! A borrowed, read-only matrix of logits.

#[cfg(feature = "candle-0-11")]
pub mod candle_0_11;

use half::{bf16, f16};

use crate::base::{Error, Result};

/// The element type of a matrix of logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
}

impl Dtype {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }
}

mod sealed {
    #[expect(unnameable_types, reason = "that is the seal")]
    pub trait Sealed: bytemuck::Pod {}
    impl Sealed for f32 {}
    impl Sealed for half::f16 {}
    impl Sealed for half::bf16 {}
}

/// A type that logits can have: `f32`, [`half::f16`] or [`half::bf16`].
pub trait Element: sealed::Sealed {
    /// The tag of this type.
    const DTYPE: Dtype;
}

impl Element for f32 {
    const DTYPE: Dtype = Dtype::F32;
}
impl Element for f16 {
    const DTYPE: Dtype = Dtype::F16;
}
impl Element for bf16 {
    const DTYPE: Dtype = Dtype::Bf16;
}

/// Rows of logits or scores, `stride` elements apart, in host or device memory. They are never
/// written, and whatever lies between the end of the vocabulary and the next row is never read.
///
/// ```
/// use logitguard::Logits;
/// use logitguard::half::bf16;
///
/// // Two rows of three, each padded to four.
/// let values = [1.0, 2.0, 3.0, f32::NAN, 4.0, 5.0, 6.0, f32::NAN].map(bf16::from_f32);
/// let logits = Logits::new(&values, 4)?.with_width(3)?;
/// assert_eq!(logits.rows(), 2);
/// assert_eq!(logits.copy_row(1)?, [4.0, 5.0, 6.0]);
/// # Ok::<(), logitguard::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Logits<'a> {
    data: Data<'a>,
    dtype: Dtype,
    rows: usize,
    stride: usize,
    width: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Data<'a> {
    Host(&'a [u8]),
    #[cfg(feature = "cuda")]
    Device(crate::cuda::DeviceData),
}

impl<'a> Logits<'a> {
    /// Views `values` as whole rows of `stride` elements.
    ///
    /// # Errors
    /// [`Error::Shape`] if `stride` is zero or does not divide the length.
    pub fn new<T: Element>(values: &'a [T], stride: usize) -> Result<Self> {
        if stride == 0 || !values.len().is_multiple_of(stride) {
            let expected = format_args!("whole rows with a positive stride; the stride is {stride}");
            return Err(Error::shape("logits", values.len(), expected));
        }
        Self::from_bytes(bytemuck::cast_slice(values), T::DTYPE, values.len() / stride, stride)
    }

    /// Views native-endian `bytes`, at any alignment, as `rows` rows that start `stride` elements
    /// apart. The last row needs no padding after the vocabulary.
    ///
    /// # Errors
    /// [`Error::Shape`] if `stride` is zero, or if `bytes` ends before the last row starts or runs
    /// on past its stride.
    pub fn from_bytes(bytes: &'a [u8], dtype: Dtype, rows: usize, stride: usize) -> Result<Self> {
        if !bytes.len().is_multiple_of(dtype.size()) {
            return Err(Error::shape(
                "logits",
                bytes.len(),
                format_args!("the bytes of whole {dtype:?} elements"),
            ));
        }
        Self::strided(Data::Host(bytes), bytes.len() / dtype.size(), dtype, rows, stride)
    }

    /// Views device memory as `rows` rows that start `stride` elements apart. The last row needs no
    /// padding after the vocabulary.
    ///
    /// # Errors
    /// As [`from_bytes`](Self::from_bytes).
    #[cfg(feature = "cuda")]
    pub fn from_device<T: Element>(
        values: &'a crate::cuda::DeviceSlice<'_, T>,
        rows: usize,
        stride: usize,
    ) -> Result<Self> {
        Self::strided(Data::Device(values.data()), values.len(), T::DTYPE, rows, stride)
    }

    pub(crate) fn strided(
        data: Data<'a>,
        elements: usize,
        dtype: Dtype,
        rows: usize,
        stride: usize,
    ) -> Result<Self> {
        if stride == 0 || elements.div_ceil(stride) != rows {
            let expected =
                format_args!("the elements of {rows} rows with a positive stride; the stride is {stride}");
            return Err(Error::shape("logits", elements, expected));
        }
        let width = rows.checked_sub(1).map_or(stride, |before_last| elements - before_last * stride);
        Ok(Self { data, dtype, rows, stride, width })
    }

    /// Keeps only the first `width` elements of each row. A sampler does this by itself, with its
    /// vocabulary size.
    ///
    /// # Errors
    /// [`Error::Shape`] if the rows are narrower.
    pub fn with_width(self, width: usize) -> Result<Self> {
        if width > self.width {
            return Err(Error::shape("a row of logits", self.width, format_args!("at least {width}")));
        }
        Ok(Self { width, ..self })
    }

    getters! {
        /// The number of rows.
        rows: usize;
        /// Elements from the start of one row to the start of the next.
        stride: usize;
        /// Elements that every row holds: at most the stride.
        width: usize;
        /// The element type.
        dtype: Dtype;
    }

    /// A copy of one row, widened exactly.
    ///
    /// # Errors
    /// [`Error::Shape`] if there is no such row; [`Error::Usage`] for device memory.
    pub fn copy_row(&self, index: usize) -> Result<Vec<f32>> {
        if index >= self.rows {
            return Err(Error::shape(
                "the rows of logits",
                self.rows,
                format_args!("a row of index {index}"),
            ));
        }
        Ok(self.on_host()?.row(index, self.width).values().collect())
    }

    /// Checks that there are exactly `rows` rows, each at least `vocab_size` wide.
    pub(crate) fn check(&self, rows: usize, vocab_size: usize) -> Result<()> {
        if self.rows != rows {
            return Err(Error::shape(
                "the rows of logits",
                self.rows,
                format_args!("{rows}, as the step has"),
            ));
        }
        if rows > 0 && self.width < vocab_size {
            let expected = format_args!("at least the vocabulary size {vocab_size}");
            return Err(Error::shape("a row of logits", self.width, expected));
        }
        Ok(())
    }

    /// As [`check`](Self::check), for rows that stand beside the raw ones.
    pub(crate) fn check_processed(&self, rows: usize, vocab_size: usize) -> Result<()> {
        self.check(rows, vocab_size).map_err(|_| {
            let (count, wanted) =
                if self.rows == rows { (self.width, vocab_size) } else { (self.rows, rows) };
            let expected = format_args!(
                "{wanted}: they must have the raw logits' {rows} rows, each at least {vocab_size} wide"
            );
            Error::shape("the processed logits", count, expected)
        })
    }

    /// Widens the first values of a row into `out`. Both have been checked.
    pub(crate) fn read_row(&self, index: usize, out: &mut [f32]) -> Result<()> {
        let row = self.on_host()?.row(index, out.len());
        out.iter_mut().zip(row.values()).for_each(|(out, value)| *out = value);
        Ok(())
    }

    pub(crate) fn data(&self) -> Data<'a> {
        self.data
    }

    /// The same rows over `data`, which must hold as many elements as these were checked against.
    #[cfg(feature = "candle-0-11")]
    pub(crate) fn over<'b>(self, data: Data<'b>) -> Logits<'b> {
        Logits { data, dtype: self.dtype, rows: self.rows, stride: self.stride, width: self.width }
    }

    pub(crate) fn on_host(self) -> Result<HostRows<'a>> {
        match self.data() {
            Data::Host(bytes) => Ok(HostRows { bytes, shape: self }),
            #[cfg(feature = "cuda")]
            Data::Device(_) => Err(Error::Usage("logits in device memory need the CUDA backend")),
        }
    }
}

/// Logits that are known to be in host memory.
#[derive(Clone, Copy)]
pub(crate) struct HostRows<'a> {
    bytes: &'a [u8],
    shape: Logits<'a>,
}

impl<'a> HostRows<'a> {
    /// The first `len` elements of row `index`. The caller has checked both.
    pub fn row(&self, index: usize, len: usize) -> Row<'a> {
        let size = self.dtype.size();
        Row { bytes: &self.bytes[index * self.stride * size..][..len * size], dtype: self.dtype }
    }
}

impl<'a> std::ops::Deref for HostRows<'a> {
    type Target = Logits<'a>;

    fn deref(&self) -> &Logits<'a> {
        &self.shape
    }
}

impl std::fmt::Debug for Logits<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Logits({} x {} {:?})", self.rows, self.stride, self.dtype)
    }
}

/// The valid part of one row, in host memory.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    pub bytes: &'a [u8],
    pub dtype: Dtype,
}

impl Row<'_> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// One element, widened exactly.
    #[inline(always)]
    pub fn get(&self, index: usize) -> f32 {
        match self.dtype {
            Dtype::F32 => f32::from_ne_bytes(self.bytes.as_chunks().0[index]),
            Dtype::F16 => f16::from_ne_bytes(self.bytes.as_chunks().0[index]).to_f32(),
            Dtype::Bf16 => {
                f32::from_bits(u32::from(u16::from_ne_bytes(self.bytes.as_chunks().0[index])) << 16)
            }
        }
    }

    /// Several elements. Each type has a loop of its own, without a branch inside.
    pub fn gather<const N: usize>(&self, indices: [usize; N]) -> [f32; N] {
        match self.dtype {
            Dtype::F32 => indices.map(|index| Row { dtype: Dtype::F32, ..*self }.get(index)),
            Dtype::Bf16 => indices.map(|index| Row { dtype: Dtype::Bf16, ..*self }.get(index)),
            Dtype::F16 => {
                let halves = indices.map(|index| f16::from_ne_bytes(self.bytes.as_chunks().0[index]));
                let mut values = [0.0; N];
                half::slice::HalfFloatSliceExt::convert_to_f32_slice(&halves[..], &mut values);
                values
            }
        }
    }

    pub fn values(&self) -> impl Iterator<Item = f32> {
        (0..self.len()).map(|index| self.get(index))
    }
}
