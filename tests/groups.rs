//! Many tensors in one allocation, and the overlap check against brute force.

mod common;

use std::collections::HashSet;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex};

use arrow_device::group::{AllocationId, Group, MappedMemory, TensorId};
use arrow_device::{Column, DType, DeviceBuffer, Error, Layout, Options, Tensor};
use common::{ROOM, any_layout, arange, positions, says};
use proptest::prelude::*;

fn group_of(words: usize) -> (Group, AllocationId) {
    let mut group = Group::new();
    let memory = group.insert(DeviceBuffer::from_vec(vec![0_u64; words]));
    (group, memory)
}

fn line(len: usize, stride: isize, offset: usize) -> Layout {
    Layout::strided(&[len], &[stride], offset).unwrap()
}

fn read(group: &Group, id: TensorId) -> Vec<u32> {
    group.read::<u32>(id).unwrap().view().iter().copied().collect()
}

proptest! {
    #![proptest_config(common::config(5000))]

    #[test]
    fn the_overlap_check_agrees_with_brute_force(tensors in prop::collection::vec((any_layout(), 0..4_usize), 1..4), spread in 1..4_isize) {
        let (mut group, memory) = group_of(ROOM * 3);
        let (mut bytes, mut disjoint, mut ids) = (HashSet::new(), true, Vec::new());
        for (index, (layout, dtype)) in tensors.into_iter().enumerate() {
            // Spreading the strides makes interleaved, disjoint layouts common.
            let strides: Vec<isize> = layout.strides().iter().map(|stride| stride * spread).collect();
            let layout = Layout::strided(layout.shape(), &strides, layout.offset() * spread as usize + index).unwrap();
            let dtype = [DType::U8, DType::U16, DType::U32, DType::U64][dtype];
            for position in positions(&layout) {
                disjoint &= (0..dtype.size()).all(|byte| bytes.insert(position * dtype.size() + byte));
            }
            ids.push(group.describe(memory, dtype, layout).unwrap());
        }
        match group.split_mut(&ids) {
            Ok(_) => prop_assert!(disjoint),
            Err(error) => prop_assert!(!disjoint && matches!(error, Error::Overlap { .. }), "{}", error),
        }
    }
}

#[test]
fn interleaved_parts_of_a_large_tensor_are_disjoint() {
    let mut image = Tensor::zeros(&[1000, 1500, 3], DType::U8, Default::default()).unwrap();
    let whole = image.layout().clone();
    let cuts: [Vec<_>; 4] = [
        (0..3).map(|channel| whole.select(2, channel)).collect(),
        (0..2).map(|start| whole.reshape(&[4_500_000])?.slice(0, start.., 2)).collect(),
        (0..100).map(|block| whole.slice(1, block * 15..(block + 1) * 15, -1)).collect(),
        (0..4)
            .map(|cell| whole.slice(0, cell / 2.., 2)?.slice(1, cell % 2.., 2)?.permute(&[2, 1, 0]))
            .collect(),
    ];
    for cut in cuts {
        let mut parts: Vec<Layout> = cut.into_iter().map(Result::unwrap).collect();
        assert_eq!(image.split_mut::<u8>(&parts).unwrap().len(), parts.len());
        parts.push(line(1, 1, 2_345_678));
        assert_error!(image.split_mut::<u8>(&parts), Error::Overlap { second, .. } if *second == parts.len() - 1);
    }
    assert_error!(image.split_mut::<u8>(&[line(1, 1, 4_500_000)]), Error::OutOfBounds { .. });
}

#[test]
fn a_question_that_is_too_hard_is_refused_as_unknown() {
    // Subset sum: 30 axes of two elements, with strides that have no pattern.
    let strides: Vec<isize> = (1..=30_u64)
        .map(|i| (i.pow(7).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 14) as isize)
        .collect();
    let mut group = Group::new();
    let memory = group.insert_mapped(Remote::new(0, 1 << 60));
    let id =
        group.describe(memory, DType::U8, Layout::strided(&[2; 30], &strides, 0).unwrap()).unwrap();
    assert_error!(group.split_mut(&[id]), Error::OverlapUnknown { effort: 100_000, .. });
    says(group.split_mut(&[id]), "choose simpler strides");
    let simple = group.describe(memory, DType::U8, Layout::row_major(&[2; 30]).unwrap()).unwrap();
    assert_eq!(group.split_mut(&[simple]).unwrap().len(), 1);
}

