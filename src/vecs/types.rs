//! The structs in which `Vec`s nest, as Arrow's types do.

use arrow_buffer::bit_iterator::BitIterator;
use arrow_buffer::bit_util::{set_bit, unset_bit};

/// Booleans as Arrow packs them, eight to a byte from the lowest bit on: a `Boolean` column, or which
/// rows are valid.
///
/// ```
/// use arrow_device::vecs::Bits;
///
/// let mut bits = Bits::from_iter([true, false]);
/// bits.push(true);
/// assert_eq!((&bits.bytes[..], bits.len), (&[0b101][..], 3));
/// assert!(bits.iter().eq([true, false, true]));
/// ```
#[derive(Clone, Debug, Default, Eq)]
pub struct Bits {
    /// At least `len` bits. Those after them mean nothing, and are not compared.
    pub bytes: Vec<u8>,
    /// The number of booleans.
    pub len: usize,
}

impl Bits {
    /// Appends one boolean.
    #[inline]
    pub fn push(&mut self, bit: bool) {
        if self.len / 8 >= self.bytes.len() {
            self.bytes.resize(self.len / 8 + 1, 0);
        }
        if bit {
            set_bit(&mut self.bytes, self.len)
        } else {
            unset_bit(&mut self.bytes, self.len)
        }
        self.len += 1;
    }

    /// The booleans.
    ///
    /// # Panics
    /// If `bytes` has fewer than `len` bits.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = bool> + '_ {
        BitIterator::new(&self.bytes, 0, self.len)
    }
}

impl FromIterator<bool> for Bits {
    fn from_iter<I: IntoIterator<Item = bool>>(booleans: I) -> Self {
        let mut bits = Self::default();
        booleans.into_iter().for_each(|bit| bits.push(bit));
        bits
    }
}

impl PartialEq for Bits {
    fn eq(&self, other: &Self) -> bool {
        // Compared by bytes, which does not panic where there are too few.
        let (whole, mask) = (self.len / 8, (1_u8 << (self.len % 8)) - 1);
        let last = |bits: &Self| bits.bytes.get(whole).map_or(0, |byte| byte & mask);
        self.len == other.len
            && self.bytes.iter().take(whole).eq(other.bytes.iter().take(whole))
            && last(self) == last(other)
    }
}

/// Values, and which of their rows are valid. A null row still has its place among the values.
///
/// The rows are those of the field at this level: for a fixed-size list or a tensor whole lists, and
/// for a dictionary its keys. Nulls inside a fixed-size list take a second `Nullable`.
///
/// ```
/// use arrow_device::arrow_schema::{DataType, Field};
/// use arrow_device::vecs::{self, Bits, Nullable};
///
/// let points = Nullable { values: vec![1_f32, 2.0, 0.0, 0.0], valid: Some(Bits::from_iter([true, false])) };
/// let field = Field::new("point", DataType::new_fixed_size_list(DataType::Float32, 2, false), true);
/// assert!(vecs::into_array(points, &field)?.is_null(1));
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Nullable<V> {
    /// The values of all rows.
    pub values: V,
    /// False for each null row. `None` if there are none, which is how such a column comes back.
    pub valid: Option<Bits>,
}

/// Rows of different lengths: row `i` has the values from `offsets[i]` to `offsets[i + 1]`.
///
/// `List<String>` is text, `List<Vec<u8>>` is binary, and `List<(K, V)>` a map, each of which counts
/// its offsets in bytes or entries. `O` is `i64` for the large types.
///
/// ```
/// use arrow_device::arrow_array::cast::AsArray;
/// use arrow_device::arrow_schema::{DataType, Field};
/// use arrow_device::vecs::{self, List};
///
/// let names = List { offsets: vec![0, 3, 8], values: String::from("AdaGrace") };
/// let array = vecs::into_array(names, &Field::new("name", DataType::Utf8, false))?;
/// assert_eq!(array.as_string::<i32>().value(1), "Grace");
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct List<V, O = i32> {
    /// One more than there are rows, and never falling. None at all also means no rows.
    pub offsets: Vec<O>,
    /// The values of all rows. Those after the last offset do not come back.
    pub values: V,
}

/// Rows that each name one of the values by its position.
///
/// ```
/// use arrow_device::arrow_schema::{DataType, Field};
/// use arrow_device::vecs::{self, Dictionary, List};
///
/// let values = List { offsets: vec![0, 3, 6], values: String::from("catdog") };
/// let field = Field::new_dictionary("label", DataType::UInt8, DataType::Utf8, false);
/// assert_eq!(vecs::into_array(Dictionary { keys: vec![1_u8, 1, 0], values }, &field)?.len(), 3);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dictionary<K, V> {
    /// One for each row. That of a null row may be anything.
    pub keys: Vec<K>,
    /// What the keys refer to.
    pub values: V,
}
