//! A producer of C arrays that shares no code with Arrow's, and knows the values that it wrote.
//!
//! Every buffer is an allocation of exactly its size, so the sanitizer sees any read past it.

use std::any::Any;
use std::ptr::null_mut;
use std::sync::Arc;

use arbitrary::{Result, Unstructured};
use arrow_device::arrow_schema::{DataType, Field, UnionFields, UnionMode};

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Number(i64),
    Bytes(Vec<u8>),
    List(Vec<Value>),
}

/// `ArrowArray` as the specification declares it.
#[repr(C)]
pub struct CArray {
    pub length: i64,
    pub null_count: i64,
    pub offset: i64,
    pub n_buffers: i64,
    pub n_children: i64,
    pub buffers: *mut *const u8,
    pub children: *mut *mut CArray,
    pub dictionary: *mut CArray,
    pub release: Option<unsafe extern "C" fn(*mut CArray)>,
    pub private_data: *mut u8,
}

pub fn any_type(input: &mut Unstructured<'_>, depth: usize) -> Result<DataType> {
    use DataType::*;
    let choice = input.int_in_range(0..=if depth < 3 { 17 } else { 8 })?;
    let size = input.int_in_range(0..=3)?;
    let mut field = |name| Ok(Arc::new(Field::new(name, any_type(input, depth + 1)?, true)));
    Ok(match choice {
        0 => Int32,
        1 => Int8,
        2 => Int64,
        3 => Boolean,
        4 => Null,
        5 => Binary,
        6 => LargeBinary,
        7 => BinaryView,
        8 => FixedSizeBinary(size),
        9 => List(field("item")?),
        10 => LargeList(field("item")?),
        11 => ListView(field("item")?),
        12 => FixedSizeList(field("item")?, size),
        13 => Struct(["a", "b"].into_iter().take(size as usize).map(field).collect::<Result<_>>()?),
        14 => Dictionary(Int8.into(), field("")?.data_type().clone().into()),
        15 => RunEndEncoded(Field::new("run_ends", Int32, false).into(), field("values")?),
        _ => Union(
            UnionFields::try_new([0, 1], [field("a")?, field("b")?]).unwrap(),
            if choice == 16 { UnionMode::Sparse } else { UnionMode::Dense },
        ),
    })
}

pub struct Producer<'a, 'b> {
    pub input: &'a mut Unstructured<'b>,
    pub kept: Vec<Box<dyn Any>>,
    /// Every array of the tree.
    pub arrays: Vec<*mut CArray>,
}

extern "C" fn release_child(_: *mut CArray) {}