#[test]
fn parts_come_in_the_order_asked_and_go_to_threads() {
    let (mut group, first) = group_of(4);
    let second = group.insert(vec![0_u32; 2].into());
    let places = [
        (first, line(4, 2, 0)),
        (first, line(4, -2, 7)),
        (second, line(2, 1, 0)),
        (first, line(0, 1, 3)),
    ];
    let [even, odd, other, empty] =
        places.map(|(memory, layout)| group.describe(memory, DType::U32, layout).unwrap());
    let all = group.describe(first, DType::U32, line(8, 1, 0)).unwrap();

    std::thread::scope(|scope| {
        for (mut part, base) in
            group.split_mut(&[odd, empty, other, even]).unwrap().into_iter().zip([10, 20, 30, 40])
        {
            scope.spawn(move || {
                part.write::<u32>()
                    .unwrap()
                    .view_mut()
                    .iter_mut()
                    .zip(base..)
                    .for_each(|(slot, value)| *slot = value)
            });
        }
    });
    assert_eq!(
        (read(&group, all), read(&group, other)),
        (vec![40, 13, 41, 12, 42, 11, 43, 10], vec![30, 31])
    );
    assert_error!(group.split_mut(&[other, even, all]), Error::Overlap { first: 1, second: 2, .. });
    assert_error!(group.split_mut(&[even, even]), Error::Overlap { .. });
    assert_error!(
        group.write::<u32>(even).unwrap().view_mut().as_mut_slice(),
        Error::CopyRequired { .. }
    );
    assert_error!(
        group.write::<u32>(even).unwrap().view_mut().rows_mut(),
        Error::CopyRequired { .. }
    );
}

#[test]
fn descriptions_and_handles_are_checked() {
    let (mut group, memory) = group_of(1);
    let odd = group.insert(DeviceBuffer::from_vec(vec![0_u64; 2]).slice(1..).unwrap());
    assert_error!(group.describe(memory, DType::U32, line(3, 1, 0)), Error::OutOfBounds { .. });
    assert_error!(group.describe(memory, DType::U64, line(1 << 61, 1, 0)), Error::Overflow);
    assert_error!(group.describe(odd, DType::U32, line(1, 1, 0)), Error::Misaligned { .. });

    let id = group.describe(memory, DType::U32, line(2, 0, 0)).unwrap();
    assert_error!(group.read::<f32>(id), Error::WrongDType { .. });
    assert_error!(
        group.layout(id).unwrap().dims::<2>(),
        Error::WrongRank { expected: 2, found: 1, .. }
    );
    assert_error!(group.write::<u32>(id), Error::Overlap { first: 0, second: 0, .. });

    let (mut stranger, _) = group_of(1);
    assert_error!(stranger.read::<u32>(id), Error::ForeignHandle);
    assert_error!(stranger.describe(memory, DType::U8, line(1, 1, 0)), Error::ForeignHandle);
    says(stranger.dtype(id), "use it with the group that made it");
    assert_eq!(group.dtype(id).unwrap(), DType::U32);
    group.remove(id).unwrap();
    assert_error!(group.dtype(id), Error::StaleHandle);
}

#[test]
fn only_memory_that_the_group_alone_holds_is_written() {
    let (outside, mut group) = (DeviceBuffer::from_vec(vec![2_u8]), Group::new());
    let memory = group.insert(outside.clone());
    let [byte, flag] =
        [DType::U8, DType::Bool].map(|dtype| group.describe(memory, dtype, line(1, 1, 0)).unwrap());
    assert_error!(group.write::<u8>(byte), Error::Shared);
    drop(outside);
    assert_error!(group.write::<bool>(flag), Error::InvalidValue { .. });
    group.write::<u8>(byte).unwrap().view_mut().fill(1);
    assert!(group.read::<bool>(flag).unwrap().view()[[0]]);
}

#[test]
fn an_allocation_leaves_with_its_last_tensor() {
    let (values, mut group) = (vec![1_u32, 2], Group::new());
    let pointer = values.as_ptr();
    let memory = group.insert(values.into());
    let [a, b] = [2, 1].map(|len| group.describe(memory, DType::U32, line(len, 1, 0)).unwrap());
    assert_error!(group.take(a), Error::Shared);
    assert_eq!((read(&group, a), read(&group, b)), (vec![1, 2], vec![1]));

    group.remove(b).unwrap();
    let values = group.take(a).unwrap().into_vec::<u32>().unwrap();
    assert_eq!(values.as_ptr(), pointer);
    assert_error!(group.take(a), Error::StaleHandle);
    assert_error!(group.take_buffer(memory), Error::StaleHandle);
}

#[test]
fn a_group_freezes_into_a_batch_without_a_copy() {
    let (buffer, mut group) = (arange(&[8]).into_buffer().unwrap(), Group::new());
    let base = buffer.host_ptr().unwrap();
    let memory = group.insert(buffer);
    let layouts = [
        line(2, 1, 0),
        Layout::strided(&[2, 3], &[3, 1], 2).unwrap(),
        line(2, 2, 0),
        line(3, 1, 0),
    ];
    let [ids, points, gapped, longer] =
        layouts.map(|layout| group.describe(memory, DType::I32, layout).unwrap());

    let (group, error) =
        group.into_record_batch(&[("id", ids), ("gapped", gapped)]).unwrap_err().into_parts();
    assert!(matches!(error, Error::CopyRequired { .. }));
    let (group, error) =
        group.into_record_batch(&[("id", ids), ("longer", longer)]).unwrap_err().into_parts();
    assert!(matches!(error, Error::MalformedColumn { column, .. } if column == "longer"));

    let batch = [group.into_record_batch(&[("id", ids), ("point", points)]).unwrap()];
    let tensor =
        |name| Column::from_batches(&batch, name).unwrap().to_tensor(&Options::new()).unwrap();
    assert_eq!(
        (tensor("id").host_ptr(), tensor("point").host_ptr()),
        (Some(base), Some(base.wrapping_add(8)))
    );
}

type Access = (&'static str, Range<usize>);

/// Memory that is reached by copying ranges in and out, and that logs them.
#[derive(Debug)]
struct Remote {
    bytes: Mutex<Vec<u8>>,
    size: usize,
    log: Arc<Mutex<Vec<Access>>>,
}

struct Staged<'a> {
    words: Vec<u64>,
    len: usize,
    write_back: Option<(&'a Remote, Range<usize>)>,
}

impl Remote {
    /// It has `len` bytes and claims `size`.
    fn new(len: usize, size: usize) -> Self {
        Self { bytes: Mutex::new(vec![0; len]), size, log: Arc::default() }
    }

    fn stage(&self, access: &'static str, range: Range<usize>) -> Result<Staged<'_>, Error> {
        self.log.lock().unwrap().push((access, range.clone()));
        let bytes = self.bytes.lock().unwrap();
        let source = bytes
            .get(range.start..range.end.min(bytes.len()))
            .ok_or_else(|| Error::External("offline".into()))?;
        let write_back =
            (access == "write").then_some((self, range.start..range.start + source.len()));
        let mut staged =
            Staged { words: vec![0; source.len().div_ceil(8)], len: source.len(), write_back };
        staged.copy_from_slice(source);
        Ok(staged)
    }
}

impl MappedMemory for Remote {
    fn size(&self) -> usize {
        self.size
    }

    fn map(&self, bytes: Range<usize>) -> Result<Box<dyn Deref<Target = [u8]> + '_>, Error> {
        Ok(Box::new(self.stage("read", bytes)?))
    }

    fn map_mut(&self, bytes: Range<usize>) -> Result<Box<dyn DerefMut<Target = [u8]> + '_>, Error> {
        Ok(Box::new(self.stage("write", bytes)?))
    }
}

impl Deref for Staged<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

impl DerefMut for Staged<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if let Some((remote, range)) = self.write_back.clone() {
            remote.bytes.lock().unwrap()[range].copy_from_slice(self);
        }
    }
}

#[test]
fn mapped_memory_maps_only_the_span_that_is_opened() {
    let (remote, mut group) = (Remote::new(32, 32), Group::new());
    let log = remote.log.clone();
    let memory = group.insert_mapped(remote);
    let layouts = [line(2, -2, 3), line(2, 1, 5), line(1, 1, 2), line(0, 1, 0)];
    let [low, high, between, empty] =
        layouts.map(|layout| group.describe(memory, DType::U32, layout).unwrap());

    assert_error!(group.split_mut(&[low, between]), Error::Interleaved { first: 0, second: 1, .. });
    let mut parts = group.split_mut(&[high, low, empty]).unwrap();
    assert_eq!(*log.lock().unwrap(), []);
    for (part, value) in parts.iter_mut().zip([1, 2, 3]) {
        part.write::<u32>().unwrap().view_mut().fill(value);
    }
    assert_eq!(read(&group, between), [0]);
    assert_eq!(*log.lock().unwrap(), [("write", 20..28), ("write", 4..16), ("read", 8..12)]);

    let mut group = group.into_tensors(&[low]).unwrap_err().into_inner();
    assert_error!(group.take_mapped::<Remote>(memory), Error::Shared);
    [low, high, between].into_iter().for_each(|id| group.remove(id).unwrap());
    assert_error!(group.take(empty), Error::WrongOwner { .. });
    let bytes = group.take_mapped::<Remote>(memory).unwrap().bytes.into_inner().unwrap();
    assert_eq!(bytes, bytemuck::cast_slice::<u32, u8>(&[0, 2, 0, 2, 0, 1, 1, 0]));
}

#[test]
fn interleaved_parts_of_mapped_memory_are_written_in_turn() {
    let mut group = Group::new();
    let memory = group.insert_mapped(Remote::new(12, 12));
    let parts =
        [line(2, 2, 0), line(1, 1, 1)].map(|it| group.describe(memory, DType::U32, it).unwrap());
    says(group.split_mut(&parts), "write them one after the other");
    for (part, value) in parts.into_iter().zip([1, 2]) {
        group.write::<u32>(part).unwrap().view_mut().fill(value);
    }
    assert_eq!(parts.map(|it| read(&group, it)), [vec![1, 1], vec![2]]);
}

#[test]
fn a_failed_or_short_mapping_is_an_error() {
    let mut group = Group::new();
    let memory = group.insert_mapped(Remote::new(8, 64));
    let [short, offline] = [line(4, 1, 0), line(1, 1, 9)]
        .map(|layout| group.describe(memory, DType::U32, layout).unwrap());
    assert_error!(group.write::<u32>(short), Error::InvalidArgument { .. });
    assert_error!(group.read::<u32>(offline), Error::External(error) if error.to_string() == "offline");
}