impl Producer<'_, '_> {
    fn keep<T: 'static>(&mut self, values: Vec<T>) -> *mut T {
        let mut values = values.into_boxed_slice().into_vec();
        let first = if values.is_empty() { null_mut() } else { values.as_mut_ptr() };
        self.kept.push(Box::new(values));
        first
    }

    fn buffer(&mut self, bytes: Vec<u8>) -> Result<*const u8> {
        let skew = usize::from(self.input.ratio(1, 8)?);
        Ok(self.keep([vec![0; skew], bytes].concat()).wrapping_add(skew))
    }

    fn integers(&mut self, values: &[usize], width: usize) -> Result<*const u8> {
        self.buffer(values.iter().flat_map(|value| value.to_le_bytes()[..width].to_vec()).collect())
    }

    fn bits(&mut self, flags: &[usize]) -> Result<*const u8> {
        let byte = |flags: &[usize]| flags.iter().rfold(0, |byte, &flag| byte << 1 | flag as u8);
        self.buffer(flags.chunks(8).map(byte).collect())
    }

    fn draw(&mut self, count: usize, most: usize) -> Result<Vec<usize>> {
        (0..count).map(|_| self.input.int_in_range(0..=most)).collect()
    }

    /// One more than `count`, rising from anywhere.
    fn offsets(&mut self, count: usize) -> Result<Vec<usize>> {
        let mut offsets = self.draw(count + 1, 3)?;
        (0..count).for_each(|slot| offsets[slot + 1] += offsets[slot]);
        Ok(offsets)
    }

    /// An array with some rows to spare after the `needed` ones.
    fn child(&mut self, data_type: &DataType, needed: usize) -> Result<(*mut CArray, Vec<Value>)> {
        let spare = self.input.int_in_range(0..=1)?;
        self.array(data_type, needed + spare)
    }

    pub fn array(&mut self, data_type: &DataType, len: usize) -> Result<(*mut CArray, Vec<Value>)> {
        let offset = if self.input.arbitrary()? { self.input.int_in_range(0..=9)? } else { 0 };
        let (mut buffers, mut children) = (Vec::new(), Vec::new());
        let mut values = self.slots(data_type, offset + len, &mut buffers, &mut children)?;
        let mut null_count = if data_type == &DataType::Null { len as i64 } else { 0 };
        if !matches!(data_type, DataType::Null | DataType::Union(..) | DataType::RunEndEncoded(..))
        {
            buffers.insert(0, null_mut());
            if self.input.arbitrary()? {
                let valid = self.draw(offset + len, 1)?;
                let nulls = (offset..offset + len).filter(|&slot| valid[slot] == 0);
                null_count = nulls.map(|slot| values[slot] = Value::Null).count() as i64;
                buffers[0] = self.bits(&valid)?;
            }
        }
        let dictionary = children.pop_if(|_| matches!(data_type, DataType::Dictionary(..)));
        let null_count = if self.input.arbitrary()? { -1 } else { null_count };
        let array =
            self.node([len as i64, null_count, offset as i64], buffers, children, dictionary);
        Ok((array, values.split_off(offset)))
    }

    fn node(
        &mut self,
        [length, null_count, offset]: [i64; 3],
        buffers: Vec<*const u8>,
        children: Vec<*mut CArray>,
        dictionary: Option<*mut CArray>,
    ) -> *mut CArray {
        let array = CArray {
            length,
            null_count,
            offset,
            n_buffers: buffers.len() as i64,
            n_children: children.len() as i64,
            buffers: self.keep(buffers),
            children: self.keep(children),
            dictionary: dictionary.unwrap_or(null_mut()),
            release: Some(release_child),
            private_data: null_mut(),
        };
        let array = self.keep(vec![array]);
        self.arrays.push(array);
        array
    }

    /// Writes `count` slots, but for their validity.
    fn slots(
        &mut self,
        data_type: &DataType,
        count: usize,
        buffers: &mut Vec<*const u8>,
        children: &mut Vec<*mut CArray>,
    ) -> Result<Vec<Value>> {
        use DataType::*;
        let mut child = |this: &mut Self, data_type: &DataType, needed| {
            this.child(data_type, needed).map(|(array, values)| {
                children.push(array);
                values
            })
        };
        let each = |value: &dyn Fn(usize) -> Value| (0..count).map(value).collect();
        let text = |len: usize| (0..len).map(|byte| byte as u8).collect::<Vec<_>>();
        let width = if matches!(data_type, LargeBinary | LargeList(_)) { 8 } else { 4 };
        Ok(match data_type {
            Boolean | Int8 | Int32 | Int64 => {
                let numbers = self.draw(count, if data_type == &Boolean { 1 } else { 127 })?;
                buffers.push(match data_type.primitive_width() {
                    Some(width) => self.integers(&numbers, width)?,
                    None => self.bits(&numbers)?,
                });
                each(&|slot| Value::Number(numbers[slot] as i64))
            }
            FixedSizeBinary(size) => {
                let (size, bytes) = (*size as usize, text(count * *size as usize));
                buffers.push(self.buffer(bytes.clone())?);
                each(&|slot| Value::Bytes(bytes[slot * size..][..size].to_vec()))
            }
            Binary | LargeBinary => {
                let offsets = self.offsets(count)?;
                let bytes = text(offsets[count]);
                buffers.extend([self.integers(&offsets, width)?, self.buffer(bytes.clone())?]);
                each(&|slot| Value::Bytes(bytes[offsets[slot]..offsets[slot + 1]].to_vec()))
            }
            BinaryView => {
                let data = self.input.int_in_range(0..=2)?;
                let lengths = self.draw(count, if data == 0 { 12 } else { 20 })?;
                let view = |&len: &usize| {
                    let mut view = [&(len as u32).to_le_bytes(), &text(len)[..]].concat();
                    if len > 12 {
                        view.splice(8.., (data as u32 - 1).to_le_bytes());
                    }
                    view.resize(16, 0);
                    view
                };
                buffers.push(self.buffer(lengths.iter().flat_map(view).collect())?);
                for _ in 0..data {
                    buffers.push(self.buffer(text(20))?);
                }
                buffers.push(self.integers(&vec![20; data], 8)?);
                each(&|slot| Value::Bytes(text(lengths[slot])))
            }
            List(item) | LargeList(item) => {
                let offsets = self.offsets(count)?;
                buffers.push(self.integers(&offsets, width)?);
                let items = child(self, item.data_type(), offsets[count])?;
                each(&|slot| Value::List(items[offsets[slot]..offsets[slot + 1]].to_vec()))
            }
            ListView(item) => {
                let (starts, sizes) = (self.draw(count, 4)?, self.draw(count, 2)?);
                buffers.extend([self.integers(&starts, 4)?, self.integers(&sizes, 4)?]);
                let items = child(self, item.data_type(), 6)?;
                each(&|slot| Value::List(items[starts[slot]..][..sizes[slot]].to_vec()))
            }
            FixedSizeList(item, size) => {
                let size = *size as usize;
                let items = child(self, item.data_type(), count * size)?;
                each(&|slot| Value::List(items[slot * size..][..size].to_vec()))
            }
            Struct(fields) => {
                let columns = fields.iter().map(|field| child(self, field.data_type(), count));
                let columns = columns.collect::<Result<Vec<_>>>()?;
                each(&|slot| Value::List(columns.iter().map(|it| it[slot].clone()).collect()))
            }
            Dictionary(_, values) => {
                let keys = self.draw(count, 2)?;
                buffers.push(self.integers(&keys, 1)?);
                let values = child(self, values, 3)?;
                each(&|slot| values[keys[slot]].clone())
            }
            Union(fields, mode) => {
                let (kinds, mut places) = (self.draw(count, 1)?, Vec::from_iter(0..count));
                buffers.push(self.integers(&kinds, 1)?);
                if *mode == UnionMode::Dense {
                    places.iter_mut().for_each(|place| *place /= 2);
                    buffers.push(self.integers(&places, 4)?);
                }
                let columns = fields.iter().map(|(_, field)| child(self, field.data_type(), count));
                let columns = columns.collect::<Result<Vec<_>>>()?;
                each(&|slot| columns[kinds[slot]][places[slot]].clone())
            }
            RunEndEncoded(_, values) => {
                let run = self.input.int_in_range(1..=3)?;
                let ends: Vec<usize> = (1..=count.div_ceil(run)).map(|end| end * run).collect();
                let end_buffers = vec![null_mut(), self.integers(&ends, 4)?];
                children.push(self.node([ends.len() as i64, 0, 0], end_buffers, Vec::new(), None));
                let (array, values) = self.array(values.data_type(), ends.len())?;
                children.push(array);
                each(&|slot| values[slot / run].clone())
            }
            _ => vec![Value::Null; count],
        })
    }
}
